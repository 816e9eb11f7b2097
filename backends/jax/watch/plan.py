"""One compiled form of a watched step: what it reads beside its work, and where that lies."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tensor_contracts.backends.jax.watch import readings, results
from tensor_contracts.backends.jax.watch.gradients import Gradients
from tensor_contracts.backends.jax.watch.graph import CASTS, Graph, Operation
from tensor_contracts.backends.jax.watch.inspection import Question
from tensor_contracts.backends.jax.watch.readings import ClauseReading, Reading
from tensor_contracts.backends.jax.watch.rewriting import Rewriter


class Wishes(NamedTuple):
    """All that a step's compiled form depends on. Watches with equal wishes share it."""

    checks: frozenset[str]
    tests_finite: bool
    defers: bool
    only_result: str = ""  # the end of the path to the one result that must be finite, if any

    @property
    def keeps_arguments(self) -> bool:
        """Whether a failed step needs its arguments: to be run again, or to leave the weights."""
        return self.tests_finite or self.defers


class Plan:
    """The vector that the step gives has a word for `finite`, and then the rows of `readings`."""

    def __init__(self, jaxpr: Any, wishes: Wishes, donated: Container[int]) -> None:
        self.jaxpr, self.graph = jaxpr, Graph(jaxpr)
        self.gradients = Gradients(self.graph)
        self.tested = results.to_test(self.graph, self.gradients) if wishes.tests_finite else []
        if wishes.only_result:
            paths = jaxpr.jaxpr.debug_info.result_paths
            self.tested = [i for i in self.tested if paths[i].endswith(wishes.only_result)]
        self.old_weights = self._old_weights()
        self.successors = self._successors(donated) if wishes.keeps_arguments else []
        self.questions: dict[Reading, Question] = {}
        self._rewriter = Rewriter()
        self._flags: Any = None  # the position in the vector of each row's first word
        for clause in self._clauses() if wishes.defers else ():
            self._rewriter.read_instead_of(clause, ClauseReading(clause))

    @property
    def trains(self) -> bool:
        return bool(self.gradients.calls)

    def _clauses(self) -> list[Operation]:
        """Any other keeps its callback, and so is still checked."""
        checks = [one for one in self.graph.operations if one.name == "contract"]
        return [one for one in checks if one.can_be_read and one.params["pending"] is not None]

    def _old_weights(self) -> dict[int, int]:
        """For each tested result that is an updated weight, the position of its argument."""
        positions = {value: position for position, value in enumerate(self.graph.arguments)}
        new = {i: self.graph.results[i].before(CASTS) for i in self.tested}
        updated = self.gradients.updated
        return {i: positions[updated[value]] for i, value in new.items() if value in updated}

    def _successors(self, donated: Container[int]) -> list[tuple[int, int]]:
        """Each donated argument whose memory JAX would use for a result, with that result."""
        free: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
        returned = set(self.graph.results)
        for position, value in enumerate(self.graph.arguments):
            if position in donated and (value.users or value in returned):
                free[value.shape, value.atom.aval.dtype].append(position)
        return [
            (alike.popleft(), position)
            for position, value in enumerate(self.graph.results)
            if (alike := free[value.shape, value.atom.aval.dtype])
        ]

    def add_questions(self, questions: Iterable[Question]) -> None:
        for question in questions:
            reading = readings.for_question(question)
            self.questions[reading] = question
            self._rewriter.read_beside(question.value, reading)

    def trace(self, arguments: Sequence[Any]) -> tuple[list[Any], Any]:
        """The step's results, and its vector. That is `None` if there is nothing to read."""
        outputs, rows = self._rewriter.trace(self.jaxpr, arguments)
        if not (self.tested or rows):
            return outputs, None
        sizes = [reading.size for reading in self._rewriter.readings]
        self._flags = np.cumsum([0, 1, *sizes])[:-1]
        old = {i: arguments[position] for i, position in self.old_weights.items()}
        tested = [(outputs[i], old.get(i)) for i in self.tested]
        first = readings.any_is_not_finite(tested) if tested else jnp.zeros(1, jnp.uint32)
        return outputs, jnp.concatenate([first, *(rows[position] for position in sorted(rows))])

    def has_news(self, vector: Any) -> bool:
        return bool(vector[self._flags].any())

    def flagged(self, vector: Any, is_wanted: Callable[[Reading], bool]) -> Iterator[Any]:
        """Each wanted reading that has something to tell, with its numbers."""
        start = 1
        for reading in self._rewriter.readings:
            if vector[start] and is_wanted(reading):
                yield reading, reading.numbers_in(vector[start : start + reading.size])
            start += reading.size
