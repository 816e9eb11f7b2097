"""Inferring a spec from layouts: what most samples are, so that the rest show as outliers.

The samples of one layout are handled together, as the rows of an array. So the work in Python
grows with the number of layouts, not with the number of samples or the length of their lists.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.backends import registry
from tensor_contracts.observe.axes import Axis, commonest, customary_names, is_rare, name_axes
from tensor_contracts.observe.layouts import Layout
from tensor_contracts.observe.stand_ins import class_for
from tensor_contracts.spec import dtypes
from tensor_contracts.spec.structures import Written, any_of

Draft = Callable[[bool], Written]
"""Gives the form once the axes have names: the strict one, or the one to show."""


class Observed(NamedTuple):
    """The samples of one layout."""

    layout: Layout
    rows: Any  # an array that has each sample's position, and then its sizes
    not_finite: list[bool]  # for each tensor, whether it ever held a NaN or an infinity


class Inferred(NamedTuple):
    """An inferred spec. It only asks sizes to equal each other, or one of its `numbers`."""

    shown: Written
    strict: Written  # has no value clauses, but has the classes of text, which no spec can write
    numbers: frozenset[int]


def infer(observed: Iterable[Observed], batched: bool) -> Inferred:
    """The spec that all but the outliers fit. If `batched`, the first axis is that of a batch."""
    seen = []
    for layout, rows, not_finite in sorted(observed, key=lambda one: repr(one.layout)):
        if len(rows):
            part = _located(layout, itertools.count(1), iter(not_finite))
            seen.append(_Seen(part, rows, np.broadcast_to(np.int64(1), len(rows))))
    inference = _Inference(batched)
    draft = inference.draft(seen, root=True)
    name_axes(inference.axes)
    fixed = {int(axis.text) for axis in inference.axes if axis.text and axis.text.isdecimal()}
    return Inferred(draft(False), draft(True), frozenset({*fixed, *range(inference.longest + 1)}))


class _Part(NamedTuple):
    """A layout, with the columns in which its sizes lie."""

    layout: Layout
    columns: list[int]  # a tensor's axes; or a sequence's length, and then that of each run
    inner: list[_Part]
    not_finite: bool


def _located(layout: Layout, columns: Iterator[int], not_finite: Iterator[bool]) -> _Part:
    if layout.tag == "tensor":
        return _Part(layout, list(itertools.islice(columns, layout.rank)), [], next(not_finite))
    own, inner = [next(columns)] if layout.tag == "runs" else [], []
    for part in layout.parts:
        if layout.tag == "runs":
            own.append(next(columns))
        inner.append(_located(part, columns, not_finite))
    return _Part(layout, own, inner, any(part.not_finite for part in inner))


class _Seen(NamedTuple):
    """A part, in some of the samples of one layout."""

    part: _Part
    rows: Any
    weights: Any  # how many times it occurs in each of those samples

    @property
    def layout(self) -> Layout:
        return self.part.layout

    def where(self, chosen: Any) -> list[_Seen]:
        if chosen.all():
            return [self]
        return [_Seen(self.part, self.rows[chosen], self.weights[chosen])] if chosen.any() else []

    def axis(self, index: int) -> Any:
        return self.rows[:, self.part.columns[index]]

    def lengths(self) -> Any:
        if self.layout.tag == "items":
            return np.broadcast_to(len(self.part.inner), len(self.rows))
        return self.axis(0)

    def items(self) -> list[_Seen]:
        if self.layout.tag == "items":
            return [_Seen(part, self.rows, self.weights) for part in self.part.inner]
        runs = enumerate(self.part.inner, 1)
        return [_Seen(part, self.rows, self.weights * self.axis(run)) for run, part in runs]

    def item(self, index: int) -> list[_Seen]:
        if self.layout.tag == "items":
            return [self._replace(part=self.part.inner[index])]
        found, end = [], 0
        for run, part in enumerate(self.part.inner, 1):
            start, end = end, end + self.axis(run)
            found += self._replace(part=part).where((start <= index) & (index < end))
        return found


def _joined(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _weight(seen: list[_Seen]) -> int:
    return sum(int(one.weights.sum()) for one in seen)


def _weights(seen: list[_Seen]) -> Any:
    return _joined([one.weights for one in seen])


def _samples(seen: list[_Seen]) -> Any:
    return _joined([one.rows[:, 0] for one in seen])


def _grouped(seen: list[_Seen], key: Callable[[Layout], Any]) -> dict[Any, list[_Seen]]:
    groups = defaultdict(list)
    for one in seen:
        groups[key(one.layout)].append(one)
    return groups


def _commonest(seen: list[_Seen], key: Callable[[Layout], Any]) -> tuple[Any, list[_Seen]]:
    return max(_grouped(seen, key).items(), key=lambda pair: _weight(pair[1]))


def _family(layout: Layout) -> str | type:
    if layout.tag in ("text", "other"):
        return class_for(layout)
    return "sequence" if layout.tag in ("items", "runs") else layout.tag


def _anything(strict: bool) -> Written:
    return "..."


class _Inference:
    def __init__(self, batched: bool) -> None:
        self.batched = batched
        self.axes: list[Axis] = []
        self.longest = 0  # of the tuples in the spec

    def draft(
        self, seen: list[_Seen], absent: int = 0, root: bool = False, inner: bool = False
    ) -> Draft:
        """The spec of one place. `absent` samples lack the place; an `inner` one is in an Each."""
        present = [one for one in seen if one.layout.tag != "none"]
        if not present or any(one.layout.tag == "any" for one in present):
            return _anything
        family, usual = _commonest(present, _family)
        if family == "tensor":
            draft = self._tensor(usual, inner)
        elif family == "fields":
            draft = self._fields(usual, inner)
        elif family == "sequence":
            draft = self._sequence(usual, inner)
        elif is_rare(_weight(present) - _weight(usual), _weight(present)):
            draft = lambda strict: ("instance", family) if strict else "..."  # noqa: E731
        else:
            return _anything
        total = _weight(seen) + absent
        if root or is_rare(total - _weight(present), total):
            return draft
        return lambda strict: _or_none(draft(strict))

    def _axis(self, sizes: list[Any], seen: list[_Seen], wish: str, may_vary: bool) -> Axis:
        axis = Axis(_joined(sizes), _weights(seen), _samples(seen), wish, may_vary)
        self.axes.append(axis)
        return axis

    def _tensor(self, seen: list[_Seen], inner: bool) -> Draft:
        dtype = _commonest(seen, lambda layout: layout.dtype)[0]
        dtype = dtype if dtypes.dtypes_named(dtype, None) else ""
        arrays = [one for one in seen if one.layout.rank]
        if dtype and len({one.layout.name for one in arrays}) > 1:  # they would not stack
            framework = registry.FRAMEWORKS.get(_commonest(arrays, lambda layout: layout.name)[0])
            dtype = framework.prefix + dtype if framework else dtype
        rank, usual = _commonest(seen, lambda layout: layout.rank)
        sizes = [[one.axis(index) for one in usual] for index in range(rank)]
        shape = [commonest(_joined(axis), _weights(usual))[0] for axis in sizes]
        leading = ["b"] if self.batched and not inner and rank > 0 else []
        wishes = leading + customary_names(shape[len(leading) :])
        axes = [self._axis(sizes[i], usual, wish, wish == "b") for i, wish in enumerate(wishes)]
        clause = " finite" if any(one.part.not_finite for one in seen) else ""

        def form(strict: bool) -> Written:
            shape = " ".join(str(axis.text) for axis in axes)
            return f"{dtype}[{shape}]{'' if strict else clause}"

        return form

    def _fields(self, seen: list[_Seen], inner: bool) -> Draft:
        fields: dict[Hashable, list[_Seen]] = defaultdict(list)
        for one in seen:
            for key, part in zip(one.layout.keys, one.part.inner, strict=True):
                fields[key].append(_Seen(part, one.rows, one.weights))
        total = _weight(seen)
        drafts = {
            key: self.draft(values, total - _weight(values), inner=inner)
            for key, values in fields.items()
            if not is_rare(_weight(values), total) or any(one.part.not_finite for one in values)
        }
        return lambda strict: ("fields", *[(key, one(strict)) for key, one in drafts.items()])

    def _sequence(self, seen: list[_Seen], inner: bool) -> Draft:
        lengths = [one.lengths() for one in seen]
        length = commonest(_joined(lengths), _weights(seen))[0]
        usual = [part for one in seen for part in one.where(one.lengths() == length)]
        roles = [one for one in usual if _has_roles(one.layout)]
        if _weight(roles) * 2 > _weight(usual) and _weight(usual) * 3 >= _weight(seen) * 2:
            self.longest = max(self.longest, length)
            places = [[part for one in usual for part in one.item(i)] for i in range(length)]
            drafts = [self.draft(place, inner=inner) for place in places]
            return lambda strict: ("items", *[one(strict) for one in drafts])
        items = [item for one in seen for item in one.items()]
        name = _commonest(seen, lambda layout: layout.name)[0]
        if name == "mapping":  # its len() may count rows, as that of a DataFrame does
            mixed = self._mixed(items)
            return lambda strict: ("each", mixed(strict), None)
        # A list of frames may well be longer than the others. A vector of numbers may not.
        is_vector = inner or all(_is_number(one.layout) for one in items)
        axis = self._axis(lengths, seen, "", may_vary=not is_vector)
        item = self.draft(items, inner=True) if name in ("list", "tuple") else self._mixed(items)
        return lambda strict: ("each", item(strict), _length(str(axis.text)))

    def _mixed(self, items: list[_Seen]) -> Draft:
        """The spec of items that may each have a role, in a container that only `Each` fits."""
        groups = _grouped(items, lambda layout: (_family(layout), layout.dtype, layout.rank))
        counts = {key: len(np.unique(_samples(group))) for key, group in groups.items()}
        usual = [key for key, count in counts.items() if not is_rare(count, max(counts.values()))]
        if len(usual) < 2 or any(one.layout.tag == "any" for one in items):
            return self.draft(items, inner=True)
        drafts = [self.draft(groups[key], inner=True) for key in usual if key[0] != "none"]
        nothing = ["None"] if len(drafts) < len(usual) else []

        def form(strict: bool) -> Written:
            options = [draft(strict) for draft in drafts]
            return "..." if "..." in options else any_of(*options, *nothing)

        return form


def _is_number(layout: Layout) -> bool:
    return layout.tag == "tensor" and layout.name == "python"


def _has_roles(layout: Layout) -> bool:
    """Whether each item has a role: in a tuple, or in a short list where no plain value repeats."""
    plain = [part for part in layout.parts if _is_number(part) or part.tag in ("none", "text")]
    return layout.tag == "items" and (layout.name == "tuple" or len(set(plain)) == len(plain))


def _or_none(form: Written) -> Written:
    if form == "...":
        return form
    return f"{form} | None" if isinstance(form, str) else any_of(form, "None")


def _length(text: str) -> str | int | None:
    return int(text) if text.isdecimal() else None if text == "_" else text
