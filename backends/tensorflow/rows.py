"""The rows of a `tf.RaggedTensor`."""

from __future__ import annotations

import itertools
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.protocols.rows import Rows
from tensor_contracts.backends.protocols.tensors import Backend, Unchecked
from tensor_contracts.backends.unknown import Unknown


def rows_of(backend: Backend, tensor: Any, axis: int) -> Rows:
    splits = tensor.nested_row_splits[axis - 1]
    if tf.is_symbolic_tensor(splits):
        return _TracedRows(backend, splits, axis)
    bounds = splits.numpy()
    return Rows((bounds[1:] - bounds[:-1]).tolist(), axis)


class _TracedRows(Rows):
    """Each answer is a scalar of the graph. No operation fails, whatever the number of rows."""

    is_traced = True

    def __init__(self, backend: Backend, splits: Any, depth: int) -> None:
        self._backend, self._splits, self.depth = backend, splits, depth

    @property
    def lengths(self) -> Any:
        return tf.cast(self._splits[1:] - self._splits[:-1], tf.int32)

    @property
    def count(self) -> Any:
        known = self._splits.shape[0]
        return (
            Unknown(self._backend, "size", tf.size(self._splits) - 1)
            if known is None
            else known - 1
        )

    def length(self, row: Any) -> Any:
        padded = tf.pad(self.lengths, [[0, 1]])
        index = tf.minimum(row.args[0] if isinstance(row, Unknown) else row, tf.size(padded) - 1)
        return Unknown(self._backend, "size", tf.gather(padded, index))

    def first_unlike(self, other: Rows | None) -> Any:
        own = self.lengths
        theirs = own[:1] if other is None else other.lengths
        if other is not None:
            shared = tf.minimum(tf.size(own), tf.size(theirs))
            own, theirs = own[:shared], theirs[:shared]
        differs = tf.pad(tf.cast(tf.not_equal(own, theirs), tf.int32), [[0, 1]])
        return Unknown(self._backend, "size", tf.argmax(differs, output_type=tf.int32))

    def alongside(self, other: Rows) -> Rows:
        if isinstance(other, _TracedRows):
            return other
        if other.is_traced:
            raise Unchecked("its rows and the others lie in the graphs of two frameworks")
        splits = tf.constant(list(itertools.accumulate(other.lengths, initial=0)))
        return _TracedRows(self._backend, splits, other.depth)

    def are_surely(self, other: Rows) -> bool:
        return isinstance(other, _TracedRows) and other._splits is self._splits
