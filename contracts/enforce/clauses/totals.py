"""What the clauses share that hold a total along an axis to a number: a sum or a norm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.backends.value_tests import Numbers
from tensor_contracts.enforce.clauses.bad_values import BadValues, show_number
from tensor_contracts.enforce.clauses.clause import ValueClause, is_whole
from tensor_contracts.spec.sizes import Size, show_size
from tensor_contracts.spec.value_clauses import ClauseParser


@dataclass(frozen=True)
class Total(ValueClause):
    """Along `axis`, what is `measured` is `total`. Its numbers are these two and a tolerance."""

    has_tolerance = True
    axis_words = "the axis that is summed"

    opening: ClassVar[str]
    """The words before the total."""
    noun: ClassVar[str] = "sum"
    tolerances: ClassVar[Mapping[str, float]] = {
        "whole": 0.0,
        "float128": 1e-6,
        "float64": 1e-6,
        "float32": 2e-4,
        "float16": 1e-2,
        "narrower": 3e-2,
    }
    """By dtype, for a total of at most 1."""

    total: Size
    axis: int
    tolerance: Size | None = None  # after `within`

    @classmethod
    def parse(cls, parser: ClauseParser) -> Total:
        example = f"as in: {cls.opening} 1 over -1"
        for word in cls.opening.split()[1:]:
            if not parser.accept(word.removesuffix("s")):
                parser.expect(word, example)
        if parser.token.lower() == parser.following().lower() == "over":
            pass  # a size of that name
        elif parser.token.lower() in ("", "over"):
            raise parser.error(f"Expected a number {example}.")
        total = parser.size(numbers=True)
        parser.expect("over", example)
        return cls(total, parser.axis(), parser.tolerance())

    def phrase(self) -> str:
        return f"{self.opening} {show_size(self.total)}"

    def text(self, axis: int | str | None) -> str:
        within = "" if self.tolerance is None else f" within {show_size(self.tolerance)}"
        return super().text(axis) + within

    @property
    def bounds(self) -> tuple[Size, ...]:
        return (self.total,) if self.tolerance is None else (self.total, self.tolerance)

    def numbers(self, bounds: Sequence[Any], dtype: str, axis: int | None) -> Numbers:
        total = bounds[0]
        if self.tolerance is not None:
            return total, axis, bounds[1]
        scale = 1 if isinstance(total, Unknown) else max(1, abs(total))
        kind = "whole" if is_whole(dtype) else _PARTS.get(dtype, dtype)
        return total, axis, self.tolerances.get(kind, self.tolerances["narrower"]) * scale

    def explain(self, found: BadValues) -> str:
        from tensor_contracts.backends.numpy import measured

        total, _, tolerance = found.test.numbers

        def show(value: Any) -> str:
            if abs(value - total) <= tolerance:  # its last digits do not matter
                return f"{value:.7g}"
            return show_number(value, lambda number: abs(number - total) <= tolerance)

        totals = None if found.digest else measured(found.array, found.test)
        return f"a {self.noun} of " + found.describe(totals, f"{self.noun}s", show, span=True)


_PARTS = {"complex64": "float32", "complex128": "float64", "complex256": "float128"}


def is_near(totals: Any, numbers: Numbers) -> Any:
    """For each of `totals`, whether it is the one in `numbers`, within their tolerance."""
    total, _, tolerance = numbers
    return abs(totals - total) <= tolerance
