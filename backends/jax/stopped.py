"""Why a weight has no gradient. In JAX, code freezes one by putting it behind `stop_gradient`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tensor_contracts.backends.protocols.backward import Forward, Stop

_OPEN = 2  # beside the members of `Stop`, which are less

_Paths = dict[int, int]
"""By the number of each source that a value is computed from, the most open path from there."""


def stops_in(forward: Forward, weights: Sequence[Any], inputs: Sequence[Any]) -> list[Stop | None]:
    """For each weight and input, what stops every path from it to the outputs, if anything."""
    jaxpr = jax.make_jaxpr(forward)(list(weights), list(inputs)).jaxpr
    found = _merged(_follow(jaxpr, [{number: _OPEN} for number in range(len(jaxpr.invars))]))
    ends = (found.get(number, _OPEN) for number in range(len(weights) + len(inputs)))
    return [None if end == _OPEN else Stop(end) for end in ends]


def _follow(jaxpr: Any, arguments: list[_Paths]) -> list[_Paths]:
    """The paths to each result of `jaxpr`, given those to each of its arguments."""
    known = dict(zip(map(id, jaxpr.invars), arguments, strict=True))
    for equation in jaxpr.eqns:
        results = _through(equation, [known.get(id(one), {}) for one in equation.invars])
        known.update(zip(map(id, equation.outvars), results, strict=True))
    return [known.get(id(one), {}) for one in jaxpr.outvars]


def _through(equation: Any, operands: list[_Paths]) -> list[_Paths]:
    name, paths, count = equation.primitive.name, _merged(operands), len(equation.outvars)
    is_alone = len(paths) == 1
    if name == "stop_gradient":
        return [_stopped(paths, Stop.FROZEN if is_alone else Stop.DOUBTFUL)]
    parts = equation.params.get("branches") or equation.params.values()
    bodies = [getattr(one, "jaxpr", one) for one in parts if hasattr(one, "eqns")]
    # A branch takes all but the first operand, which chooses it.
    skipped = int(name == "cond")
    if bodies and name != "while" and all(len(x.invars) + skipped == len(operands) for x in bodies):
        results = [_follow(body, operands[skipped:]) for body in bodies]
        if name != "scan" and all(len(one) == count for one in results):
            return [_merged([*one, *operands[:skipped]]) for one in zip(*results, strict=True)]
        # In a loop, what one result holds may reach any other in a later round.
        return [_merged([one for each in results for one in each])] * count
    is_discrete = not any(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in _arrays(equation))
    # An array that is only compared, or cast to integers, may be a mask or a table of indices.
    return [_stopped(paths, Stop.DOUBTFUL) if is_alone and is_discrete else paths] * count


def _arrays(equation: Any) -> list[Any]:
    return [one for one in equation.outvars if hasattr(one.aval, "dtype")]


def _stopped(paths: _Paths, stop: Stop) -> _Paths:
    return {source: min(path, stop) for source, path in paths.items()}


def _merged(several: Sequence[_Paths]) -> _Paths:
    merged: _Paths = {}
    for paths in several:
        merged |= {source: max(path, merged.get(source, 0)) for source, path in paths.items()}
    return merged
