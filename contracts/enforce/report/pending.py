"""The report of a check that fails after its call is over: in a graph, or when it is read.

It is made from a copy of the match that holds no tensor, by the code that makes any report.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tensor_contracts.backends.digest import Digest
from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.enforce.clauses.bad_values import from_digest
from tensor_contracts.enforce.match.bindings import Binding, Claim
from tensor_contracts.enforce.match.match_state import OpenClause
from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.match.places import Seen, join, show_sizes
from tensor_contracts.enforce.match.tensor_matcher import claims_on
from tensor_contracts.enforce.report.hints import hints_for
from tensor_contracts.enforce.report.match_report import report_of
from tensor_contracts.enforce.report.raising import raise_or_warn
from tensor_contracts.enforce.report.record import Report
from tensor_contracts.enforce.report.whereabouts import Whereabouts, placed
from tensor_contracts.spec.nodes import TensorSpec


def _as_text(size: Any) -> Any:
    """`size`, with its text in the place of whatever only a graph knows."""
    if isinstance(size, tuple):
        return tuple(map(_as_text, size))
    return show_sizes(size) if isinstance(size, Unknown) else size


def _bare(seen: Seen, shape: tuple[Any, ...] | None) -> Seen:
    facts = seen.facts and seen.facts._replace(value=None, shape=_as_text(shape))
    return Seen(seen.place, seen.node, seen.declared, None, facts)


class Snapshot:
    """The rows and the sizes of a match, without its tensors."""

    def __init__(self, matcher: Matcher) -> None:
        self.declaration = matcher.declaration
        shown = [one for one in matcher.seen if one.facts or one.value is None]
        self.rows = [_bare(one, one.facts and one.facts.shape) for one in shown]
        self.positions = {id(one): position for position, one in enumerate(shown)}
        self._sizes = {
            key: (_as_text(size), self.positions[id(origin.seen)], origin.axis)
            for key, (size, origin) in matcher.bindings.sizes.items()
            if isinstance(origin, Claim) and id(origin.seen) in self.positions
        }

    def restored(self, position: int, shape: tuple[int, ...] | None) -> Matcher:
        """The match again. The real `shape` of one row also tells sizes that others share."""
        known: dict[Hashable, Any] = {}
        for claim in _claims(self.rows[position], shape):
            if isinstance(claim.axis.size, str) and not claim.axis.broadcast:
                known[claim.seen.place.key(claim.axis.size)] = claim.actual
        matcher = Matcher(self.declaration, {}, False, False)
        matcher.seen = [_with_sizes(row, known) for row in self.rows]
        if shape is not None:
            matcher.seen[position] = _bare(self.rows[position], shape)
        for key, (size, row, axis) in self._sizes.items():
            size = known.get(key, size)
            matcher.bindings.sizes[key] = Binding(size, Claim(axis, size, matcher.seen[row], None))
        return matcher


def _claims(row: Seen, shape: tuple[Any, ...] | None) -> list[Claim]:
    if shape is None or not isinstance(row.node, TensorSpec) or not row.node.takes_rank(len(shape)):
        return []
    return claims_on(row.node, shape, row)


def _with_sizes(row: Seen, known: dict[Hashable, Any]) -> Seen:
    shape = row.facts and row.facts.shape
    sizes = list(shape or ())
    for axis, actual, _, index in _claims(row, shape):
        if isinstance(axis.size, str) and not axis.many and not axis.broadcast:
            sizes[index or 0] = known.get(row.place.key(axis.size), actual)
    return _bare(row, None if shape is None else tuple(sizes))


@dataclass(frozen=True)
class PendingCheck:
    """A `Pending`. `clause` is `None` for a check that is no single value clause."""

    snapshot: Snapshot
    position: int | None  # of its row
    clause: OpenClause | None
    title: str
    is_of_a_sample: bool
    layer: str | None
    mode: str
    plain_report: Callable[[], Report]  # for want of a digest

    @property
    def fatal(self) -> bool:
        return self.mode == "raise"

    def details(self, digest: Digest) -> str:
        matcher = self._match(digest)
        hints = [f" Hint: {hint}" for hint in hints_for(matcher)]
        return "".join([f" It has {matcher.violations[0].actual}.", *hints])

    def fail(self, digest: Digest | None, step: int | None) -> None:
        def report() -> Report:
            if digest is None or self.clause is None:
                return placed(self.plain_report(), Whereabouts(self.layer, step))
            found = report_of(self._match(digest), self.title)
            return placed(found, Whereabouts(self.layer, step))

        row = None if self.position is None else self.snapshot.rows[self.position]
        place = (self.title, row.place.root, row.node, "value") if row else self.title
        raise_or_warn(self.mode, report, [place], self.snapshot.declaration.warned)

    def _match(self, digest: Digest) -> Matcher:
        assert self.clause is not None and self.position is not None
        clause, bounds, dtype, rank, words = self.clause
        pairs = zip((x for x in words if isinstance(x, _OpenBound)), digest.bounds, strict=True)
        filled = {bound: _as_number(number) for bound, number in pairs}
        test = clause.test([filled.get(one, one) for one in bounds], dtype, rank)
        assert test is not None
        found = from_digest(test, digest)
        shape = tuple(map(int, digest.shape))
        is_own_shape = clause.elementwise and len(digest.position) == len(shape)
        matcher = self.snapshot.restored(self.position, shape if is_own_shape else None)
        wanted = join(tuple(filled.get(one, one) for one in words))
        matcher.add_bad_values(matcher.seen[self.position], clause, wanted, found)
        return matcher


class _OpenBound:
    """Stands for a bound that only the running graph knows."""


def _as_number(number: Any) -> int | float:
    return int(number) if float(number).is_integer() else float(number)


def without_tensors(clause: OpenClause) -> OpenClause:
    """`clause`, with no `Unknown` in it, since that holds a tensor."""
    marks = {id(one): _OpenBound() for one in clause.words if isinstance(one, Unknown)}
    bounds, words = ([marks.get(id(x), x) for x in part] for part in (clause.bounds, clause.words))
    return clause._replace(bounds=bounds, words=words)
