"""Elements that satisfy the value clauses of a spec."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor_contracts.backends.numpy import index_along, passing
from tensor_contracts.enforce.clauses.clause import ValueClause, is_whole
from tensor_contracts.enforce.clauses.registry import as_value_clause
from tensor_contracts.enforce.clauses.unique import Unique
from tensor_contracts.enforce.clauses.whole import Whole
from tensor_contracts.enforce.clauses.within import Within
from tensor_contracts.spec.nodes import TensorSpec
from tensor_contracts.spec.sizes import Operation, Size
from tensor_contracts.spec.value_clauses import Clause
from tensor_contracts.training.verify.pools import pool

FILLS = ("mixed", "zeros", "ones")
"""For integers and flags that no clause bounds. Which of them a body can take is not declared."""

_ROUNDS = 200

_Bounded = tuple[ValueClause, Sequence[Any]]
"""A clause and the values of its bounds."""


class Infeasible(Exception):
    """No input can be made. The text says why."""


def elements(
    shape: tuple[int, ...],
    dtype: str,
    clauses: Sequence[tuple[Clause, list[Any]]],
    random: np.random.Generator,
    fill: str,
    skewed: bool = False,
    unpadded: bool = False,
) -> Any:
    """An array for `dtype`. Each clause comes with its bounds, `None` for one not yet known.

    A `skewed` array has another mean than the usual one. An `unpadded` one has ids from the middle
    of their range, and where it has but two values to choose from, only the one that `fill` names.
    """
    if dtype == "string":
        return np.full(shape, "a")
    given = [(as_value_clause(clause), bounds) for clause, bounds in clauses]
    whole = is_whole(dtype) or dtype == "key" or any(isinstance(x, Whole) for x, _ in given)
    unique = [x.axis for x, _ in given if isinstance(x, Unique) and x.fits_rank(len(shape))]
    bounded = [(clause, clause.guess_bounds(bounds)) for clause, bounds in given]
    ranges = [(clause, bounds) for clause, bounds in bounded if clause.ranges_to_draw(bounds)]
    if unique and 0 not in shape:
        array = _distinct(shape, dtype, whole, ranges, unique, random)
    elif ranges and unpadded and (ids := _unlike_padding(dtype, whole, ranges, fill)).size:
        array = random.choice(ids, shape)
    elif ranges:
        array = _within(shape, dtype, whole, ranges, random, skewed)
    elif whole:
        array = _flags(shape, fill, random)
    else:  # positive and below 1, which suits a logarithm, a root and a probability
        array = 0.05 + 0.9 * random.random(shape) ** (1 + skewed)
    return np.asarray(_made_to_pass(array, bounded, whole, random) if np.size(array) else array)


def _made_to_pass(
    array: Any, clauses: list[_Bounded], whole: bool, random: np.random.Generator
) -> Any:
    """`array` as each clause changes it. Two clauses may undo each other, so they take turns."""
    usable = [
        (clause, bounds)
        for clause, bounds in clauses
        if None not in bounds and clause.fits_rank(np.ndim(array))
    ]
    for turn in range(_ROUNDS):
        changes = 0
        for clause, bounds in usable:
            drawn = np.asarray(array)
            array = clause.make_pass(drawn, bounds, whole, random)
            changes += array is not drawn
        if changes < 2 and (turn or len(usable) < 2):
            break
    return array


def _flags(shape: tuple[int, ...], fill: str, random: np.random.Generator) -> Any:
    if fill != "mixed":
        return np.full(shape, int(fill == "ones"))
    array = np.asarray(random.integers(2, size=shape))
    if shape and array.size:  # so that a mask hides neither all of a row nor none of it
        array[..., -1], array[..., 0] = 0, 1
    return array


def _pools(dtype: str, whole: bool, ranges: list[_Bounded], distinct: int = 0) -> list[Any]:
    """For each range, values that every one of the clauses takes."""
    tests = [clause.test(bounds, dtype, None) for clause, bounds in ranges]
    pools = []
    for clause, bounds in ranges:
        for low, high in clause.ranges_to_draw(bounds):
            values = pool(low, high, dtype, whole, distinct)
            for test in filter(None, tests):
                values = values[passing(values, test)]
            pools += [values] if values.size else []
    if not pools:
        kind = "whole " if whole and not is_whole(dtype) else ""
        wanted = " and ".join(str(clause) for clause, _ in ranges)
        raise Infeasible(f"no {kind}{dtype} value is {wanted}")
    return pools


def _unlike_padding(dtype: str, whole: bool, ranges: list[_Bounded], fill: str) -> Any:
    """The ids that are far from both ends, or one of two flags. Empty for other numbers."""
    values = np.unique(np.concatenate(_pools(dtype, whole, ranges)))
    if len(values) <= 2:
        return values[-1:] if fill == "ones" else values[:1]
    margin = max(len(values) // 4, 1)
    return values[margin:-margin] if whole else values[:0]


def _within(
    shape: tuple[int, ...],
    dtype: str,
    whole: bool,
    ranges: list[_Bounded],
    random: np.random.Generator,
    skewed: bool,
) -> Any:
    pools = _pools(dtype, whole, ranges)
    main, *others = sorted(pools, key=len, reverse=True)
    if len(main) == 1:
        main, others = np.concatenate(pools), []
    array = np.asarray(main[(random.random(shape) ** (1 + skewed) * len(main)).astype(int)])
    flat = array.reshape(-1)
    # An index that is off by one shows only at an end of its range.
    ends = [main[-1], main[0]] if whole and not skewed else []
    flat[: len(ends)] = ends[: flat.size]
    for i, other in enumerate(others):  # such as an ignore label, which no row may be full of
        if shape and shape[-1] > i + 1 and flat.size:
            flat[-1 - i] = other[0]
    return array


def _distinct(
    shape: tuple[int, ...],
    dtype: str,
    whole: bool,
    ranges: list[_Bounded],
    axes: list[int | None],
    random: np.random.Generator,
) -> Any:
    """An array in which no value repeats along any of `axes`. `None` is the whole of it."""
    count = max(math.prod(shape) if axis is None else shape[axis] for axis in axes)
    unbounded = [pool(0, count - 1 if whole else 1, dtype, whole, count)]
    pools = _pools(dtype, whole, ranges, count) if ranges else unbounded
    values = random.permutation(np.unique(np.concatenate(pools)))
    if len(values) < count:
        raise Infeasible(
            f"{count:,} {dtype} values cannot all be unique, as only {len(values):,} fit"
        )
    if None in axes:
        return values[:count].reshape(shape)
    # Each row begins anywhere in `values`. Every step along one of `axes` takes the next value.
    along = {axis % len(shape) for axis in axes if axis is not None}
    starts = random.integers(
        len(values), size=[1 if i in along else n for i, n in enumerate(shape)]
    )
    return values[sum((index_along(shape, axis) for axis in along), starts) % len(values)]


def size_conditions(spec: TensorSpec) -> list[Operation]:
    """The comparisons that sizes must satisfy for elements to be made."""
    conditions = [one for clause in spec.clauses for one in clause.size_conditions()]
    names = spec.dtypes.names if spec.dtypes else frozenset()
    if spec.many_at is not None or not (
        Whole() in spec.clauses or (names and all(map(is_whole, names)))
    ):
        return conditions
    ranges = [
        x.intervals[0] for x in spec.clauses if isinstance(x, Within) and len(x.intervals) == 1
    ]
    for clause in (one for one in spec.clauses if isinstance(one, Unique)):
        count: Size = 1
        for axis in clause.axes_spanned(len(spec.axes)):
            count = Operation("*", count, spec.axes[axis].size or 1)
        for low, low_open, high, high_open in ranges:  # a row needs a value for each element
            needed = Operation("+", count, low_open + high_open - 1)
            conditions.append(Operation("<=", needed, Operation("-", high, low)))
    return conditions


def partly_changed(
    array: Any,
    other: Any,
    axis: int,
    kept: range,
    dtype: str,
    clauses: Sequence[tuple[Clause, list[Any]]],
) -> Any:
    """`array` with other values at all but the `kept` positions of `axis`; `None` if none pass.

    They are those of `other` if the clauses allow that. Else they keep an order, or change places.
    """
    order = np.arange(array.shape[axis])
    moved = np.delete(order, kept)
    order[moved] = np.roll(moved, 1)
    is_kept = np.isin(index_along(array.shape, axis), kept)
    known = [(as_value_clause(clause), bounds) for clause, bounds in clauses if None not in bounds]
    usable = [one for one in known if one[0].applies_to(dtype) and one[0].fits_rank(array.ndim)]
    tests = [clause.test(bounds, dtype, array.ndim) for clause, bounds in usable]
    for rest in (
        other,
        np.maximum(array, other),
        np.minimum(array, other),
        array.take(order, axis),
    ):
        mixed = np.where(is_kept, array, rest)
        if all(passing(mixed, test).all() for test in tests if test is not None):
            if rest is other or (mixed != array).any():
                return mixed
    return None
