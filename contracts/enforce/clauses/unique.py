"""The clause `unique over axis`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.value_tests import Numbers, Operations
from tensor_contracts.enforce.clauses.bad_values import BadValues, show_number
from tensor_contracts.enforce.clauses.rows import OnRows, as_rows
from tensor_contracts.spec.value_clauses import ClauseParser

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Unique(OnRows):
    """No two elements of a row are equal. A NaN is equal to nothing."""

    word = "unique"
    keeps_positions = False
    axis_words = "the elements that are compared"

    axis: int | None = None

    @classmethod
    def parse(cls, parser: ClauseParser) -> Unique:
        return cls(parser.optional_axis())

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        rows, axis = as_rows(ops, x, numbers)
        ordered = ops.sort(rows, axis)
        # Not `neighbours`, whose size of n - 1 would make torch.export rule out an n of 2.
        return (ops.previous(ordered, axis) != ordered) | ops.is_first(ordered, axis)

    @classmethod
    def measured(cls, ops: Operations, x: Any, numbers: Numbers) -> Any:
        return ops.sort(*as_rows(ops, x, numbers))

    def explain(self, found: BadValues) -> str:
        import numpy as np

        from tensor_contracts.backends.numpy import measured

        if found.digest:
            value, count, where = found.digest.value, int(found.digest.failed), []
        else:
            value, count = measured(found.array, found.test)[found.bad][0], int(found.bad.sum())
            where = self._positions(np.argwhere(np.ma.filled(found.array == value, False)), found)
        places = f"at both {where[0]} and {where[1]}" if where else "more than once"
        return f"{show_number(value)} {places}" + (f" ({count:,} repeats in all)" * (count > 1))

    def _positions(self, equal: Any, found: BadValues) -> list[list[int]]:
        """The first two of the positions `equal` that lie in the first row at fault."""
        import numpy as np

        if not found.same_shape:
            return []
        if (axis := found.test.numbers[0]) is not None:
            row = np.delete(np.unravel_index(found.bad.argmax(), found.bad.shape), axis)
            equal = equal[(np.delete(equal, axis, 1) == row).all(1)]
        positions: list[list[int]] = equal[:2].tolist()
        return positions

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        return array  # with this clause, no element of a row is drawn twice
