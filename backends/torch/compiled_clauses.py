"""Value clauses in a graph that `torch.compile` traces under a watch with `defer=True`.

In the place of an assert, the graph calls an operator of ours with a digest. That hands it to the
watch. With none open it reads the digest at once, so the graph is checked wherever it runs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tensor_contracts.backends import deferral
from tensor_contracts.backends.digest import Digest, Pending
from tensor_contracts.backends.private_names import optional

_MIN_VERSION = (2, 10)  # before it, inductor drops an operator that has no result
_checks: list[tuple[Pending, Any]] = []  # by the number in the graph: with the dtype of its values


def is_available() -> bool:
    """Whether a graph that is being traced would keep the operator."""
    is_recent = torch.__version__ >= _MIN_VERSION  # type: ignore[operator]
    return is_recent and not torch.compiler.is_exporting() and _is_defined()


def number_for(pending: Pending, dtype: torch.dtype | None) -> int:
    """The number by which a graph is to name this check."""
    _checks.append((pending, dtype))
    return len(_checks) - 1


def packed(passing: torch.Tensor, values: torch.Tensor | None, bounds: Sequence[Any]) -> Any:
    """A digest as one vector, which begins with the count of failures. Dynamo traces this."""
    wide = torch.float32 if passing.device.type == "mps" else torch.float64
    failed = (~passing).sum()
    if values is None or values.is_complex() or values.numel() == 0:
        return failed.to(wide)[None]
    values, passing = values.reshape(-1), passing.reshape(-1)
    index = torch.arange(values.shape[0], device=values.device)
    first = torch.where(passing, values.shape[0], index).amin()
    value = torch.where(index == first, values, 0).sum()
    low = high = values
    if values.is_floating_point():
        low = torch.where(values.isnan(), math.inf, values)
        high = torch.where(values.isnan(), -math.inf, values)
    parts = [failed, first, value, low.amin(), high.amax(), *bounds]
    return torch.stack([part.to(values.device, wide) for part in parts])


def _unpacked(shape: Sequence[int], dtype: torch.dtype, numbers: torch.Tensor) -> Digest | None:
    import numpy as np

    numbers = numbers.cpu()
    if len(numbers) == 1:
        return None
    is_whole = not dtype.is_floating_point and not numbers[2:5].frac().any()  # a norm may not be
    shown = torch.int64 if is_whole else torch.promote_types(dtype, torch.float32)
    value, least, greatest = numbers[2:5].to(shown).numpy()
    failed, first, _, _, _, *bounds = numbers.tolist()
    position = np.unravel_index(int(first), tuple(shape))
    return Digest(failed, position, value, least, greatest, shape, tuple(bounds))


def _note(numbers: torch.Tensor, shape: Sequence[int], check: int) -> None:
    pending, dtype = _checks[check]
    unpack = functools.partial(_unpacked, shape, dtype)
    if (taker := deferral.taker()) is not None:
        taker.take_result(numbers.clone(), pending, unpack)  # inductor reuses the buffer
        if taker.is_full:
            taker.read()
    elif numbers[0].item():
        pending.fail(unpack(numbers), None)


@functools.cache
def _library() -> Any:
    """The operator exists for as long as this object does."""
    return torch.library.Library("tensor_contracts", "FRAGMENT")


@functools.cache
def _is_defined() -> bool:
    keep = optional("torch.fx.node:has_side_effect")
    if keep is None:
        return False
    # A replay of a CUDA graph would leave out the Python that the operator runs.
    _library().define(
        "note(Tensor numbers, SymInt[] shape, int check) -> ()", tags=[torch.Tag.cudagraph_unsafe]
    )
    _library().impl("note", _note, "CompositeExplicitAutograd")
    torch.library.register_fake("tensor_contracts::note", lambda *_: None, lib=_library())
    keep(torch.ops.tensor_contracts.note)
    keep(torch.ops.tensor_contracts.note.default)
    return True
