"""What an audit keeps of a sample in place of its tensors, and a stand-in made from that.

A layout says what a sample is made of, and most samples share one. It is a tuple:

    ("tensor", framework, dtype, rank)     ("items", is_tuple, *layouts)     ("none",)
    ("fields", keys, is_mapping, *layouts)     ("runs", *layouts)     ("other", noun)

The sizes are kept apart, in a flat row. A run is a stretch of like items in a sequence, and has
its length before its sizes.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import reprlib
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensor_contracts.backends.extremes import Extremes, extremes
from tensor_contracts.backends.lookup import describe

Layout = tuple[Any, ...]
Spans = list[Extremes | None]
NO_SIZE = 2**32 - 1
"""In a row, for an axis that is ragged or unknown."""

_MAX_DEPTH = 12
_MAX_ITEMS = 8  # in a list whose items may each have a role of their own
_MAX_TUPLE = 32
_MAX_KEYS = 256
_NUMBERS = {"bool": False, "int64": 0, "float64": 0.0, "complex128": 0j}
_TEXTS: dict[Layout, Any] = {("other", "str"): "", ("other", "bytes"): b""}
_INT: Layout = ("tensor", "python", "int64", 0)
_FLOAT: Layout = ("tensor", "python", "float64", 0)


def survey(value: Any, row: list[int], spans: Spans, depth: int = 0) -> Layout:
    """The layout of `value`. Its sizes go on `row`, and each tensor's extremes on `spans`."""
    if type(value) is int:
        spans.append((value, value, True))
        return _INT
    if value is None:
        return ("none",)
    if depth >= _MAX_DEPTH:
        return ("other", type(value).__name__)
    if isinstance(value, (tuple, list)):
        if isinstance(value, tuple) and len(value) <= _MAX_TUPLE:
            return ("items", True, *[survey(item, row, spans, depth + 1) for item in value])
        return _sequence(value, row, spans, depth + 1)
    facts = None if type(value) in (dict, str) else describe(value)
    if facts is not None and facts.shape is not None:
        row += [n if type(n) is int and n < NO_SIZE else NO_SIZE for n in facts.shape]
        spans.append(extremes(facts))
        return ("tensor", facts.framework, facts.dtype, len(facts.shape))
    fields = _fields(value)
    if fields is None:
        is_picture = type(value).__module__.startswith("PIL.") and hasattr(value, "mode")
        return ("other", f"PIL image of mode {value.mode}" if is_picture else type(value).__name__)
    inner = [survey(item, row, spans, depth + 1) for item in fields.values()]
    return ("fields", tuple(fields), fields is value, *inner)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        plain = len(value) <= _MAX_KEYS and all(type(key) in (str, int) for key in value)
        return value if plain else None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {one.name: getattr(value, one.name, None) for one in dataclasses.fields(value)}
    return None


def _sequence(items: Any, row: list[int], spans: Spans, depth: int) -> Layout:
    kinds = set(map(type, items))
    if kinds == {int} or (kinds == {float} and math.isfinite(sum(items))):
        row.append(len(items))
        spans.append((min(items), max(items), True))
        return ("runs", _INT if int in kinds else _FLOAT)
    parts: list[tuple[Layout, list[int], Spans]] = []
    for item in items:
        sizes: list[int] = []
        own: Spans = []
        parts.append((survey(item, sizes, own, depth), sizes, own))
    if len(parts) <= _MAX_ITEMS and any(part[:2] != parts[0][:2] for part in parts):
        for _, sizes, own in parts:
            row += sizes
            spans += own
        return ("items", False, *[part[0] for part in parts])
    runs = _runs(parts)
    for count, _, sizes, own in runs:
        row += [count, *sizes]
        spans += own
    return ("runs", *[run[1] for run in runs])


def _runs(parts: list[tuple[Layout, list[int], Spans]]) -> list[list[Any]]:
    """Past a few runs, only an item that differs in a new way starts one, so a row stays short."""
    runs: list[list[Any]] = []
    firsts: dict[Layout, list[Any]] = {}
    ways: set[tuple[Any, ...]] = set()
    for layout, sizes, own in parts:
        first = firsts.setdefault(layout, [1, layout, sizes, own])
        if not runs or runs[-1][1] != layout or runs[-1][2] != sizes:
            way = (layout, *[a == b for a, b in zip(sizes, first[2], strict=True)])
            if way not in ways or len(runs) < _MAX_ITEMS:
                ways.add(way)
                runs.append(first if first[2] is sizes else [1, layout, sizes, own])
                continue
        runs[-1][0] += 1
        into = runs[-1] if runs[-1][1] == layout else first
        into[3] = list(map(_widest, into[3], own))
    return runs


def _widest(a: Extremes | None, b: Extremes | None) -> Extremes | None:
    if a is None or b is None:
        return a or b
    return min(a[0], b[0]), max(a[1], b[1]), a[2] and b[2]


class Hollow:
    """A tensor with no elements. The matcher takes its framework from the name of its class."""

    def __init__(self, dtype: str, shape: tuple[int | None, ...]) -> None:
        self.dtype, self.shape = dtype, shape


@functools.lru_cache(maxsize=1024)
def _class_named(name: str, base: type) -> type:
    return type(name, (base,), {})


def stand_in(layout: Layout, sizes: Iterator[int]) -> Any:
    """A value that matches whatever the sample did, value clauses and devices aside."""
    if layout in _TEXTS:
        return _TEXTS[layout]
    tag = layout[0]
    if tag == "tensor":
        _, framework, dtype, rank = layout
        if framework == "python":
            return _NUMBERS[dtype]
        shape = [next(sizes) for _ in range(rank)]
        hollow = _class_named(framework, Hollow)
        return hollow(dtype, tuple(None if size == NO_SIZE else size for size in shape))
    if tag == "items":
        items = [stand_in(inner, sizes) for inner in layout[2:]]
        return tuple(items) if layout[1] else items
    if tag == "fields":
        values = [stand_in(inner, sizes) for inner in layout[3:]]
        fields = dict(zip(layout[1], values, strict=True))
        return fields if layout[2] else types.SimpleNamespace(**fields)
    if tag == "runs":
        return [item for inner in layout[1:] for item in next(sizes) * [stand_in(inner, sizes)]]
    return None if tag == "none" else _class_named(layout[1], object)()


def parts_of(layout: Layout, path: str, lists: Collection[str]) -> Iterator[tuple[str, Layout]]:
    """Each part with its path, tensors in the order of their spans. Items of `lists` share one."""
    yield path, layout
    tag, steps = layout[0], []
    if tag == "runs":
        steps = [("[*]", inner) for inner in layout[1:]]
    elif tag == "items":
        steps = [("[*]" if path in lists else f"[{i}]", x) for i, x in enumerate(layout[2:])]
    elif tag == "fields":
        names = [f"[{reprlib.repr(key)}]" if layout[2] else f".{key}" for key in layout[1]]
        steps = list(zip(names, layout[3:], strict=True))
    for step, inner in steps:
        yield from parts_of(inner, path + step, lists)
