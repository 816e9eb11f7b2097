"""The values that an input's elements are drawn from."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensor_contracts.enforce.clauses.clause import is_whole
from tensor_contracts.enforce.clauses.ranges import FLOAT_FORMATS, limits

_POOL = 4096


def pool(low: Any, high: Any, dtype: str, whole: bool, distinct: int = 0) -> Any:
    """Values from `low` to `high`, in order. If there is room, `distinct` of them differ."""
    if low == high and not whole:
        return np.array([low], float)
    room, count = max(2, distinct if whole else 0), max(_POOL, distinct)
    if not math.isfinite(low):
        low = 0 if high > (room if distinct else 0) else high - room
    if not math.isfinite(high):
        high = low + room
    if not whole:
        values = np.linspace(0.95 * low + 0.05 * high, 0.05 * low + 0.95 * high, count)
        return np.unique(_as_held(values, dtype)) if distinct else values
    least, most = _whole_limits(dtype)
    low, high = max(math.ceil(low), least), min(math.floor(high), most)
    inner = range(low, high + 1, max((high - low) // count, 1))
    ends = {n for n in (low, low + 1, high - 1, high) if low <= n <= high}
    return np.array(sorted({*inner, *ends}), np.int64)


def _whole_limits(dtype: str) -> tuple[int, int]:
    """The ends of the run of whole numbers that `dtype` holds exactly."""
    if is_whole(dtype):
        return limits(dtype)[0], min(limits(dtype)[1], 2**63 - 1)
    bits = FLOAT_FORMATS[dtype][0] if dtype in FLOAT_FORMATS else 53 if dtype == "float64" else 7
    return -(2**bits), 2**bits


def _as_held(values: Any, dtype: str) -> Any:
    """`values`, rounded to the precision of `dtype`."""
    if dtype not in FLOAT_FORMATS:
        return values
    fraction, exponent = np.frexp(values)
    bits = FLOAT_FORMATS[dtype][0]
    return np.ldexp(np.round(fraction * 2**bits), exponent - bits)
