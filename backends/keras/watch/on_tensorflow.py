"""`watch` on Keras's TensorFlow backend: the cheap tests, eagerly, in a graph and under XLA.

Whatever the mode, the search is eager and runs before the update, on the weights at fault. A
graph calls back into Python for it. XLA cannot, so it skips the update and the step is run again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor_contracts.backends import lookup, symptoms
from tensor_contracts.backends.findings import Cut, Failure, Idle, Listener
from tensor_contracts.backends.keras.watch import layers as watch_layers
from tensor_contracts.backends.keras.watch.probe import KerasProbe
from tensor_contracts.backends.keras.watch.search import Call, Search, Visit, floating, peak_of
from tensor_contracts.backends.keras.watch.steps import StepFunctions
from tensor_contracts.backends.tensorflow import private, replicas, watch_graph

_MAX_CALLS_KEPT = 64
_MAX_SEARCHES_FOR_A_CUT = 4
_LOWEST_USEFUL_SCALE = 2.0**-8


class _Replica(threading.local):
    def __init__(self) -> None:
        self.pending: list[Call] = []
        self.visits: list[Visit] | None = None


def _tensors(value: Any) -> list[Any]:
    return [one for _, one in symptoms.tensors_in(value, symptoms.is_array)]


def _behind(gate: Any, gradient: Any) -> Any:
    with tf.control_dependencies([gate]):
        if isinstance(gradient, tf.IndexedSlices):
            values = tf.identity(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        return None if gradient is None else tf.identity(gradient)


class TensorFlowProbe(KerasProbe):
    def __init__(self, model: Any, optimizers: Sequence[Any], listener: Listener) -> None:
        super().__init__(model, optimizers, listener)
        self._steps = StepFunctions(self)
        self.around_make_train = functools.partial(self._steps.around_make, "train")
        self.around_make_test = functools.partial(self._steps.around_make, "test")
        self.around_make_predict = functools.partial(self._steps.around_make, "predict")
        self._own, self._spans = _Replica(), watch_graph.Spans()
        self._order, self._one_search = itertools.count(), threading.Lock()
        self._searched: set[Any] = set()
        self._inner_optimizers: set[int] = set()
        self._fed: dict[int, tuple[Any, bool]] = {}
        self._gave_up = False

    def attach(self) -> None:
        super().attach()
        self._steps.attach()

    def detach(self) -> None:
        super().detach()
        self._steps.detach()
        self._spans.clear()
        self._own.pending = []

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            return self.explain(error)
        calls, self._own.pending = self._own.pending, []
        self._judge([call for call in calls if call.graph is None])
        if any(call.graph is not None for call in calls):
            self.listener.unchecked("finite, in a tf.function of yours that applies no gradients")
        idle = tuple(one.path for one, fed in self._fed.values() if not fed)
        if idle:
            self.listener.report(Idle(self.layers.describe(self.model), idle), None)
        return None

    def explain(self, error: BaseException) -> None:
        """For the error of a running graph, report ours if there is one."""
        self.restore(error)
        if isinstance(error, tf.errors.InvalidArgumentError):
            op, reason = self._spans.failed_in(error), watch_layers.reason_of(error)
            span = None if op is None else self._spans.around(op)
            if span is not None and symptoms.is_about_tensors(error, reason):
                layer = self.layers.describe(span.layer, span.args, span.kwargs)
                self.report(Failure(layer, error, reason, watch_graph.line_of(op)))

    def count_of(self, optimizer: Any) -> int:
        with tf.init_scope():
            return super().count_of(optimizer)

    def replica(self) -> int | None:
        return replicas.replica()

    def call(self, run: Any, layer: Any, args: Any, kwargs: Any, outermost: bool) -> Any:
        real = not lookup.building_symbolically()
        graph = tf.compat.v1.get_default_graph() if real and private.in_graph() else None
        start, order = 0 if graph is None else graph.version, next(self._order)
        checks = outermost and real and not self._steps.exporting()
        seeds = self._seeds(layer) if checks and self._finite_due() else None
        output = run(layer, *args, **kwargs)
        if graph is not None:
            self._spans.add(graph, watch_graph.Span(start, graph.version, layer, args, kwargs))
        elif self._own.visits is not None:
            self._own.visits.append(Visit(order, layer, args, kwargs, output))
        if checks and not any(isinstance(one, keras.KerasTensor) for one in _tensors(output)):
            if self.listener.batch:
                self._check_batch(Call(layer, args, kwargs, [], [], graph), output)
            if seeds is not None:
                peaks = [peak_of(one) for one in floating(output)]
                self._check_output(Call(layer, args, kwargs, seeds, peaks, graph))
        return output

    def _finite_due(self) -> bool:
        return not self._gave_up and self.listener.finite_due(None)

    def _seeds(self, layer: Any) -> list[tuple[Any, Any]]:
        states = (one for one in layer.variables if one.name == "seed_generator_state")
        return [(state, tf.convert_to_tensor(state.value)) for state in states]

    @contextlib.contextmanager
    def _searching(self) -> Iterator[None]:
        thread = self.thread
        before, thread.searching = (thread.searching, thread.failing), True
        try:
            yield
        finally:
            thread.searching, thread.failing = before

    def _check_batch(self, call: Call, output: Any) -> None:
        inputs, outputs = _tensors((call.args, call.kwargs)), _tensors(output)
        if call.graph is None:
            given = [tuple(one.shape) for one in inputs if len(one.shape) and None not in one.shape]
            made = [tuple(one.shape) for one in outputs if len(one.shape) and None not in one.shape]
            if not given or all(symptoms.keeps_the_batch(one, given) for one in made):
                return
            layout = id(call.layer), given[0][1:]
            if layout in self._searched or len(self._searched) >= _MAX_SEARCHES_FOR_A_CUT:
                return
            self._searched.add(layout)
            inputs, outputs = self._traced(call)
        op = watch_graph.cutting_reshape(outputs, inputs)
        span = None if op is None else self._spans.around(op)
        if span is not None:
            later = (self.layers.describe(one.layer) for one in self._spans.after(op))
            cut = Cut(
                self.layers.describe(span.layer, span.args, span.kwargs),
                tuple(op.inputs[0].shape),
                tuple(op.outputs[0].shape),
                watch_graph.line_of(op),
                next((layer for layer in later if layer.channels), None),
            )
            self.report(cut, replica=self.replica())

    def _traced(self, call: Call) -> tuple[list[Any], list[Any]]:
        """The inputs and outputs of an eager call in a graph, which shows its operations."""
        ends: list[list[Any]] = [[], []]

        def symbolic(value: Any) -> Any:
            return tf.identity(value) if isinstance(value, (tf.Tensor, np.ndarray)) else value

        def again() -> None:
            args, kwargs = tf.nest.map_structure(symbolic, (call.args, call.kwargs))
            ends[:] = _tensors((args, kwargs)), _tensors(call.layer(*args, **kwargs))

        try:
            with self._searching(), keras.StatelessScope():
                tf.function(again, autograph=False).get_concrete_function()
        except Exception:
            self.listener.unchecked("batch: the model changes its first axis, and cannot be traced")
        return ends[0], ends[1]

    def _check_output(self, call: Call) -> None:
        pending = self._own.pending
        if call.graph is None and not (call.kwargs.get("training") and self._can_train()):
            self._judge([call])
        elif call.graph is not None and self._steps.running in ("test", "predict"):
            self._enforce([call])
        else:
            pending.append(call)
            if len(pending) >= _MAX_CALLS_KEPT:
                self._own.pending = [one for one in pending if one.graph is not None]
                self._judge([one for one in pending if one.graph is None])

    def _can_train(self) -> bool:
        return bool(self.optimizers) or self._steps.running == "train"

    def around_apply(
        self, run: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        update = functools.partial(run, optimizer, trainable_variables=trainable_variables)
        if id(optimizer) in self._inner_optimizers or not self.is_on() or not len(grads):
            return update(grads)
        variables = list(trainable_variables or watch_layers.held_by(optimizer))
        known = {id(one) for weight in self.model.weights for one in (weight, weight.value)}
        if known.isdisjoint(map(id, variables)):
            return update(grads)
        for variable, gradient in zip(variables, grads, strict=False):
            if isinstance(variable, keras.Variable):
                fed = gradient is not None or self._fed.get(id(variable), (None, False))[1]
                self._fed[id(variable)] = variable, fed
        graph = tf.compat.v1.get_default_graph() if private.in_graph() else None
        calls = [call for call in self._own.pending if call.graph is graph]
        self._own.pending = [call for call in self._own.pending if call.graph is not graph]
        if not self._finite_due():
            return update(grads)
        if not optimizer.built:  # no variable can be made inside a conditional
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
        pairs = [(v, g) for v, one in zip(variables, grads, strict=False) for g in floating(one)]
        # A half-precision sum would overflow on finite values; times 0, only NaN and inf show.
        totals = [
            tf.cast(tf.reduce_sum(g * 0 if g.dtype.size < 4 else g), "float32") for _, g in pairs
        ]
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            self._inner_optimizers.add(id(optimizer.inner_optimizer))
            excused = tf.convert_to_tensor(optimizer.dynamic_scale) >= _LOWEST_USEFUL_SCALE
            totals = [tf.where(excused, 0.0, total) for total in totals]
        checked = [variable for variable, _ in pairs]
        if graph is None:
            self._judge(calls, checked, totals, self.replica())
            return update(grads)
        gate = self._enforce(calls, checked, totals)
        if gate is None:
            return update(grads)
        if gate.dtype == tf.bool:
            return tf.cond(gate, lambda: update(grads), lambda: None)
        with tf.control_dependencies([gate]):
            return update([_behind(gate, one) for one in grads])

    def _enforce(
        self, calls: list[Call], variables: Sequence[Any] = (), totals: Sequence[Any] = ()
    ) -> Any:
        """Put the test in the graph. Gives what the update waits for; under XLA, its condition."""
        numbers = [*(peak for call in calls for peak in call.peaks), *totals]
        if not numbers:
            return None
        sound = tf.reduce_all(tf.math.is_finite(tf.stack(numbers)))
        if private.in_xla():
            if self._steps.note(sound):
                return sound
            self.listener.unchecked("finite: outside fit, XLA cannot call back to find the layer")
            return None
        parts = [(call.args, call.kwargs, [s for _, s in call.seeds], call.peaks) for call in calls]
        structure, replica = (parts, list(totals)), self.replica()
        flat = tf.nest.flatten(structure, expand_composites=True)
        crossing = [i for i, one in enumerate(flat) if tf.is_symbolic_tensor(one)]

        def search(*values: Any) -> float:
            filled = dict(enumerate(flat)) | dict(zip(crossing, values, strict=True))
            real, sums = tf.nest.pack_sequence_as(
                structure, [*filled.values()], expand_composites=True
            )
            again = [
                Call(
                    c.layer,
                    args,
                    kwargs,
                    [*zip((v for v, _ in c.seeds), seeds, strict=True)],
                    peaks,
                )
                for c, (args, kwargs, seeds, peaks) in zip(calls, real, strict=True)
            ]
            if self.is_open and self.listener.active:
                self._judge(again, variables, sums, replica)
            return 0.0

        def callback() -> Any:
            quiet = tf.autograph.experimental.do_not_convert(search)
            return tf.py_function(quiet, [flat[i] for i in crossing], tf.float32)

        return tf.cond(sound, lambda: tf.constant(0.0), callback)

    def _judge(
        self,
        calls: Sequence[Call],
        variables: Sequence[Any] = (),
        totals: Sequence[Any] = (),
        replica: int | None = None,
    ) -> None:
        peaks = [(call, peak) for call in calls for peak in call.peaks]
        if self._gave_up or not (peaks or totals):
            return
        numbers = tf.stack([*(peak for _, peak in peaks), *totals]).numpy().tolist()
        if math.isfinite(sum(numbers)):
            return
        spoiled = [call for (call, _), n in zip(peaks, numbers, strict=False) if math.isnan(n)]
        sums = numbers[len(peaks) :]
        bad = [one for one, total in zip(variables, sums, strict=True) if not math.isfinite(total)]
        self._gave_up = not self.listener.fatal  # the NaN will spread: one warning says it all
        self.layers.refresh()
        search = Search(self.layers, self._record)
        with self._one_search, self._searching():
            if spoiled:
                found = search.in_the_output(spoiled[0])
            else:
                found = search.in_the_gradients(calls, bad, not math.isfinite(sums[-1]))
        self.report(found, replica=replica)

    def _record(self, call: Call) -> list[Visit]:
        self._own.visits = visits = []  # type: ignore[var-annotated]
        try:
            call.layer(*call.args, **call.kwargs)
        except Exception:  # it needs the other replicas, or the graph that it was made for
            return []
        finally:
            self._own.visits = None
        return visits
