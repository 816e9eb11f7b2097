"""The events that a probe emits about a watched model, and what a check may ask of the probe.

A probe knows one framework and decides nothing. A check knows no framework. A probe emits only the
kinds of event that some check has subscribed to, and does none of the work for the other kinds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, get_args

from tensor_contracts.backends.protocols.flow import Allowed, Node, Site, Summary
from tensor_contracts.backends.protocols.layers import Layer
from tensor_contracts.backends.protocols.replicas import AcrossRanks

# Objects of the framework. `registry.describe` tells a tensor's or a weight's shape and dtype.
Tensor: TypeAlias = object
Weight: TypeAlias = object
Optimizer: TypeAlias = object


# What a probe sees of a run. In a graph these are emitted once, while it is traced, and their
# tensors have shapes but no values. A check must neither change a tensor nor keep it.


@dataclass(frozen=True)
class Call:
    """The model or one of its layers is about to run."""

    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    is_outermost: bool  # the user's loop called it, and not another layer
    describe_layer: Callable[[], Layer]

    @functools.cached_property
    def layer(self) -> Layer:
        """The layer and its inputs by name. It is described only if a check asks."""
        return self.describe_layer()


@dataclass(frozen=True, slots=True)
class Output:
    """A call has returned `value`."""

    call: Call
    value: object


@dataclass(frozen=True, slots=True)
class Gradient:
    """An optimizer is about to apply `gradients`, one for each of `weights`."""

    optimizer: Optimizer
    weights: Sequence[Weight]
    gradients: Sequence[Tensor | None]
    counts_as_step: bool = False  # the watch counts its steps by this update


@dataclass(frozen=True, slots=True)
class Update:
    """An optimizer has applied its gradients."""

    optimizer: Optimizer


@dataclass(frozen=True, slots=True)
class End:
    """The watch is closing, and no error is on its way out."""


@dataclass(frozen=True, slots=True)
class Abort:
    """The watch is being closed by `error`, which is neither ours nor the device's."""

    error: BaseException


# What a probe sees only in the steps that it inspects: the first ones, and then ever fewer. A graph
# is inspected once, while it is traced.


@dataclass(frozen=True, slots=True)
class Inspecting:
    """An inspection begins. It `follows` the one before if nothing ran between the two."""

    follows: bool = False


@dataclass(frozen=True, slots=True)
class Operation:
    """An operation has run, inside the model or outside it. `node` stands for its result.

    `name` is the framework's own, in snake case: "softmax", "reshape". On TensorFlow, `args` are
    the operation's inputs and `kwargs` its attributes.
    """

    name: str
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    result: object
    node: Node
    site: Site


@dataclass(frozen=True, slots=True)
class Loss:
    """One of the framework's losses has compared `scores` with `target`."""

    name: str  # as the user knows it
    wants: Literal["logits", "probabilities", "log-probabilities", "numbers"]  # as its scores
    takes: Literal["classes", "binary", "distribution", "log-distribution", "numbers"]  # as target
    scores: Tensor
    target: Tensor
    scores_node: Node
    target_node: Node
    site: Site
    axis: int | None = None  # of the classes in the scores, from 0
    ignored: int | None = None  # the label that it skips
    is_mean: bool = True  # over the labels that it does not skip
    is_masked: bool = False  # it has weights or no reduction, so some elements may not count


@dataclass(frozen=True, slots=True)
class Lookup:
    """Rows were taken from a table by an operation that may not refuse a bad index."""

    indices: Tensor
    rows: int
    lowest: int  # the lowest index that is meant to work: 0, or -rows where it counts from the end
    site: Site


@dataclass(frozen=True, slots=True)
class Backward:
    """The gradients of `roots` are about to be computed."""

    roots: Sequence[Node]
    weights: Sequence[Weight]  # those that the roots depend on, and any input that wants a gradient
    stores: bool = False  # the gradients are added to those that the weights hold


@dataclass(frozen=True, slots=True)
class BackwardDone:
    """The backward pass that `started` has ended."""

    started: Backward


@dataclass(frozen=True, slots=True)
class GradientRead:
    """Code other than `zero_grad` has looked at the gradient that a weight stores."""


@dataclass(frozen=True, slots=True)
class Inspected:
    """An inspection has ended. Its nodes are of no more use."""


@dataclass(frozen=True, slots=True)
class Milestone:
    """`optimizer` has really made its first, second, third, fifth, eighth ... or last update."""

    optimizer: Optimizer
    updates: int
    is_last: bool = False  # the watch is closing


# What a probe measures by itself, because that takes the framework's graphs, hooks or replays.


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    """Something amiss that a probe has measured, and when."""

    step: int | None = None
    replica: int | None = None


@dataclass(frozen=True, slots=True)
class Cut(Measurement):
    """A reshape whose rows are no longer samples. A size is `None` where a graph leaves it open."""

    layer: Layer
    before: tuple[int | None, ...]
    after: tuple[int | None, ...]
    line: str | None
    consumer: Layer | None = None  # the next layer with weights


class Attempt(NamedTuple):
    """An operation that has raised an error."""

    name: str
    operands: Mapping[str, Tensor]  # by parameter, or else by position
    ignored: int | None = None  # the label that it skips, if it is a loss


class ShortSlice(NamedTuple):
    """A slice from `start` to `stop` of an axis that has fewer `rows` than that."""

    rows: int
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Failure(Measurement):
    """An operation failed on its tensors."""

    layer: Layer
    error: BaseException
    reason: str
    line: str | None
    cut: Cut | None = None
    left_behind: Mapping[str, Any] = field(default_factory=dict)  # plain tensor attributes
    outside: bool = False  # the operation used the layer's output
    attempt: Attempt | None = None
    short_slice: ShortSlice | None = None  # that one of the operands stems from
    goes_on: bool = False  # the error is to reach the caller as it is, whatever is found


@dataclass(frozen=True, slots=True)
class Scattered(Measurement):
    """The weights of one layer lie on several devices."""

    layer: Layer


@dataclass(frozen=True, slots=True)
class Unregistered(Measurement):
    """`layer` has used a trainable weight that is not among the model's."""

    layer: Layer
    weight: Weight
    name: str  # "blocks[0].weight", or the class of a layer that no attribute holds


@dataclass(frozen=True, slots=True)
class NanLoss(Measurement):
    """In a step that was not inspected, the loss was NaN, yet outputs and gradients were finite."""


Cause = Literal[
    "logarithm",  # of a number that is not positive
    "negative root",
    "zero divisor",
    "zero over zero",
    "beyond one",  # for acos, asin and atanh
    "exponential",
    "overflow",
    "ignored labels",
    "masked row",
    "mask times zero",
    "literal",  # the code asked for an infinity
]
"""What the operands of an operation showed about the NaN or infinity that it made."""


class Overflow(NamedTuple):
    """The sizes behind a result that was too large for its dtype."""

    magnitudes: tuple[float, ...]  # of each operand the greatest; of a divisor the least
    dtype: str
    limit: float


class BadUpdate(NamedTuple):
    """An update that was given a finite weight, and left a NaN or an infinity in it."""

    optimizer: str
    step: int
    dtype: str  # of the weight
    rate: float | None
    lost_epsilon: float | None  # the optimizer's, if that is 0 in this dtype


@dataclass(frozen=True, slots=True)
class NonFinite(Measurement):
    """A NaN or an infinity, and where it came from.

    `what` is the operation for "forward" and "backward", the tensor's name for "input" and
    "weight", and what the other rank found for "peer". "between" is the input of a layer that was
    called on its own, where other code has computed it. With "unknown" the search found nothing.
    "update" is an operation that comes after the gradients, in a step that is compiled whole.
    """

    layer: Layer
    source: Literal[
        "forward", "backward", "update", "input", "between", "weight", "loss", "peer", "unknown"
    ]
    value: str
    seen_in: Literal["output", "gradient"]
    what: str | None = None
    line: str | None = None
    samples: tuple[int, ...] = ()
    cause: Cause | None = None
    detail: str = ""  # the label, for "ignored labels"
    suspects: tuple[str, ...] = ()  # for "unknown": the layers that ran next, up to a sound one
    hidden: bool = False  # it was made in the forward pass, and yet the output is finite
    replayed: bool = True  # False where the run goes on, so that the call was not run again
    overflow: Overflow | None = None
    update: BadUpdate | None = None  # for "weight"
    is_of_a_step: bool = False  # `layer` stands for a whole step, whose layers are not told apart


Inspection: TypeAlias = (
    Inspecting | Operation | Loss | Lookup | Backward | BackwardDone | GradientRead | Inspected
)
Event: TypeAlias = (
    Call
    | Output
    | Gradient
    | Update
    | Milestone
    | End
    | Abort
    | Inspection
    | Measurement
    | AcrossRanks
)


class FinitePolicy(Protocol):
    """The decisions of the `finite` check, which a probe asks for while it measures."""

    @property
    def is_on(self) -> bool:
        """Whether the options and the settings ask for values to be checked at all."""

    def is_due(self, step: int | None) -> bool:
        """Whether values are to be read at `step`. `None` stands for every step of a graph."""

    @property
    def has_given_up(self) -> bool:
        """Whether a NaN has been warned of, after which no more are looked for."""

    def start_search(self) -> bool:
        """Note that a NaN was read. Gives whether calls may be run again to find its source."""

    @property
    def lowest_useful_scale(self) -> float:
        """An overflow in the gradients is excused while the loss scale is at least this."""


class Listener(Protocol):
    """The side of `watch` that a probe talks to. It hands each event to the checks."""

    @property
    def active(self) -> bool:
        """False in the mode "off", where a probe emits nothing."""

    @property
    def fatal(self) -> bool:
        """Whether a certain finding is raised. Only then may a probe run a call again."""

    @property
    def defers(self) -> bool:
        """Whether the value clauses of contracts are to wait for the step's one read."""

    @property
    def checks(self) -> frozenset[str]:
        """The names of the checks that run. Watches that agree in them ask the same questions."""

    def muted(self) -> AbstractContextManager[None]:
        """A context in which the checks ask their questions, but nothing is raised or warned of."""

    @property
    def wanted(self) -> Container[type]:
        """The kinds of event that some check is subscribed to at present."""

    @property
    def finite(self) -> FinitePolicy: ...

    def emit(self, event: Event) -> None:
        """Hand `event` to its subscribers, which may raise a `ContractError`."""

    def report(self, found: Measurement, step: int | None, replica: int | None = None) -> None:
        """Emit `found`, with the step and the replica that it belongs to."""

    def unchecked(self, what: str) -> None:
        """Warn, once, that `what` cannot be checked."""


class Weights(Protocol):
    """What a check may ask about the model's weights and optimizers. No answer reads a value."""

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """The optimizers that were given to `watch`."""

    @property
    def optimizers_hold_weights(self) -> bool:
        """True if an optimizer steps on weights that it holds; False if each update names them."""

    @property
    def shows_idle_weights(self) -> bool:
        """Whether `watch` can tell, with this framework, that a weight never gets a gradient."""

    def of_model(self) -> Sequence[Weight]: ...

    def of_optimizer(self, optimizer: Optimizer) -> Sequence[Weight]:
        """The weights that `optimizer` holds, or was built for."""

    def names_of(self, weights: Sequence[Weight]) -> list[str]:
        """The names of those of `weights` that have one."""

    def is_trainable(self, weight: Weight) -> bool:
        """Whether `weight` is meant to get gradients."""

    def shape_of(self, weight: Weight) -> tuple[int, ...]: ...

    def gradient_of(self, weight: Weight) -> Tensor | None:
        """The gradient that is stored with `weight` at this moment."""

    def rate_of(self, optimizer: Optimizer) -> float | None:
        """The greatest learning rate of `optimizer`, if that can be told without a read."""

    def layer_of(self, weight: Weight) -> Layer:
        """The layer that owns `weight`, or else the model."""

    def has_custom_step(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's step is the user's code, and not the framework's."""


class Values(Protocol):
    """What a check may ask about elements. Answers come later, with the step's one read.

    `then` is given the answer, and the step that it is about. It is never called for a tensor that
    cannot be read, or in a step that fails.
    """

    def summarise(
        self, tensor: Tensor, then: Callable[[Summary, int], None], axis: int | None = None
    ) -> None:
        """Ask for a summary. Of a graph's tensor, one comes for each inspected step."""

    def expect(
        self, tensor: Tensor, allowed: Allowed, then: Callable[[Summary, int], None]
    ) -> None:
        """Ask for a summary only if `allowed` is broken. A graph tests that in every step."""

    def remember(self, weights: Sequence[Weight]) -> object:
        """Copy a few elements of each of `weights` as they are now, for `compare`."""

    def compare(self, remembered: object, then: Callable[[list[float], int], None]) -> None:
        """Ask, for each weight, what share of it has changed since: NaN if that is unknown."""

    def read(self) -> None:
        """Answer all that has been asked, now. This waits for the device."""


class Layers(Protocol):
    """The layers of the watched model, with the model itself."""

    def __contains__(self, layer: object, /) -> bool: ...

    def describe(self, layer: Any, /) -> Layer: ...


class Probe(Protocol):
    """The side of `watch` that is attached to a model."""

    @property
    def layers(self) -> Layers: ...

    def is_on(self) -> bool:
        """False in the mode "off", and once the run that was being watched has been abandoned."""

    @property
    def weights(self) -> Weights: ...

    @property
    def values(self) -> Values: ...

    def describe_model(self) -> Layer: ...

    def current_step(self) -> int:
        """The step, counted from 1. This may wait for the device, so ask only for a finding."""

    def attach(self) -> None: ...

    def finish(self, error: BaseException | None) -> None:
        """Make the measurements that are still due. `error` is what is ending the watch."""

    def detach(self) -> None: ...


class StepProbe(Probe, Protocol):
    """The probe of a compiled step that is watched as a function, and not in a `with` block."""

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the step, and give its result unless a finding is raised."""

    def attribute(self, name: str) -> Any:
        """That attribute of the step, as the watched step is to have it."""


class Steps(Protocol):
    """`watch` for a framework whose steps are compiled whole, and show no layers or weights."""

    CHECKS: frozenset[str]  # the only ones that its probes serve

    def is_step(self, value: object) -> bool:
        """Whether `value` is a compiled function, for which `probe_for` gives a `StepProbe`."""

    def probe_for(self, model: object) -> Callable[..., Probe]:
        """What makes the probe of a model or a step. Raises `TypeError` for anything else."""


def wants_calls(listener: Listener) -> bool:
    """Whether the probe must follow each layer's call."""
    return Call in listener.wanted or Output in listener.wanted


def wants_inspections(listener: Listener) -> bool:
    return any(kind in listener.wanted for kind in get_args(Inspection))
