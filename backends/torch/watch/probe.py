"""`watch` on a PyTorch model: it sees each outermost call and each update, and tells the checks.

A step that passes is only observed. A call is run again only to explain an error that is about to
be raised.
"""

from __future__ import annotations

import collections
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from tensor_contracts.backends import deferral, fault_signs, tracing
from tensor_contracts.backends.call_context import building_symbolically
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.flow import INSPECTED_STEPS
from tensor_contracts.backends.protocols.layers import Layer
from tensor_contracts.backends.protocols.watch import (
    Cut,
    Listener,
    NanLoss,
    Scattered,
    wants_calls,
)
from tensor_contracts.backends.torch import private
from tensor_contracts.backends.torch.watch import failures, internals, operations
from tensor_contracts.backends.torch.watch import nan_tests as watch_values
from tensor_contracts.backends.torch.watch.batch import BatchMeter
from tensor_contracts.backends.torch.watch.calls import Call
from tensor_contracts.backends.torch.watch.clauses import Clauses
from tensor_contracts.backends.torch.watch.events import CallEvents
from tensor_contracts.backends.torch.watch.finite import FiniteMeter
from tensor_contracts.backends.torch.watch.inspector import Inspector
from tensor_contracts.backends.torch.watch.layers import (
    Layers,
    destination_of_inputs,
    inside_model,
    unwrapped,
)
from tensor_contracts.backends.torch.watch.lookups import Lookups
from tensor_contracts.backends.torch.watch.optimizers import Optimizers
from tensor_contracts.backends.torch.watch.readings import Readings
from tensor_contracts.backends.torch.watch.replicas import ReplicaMeter
from tensor_contracts.backends.torch.watch.rows import Rows
from tensor_contracts.backends.torch.watch.scalers import Scalers
from tensor_contracts.backends.torch.watch.updates import Updates
from tensor_contracts.backends.tracing import machinery


class _Thread(threading.local):
    inside = False  # in a call that is being watched, or in a search
    is_searching = False
    rows: Rows | None = None  # what follows the first axis through that call
    emits_calls = False  # whether a check wants the events of the layers in that call


def is_recorded() -> bool:
    """Whether the call is being traced, transformed or recomputed, and not simply run."""
    return (
        internals.in_backward()
        or internals.names().in_transform()
        or private.jit_tracing()
        or private.recording_operations()
        or building_symbolically()
    )


class TorchProbe:
    emits_events = True  # False beneath Keras, whose own probe emits the calls and the updates
    readings_class = Readings

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], listener: Listener) -> None:
        self.listener, self.layers = listener, self.layers_of(unwrapped(model))
        self.updates = Updates(self.layers, listener.finite, self.current_step)
        self._lookups = Lookups(self.layers)
        self.weights = self.optimizers = Optimizers(
            optimizers,
            self.layers,
            listener,
            self._before_update,
            self._after_update,
            self._emits_updates,
            self.updates,
        )
        self.values = self.readings_class(
            self.current_step, lambda: listener.report(NanLoss(), self.step)
        )
        self.inspector = Inspector(self.layers, listener, self.values)
        self._replicas = ReplicaMeter(self.layers, listener, self.values, self.optimizers)
        self._events = CallEvents(self.layers, listener)
        self.step = 1
        self.passes_through: Callable[[nn.Module], bool] = lambda module: False
        self._thread = _Thread()
        self._batch, self._finite = BatchMeter(self.layers, listener), FiniteMeter(self)
        self._scalers = Scalers(self._after_scaled_step)
        self._calls_of: collections.Counter[int] = collections.Counter()
        self._last: tuple[nn.Module, set[torch.device]] | None = None
        self._called_alone: set[int] = set()
        self._placed_at = 0

    def layers_of(self, model: nn.Module) -> Layers:
        return Layers(model)

    def describe_model(self) -> Layer:
        return self.layers.describe(self.layers.model)

    def current_step(self) -> int:
        return self.step

    def is_on(self) -> bool:
        return self.listener.active

    def attach(self) -> None:
        internals.names()  # which raises `Unchecked` if PyTorch lacks one
        internals.divert_calls(self._route)
        self.optimizers.attach()
        self._scalers.attach()
        self.inspector.attach()
        if self.listener.defers:
            self.values.clauses = Clauses(self.layers, self._defers, self.current_step)
            deferral.takers.append(self.values.clauses)

    def _defers(self) -> bool:
        return self.listener.active and not self._thread.is_searching

    def detach(self) -> None:
        internals.restore_calls(self._route)
        self.optimizers.detach()
        self._scalers.detach()
        self.inspector.detach()
        self._replicas.detach()
        self.values.forget()
        if self.values.clauses in deferral.takers:
            deferral.takers.remove(self.values.clauses)
        self.values.clauses = None
        self._finite.forget()
        self.updates.forget()
        self._lookups.close(sys.exc_info()[1])
        self._last = None

    @machinery
    def finish(self, error: BaseException | None) -> None:
        self.inspector.pause()
        if error is not None:
            self.values.forget()
            if isinstance(error, (Exception, SystemExit)):
                self.values.read_clauses()
        if error is None:
            if not self._placed_at:
                self._check_devices()
            self._finite.settle_all()
            self.inspector.end()
            self.optimizers.emit_last_milestones()
            self._replicas.finish()
        elif isinstance(error, Exception) and fault_signs.is_about_values(error):
            self._finite.settle_all()
        if error is not None:
            failure = failures.explain_later_error(error, self._last, self.layers)
            if failure is not None:
                self.listener.report(failure, self.step)

    def _route(self, module: nn.Module) -> Callable[..., Any] | None:
        """Runs before every call of every module, so the commonest case comes first."""
        thread, key = self._thread, id(module)
        if thread.inside and not thread.emits_calls and key in self.layers.called:
            if key not in self._lookups.tables:
                return None
        if not self.listener.active:
            return None
        if key not in self.layers.called:
            # DDP is left to move the inputs first; the model beneath it comes here in its turn.
            if isinstance(module, nn.parallel.DistributedDataParallel):
                self._replicas.note_wrapper(module)
                return None
            self.layers.note_call(module)
        if thread.inside:
            run = self._route_inner(module) if thread.emits_calls else None
            if key in self._lookups.tables:
                run = run or internals.diverted_after(self._route, module)
                return functools.partial(self._lookups.run, module, run)
            return run
        inner = module if module is self.layers.model else unwrapped(module)
        if id(inner) not in self.layers.modules or self.passes_through(inner):
            return None
        return functools.partial(self._call, module, inner)

    def _route_inner(self, module: nn.Module) -> Callable[..., Any] | None:
        """For a layer that the watched call runs, a function that emits its events."""
        if module not in self.layers or not self._events.is_in_a_call() or is_recorded():
            return None
        if unwrapped(module) is not module:  # the layer beneath comes here in its turn
            return None
        run = internals.diverted_after(self._route, module)
        return functools.partial(self._events.run, module, run)

    def _call(self, module: nn.Module, inner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        thread.inside = True
        try:
            call = self._before(module, inner, args, kwargs)
            run = internals.undiverted(module)
            if call is None:
                return run(*args, **kwargs)
            if thread.emits_calls:
                run = functools.partial(self._events.run, inner, run)
            try:
                if thread.rows is None:
                    output = run(*args, **kwargs)
                else:
                    output = operations.observe(thread.rows, inside_model, run, *args, **kwargs)
            except Exception as error:
                self._after_error(error, call)
                raise
            self._after(call, output)
            return output
        finally:
            thread.inside = thread.emits_calls = False
            thread.rows = None

    @machinery
    def _before(self, module: nn.Module, inner: nn.Module, args: Any, kwargs: Any) -> Call | None:
        if is_recorded() or self._finite.is_capturing():
            self.inspector.pause()
            return None
        self._finite.before_call(inner)
        if self._last is None:
            self.layers.refresh()
            self._lookups.find_tables()
        if not self.optimizers.given:
            self._calls_of[id(inner)] += 1
            self.step = max(self.step, self._calls_of[id(inner)])
        if self._placed_at != self.step:
            is_first, self._placed_at = not self._placed_at, self.step
            if is_first or self.step in INSPECTED_STEPS:
                self._check_devices()
        moved_to = None if module is inner else destination_of_inputs(module)
        call = Call(inner, args, kwargs, self.step, moved_to)
        self._last = inner, call.devices
        if inner is not self.layers.model and id(inner) not in self._called_alone and call.size:
            self._called_alone.add(id(inner))
            self._warn_of_forward()
        thread, wanted = self._thread, self.listener.wanted
        thread.emits_calls = self.emits_events and wants_calls(self.listener)
        if Cut in wanted:
            thread.rows = self._batch.observer_for(call)
        if self._replicas.is_needed:
            self._replicas.before_call(module, call)
        self.inspector.before_call(call)
        return call

    @machinery
    def _after(self, call: Call, output: Any) -> None:
        outputs, unentered = watch_values.outputs_of(output, call.tensors)
        self.inspector.after_call(outputs)
        checks_values = self.listener.finite.is_due(call.step)
        checks_batch = Cut in self.listener.wanted
        if checks_values or checks_batch:
            for leaf in unentered:
                self.listener.unchecked(f"output{leaf.path}: {leaf.why}")
        if checks_batch and (cut := self._batch.cut_in(call, outputs, self._thread.rows)):
            if cut.line is None and self.listener.fatal:
                cut = self.search(failures.locate_cut, call, self.layers) or cut
            self.listener.report(cut, call.step)
        if checks_values:
            self._finite.after_call(call, outputs)

    @machinery
    def _after_error(self, error: Exception, call: Call) -> None:
        self.inspector.after_call(())
        self.values.forget()
        if is_device_error(error):
            self.inspector.pause()
            self._finite.forget()
        else:
            self.values.read_clauses()
            self.failed(error, call)

    def failed(self, error: Exception, call: Call) -> None:
        self._check_devices()
        rows, fatal = self._thread.rows, self.listener.fatal
        finding = self.search(failures.explain_error, error, call, self.layers, rows, fatal)
        if finding is not None:
            self.listener.report(self.updates.blame(finding), call.step)

    @machinery
    def _before_update(self, parameters: Sequence[Any], own: bool, skipped: Any) -> None:
        """An optimizer is about to step. `own` if it is the one whose steps are counted."""
        if not self.listener.active or self._thread.inside or self._finite.is_capturing():
            return
        self.inspector.pause()
        if self._last is None and any(one.grad is not None for one in parameters):
            self.listener.unchecked(
                "the layers' calls: they run inside a compiled function, or by `forward`. "
                "Only the gradients are checked. Compile the model, and not the step around it"
            )
        self._scalers.one_has_stepped |= skipped is not None
        try:
            if self._replicas.is_needed:
                self._replicas.before_update(parameters, self.step)
            self._finite.before_update(parameters, may_skip=skipped is not None)
            self.values.read()
        finally:
            self.step += own

    def _after_update(self, optimizer: Any, is_compiled: bool) -> None:
        if self._replicas.is_needed:
            self._replicas.after_update(optimizer)
        self.inspector.after_update(optimizer, may_observe=not is_compiled)

    def _emits_updates(self) -> bool:
        return self.emits_events and self.listener.active and not self._thread.inside

    def _after_scaled_step(self) -> None:
        if self.listener.active and not self._thread.inside:
            self._finite.after_scaled_step()

    def note_loss(self, loss: torch.Tensor) -> None:
        """Have a NaN in `loss` found at the next read, even if the gradients are sound."""
        if self.listener.active:
            self._finite.note_loss(loss)

    def expects_overflow(self) -> bool:
        return self._scalers.expect_overflow(self.listener.finite.lowest_useful_scale)

    def search(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run `function`, which looks for the cause of a fault, without watching what it calls."""
        thread = self._thread
        before, (thread.inside, thread.is_searching) = (
            (thread.inside, thread.is_searching),
            (True, True),
        )
        self.inspector.pause()
        try:
            self.layers.refresh()
            return function(*args)
        finally:
            thread.inside, thread.is_searching = before

    def _warn_of_forward(self) -> None:
        """A layer was called on its own. That may be because its parent was, by `forward`."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            if isinstance(owner, nn.Module) and owner in self.layers:
                if not self.passes_through(owner) and unwrapped(owner) is owner:
                    self.listener.unchecked(
                        f"the code of {type(owner).__name__}.forward between its layers, since it "
                        "was called by that name. Call the module itself"
                    )

    def _check_devices(self) -> None:
        module = self.layers.scattered() if Scattered in self.listener.wanted else None
        if module is not None:
            self.listener.report(Scattered(self.layers.describe(module)), self.step)


tracing.run_uncompiled(TorchProbe._call.__code__)
tracing.run_uncompiled(inside_model.__code__)
