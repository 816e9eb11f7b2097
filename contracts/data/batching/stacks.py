"""Making one tensor of a column of tensors, or finding why that cannot be."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from tensor_contracts.backends.registry import describe, stacker
from tensor_contracts.data.batching.columns import Column, ColumnViolation, Level, Trail
from tensor_contracts.data.batching.padding import Padding, holds
from tensor_contracts.spec.nodes import Axis, Node, TensorSpec
from tensor_contracts.spec.runs import lengths_of
from tensor_contracts.spec.sizes import Size

_dtype, _shape = operator.attrgetter("dtype"), operator.attrgetter("shape")


class Stacks:
    """The tensors of one batch. `sizes` are those of any one sample.

    It stays `uniform` while the values of each column are of one type, and `whole` while there is
    a batch to give: mixed dtypes are a disagreement, yet most of them stack.
    """

    uniform = whole = True

    def __init__(self, padding: Padding, sizes: Mapping[str, Any]) -> None:
        self.padding, self.sizes, self.stacker = padding, sizes, stacker()
        self.violations: list[ColumnViolation] = []

    def refuse(self, *details: Any) -> None:
        self.violations.append(ColumnViolation(*details))
        self.whole = False

    def tensors(self, node: Node, column: Column, trail: Trail, fill: Any, one_type: bool) -> Any:
        """The column along a new first axis, or as a list where it is ragged."""
        mixed = False
        if not one_type or hasattr(column[0], "dtype") and len(set(map(_dtype, column))) > 1:
            dtypes = [facts.dtype for facts in _facts(column)]
            if mixed := len(set(dtypes)) > 1:
                self.violations.append(ColumnViolation("dtype", trail, dtypes))
        try:
            if type(node) is TensorSpec and id(node) in self.padding.varying:
                if not (one_type and type(column[0]) is self.stacker.tensor):
                    column = self.stacker.convert(column)
                return self._uneven(node, column, trail, fill)
            return self.stacker.stack(column if one_type else self.stacker.convert(column))
        except (RuntimeError, ValueError, TypeError) as error:
            if not self._agree(node, column, trail):
                return None
            if mixed:  # a worker stacks into the first one's dtype, and may fail to cast
                self.whole = False
                return None
            if isinstance(error, TypeError):
                return self.refuse("unstackable", trail, column)
            raise

    def _agree(self, node: Node, column: Column, trail: Trail) -> bool:
        """Whether the tensors agree in all that they must. Where they do not, that is noted."""
        facts, before = _facts(column), len(self.violations)
        shapes = [one.shape for one in facts]
        if len(set(map(len, shapes))) > 1:
            self.refuse("rank", trail, shapes)
            return False
        sizes = _sizes_by_axis(node, len(shapes[0]), self.sizes)
        in_lists = "ragged" in map(self.padding.role, sizes)
        for axis, size in enumerate(sizes):
            free = self.padding.role(size) or (in_lists and size is None)
            if not free and len({shape[axis] for shape in shapes}) > 1:
                self.refuse("size", trail, shapes, size, axis)
        if len({one.device for one in facts}) > 1:
            self.refuse("device", trail, [str(one.device) for one in facts])
        return len(self.violations) == before

    def _uneven(self, spec: TensorSpec, column: Column, trail: Trail, fill: Any) -> Any:
        by_axis = list(zip(*map(_shape, column), strict=True))
        sizes = _sizes_by_axis(spec, len(by_axis), self.sizes)
        roles = list(map(self.padding.role, sizes))
        uneven = (not r and len(set(found)) > 1 for r, found in zip(roles, by_axis, strict=True))
        # Copying into a padded batch would broadcast without a word.
        if any(uneven) and not self._agree(spec, column, trail):
            return None
        to = [
            self.length(sizes[axis], found, trail, axis) if roles[axis] == "pad" else None
            for axis, found in enumerate(by_axis)
        ]
        if not self.whole or ("pad" in roles and not self._can_fill(column[0], fill, trail)):
            return None
        if self.padding.truncate:
            column, by_axis = _cut(column, by_axis, to)
        if "ragged" in roles:
            return [self._pad_one(value, to, fill) for value in column] if any(to) else list(column)
        shape = [found[0] if n is None else n for n, found in zip(to, by_axis, strict=True)]
        return self.stacker.pad(column, by_axis, shape, fill, self.padding.left)

    def _pad_one(self, value: Any, to: list[int | None], fill: Any) -> Any:
        shape = [own if n is None else n for n, own in zip(to, value.shape, strict=True)]
        by_axis = [(own,) for own in value.shape]
        return self.stacker.pad([value], by_axis, shape, fill, self.padding.left)[0]

    def length(self, size: Any, found: Column, trail: Trail, axis: int | None) -> int:
        """The length that a padded size is padded to."""
        longest: int = max(found)
        fixed = self.padding.length(size, self.sizes)
        if fixed is not None and longest > fixed and not self.padding.truncate:
            self.refuse("excess", trail, found, size, axis, fixed)
        return longest if fixed is None else fixed

    def _can_fill(self, tensor: Any, fill: Any, trail: Trail) -> bool:
        if fill == 0 or holds(dtype := _facts([tensor])[0].dtype, fill):
            return True
        self.refuse("fill", trail, [dtype], None, None, fill)
        return False

    def regroup(self, rows: Any, trail: Trail, fill: Any) -> Any:
        """Give each `Each` on the trail its axis, from the innermost."""
        for level in reversed(trail):
            if type(level) is not Level or not self.whole:
                continue
            if level.to is None or not hasattr(rows, "shape"):
                rows = [rows[a:b] for a, b in pairwise(accumulate(level.lengths, initial=0))]
            elif min(level.lengths, default=0) == level.to or self._can_fill(rows, fill, trail):
                rows = self.stacker.regroup(rows, level.lengths, level.to, fill, self.padding.left)
        return rows


def _facts(column: Column) -> list[Any]:
    return list(map(describe, column))


def _cut(column: Column, by_axis: list[Any], to: list[int | None]) -> tuple[Column, list[Any]]:
    if all(n is None or max(found) <= n for n, found in zip(to, by_axis, strict=True)):
        return column, by_axis
    kept = tuple(map(slice, to))
    column = [value[kept] for value in column]
    return column, list(zip(*map(_shape, column), strict=True))


def _sizes_by_axis(node: Node, rank: int, sizes: Mapping[str, Any]) -> list[Size | None]:
    if not (isinstance(node, TensorSpec) and node.takes_rank(rank)):
        return [None] * rank
    if node.runs_at:
        runs = {name: len(run) for name, run in sizes.items() if isinstance(run, tuple)}
        lengths = lengths_of(node, lambda axis: runs.get(str(axis.size)))
        cut = lengths and lengths.at_rank(rank)
        pairs = zip(node.axes, cut, strict=True) if cut else [(Axis(None), rank)]
        return [axis.size for axis, length in pairs for _ in range(length)]
    run = rank - len(node.axes) + 1
    return [axis.size for axis in node.axes for _ in range(run if axis.many else 1)]
