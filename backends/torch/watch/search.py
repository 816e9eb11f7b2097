"""Finding the layer at fault, once a cheap test has failed."""

from __future__ import annotations

import dataclasses
import math
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from tensor_contracts.backends import symptoms
from tensor_contracts.backends.findings import Failure, NonFinite
from tensor_contracts.backends.torch.watch import internals, ranks
from tensor_contracts.backends.torch.watch.layers import Layers
from tensor_contracts.backends.torch.watch.replay import Call, Replay, replay
from tensor_contracts.backends.torch.watch.trace import NeedsOtherRanks, bad_samples
from tensor_contracts.backends.torch.watch.values import (
    INFINITY,
    MINUS_INFINITY,
    NAMES,
    NAN,
    arguments_of,
    level_of,
    read,
)


def replay_alone(call: Call, layers: Layers, values: bool) -> Replay | None:
    """The forward pass again, or `None` if this rank cannot run it on its own."""
    try:
        return None if layers.sharded else replay(call, layers, values)
    except NeedsOtherRanks:
        return None


def explain_error(error: Exception, call: Call, layers: Layers) -> Failure | NonFinite | None:
    """The finding behind an error that `call` raised, or `None` if it is none of ours."""
    if symptoms.is_about_values(error):
        again = replay_alone(call, layers, values=True)
        if again and again.error and again.trace.latest:
            return again.trace.latest
    # A compiler tells no layer, and raises errors of its own for code that runs well without it.
    compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    if not symptoms.is_about_tensors(error):
        return None
    again = replay_alone(call, layers, values=False)
    shown, cut = error, None
    if again and again.error and symptoms.is_about_tensors(again.error):
        shown, cut = again.error, again.trace.cut_of(again.trace.last_operands)
    elif compiler and again:
        return None
    frames = list(traceback.walk_tb(shown.__traceback__))[::-1]
    calls = (one for one in internals.calls_in(frames) if one[0] in layers)
    module, args, kwargs = next(calls, (call.module, call.args, call.kwargs))
    layer = layers.describe(module, args, kwargs)
    strays = {}
    if symptoms.is_about_devices(shown):
        homes = {one.device for one in module.parameters()} or call.devices
        found = layers.left_behind(module, homes) or layers.left_behind(call.module, homes)
        strays = {name: tensor for _, name, tensor in found}
    return Failure(layer, error, str(shown), symptoms.users_line(frames), cut, strays)


def explain_later_error(
    error: BaseException, module: nn.Module, devices: set[torch.device], layers: Layers
) -> Failure | None:
    """For a clash of devices after `module` has returned, the tensor that may be behind it."""
    strays = layers.left_behind(module, devices) if symptoms.is_about_devices(error) else []
    if not strays:
        return None
    line = symptoms.users_line(list(traceback.walk_tb(error.__traceback__))[::-1])
    named = {name: tensor for _, name, tensor in strays}
    return Failure(layers.describe(strays[0][0]), error, str(error), line, None, named, True)


def _seeds(call: Call) -> dict[int, float]:
    """For each output that got a gradient, the greatest size in it."""
    extremes = {position: read(pair) for position, pair in call.arrived.items()}
    return {position: max(high, -low) for position, (low, high) in extremes.items()}


def _in_the_input(call: Call, layers: Layers) -> NonFinite | None:
    layer = layers.describe(call.module, call.args, call.kwargs)
    for name, tensor in layer.inputs.items():
        level = level_of(tensor) if isinstance(tensor, torch.Tensor) else 0
        if level > MINUS_INFINITY:
            samples = bad_samples(tensor, level)
            return NonFinite(layer, "input", NAMES[level], "output", name, None, samples)
    return None


def _of_the_input(found: NonFinite, call: Call) -> NonFinite:
    """`found`, without what it takes for granted: that the input is data, with a sample a row."""
    given = arguments_of(call.args, call.kwargs)
    if any(tensor.grad_fn is not None and level_of(tensor) > MINUS_INFINITY for tensor in given):
        return dataclasses.replace(found, source="between", samples=())
    packed = any(isinstance(one, PackedSequence) for one in (*call.args, *call.kwargs.values()))
    if packed or not all(getattr(one, "batch_first", True) for one in call.module.modules()):
        return dataclasses.replace(found, samples=())
    return found


def _in_the_backward(again: Replay) -> NonFinite | None:
    gradients = [leaf.grad for leaf in again.leaves if leaf.grad is not None]
    if gradients:
        return again.trace.origin_of(gradients, MINUS_INFINITY)
    # FSDP's gradients have passed through collectives, which the trace cannot follow.
    made = (one.finding for one in again.trace.made if one.finding.source == "backward")
    return next(made, None)


class Search:
    """For the NaN or infinity in the output of `spoiled`, or in the gradients of `parameters`."""

    def __init__(
        self,
        layers: Layers,
        calls: Sequence[Call],
        spoiled: tuple[Call, int] | None,
        parameters: Sequence[Any],
    ) -> None:
        self._layers, self._calls, self._parameters = layers, calls, parameters
        self._spoiled = spoiled[0] if spoiled else None
        self._level = spoiled[1] if spoiled else level_of(parameters[-1].grad)

    def run(self, occasion: str, together: bool) -> NonFinite:
        """`together` allows a replay in step with the other ranks, which spoils the gradients."""
        try:
            if self._layers.sharded:
                raise NeedsOtherRanks
            found = self._replayed(alone=True)
        except NeedsOtherRanks:
            joint = together and ranks.all_arrive(f"{occasion}/{len(self._calls)}")
            found = self._replayed(alone=False) if joint else None
        found = found or self._unreplayed()
        if self._spoiled is None:
            found = dataclasses.replace(found, seen_in="gradient")
        elif found.source == "input":
            found = _of_the_input(found, self._spoiled)
        if self._spoiled is not None or found.source != "unknown":
            where = f"in {found.layer.name or found.layer.kind}"
            ranks.confess(occasion, "in its input" if found.source == "input" else where)
        elif peer := ranks.confession(occasion):
            model = self._layers.describe(self._layers.model)
            return NonFinite(model, "peer", found.value, "gradient", peer)
        return found

    def _replayed(self, alone: bool) -> NonFinite | None:
        found = None
        # The last call's backward pass runs first, and spoils those of the calls that fed it.
        for call in [self._spoiled] if alone and self._spoiled else reversed(self._calls):
            seeds = _seeds(call)
            sound = {position: size for position, size in seeds.items() if math.isfinite(size)}
            if not alone:
                again = replay(
                    call, self._layers, True, {k: sound.get(k, 1.0) for k in seeds}, False
                )
            elif self._spoiled or sound:
                again = replay(call, self._layers, True, None if self._spoiled else sound)
            else:
                continue
            if call is self._spoiled:
                found = again.trace.origin_of(again.outputs, INFINITY)
            elif self._spoiled is None and found is None:
                found = _in_the_backward(again)
            if found and alone:
                break
        return found

    def _unreplayed(self) -> NonFinite:
        layers, value = self._layers, NAMES[self._level]
        if self._spoiled is not None:
            call = self._spoiled
            layer = layers.describe(call.module, call.args, call.kwargs)
            return _in_the_input(call, layers) or NonFinite(layer, "unknown", value, "output")
        for call in reversed(self._calls):
            sizes = [size for size in _seeds(call).values() if not math.isfinite(size)]
            if sizes:
                value = NAMES[NAN if math.isnan(sizes[0]) else INFINITY]
                layer = layers.describe(call.module, call.args, call.kwargs)
                return NonFinite(layer, "loss", value, "gradient")
        layer = layers.describe(layers.owner_of(self._parameters[-1]))
        return NonFinite(layer, "unknown", value, "gradient")
