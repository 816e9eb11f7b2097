"""Dry runs in PyTorch."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tensor_contracts.backends.stage import Stage, Undo

_CONTAINERS = (dict, list, set)
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)


def _is_batch_norm(module: nn.Module) -> bool:
    return any("BatchNorm" in cls.__name__ for cls in type(module).__mro__)


def _tensors(holder: Any) -> list[torch.Tensor]:
    if isinstance(holder, torch.Tensor):
        return [holder]
    if isinstance(holder, nn.Module):
        loose = (v for m in holder.modules() for v in vars(m).values() if torch.is_tensor(v))
        return list(itertools.chain(holder.parameters(), holder.buffers(), loose))
    held = [p for group in holder.param_groups for p in group["params"]]
    return held + [
        v for state in holder.state.values() for v in state.values() if torch.is_tensor(v)
    ]


def _containers(holder: Any) -> list[Any]:
    """Where a call may put something new: a cache, a counter, a buffer that is assigned."""
    if isinstance(holder, torch.optim.Optimizer):
        return [holder.state, *holder.state.values(), *holder.param_groups]
    owns = [vars(module) for module in holder.modules()] if isinstance(holder, nn.Module) else []
    return owns + [v for own in owns for v in own.values() if isinstance(v, _CONTAINERS)]


def _is_copied(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested)


class Torch(Stage):
    name = "torch"

    def tensor(self, array: Any, dtype: str, device: Any) -> Any:
        where = None
        if device is not None:
            accelerator = torch.accelerator.current_accelerator() if device.kind == "gpu" else None
            kind = device.kind if device.kind != "gpu" else getattr(accelerator, "type", "cuda")
            numbered = kind not in ("cpu", "meta") and device.number is not None
            where = torch.device(kind, device.number) if numbered else torch.device(kind)
        return torch.tensor(array, dtype=getattr(torch, dtype), device=where)

    def beneath(self, target: Any) -> Any:
        if isinstance(target, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            return target.module
        return getattr(target, "_orig_mod", None)

    def holds_state(self, value: Any) -> bool:
        return isinstance(value, (nn.Module, torch.optim.Optimizer, nn.Parameter))

    def snapshot(self, holder: Any) -> Undo:
        tensors = {id(t): t for t in _tensors(holder) if _is_copied(t)}.values()
        grads = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
        kept = [*tensors, *(grad for _, grad in grads if grad is not None and _is_copied(grad))]
        saved = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in kept]
        contents = [
            (one, list(one.items() if isinstance(one, dict) else one))
            for one in _containers(holder)
        ]

        def undo() -> None:
            for container, items in contents:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(items)
            for tensor, before in saved:
                if tensor.shape != before.shape:
                    tensor.data = before.to(tensor.device, copy=True)
                elif not torch.equal(tensor.detach().cpu(), before):
                    tensor.data.copy_(before)
            for tensor, grad in grads:
                tensor.grad = grad

        return undo

    def calm(self, holder: Any, wholly: bool) -> None:
        for module in holder.modules() if isinstance(holder, nn.Module) else ():
            if wholly or _is_batch_norm(module):
                module.training = False
            # One that tracks no statistics takes those of the batch, in either mode.
            if _is_batch_norm(module) and getattr(module, "running_mean", True) is None:
                like: Any = torch.empty(0) if module.weight is None else module.weight
                module.running_mean = like.new_zeros(module.num_features)
                module.running_var = like.new_ones(module.num_features)

    def is_unbuilt(self, holder: Any) -> bool:
        return any(isinstance(tensor, _LAZY) for tensor in _tensors(holder))

    def twin(self, holder: Any) -> Any:
        # An uninitialised buffer cannot be deep-copied.
        lazy = [b for b in holder.buffers() if isinstance(b, nn.UninitializedBuffer)]
        make: Any = nn.UninitializedBuffer  # whose stub lacks these keywords
        fresh = {id(b): make(device=b.device, dtype=b.dtype) for b in lazy}
        return copy.deepcopy(holder, fresh)

    @contextlib.contextmanager
    def own_randomness(self) -> Iterator[None]:
        used = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(list(used), device_type="cuda"):
            yield

    def reseed(self) -> None:
        # Not torch.manual_seed, which also seeds devices that start later.
        torch.default_generator.manual_seed(0)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(0)

    def finish(self, result: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


stage = Torch()
