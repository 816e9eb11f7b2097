"""Finding out which library is using one of our objects.

Libraries that rebuild or shard a loader tell its parts nothing. The stack is the only place where
a sampler or a checked dataset can learn of it.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tensor_contracts.backends.user_frames import is_ours, module_of


def calling_package() -> str:
    """The top-level package of the nearest code on the stack that is not ours."""
    return module_of(_calling_frame()).partition(".")[0]


def calling_objects(*modules: str) -> Iterator[Any]:
    """The `self` of each running method whose module's name ends in one of `modules`.

    The innermost comes first.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if module_of(frame).endswith(modules) and frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def is_adding_in_place() -> bool:
    """Whether the nearest code on the stack that is not ours is evaluating a `+=`."""
    step = _running_step(_calling_frame())
    return step is not None and (step.opname == "INPLACE_ADD" or step.argrepr == "+=")


def is_indexing() -> bool:
    """Whether the code that asks a dataset for a sample is evaluating `dataset[key]`.

    If not, it may be a loop over a dataset that has no `__iter__`, which ends at an `IndexError`.
    """
    frame = sys._getframe(1)
    while frame.f_back is not None and (is_ours(frame) or frame.f_code.co_name == "__getitem__"):
        frame = frame.f_back
    step = _running_step(frame)
    is_fetching = frame.f_code.co_name in ("__getitems__", "fetch")
    return is_fetching or step is None or step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"


def _running_step(frame: FrameType) -> dis.Instruction | None:
    """The instruction that `frame` is at. Python may point to the cache that follows it."""
    begun = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    return begun[-1] if begun else None


def _calling_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and is_ours(frame):
        frame = frame.f_back
    return frame
