"""Running one equation of a jaxpr, and finding the jaxprs inside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal
from jax.sharding import PartitionSpec

JITS = ("jit", "pjit")  # older releases have the second name
REMATS = ("remat2", "checkpoint")
_CALLS = {
    **dict.fromkeys((*JITS, *REMATS), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "custom_vjp_call_jaxpr": "fun_jaxpr",
}


def called_by(equation: Any) -> Any:
    """The jaxpr that `equation` runs exactly once on its operands, or `None`."""
    return equation.params.get(_CALLS.get(equation.primitive.name))


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether it is closed or not."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def read(values: Mapping[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def split(items: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    """The `first` items, the `second` that follow, and the rest."""
    return list(items[:first]), list(items[first : first + second]), list(items[first + second :])


def at_its_line(equation: Any) -> Any:
    """A context whose operations have the line and the name of `equation`, as in a profile."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    return source_info_util.user_context(equation.source_info.traceback, name_stack=names)


def run(equation: Any, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    params = primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # older releases
    with at_its_line(equation), equation.ctx.manager:
        results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def in_shards(params: Any, body: Callable[[Sequence[Any]], tuple[list[Any], Any]]) -> Any:
    """The `shard_map` that has those parameters, around a `body` that gives more than its results.

    Each array of the rest gets a first axis, with a row for each shard.
    """
    mesh = params["mesh"]
    manual = params.get("newly_manual_axes") or params["manual_axes"]  # the older name
    per_shard = PartitionSpec(tuple(name for name in mesh.axis_names if name in manual))

    def on_one_shard(*shards: Any) -> tuple[list[Any], Any]:
        results, rest = body(shards)
        return results, jax.tree.map(lambda array: array[None], rest)

    return jax.shard_map(
        on_one_shard,
        mesh=mesh,
        in_specs=tuple(params["in_specs"]),
        out_specs=(list(params["out_specs"]), per_shard),
        axis_names=set(manual),
        check_vma=params["check_vma"],
    )
