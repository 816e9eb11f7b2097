"""What the patterns of einops and of `einsum` say about sizes."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from tensor_contracts.infer.code.symbols import Evidence, Shaped, is_size, product, quotient
from tensor_contracts.spec.sizes import Size

_ENTRY = re.compile(r"\([^()]*\)|[^\s()]+")


class Patterns:
    """The patterns of one function. A name is taken to mean the same in all of them."""

    def __init__(self, found: Evidence) -> None:
        self._found = found
        self._sizes: dict[str, Size] = {}

    def apply(self, pattern: str, tensors: list[Any], given: dict[str, Any]) -> Shaped | None:
        """What `rearrange`, `reduce`, `repeat` or `einsum` gives. `given` are its keywords."""
        before, arrow, after = pattern.partition("->")
        sides = before.split(",")
        if not arrow or len(sides) != len(tensors):
            return None
        is_spaced = any(re.search(r"\S\s+\S", side) for side in (*sides, after))
        bound: dict[str, Any] = {name: size for name, size in given.items() if is_size(size)}
        sure: set[str] = set(bound)
        for side, tensor in zip(sides, tensors, strict=True):
            if isinstance(tensor, Shaped) and tensor.has_rank:
                self._bind(_entries(side, is_spaced), tensor, bound, sure)
        axes: list[Size] = []
        for entry in _entries(after, is_spaced):
            if entry != ["..."]:
                axes.append(product([self._size(name, bound) for name in entry]))
            elif "..." in bound:
                axes += bound["..."]
            else:
                return None
        known = [one for one in tensors if isinstance(one, Shaped)]
        is_sure = len(known) == len(tensors) and all(one.sure for one in known)
        return replace(
            known[0] if known else Shaped(()), axes=tuple(axes), sure=is_sure, has_rank=True
        )

    def _bind(
        self, entries: list[list[str]], tensor: Shaped, bound: dict[str, Any], sure: set[str]
    ) -> None:
        sizes: list[Any] = list(tensor.axes)
        if ["..."] in entries and len(sizes) >= len(entries) - 1:
            at = entries.index(["..."])
            end = at + len(sizes) - len(entries) + 1
            sizes[at:end] = [sizes[at:end]]
        for entry, size in zip(entries, sizes, strict=True) if len(entries) == len(sizes) else ():
            free = [name for name in entry if name not in bound and not name.isdigit()]
            if entry == ["..."]:
                bound.setdefault("...", size)
            elif len(free) == 1:
                others = [self._size(name, bound) for name in entry if name != free[0]]
                bound[free[0]] = self._sizes[free[0]] = quotient([size], others)
                if tensor.sure:
                    sure.add(free[0])
                    self._found.name(bound[free[0]], free[0])
            elif not free and tensor.sure and sure.issuperset(entry):
                self._found.equate(size, product([self._size(name, bound) for name in entry]))

    def _size(self, name: str, bound: dict[str, Any]) -> Size:
        if name.isdigit() and name.isascii():
            return int(name)
        if name not in bound:
            bound[name] = self._sizes.setdefault(name, self._found.unknown())
            self._found.name(bound[name], name)
        size: Size = bound[name]
        return size


def _entries(side: str, is_spaced: bool) -> list[list[str]]:
    """The axes of one side, each as the names whose product it is. `einsum` may have no spaces."""
    if not is_spaced and "(" not in side:
        return [[name] for name in re.findall(r"\.\.\.|\w", side)]
    return [entry.strip("()").split() for entry in _ENTRY.findall(side)]
