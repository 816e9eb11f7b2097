"""One backward pass of the target, and what it shows of each weight and input."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.backends.protocols.backward import Backward, Stop
from tensor_contracts.backends.registry import describe, dry_run_of
from tensor_contracts.enforce.match import container_access
from tensor_contracts.enforce.match.places import Seen
from tensor_contracts.enforce.settings import configure
from tensor_contracts.observe.walk import walk
from tensor_contracts.spec import dtypes
from tensor_contracts.training.verify.inputs import Inputs
from tensor_contracts.training.verify.trials import Call, Runner

ABSENT, FROZEN, STOPPED, ZERO, FINITE, NOT_FINITE = range(6)
"""What a gradient can be. Of several passes, the greatest counts.

`FROZEN` and `STOPPED` are absent too, but by the code's intent: surely, or perhaps.
"""

_WITHOUT_A_GRADIENT = {None: ABSENT, Stop.FROZEN: FROZEN, Stop.DOUBTFUL: STOPPED}
_PARAMETERS = re.compile(r"(\w+_)?(params?|parameters|variables|weights)|theta|p|w", re.I)


class Source(NamedTuple):
    """A tensor that is differentiated. For a weight, `model` names what holds it."""

    name: str
    model: str | None = None


class Gradients(NamedTuple):
    """What one backward pass has shown."""

    states: dict[Source, int]
    unseen: list[str]  # what could not be looked into, and why


def inputs_to_differentiate(runner: Runner, inputs: Inputs) -> list[Seen]:
    """The floats among `inputs`, but for those that hold whole numbers, as labels and masks do."""
    found: dict[str, Seen] = {}
    for seen in runner.match(inputs.arguments).seen:
        facts, is_made = seen.facts, seen.place.root in inputs.arguments
        if not (is_made and facts and facts.framework == runner.dry_run.name):
            continue
        is_float = facts.dtype in dtypes.GROUPS["inexact"]
        if is_float and "detached" not in getattr(seen.node, "properties", ()):
            if (facts.backend.to_numpy(facts.value).real % 1).any():
                found[str(seen.place)] = seen
    return list(found.values())


def differentiate(
    runner: Runner, inputs: Inputs, left_out: Collection[str], called: Any, call: Call
) -> Gradients:
    """Run `call` and its backward pass. The inputs that are `left_out` get no gradient."""
    own = runner.dry_run.backward
    assert own is not None
    models, nests = _models(runner, called), _nests(runner)
    weights = _weights(own, models, nests)
    rows = [
        one for one in inputs_to_differentiate(runner, inputs) if str(one.place) not in left_out
    ]
    unseen: list[str] = []

    def forward(new_weights: Sequence[Any], new_inputs: Sequence[Any]) -> list[Any]:
        stand_ins = dict(zip(map(id, weights.values()), new_weights, strict=True))
        arguments = inputs.arguments | {
            k: own.rebuilt(nest, stand_ins) for k, nest in nests.items()
        }
        for (root, trail, *_), new in zip((one.place for one in rows), new_inputs, strict=True):
            arguments[root] = container_access.substitute(arguments[root], trail, new, None)
        with contextlib.ExitStack() as lent:
            for backward in dict.fromkeys(one.backward for one in models):
                its_own = [one.value for one in models if one.backward is backward]
                lent.enter_context(backward.lending(its_own, stand_ins))
            tensors, unentered = walk(call(arguments), numbers=False)
            losses = [x for one in models if one.name for x in one.backward.added_losses(one.value)]
        unseen.extend(f"in return{leaf.path}: {leaf.why}" for leaf in unentered)
        return [
            facts.value
            for _, facts in (*tensors, *walk(losses, numbers=False).tensors)
            if facts.dtype in dtypes.GROUPS["inexact"] and facts.framework == runner.dry_run.name
        ]

    tensors = list(weights.values()), [one.value for one in rows]
    sources = [*weights, *map(functools.partial(_source_of, bool(weights)), rows)]
    states = dict(zip(sources, map(_state_of, own.gradients(forward, *tensors)), strict=True))
    # A model of a library on top of the framework has that library's way to freeze a weight.
    others = {None, *(one.name for one in models if one.backward is not own)}
    if unreached := [x for x in sources if states[x] == ABSENT and x.model not in others]:
        with configure(mode="off"):  # the call has been checked, and is now only looked at
            stops = dict(zip(sources, own.stops(forward, *tensors), strict=True))
        states |= {one: _WITHOUT_A_GRADIENT[stops[one]] for one in unreached}
    if not any(one.model for one in sources) and any(map(own.hides_weights, runner.target.reached)):
        unseen.append("for the weights: they were not found. Pass them by functools.partial")
    return Gradients(states, unseen)


class _Model(NamedTuple):
    value: Any
    backward: Backward
    name: str  # empty if the target only refers to it, and is not meant to train it


def _models(runner: Runner, called: Any) -> list[_Model]:
    """Every model within reach. The weights of the target's own class are the ones that count."""
    target = runner.target
    # A model that makes its weights in its first call has a copy called in its place.
    is_copy = called is not target.callable
    owner = (called.__self__ if inspect.ismethod(called) else called) if is_copy else target.owner
    names = {id(value): name for name, value in target.fixed.items()} | {id(owner): "self"}
    others = [one for one in (*target.reached, called) if one is not target.owner]
    models: list[_Model] = []
    for value in {id(one): one for one in (owner, *others)}.values():
        if (backward := _backward_of_model(runner, value)) is not None:
            is_foreign = bool(models) and models[0].value is owner
            name = names.get(id(value), "" if is_foreign else type(value).__name__)
            repeats = sum(one.name.partition("#")[0] == name for one in models)
            name += f"#{repeats + 1}" if name and repeats else ""
            models.append(_Model(value, backward, name))
    return models


def _backward_of_model(runner: Runner, value: Any) -> Backward | None:
    """What knows the weights of `value`, if that is a model in the target's framework."""
    dry_run = dry_run_of(value) or runner.dry_run
    backward = dry_run.backward if dry_run.name == runner.dry_run.name else None
    return backward if backward is not None and backward.is_model(value) else None


def _nests(runner: Runner) -> dict[str, Any]:
    """The arguments of a partial that are named as a function's parameters are."""
    return {
        name: value
        for name, value in runner.target.fixed.items()
        if _PARAMETERS.fullmatch(name) and _backward_of_model(runner, value) is None
    }


def _weights(own: Backward, models: list[_Model], nests: dict[str, Any]) -> dict[Source, Any]:
    """The trainable weights. One that several holders share is listed once."""
    holders = [*models, *(_Model(nest, own, name) for name, nest in nests.items())]
    weights: dict[Source, Any] = {}
    listed: set[int] = set()
    for holder, backward, name in holders:
        for path, weight in backward.weights(holder) if name else ():
            source = Source(f"{name}{path}".removeprefix("self."), name)
            if source in weights:
                source = source._replace(name=f"{source.name}#{len(weights) + 1}")
            if id(weight) not in listed:
                listed.add(id(weight))
                weights[source] = weight
    return weights


def _source_of(has_weights: bool, row: Seen) -> Source:
    """A function that holds no weights may take them as an argument."""
    is_weight = not has_weights and _PARAMETERS.fullmatch(row.place.root) and row.place.trail
    return Source(str(row.place), row.place.root if is_weight else None)


def _state_of(gradient: Any) -> int:
    facts = None if gradient is None else describe(gradient)
    if facts is None:
        return ABSENT
    array = facts.backend.to_numpy(gradient)
    return NOT_FINITE if not np.isfinite(array).all() else FINITE if array.any() else ZERO
