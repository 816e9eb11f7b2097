"""What is kept of a value in place of its tensors: its layout, its sizes and its extremes.

A layout says what a value is made of, and most samples of a dataset share one. The sizes are kept
apart, in a flat row, in the order of the parts. A run is a stretch of like items in a sequence.
A sequence of runs puts its length in the row, and then each run's length and sizes.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Collection, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from tensor_contracts.backends.containers import TEXT, Kind, kind_of, parts_of
from tensor_contracts.backends.extremes import Extremes, elements, extremes, in_place, plain_view
from tensor_contracts.backends.leaves import Trail, path_of, why_opaque
from tensor_contracts.backends.numpy import dtype_name
from tensor_contracts.backends.protocols.tensors import Facts, Unchecked
from tensor_contracts.backends.registry import NUMPY, describe
from tensor_contracts.observe.walk import walk

Spans = list[Extremes | None]
Piece = tuple[Trail, Any, Extremes | None, str]
"""What lies at one place in a value: the way there, the content, its extremes and its dtype.

The content is a NumPy array for a tensor or for lists of numbers, a number for a tensor of rank 0,
and `UNREAD` for what cannot be read. Text, a list of texts, `None` and other plain values are
themselves. Any other sequence is a `range` of its length, and its items lie one `EACH` further.
"""
EACH = ("item", ...)
UNREAD = object()
NO_SIZE = 2**32 - 1
"""In a row, for an axis that is ragged or unknown."""

_MAX_DEPTH = 12
_MAX_OBJECTS = 10_000  # in one value, which may refer to its whole dataset
_MAX_ITEMS = 8  # in a list whose items may each have a role of their own
_MAX_TUPLE = 32
_AT = [("item", index) for index in range(_MAX_TUPLE)]


class Layout(NamedTuple):
    """What a value is made of. The meaning of `name` depends on the `tag`.

    tensor   `name` is its framework
    items    a "tuple" or "list" with a layout for each item; a named tuple has `keys`
    runs     a "list", an "array" of objects, another "collection", or a "mapping" whose keys
             no spec could name
    fields   a "mapping" or an "object", with a layout for each of its `keys`
    text     `name` is its class
    other    holds nothing that can be seen; `name` is its class
    none     `None`
    any      was not entered at this place, so nothing is known of it
    """

    tag: Literal["tensor", "items", "runs", "fields", "text", "other", "none", "any"]
    name: str = ""
    parts: tuple[Layout, ...] = ()
    keys: tuple[Hashable, ...] = ()
    dtype: str = ""
    rank: int = 0
    mode: str = ""  # of a PIL image
    unchecked: str = ""  # why a NaN in it would not be seen


NONE = Layout("none")
_STR = Layout("text", "str")
_NUMBERS: dict[type, Layout] = {
    cls: Layout("tensor", "python", dtype=dtype)
    for cls, dtype in ((bool, "bool"), (int, "int64"), (float, "float64"))
}


@functools.lru_cache(maxsize=1024)
def _tensor_layout(framework: str, dtype: str, rank: int, mode: str, unchecked: str) -> Layout:
    return Layout("tensor", framework, dtype=dtype, rank=rank, mode=mode, unchecked=unchecked)


@functools.lru_cache(maxsize=1024)
def _plain_layout(framework: str, dtype: Any, rank: int) -> Layout:
    return _tensor_layout(framework, dtype_name(dtype), rank, "", "")


def survey(value: Any, row: list[int], spans: Spans, pieces: list[Piece] | None = None) -> Layout:
    """The layout of `value`. Its sizes go on `row`, and each tensor's extremes on `spans`.

    Its contents go on `pieces`. They may share its memory, so they are to be used at once.
    """
    return _Survey(pieces).visit(value, row, spans, ())


class _Survey:
    """Enters the same containers as `leaves` does, and keeps their structure."""

    def __init__(self, pieces: list[Piece] | None) -> None:
        self._pieces = pieces
        self._entered: dict[int, Any] = {}
        self._returns = self._objects = 0

    def visit(self, value: Any, row: list[int], spans: Spans, trail: Trail) -> Layout:
        cls, span = type(value), None
        if cls is int or (cls is float and math.isfinite(value)):
            layout, span = _NUMBERS[cls], (value, value, True)
            spans.append(span)
        elif cls is str:
            layout = _STR
        elif value is None:
            layout = NONE
        elif cls is tuple:
            return self._enter_once(value, "sequence", row, spans, trail)
        elif view := plain_view(value):
            framework, array = view
            layout = _plain_layout(framework, array.dtype, array.ndim)
            row += array.shape
            value = array if array.ndim else array.item()
            span = extremes(array)
            spans.append(span)
        else:
            kind = kind_of(value)
            if kind == "tensor" or (kind == "object" and _is_array_like(value)):
                return self._tensor(value, row, spans, trail)
            if kind == "atom":
                layout = Layout("text" if isinstance(value, TEXT) else "other", cls.__name__)
            elif kind == "opaque":
                return self._unread(trail, "other", cls.__name__, why_opaque(value))
            else:
                return self._enter_once(value, kind, row, spans, trail)
        if self._pieces is not None:
            self._pieces.append((trail, value, span, layout.dtype))
        return layout

    def _unread(self, trail: Trail, tag: Literal["any", "other"], name: str, why: str) -> Layout:
        if self._pieces is not None:
            self._pieces.append((trail, UNREAD, None, ""))
        return Layout(tag, name, unchecked=why)

    def _tensor(self, value: Any, row: list[int], spans: Spans, trail: Trail) -> Layout:
        try:
            facts = describe(value)
        except Unchecked as why:
            return self._unread(trail, "any", "", str(why))
        if facts is None or facts.shape is None:
            name = type(value).__name__
            return self._unread(trail, "any", "", f"this {name} does not tell its shape")
        row += [n if type(n) is int and n < NO_SIZE else NO_SIZE for n in facts.shape]
        try:
            array, unchecked = elements(facts), ""
        except Unchecked as why:
            array, unchecked = None, str(why)
        span = None if array is None else extremes(array)
        spans.append(span)
        if self._pieces is not None:
            array = in_place(facts, array)
            content = UNREAD if array is None else array if array.ndim else array.item()
            self._pieces.append((trail, content, span, facts.dtype))
        rank = len(facts.shape)
        return _tensor_layout(facts.framework, facts.dtype, rank, mode_of(facts), unchecked)

    def _enter_once(
        self, container: Any, kind: Kind, row: list[int], spans: Spans, trail: Trail
    ) -> Layout:
        if id(container) in self._entered:
            self._returns += 1
            return Layout("any")
        if len(trail) >= _MAX_DEPTH:
            return self._unread(trail, "any", "", f"it is nested more than {_MAX_DEPTH} deep")
        if kind == "object":
            self._objects += 1
            if self._objects > _MAX_OBJECTS:
                why = f"it comes after {_MAX_OBJECTS:,} other objects"
                return self._unread(trail, "any", "", why)
        self._entered[id(container)], returns = container, self._returns
        if kind == "sequence":
            layout = self._sequence(container, row, spans, trail)
        else:
            layout = self._record(container, kind, row, spans, trail)
        # A part with a cycle in it has countless paths through it, so it stays marked as entered.
        if returns == self._returns:
            del self._entered[id(container)]
        return layout

    def _record(self, record: Any, kind: Kind, row: list[int], spans: Spans, at: Trail) -> Layout:
        pairs = list(parts_of(record, kind))
        if kind == "object" and not pairs:
            return Layout("other", type(record).__name__)
        keys = _keys_for_a_spec([key for key, _ in pairs])
        if keys is None:
            return self._items([part for _, part in pairs], "mapping", row, spans, at)
        step = "item" if kind == "mapping" else "attribute"
        parts = tuple([self.visit(part, row, spans, (*at, (step, key))) for key, part in pairs])
        return Layout("fields", "mapping" if kind == "mapping" else "object", parts, keys)

    def _sequence(self, items: Any, row: list[int], spans: Spans, trail: Trail) -> Layout:
        if isinstance(items, tuple) and (len(items) <= _MAX_TUPLE or hasattr(items, "_fields")):
            fields, parts = tuple(getattr(items, "_fields", ())), []
            for i, item in enumerate(items):
                step = ("attribute", fields[i]) if fields else _AT[i]
                parts.append(self.visit(item, row, spans, (*trail, step)))
            return Layout("items", "tuple", tuple(parts), fields)
        if isinstance(items, (tuple, list)):
            return self._items(items, "list", row, spans, trail)
        name = "array" if hasattr(items, "dtype") else "collection"
        return self._items(list(items), name, row, spans, trail)

    def _runs(self, items: Any, name: str, trail: Trail) -> list[_Run]:
        """A run for each item. A short list at the top may be a pair, as a batch is."""
        pieces, runs = self._pieces, []
        by_position = not trail and name == "list" and len(items) <= _MAX_ITEMS
        if pieces is not None and not by_position:
            whole = _as_one_array(items)
            if whole is None:
                pieces.append((trail, range(len(items)), None, ""))
            else:
                pieces.append((trail, whole, extremes(whole), dtype_name(whole.dtype)))
                self._pieces = None
        for index, item in enumerate(items):
            sizes: list[int] = []
            own: Spans = []
            step = _AT[index] if by_position else EACH
            runs.append(_Run(self.visit(item, sizes, own, (*trail, step)), sizes, own))
        self._pieces = pieces
        return runs

    def _items(self, items: Any, name: str, row: list[int], spans: Spans, trail: Trail) -> Layout:
        plain, content, span = _plain_run(items)
        if plain is not None:
            row += (len(items), len(items))
            if span is not None:
                spans.append(span)
            if self._pieces is not None:
                self._pieces.append((trail, content, span, plain.dtype))
            return Layout("runs", name, (plain,))
        runs = self._runs(items, name, trail)
        if name == "list" and len(runs) <= _MAX_ITEMS and not all(runs[0].is_like(x) for x in runs):
            for run in runs:
                row += run.sizes
                spans += run.spans
            return Layout("items", name, tuple(run.layout for run in runs))
        row.append(len(runs))
        runs = _joined(runs)
        for run in runs:
            row += (run.length, *run.sizes)
            spans += run.spans
        return Layout("runs", name, tuple(run.layout for run in runs))


def _is_array_like(value: Any) -> bool:
    """Whether an object has a shape and a dtype, and holds no tensor that they could be of."""
    described = hasattr(value, "shape") and hasattr(value, "dtype")
    return described and isinstance(value.shape, tuple) and not walk(value, numbers=False).tensors


def mode_of(facts: Facts) -> str:
    """The mode of a PIL image, such as "RGB"; empty for any other tensor."""
    return facts.backend.image_mode(facts.value)


def _keys_for_a_spec(keys: list[Any]) -> tuple[Hashable, ...] | None:
    """The keys as a dict of specs would have them, or `None` if it could not."""
    if not {str, int}.issuperset(map(type, keys)):
        keys = [key.item() if kind_of(key) == "tensor" and _is_scalar(key) else key for key in keys]
        if not all(map(_can_be_written, keys)):
            return None
    return tuple(keys) if len(set(keys)) == len(keys) else None


def _is_scalar(key: Any) -> bool:
    """Whether `key` is a NumPy scalar, which finds the same item as the Python value does."""
    return type(key).__module__ == NUMPY.name


def _can_be_written(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_can_be_written, key))
    return key is None or type(key) in (str, int, bool, bytes) or isinstance(key, enum.Enum)


def _plain_run(items: Any) -> tuple[Layout | None, Any, Extremes | None]:
    """If all are text or finite numbers of one type: an item's layout, the content and extremes."""
    classes = set(map(type, items))
    if classes == {str}:
        return _STR, list(items), None
    if classes in ({int}, {bool}) or (classes == {float} and math.isfinite(sum(items))):
        layout = _NUMBERS[classes.pop()]
        try:
            array = np.fromiter(items, layout.dtype, len(items))
        except OverflowError:
            return layout, list(items), (min(items), max(items), True)
        return layout, array, extremes(array)
    return None, None, None


def _as_one_array(items: Any) -> Any:
    """Lists of numbers as one array, as a table's column of boxes holds them; or else `None`."""
    first = items
    for _ in range(_MAX_DEPTH):
        if type(first) in (list, tuple) and first:
            first = first[0]
    if type(first) not in _NUMBERS or len(set(map(type, items)) - _NUMBERS.keys()) > 1:
        return None
    try:
        array = np.array(items)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "fiub" else None


class _Run:
    def __init__(self, layout: Layout, sizes: list[int], spans: Spans) -> None:
        self.length, self.layout, self.sizes, self.spans = 1, layout, sizes, spans

    def is_like(self, other: _Run) -> bool:
        return self.layout == other.layout and self.sizes == other.sizes


def _joined(items: list[_Run]) -> list[_Run]:
    """Join like neighbours into runs.

    Past a few runs, only an item that differs in a new way starts one, so that a row stays short.
    """
    runs: list[_Run] = []
    firsts: dict[Layout, _Run] = {}
    ways: set[tuple[Any, ...]] = set()
    for item in items:
        first = firsts.setdefault(item.layout, item)
        if not runs or not runs[-1].is_like(item):
            way = (item.layout, *[a == b for a, b in zip(item.sizes, first.sizes, strict=True)])
            if way not in ways or len(runs) < _MAX_ITEMS:
                ways.add(way)
                runs.append(item)
                continue
        runs[-1].length += 1
        into = runs[-1] if runs[-1].layout == item.layout else first
        into.spans = list(map(_widest, into.spans, item.spans))
    return runs


def _widest(a: Extremes | None, b: Extremes | None) -> Extremes | None:
    if a is None or b is None:
        return a or b
    return min(a[0], b[0]), max(a[1], b[1]), a[2] and b[2]


def paths_in(
    layout: Layout, path: str, lists: Collection[str] = ()
) -> Iterator[tuple[str, Layout]]:
    """Each part with its path, tensors in the order of their spans. Items of `lists` share one."""
    yield path, layout
    for index, part in enumerate(layout.parts):
        if layout.tag == "fields":
            step = path_of(
                (("item" if layout.name == "mapping" else "attribute", layout.keys[index]),)
            )
        else:
            step = "[*]" if layout.tag == "runs" or path in lists else f"[{index}]"
        yield from paths_in(part, path + step, lists)
