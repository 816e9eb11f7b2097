"""Dry runs in PyTorch."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tensor_contracts.backends.protocols.verify import DryRun, Undo
from tensor_contracts.backends.torch.backward import backward

_COMPILERS = ("torch._dynamo", "torch._inductor", "torch.fx.", "torch.jit.")
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)


def _is_batch_norm(module: nn.Module) -> bool:
    return any("BatchNorm" in cls.__name__ for cls in type(module).__mro__)


def _has_elements(tensor: torch.Tensor) -> bool:
    """Whether `tensor` itself holds data. A subclass such as DTensor holds it in an attribute."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or isinstance(tensor, _LAZY) or tensor.layout is not torch.strided:
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.untyped_storage().size() > 0 or not tensor.numel()  # FSDP frees storages


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of `tensor`, for a comparison in which NaN equals itself."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _restoring_elements(tensor: torch.Tensor) -> Undo:
    alias = tensor.data  # keeps the storage, should a trial give the tensor another
    before = _on_cpu(alias)

    def undo() -> None:
        if _layout_of(tensor) != _layout_of(alias):
            tensor.data = alias
        if _has_elements(alias) and not torch.equal(_bytes_of(_on_cpu(alias)), _bytes_of(before)):
            with torch.inference_mode(alias.is_inference()):
                alias.copy_(before)

    return undo


def _restoring(tensor: torch.Tensor) -> Undo:
    if isinstance(tensor, _LAZY):
        return functools.partial(setattr, tensor, "data", tensor.data)
    is_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
    grad = tensor.grad if is_leaf else None
    elements = _restoring_elements(tensor) if _has_elements(tensor) else None

    def undo() -> None:
        if elements is not None:
            elements()
        if is_leaf and not tensor.is_leaf:  # as after `self.total += output`
            with contextlib.suppress(RuntimeError):  # a view cannot be detached in place
                tensor.detach_()
        if is_leaf and tensor.is_leaf:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            if tensor.grad is not grad:
                tensor.grad = grad

    return undo


class Torch(DryRun):
    name = "torch"
    backward = backward
    has_ragged_tensors = True

    def tensor(self, array: Any, dtype: str, device: Any) -> Any:
        where = None
        if device is not None:
            accelerator = torch.accelerator.current_accelerator() if device.kind == "gpu" else None
            kind = device.kind if device.kind != "gpu" else getattr(accelerator, "type", "cuda")
            numbered = kind not in ("cpu", "meta") and device.number is not None
            where = torch.device(kind, device.number) if numbered else torch.device(kind)
        return torch.tensor(array, dtype=getattr(torch, dtype), device=where)

    def ragged(self, tensor: Any, lengths: tuple[int, ...], like: Any) -> Any:
        values = torch.cat([row[:length] for row, length in zip(tensor, lengths, strict=True)])
        # Two jagged tensors can be added only if they have the very same offsets.
        is_shared = like is not None and like.device == tensor.device
        offsets = like.offsets() if is_shared else torch.tensor([0, *lengths]).cumsum(0)
        return torch.nested.nested_tensor_from_jagged(
            values, offsets.to(tensor.device), min_seqlen=min(lengths), max_seqlen=max(lengths)
        )

    def requiring_grad(self, tensor: Any) -> Any:
        return tensor.requires_grad_().clone()  # a leaf would refuse to be changed in place

    def beneath(self, target: Any) -> Any:
        if isinstance(target, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            return target.module
        return getattr(target, "_orig_mod", None)

    def holds_state(self, value: Any) -> bool:
        return isinstance(value, (nn.Module, torch.optim.Optimizer, nn.Parameter, torch.Generator))

    def snapshot(self, value: Any) -> Undo | None:
        if isinstance(value, torch.Generator):
            return functools.partial(value.set_state, value.get_state())
        return _restoring(value) if isinstance(value, torch.Tensor) else None

    def parts_of(self, value: Any) -> Iterable[Any]:
        if isinstance(value, torch.jit.ScriptModule):  # whose tensors lie outside Python
            return [*value.parameters(), *value.buffers()]
        has_grad = isinstance(value, torch.Tensor) and not isinstance(value, _LAZY)
        return [value.grad] if has_grad and value.is_leaf else ()

    def is_sealed(self, value: Any) -> bool:
        return type(value).__module__.startswith(_COMPILERS) and not isinstance(value, nn.Module)

    def calm(self, holder: Any, wholly: bool) -> None:
        for module in holder.modules() if isinstance(holder, nn.Module) else ():
            if wholly or _is_batch_norm(module):
                module.training = False
            # One that tracks no statistics takes those of the batch, in either mode.
            if _is_batch_norm(module) and getattr(module, "running_mean", True) is None:
                like: Any = torch.empty(0) if module.weight is None else module.weight
                module.running_mean = like.new_zeros(module.num_features)
                module.running_var = like.new_ones(module.num_features)

    def has_a_mode(self, holder: Any) -> bool:
        return isinstance(holder, nn.Module)

    def is_unbuilt(self, holder: Any) -> bool:
        tensors = [*holder.parameters(), *holder.buffers()] if isinstance(holder, nn.Module) else []
        return any(isinstance(tensor, _LAZY) for tensor in tensors)

    def twin(self, holder: Any) -> Any:
        # An uninitialised buffer cannot be deep-copied.
        lazy = [b for b in holder.buffers() if isinstance(b, nn.UninitializedBuffer)]
        make: Any = nn.UninitializedBuffer  # whose stub lacks these keywords
        fresh = {id(b): make(device=b.device, dtype=b.dtype) for b in lazy}
        return copy.deepcopy(holder, fresh)

    def own_randomness(self) -> Undo:
        used = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undos = contextlib.ExitStack()
        undos.enter_context(torch.random.fork_rng(list(used), device_type="cuda"))
        return undos.close

    def reseed(self) -> None:
        # Not torch.manual_seed, which also seeds devices that start later.
        torch.default_generator.manual_seed(0)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(0)

    def finish(self, result: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


dry_run = Torch()
