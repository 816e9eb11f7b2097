"""The outline of a value: its structure, dtypes and sizes, with none of its elements.

The audit's survey would not do here. It reads elements, and enters whatever an object refers to,
which for a function's arguments is models, tokenizers and caches.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tensor_contracts.backends import registry
from tensor_contracts.backends.containers import kind_of, parts_of
from tensor_contracts.backends.protocols.recording import OpenAxis
from tensor_contracts.backends.protocols.tensors import RAGGED, Facts, Unchecked
from tensor_contracts.spec import dtypes

OPEN = -1
"""In place of a size that a trace leaves unknown."""
UNEVEN = -2
"""In place of the size of a ragged axis. Lower numbers stand for sizes that differ among the items
of a collection: two axes have the same number if they agree item by item."""
FIRST_PLACEHOLDER = 2**48
"""While a call runs, its open sizes are numbered from here."""

_MAX_DEPTH = 5
_MAX_ITEMS = 8  # past that, a sequence's items are taken to have no roles of their own
_MAX_KEYS = 32
_MAX_KINDS = 4  # of items in one collection
_WEIGHT_CLASSES = ("Parameter", "Variable", "Param")
_GROUPS = ("float", "int", "complex")


class Outline(NamedTuple):
    """What `name`, `sizes` and `parts` hold depends on the `kind`.

    tensor    its kind of dtype and its shape. `marks` may have "weight", "channels last", and
              "unusual" for a class that is not the framework's usual one
    unranked  a tensor whose rank a trace leaves unknown
    number    a Python number, with its kind of dtype
    items     a short "tuple" or "list", with a part for each item
    fields    a part for each of its `keys`; `marks` has those that its class lets be `None`
    each      any other collection: its length, and a part for each kind of item in it
    none      `None`
    other     anything else
    """

    kind: Literal["tensor", "unranked", "number", "items", "fields", "each", "none", "other"]
    name: str = ""
    sizes: tuple[int, ...] = ()
    parts: tuple[Outline, ...] = ()
    keys: tuple[Hashable, ...] = ()
    marks: tuple[Hashable, ...] = ()
    framework: str = ""

    def all_sizes(self) -> Iterator[int]:
        yield from self.sizes
        for part in self.parts:
            yield from part.all_sizes()

    def with_sizes(self, change: Callable[[int], int]) -> Outline:
        if not (self.sizes or self.parts):
            return self
        parts = tuple([part.with_sizes(change) for part in self.parts])
        return self._replace(sizes=tuple(map(change, self.sizes)), parts=parts)

    def without_sizes(self) -> Outline:
        """What all values of the same layout share. An open or ragged axis stays marked."""
        return self.with_sizes(lambda size: size if size in (OPEN, UNEVEN) else 0)

    def has_tensors(self) -> bool:
        return self.kind in ("tensor", "unranked") or any(x.has_tensors() for x in self.parts)


NONE, OTHER = Outline("none"), Outline("other")
_NUMBERS: dict[type, Outline] = {
    cls: Outline("number", cls.__name__) for cls in (bool, int, float, complex)
}


class Outliner:
    """Outlines the values of one call. `open_axes` has the axis behind each placeholder."""

    def __init__(self) -> None:
        self.open_axes: list[OpenAxis] = []
        self.has_met_a_proxy = False  # which contracts let pass, as under `torch.fx`

    def outline(self, value: Any, depth: int = 0) -> Outline:
        if value is None:
            return NONE
        cls: type = type(value)
        if (number := _NUMBERS.get(cls)) is not None:
            return number
        kind = kind_of(value)
        if kind == "tensor" or (kind == "object" and registry.framework_of(cls)):
            return self._tensor(value)
        if kind in ("atom", "opaque") or depth > _MAX_DEPTH:
            return OTHER
        if kind == "sequence":
            return self._sequence(value, depth + 1)
        if kind != "mapping" and callable(value):
            return OTHER
        if kind == "object":
            return self._object(value)
        return self._record(value, list(parts_of(value, kind)), depth + 1)

    def _tensor(self, value: Any) -> Outline:
        try:
            facts = registry.describe(value)
        except Unchecked:
            facts, self.has_met_a_proxy = None, True
        if facts is None:
            return OTHER
        if facts.framework == "python":
            return Outline("number", _kind_of_dtype(facts.dtype))
        if facts.shape is None:
            return Outline("unranked", _kind_of_dtype(facts.dtype))
        sizes = [n if type(n) is int else self._size(facts, i) for i, n in enumerate(facts.shape)]
        cls: type = type(value)
        dtype, marks = _kind_of_dtype(facts.dtype), _marks(cls, facts.framework)
        return Outline("tensor", dtype, tuple(sizes), (), (), marks, facts.framework)

    def _size(self, facts: Facts, axis: int) -> int:
        size = (facts.shape or ())[axis]
        if size is RAGGED:
            return UNEVEN
        if hasattr(size, "__index__"):
            return int(size)
        if size.backend.has_example(size) and (example := size.backend.show_size(size)).isdigit():
            return int(example)
        self.open_axes.append((facts.value, axis))
        return FIRST_PLACEHOLDER + len(self.open_axes) - 1

    def _sequence(self, items: Any, depth: int) -> Outline:
        if not isinstance(items, (tuple, list)):
            return OTHER  # to go through it might load data, or use it up
        if len(items) > _MAX_ITEMS and not hasattr(items, "_fields"):
            classes = set(map(type, items))
            if classes <= {*_NUMBERS, str}:
                kinds = sorted(_NUMBERS.get(cls, OTHER) for cls in classes)
                return Outline("each", sizes=(len(items),), parts=tuple(kinds))
            return as_each([self.outline(item, depth) for item in items])
        parts = tuple([self.outline(item, depth) for item in items])
        return Outline("items", "tuple" if isinstance(items, tuple) else "list", parts=parts)

    def _object(self, value: Any) -> Outline:
        """An object whose class declares no fields counts only for the tensors that it holds."""
        public = [(k, x) for k, x in parts_of(value, "object") if not str(k).startswith("_")]
        held = [(k, x) for k, x in public if type(x) not in _NUMBERS and kind_of(x) == "tensor"]
        return self._record(value, held, _MAX_DEPTH) if held else OTHER

    def _record(self, record: Any, pairs: list[tuple[Hashable, Any]], depth: int) -> Outline:
        parts = [self.outline(part, depth) for _, part in pairs]
        keys = tuple([key for key, _ in pairs])
        if len(keys) > _MAX_KEYS or not all(type(key) is str for key in keys):
            return as_each(parts) if isinstance(record, dict) else OTHER
        cls: type = type(record)
        return Outline("fields", parts=tuple(parts), keys=keys, marks=_optional_fields(cls))


def as_each(items: Sequence[Outline]) -> Outline:
    """The outline of a collection whose items have no roles of their own."""
    kinds: dict[Outline, list[Outline]] = {}
    for item in items:
        kinds.setdefault(item.without_sizes(), []).append(item)
    if len(kinds) > _MAX_KINDS:
        return OTHER
    parts = tuple([_merged(kinds[layout]) for layout in sorted(kinds, key=repr)])
    return Outline("each", sizes=(len(items),), parts=parts)


def _merged(alike: list[Outline]) -> Outline:
    columns: Iterable[tuple[int, ...]] = zip(*(item.all_sizes() for item in alike), strict=True)
    sizes = iter([x[0] if len(set(x)) == 1 else UNEVEN - 1 - hash(x) % 2**31 for x in columns])
    return _refilled(alike[0], sizes)


def _refilled(outline: Outline, sizes: Iterator[int]) -> Outline:
    own = tuple([next(sizes) for _ in outline.sizes])
    return outline._replace(sizes=own, parts=tuple([_refilled(x, sizes) for x in outline.parts]))


@functools.lru_cache(maxsize=256)
def _kind_of_dtype(dtype: str) -> str:
    """The word that a contract would use: "float" for any float. Empty if a spec has none."""
    group = next((name for name in _GROUPS if dtype in dtypes.GROUPS[name]), None)
    if group is None and dtype in dtypes.UNSIGNED and dtype != "uint8":
        return "uint"
    return group or (dtype if dtypes.dtypes_named(dtype, None) else "")


@functools.lru_cache(maxsize=256)
def _marks(cls: type, framework: str) -> tuple[str, ...]:
    is_weight = any(base.__name__ in _WEIGHT_CLASSES for base in cls.__mro__)
    record = registry.FRAMEWORKS.get(framework)
    marks = {
        "weight": is_weight,
        "channels last": record is not None and record.channels_last,
        "unusual": registry.framework_of(cls) is not record,
    }
    return tuple(mark for mark, holds in marks.items() if holds)


@functools.lru_cache(maxsize=256)
def _optional_fields(cls: type) -> tuple[str, ...]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return tuple(field.name for field in fields if field.default is None)
