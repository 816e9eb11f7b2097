"""The elements of a tensor of any framework, and the least and the greatest of them."""

from __future__ import annotations

import math
import sys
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
_ORDINARY = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))
_MAX_DENSE = 2**22
_least, _greatest = np.minimum.reduce, np.maximum.reduce


class _Exported:
    """Hands NumPy a DLPack capsule."""

    __slots__ = ("capsule",)

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def plain_view(value: Any) -> tuple[str, Any] | None:
    """The framework and the elements of an ordinary array or CPU tensor of real numbers.

    This is several times quicker than asking an adapter. It is `None` for any other value.
    """
    cls: type = type(value)
    if cls is np.ndarray:
        return ("numpy", value) if value.dtype in _ORDINARY else None
    torch = sys.modules.get("torch")
    if cls is not getattr(torch, "Tensor", None) or not value.is_cpu or value.is_neg():
        return None
    try:  # `value.numpy()` would forbid a later `resize_`
        exported: Any = _Exported(sys.modules["torch.utils.dlpack"].to_dlpack(value))
        array = np.from_dlpack(exported)
    except (BufferError, *_REFUSALS):
        return None
    return ("torch", array) if array.dtype in _ORDINARY else None


def elements(facts: Facts) -> Any:
    """The elements as a NumPy array, which may share the tensor's memory; `None` if it has none.

    Of a sparse or ragged tensor it holds the stored values, in some other shape.
    Raises `Unchecked` for a tensor that could hold a NaN, but cannot be read.
    """
    value = facts.value
    try:
        if facts.backend.name == "array":  # it has no adapter, but NumPy may know how to read it
            return _read_by_numpy(facts)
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
