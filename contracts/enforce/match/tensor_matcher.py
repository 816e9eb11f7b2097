"""Matching one tensor: all that needs no other value first, then what waits for sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensor_contracts.backends.call_context import building_symbolically, in_half_precision
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.tensors import (
    CPU,
    RAGGED,
    Backend,
    Device,
    Facts,
    MovableDevice,
    Unchecked,
)
from tensor_contracts.backends.unknown import Unknown, apply
from tensor_contracts.backends.value_tests import ValueTest
from tensor_contracts.enforce.clauses.bad_values import find_bad_values
from tensor_contracts.enforce.clauses.clause import ValueClause
from tensor_contracts.enforce.clauses.narrow_dtypes import shortfall
from tensor_contracts.enforce.clauses.registry import as_value_clause
from tensor_contracts.enforce.declaration import SAME, Declaration
from tensor_contracts.enforce.match import dtypes_and_devices, partial_rows, properties, runs
from tensor_contracts.enforce.match.bindings import Claim, Comparison, Undefined
from tensor_contracts.enforce.match.match_state import (
    MAX_VIOLATIONS,
    MatchState,
    OpenClause,
    Skipped,
    Uncut,
)
from tensor_contracts.enforce.match.places import Place, Seen, join, show_sizes
from tensor_contracts.enforce.report import sentences
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.nodes import ANYTHING, TensorSpec
from tensor_contracts.spec.sizes import Read, Size, names_in


def claims_on(spec: TensorSpec, shape: tuple[Any, ...], seen: Seen) -> list[Claim]:
    """Each entry of the spec with its size, or its run of sizes, in a shape that it takes.

    Between several runs, entries are left out unless the matcher has cut this shape.
    """
    if spec.runs_at:
        if seen.cut is not None and sum(seen.cut) == len(shape):
            return runs.claims_at(spec, shape, seen.cut, seen)
        return runs.claims_at_the_ends(spec, shape, seen)
    at = spec.many_at
    if at is None:
        return [Claim(axis, shape[i], seen, i) for i, axis in enumerate(spec.axes)]
    extra = len(shape) - len(spec.axes)
    before, run, after = spec.axes[:at], spec.axes[at], spec.axes[at + 1 :]
    end = at + extra + 1
    return [
        *(Claim(axis, shape[i], seen, i) for i, axis in enumerate(before)),
        Claim(run, shape[at:end], seen, at),
        *(Claim(axis, shape[i], seen, i) for i, axis in enumerate(after, end)),
    ]


class TensorMatcher(MatchState):
    """Matches single tensors against their specs.

    `values_now` says whether to check values that can be read, and `values_later` whether to have
    a graph check those that cannot.
    """

    # Under device="same", where the fast path found the arguments. The body may have removed them.
    device_of_arguments: Device | None = None

    def __init__(
        self, declaration: Declaration, reads: dict[Read, Any], values_now: bool, values_later: bool
    ) -> None:
        super().__init__(reads)
        self.declaration = declaration
        self.building = building_symbolically()
        self.values_now = values_now and not self.building
        self.values_later = values_later and not self.building
        self.requirements = declaration.requirements[:]

    def postpone(
        self, seen: Seen, clause: ValueClause, bounds: tuple[Any, ...], test: ValueTest
    ) -> bool:
        """Whether someone else has taken on the test of a tensor that can be read now."""
        return False

    def match_tensor(self, spec: TensorSpec, facts: Facts, seen: Seen) -> None:
        if spec.framework not in (None, facts.framework):
            wanted = dtypes_and_devices.noun_of(spec.framework or "")
            got = dtypes_and_devices.noun_of(facts.framework)
            self.add_violation("type", seen, f"{seen.place} is {got}, not {wanted}.", wanted, got)
        self._shape(spec, facts, seen)
        for what, check in (("dtype", self._dtype), ("device", self._device)):
            try:
                check(spec, facts, seen)
            except Unchecked as why:
                self.skipped.append(Skipped(f"the {what} of", seen, str(why)))
        for word in () if self.building else spec.properties:
            properties.match_property(self, word, facts, seen)
        if self.values_now or self.values_later:
            self.clauses += [(seen, clause) for clause in spec.clauses]

    def _shape(self, spec: TensorSpec, facts: Facts, seen: Seen) -> None:
        shape = facts.shape
        if shape is None:
            return self._unknown_rank(spec, facts, seen)
        if not spec.takes_rank(len(shape)):
            rank = str(len(spec.axes) if spec.many_at is None else f"{spec.least_rank} or more")
            sentence = f"{seen.place} has rank {len(shape)}, but {spec.shape_text} has rank {rank}."
            return self.add_violation("rank", seen, sentence, rank, str(len(shape)))
        if spec.runs_at:
            self.uncut.append(Uncut(spec, shape, seen))
        if spec.has_item_sizes or RAGGED in shape:
            return self.claim_all(claims_on(spec, shape, seen))
        for claim in claims_on(spec, shape, seen):
            self.bindings.claim(claim)

    def _unknown_rank(self, spec: TensorSpec, facts: Facts, seen: Seen) -> None:
        tensor, backend, at, count = facts.value, facts.backend, spec.many_at, len(spec.axes)
        exact = count if at is None else self._rank_implied(spec, seen)
        rank, least = Unknown(backend, "rank", tensor), spec.least_rank if exact is None else exact
        said = (
            f"{seen.place} has rank ",
            rank,
            " and shape ",
            Unknown(backend, "axes", tensor, 0, None),
        )
        message = (
            *said,
            f", but {spec.shape_text} has rank {least}{' or more' if exact is None else ''}.",
        )
        if exact is not None:
            self.demand(apply("==", rank, exact), "rank", seen, message, {"rank": exact})
            shape = tuple(Unknown(backend, "axis", tensor, i) for i in range(exact))
            return self._shape(spec, facts._replace(shape=shape), seen)
        assert at is not None
        if least:
            self.demand(apply(">=", rank, least), "rank", seen, message)
        if spec.runs_at:
            self.uncut.append(Uncut(spec, None, seen))
            return self.claim_all(runs.claims_at_the_ends(spec, None, seen))
        for i, axis in enumerate(spec.axes):
            index = i if i <= at else i - count
            where = (
                ("axes", tensor, at, at + 1 - count or None) if i == at else ("axis", tensor, index)
            )
            self.claim_all([Claim(axis, Unknown(backend, *where), seen, index)])

    def _rank_implied(self, spec: TensorSpec, seen: Seen) -> int | None:
        try:
            lengths = runs.lengths_in(Uncut(spec, None, seen), self.bindings)
        except Undefined:
            return None
        is_known = lengths is not None and all(type(one) is int for one in lengths.known)
        return sum(lengths.known) if lengths is not None and is_known else None

    def _dtype(self, spec: TensorSpec, facts: Facts, seen: Seen) -> None:
        if spec.dtypes is None or facts.dtype in spec.dtypes.names:
            return
        sample = self.declaration.sample
        if dtypes_and_devices.dtypes_of(facts, sample) & spec.dtypes.names:
            return
        sources = [self.bindings.reads[read] for read in spec.dtypes.like]
        if any(x is None or dtypes_and_devices.has_dtype_of(facts, x, sample) for x in sources):
            return
        wanted = spec.dtype_text
        if sources:
            wanted += f" ({'|'.join(dtypes_and_devices.dtype_referred_to(x)[0] for x in sources)})"
        weak = facts.framework == "python" and not sample
        got = facts.dtype.rstrip("0123456789") if weak else facts.dtype
        self.add_violation(
            "dtype", seen, f"{seen.place} has dtype {got}, not {wanted}.", wanted, got
        )

    def _device(self, spec: TensorSpec, facts: Facts, seen: Seen) -> None:
        wanted = device_asked(self.declaration, spec, facts)
        if wanted is None or self.building or not facts.backend.has_devices:
            return
        if isinstance(wanted, NamedDevice):
            if not wanted.admits(*dtypes_and_devices.known_device(facts)):
                sentence = f"{seen.place} is on {facts.device}, not on {wanted}."
                self.add_violation("device", seen, sentence, str(wanted), str(facts.device))
            return
        source = self.bindings.reads[wanted] if isinstance(wanted, Read) else None
        if isinstance(wanted, Read):
            other, device = str(wanted), dtypes_and_devices.device_referred_to(source)
        else:
            other, device = self._first_on_a_device()
        if device is not None and not dtypes_and_devices.is_on_device_of(facts, device, source):
            sentence = f"{seen.place} is on {facts.device}, but {other} is on {device}."
            self.add_violation("device", seen, sentence, str(device), str(facts.device))

    def _first_on_a_device(self) -> tuple[str, Device | None]:
        """The tensor that the others must be beside: the first, unless JAX is free to move it."""
        first: tuple[str, Device] | None = None
        for name, device in self._held_to_the_same_device():
            if not isinstance(device, MovableDevice):
                return name, device
            first = first or (name, device)
        return first or ("", CPU)  # the latter if this tensor's own device is unknown, too

    def _held_to_the_same_device(self) -> Iterator[tuple[str, Device]]:
        known = self.device_of_arguments
        for row in self.seen:
            if row.facts and row.facts.device and isinstance(row.node, TensorSpec):
                if device_asked(self.declaration, row.node, row.facts) == SAME:
                    if known in (None, row.facts.device) or isinstance(known, MovableDevice):
                        yield str(row.place), row.facts.device
        if known is not None:
            yield "an argument", known

    def settle(self) -> None:
        """Decide whatever the sizes bound so far allow."""
        self.settle_sizes()
        if self.requirements:
            self.requirements = [one for one in self.requirements if not self._require(*one)]
        if self.clauses:
            self._values()

    def settle_sizes(self) -> None:
        for comparison in self.bindings.settle():
            if len(self.violations) < MAX_VIOLATIONS:
                self._compare(comparison)
        if self.uncut and runs.cut_what_can_be(self):
            self.settle_sizes()

    def _compare(self, comparison: Comparison) -> None:
        condition, (axis, actual, seen, index), expected, problem = comparison
        gives: dict[int | str, int] = {}
        if type(index) is int and not axis.broadcast and isinstance(condition, Unknown):
            pairs = [(actual, expected)]
            if isinstance(actual, tuple) and isinstance(expected, tuple):
                pairs = list(zip(actual, expected, strict=False))
            gives = {
                index + i: size
                for i, (got, size) in enumerate(pairs)
                if isinstance(got, Unknown) and type(size) is int and size >= 0
            }
        self.demand(
            condition,
            "structure" if index is None else "shape",
            seen,
            sentences.about_size(comparison, self.bindings),
            gives,
            expected=str(axis) if problem else show_sizes(expected),
            actual=show_sizes(actual),
            evidence=comparison,
        )

    def _require(self, text: str, comparison: Size, seen: Seen | None = None) -> bool:
        """`seen` is the value, for a requirement of its spec and not of the whole contract."""
        seen = seen or Seen(Place("require"), ANYTHING, ANYTHING, None, None)
        place = seen.place
        message = f"The requirement {text.strip()} does not hold"
        try:
            condition = self.bindings.value_of(comparison, place)
        except Undefined as problem:
            self.add_violation("require", seen, f"{message}: {problem}.", text, str(problem))
            return True
        if condition is not None and condition is not True:
            sizes = sentences.values_in(comparison, place, self.bindings)
            actual = join(sizes).removeprefix(", where ")
            self.demand(
                condition, "require", seen, (message, *sizes, "."), expected=text, actual=actual
            )
        return condition is not None

    def _values(self) -> None:
        waiting, self.clauses = self.clauses, []
        now: dict[Backend, list[tuple[Seen, ValueClause, tuple[Any, ...], ValueTest]]] = {}
        for seen, parsed in waiting:
            clause = as_value_clause(parsed)
            assert seen.facts is not None
            try:
                planned = self._plan_test(seen, seen.facts, clause)
            except Undefined as problem:
                self.add_violation("value", seen, f"{seen.place} must be {clause}, but {problem}.")
            except Unchecked as why:
                self.skipped.append(Skipped(f"'{clause}' on", seen, str(why)))
            else:
                if planned is not None:
                    now.setdefault(seen.facts.backend, []).append((seen, clause, *planned))
        for backend, tests in now.items():
            try:
                if backend.screen(
                    [(seen.facts.value, test) for seen, _, _, test in tests if seen.facts]
                ):
                    continue
            except (Unchecked, RuntimeError, TypeError) as error:
                if is_device_error(error):
                    raise
                # The exact verdict below says which tensor cannot be read, if any.
            for seen, clause, wanted, test in tests:
                self._explain_values(seen, clause, join(wanted), test)

    def _plan_test(
        self, seen: Seen, facts: Facts, clause: ValueClause
    ) -> tuple[tuple[Any, ...], ValueTest] | None:
        """The clause in words and its test, if that is to run now."""
        bounds = [self.bindings.value_of(bound, seen.place) for bound in clause.bounds]
        if any(bound is None for bound in bounds):
            self.clauses.append((seen, clause))
            return None
        assert isinstance(seen.node, TensorSpec)
        rank = None if facts.shape is None else len(facts.shape)
        axis = clause.axis
        if axis is not None and rank is not None and not seen.node.takes_rank(rank):
            return None
        if not clause.applies_to(facts.dtype):
            raise Undefined(f"it holds {facts.dtype} values")
        if rank is not None and not clause.fits_rank(rank):
            raise Undefined(f"it has rank {rank}")
        # A softmax in half precision stays that coarse once it is cast to float32.
        coarse = clause.has_tolerance and facts.dtype == "float32" and in_half_precision(facts)
        if rank and not clause.elementwise:
            partial_rows.refuse_partial_rows(clause, facts)
        if facts.framework != "python" and (
            lacking := shortfall(seen.node, clause, bounds, facts.dtype)
        ):
            wanted = join(sentences.with_bounds(clause, seen.node, bounds))
            self.narrow.append((seen, wanted, lacking))
        dtype = "bfloat16" if coarse else facts.dtype
        test = clause.test(bounds, dtype, rank)
        if test is None:
            return None
        where = facts.backend.values_are(facts)
        if where == "absent":
            return None
        words = sentences.with_bounds(clause, seen.node, bounds)
        open_bound = next((bound for bound in bounds if isinstance(bound, Unknown)), None)
        if where == "here" and open_bound is None:
            from_the_end = axis % rank - rank if rank and axis is not None else 0
            if from_the_end and partial_rows.must_be_taken_apart(facts, from_the_end):
                if self.values_now:
                    self._test_rows(seen, clause, join(words), test, from_the_end)
                return None
            is_due = self.values_now and not self.postpone(seen, clause, tuple(bounds), test)
            return (words, test) if is_due else None
        if self.values_later:
            backend = (
                facts.backend if where == "later" or open_bound is None else open_bound.backend
            )
            message = (f"{seen.place} has values that fail: ", *words, ".")
            holds = Unknown(backend, "holds", facts.value, test)
            self.demand(
                holds, "value", seen, message, clause=OpenClause(clause, bounds, dtype, rank, words)
            )
        return None

    def _test_rows(
        self, seen: Seen, clause: ValueClause, wanted: str, test: ValueTest, axis: int
    ) -> None:
        """Test a ragged tensor row by row."""
        assert seen.facts is not None
        try:
            failure = partial_rows.first_bad_part(seen.facts, axis, test)
        except (RuntimeError, TypeError) as why:
            if is_device_error(why):
                raise
            raise Unchecked(str(why).partition("\n")[0]) from None
        if failure is not None:
            index, actual = list(failure[0]), clause.explain(failure[1])
            sentence = f"{seen.place} breaks '{wanted}': its row {index} has {actual}."
            self.add_violation("value", seen, sentence, wanted, actual, failure[1])

    def _explain_values(
        self, seen: Seen, clause: ValueClause, wanted: str, test: ValueTest
    ) -> None:
        assert seen.facts is not None
        if len(self.violations) >= MAX_VIOLATIONS:
            return
        try:
            found = find_bad_values(seen.facts, test)
        except (Unchecked, RuntimeError, TypeError) as why:
            if is_device_error(why):
                raise
            self.skipped.append(Skipped(f"'{wanted}' on", seen, str(why).partition("\n")[0]))
            return
        if found is not None:
            self.add_bad_values(seen, clause, wanted, found)

    def note_uncertain(self) -> None:
        """What waits for a name that only the running graph could bind is never checked."""
        nowhere = Seen(Place("require"), ANYTHING, ANYTHING, None, None)
        waiting: list[tuple[str, Seen, tuple[Any, ...]]] = [
            *((f"'{text}' in", nowhere, (one,)) for text, one, *_ in self.requirements),
            *((f"'{clause}' on", seen, clause.bounds) for seen, clause in self.clauses),
            *(
                (f"the size {claim.axis} of", claim.seen, (claim.axis.size,))
                for claim in self.bindings.pending
                if not isinstance(claim.axis.size, str)
            ),
            *(
                ("the shape of", seen, tuple(spec.axes[i].size or 0 for i in spec.runs_at))
                for spec, _, seen in self.uncut
            ),
        ]
        for what, seen, sizes in waiting if not self.building else ():
            for name in (name for size in sizes for name in names_in(size)):
                if seen.place.key(name) in self.bindings.uncertain:
                    self.skipped.append(
                        Skipped(what, seen, f"only the running graph knows if {name} is bound")
                    )


def device_asked(
    declaration: Declaration, spec: TensorSpec, facts: Facts
) -> NamedDevice | Read | str | None:
    """The device that a tensor must be on: its own `@`, or else the contract's."""
    if facts.framework == "python":
        return None
    if spec.device is not None:
        return spec.device
    return None if facts.shape == () and facts.device == CPU else declaration.device
