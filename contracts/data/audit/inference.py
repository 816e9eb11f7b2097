"""Inferring a spec from stand-ins: what most samples are, so that the rest show as outliers."""

from __future__ import annotations

import itertools
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.backends.lookup import describe
from tensor_contracts.data.audit.layouts import Hollow, stand_in
from tensor_contracts.data.audit.tally import Tally
from tensor_contracts.spec import dtypes
from tensor_contracts.spec.structures import Written, any_of

_MAX_EXAMPLES = 20_000
_PREFIXES = {"torch": "torch.", "numpy": "np.", "tensorflow": "tf.", "jax": "jnp."}
_NAMES = ("n", "m", "k", "p", "q", "r")
_MAX_COMPARED = 64  # axes that an axis is tried against for a shared name

Draft = Callable[[bool], Written]
"""Gives the form once the axes have names. A strict one also has the types that specs lack."""


class Example(NamedTuple):
    value: Any
    weight: int  # how many times it occurred
    sample: int  # the same for all that lie in one sample


def is_rare(count: float, total: float) -> bool:
    """Whether `count` of `total` are outliers, and no part of what the data is like."""
    return count <= total / 20 or (count <= 1 and total >= 5)


def infer(tally: Tally, batched: bool) -> tuple[Written, Written]:
    """The spec to show, and a stricter one that also finds a `None` among strings."""
    inference = _Inference(batched)
    draft = inference.draft(list(_examples(tally)), root=True)
    inference.name_axes()
    return draft(False), draft(True)


def _examples(tally: Tally) -> Iterator[Example]:
    """The distinct rows: of all samples, or of a random share and those with an extreme size."""
    share = min(1.0, _MAX_EXAMPLES / max(tally.checked, 1))
    numbers = itertools.count()
    for layout, kind in sorted(tally.kinds.items(), key=lambda pair: repr(pair[0])):
        rows = kind.table.rows()
        rows = rows[np.argsort(rows[:, 0], kind="stable"), 1:]
        if share < 1 and len(rows):
            chosen = np.random.default_rng(0).integers(len(rows), size=int(share * len(rows)) + 1)
            rows = rows[np.union1d(chosen, [*rows.argmin(0), *rows.argmax(0)]).astype(int)]
        for row, count in Counter(map(tuple, rows.tolist())).items():
            yield Example(stand_in(layout, iter(row)), count, next(numbers))


def _weight(examples: list[Example]) -> int:
    return sum(one.weight for one in examples)


def _commonest(examples: list[Example], key: Callable[[Any], Any]) -> tuple[Any, list[Example]]:
    groups = defaultdict(list)
    for one in examples:
        groups[key(one.value)].append(one)
    return max(groups.items(), key=lambda pair: _weight(pair[1]))


def _family(value: Any) -> str | type:
    if isinstance(value, (Hollow, int, float, complex)):
        return "tensor"
    if isinstance(value, (dict, types.SimpleNamespace)):
        return "fields"
    return "sequence" if isinstance(value, (tuple, list)) else type(value)


def _shape(value: Any) -> tuple[int | None, ...]:
    return value.shape if isinstance(value, Hollow) else ()


def _dtype(value: Any) -> str:
    facts = describe(value)
    assert facts is not None
    return facts.dtype


class _Axis:
    """`text` is a number or `_`; or `None` while it waits for a name."""

    def __init__(self, seen: list[Example], wish: str = "", may_vary: bool = False) -> None:
        self.wish, self.by_sample = wish, {one.sample: one for one in seen}
        counts: Counter[int | None] = Counter()
        mixed = set()
        for one in seen:
            counts[one.value] += one.weight
            if one.value != self.by_sample[one.sample].value:
                mixed.add(one.sample)
        (usual, count), total = counts.most_common(1)[0], counts.total()
        channels = wish == "c" and usual == 3 and set(counts) <= {1, 2, 3, 4}
        self.text: str | None = None
        if None in counts:
            self.text = "_"
        elif count == total or (not may_vary and (channels or is_rare(total - count, total))):
            self.text = str(usual)
        elif not is_rare(len(mixed), len(self.by_sample)):
            self.text = "_"  # it differs between the items of one sample

    def agrees_with(self, other: _Axis) -> bool:
        pairs = [(a, b) for k, a in self.by_sample.items() if (b := other.by_sample.get(k))]
        weights = [(min(a.weight, b.weight), a.value, b.value) for a, b in pairs]
        agreed = {a for _, a, b in weights if a == b}
        differ = sum(weight for weight, a, b in weights if a != b)
        return len(agreed) > 1 and is_rare(differ, sum(weight for weight, _, _ in weights))


class _Inference:
    def __init__(self, batched: bool) -> None:
        self.batched = batched
        self.axes: list[_Axis] = []

    def name_axes(self) -> None:
        """Axes that are equal in nearly every sample share a name."""
        named: list[_Axis] = []
        spare = itertools.chain(_NAMES, (f"n{i}" for i in itertools.count(2)))
        for axis in self.axes:
            if axis.text is None:
                twin = next(filter(axis.agrees_with, named[:_MAX_COMPARED]), None)
                free = axis.wish and all(axis.wish != other.text for other in named)
                axis.text = twin.text if twin else axis.wish if free else next(spare)
                named += [axis] * (twin is None)

    def draft(self, examples: list[Example], root: bool = False, inner: bool = False) -> Draft:
        present = [one for one in examples if one.value is not None]
        if not present:
            return lambda strict: ("instance", object) if strict and not root else "..."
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
            return lambda strict: "..."
        total = _weight(examples)
        if root or is_rare(total - _weight(present), total):
            return draft
        return lambda strict: "..." if draft(strict) == "..." else _or_none(draft(strict))

    def _axis(self, seen: list[Example], wish: str = "", may_vary: bool = False) -> _Axis:
        self.axes.append(_Axis(seen, wish, may_vary))
        return self.axes[-1]

    def _tensor(self, examples: list[Example], inner: bool) -> Draft:
        dtype = _commonest(examples, _dtype)[0]
        dtype = dtype if dtypes.dtypes_named(dtype, None) else ""
        arrays = [one for one in examples if _shape(one.value)]
        if dtype and len({type(one.value) for one in arrays}) > 1:  # they would not stack
            dtype = _PREFIXES.get(_commonest(arrays, type)[0].__name__, "") + dtype
        rank, usual = _commonest(examples, lambda value: len(_shape(value)))
        leading = self.batched and not inner and rank > 0
        wishes = ["b"] * leading + _axis_names(_commonest(usual, _shape)[0][leading:])
        axes = [
            self._axis([one._replace(value=one.value.shape[i]) for one in usual], wish, wish == "b")
            for i, wish in enumerate(wishes)
        ]
        return lambda strict: f"{dtype}[{' '.join(str(axis.text) for axis in axes)}]"

    def _fields(self, examples: list[Example], inner: bool) -> Draft:
        records = [getattr(one.value, "__dict__", one.value) for one in examples]
        counts: Counter[Any] = Counter()
        for record, one in zip(records, examples, strict=True):
            counts.update(dict.fromkeys(record, one.weight))
        drafts = {}
        for key, count in counts.items():
            if not is_rare(count, _weight(examples)):
                pairs = zip(records, examples, strict=True)
                values = [one._replace(value=record.get(key)) for record, one in pairs]
                drafts[key] = self.draft(values, inner=inner)
        return lambda strict: ("fields", *[(key, one(strict)) for key, one in drafts.items()])

    def _sequence(self, examples: list[Example], inner: bool) -> Draft:
        length, usual = _commonest(examples, len)
        # The items of a tuple each have a role, and so do those of a short list that differ.
        roles = [one for one in usual if isinstance(one.value, tuple) or _all_differ(one.value)]
        if _weight(roles) * 2 > _weight(usual) and _weight(usual) * 3 >= _weight(examples) * 2:
            drafts = [
                self.draft([one._replace(value=one.value[i]) for one in usual], inner=inner)
                for i in range(length)
            ]
            return lambda strict: ("items", *[one(strict) for one in drafts])
        items = []
        for one in examples:
            distinct = {id(item): item for item in one.value}
            for key, count in Counter(map(id, one.value)).items():
                items.append(Example(distinct[key], count * one.weight, one.sample))
        # A list of frames may well be longer than the others. A vector of numbers may not.
        is_vector = inner or all(isinstance(one.value, (int, float)) for one in items)
        lengths = [one._replace(value=len(one.value)) for one in examples]
        axis, item = self._axis(lengths, may_vary=not is_vector), self.draft(items, inner=True)
        return lambda strict: ("each", item(strict), _length(str(axis.text)))


def _or_none(form: Written) -> Written:
    return f"{form} | None" if isinstance(form, str) else any_of(form, "None")


def _length(text: str) -> str | int | None:
    return int(text) if text.isdecimal() else None if text == "_" else text


def _all_differ(items: list[Any]) -> bool:
    """The items of a run are one object."""
    return len(items) > 1 and len(set(map(id, items))) == len(items)


def _axis_names(shape: tuple[int | None, ...]) -> list[str]:
    """The customary names, for what looks like an image."""
    if len(shape) == 3 and all(size is not None for size in shape):
        first, middle, last = (size or 0 for size in shape)
        if first in (1, 3, 4) and min(middle, last) > first:
            return ["c", "h", "w"]
        if last in (1, 3, 4) and min(first, middle) > 4:
            return ["h", "w", "c"]
    return [""] * len(shape)
