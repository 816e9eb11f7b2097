"""Ranges of numbers, and what becomes of one in a dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.enforce.clauses.clause import is_whole

Range: TypeAlias = tuple[Any, bool, Any, bool]
"""The low end and whether it is open, then the high end. One that excludes nothing is `None`."""

# Bits of precision, the exponent of the smallest step, and the largest finite value.
FLOAT_FORMATS = {
    "float16": (11, -24, 65504.0),
    "bfloat16": (8, -133, 3.3895313892515355e38),
    "float32": (24, -149, 3.4028234663852886e38),
}


def fitted(declared: Range, dtype: str) -> Range | None:
    """The range with ends that `dtype` can hold; `None` if it has no value of that dtype."""
    fit = _whole_end if is_whole(dtype) else _float_end
    first, last = fit(declared[0], declared[1], -1, dtype), fit(declared[2], declared[3], 1, dtype)
    return None if first is None or last is None else (*first, *last)


def in_ranges(x: Any, ranges: Sequence[Range]) -> Any:
    """Element by element, whether `x` lies in one of `ranges`. NaN lies in none."""
    mask = None
    for one in ranges:
        mask = in_range(x, one) if mask is None else mask | in_range(x, one)
    return (x < x) if mask is None else mask


def in_range(x: Any, one: Range) -> Any:
    """Element by element, whether `x` lies in `one`."""
    low, low_open, high, high_open = one
    if high is None:
        return x == x if low is None else x > low if low_open else x >= low
    below = x < high if high_open else x <= high
    return below if low is None else (x > low if low_open else x >= low) & below


@functools.cache
def limits(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of a dtype of whole numbers."""
    if dtype == "bool":
        return 0, 1
    bits = int(dtype.rpartition("t")[2])
    return (0, 2**bits - 1) if dtype[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _whole_end(bound: Any, is_open: bool, side: int, dtype: str) -> tuple[Any, bool] | None:
    """An end of a range of integers, which no dtype overflows on; `None` if it admits nothing."""
    if isinstance(bound, Unknown):
        return bound, is_open
    if bound != bound:
        return None
    least, greatest = sorted(side * limit for limit in limits(dtype))
    outward = side * bound
    if math.isfinite(outward):
        outward = math.ceil(outward) - 1 if is_open else math.floor(outward)
    if outward < least:
        return None
    return None if outward >= greatest else side * outward, False


def _float_end(bound: Any, is_open: bool, side: int, dtype: str) -> tuple[Any, bool] | None:
    """An end as the dtype holds it, so that a float32 0.1 lies in `[0, 0.1]`."""
    if isinstance(bound, Unknown):
        return bound, is_open
    if bound != bound:
        return None
    held = float(bound)
    if dtype in FLOAT_FORMATS and math.isfinite(held):
        bits, smallest, largest = FLOAT_FORMATS[dtype]
        step = math.ldexp(1.0, max(math.frexp(held)[1] - bits, smallest))
        held = max(-largest, min(largest, round(held / step) * step))
    return held, is_open and side * held >= side * bound
