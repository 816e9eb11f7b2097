"""Keeping gradients whole where a stand-in takes the place of a graph's tensor."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.tensorflow import private


def feeds(tensor: Any, others: Sequence[Any]) -> bool:
    """Whether one of `others` was computed from `tensor`, and so may be differentiated by it."""
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return False
    ends = (one for one in others if one is not tensor and tf.is_symbolic_tensor(one))
    waiting, seen = [one.op for one in ends if one.graph is tensor.graph], set()
    while waiting:
        op = waiting.pop()
        if op not in seen and not private.is_older(op, tensor.op):
            seen.add(op)
            if any(source is tensor for source in op.inputs):
                return True
            waiting += (source.op for source in op.inputs)
    return False


@contextlib.contextmanager
def on_paused_tapes() -> Iterator[None]:
    """Record on the callers' tapes whose block has ended, and whose gradient is yet to be asked."""
    frames = traceback.walk_stack(sys._getframe())
    values = (value for frame, _ in frames for value in tuple(frame.f_locals.values()))
    tapes = {id(one): one for one in values if issubclass(type(one), tf.GradientTape)}
    with contextlib.ExitStack() as stack:
        for tape in filter(private.is_paused, tapes.values()):
            stack.enter_context(tape)
        yield
