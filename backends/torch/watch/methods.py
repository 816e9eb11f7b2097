"""A method of the model that is run in the place of its call, as a `training_step` is."""

from __future__ import annotations

import traceback

from torch import nn

from tensor_contracts.backends import fault_signs, user_frames
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.watch import Failure
from tensor_contracts.backends.torch.watch.attempts import attempt_in
from tensor_contracts.backends.torch.watch.probe import TorchProbe


def is_redirected(module: nn.Module) -> bool:
    """Under DDP and FSDP, Lightning turns a call of the module into its `training_step`."""
    return "lightning" in str(getattr(vars(module).get("forward"), "__module__", "")).split(".")[0]


def explain(error: Exception, probe: TorchProbe) -> None:
    """Report an operation that failed in such a method, between the calls of the layers."""
    frames, layers = list(traceback.walk_tb(error.__traceback__))[::-1], probe.layers
    if not is_device_error(error):
        try:
            probe.values.read_clauses()
        except AssertionError as found:
            raise found from error
    if not probe.listener.active or not fault_signs.is_about_tensors(error):
        return
    if any(frame.f_code is TorchProbe._call.__code__ for frame, _ in frames):
        return  # the probe has had its say on that call
    for frame, _ in frames:
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner in layers and not user_frames.is_framework(frame):
            layer, line = layers.describe(owner), user_frames.users_line(frames)
            failure = Failure(layer, error, str(error), line, attempt=attempt_in(frames))
            probe.listener.report(failure, probe.step)
            return
