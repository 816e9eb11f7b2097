"""What the parser needs to know of a value clause, such as `finite` or `in [0, 1]`."""

from __future__ import annotations

import functools
import importlib
import math
from abc import ABC
from collections.abc import Sequence
from typing import ClassVar

from tensor_contracts.spec.errors import did_you_mean
from tensor_contracts.spec.expressions import ExpressionParser
from tensor_contracts.spec.sizes import Operation, Size


class ClauseParser(ExpressionParser):
    """The parser as a clause sees it. It has just read the shape that the clause is about."""

    sizes: Sequence[Size | None] = ()  # one for each entry of that shape
    many_at: int | None = None  # where in `sizes` the `...` or `*batch` stands

    def axis(self) -> int:
        """Read the name or number of an axis. A name after a `...` counts from the end."""
        at, rank = self.index, len(self.sizes)
        if not (self.token.isidentifier() or self.token == "?"):
            axis = self.whole_number("the name or number of an axis")
            if self.many_at is None and not -rank <= axis < rank:
                raise self.error(f"A shape of rank {rank} has no axis {axis}.", at)
            return axis
        name = ("?" if self.accept("?") else "") + self.take()
        found = [i for i, size in enumerate(self.sizes) if size == name and i != self.many_at]
        if len(found) > 1:
            raise self.error(f"Several axes are named {name}. Give the axis's number.", at)
        if not found:
            near = did_you_mean(name, [size for size in self.sizes if isinstance(size, str)])
            raise self.error(f"No single axis of this shape is named {name}.{near}", at)
        from_end = self.many_at is not None and found[0] > self.many_at
        return found[0] - rank if from_end else found[0]

    def optional_axis(self) -> int | None:
        """Read `over` and its axis, if they follow."""
        return self.axis() if self.accept("over") else None

    def tolerance(self) -> Size | None:
        """Read `within` and its tolerance, if they follow."""
        if not self.accept("within"):
            return None
        if not self.token:
            raise self.error("Expected a tolerance, as in: within 1e-6.")
        at, tolerance = self.index, self.size(numbers=True)
        if isinstance(tolerance, (int, float)) and not 0 <= tolerance < math.inf:
            raise self.error("A tolerance is a finite number of 0 or more.", at)
        return tolerance


class Clause(ABC):
    """How a value clause is written. `enforce.clauses.clause.ValueClause` adds what it does."""

    word: ClassVar[str]
    """The word that opens the clause, in lower case."""

    other_spellings: ClassVar[tuple[str, ...]] = ()

    axis: int | None = None
    """The axis after `over`. A clause that has one declares it as a field."""

    @classmethod
    def parse(cls, parser: ClauseParser) -> Clause:
        """Read what follows the word. A clause that is only its word reads nothing."""
        return cls()

    def phrase(self) -> str:
        """The clause as it is written, up to any `over`."""
        return self.word

    @property
    def bounds(self) -> tuple[Size, ...]:
        """Every expression that the clause needs the value of."""
        return ()

    def size_conditions(self) -> list[Operation]:
        """The comparisons that sizes must satisfy for any tensor to pass."""
        return []

    def text(self, axis: int | str | None) -> str:
        """The whole clause, with its axis called `axis`."""
        return self.phrase() if axis is None else f"{self.phrase()} over {axis}"

    def __str__(self) -> str:
        return self.text(self.axis)


CLAUSES: dict[str, type[Clause]] = {}
"""Each clause, by every spelling of its word. `enforce.clauses.registry` fills it."""


@functools.cache
def known_clauses() -> dict[str, type[Clause]]:
    """`CLAUSES`, with the built-in clauses in it."""
    # They load by name, as plugins do: a `Spec` may be parsed before anything imports `enforce`.
    importlib.import_module("tensor_contracts.enforce.clauses.registry")
    return CLAUSES
