"""Recording the calls of one function."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensor_contracts.backends import registry
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.size_attributes import size_attributes
from tensor_contracts.enforce.call.parameters import MISSING, Parameters
from tensor_contracts.infer.recording.calls import Call, CallLog
from tensor_contracts.infer.recording.outlines import (
    FIRST_PLACEHOLDER,
    OPEN,
    OTHER,
    Outline,
    Outliner,
)

_PATIENCE = 2000  # calls with no tensor, after which a function is left alone

_locks = [threading.RLock()]
if hasattr(os, "register_at_fork"):  # another thread may hold the lock as a loader's worker starts
    os.register_at_fork(after_in_child=lambda: _locks.insert(0, threading.RLock()))


class Begun(NamedTuple):
    """A call whose arguments have been outlined."""

    call: Call
    outliner: Outliner
    open_arguments: int  # how many of the outliner's open axes are the arguments'


class Recorder:
    """Keeps the calls of a function in `log`.

    With `numbers_count`, as in a dataset's samples, a Python number is as good as a tensor.
    """

    def __init__(self, parameters: Parameters, numbers_count: bool = False) -> None:
        self.parameters, self.log, self.count = parameters, CallLog(), 0
        self._has_met_tensors = numbers_count

    def kept(self, call: Call) -> None:
        """For a subclass: `call` has been added to the log."""

    def overflowed(self) -> None:
        """For a subclass: the log has had to leave out a call of a new layout."""

    @property
    def has_given_up(self) -> bool:
        return self.log.is_incomplete or (self.count > _PATIENCE and not self._has_met_tensors)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The values of a call by name, with defaults."""
        slots = self.parameters.slots
        return {name: self.parameters.pick(slot, args, kwargs) for name, slot in slots.items()}

    def begin(self, arguments: dict[str, Any]) -> Begun:
        self.count += 1
        outliner = Outliner()
        given = {name: value for name, value in arguments.items() if value is not MISSING}
        numbers = [(name, value) for name, value in given.items() if type(value) is int]
        if "self" in given:
            numbers += size_attributes(given.pop("self"), "self")
        outlines = tuple([_outline(outliner, value) for value in given.values()])
        paths, values = zip(*numbers, strict=True) if numbers else ((), ())
        return Begun(Call(tuple(given), outlines, paths, values), outliner, len(outliner.open_axes))

    def end(self, begun: Begun, result: Any) -> None:
        del begun.outliner.open_axes[begun.open_arguments :]  # those of an earlier item
        self._keep(begun, begun.call._replace(result=_outline(begun.outliner, result)))

    def fail(self, begun: Begun, error: BaseException) -> None:
        """A contract's error would pass for a `TypeError` or an `AssertionError`, and no other."""
        if isinstance(error, Exception) and type(error) not in (TypeError, AssertionError):
            self._keep(begun, begun.call._replace(raised=type(error).__name__))

    def _keep(self, begun: Begun, call: Call) -> None:
        if begun.outliner.has_met_a_proxy and not call.has_tensors():
            return
        self._has_met_tensors = self._has_met_tensors or call.has_tensors()
        for one in _with_open_sizes_tried(call, begun) if begun.outliner.open_axes else (call,):
            with _locks[0]:
                if self.log.add(one):
                    self.kept(one)
                elif self.log.is_incomplete:
                    self.overflowed()


def _outline(outliner: Outliner, value: Any) -> Outline:
    try:
        return outliner.outline(value)
    except Exception as error:  # a container of the user's may raise anything
        if is_device_error(error):
            raise
        return OTHER


def _with_open_sizes_tried(call: Call, begun: Begun) -> Iterator[Call]:
    """`call` with each set of sizes that its graph could have, or else with those left open."""
    axes, count = begun.outliner.open_axes, begun.open_arguments
    cls: type = type(axes[0][0])
    framework = registry.framework_of(cls)
    try_sizes = registry.size_trials_of(framework.name) if framework and not call.raised else None
    trials = try_sizes(axes[:count], axes[count:]) if try_sizes else []
    for sizes in trials or [[OPEN] * len(axes)]:
        numbers = dict(enumerate(sizes, FIRST_PLACEHOLDER))
        yield call.with_sizes(lambda size: numbers.get(size, size))  # noqa: B023
