"""Seeing the operations that a thread runs, without changing what they do.

A function mode sees each operation, but code can tell that one is present: a transformer then
leaves its fused path, which changes bits, and a compiled function compiles again. So Python's
profile hook takes the mode away just before either happens.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, has_torch_function

from tensor_contracts.backends.leaves import tensors_in
from tensor_contracts.backends.torch.watch import internals
from tensor_contracts.backends.tracing import machinery, run_uncompiled
from tensor_contracts.backends.user_frames import is_framework

# The hook slows all Python code, so it is given up after this many events with no operation.
_MAX_IDLE_EVENTS = 200_000


class Operation(NamedTuple):
    name: str  # for a property such as `.T` or `.grad`, its own
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType

    def operands(self) -> list[torch.Tensor]:
        return _tensors((*self.args, *self.kwargs.values()))

    def results(self, returned: Any) -> list[torch.Tensor]:
        return _tensors(self.args[:1] if self.name == "__setitem__" else (returned,))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    """An operation takes and gives its tensors bare or in a list."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)) and value and not isinstance(value[-1], float):
            found += tensors_in(value, torch.Tensor)
    return found


class Observer:
    """What is told of the operations."""

    saw_all = False  # whether none was missed since it was last started
    tap: Tap | None = None

    def ran(self, operation: Operation, result: Any) -> None:
        """`operation` has given `result`."""

    def failed(self, operation: Operation) -> None:
        """`operation` has raised an error."""

    def forget_tensors(self) -> None:
        """Drop every weak reference to a tensor."""


class Tap(TorchFunctionMode):
    """The function mode of one thread. It tells its observers of each operation."""

    def __init__(self, observers: list[Observer]) -> None:
        super().__init__()
        self.observers = observers
        self._is_busy = False  # in an operation, during which PyTorch has the mode off its stack
        self._hidden_at: int | None = None
        self._is_hook_suspended = False
        self._idle_events = 0
        # Python 3.11 goes on using a hook that a finalizer removes, so it must outlive that.
        self._hook = self._on_profile_event

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(function, "__self__", None), "__name__", name)
        operation = Operation(name, args, kwargs, sys._getframe(1))
        self._is_busy, self._idle_events = True, 0
        try:
            if name == "backward":  # it may run for long, and compile
                self._suspend_hook()
            try:
                result = function(*args, **kwargs)
            except Exception:
                for observer in self.observers:
                    observer.failed(operation)
                raise
            for observer in self.observers:
                observer.ran(operation, result)
            return result
        finally:
            self._is_busy = False
            if self._is_hook_suspended and sys.getprofile() is None:
                sys.setprofile(self._hook)
            self._is_hook_suspended = False

    def open(self) -> None:
        """Go beneath the user's modes, so that each of those still pops itself when it ends."""
        modes = internals.names().function_modes()
        self._join_stack(1 if modes and internals.is_default_device(modes[0]) else 0)
        sys.setprofile(self._hook)

    def is_hooked(self) -> bool:
        return self._is_hook_suspended or sys.getprofile() == self._hook

    def close(self) -> None:
        """Stop all observers. Inside an operation, the hook removes the mode once that is over."""
        observers, self.observers = self.observers, []
        for observer in observers:
            observer.saw_all, observer.tap = False, None
        if not self._is_busy:
            if self.is_hooked():
                sys.setprofile(None)
            self._leave_stack()
            if _thread.tap is self:
                _thread.tap = None

    def _suspend_hook(self) -> None:
        if sys.getprofile() == self._hook:
            sys.setprofile(None)
            self._is_hook_suspended = True

    @machinery
    def _on_profile_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if argument is has_torch_function:
            if event == "c_call" and _chooses_a_path(frame):
                self._hidden_at = self._leave_stack()
            elif event != "c_call" and self._hidden_at is not None:
                self._join_stack(self._hidden_at)
                self._hidden_at = None
        elif event == "call" and internals.enters_compiled_code(frame):
            if self._is_busy:
                self._suspend_hook()
            self.close()
        elif event == "call" and internals.swaps_tensors(frame):
            for observer in self.observers:
                observer.forget_tensors()
        elif not self._is_busy and event in ("call", "c_call"):
            self._idle_events += 1
            # PyTorch's own code may have seen the mode just now, and be about to call it.
            is_over = not self.observers or self._idle_events > _MAX_IDLE_EVENTS
            if is_over and not is_framework(frame):
                self.close()

    def _leave_stack(self) -> int | None:
        """Take this mode off the thread's stack of modes, and return where it was."""
        modes = internals.names().function_modes()
        position = next((i for i, mode in enumerate(modes) if mode is self), None)
        if position is not None:
            _replace_top(len(modes) - position, modes[position + 1 :])
        return position

    def _join_stack(self, position: int) -> None:
        above = internals.names().function_modes()[position:]
        _replace_top(len(above), [self, *above])


class _Thread(threading.local):
    tap: Tap | None = None


_thread = _Thread()


@machinery
def start(observer: Observer) -> None:
    """Tell `observer` of this thread's operations, unless a profiler or a compiler is at work."""
    if _thread.tap is not None and not _thread.tap.is_hooked():
        _thread.tap.close()
    observer.saw_all = False
    # After a graph break, Dynamo is still on and would compile the observer.
    if internals.in_compiled_function():
        return
    tap = _thread.tap  # any finalizer may run in between, and the hook may then close it
    if tap is None and sys.getprofile() is not None:
        return
    if tap is None:
        stop(observer)
        observer.tap = tap = _thread.tap = Tap([observer])
        tap.open()
    elif observer.tap is not tap:
        stop(observer)
        observer.tap, tap.observers = tap, [*tap.observers, observer]
    observer.saw_all = tap is _thread.tap


@machinery
def stop(observer: Observer) -> None:
    """From another thread, this leaves it to the hook to remove the mode."""
    tap, observer.tap = observer.tap, None
    if tap is not None:
        tap.observers = [one for one in tap.observers if one is not observer]
        if not tap.observers and tap is _thread.tap:
            tap.close()


def observe(observer: Observer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    start(observer)
    try:
        return function(*args, **kwargs)
    finally:
        stop(observer)


def _close_in_a_forked_worker() -> None:
    if _thread.tap is not None:
        _thread.tap.close()


def _replace_top(count: int, modes: list[Any]) -> None:
    names = internals.names()
    for _ in range(count):
        names.pop_function_mode()
    for mode in modes:
        names.push_function_mode(mode)


def _chooses_a_path(frame: FrameType) -> bool:
    """Whether `frame` is a layer's. PyTorch's functions ask only in order to hand over the call."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("torch.nn.modules.") or module.partition(".")[0] != "torch"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_a_forked_worker)
run_uncompiled(observe.__code__)
