"""What the matcher asks of a framework.

A new framework needs one subclass of `Backend`, and one record in `registry.py`.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensor_contracts.backends.protocols.rows import Rows
from tensor_contracts.backends.unknown import GraphBackend, Unknown
from tensor_contracts.backends.value_tests import ValueTest

RAGGED = "ragged"
"""In a shape, an axis whose size differs from row to row."""


class Device(NamedTuple):
    """Where a tensor lies. One that is sharded over several devices has all of their numbers."""

    kind: str
    number: int | tuple[int, ...] | None = 0

    def __str__(self) -> str:
        if isinstance(self.number, tuple):
            shown = self.number if len(self.number) <= 8 else (self.number[0], ..., self.number[-1])
            return f"{self.kind}:{','.join('...' if n is ... else str(n) for n in shown)}"
        bare = self.number is None or (self.number == 0 and self.kind in ("cpu", "meta"))
        return self.kind if bare else f"{self.kind}:{self.number}"


class MovableDevice(Device):
    """The device of an uncommitted JAX array, which JAX moves to wherever its partners are."""


CPU = Device("cpu")


class Facts(NamedTuple):
    """What can be told of a tensor without reading its elements."""

    value: Any
    backend: Backend
    framework: str
    dtype: str
    shape: tuple[Any, ...] | None  # of int, Unknown and RAGGED; None if the rank is unknown
    device: Device | None  # None where it cannot be told


class AttributePath(NamedTuple):
    """The way from a tensor to one of its facts, such as `AttributePath("aval.shape")`."""

    dotted: str
    is_method: bool = False  # whether the last attribute is called, with no arguments

    def read(self, tensor: Any) -> Any:
        found = operator.attrgetter(self.dotted)(tensor)
        return found() if self.is_method else found


class FastAccess(NamedTuple):
    """The cheapest way for the fast path to read each fact of a tensor."""

    shape: AttributePath = AttributePath("shape")
    dtype: AttributePath | None = AttributePath("dtype")  # None if the type tells the dtype
    device: AttributePath | None = AttributePath("device")  # None if the framework has one device
    on_cpu: AttributePath | None = None  # a cheaper test than comparing devices
    recording: Callable[[], object] | None = None  # true while a graph is being recorded
    # For `Backend.has_property`. Each is None if the type tells.
    contiguous: AttributePath | None = None
    requires_grad: AttributePath | None = None
    records_gradients: Callable[[], object] | None = None  # false where none can be required
    hides_gradients: Callable[[Any], object] | None = None  # true if `requires_grad` may be wrong


class Unchecked(Exception):
    """An adapter cannot do what was asked here. The text says why."""


class Backend(GraphBackend):
    """The adapter of one framework.

    One that only runs eagerly sets `name` to that of its record, and defines `describe` and
    `to_numpy`. With `fast_access` and `screen`, its passing calls also take the fast path.
    """

    has_devices = True
    """False if its tensors are placeholders, which pass for any device."""
    screens_ragged_rows = False
    """Whether `screen` keeps the rows of a ragged tensor apart, whichever axes are ragged."""
    hides_unknown_sizes = False
    """Whether `x.shape` and `len(x)` fail to give a size that only the running graph knows."""
    rules_out_a_graph = False
    """Whether a call that is given one of its tensors cannot be building a TensorFlow graph."""

    def describe(self, value: Any) -> Facts | None:
        """The facts of `value`, or `None` if it is no tensor. May raise `Unchecked`."""
        raise NotImplementedError

    def fast_access(self, value: Any) -> FastAccess | None:
        """How generated code reads any value of this type; `None` if it must not."""
        return None

    def dtype_of(self, value: Any) -> str | None:
        """The dtype that a module computes in, or the name of a dtype object."""
        return None

    def device_of(self, value: Any) -> Device | None:
        """The device of a module's weights, or that of a device object. May raise `Unchecked`."""
        return None

    def also_computes_in(self, module: Any, dtype: str) -> bool:
        """Whether a part of `module` computes in `dtype`, though `dtype_of` gives another."""
        return False

    def moves_its_weights(self, module: Any) -> bool:
        """Whether `module` may compute on another device than the one that `device_of` gives."""
        return False

    def anchor_reader(self, value: Any, use: str) -> Callable[[Any], Any] | None:
        """For a module, a function from it to the tensor that has its "dtype" or "device"."""
        return None

    def interchangeable(self, facts: Facts, dtype: str) -> bool:
        """Whether mixed precision lets this tensor stand for one of `dtype`."""
        return False

    def size_of(self, value: Any) -> Any:
        """A number or an `Unknown` for a scalar of this framework, else `None`."""
        facts = self.describe(value)
        if facts is None or facts.shape != ():
            return None
        if self.values_are(facts) == "here":
            return self.to_numpy(value).item()
        return Unknown(self, "size", value)

    def values_are(self, facts: Facts) -> str:
        """Where the tensor's elements are. May raise `Unchecked`.

        "here" means that they can be read, "later" that they exist only when the graph runs, and
        "absent" that the tensor has none, as a placeholder has not.
        """
        return "here"

    def has_property(self, value: Any, word: str) -> bool:
        """Whether a tensor is "contiguous", "requires_grad" or "detached". May be `Unchecked`."""
        raise Unchecked(f"it is a property of PyTorch, which a {type(value).__name__} lacks")

    def rows_of(self, value: Any, axis: int) -> Rows:
        """The rows of an axis that is `RAGGED`. May raise `Unchecked`, as may their methods."""
        raise Unchecked(f"there is no adapter that reads the rows of a {type(value).__name__}")

    def image_mode(self, value: Any) -> str:
        """The mode of an image, such as "RGB". Empty for a tensor that is no image."""
        return ""

    def split_axes(self, value: Any) -> Sequence[int]:
        """The axes of a distributed tensor of which this process holds only a part."""
        return ()

    def screen(self, tests: Sequence[tuple[Any, ValueTest]]) -> bool:
        """Whether all of the tensors surely pass, told with one read from the device."""
        return False

    def to_numpy(self, value: Any, dense: bool = False) -> Any:
        """The elements as a NumPy array, on which value clauses are decided and explained.

        With `dense` it has the tensor's axes. Without, a sparse or ragged tensor may give only
        the elements that it stores, in any shape.
        """
        raise NotImplementedError

    def gaps(self, value: Any) -> Any:
        """For a ragged or masked tensor, where its dense NumPy array has only padding."""
        return None

    def takes_static_shapes(self, facts: Facts) -> bool:
        """Whether `refine` can give this tensor a shape."""
        return False

    def refine(
        self, facts: Facts, shape: tuple[int | None, ...] | None, gate: Any, others: Sequence[Any]
    ) -> Any:
        """A stand-in that has the static `shape` and waits for `gate`, or the tensor itself.

        `others` are the tensors that are checked along with it.
        """
        return facts.value

    def rewrap(self, target: Any, wrap: Callable[[Any], Any]) -> Any:
        """A compiled function of this framework with `wrap` applied inside it, else `None`."""
        return None

    def signature_of(self, instance: Any) -> inspect.Signature | None:
        """The parameters that a module really takes, if its entry only passes them on."""
        return None

    def adopt(
        self, instance: Any, methods: tuple[str, ...], dropped: Callable[[str], None]
    ) -> dict[str, Callable[..., Any]]:
        """Further methods that a module needs once `methods` are set on the instance.

        They call `dropped`, with the reason, where the framework goes on without the contract.
        """
        return {}
