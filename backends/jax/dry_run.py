"""Dry runs in JAX. Its arrays are immutable, so an NNX model keeps its state in attributes."""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp

from tensor_contracts.backends.jax.backward import backward
from tensor_contracts.backends.protocols.verify import DryRun, Undo


def _is_of_nnx(value: Any, *classes: str) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return isinstance(value, tuple(getattr(nnx, name, ()) for name in classes))


class Jax(DryRun):
    name = "jax"
    backward = backward
    integer = "int32"
    takes_dict_subclasses = False

    def tensor(self, array: Any, dtype: str, device: Any) -> Any:
        if dtype == "key":
            return jax.random.split(jax.random.key(0), array.shape)
        made = jnp.asarray(array, jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))
        if device is None:
            return made
        if isinstance(device.number, tuple):  # JAX moves an uncommitted array to sharded weights
            return made
        return jax.device_put(made, jax.devices(device.kind)[device.number or 0])

    def raw_key_size(self) -> int | None:
        return int(jax.random.key_data(jax.random.key(0)).size)

    def holds_state(self, value: Any) -> bool:
        return _is_of_nnx(value, "Module", "Optimizer", "Metric", "Rngs", "RngStream", "Variable")

    def snapshot(self, value: Any) -> Undo | None:
        mutable_array: Any = getattr(jax, "Ref", ())  # from JAX 0.7 on
        if not isinstance(value, mutable_array):
            return None
        before = value[...]
        return lambda: value.__setitem__(..., before)

    def is_sealed(self, value: Any) -> bool:
        return type(value).__module__.partition(".")[0] in ("jax", "jaxlib")

    def calm(self, holder: Any, wholly: bool) -> None:
        if wholly and _is_of_nnx(holder, "Module"):
            holder.eval()

    def has_a_mode(self, holder: Any) -> bool:
        return _is_of_nnx(holder, "Module")

    def finish(self, result: Any) -> None:
        jax.block_until_ready(result)
        jax.effects_barrier()


dry_run = Jax()
