"""The backward pass of a dry run in JAX: of functions, and of NNX and Equinox modules."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensor_contracts.backends import numpy
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.jax.stopped import stops_in
from tensor_contracts.backends.protocols.backward import (
    Backward,
    Forward,
    StandIns,
    Stop,
    direction,
)

_NNX_NODES = ("Module", "Rngs", "Metric")


def _is_of(value: Any, package: str, *classes: str) -> bool:
    module = sys.modules.get(package)
    return isinstance(value, tuple(getattr(module, name, ()) for name in classes))


class Jax(Backward):
    def is_model(self, value: Any) -> bool:
        if type(value) is dict:  # the variables of Flax linen
            return isinstance(value.get("params"), Mapping)
        return _is_of(value, "flax.nnx", *_NNX_NODES) or _is_of(value, "equinox", "Module")

    def hides_weights(self, value: Any) -> bool:
        return _is_of(value, "flax.linen", "Module")

    def weights(self, holder: Any) -> list[tuple[str, Any]]:
        if _is_of(holder, "flax.nnx", *_NNX_NODES):
            nnx = sys.modules["flax.nnx"]
            found = jax.tree.leaves_with_path(nnx.state(holder, nnx.Param))
            named = [(f".{_dotted(path).removesuffix('.value')}", x) for path, x in found]
        elif isinstance(holder, Mapping) and "params" in holder:
            named = [(f"['params']{path}", x) for path, x in self.weights(holder["params"])]
        else:
            found = jax.tree.leaves_with_path(holder, _is_state)
            named = [(jax.tree_util.keystr(path), x) for path, x in found]
        arrays = [(path, x) for path, x in named if isinstance(x, (jax.Array, np.ndarray))]
        return [(path, x) for path, x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]

    def gradients(
        self, forward: Forward, weights: Sequence[Any], inputs: Sequence[Any]
    ) -> list[Any]:
        outputs, pull_back = jax.vjp(forward, list(weights), list(inputs))
        factors = [
            jnp.asarray(direction(numpy.native(np.asarray(one)), i), one.dtype)
            for i, one in enumerate(outputs)
        ]
        found = jax.tree.leaves(pull_back(factors))
        is_reached = _depend_on_the_argument(pull_back, factors)
        return [one if reached else None for one, reached in zip(found, is_reached, strict=True)]

    def stops(
        self, forward: Forward, weights: Sequence[Any], inputs: Sequence[Any]
    ) -> list[Stop | None]:
        try:
            return stops_in(forward, weights, inputs)
        except Exception as error:  # as where Python branches on a value, which a trace lacks
            if is_device_error(error):
                raise
            return [Stop.DOUBTFUL] * (len(weights) + len(inputs))

    @contextlib.contextmanager
    def lending(self, models: Sequence[Any], stand_ins: StandIns) -> Iterator[None]:
        """Each module gets the attributes of a copy, since code may reach it by any reference."""
        own = [
            (_contents(one), _contents(self.rebuilt(one, stand_ins)))
            for one in filter(self.is_model, models)
        ]
        before = [(attributes, dict(attributes)) for attributes, _ in own]
        try:
            for attributes, lent in own:
                attributes.update(lent)
            # A jitted function has kept the weights that it closes over, as constants.
            with jax.disable_jit() if models else contextlib.nullcontext():
                yield
        finally:
            for attributes, kept in before:
                attributes.update(kept)

    def rebuilt(self, nest: Any, stand_ins: StandIns) -> Any:
        def swapped(tree: Any) -> Any:
            return jax.tree.map(lambda leaf: stand_ins.get(id(leaf), leaf), tree)

        if not _is_of(nest, "flax.nnx", *_NNX_NODES):
            return swapped(nest)
        nnx = sys.modules["flax.nnx"]
        return nnx.merge(nnx.graphdef(nest), swapped(nnx.state(nest)))


def _contents(model: Any) -> dict[str, Any]:
    return model if type(model) is dict else vars(model)


def _is_state(value: Any) -> bool:
    """Whether `value` holds the statistics of an Equinox layer, which are not trained."""
    return _is_of(value, "equinox.nn", "State", "StateIndex")


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _depend_on_the_argument(function: Callable[[Any], Any], argument: Any) -> list[bool]:
    """For each leaf of the result. JAX gives zeros alike for no gradient and for one that is 0."""
    jaxpr = jax.make_jaxpr(lambda x: function(x))(argument).jaxpr
    dependent = set(map(id, jaxpr.invars))
    for equation in jaxpr.eqns:
        if not dependent.isdisjoint(map(id, equation.invars)):
            dependent.update(map(id, equation.outvars))
    return [id(one) in dependent for one in jaxpr.outvars]


backward = Jax()
