"""The clause `whole`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.value_tests import Numbers, Operations
from tensor_contracts.enforce.clauses.bad_values import BadValues, show_number
from tensor_contracts.enforce.clauses.clause import ValueClause, is_whole

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Whole(ValueClause):
    """Each element is a whole number, which a NaN and an infinity are not."""

    word = "whole"
    elementwise = True

    def numbers(self, bounds: Sequence[Any], dtype: str, axis: int | None) -> Numbers | None:
        return None if is_whole(dtype) else ()

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        return x - ops.floor(x) <= 0

    @staticmethod
    def passes_between(least: Any, greatest: Any, numbers: Numbers) -> bool:
        return bool(least == greatest and least % 1 == 0)

    def explain(self, found: BadValues) -> str:
        return found.describe(found.array, "elements", show_number)

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        return array  # with this clause, only whole numbers are drawn
