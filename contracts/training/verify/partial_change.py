"""Changing the inputs along one axis but for a kept part, and comparing that part of the output."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensor_contracts.backends.protocols.tensors import RAGGED, Facts
from tensor_contracts.backends.registry import dry_runs_in_use
from tensor_contracts.enforce.match import container_access
from tensor_contracts.enforce.match.places import Place, Seen
from tensor_contracts.enforce.match.tensor_matcher import claims_on
from tensor_contracts.enforce.report.unchecked import warn_not_checked
from tensor_contracts.observe.walk import walk
from tensor_contracts.spec import nodes
from tensor_contracts.spec.sizes import Operation, names_in
from tensor_contracts.training.verify.elements import Infeasible
from tensor_contracts.training.verify.inputs import Plan
from tensor_contracts.training.verify.trials import Runner, Trial

# Of the largest output. Rounding differs with the other samples where all share a maximum.
_TOLERANCES = {"float64": 1e-10, "float16": 4e-3, "bfloat16": 2e-2}
_TOLERANCE = 1e-5

Parts = dict[str, tuple[Any, float]]
"""By path, the kept part of an output, and its tolerance."""


class NotComparable(Exception):
    """The comparison cannot be made. The text says why."""


class PartialChange:
    """The runs for the `option` of `verify` that is about the axis `name`, whose size is `count`.

    The inputs keep their shapes, so noise that cannot be turned off is the same under one seed.
    With `every_axis`, an output that has the axis several times is cut along each. `other` is a
    trial at another size, if there has been one.
    """

    def __init__(
        self,
        runner: Runner,
        passed: Trial,
        option: str,
        name: str,
        every_axis: bool,
        other: Trial | None = None,
    ) -> None:
        self._runner, self._passed, self._name, self._other = runner, passed, name, other
        self._option, self._every_axis = f"{option}={name!r}", every_axis
        self.title = runner.target.declaration.title
        size = passed.plan.sizes[name]
        self.count: Any = size[0] if isinstance(size, tuple) and size else size
        self.changed_the_output = False
        self.in_doubt: str | None = None  # an output that has changed by less than its rounding
        self._unchecked: dict[str, None] = {}
        self._is_seeded = False

    def begin(self, noun: str) -> None:
        """Make the run that the others are compared with. May raise `NotComparable`.

        `noun` is what lies along the axis, such as "samples".
        """
        if not isinstance(self.count, int) or self.count < 2:
            raise ValueError(f"{self._option} needs two {noun} or more, but it has {self.count}.")
        everything = range(self.count)
        self._usual = self._run(None)
        if not self._parts(self._usual, everything):
            raise ValueError(
                f"{self._option} compares parts of the output, "
                f"but nothing that {self.title} returns has the axis {self._name}."
            )
        for leaf in walk(self._passed.result).unentered:
            self._unchecked[f"in return{leaf.path}: {leaf.why}"] = None
        for self._is_seeded in (False, True):
            self._usual = self._run(None) if self._is_seeded else self._usual
            if self._difference(self._run(None), everything) is None:
                return
        raise NotComparable("its output differs between runs with one input and seed")

    def leak_into(self, kept: range) -> tuple[str, float] | None:
        """An output whose `kept` part changes with the rest of the inputs, and by how much."""
        changed = self._run(kept)
        self.changed_the_output |= self._difference(changed, range(self.count)) is not None
        after = self._parts(changed, kept)
        for path, (old, tolerance) in self._parts(self._usual, kept).items():
            if tolerance > _TOLERANCE and not np.array_equal(after.get(path, (old,))[0], old, True):
                self.in_doubt = path
        return self._difference(changed, kept)

    def conclude(self, shown: str) -> str:
        """Warn of whatever the runs have left out, and give what they have `shown`."""
        if self._unchecked:
            warn_not_checked(self.title, [f"{self._option} {why}." for why in self._unchecked])
        return shown

    def give_up(self, why: NotComparable) -> str:
        """Warn that nothing was shown, and say so."""
        warn_not_checked(self.title, [f"{self._option}: {why}."])
        return f"Not checked: {self._option}: {why}."

    def _run(self, kept: range | None) -> tuple[dict[str, Any], Any]:
        """The arguments and the result of a run in which all but `kept` is changed."""
        for dry_run in dry_runs_in_use() if self._is_seeded else ():
            dry_run.reseed()
        plan = self._passed.plan._replace(kept=None if kept is None else (self._name, kept))
        try:
            inputs = self._runner.inputs(plan)
        except Infeasible as why:
            raise NotComparable(f"with only a part of its inputs changed, {why}") from None
        for place in inputs.unchanged:
            self._unchecked[f"for {place}: its clauses let no part of it change alone"] = None
        trial = self._runner.run(inputs, self._passed, calm=not plan.training)
        if trial.error is not None:
            mode = "" if plan.training else ", in evaluation mode"
            raise self._runner.failure(trial, f"verify tried {trial.plan}{mode}.")
        return inputs.arguments, trial.result

    def _difference(self, run: tuple[dict[str, Any], Any], kept: range) -> tuple[str, float] | None:
        after = self._parts(run, kept)
        for path, (old, tolerance) in self._parts(self._usual, kept).items():
            new = after.get(path, (old,))[0]
            if new.shape != old.shape:
                return path, np.inf
            scale = np.abs(old[np.isfinite(old)]).max(initial=0)
            close = np.isclose(new, old, rtol=0, atol=tolerance * scale, equal_nan=True)
            if not close.all():
                return path, float(np.abs(new[~close] - old[~close]).max())
        return None

    def _parts(self, run: tuple[dict[str, Any], Any], kept: range) -> Parts:
        arguments, result = run
        matcher = self._runner.match(arguments)
        first = len(matcher.seen)
        matcher.run([("return", self._runner.target.declaration.returns, result)])
        declared = [] if matcher.violations else matcher.seen[first:]  # a generator gives a list
        parts = {path: part for seen in declared for path, part in self._declared(seen, kept)}
        named = {id(seen.value) for seen in declared if _names_its_axes(seen.node)}
        for place, facts in _tensors(result, Place("return")):
            is_open = id(facts.value) not in named and str(place) not in parts
            if is_open and (axes := self._guessed_axes(place, facts)):
                parts.update(_part(place, facts, axes if self._every_axis else axes[:1], kept))
        return parts

    def _declared(self, seen: Seen, kept: range) -> Iterator[tuple[str, Any]]:
        if isinstance(seen.node, nodes.Each) and seen.node.length == self._name:
            for key, item in list(container_access.entries(seen.value))[kept.start : kept.stop]:
                for place, facts in _tensors(item, seen.place.at("item", key)):
                    yield from _part(place, facts, (), kept)
        elif isinstance(seen.node, nodes.TensorSpec) and seen.facts and seen.facts.shape:
            claims = claims_on(seen.node, seen.facts.shape, seen)
            axes = [one.index or 0 for one in claims if one.axis.size == self._name]
            if axes:
                yield from _part(
                    seen.place, seen.facts, axes if self._every_axis else axes[:1], kept
                )
            for size in (one.axis.size for one in claims if not axes and self._every_axis):
                if isinstance(size, Operation) and self._name in names_in(size):
                    why = f"in {seen.place}: its positions are not those of {self._name}"
                    self._unchecked[why] = None

    def _guessed_axes(self, place: Place, facts: Facts) -> list[int]:
        """Where the contract names no axis: those that have the size, and change with it."""
        other = self._shapes_at_another_size.get(str(place))
        return [
            axis
            for axis, size in enumerate(facts.shape or ())
            if size == self.count and (other is None or other[axis : axis + 1] != (size,))
        ]

    @functools.cached_property
    def _shapes_at_another_size(self) -> dict[str, Any]:
        names, plan = self._runner.names, self._passed.plan
        if self._other is not None:
            return _shapes_in(self._other.result)
        if self._name in (*names.given, *names.many):
            return {}
        sizes = names.nearest(plan.sizes | {self._name: 2 * self.count}, {self._name, *names.given})
        try:
            trial = self._runner.attempt(Plan(sizes), self._passed) if sizes else None
        except Infeasible:
            return {}
        return _shapes_in(trial and trial.result)


def _shapes_in(result: Any) -> dict[str, Any]:
    return {str(place): facts.shape for place, facts in _tensors(result, Place("return"))}


def _names_its_axes(node: nodes.Node) -> bool:
    return isinstance(node, nodes.TensorSpec) and all(axis.size is not None for axis in node.axes)


def _part(
    place: Place, facts: Facts, axes: Sequence[int], kept: range
) -> Iterator[tuple[str, Any]]:
    if facts.dtype not in ("string", "object", "key") and facts.backend.values_are(facts) == "here":
        array = _as_array(facts)
        for axis in axes:
            array = np.take(array, kept, axis)
        wide = np.array(array, complex if array.dtype.kind == "c" else float)
        yield str(place), (wide, _TOLERANCES.get(facts.dtype, _TOLERANCE))


def _as_array(facts: Facts) -> Any:
    """The tensor with all of its axes. The rows of a ragged one are filled up with zeros."""
    shape, to_numpy = facts.shape or (), facts.backend.to_numpy
    if RAGGED not in shape:
        return to_numpy(facts.value, True)
    rows = [to_numpy(facts.value[i], True) for i in range(shape[0])]
    widest = np.max([row.shape for row in rows], 0)
    return np.stack([np.pad(row, [(0, gap) for gap in widest - row.shape]) for row in rows])


def _tensors(value: Any, place: Place) -> Iterator[tuple[Place, Facts]]:
    for leaf, facts in walk(value).tensors:
        yield place._replace(trail=(*place.trail, *leaf.trail)), facts
