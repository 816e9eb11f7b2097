"""Finding where a step indexes an array, and the indices as the code gave them."""

from __future__ import annotations

from collections.abc import Iterator

import jax.numpy as jnp
from jax.lax import GatherScatterMode

from tensor_contracts.backends.jax.watch.graph import REARRANGING, Operation, Value

# Beside these and `x[i]`, the functions of JAX, and `jax.lax`, clamp an index by design.
_TAKE_A_MODE = ("take", "take_along_axis", "get")


def as_given(index: Value) -> Value:
    """`index` before JAX has reshaped it, and added the size to the negative ones."""
    while True:
        if index.made_by in REARRANGING and index.inputs[0].is_a(jnp.integer):
            index = index.inputs[0]
        elif _counts_from_the_end(index):
            index = index.inputs[1]
        else:
            return index


def _counts_from_the_end(index: Value) -> bool:
    if index.made_by != "select_n" or len(index.inputs) != 3:
        return False
    test, kept, shifted = index.inputs
    is_test = test.made_by == "lt" and test.inputs[1].number == 0
    return is_test and shifted.made_by == "add" and _are_one(kept, test.inputs[0])


def _are_one(one: Value, other: Value) -> bool:
    return one is other or (one.number is not None and one.number == other.number)


def indices_of(operation: Operation) -> Iterator[tuple[Value, int]]:
    """Each index by which `operation` picks single rows, with the axis that it picks from."""
    if operation.name == "dynamic_slice":
        starts = operation.inputs[1:]
        axes = list(range(len(starts)))
    elif operation.name == "gather":
        axes = list(operation.params["dimension_numbers"].start_index_map)
        joined = operation.inputs[1]
        is_joined = joined.made_by == "concatenate" and len(axes) > 1
        starts = joined.inputs if is_joined else [joined]
    else:
        return
    for start, axis in zip(starts, axes, strict=True) if len(starts) == len(axes) else ():
        if operation.params["slice_sizes"][axis] == 1:
            yield as_given(start), int(axis)


def must_be_in_range(operation: Operation) -> bool:
    """Whether the code has indexed an array here, and said nothing of an index out of range."""
    origin = operation.origin
    if operation.name not in ("gather", "dynamic_slice") or origin.caller == "optax":
        return False
    function = origin.function.strip("_")
    if function not in _TAKE_A_MODE or operation.name != "gather":
        return function in ("getitem", "rewriting_take")  # of a tracer, and of a constant
    mode, filling = operation.params["mode"], operation.params["fill_value"]
    is_filled = mode == GatherScatterMode.FILL_OR_DROP and not _is_default(filling, operation)
    return not (is_filled or mode == GatherScatterMode.CLIP)


def _is_default(filling: object, operation: Operation) -> bool:
    table = operation.inputs[0]
    if table.is_a(jnp.integer):
        limits = jnp.iinfo(table.atom.aval.dtype)  # type: ignore[no-untyped-call]
        return filling in (None, limits.min or limits.max)
    return filling is None or filling != filling
