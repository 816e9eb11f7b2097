"""Whether a dtype is too narrow for the range that its spec declares.

A cast to such a dtype wraps or rounds a value into another that passes, so no element shows it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.enforce.clauses.ranges import FLOAT_FORMATS, Range, in_ranges, limits
from tensor_contracts.enforce.clauses.whole import Whole
from tensor_contracts.enforce.clauses.within import Within
from tensor_contracts.spec import dtypes
from tensor_contracts.spec.nodes import TensorSpec
from tensor_contracts.spec.value_clauses import Clause


def place_of(spec: TensorSpec, dtype: str) -> Hashable:
    """The key under which a declaration remembers that it has warned."""
    return "narrow", spec, dtype


def shortfall(spec: TensorSpec, clause: Clause, bounds: Sequence[Any], dtype: str) -> str | None:
    """What `dtype` cannot hold of the clause's range, in words; `None` if it holds it all."""
    if not isinstance(clause, Within):
        return None
    if dtype in dtypes.INTEGERS:
        least, greatest = limits(dtype)
        held, fate = f"holds only {least:,} to {greatest:,}", "wraps around"
    elif dtype in FLOAT_FORMATS and Whole() in spec.clauses:
        least, greatest = -(2 ** FLOAT_FORMATS[dtype][0]), 2 ** FLOAT_FORMATS[dtype][0]
        held, fate = f"holds every whole number only up to {greatest:,}", "may be rounded"
    elif dtype in FLOAT_FORMATS and _names_only(spec, dtype):
        least, greatest = -int(FLOAT_FORMATS[dtype][2]), int(FLOAT_FORMATS[dtype][2])
        held, fate = f"holds nothing beyond {greatest:g}", "overflows"
    else:
        return None
    known = [_as_far_as_known(bound) for bound in bounds]
    if least <= min(known) and max(known) <= greatest:
        return None
    ranges = clause.ranges(known)
    for one in ranges:
        for end in _whole_ends(one):
            is_point = one[0] == one[2]
            if not least <= end <= greatest and (
                not is_point or _matters(spec, end, ranges, dtype)
            ):
                return f"{dtype} {held}, so {end:,} {fate} in a cast"
    return None


def _names_only(spec: TensorSpec, dtype: str) -> bool:
    return spec.dtypes is not None and spec.dtypes.names == {dtype} and not spec.dtypes.like


def _as_far_as_known(bound: Any) -> Any:
    """A bound that only a graph knows has the size that is being traced, or else asks nothing."""
    if not isinstance(bound, Unknown):
        return bound
    shown = bound.backend.show_size(bound)
    return int(shown) if shown.isdecimal() else 0


def _whole_ends(one: Range) -> list[int]:
    """The greatest and the least whole number of a range, of those that it has."""
    low, low_open, high, high_open = one
    ends = []
    if math.isfinite(high):
        ends.append(math.ceil(high) - 1 if high_open else math.floor(high))
    if math.isfinite(low):
        ends.append(math.floor(low) + 1 if low_open else math.ceil(low))
    return [end for end in ends if in_ranges(end, [one])]


def _matters(spec: TensorSpec, point: int, ranges: list[Range], dtype: str) -> bool:
    """Whether to warn of a single value, such as an ignore label, that the dtype lacks.

    Where a spec takes several dtypes, this tensor may simply have no such value. That is only
    in doubt if the value would wrap into one that passes.
    """
    if _names_only(spec, dtype):
        return True
    if dtype not in dtypes.INTEGERS:
        return False
    least, greatest = limits(dtype)
    return bool(in_ranges((point - least) % (greatest - least + 1) + least, ranges))
