"""Size expressions: `3`, `b`, `2*d`, `{self.cfg.dim}`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

Step: TypeAlias = tuple[str, str | int]
"""One step of a `Read`: `("attribute", name)`, `("item", key)` or `("len", 0)`."""


class Read(NamedTuple):
    """A path into the call's arguments, and what is wanted of the value at its end."""

    use: str  # "size", "sizes", "dtype", "device", or one of `conditions.FLAG_USES`
    root: str
    steps: tuple[Step, ...] = ()

    def __str__(self) -> str:
        text = self.root
        for kind, key in self.steps:
            if kind == "len":
                text = f"len({text})"
            else:
                text += f".{key}" if kind == "attribute" else f"[{key!r}]"
        return text


class Operation(NamedTuple):
    """Arithmetic on two sizes, or in a `require` a comparison of them."""

    operator: str
    left: Size
    right: Size


Size: TypeAlias = int | float | str | Read | Operation
"""A string is a name, with its `?` if it has one. Floats occur only in bounds and `require`."""

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2, "**": 3}


def leaves(size: Size) -> Iterator[str | Read]:
    """The names and reads in `size`, repeats included."""
    if isinstance(size, Operation):
        yield from leaves(size.left)
        yield from leaves(size.right)
    elif isinstance(size, (str, Read)):
        yield size


def names_in(size: Size) -> list[str]:
    """The distinct names in `size`, in order."""
    return list(dict.fromkeys(leaf for leaf in leaves(size) if isinstance(leaf, str)))


def is_linear(size: Size, name: str) -> bool:
    """Whether `size` is `a*name + b` for some `a` and `b`, so that `name` can be solved for."""
    if not isinstance(size, Operation):
        return True
    sides = [side for side in (size.left, size.right) if name in leaves(side)]
    if size.operator in ("+", "-") or (size.operator == "*" and len(sides) < 2):
        return all(is_linear(side, name) for side in sides)
    return not sides


def show_size(size: Size, within: int = 0) -> str:
    """`size` as it would be written."""
    if isinstance(size, Read):
        return f"{{{size}}}"
    if not isinstance(size, Operation):
        return str(size)
    operator, left, right = size
    if operator in ("min", "max"):
        return f"{operator}({show_size(left)},{show_size(right)})"
    if operator not in _PRECEDENCE:
        return f"{show_size(left)} {operator} {show_size(right)}"
    level = _PRECEDENCE[operator]
    text = f"{show_size(left, level)}{operator}{show_size(right, level + 1)}"
    return f"({text})" if level < within else text
