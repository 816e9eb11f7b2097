"""The base class of the value clauses."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tensor_contracts.backends.value_tests import Numbers, ValueRule, ValueTest
from tensor_contracts.enforce.clauses.bad_values import BadValues
from tensor_contracts.spec import dtypes
from tensor_contracts.spec.value_clauses import Clause

if TYPE_CHECKING:
    from numpy.random import Generator


class ValueClause(Clause, ValueRule):
    """Everything about one value clause. A subclass is a frozen dataclass of what was parsed.

    It must give `word`, `passing`, `explain` and `make_pass`. `Clause` has the methods for a clause
    that is more than its word, and `ValueRule` has the shortcuts.

    Wherever a method takes `bounds`, they are the values of `self.bounds` in this call.
    """

    has_tolerance: ClassVar[bool] = False
    """Whether the test allows for rounding. Under autocast, float32 is then taken for bfloat16."""

    axis_words: ClassVar[str] = "the axis that the clause is over"
    """What to call the axis, when a process holds only a part of it and so cannot check."""

    needs_rank: ClassVar[bool] = False
    """Whether `test` depends on the rank even where the clause has no axis."""

    def applies_to(self, dtype: str) -> bool:
        """Whether elements of `dtype` can be tested at all."""
        ordered = dtype == "bool" or dtype in dtypes.GROUPS["real"] or dtype.startswith("q")
        return ordered or (not self.needs_order and dtype in dtypes.COMPLEX)

    def numbers(self, bounds: Sequence[Any], dtype: str, axis: int | None) -> Numbers | None:
        """What `passing` is given; `None` if every tensor of `dtype` passes.

        That is the bounds and then any axis, unless a clause overrides this.
        """
        return tuple(bounds) if axis is None else (*bounds, axis)

    def test(self, bounds: Sequence[Any], dtype: str, rank: int | None) -> ValueTest | None:
        """The test for a tensor of this dtype and rank; `None` if every such tensor passes."""
        axis = self.axis
        if axis is not None and axis >= 0 and rank is not None:
            axis -= rank  # counted from the end, the axis stays right beneath a vmap
        numbers = self.numbers(bounds, dtype, axis)
        return None if numbers is None else ValueTest(self.word, numbers)

    def fits_rank(self, rank: int) -> bool:
        """Whether a tensor of this rank has the axis that the clause is over, if any."""
        return self.axis is None or -rank <= self.axis < rank

    def axes_spanned(self, rank: int) -> Sequence[int]:
        """The axes along which elements are judged together, in a tensor of a rank that fits."""
        return () if self.axis is None else (self.axis % rank,)

    @abstractmethod
    def explain(self, found: BadValues) -> str:
        """The end of the sentence "x breaks '<clause>': it has ...", without the full stop."""

    def guess_bounds(self, bounds: Sequence[Any]) -> Sequence[Any]:
        """For `verify`: the bounds, with a guess for any that is `None` until the result exists."""
        return bounds

    def ranges_to_draw(self, bounds: Sequence[Any]) -> list[tuple[Any, Any]]:
        """For `verify`: the ranges, low to high, to draw elements from; none if any will do."""
        return []

    @abstractmethod
    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        """For `verify`: a NumPy array like the one that was drawn, which passes.

        `array` is not empty, and stays as it is. With `whole`, the result must hold integers.
        """


def is_whole(dtype: str) -> bool:
    """Whether `dtype` holds only whole numbers."""
    return dtype == "bool" or dtype in dtypes.INTEGERS
