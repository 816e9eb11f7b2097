"""The clause `norm 1 over axis`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.value_tests import Numbers, Operations
from tensor_contracts.enforce.clauses.totals import Total, is_near

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Norm(Total):
    """Each vector along an axis has the Euclidean length `total`."""

    word = opening = noun = "norm"
    needs_order = False
    skips_gaps = True
    axis_words = "the axis of the vectors"
    tolerances = {**Total.tolerances, "whole": 1e-6}

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        return is_near(Norm.measured(ops, x, numbers), numbers)

    @classmethod
    def measured(cls, ops: Operations, x: Any, numbers: Numbers) -> Any:
        return ops.sum(ops.squares(x), numbers[1]) ** 0.5

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        if whole:  # the whole length lies on one axis
            return int(bounds[0]) * (random.random(array.shape).argsort(self.axis) == 0)
        array = array + 1e-9 * (array == 0)
        return array * (bounds[0] / (array**2).sum(self.axis, keepdims=True) ** 0.5)
