"""The layers of a Flax NNX model, for `tc.record`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from tensor_contracts.backends import class_patches
from tensor_contracts.backends.protocols.recording import Around


def is_model(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Module)


def entry_of(layer: Any) -> Callable[..., Any]:
    entry: Callable[..., Any] = type(layer).__call__
    return entry


def _named_layers(model: Any) -> dict[int, tuple[str, Any]]:
    found = sys.modules["flax.nnx"].iter_graph(model)
    return {id(x): (".".join(map(str, path)), x) for path, x in found if is_model(x)}


def _is_traced(model: Any) -> bool:
    leaves = jax.tree.leaves(sys.modules["flax.nnx"].state(model))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


@contextlib.contextmanager
def intercepted(model: Any, around: Around) -> Iterator[None]:
    layers = _named_layers(model)
    of_a_copy: dict[int, tuple[str, Any]] = {}

    def name_of(layer: Any) -> str | None:
        found = layers.get(id(layer)) or of_a_copy.get(id(layer))
        if found is not None:
            return found[0]
        # Under nnx.jit and nnx.grad a copy of the model runs, with traced weights.
        return "" if type(layer) is type(model) and _is_traced(layer) else None

    def knowing_copies(name: str, layer: Any, *call: Any) -> Any:
        if name or layer is model:
            return around(name, layer, *call)
        of_a_copy.update(_named_layers(layer))
        try:
            return around(name, layer, *call)
        finally:
            of_a_copy.clear()

    classes = {type(layer) for _, layer in layers.values() if callable(layer)}
    with class_patches.patched(classes, "__call__", name_of, knowing_copies):
        yield
