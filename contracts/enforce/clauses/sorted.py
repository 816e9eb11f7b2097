"""The clause `sorted over axis`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.value_tests import Numbers, Operations
from tensor_contracts.enforce.clauses.bad_values import BadValues, show_number
from tensor_contracts.enforce.clauses.rows import OnRows
from tensor_contracts.spec.value_clauses import ClauseParser

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Sorted(OnRows):
    """No element is less than the one before it, and none is a NaN.

    With no axis it is the last, as for the `sort` of every framework.
    """

    word = "sorted"
    axis_words = "the axis that is sorted"

    axis: int | None = None

    @classmethod
    def parse(cls, parser: ClauseParser) -> Sorted:
        return cls(parser.optional_axis())

    def numbers(self, bounds: Sequence[Any], dtype: str, axis: int | None) -> Numbers:
        return (-1 if axis is None else axis,)

    def axes_spanned(self, rank: int) -> Sequence[int]:
        return range(rank)[-1:] if self.axis is None else super().axes_spanned(rank)

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        axis, rank = numbers
        return (x if rank == 0 else ops.previous(x, axis)) <= x

    @classmethod
    def measured(cls, ops: Operations, x: Any, numbers: Numbers) -> Any:
        return x

    def explain(self, found: BadValues) -> str:
        from tensor_contracts.backends.numpy import OPERATIONS

        value = found.array[found.bad][0]
        if value != value:
            return found.describe(found.array, "elements", show_number)
        before = "a greater one"
        if not found.digest:
            before = _in_full(OPERATIONS.previous(found.array, found.test.numbers[0])[found.bad][0])
        return found.describe(found.array, "elements", lambda x: f"{_in_full(x)} after {before}")

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        import numpy as np

        ordered = np.sort(array, -1 if self.axis is None else self.axis) if array.ndim else array
        return array if (ordered == array).all() else ordered


def _in_full(value: Any) -> str:
    """`value` with all of its digits, since it may differ from its neighbour only in the last."""
    return show_number(value, lambda number: number == value)
