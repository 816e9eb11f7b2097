"""The operations that TensorFlow supplies to value clauses.

A tensor may have an unknown rank. One that is ragged is judged along its last axis, or along an
axis that follows every ragged one.
"""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf


class _Operations:
    """The `value_tests.Operations` of TensorFlow."""

    def is_finite(self, x: Any) -> Any:
        if x.dtype.is_complex:
            return tf.math.is_finite(tf.math.real(x)) & tf.math.is_finite(tf.math.imag(x))
        return tf.math.is_finite(x)

    def like(self, x: Any, number: Any) -> Any:
        return number if tf.is_tensor(number) else tf.constant(number, x.dtype)

    def as_float(self, x: Any) -> Any:
        return tf.cast(x, tf.float64)

    def floor(self, x: Any) -> Any:
        return tf.floor(x)

    def exp(self, x: Any) -> Any:
        return tf.exp(x)

    def squares(self, x: Any) -> Any:
        return tf.square(self.as_float(tf.abs(x) if x.dtype.is_complex else x))

    def sum(self, x: Any, axis: int) -> Any:
        return _stored(tf.reduce_sum(self.as_float(x), axis))

    def any(self, mask: Any, axis: int) -> Any:
        return tf.reduce_any(mask, axis)

    def sort(self, x: Any, axis: int) -> Any:
        if not isinstance(x, tf.RaggedTensor):
            return _sorted(x, axis)
        rows, flat = _row_numbers(x), x.flat_values
        if rows is None:
            return x.with_flat_values(_sorted(flat, axis))
        order = tf.argsort(_without_nan(flat))
        if flat.dtype.is_floating:  # the NaNs go behind the infinities that they were taken for
            order = _stably_by(tf.cast(tf.math.is_nan(flat), tf.int32), order)
        return x.with_flat_values(tf.gather(flat, _stably_by(rows, order)))

    def flatten(self, x: Any, rank: int | None = None) -> Any:
        return tf.reshape(_stored(x), [-1])

    def neighbours(self, x: Any, axis: int) -> tuple[Any, Any]:
        return _along(x, axis, slice(-1)), _along(x, axis, slice(1, None))

    def previous(self, x: Any, axis: int) -> Any:
        if isinstance(x, tf.RaggedTensor):
            is_first, flat = self.is_first(x, axis).flat_values, x.flat_values
            return x.with_flat_values(tf.where(is_first, flat, self.previous(flat, axis)))
        rows = x[tf.newaxis]  # a tensor of unknown rank may turn out to be a scalar
        axis += axis >= 0
        return tf.concat([_along(rows, axis, slice(1)), _along(rows, axis, slice(-1))], axis)[0]

    def is_first(self, x: Any, axis: int) -> Any:
        if not isinstance(x, tf.RaggedTensor):
            return tf.equal(tf.cumsum(tf.ones_like(x, tf.int32), axis), 1)
        rows = _row_numbers(x)
        is_first = self.is_first(x.flat_values, axis)
        if rows is not None:
            is_first |= tf.not_equal(self.previous(rows, 0), rows)
        return x.with_flat_values(is_first)


OPERATIONS = _Operations()


def _stored(x: Any) -> Any:
    return x.flat_values if isinstance(x, tf.RaggedTensor) else x


def _row_numbers(x: Any) -> Any:
    """For a tensor whose last axis is ragged, the row of each element; else `None`."""
    is_ragged = isinstance(x, tf.RaggedTensor) and x.flat_values.shape.rank == 1
    return x.nested_value_rowids()[-1] if is_ragged else None


def _along(x: Any, axis: int, part: slice) -> Any:
    whole = [slice(None)] * (axis if axis >= 0 else -axis - 1)
    return x[(*whole, part) if axis >= 0 else (..., part, *whole)]


def _stably_by(keys: Any, order: Any) -> Any:
    """The indices `order`, sorted by their `keys`. Those with one key keep their order."""
    return tf.gather(order, tf.argsort(tf.gather(keys, order), stable=True))


def _without_nan(x: Any) -> Any:
    """`x` with infinity for each NaN, since one NaN would leave the other elements unsorted."""
    if not x.dtype.is_floating:
        return x
    return tf.where(tf.math.is_nan(x), tf.constant(math.inf, x.dtype), x)


def _sorted(x: Any, axis: int) -> Any:
    ordered = tf.sort(_without_nan(x), axis)
    if not x.dtype.is_floating:
        return ordered
    nans = tf.reduce_sum(tf.cast(tf.math.is_nan(x), tf.int32), axis, keepdims=True)
    from_the_end = tf.cumsum(tf.ones_like(x, tf.int32), axis, reverse=True)
    return tf.where(from_the_end <= nans, tf.constant(math.nan, x.dtype), ordered)
