"""Computing the `Digest` of an array that fails a value clause."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tensor_contracts.backends.digest import Digest
from tensor_contracts.backends.jax.operations import OPERATIONS
from tensor_contracts.backends.value_tests import RULES, Numbers


class Evidence(NamedTuple):
    """`summarise(*inputs)` gives a digest, or `None`. A check that passes need not call it."""

    summarise: Callable[..., Digest | None]
    inputs: Sequence[Any]


NONE = Evidence(lambda: None, ())


def widened(x: Any, word: str) -> Any:
    """`x` in a dtype that the clause can compare."""
    return x.astype(jnp.float32) if RULES[word].needs_order and x.dtype.itemsize < 4 else x


def evidence(word: str, x: Any, numbers: Numbers, bounds: Sequence[Any]) -> Evidence:
    """For the clause `word` on `x`. `bounds` are those that only the running graph knows."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return NONE
    leaves, structure = jax.tree.flatten(numbers)
    traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    fixed = [None if i in traced else leaf for i, leaf in enumerate(leaves)]

    def summarise(x: Any, *rest: Any) -> Digest | None:
        filled = dict(enumerate(fixed)) | dict(zip(traced, rest, strict=False))
        numbers = jax.tree.unflatten(structure, filled.values())
        return _digest(word, widened(x, word), numbers, rest[len(traced) :])

    inputs = [x, *(leaves[i] for i in traced), *bounds]
    return Evidence(summarise, [jax.lax.stop_gradient(one) for one in inputs])


def _digest(word: str, x: Any, numbers: Numbers, bounds: tuple[Any, ...]) -> Digest | None:
    rule = RULES[word]
    values = rule.measured(OPERATIONS, x, numbers)
    if values is None or not values.size:
        return None
    bad = ~rule.passing(OPERATIONS, x, numbers)
    values = values.astype(jnp.float32) if values.dtype.itemsize < 4 else values
    # Neither a reshape nor an index, since an array with explicit sharding may refuse those.
    is_first, position = bad, []
    for axis, size in enumerate(bad.shape):
        index = jax.lax.broadcasted_iota(jnp.int32, bad.shape, axis)
        position.append(jnp.where(is_first, index, size).min())
        is_first = is_first & (index == position[-1])
    least, greatest = values.min(), values.max()
    if jnp.issubdtype(values.dtype, jnp.floating):
        least = jnp.where(jnp.isnan(values), math.inf, values).min()
        greatest = jnp.where(jnp.isnan(values), -math.inf, values).max()
    value = jnp.where(is_first, values, 0).sum(dtype=values.dtype)
    shape = tuple(map(jnp.int32, bad.shape))
    return Digest(bad.sum(), tuple(position), value, least, greatest, shape, bounds)


def first_failed(digests: Any) -> Any:
    """Of digests that are stacked on a first axis, the first that tells of a failure."""
    if digests is None:
        return None
    failed = digests.failed > 0
    is_first = failed & (jnp.cumsum(failed) == 1)
    return jax.tree.map(lambda x: jnp.where(is_first, x, 0).sum(dtype=x.dtype), digests)


def over_samples(summarise: Callable[..., Any], axes: Sequence[int | None]) -> Callable[..., Any]:
    """`summarise` for inputs that `vmap` has given these axes."""
    if all(axis is None for axis in axes):
        return summarise
    return lambda *inputs: first_failed(jax.vmap(summarise, tuple(axes))(*inputs))
