"""Dry runs in JAX, which has no state to keep."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from tensor_contracts.backends.stage import Stage


class Jax(Stage):
    name = "jax"
    integer = "int32"
    takes_dict_subclasses = False

    def tensor(self, array: Any, dtype: str, device: Any) -> Any:
        if dtype == "key":
            return jax.random.split(jax.random.key(0), array.shape)
        made = jnp.asarray(array, jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))
        if device is None:
            return made
        return jax.device_put(made, jax.devices(device.kind)[device.number or 0])

    def finish(self, result: Any) -> None:
        jax.block_until_ready(result)
        jax.effects_barrier()


stage = Jax()
