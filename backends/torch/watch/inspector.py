"""Deciding which steps of a PyTorch run are inspected, and following each from start to end.

An inspection lasts from one update to the next, so it sees the data, the model and the loss. Beside
the steps of the schedule, a call of a new kind begins one: the first validation, for instance.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensor_contracts.backends.flow import INSPECTED_STEPS
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.protocols.watch import (
    Backward,
    BackwardDone,
    Inspected,
    Inspecting,
    Listener,
    NanLoss,
    Unregistered,
    wants_inspections,
)
from tensor_contracts.backends.torch import private
from tensor_contracts.backends.torch.watch import (
    backward,
    internals,
    nan_tests,
    operations,
    unregistered,
)
from tensor_contracts.backends.torch.watch.calls import Call
from tensor_contracts.backends.torch.watch.layers import Layers
from tensor_contracts.backends.torch.watch.readings import Readings
from tensor_contracts.backends.torch.watch.recorder import Recorder
from tensor_contracts.backends.tracing import machinery, run_uncompiled

_MAX_CALLS = 32  # of one module, in one inspection
_INSPECTIONS_OF_A_NEW_KIND = 3


class Inspector:
    def __init__(self, layers: Layers, listener: Listener, readings: Readings) -> None:
        self._layers, self._listener, self._readings = layers, listener, readings
        self._is_wanted = False
        self.make_recorder: Callable[[], Recorder] = lambda: Recorder(layers, listener)
        self.recorder: Recorder | None = None  # of the inspection that is under way
        self._thread = 0  # the one that is inspected
        self._calls: dict[int, int] = {}  # by module, in this inspection
        self._round, self._leader = 1, 0  # rounds are counted by the first optimizer to step
        self._has_followers = False
        self._calls_since_backward: dict[int, int] = {}
        self._kinds: dict[tuple[int, bool, bool, bool], list[int]] = {}  # the rounds that had each

    def attach(self) -> None:
        self._is_wanted = wants_inspections(self._listener)
        if self._is_wanted:
            try:
                backward.intercept(self._around_backward)
            except Unchecked as why:
                self._is_wanted = False
                self._listener.unchecked(f"losses, weights and steps: {why}")

    def detach(self) -> None:
        self.pause()
        backward.release(self._around_backward)
        self.recorder, self._is_wanted = None, False

    def begin(self, follows: bool = False) -> None:
        """Begin an inspection, unless one is under way. `resume` observes its operations."""
        if self.recorder is None and self._is_wanted:
            self.recorder, self._calls = self.make_recorder(), {}
            self._thread = threading.get_ident()
            self._listener.emit(Inspecting(follows))

    def resume(self) -> None:
        if (recorder := self._own_recorder()) is not None:
            operations.start(recorder)

    def pause(self) -> None:
        """Observe no operation until the next call or update."""
        if self.recorder is not None:
            operations.stop(self.recorder)

    def end(self) -> None:
        if self.recorder is not None:
            self.pause()
            self.recorder = None
            self._readings.read()
            self._listener.emit(Inspected())

    def _own_recorder(self) -> Recorder | None:
        recorder = self.recorder
        return recorder if recorder is not None and self._thread == threading.get_ident() else None

    def before_call(self, call: Call) -> None:
        key = id(call.module)
        earlier = self._calls_since_backward.get(key, 0)
        self._calls_since_backward[key] = earlier + 1
        if self.recorder is not None:
            self._calls[key] = self._calls.get(key, 0) + 1
            if self._calls[key] > _MAX_CALLS or self.recorder.is_full:
                self.end()
        kind = key, call.module.training, call.with_gradients, earlier > 0
        rounds = self._kinds.setdefault(kind, [])
        if len(rounds) < _INSPECTIONS_OF_A_NEW_KIND and self._round not in rounds:
            rounds.append(self._round)
            self.begin()
        if self.recorder is not None and (recorder := self._own_recorder()) is not None:
            recorder.begin_pass(call)
            operations.start(recorder)

    def after_call(self, outputs: Sequence[torch.Tensor]) -> None:
        if self.recorder is not None and (recorder := self._own_recorder()) is not None:
            recorder.end_pass(outputs)
            operations.start(recorder)  # compiled code has stopped it

    def after_update(self, optimizer: object, may_observe: bool) -> None:
        self._leader = self._leader or id(optimizer)
        self._has_followers |= id(optimizer) != self._leader
        if id(optimizer) == self._leader:
            self._round += 1
            follows = self.recorder is not None
            self.end()
            # The step of any other optimizer spans two rounds. Two whole ones take four.
            if self._round in INSPECTED_STEPS or (self._has_followers and self._round == 4):
                self.begin(follows)
        if self.recorder is not None and may_observe and not nan_tests.is_capturing():
            self.resume()

    def _around_backward(self, run: Callable[[], Any], roots: tuple[Any, ...], stores: bool) -> Any:
        started = self._before_backward(roots, stores)
        result = run()
        if started is not None:
            self._after_backward(started)
        return result

    @machinery
    def _before_backward(self, roots: tuple[Any, ...], stores: bool) -> Backward | None:
        if not self._listener.active or internals.in_backward():
            return None
        self._calls_since_backward = {}
        recorder = self._own_recorder()
        if recorder is None:
            if stores and len(roots) == 1 and NanLoss in self._listener.wanted:
                self._readings.note_loss(roots[0])
            return None
        tensors = [root for root in roots if isinstance(root, torch.Tensor)]
        if private.jit_tracing() or any(map(private.is_symbolic, tensors)):
            return None
        leaves = backward.leaves_under(tensors) if stores else []
        if Unregistered in self._listener.wanted:
            for found in unregistered.among(leaves, self._layers, recorder.strangers):
                self._listener.report(found, None)
        started = Backward([recorder.node_of(one) for one in tensors], leaves, stores)
        self._listener.emit(started)
        return started

    @machinery
    def _after_backward(self, started: Backward) -> None:
        self._listener.emit(BackwardDone(started))


run_uncompiled(Inspector._around_backward.__code__)
