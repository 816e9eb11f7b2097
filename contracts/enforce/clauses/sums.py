"""The clause `sums to 1 over axis`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.backends.value_tests import Numbers, Operations
from tensor_contracts.enforce.clauses.bad_values import BadValues, show_number
from tensor_contracts.enforce.clauses.clause import ValueClause, is_whole
from tensor_contracts.spec.sizes import Size, show_size
from tensor_contracts.spec.value_clauses import ClauseParser

if TYPE_CHECKING:
    from numpy.random import Generator

_TOLERANCES = {"float64": 1e-6, "float128": 1e-6, "float32": 2e-4, "float16": 1e-2}
_COARSE_TOLERANCE = 3e-2


@dataclass(frozen=True)
class Sums(ValueClause):
    """Each sum along an axis is `total`. Its numbers are the total, the axis and a tolerance."""

    word = "sums"
    other_spellings = ("sum",)
    has_tolerance = True
    axis_words = "the axis that is summed"

    total: Size
    axis: int

    @classmethod
    def parse(cls, parser: ClauseParser) -> Sums:
        parser.expect("to", "as in: sums to 1 over -1")
        total = parser.size(numbers=True)
        parser.expect("over", "as in: sums to 1 over -1")
        return cls(total, parser.axis())

    def phrase(self) -> str:
        return f"sums to {show_size(self.total)}"

    @property
    def bounds(self) -> tuple[Size, ...]:
        return (self.total,)

    def numbers(self, bounds: Sequence[Any], dtype: str, axis: int | None) -> Numbers:
        (total,) = bounds
        scale = 1 if isinstance(total, Unknown) else max(1, abs(total))
        tolerance = 0.0 if is_whole(dtype) else _TOLERANCES.get(dtype, _COARSE_TOLERANCE) * scale
        return total, axis, tolerance

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        total, axis, tolerance = numbers
        return abs(ops.sum(x, axis) - total) <= tolerance

    @classmethod
    def measured(cls, ops: Operations, x: Any, numbers: Numbers) -> Any:
        return ops.sum(x, numbers[1])

    def explain(self, found: BadValues) -> str:
        from tensor_contracts.backends.numpy import OPERATIONS

        total, axis, tolerance = found.test.numbers

        def show(value: Any) -> str:
            return show_number(value, lambda number: abs(number - total) <= tolerance)

        sums = None if found.digest else OPERATIONS.sum(found.array, axis)
        return "a sum of " + found.describe(sums, "sums", show, span=True)

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        (total,) = bounds
        if whole:  # spread evenly, so that a total of 1 gives one-hot rows
            each, rest = divmod(int(total), array.shape[self.axis])
            return each + (random.random(array.shape).argsort(self.axis) < rest)
        if total == 0:
            return array - array.mean(self.axis, keepdims=True)
        array = abs(array) + 1e-9
        return array * (total / array.sum(self.axis, keepdims=True))
