"""The clause `in [low, high) or value within tolerance`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tensor_contracts.backends.unknown import apply
from tensor_contracts.backends.value_tests import Numbers, Operations
from tensor_contracts.enforce.clauses.bad_values import BadValues, show_number
from tensor_contracts.enforce.clauses.clause import ValueClause, is_whole
from tensor_contracts.enforce.clauses.ranges import Range, fitted, in_range, in_ranges
from tensor_contracts.spec.sizes import Operation, Size, show_size
from tensor_contracts.spec.value_clauses import ClauseParser

if TYPE_CHECKING:
    from numpy.random import Generator


class Interval(NamedTuple):
    """The values allowed by `in [low, high)`. A single value is an interval closed on itself."""

    low: Size
    low_open: bool
    high: Size
    high_open: bool

    def __str__(self) -> str:
        if self.low == self.high and not (self.low_open or self.high_open):
            return show_size(self.low)
        opening, closing = "(" if self.low_open else "[", ")" if self.high_open else "]"
        return f"{opening}{show_size(self.low)}, {show_size(self.high)}{closing}"


@dataclass(frozen=True)
class Within(ValueClause):
    """Each element lies in one of the `intervals`. Its numbers are a `Range` for each."""

    word = "in"
    elementwise = True
    uses_extremes = True

    intervals: tuple[Interval, ...]
    tolerance: Size | None = None  # by which each interval is widened at both ends

    @classmethod
    def parse(cls, parser: ClauseParser) -> Within:
        intervals = [_parse_interval(parser)]
        while parser.accept("or"):
            parser.accept("in")
            intervals.append(_parse_interval(parser))
        tolerance = parser.tolerance()
        if tolerance is not None and parser.token.lower() == "or":
            raise parser.error("within comes last, and covers all, as in: in 0 or 1 within 1e-6.")
        return cls(tuple(intervals), tolerance)

    def phrase(self) -> str:
        within = "" if self.tolerance is None else f" within {show_size(self.tolerance)}"
        return "in " + " or ".join(map(str, self.intervals)) + within

    @property
    def bounds(self) -> tuple[Size, ...]:
        ends = tuple(end for interval in self.intervals for end in (interval.low, interval.high))
        return ends if self.tolerance is None else (*ends, self.tolerance)

    def ranges(self, bounds: Sequence[Any]) -> list[Range]:
        """Each interval with numbers for its ends, as it was declared."""
        pairs = zip(self.intervals, _pairs(bounds), strict=True)
        return [(low, one.low_open, high, one.high_open) for one, (low, high) in pairs]

    def size_conditions(self) -> list[Operation]:
        if len(self.intervals) > 1:
            return []  # any one of them may be empty
        low, low_open, high, high_open = self.intervals[0]
        return [Operation("<" if low_open or high_open else "<=", low, high)]

    def numbers(self, bounds: Sequence[Any], dtype: str, axis: int | None) -> Numbers | None:
        declared = self.ranges(bounds)
        if self.tolerance is not None:
            declared = [
                (apply("-", low, bounds[-1]), low_open, apply("+", high, bounds[-1]), high_open)
                for low, low_open, high, high_open in declared
            ]
        ranges = [one for one in (fitted(one, dtype) for one in declared) if one is not None]
        everything = is_whole(dtype) and (None, False, None, False) in ranges
        return None if everything else tuple(ranges)

    @staticmethod
    def passing(ops: Operations, x: Any, numbers: Numbers) -> Any:
        ranges = []
        for low, low_open, high, high_open in numbers:
            first = None if low is None else ops.like(x, low)
            last = None if high is None else ops.like(x, high)
            ranges.append((first, low_open, last, high_open))
        return in_ranges(x, ranges)

    @staticmethod
    def passes_between(least: Any, greatest: Any, numbers: Numbers) -> bool:
        for one in numbers:  # noqa: SIM110  (a generator would double the cost)
            if in_range(least, one) and in_range(greatest, one):
                return True
        return False

    @staticmethod
    def extremes_decide(numbers: Numbers) -> bool:
        return len(numbers) < 2  # otherwise an element may lie between two ranges

    def explain(self, found: BadValues) -> str:
        ranges = found.test.numbers
        ends = [end for low, _, high, _ in ranges for end in (low, high) if end is not None]

        def show(value: Any) -> str:
            return show_number(value, lambda number: in_ranges(number, ranges), ends)

        return found.describe(found.array, "elements", show, span=True)

    def guess_bounds(self, bounds: Sequence[Any]) -> Sequence[Any]:
        """An end that only the result will tell is taken to leave room for one integer."""
        guessed = []
        for low, high in _pairs(bounds):
            low = (0 if high is None else high - 0.5) if low is None else low
            guessed += [low, low + 0.5 if high is None else high]
        return guessed if self.tolerance is None else [*guessed, bounds[-1] or 0]

    def ranges_to_draw(self, bounds: Sequence[Any]) -> list[tuple[Any, Any]]:
        return _pairs(bounds)

    def make_pass(self, array: Any, bounds: Sequence[Any], whole: bool, random: Generator) -> Any:
        return array  # it was drawn from the ranges


def _pairs(bounds: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The two ends of each interval, without a tolerance that follows them."""
    return list(zip(bounds[::2], bounds[1::2], strict=False))


def _parse_interval(parser: ClauseParser) -> Interval:
    at = parser.index
    if parser.token not in ("[", "("):
        if parser.token == "{" and parser.following()[:1].isdigit():
            raise parser.error("Single values are listed with or, as in: in 0 or 1.")
        point = parser.size(numbers=True)
        return Interval(point, False, point, False)
    opening = parser.take()
    low = parser.size(numbers=True)
    if not (parser.accept(",") or parser.accept(";")):
        parser.move_to(at + 1)
        low = parser.size(numbers=True, spaced=True)
        if opening == "(" and parser.token == ")":
            parser.move_to(at)
            point = parser.size(numbers=True)
            return Interval(point, False, point, False)
    if parser.token in ("]", ")"):
        raise parser.error("An interval has two bounds, as in [0, 1].")
    high = parser.size(numbers=True)
    if parser.token not in ("]", ")"):
        raise parser.error("Expected ] or ) to close the interval.")
    interval = Interval(low, opening == "(", high, parser.take() == ")")
    if isinstance(low, (int, float)) and isinstance(high, (int, float)):
        is_open = interval.low_open or interval.high_open
        if low > high or (low == high and is_open):
            raise parser.error(f"No value lies in {interval}.", at)
    return interval
