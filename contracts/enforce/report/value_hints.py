"""Hints for a wrong dtype or wrong values. Each rule gives `None` unless it finds its evidence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensor_contracts.backends.digest import Digest
from tensor_contracts.backends.provenance import came_from_numpy
from tensor_contracts.enforce.clauses.bad_values import BadValues
from tensor_contracts.enforce.clauses.clause import ValueClause
from tensor_contracts.enforce.clauses.ranges import Range, in_ranges
from tensor_contracts.enforce.clauses.sums import ExpSums
from tensor_contracts.enforce.clauses.totals import Total
from tensor_contracts.enforce.clauses.whole import Whole
from tensor_contracts.enforce.clauses.within import Within
from tensor_contracts.enforce.report.hint_case import Case
from tensor_contracts.spec import dtypes

_LARGEST_PERCENTAGE = 100
_MAX_CLASSES = 1000  # more are a vocabulary, where the id one too high is a token that was added
_MAX_CLASSES_PER_LABEL_SEEN = 4
# How far a few operations may carry a value past a bound of 1. float64 is often cast from float32.
_ROUNDING = {"float64": 1e-6, "float32": 1e-5, "float16": 4e-3, "bfloat16": 2e-2}
_LEAST_TOLERANCE = 1e-6


def numpy_float64(case: Case) -> str | None:
    """The tensor, or another of the call, is float64 that came from NumPy."""
    allowed = case.spec.dtypes.names if case.spec.dtypes else frozenset()
    if case.facts.dtype != "float64" or case.facts.framework == "python":
        return None
    if "float32" not in allowed and "float32" not in case.violation.expected:
        return None
    # A result may have it from an argument. An argument has it from none of the others.
    sources = [seen.facts for seen, _, _ in case.others() if case.is_result]
    for facts in (case.facts, *sources):
        if facts and facts.dtype == "float64" and came_from_numpy(facts):
            return (
                "NumPy makes float64 by default, also of Python floats, and it spreads to what it "
                "meets. Cast to float32 where the array is made."
            )
    return None


def _bad_values(case: Case, clause: type[ValueClause]) -> BadValues | None:
    """The evidence, if the tensor holds real numbers and it broke this clause."""
    found = case.violation.evidence
    if isinstance(found, BadValues) and found.test.word == clause.word:
        return found if found.array.dtype.kind in "fiu" else None
    return None


def _size(digest: Digest) -> int:
    return math.prod(map(int, digest.shape))


def byte_range(case: Case) -> str | None:
    """The values as a whole are on the scale of bytes, and would pass when divided by 255."""
    found = _bad_values(case, Within)
    if found is None or found.array.size < 2:
        return None
    if found.digest and 2 * (found.digest.failed or 0) <= max(_size(found.digest), 2):
        return None
    array, ranges = found.array, found.test.numbers
    lows, highs = [one[0] or 0 for one in ranges], [one[2] for one in ranges]
    if None in highs or not ranges or (min(lows), max(highs)) != (0, 1):
        return None
    greatest = array.max().item()
    if not (_LARGEST_PERCENTAGE < greatest <= 255 and in_ranges(array / 255, ranges).all()):
        return None
    if case.spec.dtypes and case.spec.dtypes.names and not case.spec.dtypes.names & dtypes.FLOATS:
        if ((array > 0) & (array < 255)).any():
            return None  # dividing would give fractions, which the spec does not take
    # Otherwise a few are far too large, or 255 marks what is to be ignored in a mask of 0 and 1.
    small, large = ((array > 0) & (array <= 1)).sum(), (array > 1).sum()
    if small >= large or (small and not ((array > 1) & (array < 255)).any()):
        return None
    return f"The values of {case.path} look like 0..255. Did you mean to divide by 255?"


def counted_from_one(case: Case) -> str | None:
    """The labels run from 1 to one past the last class, and enough are seen to miss the 0."""
    found = _bad_values(case, Within)
    if found is None or case.facts.dtype not in dtypes.INTEGERS:
        return None
    array, ranges = found.array, found.test.numbers
    last = next((high for low, _, high, _ in ranges if low in (0, None) and high), None)
    if last is None or not 0 < last < _MAX_CLASSES:
        return None
    classes = last + 1
    labels = set(array[(array >= 0) & (array <= classes)].tolist())  # without an ignore label
    if not (array[~in_ranges(array, ranges)] == classes).all() or min(labels) != 1:
        return None
    if classes > _MAX_CLASSES_PER_LABEL_SEEN * (
        _size(found.digest) if found.digest else len(labels)
    ):
        return None
    return f"{case.path} has no 0 and ends one too high. Are the labels counted from 1?"


def coarse_totals(case: Case) -> str | None:
    """Each sum or norm misses by no more than half precision rounds, and no tolerance is given."""
    from tensor_contracts.backends.numpy import measured

    for clause in (one for one in case.spec.clauses if isinstance(one, Total)):
        found = _bad_values(case, type(clause))
        if found is None or clause.tolerance or case.facts.dtype not in ("float32", "float64"):
            continue
        total = found.test.numbers[0]
        totals = found.array if found.digest else measured(found.array, found.test)
        miss = float(abs(totals - total).max())
        tolerance = clause.tolerances["narrower"] * max(1, abs(total))
        # The tolerance leaves room for the worst case, which only the elements can vouch for.
        if miss <= (tolerance if _was_half_precision(found) else tolerance / 3):
            return (
                f"{case.path} misses by only {miss:.2g}. If it was computed in half precision and "
                f"then cast, as mixed precision does, add 'within {tolerance:g}' after the clause."
            )
    return None


def _was_half_precision(found: BadValues) -> bool:
    """Whether every element is a number that 16 bits can hold."""
    # float32 has 13 bits of precision more than float16, and 16 more than bfloat16.
    return not found.digest and not (found.array.astype("float32").view("uint32") % 2**13).any()


def rounded_past_a_bound(case: Case) -> str | None:
    """Every value at fault lies within rounding of a bound, and no tolerance is declared."""
    found = _bad_values(case, Within)
    if found is None or case.facts.dtype not in _ROUNDING:
        return None
    if any(isinstance(x, Whole) or getattr(x, "tolerance", None) for x in case.spec.clauses):
        return None
    ranges = found.test.numbers
    outside = found.array[~in_ranges(found.array, ranges)].astype(float)
    was_cast = case.facts.dtype == "float32" and _was_half_precision(found)
    # A round number, such as 256 or 5.0625, fits in 16 bits wherever it comes from.
    dtype = "bfloat16" if was_cast and (outside % 2**-5).all() else case.facts.dtype
    misses = _misses_by_rounding(outside, ranges, _ROUNDING[dtype])
    if not (outside.size and (misses < math.inf).all()):
        return None
    miss = float(misses.max())
    tolerance = 10.0 ** math.ceil(math.log10(max(2 * miss, _LEAST_TOLERANCE)))
    return (
        f"{case.path} misses by only {miss:.2g}, which looks like rounding. To allow that, add "
        f"'within {f'{tolerance:g}'.replace('e-0', 'e-')}' after the range."
    )


def _misses_by_rounding(values: Any, ranges: Sequence[Range], rounding: float) -> Any:
    """How far each value is from a bound; infinity if that is more than rounding, or is 0."""
    import numpy as np

    misses = np.full(values.shape, math.inf)
    for low, _, high, _ in ranges:
        scale = min(1, high - low) or 1
        for end in filter(math.isfinite, (low, high)):
            gap = abs(values - end)
            is_near = (gap > 0) & (gap <= rounding * max(abs(end), scale))
            misses = np.where(is_near, np.minimum(gap, misses), misses)
    return misses


def missing_logarithm(case: Case) -> str | None:
    """The values themselves have the sums that their exponentials should have."""
    found = _bad_values(case, ExpSums)
    if found is None or found.digest:
        return None
    array, (total, axis, tolerance) = found.array, found.test.numbers
    if not (
        array.size and (array >= 0).all() and (abs(array.sum(axis) - total) <= tolerance).all()
    ):
        return None
    return f"{case.path} holds probabilities, not their logarithms. Did you mean log_softmax?"


def blended_labels(case: Case) -> str | None:
    """Most of an image is whole, and its fractions lie between whole values, as at an edge."""
    found = _bad_values(case, Whole)
    if found is None or found.digest or sum(size > 2 for size in found.array.shape) < 2:
        return None
    fractions, wholes = found.array[found.bad], found.array[~found.bad]
    if fractions.size > wholes.size:
        return None
    if not wholes.min() < fractions.min() <= fractions.max() < wholes.max():
        return None
    return (
        f"The fractions of {case.path} lie between whole values. If it is a mask that was resized "
        "or rotated, use nearest-neighbour interpolation."
    )
