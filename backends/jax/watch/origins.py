"""Where an equation of a jaxpr came from, as its traceback and its name stack tell."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Hashable
from types import CodeType
from typing import Any, NamedTuple

from tensor_contracts.backends import user_frames
from tensor_contracts.backends.jax.watch import equations

_PACKAGES = ("jax", "flax", "equinox", "optax", "keras", "jaxtyping", "beartype", "chex")
_OURS = ("tensor_contracts", "tensor_contracts.backends")
# The parts of JAX that hold functions on arrays. The rest of it traces and transforms.
_ARRAY_FUNCTIONS = tuple(f"{os.sep}{part}{os.sep}" for part in ("numpy", "nn", "scipy", "image"))
_FORWARDERS = ("op", "meth", "__call__", "deferring_binary_op")  # from a method to a function


class Origin(NamedTuple):
    file: str = ""  # with `number`, the innermost line that is the user's
    number: int = 0
    call: Hashable = None  # of JAX, by other code. A gradient's equations share it.
    function: str = ""  # of JAX, that this call was to, as in "softmax" or "_take"
    caller: str = ""  # the package that made this call, or "" for the user
    loss: str = ""  # the loss of Optax that it is part of
    is_transposed: bool = False  # it belongs to a backward pass
    is_mapped: bool = False  # by vmap, which has given its arrays another axis
    is_inside_jax: bool = False  # it lies in a jitted function of JAX itself

    @property
    def line(self) -> str | None:
        return user_frames.show_line(self.file, self.number) if self.file else None


@functools.lru_cache(maxsize=4096)
def _package_of(file: str) -> str:
    """The framework that a file belongs to, "other" for Python's and ours, and else ""."""
    for name in (*_PACKAGES, *_OURS):
        folders = getattr(sys.modules.get(name), "__path__", ())
        if any(file.startswith(os.path.join(folder, "")) for folder in folders):
            return name if name in _PACKAGES else "other"
    return "other" if "site-packages" not in file and user_frames.is_library(file) else ""


def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def _in_frames(traceback: Any, outer: Origin) -> Origin:
    """What the frames tell. Those of a jaxpr within another may end where the outer one begins."""
    codes, offsets = traceback.raw_frames() if traceback else ((), ())
    found, has_left_jax = outer._replace(function=""), False
    for depth, (code, offset) in enumerate(zip(codes, offsets, strict=True)):
        file, name = code.co_filename, code.co_name
        package = _package_of(file)
        if package == "jax":
            is_on_arrays = any(part in file for part in _ARRAY_FUNCTIONS)
            if is_on_arrays and not has_left_jax and name not in _FORWARDERS:
                found = found._replace(function=name)
        elif package != "other":
            if not has_left_jax:
                has_left_jax = True
                found = found._replace(call=(id(code), *offsets[depth:]), caller=package)
            if package == "optax" and f"{os.sep}losses{os.sep}" in file:
                found = found._replace(loss=name)
            if not package:
                return found._replace(file=file, number=_line_at(code, offset))
    return found


def origin_of(equation: Any, outer: Origin) -> Origin:
    """`outer` is the origin of the equation whose jaxpr holds this one."""
    source = equation.source_info
    found = outer if outer.is_inside_jax else _in_frames(source.traceback, outer)
    transforms = [one.name for one in source.name_stack.stack if type(one).__name__ == "Transform"]
    found = found._replace(
        is_transposed=outer.is_transposed or "transpose" in transforms,
        is_mapped=outer.is_mapped or "vmap" in transforms,
    )
    if not found.is_inside_jax and is_function_of_jax(equation):
        return found._replace(
            is_inside_jax=True, function=found.function or equation.params["name"]
        )
    return found


def is_function_of_jax(equation: Any) -> bool:
    """Whether `equation` calls one of the functions that JAX itself has jitted."""
    if equation.primitive.name not in equations.JITS:
        return False
    source = equation.params["jaxpr"].jaxpr.debug_info.func_src_info or ""
    file = source.partition(" at ")[2]
    return _package_of(file) == "jax" and any(part in file for part in _ARRAY_FUNCTIONS)
