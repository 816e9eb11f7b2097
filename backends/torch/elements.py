"""Reading the values of real PyTorch tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.torch import private
from tensor_contracts.backends.torch.graph import OPERATIONS, holds, widened
from tensor_contracts.backends.value_tests import RULES, ValueTest

_SUMMED = (torch.float32, torch.float64, torch.bfloat16)
_REDUCIBLE = (
    *_SUMMED,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a `DTensor`, since a collective here could hang; else the tensor."""
    if type(tensor) is torch.Tensor or not hasattr(tensor, "placements"):
        return tensor  # type: ignore[no-any-return]
    if any(placement.is_partial() for placement in tensor.placements):
        raise Unchecked("each rank holds only a partial sum of this DTensor")
    part: torch.Tensor = tensor.to_local()
    return part


def elements(tensor: torch.Tensor, dense: bool) -> torch.Tensor:
    """An ordinary tensor of the same elements; only if `dense` does it keep the trailing axes."""
    tensor = local(tensor).detach()
    if tensor.is_nested:
        rows = tensor.unbind()
        if dense and tensor.layout is torch.strided and len({row.shape for row in rows}) == 1:
            return torch.stack(rows)  # which has no ragged axis
        if dense:
            return (
                torch.nested.to_padded_tensor(tensor, 0.0)
                if _ragged_last(rows)
                else torch.cat(rows)
            )
        return torch.cat([row.reshape(-1) for row in rows]) if rows else torch.empty(0)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout is torch.strided:
        return tensor
    if dense or tensor.is_mkldnn:
        return tensor.to_dense()
    stored = (tensor.coalesce() if tensor.is_sparse else tensor).values().reshape(-1)
    return torch.cat([stored, stored.new_zeros(int(stored.numel() < tensor.numel()))])


def _ragged_last(rows: Sequence[torch.Tensor]) -> bool:
    return rows[0].ndim == 1 or len({row.shape[1:] for row in rows}) > 1


def to_numpy(tensor: torch.Tensor, dense: bool) -> Any:
    with private.outside_transforms():
        tensor = elements(private.beneath_transforms(tensor)[0], dense).cpu()
        return widened(tensor).numpy(force=True)


def screen(tests: Sequence[tuple[Any, ValueTest]]) -> bool:
    """Whether all surely pass. Tensors off the CPU are answered for by one read."""
    if private.recording_operations():
        return False
    flags = []
    for tensor, test in tests:
        if private.is_wrapped(tensor):
            tensor = private.beneath_transforms(tensor)[0]
        if RULES[test.word].skips_gaps and tensor.is_nested:
            return False
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            tensor = elements(tensor, not RULES[test.word].elementwise)
        elif tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.is_cpu:
            if not _passes_on_cpu(tensor, test):
                return False
        elif not tensor.is_meta:
            flags.append(flag(tensor, test))
    return not flags or read_flags(flags)


def _passes_on_cpu(tensor: torch.Tensor, test: ValueTest) -> bool:
    rule, dtype = RULES[test.word], tensor.dtype
    if rule.passes_if_sum_is_finite and dtype in _SUMMED and math.isfinite(tensor.sum().item()):
        return True
    if rule.uses_extremes and dtype in _REDUCIBLE and tensor.numel():
        least, greatest = tensor.aminmax()
        if rule.passes_between(least.item(), greatest.item(), test.numbers):
            return True
    return bool(holds(tensor, *test))


def flag(tensor: torch.Tensor, test: ValueTest) -> torch.Tensor:
    """The verdict, left on the tensor's device. The extremes stand for the whole where they can."""
    rule = RULES[test.word]
    if rule.extremes_decide(test.numbers) and tensor.dtype in _REDUCIBLE:
        extremes = torch.stack(tensor.aminmax()) if tensor.numel() else tensor
        return torch.all(rule.passing(OPERATIONS, extremes, test.numbers))
    return holds(tensor, *test)


def read_flags(flags: list[torch.Tensor]) -> bool:
    if flags[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return bool(torch.stack([one.to(flags[0].device) for one in flags]).all())
