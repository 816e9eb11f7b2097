"""The layouts that a wrapper has learned from the calls that the matcher passed.

A layout is what calls must have in common to share one plan: the types, ranks and alternatives of
their values. Sizes may differ.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends.call_context import building_graph
from tensor_contracts.backends.registry import backend_of
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.call.parameters import Slot
from tensor_contracts.enforce.call.wrapper_source import Shape
from tensor_contracts.enforce.fast import printer
from tensor_contracts.enforce.fast.constants import Constants
from tensor_contracts.enforce.fast.plan import (
    RESULT,
    Call,
    Constant,
    Dict,
    Expression,
    Layout,
    Not,
    Plan,
    Variable,
    either,
    method_call,
)
from tensor_contracts.enforce.fast.planner import Planner

MAX_LAYOUTS = 12
MAX_ATTEMPTS = 48  # after planning this often, a layout that has no fast path gets none
_MAX_RESULTS = 4  # for each layout of the arguments

learning = threading.RLock()
"""Held while any fast path is planned or replaced."""


class LayoutCache:
    """Keeps a plan for each layout. After a new one, it calls `install` with the fast path's lines.

    The constants of those lines become attributes of `holder`. A failure to plan is never an
    error: the matcher goes on checking such calls.
    """

    def __init__(
        self,
        declared: DeclaredFunction,
        shape: Shape,
        holder: object,
        install: Callable[[list[str]], None],
    ) -> None:
        self._declared, self._shape, self._holder, self._install = declared, shape, holder, install
        self.closed = "generator" in declared.form  # a generator's wrapper has no fast path
        self._attempts = 0
        self._results: dict[Layout, list[Plan]] = {}
        self._gates_when_off: list[tuple[Expression, ...]] = []

    def plan_arguments(self, arguments: dict[str, Any]) -> Planner | None:
        """Plan the guards for arguments like these, which have just passed."""
        with learning:
            if self.closed or self._attempts >= MAX_ATTEMPTS:
                return None
            self._attempts += 1
            try:
                return self._plan_arguments(arguments)
            except Exception:
                return None

    def learn(self, planner: Planner, result: Any) -> None:
        """Add the layout of a call, from what `plan_arguments` gave for it and from its result."""
        self._update(lambda: self._add_layout(planner, result))

    def let_through(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """In mode "off", have calls like this one go straight to the body."""
        self._update(lambda: self._add_gate_when_off(self._declared.needed_arguments(args, kwargs)))

    @functools.cached_property
    def _constants(self) -> Constants:
        return Constants(self._holder)

    def _update(self, add: Callable[[], bool]) -> None:
        """Install a new fast path, if `add` says that it added something."""
        with learning:
            try:
                if self.closed or not add():
                    return
            except Exception:
                return
            has_clauses = self._declared.declaration.has_value_clauses()
            self._install(
                printer.wrapper_lines(self._shape, self._results, self._gates_when_off, has_clauses)
            )

    def _plan_arguments(self, arguments: dict[str, Any]) -> Planner:
        declaration, parameters = self._declared.declaration, self._declared.parameters
        planner = Planner(declaration, self._constants)
        names = planner.arguments
        for slot in self._declared.needed:
            names[slot.name] = planner.builder.assign(self._argument(slot))
        names |= {alias: names[name] for alias, name in parameters.aliases.items()}
        for read in declaration.reads:
            planner.add_read(read, names[read.root], arguments[read.root])
        planner.add_values(
            (name, node, names[name], arguments[name]) for name, node in declaration.nodes.items()
        )
        planner.add_predicates(declaration.before_the_body)
        return planner

    def _argument(self, slot: Slot) -> Expression:
        """Where the wrapper has the value of a parameter."""
        parameters, constants = self._declared.parameters, self._constants
        given: tuple[Expression, ...] = (Variable("args"), Variable("kwargs"))
        if parameters.exact:  # or else the wrapper takes *args and **kwargs
            rest = Dict() if parameters.rest is None else Variable(parameters.rest)
            if slot.name in parameters.passed_on:
                return method_call(
                    rest,
                    "get",
                    constants.literal(slot.name),
                    constants.add(parameters.defaults[slot.name]),
                )
            if not (slot.name == parameters.rest and parameters.passed_on):
                return Variable(slot.name)
            given = ((), rest)
        return Call(constants.add(parameters.pick, "pick"), (constants.add(slot, slot), *given))

    def _add_layout(self, planner: Planner, result: Any) -> bool:
        result_planner = planner.for_result()
        result_planner.add_values([("return", self._declared.declaration.returns, RESULT, result)])
        result_planner.add_predicates(self._declared.declaration.after_the_body)
        layout, result_plan = Layout(planner.plan(), planner.progress()), result_planner.plan()
        if layout not in self._results and len(self._results) >= MAX_LAYOUTS:
            return False
        results = self._results.setdefault(layout, [])
        if result_plan in results or len(results) >= _MAX_RESULTS:
            return False
        results.append(result_plan)
        return True

    def _add_gate_when_off(self, arguments: dict[str, Any]) -> bool:
        gate = self._gate_when_off(arguments)
        if gate in self._gates_when_off or len(self._gates_when_off) >= MAX_LAYOUTS:
            return False
        self._gates_when_off.append(gate)
        return True

    def _gate_when_off(self, arguments: dict[str, Any]) -> tuple[Expression, ...]:
        """The cheapest test that no graph is being built, as a graph has work to do in any mode."""
        constants = self._constants
        values = {name: arguments[name] for name in self._declared.declaration.nodes}
        present = [value for value in values.values() if value is not None]
        are_eager = all(backend_of(value).fast_access(value) for value in present)
        parameters = self._declared.parameters
        if not (present and are_eager and parameters.exact) or parameters.passed_on:
            compiling = Call(Constant("compiling"))
            return (Not(either(compiling, constants.call(building_graph))),)
        # One tensor of a framework that no graph takes is enough to test.
        deciding = [name for name, x in values.items() if backend_of(x).rules_out_a_graph]
        return tuple(
            constants.same_type(Variable(name), values[name]) for name in deciding[:1] or values
        )
