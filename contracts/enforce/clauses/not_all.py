"""The clause `not all -100 over axis`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.value_tests import Numbers, Operations
from tensor_contracts.enforce.clauses.bad_values import BadValues, show_number
from tensor_contracts.enforce.clauses.ranges import fitted
from tensor_contracts.enforce.clauses.rows import OnRows, as_rows
from tensor_contracts.spec.sizes import Size, show_size
from tensor_contracts.spec.value_clauses import ClauseParser

if TYPE_CHECKING:
    from numpy.random import Generator

_FLAGS = {"false": 0, "true": 1}


@dataclass(frozen=True)
class NotAll(OnRows):
    """Each row has an element other than `value`, which an empty row has not.

    Its first number is the value as the dtype holds it, or `None` if the dtype has no such value.
    """

    word = "not"
    axis_words = "the elements that are searched"

    value: Size
    axis: int | None = None

    @classmethod
    def parse(cls, parser: ClauseParser) -> NotAll:
        parser.expect("all", "as in: not all -100")
        is_flag = parser.token.lower() in _FLAGS
        value = _FLAGS[parser.take().lower()] if is_flag else parser.size(numbers=True)
        return cls(value, parser.optional_axis())

    def phrase(self) -> str:
        return f"not all {show_size(self.value)}"

    @property
    def bounds(self) -> tuple[Size, ...]:
        return (self.value,)

    def numbers(self, bounds: Sequence[Any], dtype: str, axis: int | None) -> Numbers:
        point = fitted((bounds[0], False, bounds[0], False), dtype)
        if point is None:
            return None, axis
        return point[2] if point[0] is None else point[0], axis  # it may be an end of the dtype

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        rows, axis = as_rows(ops, x, numbers)
        if numbers[0] is None:
            return ops.any((rows == rows) | (rows != rows), axis)
        return ops.any(rows != ops.like(rows, numbers[0]), axis)

    @staticmethod
    def passes_between(least: Any, greatest: Any, numbers: Numbers) -> bool:
        return bool(least == greatest != numbers[0])

    def explain(self, found: BadValues) -> str:
        import numpy as np

        present = np.ma.compressed(found.array)
        equal = present[present == found.test.numbers[0]]
        only = f"nothing but {show_number(equal[0])}" if equal.size else "no element"
        if self.axis is None or found.bad.size == 1:
            return only
        rows = np.zeros(found.bad.shape)
        return found.describe(rows, "rows", lambda _: f"{only} in the row")

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        import numpy as np

        (value,) = bounds
        is_full = (array == value).all(self.axis, keepdims=True)
        if not is_full.any():
            return array
        others = array[array != value]
        beside = (value - 1 if value > 0 else value + 1) if math.isfinite(value) else 0
        return np.where(is_full, others[0] if others.size else beside, array)
