"""Finding the layer behind an error that an operation raised, or behind a reshape that was seen."""

from __future__ import annotations

import re
import traceback
from types import FrameType

import torch
from torch import nn

from tensor_contracts.backends import fault_signs, user_frames
from tensor_contracts.backends.protocols.watch import Cut, Failure, NonFinite
from tensor_contracts.backends.torch.watch import internals
from tensor_contracts.backends.torch.watch.attempts import attempt_in
from tensor_contracts.backends.torch.watch.calls import Call
from tensor_contracts.backends.torch.watch.layers import Layers
from tensor_contracts.backends.torch.watch.replay import Replay, replay
from tensor_contracts.backends.torch.watch.rows import Rows
from tensor_contracts.backends.torch.watch.trace import NeedsOtherRanks

_SIZES_DIFFER = re.compile(r"must match|doesn't match|does not match|is invalid for input")


def _replay_alone(call: Call, layers: Layers, values: bool) -> Replay | None:
    """The forward pass again, or `None` if this rank cannot run it on its own."""
    try:
        return None if layers.sharded else replay(call, layers, values)
    except NeedsOtherRanks:
        return None


def _innermost_first(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def locate_cut(call: Call, layers: Layers) -> Cut | None:
    """The layer and the line of a reshape that only the autograd graph has shown."""
    again = _replay_alone(call, layers, values=False)
    return None if again is None else again.rows.cut_of(again.outputs)


def explain_error(
    error: Exception, call: Call, layers: Layers, rows: Rows | None, fatal: bool
) -> Failure | NonFinite | None:
    """The finding behind an error that `call` raised, or `None` if it is none of ours.

    `rows` is what observed the call. It is run again only if the finding is `fatal`.
    """
    if fatal and fault_signs.is_about_values(error):
        again = _replay_alone(call, layers, values=True)
        if again and again.error and again.trace.latest:
            return again.trace.latest
    if not fault_signs.is_about_tensors(error):
        return _going_on(error, layers)
    # A compiler tells no layer, and raises errors of its own for code that runs well without it.
    compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    if compiler and not fatal:
        return None
    observed = rows is not None and rows.saw_all
    shown, cut = error, rows.cut_at_failure if rows else None
    attempt, short = attempt_in(_innermost_first(error)), None
    # DataParallel raises the error of its threads anew, without their frames.
    if fatal and (call.moved_to is not None or not observed or _SIZES_DIFFER.search(str(error))):
        again = _replay_alone(call, layers, values=False)
        if again and again.error and fault_signs.is_about_tensors(again.error):
            if compiler or str(again.error) in str(error) or not _in_a_layer(error, call, layers):
                shown, cut = again.error, again.rows.cut_at_failure
                attempt, short = attempt_in(_innermost_first(shown)), again.slices.at_failure
        elif compiler and again:
            return None
    frames = _innermost_first(shown)
    calls = (one for one in internals.calls_in(frames) if one[0] in layers)
    module, args, kwargs = next(calls, (call.module, call.args, call.kwargs))
    layer = layers.describe(module, args, kwargs)
    strays = {}
    if fault_signs.is_about_devices(shown):
        homes = {one.device for one in module.parameters()} or call.devices
        if homes & call.devices or not call.devices:  # or else the input is what lies apart
            found = layers.left_behind(module, homes) or layers.left_behind(call.module, homes)
            strays = {name: tensor for _, name, tensor in found}
    line = user_frames.users_line(frames)
    return Failure(layer, error, str(shown), line, cut, strays, False, attempt, short)


def _going_on(error: BaseException, layers: Layers) -> Failure | None:
    """For an error that is not to be replaced, the layer and the operation that raised it."""
    if not isinstance(error, Exception) or isinstance(error, (AssertionError, Warning)):
        return None
    frames = _innermost_first(error)
    attempt = attempt_in(frames)
    inside = next((one for one in internals.calls_in(frames) if one[0] in layers), None)
    layer = layers.describe(*inside) if inside else layers.describe(layers.model)
    line = user_frames.users_line(frames)
    return Failure(
        layer, error, str(error), line, outside=inside is None, attempt=attempt, goes_on=True
    )


def _in_a_layer(error: BaseException, call: Call, layers: Layers) -> bool:
    """Whether the traceback shows a layer of the module that was called."""
    modules = (module for module, _, _ in internals.calls_in(_innermost_first(error)))
    return any(module in layers and module is not call.module for module in modules)


def explain_later_error(
    error: BaseException, last: tuple[nn.Module, set[torch.device]] | None, layers: Layers
) -> Failure | None:
    """The finding behind an error that was raised outside the model's calls.

    `last` is the module that was called last, if any, and the devices of its inputs. For a clash of
    devices, the finding has the tensor that may be behind it.
    """
    strays = layers.left_behind(*last) if last and fault_signs.is_about_devices(error) else []
    if not strays:
        return _going_on(error, layers)
    frames = _innermost_first(error)
    line, attempt = user_frames.users_line(frames), attempt_in(frames)
    named = {name: tensor for _, name, tensor in strays}
    layer = layers.describe(strays[0][0])
    return Failure(layer, error, str(error), line, None, named, True, attempt)
