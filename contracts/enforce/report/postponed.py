"""The report of a value clause that a watch has tested for an eager call, and read later."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensor_contracts.backends.digest import Digest
from tensor_contracts.backends.protocols.tensors import Facts
from tensor_contracts.backends.value_tests import ValueTest
from tensor_contracts.enforce.clauses.bad_values import find_bad_values, from_digest
from tensor_contracts.enforce.clauses.clause import ValueClause
from tensor_contracts.enforce.clauses.truth import Truth
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.match.places import Place, Seen, join
from tensor_contracts.enforce.match.tensor_matcher import claims_on
from tensor_contracts.enforce.report import sentences
from tensor_contracts.enforce.report.match_report import report_of
from tensor_contracts.enforce.report.raising import raise_or_warn
from tensor_contracts.enforce.report.record import Report
from tensor_contracts.enforce.report.whereabouts import Whereabouts, placed
from tensor_contracts.enforce.settings import settings
from tensor_contracts.spec.nodes import TensorSpec


class Postponed(NamedTuple):
    """A `deferral.Origin`. The call's other values are gone, so its table has one row."""

    declaration: Declaration
    title: str
    place: Place
    spec: TensorSpec
    clause: ValueClause

    @property
    def suits_the_fast_path(self) -> bool:
        """That knows no caller of `tc.check`, no index in an `Each` and nothing of autocast."""
        is_general = self.title == self.declaration.title != "" and not self.place.position
        return is_general and not self.clause.has_tolerance

    def fail(
        self,
        facts: Facts,
        test: ValueTest,
        bounds: tuple[Any, ...],
        digest: Digest | None,
        layer: str | None,
        step: int,
    ) -> None:
        def report() -> Report:
            matcher = self._match(facts, test, bounds, digest)
            return placed(report_of(matcher, self.title), Whereabouts(layer, step))

        place = self.title, self.place.root, self.spec, "value"
        raise_or_warn(settings.mode, report, [place], self.declaration.warned)

    def _match(
        self, facts: Facts, test: ValueTest, bounds: tuple[Any, ...], digest: Digest | None
    ) -> Matcher:
        matcher = Matcher(self.declaration, {}, False, False)
        seen = Seen(self.place, self.spec, self.spec, facts.value, facts)
        matcher.seen.append(seen)
        for claim in claims_on(self.spec, facts.shape or (), seen):
            if isinstance(claim.axis.size, str):
                matcher.bindings.claim(claim)
        matcher.bindings.settle()
        wanted = join(sentences.with_bounds(self.clause, self.spec, bounds))
        found = None if facts.value is None else find_bad_values(facts, test)
        found = found or (digest and from_digest(test, digest))
        if found:
            matcher.add_bad_values(seen, self.clause, wanted, found)
        else:
            sentence = f"{seen.place} has values that fail: {wanted}."
            matcher.add_violation("value", seen, sentence, wanted)
        return matcher


class PostponedAnswer(Postponed):
    """The same for the answer of a predicate. Its `spec` is the `Required` of that predicate."""

    @property
    def suits_the_fast_path(self) -> bool:
        return False

    def _match(
        self, facts: Facts, test: ValueTest, bounds: tuple[Any, ...], digest: Digest | None
    ) -> Matcher:
        assert isinstance(self.clause, Truth)
        matcher = Matcher(self.declaration, {}, False, False)
        seen = Seen(self.place, self.spec, self.spec, None, facts)
        matcher.seen.append(seen)
        found = None if facts.value is None else find_bad_values(facts, test)
        actual = "False" if found is None else self.clause.explain(found)
        matcher.add_false_answer(seen, self.clause, actual)
        return matcher
