"""Collecting guards into a plan."""

from __future__ import annotations

import contextlib
import keyword
from collections.abc import Callable, Iterator

from tensor_contracts.backends.protocols.tensors import AttributePath
from tensor_contracts.enforce.fast.constants import Constants
from tensor_contracts.enforce.fast.plan import (
    Assign,
    Attribute,
    Call,
    Constant,
    Expression,
    ForEach,
    Guard,
    Local,
    Name,
    Plan,
    Require,
    Unpack,
    Variable,
)


class PlanBuilder:
    """The plan so far, and the locals that it has set. It knows nothing of specs."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.in_loop = False
        self._gate: list[Expression] = []
        self._guards: list[Guard] = []
        self._recording: dict[Constant, None] = {}
        self._types: dict[Name, type] = {}
        self._locals = 0

    def plan(self) -> Plan:
        return Plan(tuple(self._gate), tuple(self._guards), tuple(self._recording))

    def for_result(self) -> PlanBuilder:
        """A builder of a plan that runs after this one, and may use its locals."""
        builder = PlanBuilder(self.constants)
        builder._types, builder._locals = dict(self._types), self._locals
        return builder

    def add(self, guard: Guard) -> None:
        self._guards.append(guard)

    def require(self, condition: Expression) -> None:
        if condition is not True:
            self.add(Require(condition))

    def require_type(self, name: Name, example: object) -> None:
        """Require the very type of `example`. The test goes in the gate if it can."""
        if self._types.get(name) is not type(example):
            self._types[name] = type(example)
            self.require_early(name, self.constants.same_type(name, example))

    def require_early(self, name: Name, test: Expression) -> None:
        """Require a test of `name` that cannot raise. For a parameter it goes in the gate."""
        if isinstance(name, Local):
            self.require(test)
        else:
            self._gate.append(test)

    def require_not_recording(self, is_recording: Callable[[], object]) -> None:
        self._recording[self.constants.add(is_recording)] = None

    def assign(self, value: Expression) -> Name:
        """A name for `value`, so that it is computed only once."""
        if isinstance(value, (Variable, Local)):
            return value
        local = self._new_local()
        self.add(Assign(local, value))
        return local

    def unpack(
        self, value: Expression, count: int, many_at: int | None = None
    ) -> tuple[Local, ...]:
        """Require `count` items in `value`, and give their names."""
        targets = tuple(self._new_local() for _ in range(count))
        self.add(Unpack(targets, value, many_at))
        return targets

    @contextlib.contextmanager
    def for_each(self, entries: Name) -> Iterator[tuple[Local, Local]]:
        """The guards that are added inside this block run for each key and item in `entries`."""
        key, item = self._new_local(), self._new_local()
        outer, was_in_loop = self._guards, self.in_loop
        self._guards, self.in_loop = [], True
        yield key, item
        outer.append(ForEach(key, item, entries, tuple(self._guards)))
        self._guards, self.in_loop = outer, was_in_loop

    def attribute(self, value: Expression, name: str) -> Expression:
        """The attribute of `value` that a spec names. The name need not be valid in Python."""
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return Attribute(value, name)
        return Call(Constant("getattr"), (value, self.constants.literal(name)))

    def _new_local(self) -> Local:
        self._locals += 1
        return Local(self._locals)


def along(path: AttributePath, tensor: Expression) -> Expression:
    """The expression that reads `path` from `tensor`."""
    for name in path.dotted.split("."):
        tensor = Attribute(tensor, name)
    return Call(tensor) if path.is_method else tensor
