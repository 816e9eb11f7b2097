"""What a match has found so far. It can be rolled back after the trial of an alternative."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensor_contracts.backends.protocols.tensors import RAGGED
from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.enforce.clauses.bad_values import BadValues
from tensor_contracts.enforce.clauses.clause import ValueClause
from tensor_contracts.enforce.match.bindings import Bindings, Claim
from tensor_contracts.enforce.match.branches import remark_on
from tensor_contracts.enforce.match.places import MatchViolation, Seen, join, show_value
from tensor_contracts.spec.nodes import TensorSpec, show
from tensor_contracts.spec.sizes import Read
from tensor_contracts.spec.value_clauses import Clause

MAX_VIOLATIONS = 1000


class OpenClause(NamedTuple):
    """A value clause whose test has yet to run. A bound may be an `Unknown`."""

    clause: ValueClause
    bounds: Sequence[Any]
    dtype: str
    rank: int | None
    words: Sequence[Any]  # text and bounds: the clause as it was declared


class Open(NamedTuple):
    """A condition that only the running graph can settle."""

    condition: Unknown
    kind: str
    seen: Seen
    message: tuple[Any, ...]
    gives: dict[int | str, int] | None = None  # static sizes by axis, and "rank", if it holds
    clause: OpenClause | None = None


class Skipped(NamedTuple):
    """Something declared that cannot be enforced here."""

    what: str
    seen: Seen
    why: str


class Uncut(NamedTuple):
    """A shape that waits for the lengths of its runs. The axes at its ends are claimed already."""

    spec: TensorSpec
    shape: tuple[Any, ...] | None
    seen: Seen


class Mark(NamedTuple):
    """A point in a match that `roll_back` can return to."""

    sizes: int
    lengths: tuple[int, ...]
    waiting: tuple[list[Any], ...]


class MatchState:
    """The values met, the sizes bound, and what failed, was left to a graph or was skipped."""

    def __init__(self, reads: dict[Read, Any]) -> None:
        self.bindings = Bindings(reads)
        self.seen: list[Seen] = []
        self.violations: list[MatchViolation] = []
        self.open: list[Open] = []
        self.skipped: list[Skipped] = []
        self.narrow: list[tuple[Seen, str, str]] = []  # a clause, and what the dtype cannot hold
        self.waiting: list[Any] = []  # the predicates that are yet to be called
        self.clauses: list[tuple[Seen, Clause]] = []  # these two wait for their sizes
        self.requirements: list[tuple[Any, ...]] = []  # the arguments of `_require`
        self.uncut: list[Uncut] = []
        self.rows: list[Claim] = []  # each `?n` on a ragged axis, or on any outside an Each
        self.lists: list[tuple[Seen, int]] = []  # each value under an Each, with its length

    def _records(self) -> tuple[list[Any], ...]:
        return (
            self.seen,
            self.violations,
            self.open,
            self.skipped,
            self.rows,
            self.lists,
            self.narrow,
            self.waiting,
        )

    def mark(self) -> Mark:
        lengths = tuple(map(len, self._records()))
        waiting = (self.bindings.pending[:], self.clauses[:], self.requirements[:], self.uncut[:])
        return Mark(len(self.bindings.sizes), lengths, waiting)

    def roll_back(self, mark: Mark) -> None:
        while len(self.bindings.sizes) > mark.sizes:
            self.bindings.sizes.popitem()
        for record, length in zip(self._records(), mark.lengths, strict=True):
            del record[length:]
        waiting = [one[:] for one in mark.waiting]
        self.bindings.pending, self.clauses, self.requirements, self.uncut = waiting

    def claim_all(self, claims: Iterable[Claim]) -> None:
        """Take claims that may be on a ragged axis, or on the rows of a tensor."""
        for claim in claims:
            axis, actual, seen, _ = claim
            is_ragged = RAGGED in (actual if isinstance(actual, tuple) else (actual,))
            if axis.is_per_item and (is_ragged or not seen.place.position):
                self.rows.append(claim)
            if not is_ragged:
                self.bindings.claim(claim)
            elif axis.size is not None and not axis.is_per_item:
                sentence = (
                    f"{seen.place} is ragged where it has {axis}. "
                    "Only _ matches that, or a name with ?, which has a size for each row."
                )
                self.add_violation("shape", seen, sentence, str(axis), RAGGED)

    def add_violation(
        self,
        kind: str,
        seen: Seen,
        sentence: str,
        expected: str | None = None,
        actual: str | None = None,
        evidence: object = None,
    ) -> None:
        """Record a violation. `expected` and `actual` default to the whole spec and value."""
        if len(self.violations) < MAX_VIOLATIONS:
            expected = show(seen.declared) if expected is None else expected
            actual = show_value(seen.value, seen.facts) if actual is None else actual
            sentence += remark_on(seen.declared)
            self.violations.append(MatchViolation(kind, seen, sentence, expected, actual, evidence))

    def add_bad_values(
        self, seen: Seen, clause: ValueClause, wanted: str, found: BadValues
    ) -> None:
        """Record that a tensor breaks `clause`, which was declared in the words `wanted`."""
        actual = clause.explain(found)
        sentence = f"{seen.place} breaks '{wanted}': it has {actual}."
        self.add_violation("value", seen, sentence, wanted, actual, found)

    def demand(
        self,
        condition: Any,
        kind: str,
        seen: Seen,
        message: tuple[Any, ...],
        gives: dict[int | str, int] | None = None,
        clause: OpenClause | None = None,
        **details: Any,
    ) -> None:
        """Record a violation if `condition` is false, or leave it to the graph if it is unknown."""
        truth = condition.backend.decide(condition) if isinstance(condition, Unknown) else condition
        if truth is None:
            message = (*message, remark) if (remark := remark_on(seen.declared)) else message
            self.open.append(Open(condition, kind, seen, message, gives, clause))
        elif not truth:
            self.add_violation(kind, seen, join(message), **details)
