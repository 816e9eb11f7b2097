"""The part of a JAX probe that runs a step as its twin, and hands the readings to the checks."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tensor_contracts.backends.flow import INSPECTED_STEPS
from tensor_contracts.backends.jax.watch import non_finite, twins
from tensor_contracts.backends.jax.watch.inspection import Inspection, Question, Then
from tensor_contracts.backends.jax.watch.plan import Plan, Wishes
from tensor_contracts.backends.jax.watch.readings import ClauseReading, Reading
from tensor_contracts.backends.private_names import required
from tensor_contracts.backends.protocols.flow import Allowed, Summary
from tensor_contracts.backends.protocols.layers import Layer
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.protocols.watch import Listener

_config: Any = jax.config
Names = Callable[[], Mapping[str, Any]]
"""Gives the arguments of a step by the names that the user knows."""


class _Values:
    """The `Values` of the probe. A check asks them in an inspection, and each step answers."""

    inspection: Inspection

    def summarise(self, tensor: Any, then: Then, axis: int | None = None) -> None:
        self.inspection.summarise(tensor, then, axis)

    def expect(self, tensor: Any, allowed: Allowed, then: Then) -> None:
        self.inspection.expect(tensor, allowed, then)

    def read(self) -> None:
        """Nothing is left to read: a step is read before it returns."""


class StepProbe:
    """A jaxpr does not tell its layers, so a finding names the model or the step, and a line."""

    layers: tuple[()] = ()
    only_lookups = False  # the checks are told of nothing else

    def __init__(self, name: str, listener: Listener) -> None:
        self.listener, self.values = listener, _Values()
        self.steps_done = self.training_steps = 0
        self._model = Layer("", name)
        self._asked: weakref.WeakKeyDictionary[Plan, dict[Question, list[Then]]]
        self._asked = weakref.WeakKeyDictionary()
        self._outside_traces: Callable[[], bool] = lambda: False

    def describe_model(self) -> Layer:
        return self._model

    def current_step(self) -> int:
        return self.steps_done + 1

    def is_on(self) -> bool:
        return self.listener.active

    def attach(self) -> None:
        self._outside_traces = required("jax._src.core:trace_state_clean")

    @staticmethod
    def by_name(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by the names of their parameters."""
        try:
            return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
        except (TypeError, ValueError):
            return {"args": args, **kwargs}

    def wishes(self) -> Wishes:
        return Wishes(self.listener.checks, self.listener.finite.is_on, self.listener.defers)

    def counts(self, plan: Plan) -> bool:
        """Whether a call of that plan is a step."""
        return True

    def raise_after_donation(self, error: Exception) -> None:
        """A step whose arguments are gone has led to `error`."""
        raise error

    def run(self, jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any], names: Names) -> Any:
        """Call `jitted`, and raise what is found before its result is given to anyone."""
        listener = self.listener
        if not listener.active:
            return jitted(*args, **kwargs)
        try:
            twin = self._twin_of(jitted)
        except Unchecked as why:
            listener.unchecked(f"{jitted.__name__}: {why}")
            return jitted(*args, **kwargs)
        token = twins.inspect_plan.set(self._inspect_in_trace)
        try:
            result, vector, outline = twin.call(*args, **kwargs)
        finally:
            twins.inspect_plan.reset(token)
        plan = outline.plan
        if plan is None:
            listener.unchecked(f"{jitted.__name__}: {outline.why_not}")
            return result
        try:
            self._judge(plan, vector, result, lambda: twin.arrays_in(args, kwargs), names)
        except Exception as error:
            if not twin.donates:
                raise
            self.raise_after_donation(error)
        finally:
            self.steps_done += self.counts(plan)
            self.training_steps += plan.trains
        if plan.successors:
            _release(plan, twin.arrays_in(args, kwargs), jax.tree.leaves(result))
        return result

    def _twin_of(self, jitted: Any) -> twins.Twin:
        if not self._outside_traces():
            raise Unchecked("it is called under jit, scan, vmap or grad. Watch the outermost step")
        if _config.jax_disable_jit:
            raise Unchecked("jit is disabled")
        return twins.twin_of(jitted, self.wishes())

    def _inspect_in_trace(self, plan: Plan) -> None:
        """Learn what the checks ask. What they find is told once the trace is over."""
        with self.listener.muted():
            plan.add_questions(self._inspect(plan))
        del self._asked[plan]

    def _inspect(self, plan: Plan) -> dict[Question, list[Then]]:
        inspection = Inspection(plan.gradients, self.listener, self._model, self.current_step())
        self.values.inspection = inspection
        inspection.run(self.only_lookups)
        self._asked[plan] = inspection.asked
        return inspection.asked

    def _judge(
        self, plan: Plan, vector: Any, result: Any, arrays: Callable[[], list[Any]], names: Names
    ) -> None:
        asked = self._asked.get(plan)
        if asked is None:
            asked = self._inspect(plan)
        if vector is None:
            return
        words = np.asarray(vector)  # the step's one read
        if not plan.has_news(words):
            return
        step = self.current_step()

        def is_wanted(reading: Reading) -> bool:
            question = plan.questions.get(reading)
            return question is None or question.allowed is not None or step in INSPECTED_STEPS

        for reading, numbers in plan.flagged(words, is_wanted):
            if isinstance(reading, ClauseReading):
                reading.pending.fail(numbers, step)
            else:
                for then in asked.get(plan.questions[reading], ()):
                    then(Summary(*map(float, numbers)), step)
        finite = self.listener.finite
        if words[0] and finite.is_due(step):
            found = non_finite.unexplained(plan, self._model, jax.tree.leaves(result))
            if finite.start_search():
                found = non_finite.explained(found, plan, arrays(), names())
            self.listener.report(found, step)


def _release(plan: Plan, arguments: Sequence[Any], results: Sequence[Any]) -> None:
    """Free the donated arguments of a step that has passed, as JAX would have done in it."""
    for given, returned in plan.successors:
        old, new = arguments[given], results[returned]
        if type(old) is type(new) and old is not new and old.sharding == new.sharding:
            old.delete()
