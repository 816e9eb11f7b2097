"""Computing the `Digest` of a tensor in a graph, and quoting it in the text of an `Assert`.

The error of a running graph has nothing but that text. So `watch` reads the digest back from it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tensor_contracts.backends.digest import Digest, Pending

_FIELD = re.compile(r"\{(\w+)\}")


class Measured(NamedTuple):
    """What a clause judges, and which of those numbers pass."""

    values: Any
    passing: Any
    has_positions: bool  # False for a ragged or sparse tensor, whose elements were laid in a row
    are_truths: bool  # the answer of a predicate, and so none of the user's numbers

    @property
    def dtype(self) -> Any:
        """That of the values in the digest."""
        dtype = self.values.dtype
        return dtype if dtype.is_floating else tf.float64 if dtype == tf.uint64 else tf.int64

    @property
    def sentence(self) -> str:
        """What a failure says. In braces stand fields of the digest, or the `size` of its shape."""
        where = "at {position} in the shape {shape} and {failed} fail in all"
        if self.are_truths:
            unplaced = "for {failed} of {size} elements"
            return f" It gives False {where if self.has_positions else unplaced}."
        where = where if self.has_positions else "and {failed} of {size} fail"
        return f" The first is {{value}} {where}. The values span {{least}} to {{greatest}}"

    def quotes(self, digest: Digest) -> list[Any]:
        """The sentence as text and tensors, to be printed in turn."""
        parts: list[Any] = _FIELD.split(self.sentence)
        parts[1::2] = [
            tf.reduce_prod(digest.shape) if name == "size" else getattr(digest, name)
            for name in parts[1::2]
        ]
        return parts


def digest_of(measured: Measured) -> Digest:
    """It uses no gather and no size that depends on the data, so XLA compiles it for any shape."""
    values = tf.cast(tf.reshape(measured.values, [-1]), measured.dtype)
    passing, shape = tf.reshape(measured.passing, [-1]), tf.shape(measured.passing)
    index = tf.range(tf.size(passing))
    first = tf.reduce_min(tf.where(passing, tf.int32.max, index))
    value = tf.reduce_sum(tf.where(tf.equal(index, first), values, tf.zeros((), values.dtype)))
    low = high = values
    if values.dtype.is_floating:
        is_nan, infinity = tf.math.is_nan(values), tf.constant(math.inf, values.dtype)
        low, high = tf.where(is_nan, infinity, values), tf.where(is_nan, -infinity, values)
    sizes = tf.maximum(shape, 1)
    position = first // tf.math.cumprod(sizes, exclusive=True, reverse=True) % sizes
    position = position if measured.has_positions else position[:0]
    failed = tf.reduce_sum(tf.cast(~passing, tf.int32))
    return Digest(failed, position, value, tf.reduce_min(low), tf.reduce_max(high), shape)


def digest_unless(truth: Any, measured: Measured) -> Digest:
    """The digest, which costs nothing and holds zeros where the check passes."""

    def zeros() -> tuple[Any, ...]:
        shape, zero = tf.zeros_like(tf.shape(measured.passing)), tf.zeros((), measured.dtype)
        position = shape if measured.has_positions else shape[:0]
        return tf.constant(0), position, zero, zero, zero, shape

    return Digest(*tf.cond(truth, zeros, lambda: tuple(digest_of(measured)[:-1])))


class _Remembered(NamedTuple):
    pending: Pending
    dtype: Any  # of NumPy; None for a check that quotes no digest
    fields: list[str]


_asserts: dict[str, _Remembered] = {}  # by the pattern of its text


def remember(data: Sequence[Any], pending: Pending, measured: Measured | None) -> None:
    """An `Assert` will print `data`. Its tensors are any open bounds, then those of a digest."""
    parts = (re.escape(f"[{one}]") if isinstance(one, str) else r"\[([^\]]*)\]" for one in data)
    dtype = None if measured is None else measured.dtype.as_numpy_dtype
    fields = [] if measured is None else _FIELD.findall(measured.sentence)
    _asserts[" ".join(parts)] = _Remembered(pending, dtype, fields)


def failure_in(text: str) -> tuple[Pending, Digest | None] | None:
    """The check whose `Assert` an error quotes, and its digest."""
    longest_first = sorted(_asserts, key=len, reverse=True) if "assertion failed" in text else ()
    for pattern in longest_first:
        if match := re.search(pattern, text):
            pending, dtype, fields = _asserts[pattern]
            return pending, dtype and _read(match.groups(), dtype, fields)
    return None


def _read(numbers: Sequence[str], dtype: Any, fields: list[str]) -> Digest:
    bounds = tuple(map(float, numbers[: -len(fields)]))
    found = dict(zip(fields, numbers[-len(fields) :], strict=True))
    values = [found.get(name, "0") for name in ("value", "least", "greatest")]
    first, low, high = np.array(values).astype(dtype)
    position, shape = found.get("position", ""), found.get("shape", found.get("size", ""))
    return Digest(int(found["failed"]), position.split(), first, low, high, shape.split(), bounds)
