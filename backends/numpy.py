"""NumPy arrays and scalars. Other adapters bring their values here to have a failure explained."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_contracts.backends.protocols.tensors import (
    CPU,
    AttributePath,
    Backend,
    Facts,
    FastAccess,
)
from tensor_contracts.backends.value_tests import RULES, ValueTest

_least, _greatest = np.minimum.reduce, np.maximum.reduce


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name that specs use for a NumPy dtype."""
    return "string" if dtype.kind in "SUT" else str(dtype) if dtype.names else dtype.name


def native(array: Any) -> Any:
    """`array` in a dtype that NumPy computes with: the narrow ones of ml_dtypes are widened."""
    if array.dtype.isbuiltin == 2 or array.dtype.kind == "V":
        name = array.dtype.name
        return array.astype("int8" if "int" in name else "c8" if "complex" in name else "float32")
    return array


class _Operations:
    """The `value_tests.Operations` of NumPy."""

    def is_finite(self, x: Any) -> Any:
        return np.isfinite(x)

    def like(self, x: Any, number: Any) -> Any:
        return number

    def as_float(self, x: Any) -> Any:
        return x.astype(np.float64, copy=False)

    def floor(self, x: Any) -> Any:
        return np.floor(x)

    def exp(self, x: Any) -> Any:
        return np.exp(x)

    def squares(self, x: Any) -> Any:
        return np.square(abs(x) if x.dtype.kind == "c" else x, dtype=np.float64)

    def sum(self, x: Any, axis: int) -> Any:
        return np.asarray(_filled(x, 0).sum(axis, dtype=np.float64))

    def any(self, mask: Any, axis: int) -> Any:
        return _filled(mask, False).any(axis)

    def sort(self, x: Any, axis: int) -> Any:
        if not _is_masked(x):
            return np.sort(x, axis)
        return np.take_along_axis(x, np.lexsort((x.data, np.ma.getmaskarray(x)), axis), axis)

    def flatten(self, x: Any, rank: int | None = None) -> Any:
        kept = 0 if rank is None else max(x.ndim - rank, 0)
        return x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))

    def neighbours(self, x: Any, axis: int) -> tuple[Any, Any]:
        before = (slice(None),) * (axis % x.ndim)
        return x[(*before, slice(-1))], x[(*before, slice(1, None))]

    def previous(self, x: Any, axis: int) -> Any:
        index = np.maximum(np.arange(x.shape[axis]) - 1, 0)
        if not _is_masked(x):
            return x.take(index, axis)
        own = index_along(x.shape, axis)
        last_present = np.maximum.accumulate(np.where(np.ma.getmaskarray(x), -1, own), axis)
        before = last_present.take(index, axis)
        return np.take_along_axis(x, np.where(before < 0, own, before), axis)

    def is_first(self, x: Any, axis: int) -> Any:
        return index_along(x.shape, axis) == 0


OPERATIONS = _Operations()


def index_along(shape: Sequence[int], axis: int) -> Any:
    """Each element's position on `axis`, in a shape that broadcasts to `shape`."""
    return np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis % len(shape) - 1))


def _is_masked(array: Any) -> bool:
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


def _filled(array: Any, value: Any) -> Any:
    return array.filled(value) if _is_masked(array) else array


def with_gaps(array: Any, gaps: Any) -> Any:
    """`array`, masked wherever `gaps` is true. That may be `None`."""
    return array if gaps is None or not gaps.any() else np.ma.array(array, mask=gaps)


def measured(array: Any, test: ValueTest) -> Any:
    """The numbers that the clause judges, in the shape of what `passing` gives."""
    with np.errstate(all="ignore"):
        return np.asarray(RULES[test.word].measured(OPERATIONS, array, test.numbers))


def passing(array: Any, test: ValueTest) -> Any:
    """An array of bools that are all true if `array` passes. This is the exact verdict."""
    with np.errstate(all="ignore"):
        return np.asarray(_filled(RULES[test.word].passing(OPERATIONS, array, test.numbers), True))


def passes(array: Any, test: ValueTest) -> bool:
    """Whether `array` passes. Where its extremes show that, no temporary array is made."""
    rule = RULES[test.word]
    if rule.uses_extremes and array.dtype.kind != "c" and array.size:
        least, greatest = _least(array, None).item(), _greatest(array, None).item()
        if rule.passes_between(least, greatest, test.numbers):
            return True
    return bool(passing(array, test).all())


class NumPy(Backend):
    name = "numpy"

    def describe(self, value: Any) -> Facts | None:
        if not isinstance(value, (np.ndarray, np.generic)):
            return None
        return Facts(value, self, self.name, dtype_name(value.dtype), value.shape, CPU)

    def fast_access(self, value: Any) -> FastAccess | None:
        return FastAccess(device=None, contiguous=AttributePath("flags.c_contiguous"))

    def dtype_of(self, value: Any) -> str | None:
        return dtype_name(value) if isinstance(value, np.dtype) else None

    def has_property(self, value: Any, word: str) -> bool:
        return bool(value.flags.c_contiguous) if word == "contiguous" else word == "detached"

    def screen(self, tests: Sequence[tuple[Any, ValueTest]]) -> bool:
        for value, test in tests:
            rule = RULES[test.word]
            array = self.to_numpy(value, not rule.elementwise)
            if not passes(with_gaps(array, self.gaps(value)) if rule.skips_gaps else array, test):
                return False
        return True

    def to_numpy(self, value: Any, dense: bool = False) -> Any:
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            value = value.filled(0) if dense else value.compressed()
        return native(np.asarray(value))

    def gaps(self, value: Any) -> Any:
        return np.ma.getmaskarray(value) if _is_masked(value) else None


backend = NumPy()
