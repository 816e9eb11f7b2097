"""Planning the guards that use sizes: axes, requirements and the bounds of value clauses.

The comparisons are the matcher's own. Its `Bindings` run here on sizes that stand for the locals
of a plan, and so give conditions in place of answers.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from tensor_contracts.backends.protocols.tensors import Backend, Facts
from tensor_contracts.backends.unknown import Unknown, apply
from tensor_contracts.enforce.clauses.registry import as_value_clause
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.fast import guard_functions
from tensor_contracts.enforce.fast.plan import (
    ITEM_SIZES,
    Call,
    Choice,
    Constant,
    Dict,
    Expression,
    Name,
    NoFastPath,
    Operation,
    QueueValueTest,
    RequireItemSize,
    RequireShape,
)
from tensor_contracts.enforce.fast.plan_builder import PlanBuilder
from tensor_contracts.enforce.match import runs
from tensor_contracts.enforce.match.bindings import Binding, Bindings, Claim
from tensor_contracts.enforce.match.match_state import Uncut
from tensor_contracts.enforce.match.places import Place, Seen
from tensor_contracts.enforce.match.tensor_matcher import claims_on
from tensor_contracts.enforce.report.postponed import Postponed
from tensor_contracts.spec import sizes as spec_sizes
from tensor_contracts.spec.nodes import Axis, Node, TensorSpec
from tensor_contracts.spec.sizes import Size, names_in

_FAST_PATH = Backend()  # stands as the backend of the sizes that a plan's locals hold
_GIVEN = ""  # the origin of a size that the caller passes
_INFIX = {"+", "-", "*", "//", "%", "==", "!=", "<", "<=", ">", ">=", "and", "or"}


class _WaitingClause(NamedTuple):
    tensor: Name
    facts: Facts
    origin: Postponed


class SizePlanner:
    """Binds names to locals. Whatever needs a name that is not bound yet waits for `settle`."""

    def __init__(
        self, builder: PlanBuilder, requirements: list[tuple[str, spec_sizes.Operation]]
    ) -> None:
        self._builder, self._constants = builder, builder.constants
        self.bindings, self.requirements = Bindings({}), list(requirements)
        self._clauses: list[_WaitingClause] = []
        self._uncut: list[Uncut] = []
        self._in_each: dict[Size | None, bool] = {}  # for each `?n`, whether it lies in an Each

    def for_result(self, builder: PlanBuilder) -> SizePlanner:
        """A planner that starts with what this one has bound, and leaves this one unchanged."""
        planner = SizePlanner(builder, self.requirements)
        planner.bindings.reads = self.bindings.reads
        planner.bindings.sizes = dict(self.bindings.sizes)
        planner.bindings.pending = list(self.bindings.pending)
        planner._in_each = dict(self._in_each)
        return planner

    def number(self, name: Name, example: object, many: bool) -> Any:
        """The size that `name` holds, or the tuple of sizes if there are `many`."""
        if many and isinstance(example, (tuple, list)):
            parts = zip(self._builder.unpack(name, len(example)), example, strict=True)
            return tuple(self.number(part, size, many=False) for part, size in parts)
        if many or type(example) not in (int, float):
            raise NoFastPath
        self._builder.require_type(name, example)
        return _size_in(name)

    def bind_given(self, key: str, value: Expression, example: object) -> None:
        """Bind `key` to a size that the caller passes."""
        many = isinstance(example, (tuple, list))
        size = self.number(self._builder.assign(value), example, many)
        self.bindings.sizes[key] = Binding(size, _GIVEN)

    def add_shape(self, spec: TensorSpec, shape: Expression, rank: int, place: Place) -> None:
        """Plan the axes of `spec`, for a tensor like an example of this `rank`."""
        at, in_each = spec.many_at, bool(place.position)
        for axis in spec.axes if spec.has_item_sizes else ():
            if axis.is_per_item and self._in_each.setdefault(axis.size, in_each) != in_each:
                raise NoFastPath  # only the matcher compares the rows of a tensor with a list
        any_rank = at is not None and not spec.runs_at and spec.axes[at].size is None
        if any_rank and len(spec.axes) == 1:
            return
        known = tuple(self._known(axis, place) for axis in spec.axes)
        if not any(size is None for size in known):  # comparing costs half as much as unpacking
            self._builder.add(RequireShape(shape, self.expression(known)))
        elif any_rank:
            self.add_axes(spec, self._builder.unpack(shape, len(spec.axes), at), place)
        else:
            self.add_axes(spec, self._builder.unpack(shape, rank), place)

    def add_axes(self, spec: TensorSpec, sizes: tuple[Name, ...], place: Place) -> None:
        shape, seen = tuple(map(_size_in, sizes)), _seen_at(place, spec)
        for claim in claims_on(spec, shape, seen):
            self.bindings.claim(claim)
        if spec.runs_at:
            self._uncut.append(Uncut(spec, shape, seen))

    def add_length(self, node: Node, axis: Axis, length: Expression, place: Place) -> None:
        size = _size_in(self._builder.assign(length))
        self.bindings.claim(Claim(axis, size, _seen_at(place, node), None))

    def add_clauses(
        self, declaration: Declaration, spec: TensorSpec, tensor: Name, facts: Facts, place: Place
    ) -> None:
        for clause in map(as_value_clause, spec.clauses):
            origin = Postponed(declaration, declaration.title, place, spec, clause)
            self._clauses.append(_WaitingClause(tensor, facts, origin))

    def waiting(self) -> tuple[int, int, int]:
        """How many axes, how many clauses and how many shapes wait for a name."""
        return len(self.bindings.pending), len(self._clauses), len(self._uncut)

    def settle(self) -> None:
        """Add the guards of every axis, requirement and clause whose names are bound."""
        conditions = [comparison.condition for comparison in self.bindings.settle()]
        while self._uncut and self._cut():
            conditions += [comparison.condition for comparison in self.bindings.settle()]
        requirements, self.requirements = self.requirements, []
        for text, comparison in requirements:
            condition = self.bindings.value_of(comparison, Place(""))
            if condition is None:
                self.requirements.append((text, comparison))
            else:
                conditions.append(condition)
        if conditions:
            self._builder.require(Operation("and", tuple(map(self.expression, conditions))))
        self._clauses = [clause for clause in self._clauses if not self._queue(clause)]

    def finish(self) -> None:
        """Settle once more. Axes and requirements may wait for the result, but no clause may."""
        self.settle()
        if self._bind_awaited_broadcasts():
            self.settle()
        if self._clauses or self._uncut:
            raise NoFastPath

    def release_item_names(
        self, earlier: set[Hashable], container: Place, item: Place, item_position: Expression
    ) -> None:
        """Unbind the names that hold for only one item of an `Each`, and are not `earlier`."""
        for key in [key for key in self.bindings.sizes if key not in earlier]:
            if not isinstance(key, tuple):
                continue
            name, owner, position = key
            if position != item.position and owner == container.owner:
                continue
            size = self.expression(self.bindings.sizes.pop(key).size)
            if owner is None:  # a ?n, which another Each may share
                if self._in_each.setdefault(name, True) is False:
                    raise NoFastPath
                position = item_position if position == item.position else position
                shared_key = (self._constants.literal(name), None, position)
                self._builder.add(RequireItemSize(shared_key, size))
            elif name.startswith("?"):
                raise NoFastPath

    def bound_sizes(self, only_new: bool = False) -> Dict:
        """The sizes bound so far. With `only_new`, just the plain names that were not given."""
        literal = self._constants.literal
        entries = tuple(
            (literal(key), self.expression(size))
            for key, (size, origin) in self.bindings.sizes.items()
            if not only_new or (isinstance(key, str) and origin != _GIVEN)
        )
        merged: list[Expression] = []
        for key, size in self._broadcast_sizes().items():
            if isinstance(key, str) or not only_new:
                value = self.expression(size)
                entry = Dict(((literal(key), value),))
                merged.append(Choice(Operation("!=", (value, 1)), entry, Dict()))
        if not only_new and self._builder.plan().has(RequireItemSize):
            merged.append(ITEM_SIZES)
        return Dict(entries, tuple(merged))

    def expression(self, size: Any) -> Expression:
        """The expression for a size, a condition or a tuple of sizes."""
        if isinstance(size, tuple):
            return tuple(map(self.expression, size))
        if not isinstance(size, Unknown):
            return self._constants.literal(size)
        if size.op == "size":
            name: Name = size.args[0]
            return name
        operands = tuple(map(self.expression, size.args))
        if size.op in _INFIX:
            return Operation(size.op, operands)
        if size.op == "quotient":
            return Operation("//", operands)
        if size.op in ("min", "max"):
            return Call(Constant(size.op), operands)
        if size.op == "where":
            return Choice(*operands)
        raise NoFastPath

    def _cut(self) -> bool:
        """Claim the axes of each waiting shape that can now be cut. Says whether there was one."""
        waiting, self._uncut = self._uncut, []
        for uncut in waiting:
            lengths = runs.lengths_in(uncut, self.bindings)
            if lengths is None:
                self._uncut.append(uncut)
            elif (cut := lengths.at_rank(len(uncut.shape or ()))) is None:
                raise NoFastPath
            else:
                for claim in runs.claims_between(uncut, cut):
                    self.bindings.claim(claim)
        return len(self._uncut) < len(waiting)

    def _known(self, axis: Axis, place: Place) -> Any:
        """The size of a plain axis, if it is a number or an earlier axis has its name."""
        if axis.many or axis.broadcast or not isinstance(axis.size, (int, str)):
            return None
        earlier = (
            claim.actual
            for claim in self.bindings.pending
            if claim.axis == axis
            and claim.seen.place.key(str(axis.size)) == place.key(str(axis.size))
        )
        size = self.bindings.value_of(axis.size, place)
        return next(earlier, None) if size is None else size

    def _queue(self, waiting: _WaitingClause) -> bool:
        """Queue the clause's test if its bounds are known, and say whether they are."""
        tensor, facts, origin = waiting
        place, clause = origin.place, origin.clause
        bounds = tuple(self.bindings.value_of(bound, place) for bound in clause.bounds)
        if any(bound is None for bound in bounds):
            return False
        key = (clause, type(facts.value), place, origin.spec)
        site = self._constants.add(guard_functions.Site(origin, facts), key)
        self._builder.add(QueueValueTest(site, tensor, self.expression(bounds)))
        return True

    def _broadcast_sizes(self) -> dict[Hashable, Unknown]:
        """The names that appear only as `#b`. The matcher binds each to this size, if not 1."""
        widest = self.bindings.widest.items()
        return {key: size for key, size in widest if isinstance(size, Unknown)}

    def _bind_awaited_broadcasts(self) -> bool:
        """Bind each `#b` that something waits for, and leave a size of 1 to the matcher."""
        waiting: list[tuple[Place, Size]] = [
            *((Place(""), comparison) for _, comparison in self.requirements),
            *((x.origin.place, bound) for x in self._clauses for bound in x.origin.clause.bounds),
            *(
                (claim.seen.place, claim.axis.size)
                for claim in self.bindings.pending
                if not (claim.axis.size is None or isinstance(claim.axis.size, str))
            ),
        ]
        awaited = {place.key(name) for place, size in waiting for name in names_in(size)}
        found = {key: size for key, size in self._broadcast_sizes().items() if key in awaited}
        for key, size in found.items():
            bound = _size_in(self._builder.assign(self.expression(size)))
            self._builder.require(self.expression(apply("!=", bound, 1)))
            self.bindings.sizes[key] = Binding(bound, "by broadcasting")
        return bool(found)


def _size_in(name: Name) -> Unknown:
    """The size that `name` will hold, for `Bindings` to compute with."""
    return Unknown(_FAST_PATH, "size", name)


def _seen_at(place: Place, node: Node) -> Seen:
    return Seen(place, node, node, None, None)
