"""`watch` on Keras's TensorFlow backend: noting each call and update, eagerly and in graphs.

A step that passes is only observed. `judging.py` has what happens after a NaN.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor_contracts.backends import fault_signs
from tensor_contracts.backends.call_context import building_symbolically
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.keras.watch import layers as watch_layers
from tensor_contracts.backends.keras.watch import losses, patches
from tensor_contracts.backends.keras.watch.calls import (
    Call,
    Visit,
    arrays_in,
    floating,
    peak_of,
    total_of,
)
from tensor_contracts.backends.keras.watch.cuts import Cuts
from tensor_contracts.backends.keras.watch.inspector import Inspector
from tensor_contracts.backends.keras.watch.judging import Judge, Step
from tensor_contracts.backends.keras.watch.probe import KerasProbe
from tensor_contracts.backends.keras.watch.recorder import Recorder
from tensor_contracts.backends.keras.watch.steps import MAX_NUMBERS, StepFunctions
from tensor_contracts.backends.keras.watch.traces import Traces, current_graph
from tensor_contracts.backends.keras.watch.trail import Trail
from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.protocols.watch import Abort, Cut, Failure, Listener
from tensor_contracts.backends.tensorflow import (
    digests,
    private,
    replicas,
    watch_clauses,
    watch_graph,
)
from tensor_contracts.backends.tensorflow.watch_eager import Recording, is_on_a_tape
from tensor_contracts.backends.tensorflow.watch_readings import Readings

_MAX_EAGER_CALLS_KEPT = 4
_order = itertools.count()


class _Replica(threading.local):
    def __init__(self) -> None:
        self.current: Call | None = None
        self.recording: Recording | None = None
        self.pending: list[Call] = []  # the calls that wait for their update
        self.unwatched_outputs: list[weakref.ref[Any]] = []  # of the last layer of another model


def _behind(gate: Any, gradient: Any) -> Any:
    with tf.control_dependencies([gate]):
        if isinstance(gradient, tf.IndexedSlices):
            values = tf.identity(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        return None if gradient is None else tf.identity(gradient)


def _is_for_xla() -> bool:
    try:
        return private.in_xla()
    except Unchecked:  # of which the `finite` check tells
        return False


def _put_back(calls: list[Call]) -> None:
    for call in reversed(calls):
        for variable, before in call.state:
            variable.assign(tf.cast(before, variable.dtype))


class TensorFlowProbe(KerasProbe):
    def __init__(self, model: Any, optimizers: Sequence[Any], listener: Listener) -> None:
        super().__init__(model, optimizers, listener)
        self._steps = StepFunctions(self, self.explain)
        self.around_make_train = functools.partial(self._steps.around_make, "train")
        self.around_make_test = functools.partial(self._steps.around_make, "test")
        self.around_make_predict = functools.partial(self._steps.around_make, "predict")
        self._own, self._spans = _Replica(), watch_graph.Spans()
        self._cuts = Cuts(self.layers, self._spans)
        self._traces = Traces(self.layers, self.optimizers)
        self.judge = Judge(self)
        self.values = readings = Readings(self.current_step, self.counting_optimizer)
        self._inspector = Inspector(self, readings)
        self._inner_optimizers: set[int] = set()
        self._ledger: watch_clauses.ClauseLedger | None = None
        self._concrete_function = optional(
            "tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction"
        )

    def patch_points(self) -> list[tuple[Any, str, str]]:
        points: list[tuple[Any, str, str]] = [
            (keras.Variable, "assign", "around_assign"),
            (tf.GradientTape, "gradient", "around_gradient"),
            *losses.patch_points(),
            *((tf.nn, name, f"around_{name}") for name in losses.TENSORFLOW_ENTROPIES),
        ]
        if self._sees_traces():
            points.append((self._concrete_function, "_call_flat", "around_trace"))
            points.append((self._concrete_function, "__init__", "around_new_trace"))
        return points

    def _sees_traces(self) -> bool:
        return hasattr(self._concrete_function, "_call_flat")

    def recording(self) -> Recorder | None:
        return self._inspector.recording()

    def attach(self) -> None:
        super().attach()
        self._inspector.attach()
        if self._sees_traces() and tf.executing_eagerly() and not tf.distribute.has_strategy():
            # XLA refuses a variable that lies on another device than the rest.
            weights = (one.value for one in self.model.weights if "float" in one.dtype)
            with tf.device(next((getattr(one, "device", "") for one in weights), "")):
                self._ledger = watch_clauses.ClauseLedger(self._takes_clauses, self._step_in_graph)
        self._steps.attach()
        if self.listener.active and not self._sees_traces():
            self.listener.unchecked(
                "any tf.function traced before the watch: this release of TensorFlow has no "
                "ConcreteFunction._call_flat, which tells of them"
            )

    def detach(self) -> None:
        super().detach()
        self._steps.detach()
        self._inspector.detach()
        if self._ledger is not None:
            self._ledger.close()
        self._spans.clear()
        self._own.pending = []

    def _takes_clauses(self) -> bool:
        return self.is_on() and not (tf.distribute.has_strategy() or self._steps.exporting())

    def _read_clauses(self) -> None:
        if (ledger := watch_clauses.ledger_in_use()) is not None:
            ledger.read()

    def _step_in_graph(self) -> Any:
        optimizer = self.counting_optimizer()
        return 0 if optimizer is None else optimizer.iterations + 1

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            return self.explain(error)
        self._inspector.finish()
        self.milestones.emit_all(is_last=True)
        if any(call.graph is not None for call in self._own.pending):
            self.listener.unchecked("finite, in a tf.function of yours that applies no gradients")
        return None

    def explain(self, error: BaseException) -> None:
        """For the error of a running graph, report ours if there is one."""
        self.restore(error)
        if isinstance(error, tf.errors.InvalidArgumentError) and not is_device_error(error):
            self._report_clause(error)
            op, reason = self._spans.failed_in(error), watch_layers.reason_of(error)
            span = None if op is None else self._spans.around(op)
            if span is not None and fault_signs.is_about_tensors(error, reason):
                layer = self.layers.describe(span.layer, span.args, span.kwargs)
                self.report(Failure(layer, error, reason, watch_graph.line_of(op)))
            # Keras tells a callback of no error, and so its watch is not closed by one.
            self.listener.emit(Abort(error))

    def _report_clause(self, error: BaseException) -> None:
        """For the `Assert` of a value clause, raise the report that an eager call would."""
        if self.is_on() and (failure := digests.failure_in(str(error))) is not None:
            pending, digest = failure
            try:
                pending.fail(digest, self.current_step())
            except AssertionError as report:
                raise report from None

    def count_of(self, optimizer: Any) -> int:
        with tf.init_scope():
            return super().count_of(optimizer)

    def replica(self) -> int | None:
        return replicas.replica()

    def _finite_due(self) -> bool:
        return self.listener.finite.is_due(None)

    def is_real_call(self, args: Any, kwargs: Any) -> bool:
        return super().is_real_call(args, kwargs) and not self._steps.exporting()

    def call_unwatched(self, run: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        output = run(layer, *args, **kwargs)
        if isinstance(output, tf.Tensor) and layer.trainable_weights:
            self._own.unwatched_outputs = [weakref.ref(output)]
        return output

    def call(self, run: Any, layer: Any, args: Any, kwargs: Any, outermost: bool) -> Any:
        if building_symbolically():
            return run(layer, *args, **kwargs)
        if not outermost or self._steps.exporting():
            return self._visit(run, layer, args, kwargs)
        if any(isinstance(one, keras.KerasTensor) for one in arrays_in((args, kwargs))):
            return run(layer, *args, **kwargs)
        own, graph = self._own, current_graph()
        self._traces.note(graph)
        own.pending = [one for one in own.pending if one.graph or not one.is_differentiated]
        call = own.current = self._begin(layer, args, kwargs, graph) if self._finite_due() else None
        recording = own.recording = self._recording(layer, (args, kwargs), graph)
        is_keras_step = self._steps.running is not None and not self.model.run_eagerly
        recorder = self._inspector.before_call(self.thread.running[0], graph, is_keras_step)
        output = None
        try:
            with contextlib.nullcontext() if recording is None else recording.running():
                output = self._visit(run, layer, args, kwargs)
            if Cut in self.listener.wanted:
                self._check_batch(layer, (args, kwargs), output, graph)
        finally:
            own.current = own.recording = None
            self._spans.forget(recording)
            if recorder is not None:
                recorder.end_pass(layer, output)
        if call is not None:
            self._check_output(call, floating(output))
        return output

    def _begin(self, layer: Any, args: Any, kwargs: Any, graph: Any) -> Call:
        call = Call(self.model, layer, args, kwargs, next(_order), graph)
        seeds = (one for one in layer.variables if one.name == "seed_generator_state")
        call.state = [(seed, tf.convert_to_tensor(seed.value)) for seed in seeds]
        call.trail = None if self.listener.fatal else Trail()
        inputs = floating((args, kwargs))
        made_by_others = {id(reference()) for reference in self._own.unwatched_outputs}
        call.is_fed_by_a_network = not made_by_others.isdisjoint(map(id, inputs)) or (
            watch_graph.comes_from_weights(inputs) if graph else is_on_a_tape(inputs, False)
        )
        return call

    def _recording(self, layer: Any, inputs: Any, graph: Any) -> Recording | None:
        if graph is None and Cut in self.listener.wanted and self._cuts.is_new(layer, inputs):
            try:
                return Recording()
            except Unchecked as why:
                self.listener.unchecked(f"batch, in eager calls: {why}")
        return None

    def _visit(self, run: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        """Run one layer, and note which operations are its own and what it returned."""
        graph, call = current_graph(), self._own.current
        operations = graph or self._own.recording
        start, order = 0 if operations is None else operations.version, next(_order)
        output = run(layer, *args, **kwargs)
        if operations is not None:
            inputs = (args, kwargs) if graph else ((), {})  # a recording keeps no tensor
            self._spans.add(operations, watch_graph.Span(start, operations.version, layer, *inputs))
        if graph is None and self.judge.replay.visits is not None:
            self.judge.replay.visits.append(Visit(order, layer, args, kwargs, output))
        elif call is not None and call.trail is not None and call.graph is graph:
            call.trail.add(Visit(order, layer, args, kwargs, output))
        return output

    def _check_batch(self, layer: Any, inputs: Any, output: Any, graph: Any) -> None:
        if graph is None:
            cut = self._cuts.in_eager_call(layer, inputs, output, self._own.recording)
        else:
            cut = self._cuts.in_graph(inputs, output)
        if cut is not None:
            self.report(cut, replica=self.replica())

    def _check_output(self, call: Call, outputs: list[Any]) -> None:
        call.peaks = [peak_of(one) for one in outputs]
        pending = self._own.pending
        if call.graph is None:
            self.judge.now(Step([call], replica=self.replica()))
            # Its inputs are kept only if a gradient may follow, to be searched if that is spoiled.
            if call.kwargs.get("training") and is_on_a_tape(outputs, True):
                eager = [one for one in pending if one.graph is None]
                dropped = eager[: max(len(eager) + 1 - _MAX_EAGER_CALLS_KEPT, 0)]
                kept = dataclasses.replace(call, peaks=[])
                self._own.pending = [one for one in (*pending, kept) if one not in dropped]
        elif self._steps.running in ("test", "predict"):
            self._put_in_graph(Step([call], replica=self.replica()))
        else:
            pending.append(call)

    def around_assign(self, run: Callable[..., Any], variable: Any, /, *a: Any, **k: Any) -> Any:
        """Note the value that a watched call overwrites. TensorFlow makes no copy for that."""
        self.thread.changes += 1
        call = self._own.current
        if call is not None and call.graph is current_graph() and not building_symbolically():
            if not any(variable is noted for noted, _ in call.state):
                call.state.append((variable, tf.convert_to_tensor(variable.value)))
        return run(variable, *a, **k)

    def around_gradient(
        self, run: Callable[..., Any], tape: Any, target: Any, sources: Any, *a: Any, **k: Any
    ) -> Any:
        run = functools.partial(self._with_trails, run, tape, target, sources, *a, **k)
        if self.thread.searching:
            return run()
        trains = self.recording() is not None and self.has_weight_in(tf.nest.flatten(sources))
        return self._inspector.around_gradient(run, tape, target, trains)

    def _with_trails(
        self, run: Callable[..., Any], tape: Any, target: Any, sources: Any, /, *a: Any, **k: Any
    ) -> Any:
        """Have the user's own backward pass also give the gradients that a trail wants."""
        graph = current_graph()
        calls = [call for call in self._own.pending if call.graph is graph]
        if self.thread.searching or not calls or not self.has_weight_in(tf.nest.flatten(sources)):
            return run(tape, target, sources, *a, **k)
        wanted = []
        for call in calls:
            call.is_differentiated = True
            if call.trail is not None:
                wanted += [(call.trail, *one) for one in call.trail.take_sources().items()]
        if not wanted:
            return run(tape, target, sources, *a, **k)
        asked, ours = run(tape, target, [sources, [tensor for *_, tensor in wanted]], *a, **k)
        for (trail, position, _), gradient in zip(wanted, ours, strict=True):
            trail.add_gradient(position, gradient)
        return asked

    def around_trace(self, run: Callable[..., Any], function: Any, /, *a: Any, **k: Any) -> Any:
        """Every call of a traced function comes through here."""
        is_outside = self.thread.depth == 0 and not self.thread.searching
        if (
            is_outside
            and self.is_on()
            and self._traces.is_unchecked(function.graph, current_graph())
        ):
            if not self._steps.exporting():
                self.listener.unchecked(
                    f"the tf.function {function.graph.name}: it was traced before the watch, so "
                    "its graph has no checks. Apply tf.function anew inside the watch"
                )
        if not (is_outside and self.is_on()):
            return run(function, *a, **k)
        try:
            call = functools.partial(run, function, *a, **k)
            return self._inspector.around_function(call, function, self._read_clauses)
        except tf.errors.InvalidArgumentError as error:
            self._report_clause(error)
            raise

    def around_new_trace(self, run: Callable[..., Any], function: Any, /, *a: Any, **k: Any) -> Any:
        run(function, *a, **k)
        watch_clauses.read_after_each_call(function)

    def before_update(self, optimizer: Any) -> None:
        if not tf.distribute.has_strategy():
            self.milestones.before_update(optimizer)
            self._inspector.before_update()

    def after_update(self, optimizer: Any) -> None:
        if current_graph() is None and not tf.distribute.has_strategy():
            self._inspector.after_eager_update(optimizer)

    def has_weight_in(self, variables: Sequence[Any]) -> bool:
        known = {id(one) for weight in self.model.weights for one in (weight, weight.value)}
        return not known.isdisjoint(map(id, variables))

    def apply(
        self, run: Any, optimizer: Any, grads: Any, trainable_variables: Any, is_watched: bool
    ) -> Any:
        update = functools.partial(run, optimizer, trainable_variables=trainable_variables)
        if id(optimizer) in self._inner_optimizers or not is_watched or not len(grads):
            return update(grads)
        variables = list(trainable_variables or watch_layers.held_by(optimizer))
        graph = current_graph()
        self._traces.note(graph)
        calls = self._calls_of_step(graph)
        self._own.pending = [call for call in self._own.pending if call.graph is not graph]
        if graph is None:
            return self._update_if_finite(update, optimizer, variables, grads, calls)
        if asserts := watch_clauses.asserts_in(graph):
            passed = tf.group(asserts)
            grads = [_behind(passed, one) for one in grads]
        ledger = watch_clauses.ledger_in_use()  # which may be that of another open watch
        allowed = ledger.is_sound() if ledger and _is_for_xla() else None
        return self._update_if_finite(update, optimizer, variables, grads, calls, allowed)

    def _update_if_finite(
        self,
        update: Callable[[Any], Any],
        optimizer: Any,
        variables: Sequence[Any],
        grads: Any,
        calls: list[Call],
        allowed: Any = None,
    ) -> Any:
        """Under XLA, the update also needs `allowed` to be true, if that is given."""
        if not self._finite_due() and allowed is None:
            return update(grads)
        if not optimizer.built:  # no variable can be made inside a conditional
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            self._inner_optimizers.add(id(optimizer.inner_optimizer))
        gate = self._test(optimizer, variables, grads, calls) if self._finite_due() else None
        if allowed is not None:
            gate = allowed if gate is None else gate & allowed
        if gate is None:
            return update(grads)
        if gate.dtype == tf.bool:
            return tf.cond(gate, lambda: update(grads), lambda: _put_back(calls))
        with tf.control_dependencies([gate]):
            return update([_behind(gate, one) for one in grads])

    def _test(self, optimizer: Any, variables: Sequence[Any], grads: Any, calls: list[Call]) -> Any:
        """Look for NaNs. In a graph, gives what the update waits for."""
        pairs = [(v, g) for v, one in zip(variables, grads, strict=False) for g in floating(one)]
        totals = [total_of(gradient) for _, gradient in pairs]
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            scale = tf.convert_to_tensor(optimizer.dynamic_scale)
            excused = scale >= self.listener.finite.lowest_useful_scale
            totals = [tf.where(excused, 0.0, total) for total in totals]
        step = Step(calls, [variable for variable, _ in pairs], totals, self.replica())
        return self.judge.now(step) if current_graph() is None else self._put_in_graph(step)

    def _calls_of_step(self, graph: Any) -> list[Call]:
        """The calls behind an update. Another watch's network may have fed ours, as in a GAN."""
        calls = [
            call
            for probe in patches.open_probes()
            for call in probe._own.pending
            if call.graph is graph and (probe is self or call.model is not self.model)
        ]
        return sorted(calls, key=lambda call: call.order)

    def _put_in_graph(self, step: Step) -> Any:
        """Add the test of `step`. Gives what the update waits for; under XLA, its condition."""
        if not step.verdicts:
            return None
        try:
            in_xla = private.in_xla()
        except Unchecked as why:
            return self.listener.unchecked(f"finite, in graphs: {why}")
        sound = tf.reduce_all(tf.math.is_finite(tf.stack(step.verdicts)))
        if not in_xla:
            self._traces.note_checks(current_graph())
            return self.judge.when_run(step, sound)
        if not self._steps.reads_verdicts:
            self.listener.unchecked("finite: outside fit, XLA cannot call back to find the layer")
            return None
        self._steps.note(sound)
        if self.listener.fatal:
            return sound
        if len(step.numbers) > MAX_NUMBERS:
            step = step._replace(calls=[dataclasses.replace(one, trail=None) for one in step.calls])
        self._steps.keep(sound, step.numbers, self.judge.later(step))
        return None
