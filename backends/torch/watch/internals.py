"""The undocumented PyTorch that `watch` rests on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn

from tensor_contracts.backends.private_names import optional, required
from tensor_contracts.backends.tracing import machinery

DispatchMode: Any = optional("torch.utils._python_dispatch:TorchDispatchMode", object)
_graph_task: Callable[[], int] = optional("torch._C:_current_graph_task_id", lambda: -1)
in_transform: Callable[[], bool] = optional(
    "torch._C:_are_functorch_transforms_active", lambda: False
)
nodes_made: Callable[[], int] = optional("torch._C._autograd:_get_sequence_nr", lambda: 0)
_current_node: Callable[[], Any] = optional("torch._C:_current_autograd_node", lambda: None)
_foreach_norm = optional("torch:_foreach_norm")
_CALL = "_compiled_call_impl"
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

Route = Callable[[nn.Module], Callable[..., Any] | None]
_routes: list[Route] = []


@machinery
def _get_call(module: nn.Module) -> Any:
    if not torch.compiler.is_compiling():
        for route in _routes:
            call = route(module)
            if call is not None:
                return call
    return module.__dict__.get(_CALL)


def _set_call(module: nn.Module, call: Any) -> None:
    module.__dict__[_CALL] = call


def divert_calls(route: Route) -> None:
    """Before any module is called, ask `route` for a function to call instead.

    A hook would not do. It cannot replace an exception, is copied and pickled with the model, is
    ignored by code that was compiled earlier, and turns off the fused path of a transformer.
    """
    required("torch.nn:Module._call_impl")
    _routes.append(route)
    setattr(nn.Module, _CALL, property(_get_call, _set_call))


def restore_calls(route: Route) -> None:
    if route in _routes:
        _routes.remove(route)
    if not _routes:
        setattr(nn.Module, _CALL, None)


def undiverted(module: nn.Module) -> Callable[..., Any]:
    call: Callable[..., Any] = module.__dict__.get(_CALL) or module._call_impl
    return call


def calls_in(
    frames: Iterable[tuple[FrameType, int]],
) -> Iterable[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]:
    """The modules that these frames are calling, with their arguments."""
    for frame, _ in frames:
        if frame.f_code is nn.Module._call_impl.__code__:
            local = frame.f_locals
            yield local["self"], local["args"], local["kwargs"]


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's live tables of parameters and of buffers, where a value may be `None`."""
    return module._parameters, module._buffers


def plain_name(name: str) -> str:
    """A dotted name without the parts that compiling, sharding and checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages `module`, so that to call it is to talk to the other ranks."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (getattr(fsdp, name, None) for name in ("FSDPModule", "FullyShardedDataParallel"))
    return isinstance(module, tuple(kind for kind in kinds if kind))


def in_backward() -> bool:
    return _graph_task() != -1


def running_node() -> tuple[int, str] | None:
    """In a backward pass, the number and name of the node at work. `nodes_made` counts them."""
    node = _current_node()
    return None if node is None else (node._sequence_nr(), node.name())


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` at its end, once DDP and FSDP have finished."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The norm of each, by a few kernels for all."""
    return list(_foreach_norm(tensors)) if _foreach_norm else [one.norm() for one in tensors]


def scale_of(scaler: Any) -> torch.Tensor | None:
    """The scale of a gradient scaler that has scaled a loss."""
    return getattr(scaler, "_scale", None)


def job_store() -> Any:
    """The key-value store that the ranks met through."""
    return required("torch.distributed.distributed_c10d:_get_default_store")()
