"""`watch` on a PyTorch model: the cheap tests around each outermost call and each step."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from tensor_contracts.backends import symptoms, tracing
from tensor_contracts.backends.findings import Finding, Listener, NonFinite, Scattered
from tensor_contracts.backends.lookup import building_symbolically
from tensor_contracts.backends.torch import private
from tensor_contracts.backends.torch.watch import internals
from tensor_contracts.backends.torch.watch import search as watch_search
from tensor_contracts.backends.torch.watch import values as watch_values
from tensor_contracts.backends.torch.watch.layers import Layers, unwrapped
from tensor_contracts.backends.torch.watch.optimizers import Optimizers
from tensor_contracts.backends.torch.watch.replay import Call
from tensor_contracts.backends.torch.watch.trace import Trace, within
from tensor_contracts.backends.tracing import machinery

# Past these, the calls of a step that accumulates gradients are checked early and let go.
_MAX_CALLS_KEPT = 64
_MAX_BYTES_KEPT = 128 << 20
_MAX_SEARCHES_FOR_A_CUT = 4
_serials = itertools.count()


class _Thread(threading.local):
    inside = False  # in a call that is being watched, or in a search


def _is_recorded() -> bool:
    """Whether the call is being traced, transformed or recomputed, and not simply run."""
    return (
        internals.in_backward()
        or internals.in_transform()
        or private.jit_tracing()
        or private.recording_operations()
        or building_symbolically()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _shapes(tensors: list[torch.Tensor]) -> list[torch.Size]:
    return [x.shape for x in tensors if not x.is_nested and x.ndim]


class TorchProbe:
    def __init__(self, model: nn.Module, optimizers: Sequence[Any], listener: Listener) -> None:
        self.listener, self.layers = listener, self.layers_of(unwrapped(model))
        self.optimizers = Optimizers(optimizers, self.layers, self._before_update)
        self.step = 1
        self.passes_through: Callable[[nn.Module], bool] = lambda module: False
        self._thread, self._serial = _Thread(), next(_serials)
        self._pending: list[Call] = []
        self._calls_of: collections.Counter[int] = collections.Counter()
        self._last: tuple[nn.Module, set[torch.device]] | None = None
        self._searched: dict[int, set[Any]] = collections.defaultdict(set)
        self._to_trace: set[int] = set()
        self._called_alone: set[int] = set()
        self._losses: list[torch.Tensor] = []
        self._scalers = watch_values.Scalers()
        self._placed_at = 0
        self._excused: list[Call] | None = None  # the calls behind what seemed a scaler's overflow
        self._queued = self._gave_up = False

    def layers_of(self, model: nn.Module) -> Layers:
        return Layers(model)

    def attach(self) -> None:
        if self.listener.active and (foreign := self.optimizers.foreign()):
            self.listener.report(foreign, None)
        internals.divert_calls(self._route)
        self.optimizers.attach()

    def detach(self) -> None:
        internals.restore_calls(self._route)
        self.optimizers.detach()
        self._pending, self._last, self._excused = [], None, None

    @machinery
    def finish(self, error: BaseException | None) -> None:
        if error is None:
            if not self._placed_at:
                self._check_devices()
            self.settle(self._trained() if self._saw_backward() else ())
            if idle := self.optimizers.idle():
                self.listener.report(idle, None)
        elif isinstance(error, Exception) and symptoms.is_about_values(error):
            self.settle(self._trained() if self._saw_backward() else ())
        elif self._last is not None:
            failure = watch_search.explain_later_error(error, *self._last, self.layers)
            if failure is not None:
                self.listener.report(failure, self.step)

    def _route(self, module: nn.Module) -> Callable[..., Any] | None:
        if self._thread.inside or not self.listener.active:
            return None
        # DDP is left to move the inputs first; the model beneath it comes here in its turn.
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return None
        inner = unwrapped(module)
        if inner not in self.layers or self.passes_through(inner):
            return None
        return functools.partial(self._call, module, inner)

    def _call(self, module: nn.Module, inner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._thread.inside = True
        try:
            call = self._before(inner, args, kwargs)
            run = internals.undiverted(module)
            if call is None:
                return run(*args, **kwargs)
            trace = self._trace_for(call) if self._to_trace else None
            try:
                output = within(trace, run, *args, **kwargs) if trace else run(*args, **kwargs)
            except Exception as error:
                self.failed(error, call)
                raise
            self._after(call, output, trace)
            return output
        finally:
            self._thread.inside = False

    @machinery
    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Call | None:
        if _is_recorded():
            return None
        if self._pending:
            # Calls that still wait for their backward pass have their inputs kept by autograd too.
            room = _MAX_BYTES_KEPT * (1 if self._pending[-1].arrived else 4)
            if len(self._pending) >= _MAX_CALLS_KEPT or sum(c.size for c in self._pending) > room:
                self.settle(self._trained() if self._saw_backward() else ())
        if self._last is None:
            self.layers.refresh()
        if not self.optimizers.given:
            self._calls_of[id(module)] += 1
            self.step = max(self.step, self._calls_of[id(module)])
        if self._placed_at != self.step:
            self._placed_at = self.step
            self._check_devices()
        call = Call(module, args, kwargs, watch_values.arguments_of(args, kwargs), self.step)
        self._last = module, call.devices
        if module is not self.layers.model and id(module) not in self._called_alone and call.size:
            self._called_alone.add(id(module))
            self._warn_of_forward()
        return call

    def _warn_of_forward(self) -> None:
        """A layer was called on its own. That may be because its parent was, by `forward`."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            if isinstance(owner, nn.Module) and owner in self.layers:
                if not self.passes_through(owner):
                    self.listener.unchecked(
                        f"the code of {type(owner).__name__}.forward between its layers, since it "
                        "was called by that name. Call the module itself"
                    )

    def note_loss(self, loss: torch.Tensor) -> None:
        """Have a NaN in `loss` found at the next read, even if the gradients are sound."""
        if self.listener.active and (elements := watch_values.readable(loss)) is not None:
            self._losses.append(elements.amax())

    def _check_devices(self) -> None:
        module = self.layers.scattered() if self.listener.devices else None
        if module is not None:
            self.listener.report(Scattered(self.layers.describe(module)), self.step)

    def search(self, function: Callable[..., Any], *args: Any) -> Any:
        inside, self._thread.inside = self._thread.inside, True
        try:
            self.layers.refresh()
            return torch.compiler.disable(function)(*args)
        finally:
            self._thread.inside = inside

    @machinery
    def failed(self, error: Exception, call: Call) -> None:
        self._check_devices()
        finding: Finding | None = self.search(watch_search.explain_error, error, call, self.layers)
        if finding is not None:
            self.listener.report(finding, call.step)

    @machinery
    def _trace_for(self, call: Call) -> Trace | None:
        if id(call.module) not in self._to_trace:
            return None
        self._to_trace.remove(id(call.module))
        inputs = symptoms.named_inputs(call.module.forward, call.args, call.kwargs)
        return Trace(self.layers, inputs, values=False, alone=False)

    @machinery
    def _after(self, call: Call, output: Any, trace: Trace | None) -> None:
        outputs = watch_values.outputs_of(output)
        if self.listener.batch:
            cut = trace.cut_of(outputs) if trace else self._cut_behind(call, outputs)
            if cut is not None:
                self.listener.report(cut, call.step)
        if self._gave_up or not self.listener.finite_due(call.step):
            return
        expects_backward = False
        for position, tensor in enumerate(outputs):
            elements = watch_values.readable(tensor)
            if elements is not None:
                call.peaks.append(elements.amax())  # a NaN or inf shows, a -inf mask does not
                if tensor.grad_fn is not None:
                    tensor.register_hook(
                        functools.partial(self._arrived, weakref.ref(call), position)
                    )
                    expects_backward = True
        expects_update = self.optimizers.given and (expects_backward or self.layers.model.training)
        if expects_update or (expects_backward and not all(peak.is_cpu for peak in call.peaks)):
            self._pending.append(call)
        else:
            self._judge([call], ())
            if expects_backward:
                call.peaks = []
                self._pending.append(call)

    def _cut_behind(self, call: Call, outputs: list[torch.Tensor]) -> Any:
        given = _shapes(watch_values.arguments_of(call.args, call.kwargs))
        if not given or all(symptoms.keeps_the_batch(one, given) for one in _shapes(outputs)):
            return None
        searched, layout = self._searched[id(call.module)], given[0][1:]
        if layout in searched or len(searched) >= _MAX_SEARCHES_FOR_A_CUT:
            return None
        searched.add(layout)
        again = None
        if call.is_repeatable():
            again = self.search(watch_search.replay_alone, call, self.layers, False)
        if again is None or again.error is not None:
            self._to_trace.add(id(call.module))
            return None
        return again.trace.cut_of(again.outputs)

    @machinery
    def _arrived(self, held: weakref.ref[Call], position: int, gradient: Any) -> None:
        call = held()
        if call is None or gradient is None or private.is_wrapped(gradient):
            return
        elements = watch_values.readable(gradient)
        if elements is not None:
            call.arrived[position] = elements.aminmax()
        if not self.optimizers.given and not self._queued:
            self._queued = True
            internals.after_backward(self._after_backward)

    @machinery
    def _after_backward(self) -> None:
        self._queued = False
        waiting = [call for call in self._pending if not call.arrived]
        try:
            self.settle(self._trained())
        finally:
            self._pending = waiting

    @machinery
    def _before_update(self, parameters: Sequence[Any], own: bool, skipped: Any) -> None:
        """An optimizer is about to step. `own` if it is the one whose steps are counted."""
        if not self.listener.active or self._thread.inside:
            return
        if self._last is None and any(one.grad is not None for one in parameters):
            self.listener.unchecked(
                "the layers' calls: they run inside a compiled function, or by `forward`. "
                "Only the gradients are checked. Compile the model, and not the step around it"
            )
        try:
            if self.optimizers.given or self._excused is not None:
                self._pending = self._pending or self._excused or []
                self.settle(parameters, stepping=skipped is None)
        finally:
            self.step += own
        if own and (idle := self.optimizers.idle(early=True)):
            self.listener.report(idle, None)

    def _saw_backward(self) -> bool:
        return any(call.arrived for call in self._pending)

    def _trained(self) -> Sequence[Any]:
        return self.optimizers.parameters() or list(self.layers.model.parameters())

    def settle(self, parameters: Sequence[Any], stepping: bool = False) -> None:
        """Judge the outputs not yet read, and the gradients of `parameters`, by one read."""
        calls, losses, self._pending, self._losses = self._pending, self._losses, [], []
        if not self._gave_up and self.listener.finite_due(self.step):
            self._judge(calls, parameters, stepping, losses)

    def _judge(
        self,
        calls: list[Call],
        parameters: Sequence[Any],
        stepping: bool = False,
        losses: Sequence[torch.Tensor] = (),
    ) -> None:
        peaks = [(call, peak) for call in calls for peak in call.peaks]
        with torch.no_grad():
            totals = watch_values.totals(g for one in parameters if (g := one.grad) is not None)
            numbers = watch_values.read([*losses, *(peak for _, peak in peaks), *totals])
        self._excused = None
        of_losses, numbers = numbers[: len(losses)], numbers[len(losses) :]
        if math.isfinite(sum(numbers)):
            if any(map(math.isnan, of_losses)):
                model = self.layers.describe(self.layers.model)
                self.listener.report(NonFinite(model, "loss", "NaN", "output"), self.step)
            return
        levels = zip(peaks, map(watch_values.level_of_number, numbers), strict=False)
        spoiled = next(((c, n) for (c, _), n in levels if n > watch_values.MINUS_INFINITY), None)
        bad = []
        if not math.isfinite(sum(numbers[len(peaks) :])):
            if spoiled is None and not stepping and self.expects_overflow():
                self._excused = calls
                return
            bad = [p for p in parameters if p.grad is not None and watch_values.level_of(p.grad)]
        if spoiled or bad:
            self._gave_up = not self.listener.fatal  # the NaN will spread: one warning says it all
            search = watch_search.Search(self.layers, calls, spoiled, bad)
            together = self.listener.fatal and bool(bad)
            found = self.search(search.run, f"{self._serial}/{self.step}", together)
            self.listener.report(found, spoiled[0].step if spoiled else self.step)

    def expects_overflow(self) -> bool:
        return self._scalers.expect_overflow()


tracing.run_uncompiled(TorchProbe._call.__code__)
