"""Measuring for `finite`: a scalar from each output and gradient, all read once a step."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.watch import Listener, NonFinite
from tensor_contracts.backends.torch.watch import internals
from tensor_contracts.backends.torch.watch import nan_tests as watch_values
from tensor_contracts.backends.torch.watch.calls import Call
from tensor_contracts.backends.torch.watch.layers import Layers
from tensor_contracts.backends.torch.watch.optimizers import Optimizers
from tensor_contracts.backends.torch.watch.readings import Readings
from tensor_contracts.backends.torch.watch.search import Search
from tensor_contracts.backends.torch.watch.updates import Updates
from tensor_contracts.backends.tracing import machinery

# Past these, the calls of a step that accumulates gradients are checked early and let go.
_MAX_CALLS_KEPT = 64
_MAX_BYTES_KEPT = 128 << 20
_MAX_KEPT_WHOLE = 1 << 16  # elements of a gradient
_MAX_KEPT_WHOLE_ALONE = 1 << 20  # the same, where no other call is kept
_serials = itertools.count()


class Watched(Protocol):
    """What the measuring needs of the probe."""

    listener: Listener
    layers: Layers
    optimizers: Optimizers
    values: Readings
    updates: Updates
    step: int

    def search(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def expects_overflow(self) -> bool: ...


class _GraphMark:
    """Only the hooks on a call's outputs hold this, so it lives as long as their graph does."""

    def __init__(self, call: Call) -> None:
        self.call = weakref.ref(call)
        call.graph = weakref.ref(self, functools.partial(_graph_died, self.call))


def _graph_died(held: weakref.ref[Call], _: object) -> None:
    call = held()
    if call is not None and not call.peaks and not call.arrived:
        call.release_inputs()


class FiniteMeter:
    """Keeps the calls of the current step, until their outputs and gradients have been read."""

    def __init__(self, probe: Watched) -> None:
        self._probe, self._serial = probe, next(_serials)
        self._lock = threading.RLock()
        self._pending: list[Call] = []
        self._losses: list[torch.Tensor] = []
        self._excused: list[Call] | None = None  # the calls behind what seemed a scaler's overflow
        self._followed_backward = -1

    def forget(self) -> None:
        """Let go of all that has not been read."""
        with self._lock:
            self._pending, self._losses, self._excused = [], [], None

    def _is_due(self) -> bool:
        return self._probe.listener.finite.is_due(self._probe.step)

    def before_call(self, module: torch.nn.Module) -> None:
        """Let go of earlier calls that no update is going to follow."""
        if not self._pending:
            return
        self._judge(self._take(lambda call: _is_over(call, module)), ())
        pending = self._pending
        # Calls that still wait for their backward pass have their inputs kept by autograd too.
        room = _MAX_BYTES_KEPT * (1 if pending and pending[-1].arrived else 4)
        if len(pending) >= _MAX_CALLS_KEPT or sum(call.size for call in pending) > room:
            self.settle_all()

    def after_call(self, call: Call, outputs: Sequence[torch.Tensor]) -> None:
        mark = None
        for position, tensor in enumerate(outputs):
            # A NaN or inf shows in the maximum, and a -inf mask does not.
            peak = self._reduced(tensor, torch.amax)
            if peak is not None:
                call.peaks.append(peak)
                if tensor.grad_fn is not None:
                    mark = mark or _GraphMark(call)
                    tensor.register_hook(functools.partial(self._arrived, mark, position))
        probe = self._probe
        if probe.optimizers.given:
            read_later = probe.layers.model.training or call.module.training
        else:
            read_later = mark is not None and not all(peak.is_cpu for peak in call.peaks)
        if not read_later:
            self._judge([call], ())
            call.peaks = []
        if call.peaks or mark is not None:
            call.detach_inputs()
            with self._lock:
                self._pending.append(call)

    def note_loss(self, loss: torch.Tensor) -> None:
        if self._is_due() and (peak := self._reduced(loss, torch.amax)) is not None:
            self._losses.append(peak)

    def before_update(self, parameters: Sequence[Any], may_skip: bool) -> None:
        """An optimizer is about to step. With `may_skip`, a scaler has told it of any overflow."""
        if self._probe.optimizers.given or self._excused is not None:
            self._settle(self._take() or self._excused or [], parameters, stepping=not may_skip)
            self._excused = None

    def after_scaled_step(self) -> None:
        """A scaler has ended a step. If it skipped the update, the step's calls are still here."""
        if self._probe.optimizers.given and self._saw_backward() and not self.is_capturing():
            self.settle_all()
        self._excused = None

    def settle_all(self) -> None:
        """Read all that is still unread."""
        parameters = self._trained() if self._saw_backward() else ()
        self._settle(self._take(), parameters)

    def _take(self, wanted: Callable[[Call], bool] | None = None) -> list[Call]:
        with self._lock:
            if wanted is None:
                taken, self._pending = self._pending, []
                return taken
            taken = [call for call in self._pending if wanted(call)]
            self._pending = [call for call in self._pending if call not in taken]
        return taken

    def _saw_backward(self) -> bool:
        return any(call.arrived for call in self._pending)

    def _trained(self) -> Sequence[Any]:
        return self._probe.optimizers.parameters() or list(self._probe.layers.model.parameters())

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, which any read would break. If so, say so."""
        capturing = watch_values.is_capturing()
        if capturing and self._probe.listener.active and self._is_due():
            self._probe.listener.unchecked(
                "finite: no value can be read while a CUDA graph is captured or replayed"
            )
        return capturing

    def _reduced(self, tensor: torch.Tensor, reduce: Callable[[torch.Tensor], Any]) -> Any:
        """`reduce` of the tensor's elements, or `None` if there are none to check."""
        if not tensor.is_cpu and self.is_capturing():
            return None
        try:
            elements = watch_values.readable(tensor)
            return None if elements is None else reduce(elements)
        except Exception as error:
            if is_device_error(error):
                raise
            name = f"{type(tensor).__name__} of {tensor.dtype}"
            self._probe.listener.unchecked(f"finite: the values of a {name} cannot be read")
            return None

    def _itself_or_extremes(self, gradient: torch.Tensor) -> torch.Tensor:
        """A gradient is looked at only after a failure, so it is cheapest to keep it whole."""
        room = _MAX_KEPT_WHOLE_ALONE if len(self._pending) == 1 else _MAX_KEPT_WHOLE
        return gradient if gradient.numel() <= room else torch.stack(gradient.aminmax())

    @machinery
    def _arrived(self, mark: _GraphMark, position: int, gradient: Any) -> None:
        call = mark.call()
        if call is None or gradient is None:
            return
        kept = self._reduced(gradient, self._itself_or_extremes)
        if kept is None:
            return
        call.arrived = {**call.arrived, position: kept}  # another thread may be reading it
        if self._probe.optimizers.given:
            return
        if self._followed_backward != (backward := internals.names().backward_pass()):
            self._followed_backward = backward
            internals.after_backward(self._after_backward)

    @machinery
    def _after_backward(self) -> None:
        self._settle(self._take(lambda call: not call.awaits_backward()), self._trained())

    def _settle(self, calls: list[Call], parameters: Sequence[Any], stepping: bool = False) -> None:
        losses, self._losses, self._excused = self._losses, [], None
        if self._is_due():
            self._judge(calls, parameters, stepping, losses)

    def _judge(
        self,
        calls: list[Call],
        parameters: Sequence[Any],
        stepping: bool = False,
        losses: Sequence[torch.Tensor] = (),
    ) -> None:
        """Read the outputs of `calls` and the gradients of `parameters` at once, and report."""
        probe = self._probe
        peaks = [(call, peak) for call in calls for peak in call.peaks]
        has_numbers = peaks or parameters or losses
        if not has_numbers or probe.listener.finite.has_given_up or self.is_capturing():
            return
        totals = watch_values.totals([g for one in parameters if (g := one.grad) is not None])
        numbers = probe.values.read_with([*losses, *[peak for _, peak in peaks], *totals])
        of_losses, numbers = numbers[: len(losses)], numbers[len(losses) :]
        if math.isfinite(sum(numbers)):
            if any(map(math.isnan, of_losses)):
                model = probe.layers.describe(probe.layers.model)
                probe.listener.report(NonFinite(model, "loss", "NaN", "output"), probe.step)
            return
        levels = zip(peaks, map(watch_values.level_of_number, numbers), strict=False)
        spoiled = next(((c, n) for (c, _), n in levels if n > watch_values.MINUS_INFINITY), None)
        bad = []
        if not math.isfinite(sum(numbers[len(peaks) :])):
            if spoiled is None and not stepping and probe.expects_overflow():
                self._excused = calls
                return
            bad = [p for p in parameters if p.grad is not None and watch_values.level_of(p.grad)]
        if spoiled or bad:
            may_replay = probe.listener.finite.start_search()
            search = Search(probe.layers, calls, spoiled, bad)
            found = probe.search(search.run, f"{self._serial}/{probe.step}", may_replay)
            found = probe.updates.blame(found)
            probe.listener.report(found, spoiled[0].step if spoiled else probe.step)


def _is_over(call: Call, next_module: torch.nn.Module) -> bool:
    """Whether there is no more use in keeping `call`, now that `next_module` is being called."""
    if not call.has_inputs:
        return True
    if call.module is not next_module:
        return False
    if call.arrived:  # outside training, as for a saliency map, no update comes
        return not call.peaks and not call.module.training
    return not call.awaits_backward() or call.holds_a_graph()
