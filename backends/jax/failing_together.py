"""Making a check fail on every device of a sharded JAX program, or on none.

A device that fails alone leaves the others waiting in their next collective, until XLA aborts the
process. So the devices agree on the verdict first, and each then raises the error.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractMesh, PartitionSpec

from tensor_contracts.backends.jax import digests

_BRANCHING = ("cond", "while")  # a scan has the same length on all devices


def on_every_device(
    fail: Callable[[Any], None], digest: Callable[[], Any], truth: Any, context: Any, effect: Any
) -> None:
    """Stage a call of `fail(digest())` where `truth` is false.

    `context` has the axes of what is being lowered, and `effect` marks the checks in it.
    """
    manual_axes = tuple(sorted(getattr(context, "manual_axes", ()), key=str))
    agree = bool(manual_axes) and _all_devices_reach_the_checks(effect)
    if agree:
        truth = jax.lax.pmin(truth.astype(jnp.int32), manual_axes) > 0
    # A check may have no digest, and XLA cannot partition a callback that has no operand.
    call_back: Callable[..., Any] = functools.partial(jax.debug.callback, lambda x, _: fail(x))
    mesh = _mesh_of(context)
    automatic_axes = set() if mesh is None else set(mesh.axis_names) - set(manual_axes)
    if automatic_axes:  # over which JAX would run a callback on the first device alone
        whole = PartitionSpec()
        call_back = jax.shard_map(
            call_back, mesh=mesh, in_specs=whole, out_specs=None, axis_names=automatic_axes
        )

    def report() -> None:
        found = digest()
        found = digests.first_failed(jax.lax.all_gather(found, manual_axes)) if agree else found
        call_back(found, truth)

    jax.lax.cond(truth, lambda: None, report)


def _mesh_of(context: Any) -> Any:
    """A mesh over all devices of the program, or `None` if it has just one."""
    if hasattr(context, "manual_axes"):
        return jax.sharding.get_abstract_mesh()
    if getattr(context, "num_devices", 1) == 1:
        return None
    current = jax.sharding.get_abstract_mesh()
    return AbstractMesh((context.num_devices,), ("contract",)) if current.empty else current


def _all_devices_reach_the_checks(effect: Any) -> bool:
    """Whether the `shard_map` being lowered has no check in a branch or a `while_loop`.

    Devices may take different branches, and a collective in one would hang a valid program. JAX
    tells a lowering rule nothing of the equations around it, so they are read from its frames.
    """
    frames = traceback.walk_stack(sys._getframe())
    around = [f.f_locals.get("eqn") for f, _ in frames if f.f_code.co_name == "jaxpr_subcomp"]
    maps = [one for one in around if one is not None and one.primitive.name == "shard_map"]
    return bool(maps) and not _has_check_in_branch(maps[-1], effect)


def _has_check_in_branch(equation: Any, effect: Any) -> bool:
    if effect not in equation.effects:
        return False
    inner = (one for jaxpr in jaxprs_in_params(equation.params) for one in jaxpr.eqns)
    return equation.primitive.name in _BRANCHING or any(
        _has_check_in_branch(one, effect) for one in inner
    )
