"""`tc.verify`: run a function or model on inputs made from its contract."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensor_contracts.backends.registry import dry_runs_in_use
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.report import from_text
from tensor_contracts.enforce.settings import configure
from tensor_contracts.spec import nodes
from tensor_contracts.spec.errors import did_you_mean
from tensor_contracts.training.verify import flags
from tensor_contracts.training.verify.backward import BackwardCheck
from tensor_contracts.training.verify.causality import CausalityCheck
from tensor_contracts.training.verify.elements import Infeasible
from tensor_contracts.training.verify.independence import check_independence
from tensor_contracts.training.verify.inputs import Plan, alternatives
from tensor_contracts.training.verify.limits import Limits
from tensor_contracts.training.verify.search import Search
from tensor_contracts.training.verify.sizes import Names, Sizes
from tensor_contracts.training.verify.target import Target
from tensor_contracts.training.verify.trials import Runner, Trial, comes_from_a_device, is_too_small

_A_LIMIT = "That is taken for a limit of the model, which require could state."
_LARGER = 16  # times the batch, where a small one leaves some weight without a gradient


@dataclass(repr=False)
class Verified:
    """What `verify` tried and saw pass, and in `notes` what else it showed or had to leave out."""

    title: str
    backend: str
    tried: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        heading = f"Verified {self.title} on {self.backend}. It passed with:"
        return "\n".join([heading, *(f"  {one}" for one in self.tried), *self.notes])


def verify(
    target: Any,
    *,
    sizes: Mapping[str, Any] | None = None,
    backend: str | None = None,
    independent: str | None = None,
    causal: str | None = None,
    backward: bool = False,
) -> Verified:
    """Run a function or model on small inputs that are made from its contract.

    Each name gets a size of its own, and is then in turn 1 and at the limits that `require` sets.
    The model's attributes and all random state are left as they were.

    Args:
        target: Anything that has a contract, or a Keras model that has an `Input`.
        sizes: Sizes that some names must have.
        backend: The framework to make the inputs in, where the target does not show it.
        independent: The name of an axis whose samples must not affect each other.
        causal: The name of an axis along which no output may depend on a later position.
        backward: Whether gradients must be finite, and reach every trainable weight.

    Returns:
        What was tried and passed. A failure is a `ContractError`.

    Example:
        >>> @tc.contract(x="float[b d]", returns="float[b]")
        ... def total(x):
        ...     return x.sum(axis=1, keepdims=True).squeeze()
        >>> tc.verify(total, backend="numpy")
        Traceback (most recent call last):
        tensor_contracts.ContractError: ...verify tried b = 1...
    """
    independent, causal = _axis_named("independent", independent), _axis_named("causal", causal)
    axes = {"independent": independent, "causal": causal}
    found = Target(target, [name for name in axes.values() if name])
    sizes = {} if sizes is None else sizes
    names = Names(found, {**found.sizes, **sizes} if found.sizes else sizes, independent)
    _refuse_misuse(names, axes)
    dry_run = found.dry_run(backend)
    if backward and dry_run.backward is None:
        raise ValueError(f"backward=True needs gradients, which {dry_run.name} does not have.")
    with configure(mode="raise", values_every=1), _own_randomness():
        try:
            return _Verification(Runner(names, dry_run)).run(independent, causal, backward)
        except ContractError:
            frames.trim_traceback()
            raise


def _axis_named(option: str, name: Any) -> str | None:
    if isinstance(name, (bool, int)):
        example = "t" if option == "causal" else "b"
        raise TypeError(f"{option} takes the name of an axis, as in {option}={example!r}.")
    return None if name is None else str(name).strip().lstrip("*")


@contextlib.contextmanager
def _own_randomness() -> Iterator[None]:
    """A context that puts the global random state of every framework back when it ends."""
    undos = {dry_run: dry_run.own_randomness() for dry_run in dry_runs_in_use()}
    try:
        yield
    except Exception as error:
        if comes_from_a_device(error):  # a generator on that device must not hide the error
            for undo in undos.values():
                with contextlib.suppress(Exception):
                    undo()
            undos.clear()
        raise
    finally:
        for undo in undos.values():
            undo()


def _refuse_misuse(names: Names, axes: Mapping[str, str | None]) -> None:
    target = names.target
    title = target.declaration.title
    for name in target.parameters.slots:
        covered = (*target.nodes, *target.fixed, *names.arguments, *names.given, *names.flags)
        if target.is_required(name) and name not in covered:
            raise TypeError(
                f"verify cannot make the argument {name} of {title}: it has no spec and no "
                f"default. Give it either, or verify functools.partial(target, {name}=...)."
            )
    for option, axis in axes.items():
        if axis is not None and axis not in names.all:
            known = did_you_mean(axis, names.all) or f" It has: {', '.join(names.all)}."
            raise ValueError(f"{option} names no size of the inputs of {title}.{known}")


class _Verification:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.names, self.target = runner, runner.names, runner.target
        self.verified = Verified(self.target.declaration.title, runner.dry_run.name)
        search = Search(runner)
        self.first = search.first_pass()
        self.sizes, self.pinned = self.first.plan.sizes, {*self.names.given, *search.pinned}
        self.verified.tried.append(str(self.first.plan))
        self._passed = [self.sizes]
        self._variants = [self.first.plan]  # all that have passed with the first sizes
        self.verified.notes += [
            f"It ran only once {name} was {size}, which the contract could say."
            for name, size in search.pinned.items()
        ]

    def run(self, independent: str | None, causal: str | None, backward: bool) -> Verified:
        free = [name for name in self.names.all if name not in self.pinned]
        for name in free:
            self._at_one(name)
        self._at_limits(free)
        self._at_odd([name for name in free if name in self.names.sides])
        for name in free:
            if name in self.names.many and name != "..." and len(self.sizes[name]) == 1:
                self._must_pass(Plan(self.sizes | {name: (2, *self.sizes[name])}))
        specs = [node for root in self.target.nodes.values() for node in nodes.descendants(root)]
        if any(axis.broadcast for spec in specs for axis in getattr(spec, "axes", ())):
            self._must_pass(Plan(self.sizes, broadcast=True))
        settings, untried = flags.settings(self.names)
        self.verified.notes += untried
        for choices in dict.fromkeys([*alternatives(self.names), *settings]):
            self._with_choices(Plan(self.sizes, choices))
        if self.target.training_keywords:
            self._must_pass(Plan(self.sizes, training=True))
        if self.runner.dry_run.traces:
            self._traced({*free, *self.names.batches})
        if independent is not None:
            self.verified.notes.append(check_independence(self.runner, self.first, independent))
        if causal is not None:
            check = CausalityCheck(self.runner, self.first, causal)
            self.verified.notes += check.run(self._passed, self.pinned)
        if backward:
            self.verified.notes += self._backward(free)
        return self.verified

    def _backward(self, free: list[str]) -> list[str]:
        """Differentiate each variant of the call. At a size of 1, a variance is rightly NaN."""
        batch = [name for name in free if name in self.names.batches - self.names.many][:1]
        wishes = self.sizes | {name: _LARGER * self.sizes[name] for name in batch}
        larger = self.names.nearest(wishes, {*self.pinned, *batch}) if batch else None
        plans = list({str(plan): plan for plan in self._variants}.values())
        return BackwardCheck(self.runner, self.first).run(
            plans, self.first.plan._replace(sizes=larger) if larger else None
        )

    def _attempt(self, plan: Plan, built_by: Trial | None = None) -> Trial | None:
        try:
            return self.runner.attempt(plan, built_by)
        except Infeasible:
            return None

    def _must_pass(self, plan: Plan, hint: str = "") -> None:
        try:
            self._accept(self.runner.attempt(plan), hint=hint)
        except Infeasible as why:
            self.verified.notes.append(f"Not tried: {plan}, since {why}.")

    def _accept(self, trial: Trial, how: str = "", hint: str = "") -> None:
        if trial.error is not None:
            tried = f"verify tried {trial.plan}{how}. It passed with {self.first.plan}."
            raise self.runner.failure(trial, tried, hint)
        self.verified.tried.append(f"{trial.plan}{how}")
        self._passed.append(trial.plan.sizes)
        if trial.plan.sizes == self.sizes and not trial.plan.broadcast:
            self._variants.append(trial.plan)

    def _with_choices(self, plan: Plan) -> None:
        absent = [name for name, option in plan.choices if option is None]
        if absent and set(absent) >= self.target.declaration.nodes.keys():
            self.verified.notes.append(f"Not tried: {plan}, since no declared input would be left.")
            return
        names = " and ".join(n for n in absent if self.target.parameters.defaults[n] is None)
        hint = (
            f"Hint: A default of None makes {names} optional. If the body is right to refuse this "
            f"call, write a function that takes {names} with no default and calls the target, "
            "give it the contract, and verify that."
        )
        self._must_pass(plan, hint if names else "")

    def _with(self, name: str, size: int) -> Sizes | None:
        run = (size,) * len(self.sizes[name]) if name in self.names.many else size
        return self.names.nearest(self.sizes | {name: run}, {*self.pinned, name})

    def _at_one(self, name: str) -> None:
        sizes = self._with(name, 1)
        trial = None if sizes is None else self._attempt(Plan(sizes))
        if trial is None:
            self.verified.notes.append(f"The contract does not let {name} be 1.")
        elif trial.error is not None and self._has_a_minimum(name, trial.error):
            self.verified.notes.append(f"It fails with {name} = 1. {_A_LIMIT}")
        else:
            hint = f"Hint: Does a squeeze() with no axis drop {name} when it is 1?"
            self._accept(trial, hint=hint if "rank" in str(trial.error) else "")

    def _at_limits(self, free: list[str]) -> None:
        # A limit can be large, so it is tried on a batch of one where that is known to work.
        batches = self.names.batches - self.names.many
        allowed = sorted(self._passed, key=lambda sizes: sum(sizes[name] for name in batches))
        for name, end, sizes in Limits(self.names, allowed, self.pinned).to_try(free):
            if sizes not in self._passed:
                limit = f"{name} = {sizes[name]} is the {end} size that require allows."
                self._must_pass(Plan(sizes), limit)

    def _at_odd(self, sides: list[str]) -> None:
        """Try odd sides for images. A model that halves and doubles them may need even ones."""
        wishes = self.sizes | {name: self.sizes[name] | 1 for name in sides}
        sizes = self.names.nearest(wishes, {*self.pinned, *sides})
        trial = None if sizes in (None, self.sizes) else self._attempt(Plan(sizes or {}))
        if trial is not None and trial.error is not None:
            self.verified.notes.append(f"It fails on odd sides, with {trial.plan}. {_A_LIMIT}")
        elif trial is not None:
            self._accept(trial)

    def _has_a_minimum(self, name: str, error: Exception) -> bool:
        """Whether `name` fails for being small, as under a pool, and not for being 1."""
        lost_an_axis = self.runner.breaks_result(error) and from_text.is_about_a_rank(str(error))
        if name in self.names.batches or lost_an_axis:
            return False
        if name in self.names.sides or is_too_small(error):
            return True
        nearby = filter(None, (self._with(name, size) for size in (2, 3)))
        trials = (self._attempt(Plan(sizes)) for sizes in nearby)
        return any(trial is not None and trial.error is not None for trial in trials)

    def _traced(self, unknown: set[str]) -> None:
        trial = self._trace(unknown)
        # A size that weights were built for is static wherever the model is really used.
        built_for = set()
        for name in unknown - self.names.batches - self.names.many if trial.error else ():
            sizes = self._with(name, 2 * self.sizes[name])
            other = None if sizes is None else self._attempt(Plan(sizes), self.first)
            built_for |= {name} if other is not None and other.error is not None else set()
        if built_for:
            unknown, trial = unknown - built_for, self._trace(unknown - built_for)
        shown = ", ".join(name for name in self.names.all if name in unknown)
        hint = "Hint: In a graph x.shape holds None for an unknown size. tf.shape(x) has them all."
        how = f", traced with {shown} unknown" if shown else ", traced"
        self._accept(trial, how, hint if "None" in str(trial.error) else "")

    def _trace(self, unknown: set[str]) -> Trial:
        inputs = self.runner.inputs(self.first.plan)
        axes = {
            key: {i for i, names in enumerate(of_tensor) if names & unknown}
            for key, of_tensor in inputs.axes.items()
        }
        return self.runner.run(inputs, self.first, unknown=axes)
