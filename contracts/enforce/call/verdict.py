"""Acting on a match: raising or warning, putting checks into a graph, giving static shapes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from tensor_contracts.backends import deferral, tracing
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.registry import describe
from tensor_contracts.backends.unknown import Deferred, GraphBackend, Unknown
from tensor_contracts.backends.value_tests import ValueTest
from tensor_contracts.enforce.clauses.clause import ValueClause
from tensor_contracts.enforce.clauses.truth import Truth
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.errors import (
    Violation,
)
from tensor_contracts.enforce.match import container_access, nests
from tensor_contracts.enforce.match.match_state import Open
from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.match.places import Place, Seen, join
from tensor_contracts.enforce.match.predicate_matcher import Waiting, what_is_unchecked
from tensor_contracts.enforce.predicate_calls import PredicateCall
from tensor_contracts.enforce.report.from_text import report_from
from tensor_contracts.enforce.report.match_report import report_of
from tensor_contracts.enforce.report.narrow_dtypes import warn_of_narrow_dtypes
from tensor_contracts.enforce.report.pending import PendingCheck, Snapshot, without_tensors
from tensor_contracts.enforce.report.postponed import Postponed, PostponedAnswer
from tensor_contracts.enforce.report.raising import raise_or_warn
from tensor_contracts.enforce.report.record import Report, heading_for
from tensor_contracts.enforce.report.unchecked import warn_unchecked
from tensor_contracts.enforce.report.whereabouts import layer_in_a_graph, located, running_layer
from tensor_contracts.enforce.settings import settings
from tensor_contracts.spec.nodes import ANYTHING, Node, Required, show
from tensor_contracts.spec.sizes import Read


class _Deferring(Matcher):
    """Offers each value clause to a watch with `defer=True`."""

    suits_the_fast_path = True
    taker: deferral.Taker
    title: Callable[[], str]

    def postpone(
        self, seen: Seen, clause: ValueClause, bounds: tuple[Any, ...], test: ValueTest
    ) -> bool:
        assert seen.facts is not None
        kind = PostponedAnswer if isinstance(clause, Truth) else Postponed
        spec: Any = seen.node
        origin = kind(self.declaration, self.title(), seen.place, spec, clause)
        self.suits_the_fast_path &= origin.suits_the_fast_path
        if self.taker.is_full:
            self.suits_the_fast_path = False
            self.taker.read()
        return self.taker.take(seen.facts.value, test, bounds, origin)


class Verdict:
    """Matches the values of one call and acts on the outcome.

    It raises or warns of violations, hands to a graph what only the graph can check, and collects
    what was left unchecked. It keeps the settings as they were when the call began.
    """

    arguments: Mapping[str, Any] = {}  # those that the contract's predicates take, by name
    unanswered: Sequence[Waiting] = ()  # the predicates that Dynamo is to trace

    def __init__(
        self,
        declaration: Declaration,
        reads: dict[Read, Any],
        values_due: bool,
        title: Callable[[], str] | None = None,
        index: int | None = None,
        context: tuple[Any, ...] = (),
    ) -> None:
        self.context = context  # text and sizes that follow the heading of a failure in a graph
        self.declaration, self.mode, self.index = declaration, settings.mode, index
        self.title = title or (lambda: declaration.title)
        values = self.mode != "off" and settings.values_every > 0
        taker = deferral.taker() if deferral.takers and declaration.can_be_deferred else None
        make_matcher = Matcher if taker is None else _Deferring
        self.matcher = make_matcher(declaration, reads, values and values_due, values)
        self.matcher.title = self.title
        if taker is not None and isinstance(self.matcher, _Deferring):
            self.matcher.taker = taker
        self.gates: dict[GraphBackend, Any] = {}
        self.clean = True  # nothing failed, was skipped or was left to a graph
        self._notes: list[tuple[Hashable, str]] = []
        self._announced = False

    def judge(
        self,
        values: Iterable[tuple[str, Node, Any]],
        undo: list[Callable[[], None]] | None = None,
        last: bool = True,
        calls: Sequence[PredicateCall] = (),
    ) -> dict[str, Any]:
        """Match `values` against their specs, and raise or warn of what does not fit.

        In a graph a tensor may be replaced by one that depends on the checks or has a static shape.
        The arguments that hold such a tensor are given by name, to be used in place of the
        originals. `calls` are the contract's predicates that are due once `values` have passed.
        """
        matcher, values = self.matcher, list(values)
        first = len(matcher.seen)
        roots = {name: value for name, _, value in values}
        if calls:
            matcher.require_of_call(calls, {**self.arguments, **roots})
        matcher.run(values)
        if isinstance(matcher, _Deferring) and not matcher.suits_the_fast_path:
            self.clean = False
        if last and matcher.bindings.uncertain:
            matcher.note_uncertain()
        if matcher.narrow and not (matcher.violations and self.mode == "raise"):
            warn_of_narrow_dtypes(matcher, self.title)
        if not (
            matcher.violations or matcher.open or matcher.skipped or self.gates or matcher.waiting
        ):
            return {}
        self.clean = False
        shapes, rows = self._act(), matcher.seen[first:]
        if matcher.waiting and tracing.outbox.checks is not None:
            self.unanswered, matcher.waiting = matcher.waiting, []
        elif matcher.waiting:
            self._call_behind_the_gates(self._stand_ins(rows, shapes, roots, None))
        if last and self.gates and self.declaration.predicates:
            rows = [row for row in rows if row.value is not None] or _rows_of_leaves(roots)
        stand_ins = self._stand_ins(rows, shapes, roots, undo)
        if not last and self.declaration.after_the_body:
            self.arguments = {**self.arguments, **stand_ins}
        return stand_ins

    def judge_answers(self, answers: Sequence[Any]) -> None:
        """Act on what traced code got from the `unanswered` predicates."""
        unanswered, self.unanswered = self.unanswered, ()
        for one, answer in zip(unanswered, answers, strict=True):
            self.matcher.judge_answer(one, answer)
        self._act()

    def _call_behind_the_gates(self, stand_ins: dict[str, Any]) -> None:
        """Put the predicates into a graph, where they run once its other checks have passed."""
        with contextlib.ExitStack() as stack:
            for backend, gate in self.gates.items():
                stack.enter_context(backend.behind(gate) or contextlib.nullcontext())
            self.matcher.call_predicates(stand_ins)
            self.matcher.forget_outcomes()
            self._act()

    def _act(self) -> dict[Seen, dict[int | str, int]]:
        """Deal with what the matcher has found. Gives the static sizes that are then assured."""
        matcher = self.matcher
        if matcher.violations and self.mode != "off":
            self._fail()
        for what, seen, why in matcher.skipped:
            self._note(what, seen, why)
        broken = {one.seen for one in matcher.violations}
        conditions = [one for one in matcher.open if one.seen not in broken]
        matcher.violations, matcher.open, matcher.skipped = [], [], []
        return self._defer(conditions)

    def _fail(self) -> None:
        title, self.matcher.has_failed = self.title(), True
        where = title if self.index is None else None  # all samples of a dataset are one place
        places = ((where, v.seen.place.root, v.seen.node, v.kind) for v in self.matcher.violations)
        raise_or_warn(self.mode, lambda: self._report(title), places, self.declaration.warned)

    def _report(self, title: str) -> Report:
        report = report_of(self.matcher, title, self.index)
        # A loader reads ahead, so a sample belongs to no step.
        return located(report) if self.index is None else report

    def _defer(self, conditions: list[Open]) -> dict[Seen, dict[int | str, int]]:
        """Hand the conditions to their graphs, and give the static sizes that they then assure."""
        shapes: dict[Seen, dict[int | str, int]] = {}
        checks: dict[GraphBackend, list[tuple[Deferred, Open]]] = {}
        layer = layer_in_a_graph() if conditions else ()
        snapshot = functools.cache(functools.partial(Snapshot, self.matcher))
        for one in conditions:
            facts = one.seen.facts
            relied_on = bool(one.gives and facts and facts.backend.takes_static_shapes(facts))
            if relied_on:
                shapes.setdefault(one.seen, {}).update(one.gives or {})
            elif self.mode == "off":
                continue
            fatal = relied_on or self.mode == "raise"
            violation = Violation(
                str(one.seen.place), one.kind, show(one.seen.declared), "", self.index
            )
            mode = "raise" if fatal else "warn"
            call_back = functools.partial(_fail_in_graph, self.declaration, violation, mode)
            message = (heading_for(self.title()), *self.context, ": ", *one.message, *layer)
            bounds = tuple(x for x in one.message if one.clause and isinstance(x, Unknown))
            prepare = functools.partial(self._pending, snapshot, one, violation, mode)
            check = Deferred(one.condition, message, fatal, call_back, prepare, bounds)
            checks.setdefault(one.condition.backend, []).append((check, one))
        for backend, sources in checks.items():
            what = {id(c): (_what_is_checked(one), one.seen) for c, one in sources}
            unchecked = functools.partial(self._left_out, what)
            try:
                gate = backend.defer([check for check, _ in sources], unchecked)
            except Unchecked as why:
                for check, _ in sources:
                    unchecked(check, str(why))
                shapes = {}
            else:
                if gate is not None:
                    self.gates[backend] = [*self.gates.get(backend, ()), *gate]
        return shapes

    def _pending(
        self, take_snapshot: Callable[[], Snapshot], one: Open, violation: Violation, mode: str
    ) -> PendingCheck:
        snapshot, title = take_snapshot(), self.title()
        plain = functools.partial(Report, heading_for(title), [join(one.message)], [violation])
        clause = one.clause and without_tensors(one.clause)
        position = snapshot.positions.get(id(one.seen))
        is_of_a_sample = bool(self.context) or self.index is not None
        layer = running_layer()
        return PendingCheck(snapshot, position, clause, title, is_of_a_sample, layer, mode, plain)

    def _left_out(self, what: dict[int, tuple[str, Seen]], check: Deferred, why: str) -> None:
        self._note(*what[id(check)], why)
        if self._announced:  # JAX tells only when it lowers the graph
            self.announce()

    def _stand_ins(
        self,
        rows: list[Seen],
        shapes: dict[Seen, dict[int | str, int]],
        roots: dict[str, Any],
        undo: list[Callable[[], None]] | None,
    ) -> dict[str, Any]:
        rows = [
            row for row in rows if row.facts and row.facts.backend.takes_static_shapes(row.facts)
        ]
        tensors = [row.value for row in rows]
        refined: dict[int, Any] = {}  # a tensor that is passed twice stays one tensor
        for row in rows:
            assert row.facts is not None
            facts = row.facts._replace(value=refined.get(id(row.value), row.value))
            shape = _static_shape(shapes.get(row, {}), facts.shape)
            if row.facts.value is row.value:
                gate = self.gates.get(facts.backend)
                refined[id(row.value)] = facts.backend.refine(facts, shape, gate, tensors)
        changed: dict[str, Any] = {}
        for row in rows:
            new, (root, trail, *_) = refined.get(id(row.value), row.value), row.place
            if new is not row.value:
                changed[root] = container_access.substitute(
                    changed.get(root, roots[root]), trail, new, undo
                )
        return changed

    def _note(self, what: str, seen: Seen, why: str) -> None:
        key = (self.title() if self.index is None else None, what, seen.place.root, seen.node, why)
        if self.mode != "off":
            self._notes.append((key, f"{what} {seen.place}: {why}"))

    def announce(self) -> None:
        """Give one warning for all that this call left unchecked, but for what was said before."""
        notes, self._notes, self._announced = self._notes, [], True
        if notes:
            warn_unchecked(self.declaration, self.title(), notes)


def _rows_of_leaves(roots: dict[str, Any]) -> list[Seen]:
    """The tensors in values that have no spec. A graph may run only what they wait for."""
    rows = []
    for name, value in roots.items():
        with contextlib.suppress(Unchecked):
            for trail, leaf in nests.leaves_of(value):
                if all(kind == "item" for kind, _ in trail):
                    rows.append(Seen(Place(name, trail), ANYTHING, ANYTHING, leaf, describe(leaf)))
    return rows


def _what_is_checked(one: Open) -> str:
    is_an_answer = isinstance(one.seen.node, Required) and one.seen.facts is not None
    return what_is_unchecked(one.seen) if is_an_answer else f"the {one.kind} clause of"


def _fail_in_graph(declaration: Declaration, violation: Violation, mode: str, text: str) -> None:
    """Called back by a running graph, which has filled the sizes into `text`."""
    raise_or_warn(mode, lambda: report_from(text, [violation]), [violation], declaration.warned)


def _static_shape(
    given: dict[int | str, int], known: tuple[Any, ...] | None
) -> tuple[int | None, ...] | None:
    rank = given.get("rank") if known is None else len(known)
    if rank is None or not given:
        return None
    return tuple(given.get(axis) for axis in range(rank))
