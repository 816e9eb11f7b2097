"""Where a value lies within a call, and what was found there."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensor_contracts.backends.protocols.tensors import Facts
from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.spec.nodes import Node

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


class Place(NamedTuple):
    """An argument, or a part of one."""

    root: str
    trail: tuple[tuple[str, Hashable], ...] = ()  # ("item", key) and ("attribute", name)
    position: tuple[Hashable, ...] = ()  # the index in each `Each` around it
    owner: Hashable = None  # the dataclass instance that its names belong to

    def __str__(self) -> str:
        steps = (
            f".{key}" if kind == "attribute" else f"[{_brief.repr(key)}]"
            for kind, key in self.trail
        )
        return self.root + "".join(steps)

    def at(self, kind: str, key: Hashable, in_each: bool = False) -> Place:
        position = (*self.position, key) if in_each else self.position
        return Place(self.root, (*self.trail, (kind, key)), position, self.owner)

    def key(self, name: str) -> Hashable:
        """What `name` is bound under, when it is used here."""
        if name[0] == "?":
            return (name, self.owner, self.position)
        return name if self.owner is None else (name, self.owner, ())


@dataclass(slots=True, eq=False)
class Seen:
    """A value that the matcher met: one row of a report."""

    place: Place
    node: Node  # what it was matched against
    declared: Node  # the same, or the alternatives that it was one of
    value: Any
    facts: Facts | None
    cut: tuple[int, ...] | None = None  # under several runs, how many axes each entry takes


@dataclass(slots=True, eq=False)
class MatchViolation:
    """A violation as the matcher records it, with what the report and the hints need."""

    kind: str
    seen: Seen
    sentence: str
    expected: str
    actual: str
    evidence: object = None  # a `Comparison` for a shape, and `BadValues` for values


def show_sizes(size: Any) -> str:
    """A size, or a tuple of them in brackets."""
    if isinstance(size, tuple):
        return f"[{' '.join(map(show_sizes, size))}]"
    return size.backend.show_size(size) if isinstance(size, Unknown) else str(size)


def join(parts: tuple[Any, ...]) -> str:
    """A message of text and sizes, as text."""
    return "".join(map(show_sizes, parts))


def show_value(value: Any, facts: Facts | None) -> str:
    """A tensor as its dtype, shape and device; anything else by its type. Never the data."""
    if facts is not None:
        if facts.framework == "python":
            return f"Python {facts.dtype.rstrip('0123456789')}"
        shape = "[unknown rank]" if facts.shape is None else show_sizes(facts.shape)
        return f"{facts.dtype}{shape}" + ("" if facts.device is None else f" @{facts.device}")
    if value is None:
        return "None"
    name = value.__class__.__name__
    return f"{name} of {len(value)}" if isinstance(value, (tuple, list, Mapping)) else str(name)
