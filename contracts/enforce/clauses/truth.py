"""The clause that the answer of a predicate is held to. No spec can name it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.value_tests import RULES, Numbers, Operations, ValueTest
from tensor_contracts.enforce.clauses.bad_values import BadValues
from tensor_contracts.enforce.clauses.clause import ValueClause

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Truth(ValueClause):
    """Every element is true. As a value clause, it goes into graphs and is deferred like any."""

    word = "require"
    elementwise = judges_truths = True

    name: str  # of the predicate
    item: tuple[int, ...] = ()  # where the tensor is, in an answer that is a list

    def phrase(self) -> str:
        return self.name

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        return x > ops.like(x, 0)  # a backend widens bools to numbers

    def explain(self, found: BadValues) -> str:
        inside = f" in item {list(self.item)}" if self.item else ""
        return found.describe(found.array, "elements", lambda value: f"False{inside}")

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        return array == array


RULES[Truth.word] = Truth
ALL_TRUE = ValueTest(Truth.word)
