"""Choosing the probe for what `watch` was given. This module is JAX's `Steps`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends.jax.watch.functions import FunctionProbe, is_step
from tensor_contracts.backends.jax.watch.nnx import NnxProbe

__all__ = ["CHECKS", "is_step", "probe_for"]

CHECKS = frozenset({"finite", "logits", "labels", "broadcast", "index"})


def probe_for(model: Any) -> Callable[..., Any]:
    if is_step(model):
        return FunctionProbe
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(model, nnx.Module):
        return NnxProbe
    raise TypeError(
        f"Of JAX, watch takes a Flax NNX model or a jitted step, not {type(model).__name__}. "
        "With Equinox or linen, write step = tc.watch(step), where step is under jax.jit or "
        "eqx.filter_jit."
    )
