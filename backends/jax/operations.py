"""The operations that JAX supplies to value clauses."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

_reshard: Any = getattr(jax.sharding, "reshard", jax.device_put)  # older releases lack it


class _Operations:
    """The `value_tests.Operations` of JAX."""

    def is_finite(self, x: Any) -> Any:
        return jnp.isfinite(x)

    def like(self, x: Any, number: Any) -> Any:
        return number if isinstance(number, jax.Array) else x.dtype.type(number)

    def as_float(self, x: Any) -> Any:
        return x.astype(jnp.promote_types(x.dtype, jnp.float32))

    def floor(self, x: Any) -> Any:
        return jnp.floor(x)

    def exp(self, x: Any) -> Any:
        return jnp.exp(x)

    def squares(self, x: Any) -> Any:
        if x.dtype.itemsize < 4:  # JAX promotes no float of 8 bits
            x = x.astype(jnp.float32)
        return jnp.square(self.as_float(abs(x) if jnp.iscomplexobj(x) else x))

    def sum(self, x: Any, axis: int) -> Any:
        return x.sum(axis)

    def any(self, mask: Any, axis: int) -> Any:
        return mask.any(axis)

    def sort(self, x: Any, axis: int) -> Any:
        return jnp.sort(_unsplit(x, axis), axis)

    def flatten(self, x: Any, rank: int | None = None) -> Any:
        return _unsplit(x, *range(x.ndim)).reshape(x.size)

    def neighbours(self, x: Any, axis: int) -> tuple[Any, Any]:
        x, before = _unsplit(x, axis), (slice(None),) * (axis % x.ndim)
        return x[(*before, slice(-1))], x[(*before, slice(1, None))]

    def previous(self, x: Any, axis: int) -> Any:
        x, before = _unsplit(x, axis), (slice(None),) * (axis % x.ndim)
        return jnp.concatenate([x[(*before, slice(1))], x[(*before, slice(-1))]], axis)

    def is_first(self, x: Any, axis: int) -> Any:
        return jax.lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim) == 0


OPERATIONS = _Operations()


def _unsplit(x: Any, *axes: int) -> Any:
    """`x` with `axes` whole on each device. With explicit sharding, JAX sorts and cuts no other."""
    sharding = jax.typeof(x).sharding
    parts = list(sharding.spec)
    if not any(parts[axis] for axis in axes if parts):
        return x
    for axis in axes:
        parts[axis] = None
    whole = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec(*parts))
    return _reshard(x, whole)
