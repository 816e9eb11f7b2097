"""The numbers that a watched step computes beside its work, and how they travel.

Each reading is a row of 32-bit words: whether it has something to tell, and then its numbers. All
rows leave the step as one vector, so that one read brings them.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensor_contracts.backends.jax.watch.graph import Operation
from tensor_contracts.backends.jax.watch.inspection import Question
from tensor_contracts.backends.protocols.flow import WHOLE_WITHIN, Summary

_SMALL = 4096  # elements
_MOST_IN_A_GROUP = 64


class Reading:
    """`measure(*arrays)` gives a flag and a tree of scalars, for arrays like those of `atoms`."""

    def __init__(self, measure: Callable[..., tuple[Any, Any]], atoms: Sequence[Any]) -> None:
        self._measure = measure
        like = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]
        leaves, self._structure = jax.tree.flatten(jax.eval_shape(measure, *like)[1])
        self._dtypes = [_at_least_a_word(leaf.dtype) for leaf in leaves]
        self.size = 1 + sum(dtype.itemsize // 4 for dtype in self._dtypes)

    def row(self, *arrays: Any) -> Any:
        flag, numbers = self._measure(*map(jnp.asarray, arrays))
        words = [
            jax.lax.bitcast_convert_type(jnp.asarray(number, dtype), jnp.uint32).reshape(-1)
            for number, dtype in zip(jax.tree.leaves(numbers), self._dtypes, strict=True)
        ]
        return jnp.concatenate([flag.astype(jnp.uint32)[None], *words])

    def empty_row(self) -> Any:
        return jnp.zeros(self.size, jnp.uint32)

    def numbers_in(self, row: Any) -> Any:
        leaves, start = [], 1
        for dtype in self._dtypes:
            leaves.append(np.frombuffer(row[start:].tobytes(), dtype, 1)[0])
            start += dtype.itemsize // 4
        return jax.tree.unflatten(self._structure, leaves)


def _at_least_a_word(dtype: Any) -> np.dtype[Any]:
    wider = np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32
    return np.dtype(dtype if dtype.itemsize >= 4 else wider)


def first_flagged(rows: Any) -> Any:
    """Of the rows that a loop or several shards gave, the first that has something to tell."""
    order = jax.lax.broadcasted_iota(jnp.int32, (len(rows), 1), 0)
    first = jnp.where(rows[:, :1] > 0, order, len(rows)).min(initial=len(rows))
    return jnp.where(order == first, rows, 0).sum(0, dtype=jnp.uint32)


def for_question(question: Question) -> Reading:
    """Its numbers are a `Summary`."""
    return Reading(functools.partial(_summary, question), [question.value.atom])


def _summary(question: Question, array: Any) -> tuple[Any, Summary]:
    x, allowed = array.astype(jnp.float32), question.allowed
    may_be_off = question.value.is_float and (allowed is None or allowed.only_whole)
    off_whole = jnp.abs(x - jnp.round(x)).max() if may_be_off else 0.0
    seen: Any = Summary(x.min(), x.max(), off_whole, float(x.size))  # type: ignore[arg-type]
    if question.axis is not None:
        sums = x.sum(question.axis)
        seen = seen._replace(least_sum=sums.min(), greatest_sum=sums.max())
    if allowed is None:
        return jnp.asarray(True), seen
    is_outside = (seen.least < float(allowed.low)) | (seen.greatest > float(allowed.high))
    return is_outside | (off_whole > WHOLE_WITHIN), seen


class ClauseReading(Reading):
    """For a contract's value clause. Its numbers are a `Digest`, or `None`."""

    def __init__(self, clause: Operation) -> None:
        summarise = clause.params["summarise"]
        self.pending = clause.params["pending"].value
        super().__init__(lambda truth, *xs: (~truth, summarise(*xs)), clause.equation.invars)

    def row(self, *arrays: Any) -> Any:
        digest_row = functools.partial(super().row, *arrays)
        if jax.sharding.get_abstract_mesh().manual_axes:  # the two rows would not vary alike
            return digest_row()
        return jax.lax.cond(arrays[0], self.empty_row, digest_row)


def any_is_not_finite(arrays: Sequence[tuple[Any, Any]]) -> Any:
    """A row of one word. Each array comes with what it was before the step, or with `None`.

    Small arrays of one type share a reduction, which saves kernels.
    """
    groups = collections.defaultdict(list)
    for position, (array, before) in enumerate(arrays):
        alike = (position // _MOST_IN_A_GROUP, jax.typeof(array))
        groups[alike if array.size <= _SMALL else position].append(_is_sound(array, before))
    sound = [functools.reduce(jnp.logical_and, masks).all() for masks in groups.values()]
    return (~jnp.stack(sound).all()).astype(jnp.uint32)[None]


def _is_sound(array: Any, before: Any) -> Any:
    """A mask of -inf that is kept among the weights, as Equinox has it, may stay what it is."""
    is_finite = jnp.isfinite(array.astype(jnp.float32) if array.dtype.itemsize < 2 else array)
    is_comparable = before is not None and jax.typeof(before) == jax.typeof(array)
    return is_finite | (array == before) if is_comparable else is_finite
