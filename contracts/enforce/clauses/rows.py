"""What the clauses share that compare elements with each other, and may leave out `over`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensor_contracts.backends.value_tests import Numbers, Operations, ValueTest
from tensor_contracts.enforce.clauses.clause import ValueClause


class OnRows(ValueClause):
    """A clause about each row along its axis. With no axis, the whole tensor is one row,
    unless the clause says otherwise.

    Its numbers end with the axis and the rank. Beneath a vmap a tensor has further axes in front,
    and the rank tells which of them belong to one sample.
    """

    skips_gaps = True
    needs_rank = True

    def test(self, bounds: Sequence[Any], dtype: str, rank: int | None) -> ValueTest | None:
        test = super().test(bounds, dtype, rank)
        return test and ValueTest(self.word, (*test.numbers, rank))

    def numbers(self, bounds: Sequence[Any], dtype: str, axis: int | None) -> Numbers | None:
        return (axis,)

    def axes_spanned(self, rank: int) -> Sequence[int]:
        return range(rank) if self.axis is None else super().axes_spanned(rank)


def as_rows(ops: Operations, x: Any, numbers: Numbers) -> tuple[Any, int]:
    """`x`, and the axis along which its rows lie, for the numbers of an `OnRows`."""
    axis, rank = numbers[-2:]
    return (ops.flatten(x, rank), -1) if axis is None else (x, axis)
