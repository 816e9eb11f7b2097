"""Recording a call while Dynamo traces it. Nothing is added to the graph."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from tensor_contracts.backends import registry
from tensor_contracts.enforce.call.eager_call import Passage
from tensor_contracts.infer.recording.recorder import Begun

# Looked up on import, which Dynamo runs as ordinary Python. It could not trace the lookup.
_tracer = registry.tracer()


class TracedCall(Passage):
    """`gate` has the `function` and its `recorder`."""

    def __init__(self, gate: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.body, self.args, self.kwargs = gate.function, args, kwargs
        self.gate, self.handle = gate, None
        if _tracer.AVAILABLE:
            self.handle = _tracer.look_at_trace_time(_begin, gate, args, kwargs)

    def leave(self, result: Any) -> Any:
        if self.handle is not None:
            _tracer.look_at_trace_time(_end, self.gate, self.handle, result)
        return result

    def each(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        for item in generator:
            yield self.leave(item)


# The rest runs as ordinary Python.


class _Handle:
    """Carries a `Begun` through traced code, which would take a tuple apart."""

    def __init__(self, begun: Begun) -> None:
        self.begun = begun


def _begin(gate: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Handle:
    return _Handle(gate.recorder.begin(gate.recorder.arguments(args, kwargs)))


def _end(gate: Any, handle: _Handle, result: Any) -> None:
    gate.recorder.end(handle.begun, result)
