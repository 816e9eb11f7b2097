"""A parsed spec: a tree of structures with tensors at its leaves."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from tensor_contracts.spec.conditions import Condition, show_condition
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.dtypes import DTypes
from tensor_contracts.spec.predicates import Predicate
from tensor_contracts.spec.sizes import Operation, Read, Size, show_size
from tensor_contracts.spec.value_clauses import Clause


class Axis(NamedTuple):
    """One entry of a shape. With no `size` it is `_`, or with `many` it is `...`."""

    size: Size | None
    many: bool = False
    broadcast: bool = False

    def __str__(self) -> str:
        if self.size is None:
            return "..." if self.many else "_"
        marks = ("*" if self.many else "") + ("#" if self.broadcast else "")
        return marks + show_size(self.size)

    @property
    def is_per_item(self) -> bool:
        """Whether it is a plain `?n`, which may differ from item to item and from row to row."""
        plain = not (self.many or self.broadcast)
        return plain and isinstance(self.size, str) and self.size[0] == "?"

    @property
    def takes_any_length(self) -> bool:
        """Whether it is a run whose number of axes no name can fix: `...` or `*#batch`."""
        return self.many and (self.size is None or self.broadcast)


PROPERTIES = ("contiguous", "requires_grad", "detached")
"""What a spec can ask of a tensor without reading its elements, after its shape."""


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """`dtype[shape] clauses`."""

    axes: tuple[Axis, ...]
    dtypes: DTypes | None
    framework: str | None
    device: NamedDevice | Read | None
    clauses: tuple[Clause, ...]
    many_at: int | None  # where in `axes` the first `...` or `*batch` stands
    text: str = field(compare=False)
    properties: tuple[str, ...] = ()
    runs_at: tuple[int, ...] = field(default=(), compare=False)  # of each run, if it has several
    has_item_sizes: bool = field(default=False, compare=False)  # whether an axis is a `?n`

    @property
    def shape_text(self) -> str:
        return f"[{' '.join(map(str, self.axes))}]"

    @property
    def dtype_text(self) -> str:
        before_the_shape = re.match(r"""(?:'[^']*'|"[^"]*"|[^[])*""", self.text)
        return before_the_shape[0].strip() if before_the_shape else ""

    @property
    def least_rank(self) -> int:
        return len(self.axes) - (len(self.runs_at) or self.many_at is not None)

    def takes_rank(self, rank: int) -> bool:
        return rank == len(self.axes) if self.many_at is None else rank >= self.least_rank


@dataclass(frozen=True, slots=True)
class Instance:
    """A value of that class. `None` is `Instance(NoneType)`, and `...` is `Instance(object)`."""

    of: type


@dataclass(frozen=True, slots=True)
class Items:
    """A tuple or list of this length."""

    items: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Fields:
    """These keys of a mapping, or attributes of an object."""

    fields: tuple[tuple[Hashable, Node], ...]


@dataclass(frozen=True, slots=True)
class Each:
    """Every element of a sequence, or value of a mapping."""

    item: Node
    length: Size | None = None


@dataclass(frozen=True, slots=True)
class Leaves:
    """`Each(item, length, deep=True)`: every leaf of any nest of containers."""

    item: Node
    length: Size | None = None


@dataclass(frozen=True, slots=True)
class Conditional:
    """`a if x else b if y else c`. It has one branch more than it has conditions."""

    conditions: tuple[Condition, ...]
    branches: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Branch:
    """The branch of a `Conditional` that one call takes, with the condition that leads to it.

    `guard` is that condition's truth, where only a running graph knows it.
    """

    inner: Node
    condition: Condition
    guard: Any = field(default=True, compare=False)


@dataclass(frozen=True, slots=True)
class Either:
    """Any one of the options."""

    options: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Both:
    """All of the parts, on one value."""

    parts: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Own:
    """A value whose names are its own, as those of a dataclass are."""

    inner: Node


@dataclass(frozen=True, slots=True)
class Tree:
    """jaxtyping's `PyTree[inner, structure]`: every leaf of any nest of containers."""

    inner: Node
    structure: str | None = None


@dataclass(frozen=True, slots=True)
class Unread:
    """A part of an annotation that cannot be enforced. It takes any value, and says so."""

    why: str


@dataclass(frozen=True, slots=True)
class Required:
    """The `require=` of a spec, as the last part of a `Both`. Each comparison has its text."""

    comparisons: tuple[tuple[str, Operation], ...]
    predicates: tuple[Predicate, ...]


Node: TypeAlias = (
    TensorSpec | Instance | Items | Fields | Each | Leaves | Either | Both | Own | Tree | Unread
) | (Conditional | Branch | Required)

ANYTHING = Instance(object)
NOTHING = Instance(type(None))


def either(*options: Node) -> Node:
    """Any one of `options`, flat and without repeats."""
    flat = [o for node in options for o in (node.options if isinstance(node, Either) else [node])]
    distinct = tuple(dict.fromkeys(flat))
    return distinct[0] if len(distinct) == 1 else Either(distinct)


def children(node: Node) -> tuple[Node, ...]:
    """The nodes directly beneath `node`."""
    if isinstance(node, (TensorSpec, Instance, Unread, Required)):
        return ()
    if isinstance(node, Items):
        return node.items
    if isinstance(node, Fields):
        return tuple(child for _, child in node.fields)
    if isinstance(node, (Each, Leaves)):
        return (node.item,)
    if isinstance(node, Conditional):
        return node.branches
    if isinstance(node, Either):
        return node.options
    return node.parts if isinstance(node, Both) else (node.inner,)


def with_children(node: Node, change: Callable[[Node], Node]) -> Node:
    """`node`, with `change` applied to each node directly beneath it."""
    old = children(node)
    new = tuple(map(change, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return node
    if isinstance(node, Either):
        return either(*new)
    if isinstance(node, (Items, Both)):
        return type(node)(new)
    if isinstance(node, Fields):
        return Fields(tuple(zip((key for key, _ in node.fields), new, strict=True)))
    if isinstance(node, Conditional):
        return replace(node, branches=new)
    if isinstance(node, (Each, Leaves)):
        return replace(node, item=new[0])
    assert isinstance(node, (Own, Tree, Branch))
    return replace(node, inner=new[0])


def descendants(node: Node) -> Iterator[Node]:
    """`node` and everything beneath it."""
    yield node
    for child in children(node):
        yield from descendants(child)


def show(node: Node) -> str:
    """`node` as a report prints it."""
    if isinstance(node, TensorSpec):
        return " ".join(node.text.split())
    if isinstance(node, Instance):
        return "..." if node == ANYTHING else "None" if node == NOTHING else node.of.__name__
    if isinstance(node, Unread):
        return "..."
    if isinstance(node, Required):
        texts = dict.fromkeys(text.strip() for text, _ in node.comparisons)
        return " & ".join([*texts, *(one.name for one in node.predicates)])
    if isinstance(node, Fields):
        return "{" + ", ".join(f"{key!r}: {show(child)}" for key, child in node.fields) + "}"
    if isinstance(node, (Each, Leaves)):
        length = "" if node.length is None else f", {show_size(node.length)}"
        return f"Each({show(node.item)}{length}{', deep=True' * isinstance(node, Leaves)})"
    if isinstance(node, Branch):
        return f"{show(node.inner)} if {show_condition(node.condition)}"
    shown = [
        f"({show(child)})"
        if isinstance(child, (Conditional, Branch)) and isinstance(node, (Conditional, Either))
        else show(child)
        for child in children(node)
    ]
    if isinstance(node, Conditional):
        cases = zip(shown, map(show_condition, node.conditions), strict=False)
        return "".join(f"{branch} if {condition} else " for branch, condition in cases) + shown[-1]
    if isinstance(node, Tree):
        return f"PyTree[{', '.join(filter(None, [shown[0], node.structure]))}]"
    if isinstance(node, Items):
        return f"({', '.join(shown)})"
    return (" | " if isinstance(node, Either) else " & ").join(shown)
