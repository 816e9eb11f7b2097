"""The rows of a nested tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tensor_contracts.backends.protocols.rows import Rows
from tensor_contracts.backends.protocols.tensors import Backend, Unchecked
from tensor_contracts.backends.torch import private
from tensor_contracts.backends.unknown import Unknown


def rows_of(backend: Backend, tensor: Any, axis: int) -> Rows:
    if tensor.layout is torch.strided:
        return Rows([row.shape[axis - 1] for row in tensor.unbind()])
    is_traced = private.is_symbolic(tensor) or private.recording_operations()
    return (_TracedRows if is_traced else _JaggedRows)(backend, tensor, axis)


def lengths_of(jagged: Any) -> torch.Tensor:
    """The length of each row. Dynamo traces this, and the two functions below."""
    lengths: torch.Tensor | None = jagged.lengths()
    return jagged.offsets().diff() if lengths is None else lengths


def length_in_graph(jagged: Any, row: Any) -> torch.Tensor:
    lengths = lengths_of(jagged)
    return torch.sum(lengths * (torch.arange(lengths.shape[0], device=lengths.device) == row))


def first_unlike_in_graph(jagged: Any, other: Any) -> torch.Tensor:
    own = lengths_of(jagged)
    theirs = own[:1] if other is None else lengths_of(other).to(own.device)
    return torch.nn.functional.pad((own != theirs).long(), (0, 1)).argmax()


class _JaggedRows(Rows):
    """The lengths are read only if need be, since that waits for the tensor's device."""

    def __init__(self, backend: Backend, tensor: Any, axis: int) -> None:
        self.backend, self.tensor, self.symbol, self.depth = backend, tensor, tensor.shape[axis], 1

    @functools.cached_property
    def lengths(self) -> Sequence[int]:
        if self.tensor.is_meta:
            raise Unchecked("the rows of a meta tensor have no lengths")
        if self.tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unchecked("the lengths of rows cannot be read while a CUDA graph is captured")
        return lengths_of(self.tensor).tolist()

    @property
    def count(self) -> Any:
        count = self.tensor.shape[0]
        is_known = type(count) is int
        return count if is_known else Unknown(self.backend, "axis", self.tensor, 0, symbol=count)

    def are_surely(self, other: Rows) -> bool:
        # Tensors that were made with the same offsets have the same symbol for a size.
        same = isinstance(other, _JaggedRows) and self.symbol == other.symbol
        return same if isinstance(same, bool) else bool(private.decide(same))


class _TracedRows(_JaggedRows):
    is_traced = True
    can_be_printed = False

    def length(self, row: Any) -> Any:
        return Unknown(self.backend, "row", self.tensor, row)

    def first_unlike(self, other: Rows | None) -> Any:
        return Unknown(self.backend, "first unlike", self.tensor, getattr(other, "tensor", None))

    def alongside(self, other: Rows) -> Rows:
        if not isinstance(other, _TracedRows):
            raise Unchecked("a graph compares the rows of a jagged tensor only with a traced one's")
        return other
