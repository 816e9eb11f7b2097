"""What a backend needs to know of a value clause, and the operations that it supplies to one.

The clauses themselves are in `enforce/clauses/`. A backend knows none of them by name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

Numbers: TypeAlias = tuple[Any, ...]
"""What a test needs besides the tensor: numbers, bools and `None`, in tuples that may nest.

A bound that only the running graph knows is an `Unknown`. The backend turns it into a scalar
tensor before it runs the test.
"""


class Operations(Protocol):
    """What a test may do with a tensor, besides arithmetic, comparisons, `abs`, `&`, `|`, `~`."""

    def is_finite(self, x: Any) -> Any:
        """For each element, whether it is neither a NaN nor an infinity."""

    def like(self, x: Any, number: Any) -> Any:
        """`number`, which the dtype of `x` can hold, in a form that compares exactly with `x`."""

    def as_float(self, x: Any) -> Any:
        """`x` as floats of 32 bits or more, for arithmetic that integers would not survive."""

    def floor(self, x: Any) -> Any:
        """Floats, each rounded down."""

    def exp(self, x: Any) -> Any:
        """The exponential of each float."""

    def squares(self, x: Any) -> Any:
        """The square of each element's magnitude, as floats of 32 bits or more."""

    def sum(self, x: Any, axis: int) -> Any:
        """The sums along `axis`."""

    def any(self, mask: Any, axis: int) -> Any:
        """Along `axis`, whether any element of `mask` is true."""

    def sort(self, x: Any, axis: int) -> Any:
        """`x` in ascending order along `axis`, with any NaN last."""

    def flatten(self, x: Any, rank: int | None = None) -> Any:
        """All the elements of `x` on one axis. Given the `rank` that the user's code sees, any
        axes that a vmap has put in front of those are kept."""

    def neighbours(self, x: Any, axis: int) -> tuple[Any, Any]:
        """`x` without its last entry along `axis`, and `x` without its first."""

    def previous(self, x: Any, axis: int) -> Any:
        """For each element, the one before it along `axis`. The first stands for itself."""

    def is_first(self, x: Any, axis: int) -> Any:
        """Which elements come first along `axis`, in a shape that broadcasts to that of `x`."""


class ValueRule(ABC):
    """The part of a value clause that backends run. Only `passing` is needed; the rest saves time.

    Its methods are static, because only the clause's word and its numbers get through Dynamo.
    """

    elementwise: ClassVar[bool] = False
    """Whether each element is judged alone. If not, a sparse, ragged or masked tensor keeps its
    axes, and its gaps may be filled with zeros."""

    skips_gaps: ClassVar[bool] = False
    """Whether zeros cannot stand for the gaps of a ragged or masked tensor. `x` is then a masked
    array of NumPy or a ragged tensor of TensorFlow, which the operations know how to treat."""

    keeps_positions: ClassVar[bool] = True
    """Whether an index into what is `measured` tells the user where to look."""

    judges_truths: ClassVar[bool] = False
    """Whether the elements are the answers of a predicate, whose values are not worth quoting."""

    needs_order: ClassVar[bool] = True
    """Whether the test compares elements, which complex numbers do not allow."""

    uses_extremes: ClassVar[bool] = False
    """Whether it pays to find the minimum and the maximum, and to ask `passes_between`."""

    passes_if_sum_is_finite: ClassVar[bool] = False
    """Whether a finite sum of all the elements proves that they pass."""

    @staticmethod
    @abstractmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        """A tensor of bools, of any shape, that are all true if `x` passes."""

    @classmethod
    def measured(cls, ops: Operations, x: Any, numbers: Numbers) -> Any:
        """The numbers that `passing` judges, in the shape of its mask, for a graph to quote.

        With `None`, a graph says only that the clause has failed.
        """
        return x if cls.elementwise else None

    @staticmethod
    def passes_between(least: Any, greatest: Any, numbers: Numbers) -> bool:
        """Whether every tensor with this minimum and maximum surely passes."""
        return False

    @staticmethod
    def extremes_decide(numbers: Numbers) -> bool:
        """Whether `passing` has the same verdict on the minimum and maximum as on the whole."""
        return False


RULES: dict[str, type[ValueRule]] = {}
"""The rule of each clause, by the clause's word. `enforce.clauses.registry` fills it."""


class ValueTest(NamedTuple):
    """A value clause made ready for one tensor: its word, and numbers that suit the dtype."""

    word: str
    numbers: Numbers = ()
