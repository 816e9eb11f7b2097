"""Keeping `torch.compile` and AutoGraph out of the code that checks. No framework is imported."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_unshielded: list[CodeType] = []

SOURCE_COMPILERS = ("numba", "triton", "taichi", "warp")
"""The packages whose decorators read a function's code or its source, and so take no wrapper."""
SCRIPT_COMPILER = "torch.jit.script"
"""A decorator that takes a wrapper, and compiles the function without it."""

Sourceless: Any = getattr(dataclasses, "_HAS_DEFAULT_FACTORY_CLASS", object)
"""The base of whatever a wrapper reaches through its closure while Dynamo traces it.

For a method of an object that is made in compiled code, Dynamo knows no path to the closure. It
then refuses any object in it, but for instances of this empty class.
"""


def compiling() -> bool:
    """Whether Dynamo is tracing this very call."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def cheapest_compiling() -> Callable[[], bool]:
    """`compiling`, or PyTorch's own function if that is loaded."""
    torch = sys.modules.get("torch")
    return compiling if torch is None else torch.compiler.is_dynamo_compiling


def is_compiled(function: object) -> bool:
    """Whether `function` is what `torch.compile` gave, and so has Dynamo's marks on it."""
    return hasattr(function, "_torchdynamo_orig_callable")


def symbolic_int() -> type | None:
    """The class of the sizes that `torch.export` passes in place of an `int`, if it is loaded."""
    return getattr(sys.modules.get("torch"), "SymInt", None)


def machinery(function: F) -> F:
    """Mark an entry into our own code, which neither AutoGraph nor Dynamo is to compile.

    Dynamo still traces it where compiled code calls it. It no longer takes it up as a frame of
    its own, which it would do wherever a graph break leaves a wrapper to run as plain Python.
    """
    function.autograph_info__ = None  # type: ignore[attr-defined]
    _unshielded.append(function.__code__)
    shield()
    return function


def shield() -> None:
    """Apply the marks of `machinery` to Dynamo, once PyTorch is loaded."""
    if _unshielded and hasattr(sys.modules.get("torch"), "compiler"):
        from tensor_contracts.backends.torch import private

        while _unshielded:
            private.never_compile(_unshielded.pop())


def run_uncompiled(code: CodeType) -> None:
    """Have Dynamo run `code` as it is, and still compile what it calls."""
    if "torch" in sys.modules:
        from tensor_contracts.backends.torch import private

        private.never_compile(code, nor_callees=False)


machinery(compiling)


class _Outbox(threading.local):
    """While the matcher runs inside a Dynamo trace, the checks that traced code is to add."""

    checks: list[Any] | None = None
    compiler: Any = None  # the backend of `torch.compile` that the trace is for


outbox = _Outbox()
