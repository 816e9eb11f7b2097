"""The clauses `sums to 1 over axis` and `exp sums to 1 over axis`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.value_tests import Numbers, Operations
from tensor_contracts.enforce.clauses.bad_values import BadValues
from tensor_contracts.enforce.clauses.totals import Total, is_near

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Sums(Total):
    """Each sum along an axis is `total`."""

    word = "sums"
    other_spellings = ("sum",)
    opening = "sums to"

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        return is_near(ops.sum(x, numbers[1]), numbers)

    @classmethod
    def measured(cls, ops: Operations, x: Any, numbers: Numbers) -> Any:
        return ops.sum(x, numbers[1])

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        total = bounds[0]
        if whole:  # spread evenly, so that a total of 1 gives one-hot rows
            each, rest = divmod(int(total), array.shape[self.axis])
            return each + (random.random(array.shape).argsort(self.axis) < rest)
        if total == 0:
            return array - array.mean(self.axis, keepdims=True)
        array = abs(array) + 1e-9
        return array * (total / array.sum(self.axis, keepdims=True))


@dataclass(frozen=True)
class ExpSums(Total):
    """The exponentials along an axis sum to `total`, as those of log-probabilities do to 1."""

    word = "exp"
    opening = "exp sums to"
    skips_gaps = True
    # In half precision the logarithm of a small probability is coarse: -10.8 has steps of 1/16 in
    # bfloat16, and where all classes are alike, all are rounded the same way.
    tolerances = {**Total.tolerances, "whole": 1e-6, "float16": 2e-2, "narrower": 1.5e-1}

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        return is_near(ExpSums.measured(ops, x, numbers), numbers)

    @classmethod
    def measured(cls, ops: Operations, x: Any, numbers: Numbers) -> Any:
        return ops.sum(ops.exp(ops.as_float(x)), numbers[1])

    def explain(self, found: BadValues) -> str:
        return "exponentials with " + super().explain(found)

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        import numpy as np

        if whole or bounds[0] <= 0:
            return array
        return array - np.logaddexp.reduce(array, self.axis, keepdims=True) + np.log(bounds[0])
