"""Taking a batch apart, so that its samples can be compared however they were batched."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensor_contracts.backends.extremes import extremes
from tensor_contracts.observe.layouts import Piece


def rows_in(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """The pieces of each sample. A batch whose arrays differ in length is taken as one sample."""
    columns = [isinstance(piece[1], (np.ndarray, list)) for piece in pieces]
    lengths = {len(piece[1]) for piece, is_column in zip(pieces, columns, strict=True) if is_column}
    if len(lengths) != 1:
        yield pieces
        return
    for row in range(lengths.pop()):
        pairs = zip(pieces, columns, strict=True)
        yield [_row_of(piece, row) if is_column else piece for piece, is_column in pairs]


def _row_of(piece: Piece, row: int) -> Piece:
    trail, column, _, dtype = piece
    if isinstance(column, list):
        return trail, column[row], None, dtype
    values: Any = column[row, ...]
    return trail, values if values.ndim else values.item(), extremes(values), dtype
