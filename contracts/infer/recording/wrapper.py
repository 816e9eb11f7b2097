"""A function that records its calls. It is the wrapper that a contract would put there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensor_contracts.backends import tracing
from tensor_contracts.backends.tracing import machinery
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.call import wrapper_source
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.call.eager_call import Passage
from tensor_contracts.enforce.call.wrapper_function import WrapperFunction
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.infer.recording.recorder import Recorder


def recording(declared: DeclaredFunction, recorder: Recorder) -> Callable[..., Any]:
    """A function like the declared one, whose calls `recorder` is told of."""
    gate = _Gate(declared.function, recorder)
    wrapper: Any = WrapperFunction(declared, gate).function
    wrapper.__prepare_scriptable__ = gate.unwrapped
    return wrapper  # type: ignore[no-any-return]


class _Gate(tracing.Sourceless):  # type: ignore[misc]
    """What the wrapper's code knows as `_tc`. A copy that was pickled records nothing."""

    ContractError, StopAsyncIteration = ContractError, StopAsyncIteration
    BaseException, NoParameters = BaseException, wrapper_source.NoParameters
    trim = staticmethod(frames.trim_traceback)

    def __init__(self, function: Callable[..., Any], recorder: Recorder | None) -> None:
        self.function, self.recorder = function, recorder

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "recorder": None}

    def unwrapped(self) -> Callable[..., Any]:
        return self.function

    @machinery
    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Passage:
        if self.recorder is None:
            return Passage(self.function, args, kwargs)
        if tracing.compiling():
            from tensor_contracts.infer.recording import traced

            return traced.TracedCall(self, args, kwargs)
        tracing.shield()
        if self.recorder.has_given_up:
            return Passage(self.function, args, kwargs)
        return RecordedCall(self.recorder, self.function, args, kwargs)


class RecordedCall(Passage):
    """A call that is recorded as it begins and as it ends."""

    def __init__(
        self,
        recorder: Recorder,
        body: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__(body, args, kwargs)
        self._recorder = recorder
        self._begun = recorder.begin(recorder.arguments(args, kwargs))

    @machinery
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, BaseException):
            self._recorder.fail(self._begun, error)

    @machinery
    def leave(self, result: Any) -> Any:
        self._recorder.end(self._begun, result)
        return result

    @machinery
    def item(self, item: Any) -> Any:
        return self.leave(item)
