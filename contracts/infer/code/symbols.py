"""Sizes and shapes as the source of a function implies them.

A symbolic size is a number, a symbol, or arithmetic on these. A symbol is text:

    "@3"             an axis of an argument
    "{self.width}"   what a spec would read
    "!4"             a size that the code decides, though it cannot be told how
    "~5"             a free size: limits or values decide it, so that no rule holds for it
    "?6"             a size of which nothing is known
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from tensor_contracts.backends.unknown import OPERATORS
from tensor_contracts.spec.sizes import Operation, Size, names_in

EXACTLY = "quotient"
"""The operator of a division that the code needs to leave no remainder."""


@dataclass(frozen=True)
class Shaped:
    """A tensor. It is not `sure` after code that may have changed its shape."""

    axes: tuple[Size, ...]
    sure: bool = True
    is_whole: bool = False  # whether it holds integers or bools
    channels_last: bool = False
    has_rank: bool = True  # if not, `axes` are only the last ones
    is_mask: bool = False  # whether it holds bools
    is_squeezed: bool = False  # whether its rank depends on which sizes are 1

    def with_axes(self, axes: Iterable[Size]) -> Shaped:
        return replace(self, axes=tuple(axes))

    def index(self, axis: Any, extra: int = 0) -> int:
        """Where an axis that the code names is. Raises `LookupError` if that cannot be told."""
        rank = len(self.axes) + extra
        if type(axis) is not int or not -rank <= axis < rank or (axis >= 0 and not self.has_rank):
            raise LookupError(axis)
        return axis % rank


@dataclass(frozen=True)
class Repeated:
    """Any number of like values, as `chunk` gives."""

    item: Any


class Evidence:
    """What the code has shown so far. A sequence of values is a list; an unknown one is `None`."""

    def __init__(self) -> None:
        self.names: dict[Size, str] = {}
        self.equalities: list[tuple[Size, Size]] = []
        self.apart: set[tuple[Size, Size]] = set()  # sizes that the code has no need to be equal
        self.fitted: list[tuple[Size, Size]] = []  # a size, and an axis of what is resized to it
        self.origins: dict[Size, Size] = {}  # what each free size was made from
        self.given_widths: set[Size] = set()  # that its layers give
        self.resizes = False  # whether it cuts, pads or resizes in a way that follows no rule
        self.collects = False  # whether it joins tensors that a loop has made
        self.selects = False  # whether values decide how many rows it keeps
        self._numbers = itertools.count()

    def unknown(self) -> str:
        return f"?{next(self._numbers)}"

    def decided(self) -> str:
        return f"!{next(self._numbers)}"

    def free(self, before: Size | None = None) -> str:
        """`before` is the size that the axis had until then."""
        symbol = f"~{next(self._numbers)}"
        if before is not None:
            self.origins[symbol] = self.origins.get(before, before)
        return symbol

    def keep_apart(self, sizes: Iterable[Size]) -> None:
        self.apart.update(itertools.permutations(sizes, 2))

    def name(self, size: Any, name: str) -> None:
        if isinstance(size, (str, Operation)) and not name.startswith("_"):
            self.names.setdefault(size, name)

    def equate(self, a: Any, b: Any) -> None:
        if is_size(a) and is_size(b) and a != b:
            self.equalities.append((a, b))

    def either(self, a: Any, b: Any) -> Any:
        """The value that is `a` after one branch and `b` after another."""
        if a == b:
            return a
        if isinstance(a, Shaped) and isinstance(b, Shaped):
            if len(a.axes) != len(b.axes) or a.has_rank != b.has_rank:
                return None
            axes = tuple(map(self._either_size, a.axes, b.axes))
            return replace(a, axes=axes, sure=a.sure and b.sure)
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            return list(map(self.either, a, b))
        known = b if a is None else a if b is None else None
        return replace(known, sure=False) if isinstance(known, Shaped) else None

    def _either_size(self, a: Size, b: Size) -> Size:
        if a == b:
            return a
        if is_free(a) or is_free(b):
            return self.free()
        if is_decided(a) or is_decided(b):
            return self.decided()
        is_known = not any(name[0] == "?" for size in (a, b) for name in names_in(size))
        return self.free() if is_known else self.unknown()


def is_size(value: Any) -> TypeGuard[Size]:
    return type(value) is int or isinstance(value, (str, Operation))


def is_read(size: Size) -> bool:
    return isinstance(size, str) and size[0] == "{"


def is_decided(size: Size) -> bool:
    return isinstance(size, str) and size[0] in "{!~"


def is_free(size: Size) -> bool:
    return any(name[0] == "~" for name in names_in(size))


def combine(operator: str, left: Size, right: Size) -> Size:
    """`left operator right`, simplified."""
    if type(left) is int and type(right) is int and (right or operator in "+-*"):
        return int(OPERATORS[operator](left, right))
    if operator == "*":
        return product([left, right])
    if operator in ("//", EXACTLY):
        return quotient([left], [right], operator)
    if right == 0:
        return left
    if operator == "+" and type(left) is int:
        return combine("+", right, left)
    if isinstance(left, Operation) and type(left.right) is int and type(right) is int:
        if left.operator in "+-":
            offset = OPERATORS[operator](OPERATORS[left.operator](0, left.right), right)
            return combine("+" if offset >= 0 else "-", left.left, abs(offset))
    return Operation(operator, left, right)


def _factors(sizes: Iterable[Size]) -> list[Size]:
    found: list[Size] = []
    for size in sizes:
        is_product = isinstance(size, Operation) and size.operator == "*"
        found += _factors(size[1:]) if is_product and isinstance(size, Operation) else [size]
    return [size for size in found if size != 1]


def product(sizes: Iterable[Size]) -> Size:
    factors = _factors(sizes)
    for size in list(factors):  # h * (d // h) is d, where the code has split an axis so
        is_part = isinstance(size, Operation) and size.operator in ("//", EXACTLY)
        if is_part and isinstance(size, Operation) and size in factors and size.right in factors:
            factors.remove(size.right)
            factors[factors.index(size)] = size.left
    number = functools.reduce(lambda a, b: a * b, [n for n in factors if type(n) is int], 1)
    symbols = [size for size in factors if type(size) is not int]
    every: list[Size] = symbols if number == 1 and symbols else [number, *symbols]
    return functools.reduce(lambda a, b: Operation("*", a, b), every)


def quotient(above: Iterable[Size], below: Iterable[Size], operator: str = EXACTLY) -> Size:
    top, bottom = Counter(_factors(above)), Counter(_factors(below))
    left, right = product((top - bottom).elements()), product((bottom - top).elements())
    if type(left) is int and type(right) is int and right:
        return left // right
    return left if right == 1 else Operation(operator, left, right)


def substituted(size: Size, change: Callable[[str], Size]) -> Size:
    """`size` with each symbol changed."""
    if isinstance(size, Operation):
        return combine(
            size.operator, *(substituted(side, change) for side in (size.left, size.right))
        )
    return change(size) if isinstance(size, str) else size


def value_of(size: Size, look_up: Callable[[str], int | None]) -> int | None:
    """The number that `size` is, given those of its symbols; `None` if one has none."""
    if not isinstance(size, Operation):
        return look_up(size) if isinstance(size, str) else size if type(size) is int else None
    left, right = value_of(size.left, look_up), value_of(size.right, look_up)
    if left is None or right is None or (right == 0 and size.operator not in "+-*"):
        return None
    if size.operator == EXACTLY and left % right:
        return None
    return int(OPERATORS[size.operator](left, right))
