"""The error for samples that do not make a batch: which, where, and what to do."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tensor_contracts.backends.lookup import describe
from tensor_contracts.data.assembly import Disagreement, Level, Trail
from tensor_contracts.data.origins import Origin
from tensor_contracts.data.samples import ROOT
from tensor_contracts.enforce import report
from tensor_contracts.enforce.errors import ContractError, Violation
from tensor_contracts.enforce.places import Place, show_sizes, show_value
from tensor_contracts.spec.sizes import names_in, show_size

_MAX_DISAGREEMENTS = 3
_MAX_SAMPLES = 4
_KINDS = {"size": "shape", "excess": "shape", "length": "structure", "keys": "structure"}
_KINDS |= {"unstackable": "type", "fill": "value"}
_SAMPLER = "or batch samples of one size together with tc.BucketSampler."


def error_of(
    found: list[Disagreement], samples: Sequence[Any], origins: list[Origin]
) -> ContractError:
    cases = [_Case(one, samples, origins) for one in found]
    lines = [line for case in cases[:_MAX_DISAGREEMENTS] for line in case.lines()]
    if len(cases) > _MAX_DISAGREEMENTS:
        lines.append(f"... and {len(cases) - _MAX_DISAGREEMENTS:,} more parts that differ.")
    hints = dict.fromkeys(f"Hint: {case.hint()}" for case in cases[:_MAX_DISAGREEMENTS])
    heading = report.heading(f"the batch with {cases[0].origin(cases[0].odd[0]).title}")
    text = "\n".join([heading, *lines, "", *hints])
    return ContractError(text, [one for case in cases for one in case.violations()])


def _locate(trail: Trail, row: int) -> tuple[int, Place]:
    """The sample that a row of a column belongs to, and the place in it."""
    steps = []
    for step in reversed(trail):
        if isinstance(step, Level):
            starts = list(accumulate(step.lengths, initial=0))
            outer = min(bisect.bisect_right(starts, row), len(step.lengths)) - 1
            step, row = ("item", row - starts[outer]), outer
        steps.append(step)
    return row, Place(ROOT, tuple(reversed(steps)))


def _shown(what: str, value: Any) -> str:
    if what in ("type", "unstackable"):
        facts = describe(value)
        if facts is not None:
            return "a tensor" if what == "type" else f"an array of {facts.dtype}"
        return "None" if value is None else f"a {show_value(value, None).partition(' of ')[0]}"
    if what == "keys":
        return "present" if value else "missing"
    return str(len(value) if what == "rank" else value)


class _Case:
    def __init__(self, one: Disagreement, samples: Sequence[Any], origins: list[Origin]) -> None:
        self.one, self.samples, self.origins = one, samples, origins
        self.values = [_shown(one.what, value) for value in one.found]
        self.counts = Counter(self.values)
        self.usual = max(self.counts, key=lambda value: (value != "None", self.counts[value]))
        if one.what == "excess":
            self.odd = [row for row, size in enumerate(one.found) if size > one.allowed]
        else:
            self.odd = [row for row, value in enumerate(self.values) if value != self.usual] or [0]
        self.name = "" if one.size is None else show_size(one.size)

    def origin(self, row: int) -> Origin:
        return self.origins[_locate(self.one.trail, row)[0]]

    def violations(self) -> list[Violation]:
        one = self.one
        expected = f"at most {one.allowed}" if one.what == "excess" else self.usual
        kind = _KINDS.get(one.what, one.what)
        return [
            Violation(str(place), kind, expected, self.values[row], self.origins[sample].index)
            for row, (sample, place) in self._first_in_each_sample()
        ]

    def _first_in_each_sample(self) -> list[tuple[int, tuple[int, Place]]]:
        first: dict[int, tuple[int, tuple[int, Place]]] = {}
        for row in self.odd:
            sample, place = _locate(self.one.trail, row)
            first.setdefault(sample, (row, (sample, place)))
        return list(first.values())

    def _has(self, row: int) -> str:
        one, value = self.one, self.values[row]
        if one.what in ("type", "keys", "unstackable"):
            return f"is {value}"
        if one.what == "rank":
            return f"has rank {value} and shape {show_sizes(tuple(one.found[row]))}"
        if one.what in ("dtype", "device", "fill"):
            return f"is on {value}" if one.what == "device" else f"has dtype {value}"
        said = f"has length {value}" if one.axis is None else f"has size {value} on axis {one.axis}"
        return said + (f" ({self.name} = {value})" if self.name else "")

    def lines(self) -> list[str]:
        one, odd = self.one, self._first_in_each_sample()
        lines = [
            f"  {self.origins[sample].label}: {place} {self._has(row)}"
            for row, (sample, place) in odd[:_MAX_SAMPLES]
        ]
        if len(odd) > _MAX_SAMPLES:
            lines.append(f"  ... and {len(odd) - _MAX_SAMPLES:,} more")
        if one.what == "excess":
            return [f"A sample is longer than the {one.allowed} that pad allows:", *lines]
        if one.what == "fill":
            return [f"The fill {one.allowed!r} does not fit the dtype:", *lines]
        if one.what == "unstackable":
            return ["No sample can be stacked at this place:", *lines]
        return [self._verdict(), *lines, f"  {self._the_others({at[0] for _, at in odd})}"]

    def _the_others(self, odd: set[int]) -> str:
        others = [origin.label for i, origin in enumerate(self.origins) if i not in odd]
        verb = "is" if self.one.what in ("type", "keys") else "has"
        if len(others) == 1:
            return f"in {others[0]} it {verb} {self.usual}"
        who = f"the other {len(others):,} samples" if others else "most other items"
        return f"in {who} it {verb} {self.usual}"

    def _verdict(self) -> str:
        if self._inconsistent():
            return "A sample is inconsistent: one of its items differs from the rest."
        if self.one.what in ("size", "length"):
            return f"Samples differ in {'channels' if self._channels() else 'length'}:"
        words = {"keys": "their keys", "type": "kind"}
        return f"Samples differ in {words.get(self.one.what, self.one.what)}:"

    def _channels(self) -> bool:
        one = self.one
        image = one.what == "size" and one.allowed == 3 and one.axis in (0, 2)
        named = self.name.lower() in ("", "c", "ch", "channels")
        return image and named and set(self.counts) <= {"1", "3", "4"} and "3" in self.counts

    def _inconsistent(self) -> bool:
        """Whether the odd value lies in a list whose other items are like those of other samples."""
        sample, place = _locate(self.one.trail, self.odd[0])
        if self.one.what not in ("size", "rank", "dtype") or self.name[:1] == "?" or not place.trail:
            return False
        items = self.samples[sample]
        for kind, key in place.trail[:-1]:
            items = getattr(items, str(key)) if kind == "attribute" else items[key]
        if not isinstance(items, (list, tuple)) or len(items) < 3:
            return False
        facts = [describe(item) for item in items]
        layouts = Counter(one and (one.dtype, one.shape) for one in facts)
        own = facts[place.trail[-1][1]] if type(place.trail[-1][1]) is int else None
        most, count = layouts.most_common(1)[0]
        return own is not None and count > len(items) / 2 and (own.dtype, own.shape) != most

    def hint(self) -> str:
        one, label = self.one, self.origin(self.odd[0]).label
        if one.what == "excess":
            return "Pass truncate=True to cut it, or pad to a greater length."
        if one.what == "fill":
            return "Give each part of the sample its own fill, as in fill={'labels': -100}."
        if one.what == "unstackable":
            return "Have the dataset turn it into a tensor, or leave it out of the sample."
        if self._inconsistent():
            return f"That looks like corrupt data, which padding would hide. Mend {label}."
        if self._channels():
            return f"Mend {label}: convert every image to one mode, as with image.convert('RGB')."
        if one.what == "dtype":
            return f"Nothing is cast in silence. Mend {label}: have the dataset give one dtype."
        if one.what not in ("size", "length"):
            return f"Mend {label}, or leave it out. tc.audit(dataset) finds all such samples."
        names = [] if one.size is None else names_in(one.size)
        name = names[0] if names else "n"
        how = "tc.Each(..., 'n')" if one.axis is None else "'float32[n 64]'"
        first = "" if names else f"name that size in a spec, as in {how}, and "
        return (
            f"If the length may vary, {first}give tc.collate pad={name!r} (to cut, "
            f"pad={{{name!r}: {self.usual}}} and truncate=True) or ragged={name!r}, {_SAMPLER}"
        )
