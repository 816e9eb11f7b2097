"""On TensorFlow, deciding what is inspected, and when the answers of a graph are read.

A graph is inspected while it is traced, from the model's first call on. An eager inspection lasts
from a call to the next update. Beside the steps of the schedule, a call of a new kind begins one.
"""

from __future__ import annotations

import collections
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.call_context import building_symbolically
from tensor_contracts.backends.flow import INSPECTED_STEPS
from tensor_contracts.backends.keras.watch import modes
from tensor_contracts.backends.keras.watch.probe import KerasProbe
from tensor_contracts.backends.keras.watch.recorder import Recorder
from tensor_contracts.backends.keras.watch.recording import quiet
from tensor_contracts.backends.keras.watch.traces import current_graph, with_outer_graphs
from tensor_contracts.backends.protocols.flow import Node
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.protocols.watch import (
    Backward,
    Inspected,
    Inspecting,
    wants_inspections,
)
from tensor_contracts.backends.tensorflow import watch_operations
from tensor_contracts.backends.tensorflow.watch_eager import has_a_tape
from tensor_contracts.backends.tensorflow.watch_readings import Readings

_MAX_CALLS = 32  # of one layer, in one eager inspection
_INSPECTIONS_OF_A_NEW_KIND = 3


def _behind(roots: list[Node]) -> list[Node]:
    """The nodes to which a gradient of `roots` flows."""
    found, seen = list(roots), set(roots)
    for node in found:
        earlier = {one for one in node.inputs if one.is_learned} - seen
        found += [one for one in node.inputs if one in earlier]
        seen |= earlier
    return found


class Inspector:
    def __init__(self, probe: KerasProbe, readings: Readings) -> None:
        self._probe, self._readings = probe, readings
        self._is_wanted = False
        self.recorder: Recorder | None = None  # of the inspection that is under way
        self._stop: Callable[[], None] = lambda: None
        self._thread = 0  # the one that is inspected
        self._has_backward = False
        self._calls: collections.Counter[int] = collections.Counter()  # by layer
        self._round, self._leader = 1, 0  # rounds are counted by the first optimizer to step
        self._begun_in = 0  # the last round to have had an eager inspection
        self._called: set[int] = set()  # the layers, since the last backward pass
        self._kinds: dict[Hashable, list[int]] = {}  # the rounds that had each
        self._runs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by graph

    def attach(self) -> None:
        self._is_wanted = wants_inspections(self._probe.listener)
        if self._is_wanted:
            self._readings.open()

    def detach(self) -> None:
        self._stop()
        self._readings.forget()
        self.recorder, self._is_wanted = None, False

    def recording(self) -> Recorder | None:
        """The recorder, if what the caller does at this moment is inspected."""
        recorder = self.recorder
        if recorder is None or recorder.is_quiet or self._thread != threading.get_ident():
            return None
        is_real = not (self._probe.thread.searching or building_symbolically())
        is_on = is_real and self._probe.listener.active
        return recorder if is_on and recorder.graph is current_graph() else None

    def before_call(self, call: modes.Running, graph: Any, is_keras_step: bool) -> Recorder | None:
        """An outermost call begins. Gives the recorder that must be told when it ends."""
        recorder, key = self.recorder, id(call.layer)
        if not self._is_wanted or tf.distribute.has_strategy():
            return None
        if recorder is not None:
            if recorder.is_quiet or self._thread != threading.get_ident():
                return None
            is_long = graph is None and (self._calls[key] >= _MAX_CALLS or recorder.is_full)
            if is_long or recorder.graph is not graph:
                self.end()
        if (graph is not None or self._is_due(call)) and self.recorder is None:
            self._begin(graph, is_keras_step)
        if (recorder := self.recording()) is not None:
            self._calls[key] += 1
            recorder.begin_pass(call, sys._getframe(1))
        return recorder

    def _is_due(self, call: modes.Running) -> bool:
        key = id(call.layer)
        rounds = self._kinds.setdefault((key, call.training, has_a_tape(), key in self._called), [])
        self._called.add(key)
        is_new = len(rounds) < _INSPECTIONS_OF_A_NEW_KIND and self._round not in rounds
        if is_new:
            rounds.append(self._round)
        return is_new or (self._round in INSPECTED_STEPS and self._round != self._begun_in)

    def _begin(self, graph: Any, is_keras_step: bool) -> None:
        recorder = Recorder(self._probe, graph)
        try:
            self._stop = watch_operations.observe(graph, recorder.ran)
        except Unchecked:  # the `batch` check tells of it
            self._is_wanted = False
            return
        self.recorder, self._thread, self._has_backward = recorder, threading.get_ident(), False
        self._calls.clear()
        if graph is None:
            self._begun_in = self._round
        else:
            self._note_traced(graph)
            self._readings.begin_graph(is_keras_step)
        recorder.emit(Inspecting())

    def end(self) -> None:
        if self.recorder is not None:
            self._stop()
            self.recorder = None
            self._readings.end_graph()
            self._readings.read()
            self._probe.emit(Inspected())

    def around_gradient(self, run: Callable[[], Any], tape: Any, target: Any, trains: bool) -> Any:
        """`trains` if the gradients are those of the model's weights."""
        self._called.clear()
        recorder = self.recording()
        if recorder is None:
            return run()
        targets = [one for one in tf.nest.flatten(target) if recorder.is_tensor(one)]
        with quiet(recorder):
            roots = [recorder.node_of(one) for one in targets]
            weights, unregistered = recorder.variables.among(_behind(roots), tape)
            for found in unregistered:
                self._probe.emit(found)
            self._has_backward = True
            recorder.emit(Backward(roots, weights))
            if trains:
                self._readings.graph_trains()
            gradients = run()
        site = recorder.site_here()
        for gradient in filter(recorder.is_tensor, tf.nest.flatten(gradients)):
            recorder.stand_for(gradient, "other", targets, site)
        return gradients

    def before_update(self) -> None:
        if (recorder := self.recording()) is None:
            return
        if not self._has_backward:  # no tape was used, so any pass may be behind the gradients
            recorder.emit(Backward([Node("other", (), tuple(recorder.outputs))], []))
        if recorder.graph is None:
            with quiet(recorder):
                self._readings.read()

    def after_eager_update(self, optimizer: Any) -> None:
        self._leader = self._leader or id(optimizer)
        if id(optimizer) == self._leader:
            self._round += 1
            self.end()
        with quiet(self.recorder):
            if self._probe.milestones.after_eager_update(optimizer):
                self._readings.read()

    def _note_traced(self, graph: Any) -> None:
        for one in with_outer_graphs(graph):
            self._runs.setdefault(one, 0)

    def around_function(
        self, run: Callable[[], Any], function: Any, read_clauses: Callable[[], None]
    ) -> Any:
        """Run a traced function. After the 1st, 2nd, 3rd, 5th ... run, read what it has left."""
        graph = function.graph
        if graph not in self._runs:
            return run()
        self._readings.let_be_saved(function)
        if (caller := current_graph()) is not None:
            self._note_traced(caller)
            return run()
        if self._thread == threading.get_ident():
            self.end()
        result = run()
        self._runs[graph] += 1
        if self._runs[graph] in INSPECTED_STEPS:
            read_clauses()  # a contract's failure tells more than a finding that follows from it
            self._probe.milestones.emit_all()
            self._readings.read()
        return result

    def finish(self) -> None:
        self.end()
        self._readings.read()
