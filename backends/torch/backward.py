"""The backward pass of a dry run in PyTorch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tensor_contracts.backends.leaves import leaves
from tensor_contracts.backends.protocols.backward import Backward, Forward, direction
from tensor_contracts.backends.torch import elements

# PyTorch gives these a gradient of zero, where other frameworks give none.
_STEP_FUNCTION = re.compile(r"(Round|Floor|Ceil|Trunc|Sign)Backward\d")
_REENTRANT = "CheckpointFunctionBackward"


class Torch(Backward):
    def is_model(self, value: Any) -> bool:
        return isinstance(value, (nn.Module, nn.Parameter))

    def weights(self, holder: Any) -> list[tuple[str, Any]]:
        if isinstance(holder, nn.Module):
            found = [(f".{name}", weight) for name, weight in holder.named_parameters()]
        else:
            found = [(leaf.path, leaf.value) for leaf in leaves(holder, plain=False)]
        return [(p, x) for p, x in found if getattr(x, "requires_grad", False) and x.is_leaf]

    def gradients(
        self, forward: Forward, weights: Sequence[Any], inputs: Sequence[Any]
    ) -> list[Any]:
        with torch.inference_mode(False), torch.enable_grad():
            sources = [*weights, *(x.detach().clone().requires_grad_() for x in inputs)]
            # A leaf would refuse to be changed in place.
            outputs = forward(weights, [x.clone() for x in sources[len(weights) :]])
            outputs = [_dense(one) for one in outputs if one.requires_grad]
            if not outputs:
                return [None] * len(sources)
            factors = [
                torch.tensor(direction(elements.to_numpy(one, True), i)).to(one.device, one.dtype)
                for i, one in enumerate(outputs)
            ]
            reached, is_reentrant = _leaves_beneath(outputs)
            # A reentrant checkpoint and FSDP hand gradients over only through `.grad`.
            is_sharded = any(hasattr(weight, "placements") for weight in weights)
            if is_reentrant or is_sharded:
                return _accumulated(outputs, factors, sources, list(reached.values()))
            asked = [one for one in sources if id(one) in reached]
            found = torch.autograd.grad(outputs, asked, factors, allow_unused=True) if asked else ()
            by_id = dict(zip(map(id, asked), found, strict=True))
            return [by_id.get(id(one)) for one in sources]


def _dense(output: torch.Tensor) -> torch.Tensor:
    if output.is_nested:
        return torch.cat([row.reshape(-1) for row in output.unbind()])
    return elements.local(output).to_dense()


def _leaves_beneath(outputs: Sequence[torch.Tensor]) -> tuple[dict[int, Any], bool]:
    """By `id`, the tensors that a gradient can reach; and whether a checkpoint hides others."""
    reached = {id(one): one for one in outputs if one.is_leaf}
    seen: set[Any] = set()
    waiting: list[Any] = [one.grad_fn for one in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and not _STEP_FUNCTION.fullmatch(node.name()):
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                reached[id(node.variable)] = node.variable
    return reached, any(node.name() == _REENTRANT for node in seen)


def _accumulated(
    outputs: list[Any], factors: list[Any], sources: list[Any], others: list[Any]
) -> list[Any]:
    """The gradients by way of `.grad`, which is then put back."""
    before = [(one, one.grad) for one in (*sources, *others)]
    try:
        for one, _ in before:
            one.grad = None
        torch.autograd.backward(outputs, factors)
        return [one.grad for one in sources]
    finally:
        for one, grad in before:
            one.grad = grad


backward = Torch()
