"""JAX's undocumented behaviour. `tests/backends/test_private.py` pins it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from tensor_contracts.backends.private_names import required


def assert_sizes(truth: Any, message: str, sizes: list[Any]) -> None:
    """Have an exported function check `truth`, which rests on symbolic sizes, when it is called."""
    required("jax._src.export.shape_poly:shape_assertion")(truth, *sizes, error_message=message)


def assert_values(truth: Any, fail: Callable[[], None], dropped: Callable[[], None]) -> None:
    """Call `fail` when the graph runs and `truth` is false, or `dropped` if it is exported."""
    _primitive().bind(truth, fail=fail, dropped=dropped)


@functools.cache
def _primitive() -> Primitive:
    # A bare callback would break jax.export, which cannot serialise one. Only the lowering knows
    # that it is for export, so the callback is made there.
    effect = required("jax._src.debugging:debug_effect")
    primitive = Primitive("contract_values")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda truth, **_: ([], {effect}))

    def run(truth: Any, *, fail: Callable[[], None], dropped: Callable[[], None]) -> list[Any]:
        if not truth:
            fail()
        return []

    def call_back(truth: Any, *, fail: Callable[[], None]) -> list[Any]:
        jax.lax.cond(truth, lambda: None, lambda: jax.debug.callback(fail))
        return []

    def lower(context: Any, truth: Any, *, fail: Any, dropped: Any) -> Any:
        if context.module_context.lowering_parameters.for_export:
            dropped()
            return []
        return mlir.lower_fun(call_back, multiple_results=True)(context, truth, fail=fail)

    def batch(args: Any, axes: Any, **params: Any) -> Any:
        return primitive.bind(jnp.all(args[0]), **params), []

    primitive.def_impl(run)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    return primitive
