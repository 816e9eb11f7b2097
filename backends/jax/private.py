"""JAX's undocumented behaviour. `tests/backends/test_private.py` pins it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tensor_contracts.backends.digest import Pending
from tensor_contracts.backends.jax import digests, failing_together
from tensor_contracts.backends.private_names import optional, required


def assert_sizes(truth: Any, message: str, sizes: list[Any]) -> None:
    """Have an exported function check `truth`, which rests on symbolic sizes, when it is called."""
    assertion = required("jax._src.export.shape_poly:shape_assertion")

    def stage(axis_context: Any, summarise: None, *operands: Any) -> None:
        assertion(*operands, error_message=message)

    _primitive().bind(
        truth, *sizes, fail=None, stage=stage, dropped=None, summarise=None, pending=None
    )


def assert_values(
    truth: Any,
    evidence: digests.Evidence,
    pending: Pending,
    fail: Callable[[Any], None],
    dropped: Callable[[], None],
) -> None:
    """Call `fail(digest)` when the graph finds `truth` false, or `dropped` if it is exported."""

    def stage(axis_context: Any, summarise: Any, truth: Any, *inputs: Any) -> None:
        digest = functools.partial(summarise, *inputs)
        if pending.fatal:
            failing_together.on_every_device(fail, digest, truth, axis_context, _effect())
        else:
            jax.lax.cond(truth, lambda: None, lambda: jax.debug.callback(fail, digest()))

    summarise, inputs = evidence
    _primitive().bind(
        truth,
        *inputs,
        fail=fail,
        stage=stage,
        dropped=dropped,
        summarise=summarise,
        pending=_ByIdentity(pending),
    )


class _ByIdentity:
    """A primitive's parameters must be hashable."""

    def __init__(self, value: Pending) -> None:
        self.value = value


@functools.cache
def _effect() -> Any:
    """What keeps a check from being pruned. An export takes it for JAX's own `FfiEffect`, since
    it can serialise no effect of ours, nor that of a callback or a shape assertion."""
    known = required("jax._src.ffi:FfiEffect")
    own = type("ContractEffect", (known,), {"__class__": property(lambda self: known)})
    required("jax._src.effects:remat_allowed_effects").add_type(own)
    required("jax._src.effects:custom_derivatives_allowed_effects").add_type(own)
    # Or else a gradient would drop the checks in a scan, as it takes the loop's body apart.
    if (kept := optional("jax._src.effects:partial_eval_kept_effects")) is not None:
        kept.add_type(own)
    return own()


@functools.cache
def _primitive() -> Primitive:
    """A check that takes its form when it is lowered: only then does JAX tell if it exports."""
    effect, primitive = _effect(), Primitive("contract")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *_, **__: ([], {effect}))

    def run(truth: Any, *inputs: Any, fail: Any, summarise: Any, **_: Any) -> list[Any]:
        if not truth:
            fail(summarise(*inputs))
        return []

    def lower(context: Any, *args: Any, stage: Any, dropped: Any, summarise: Any, **_: Any) -> Any:
        if dropped is not None and context.module_context.lowering_parameters.for_export:
            dropped()
            return []
        axes = context.module_context.axis_context
        return mlir.lower_fun(lambda *xs: stage(axes, summarise, *xs) or [], True)(context, *args)

    def batch(args: Any, axes: Any, summarise: Any, **params: Any) -> Any:
        mapped = digests.over_samples(summarise, axes[1:])
        return primitive.bind(jnp.all(args[0]), *args[1:], summarise=mapped, **params), []

    def differentiate(primals: Any, tangents: Any, **params: Any) -> Any:
        return primitive.bind(*primals, **params), []

    ad.primitive_jvps[primitive] = differentiate
    primitive.def_impl(run)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    return primitive
