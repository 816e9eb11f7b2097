"""The elements of a tensor of any framework, and the least and the greatest of them."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from tensor_contracts.backends import numpy
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.tensors import Facts, Unchecked

Extremes = tuple[Any, Any, bool]
"""The least and the greatest finite element, and whether every element is finite."""

_MAY_BE_NAN = ("float", "bfloat", "complex")
_NONE_FINITE = (np.inf, -np.inf, False)
_REFUSALS = (Unchecked, RuntimeError, TypeError, ValueError)
_MAX_DENSE = 2**22
_least, _greatest = np.minimum.reduce, np.maximum.reduce


def elements(facts: Facts) -> Any:
    """The elements as a NumPy array, which may share the tensor's memory; `None` if it has none.

    Of a sparse or ragged tensor it holds the stored values, in some other shape.
    Raises `Unchecked` for a tensor that could hold a NaN, but cannot be read.
    """
    value = facts.value
    try:
        if facts.backend.name == "array":  # it has no adapter, but NumPy may know how to read it
            return _read_by_numpy(facts)
        if facts.framework == "torch" and type(value).__name__ == "Tensor" and value.is_cpu:
            # This is quicker than the adapter, whose `numpy()` also forbids a later `resize_`.
            with contextlib.suppress(BufferError, *_REFUSALS):
                return np.from_dlpack(value)
        if facts.backend.values_are(facts) == "absent":
            return None
        return facts.backend.to_numpy(value)
    except _REFUSALS as error:
        if is_device_error(error):
            raise
        if not facts.dtype.startswith(_MAY_BE_NAN):
            return None
        raise Unchecked(f"the values of this {type(value).__name__} cannot be read") from None


def _read_by_numpy(facts: Facts) -> Any:
    array = np.asarray(facts.value)
    if array.dtype.kind == "O" and (array.shape != facts.shape or "float" in facts.dtype):
        raise Unchecked("NumPy finds only objects in it")
    return numpy.native(array)


def in_place(facts: Facts, array: Any) -> Any:
    """`elements(facts)` with each at its position, a ragged tensor padded; or else `None`."""
    if array is None or array.shape == facts.shape:
        return array
    if math.prod(size for size in facts.shape or () if type(size) is int) > _MAX_DENSE:
        return None
    try:
        dense = facts.backend.to_numpy(facts.value, dense=True)
    except _REFUSALS:
        return None
    return dense if dense.ndim == len(facts.shape or ()) else None


def extremes(array: Any) -> Extremes | None:
    """The extremes, or `None` where there are none to give and no element is a NaN or infinite."""
    kind = array.dtype.kind
    if kind not in "fiubc" or not array.size:
        return None
    if kind != "c":
        if array.flags.c_contiguous:  # these two cost least to call, but copy any other array
            low, high = array.item(array.argmin()), array.item(array.argmax())
        else:
            low, high = _least(array, None).item(), _greatest(array, None).item()
        if low - low == 0 and high - high == 0:
            return low, high, True
    finite = array[np.isfinite(array)]
    if finite.size and kind != "c":
        return finite.min().item(), finite.max().item(), finite.size == array.size
    return None if finite.size == array.size else _NONE_FINITE
