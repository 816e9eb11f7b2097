"""Choosing the flags of a call so that each branch of its conditions is tried."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from tensor_contracts.enforce.match import branches
from tensor_contracts.spec import nodes
from tensor_contracts.spec.conditions import ABSENCE, FLAG_USES
from tensor_contracts.spec.sizes import Read
from tensor_contracts.training.verify.sizes import Names

_MAX_SETTINGS = 256

Choice = tuple[str, nodes.Node | bool | None]
"""An argument or a part of one, with the alternative that it takes, or its truth for a flag.

`None` leaves the argument out.
"""


def flags_under(names: Names, choices: tuple[Choice, ...]) -> dict[Read, Any]:
    """What each flag reads under these choices. One that is yet to be made is true."""
    found, chosen = names.reads_with({}), names.flags | dict(choices)
    flags = {}
    for read in (read for read in names.target.declaration.reads if read.use in FLAG_USES):
        value = chosen.get(read.root, True)
        if read.root in chosen or found.get(read) is None:
            is_absent = value is None or value == nodes.NOTHING
            flags[read] = is_absent if read.use == ABSENCE else bool(value) and not is_absent
        else:
            flags[read] = found[read]
    return flags


def settings(names: Names) -> tuple[list[tuple[Choice, ...]], list[str]]:
    """Choices that together reach each branch, and a note for each branch that none reaches."""
    declaration = names.target.declaration
    roots = {**declaration.nodes, "return": declaration.returns}
    left = {
        (name, id(branch)): branch
        for name, root in roots.items()
        for node in nodes.descendants(root)
        if isinstance(node, nodes.Conditional)
        for branch in node.branches
        if any(isinstance(part, nodes.TensorSpec) for part in nodes.descendants(branch))
    }
    needed = []
    for choices in itertools.islice(_combinations(names), _MAX_SETTINGS) if left else ():
        flags, before = flags_under(names, choices), len(left)
        for name, root in roots.items():
            for key in _reached(root, flags):
                left.pop((name, key), None)
        needed += [choices] if choices and len(left) < before else []
    why = "since verify cannot set what chooses it"
    return needed, [f"Not tried: {at} as {nodes.show(x)}, {why}." for (at, _), x in left.items()]


def _reached(node: nodes.Node, flags: dict[Read, Any]) -> Iterator[int]:
    """The `id` of each part of `node` that these flags lead to."""
    yield id(node)
    is_conditional = isinstance(node, nodes.Conditional)
    parts = branches.open_branches(node, flags) if is_conditional else nodes.children(node)  # type: ignore[arg-type]
    for part in parts:
        yield from _reached(part.inner if isinstance(part, nodes.Branch) else part, flags)


def _combinations(names: Names) -> Iterator[tuple[Choice, ...]]:
    """Every set of changes to the usual call, the smallest first."""
    target = names.target
    changes: list[Choice] = [(name, not usual) for name, usual in names.flags.items()]
    read = {one.root for one in target.declaration.reads if one.use in FLAG_USES}
    for name, node in target.nodes.items():
        if name in read and name not in names.given:
            if target.parameters.defaults[name] is None:
                changes.append((name, None))
            elif isinstance(node, nodes.Either) and nodes.NOTHING in node.options:
                changes.append((name, nodes.NOTHING))
    for count in range(len(changes) + 1):
        yield from itertools.combinations(changes, count)
