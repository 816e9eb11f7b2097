"""Checks across the specs of one contract: every name can be bound, every read has its argument."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tensor_contracts.spec import devices
from tensor_contracts.spec.conditions import flags_in
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.errors import SpecError, did_you_mean, error_at
from tensor_contracts.spec.nodes import (
    Axis,
    Conditional,
    Each,
    Either,
    Leaves,
    Node,
    Own,
    Required,
    TensorSpec,
    Tree,
    children,
    descendants,
    show,
)
from tensor_contracts.spec.sizes import Read, Size, is_linear, leaves, names_in, show_size

Options = tuple[tuple[object, int], ...]
"""For each choice around a use, a mark of that choice and the number of the option it is in."""


class Use(NamedTuple):
    """One place where a spec uses a size or an argument."""

    what: Size | NamedDevice
    text: str
    binds: bool = False
    many: bool = False
    in_each: bool = False  # or on an axis that may have rows, which are like items
    runs: tuple[Axis, ...] = ()  # for a run of axes, all the runs of its shape
    options: Options = ()

    @property
    def names(self) -> list[str]:
        return [] if isinstance(self.what, NamedDevice) else _names(self.what)


def uses_in(node: Node, in_each: bool = False, options: Options = ()) -> Iterator[Use]:
    """Every use in `node`. The names of a dataclass are checked apart, and left out."""
    if isinstance(node, TensorSpec):
        text = node.text
        for index, axis in enumerate(node.axes):
            if axis.size is not None and axis.many:
                runs = tuple(node.axes[i] for i in node.runs_at) or (axis,)
                yield Use(axis.size, text, True, True, in_each, runs, options)
            elif axis.size is not None:
                has_rows = node.has_item_sizes and index > 0 and axis.is_per_item
                yield Use(axis.size, text, True, False, in_each or has_rows)
        for clause in node.clauses:
            yield from (Use(bound, text, False, False, in_each) for bound in clause.bounds)
        if node.dtypes is not None:
            yield from (Use(read, text) for read in node.dtypes.like)
        if node.device is not None:
            yield Use(node.device, text)
    elif isinstance(node, Required):
        yield from (Use(one, text, False, False, in_each) for text, one in node.comparisons)
    elif isinstance(node, Own):
        inner = list(uses_in(node.inner, in_each))
        _check_names(inner, ())
        for use in inner:
            yield from (Use(read, use.text) for read in _reads(use))
    else:
        if isinstance(node, (Each, Leaves)) and node.length is not None:
            yield Use(node.length, show_size(node.length), True, False, in_each)
        if isinstance(node, Conditional):
            text = show(node)
            yield from (Use(flag, text) for one in node.conditions for flag in flags_in(one))
        # In an Each, one item may take one option and the next another.
        choice = object() if isinstance(node, (Either, Conditional)) and not in_each else None
        in_each = in_each or isinstance(node, (Each, Leaves, Tree))
        for index, child in enumerate(children(node)):
            yield from uses_in(child, in_each, (*options, (choice, index)) if choice else options)


def flags_of(node: Node) -> set[str]:
    """The arguments that the conditions in `node` read."""
    conditionals = (one for one in descendants(node) if isinstance(one, Conditional))
    return {flag.root for one in conditionals for c in one.conditions for flag in flags_in(c)}


def validate(
    uses: Iterable[Use], parameters: Collection[str], given: Collection[str] | None = ()
) -> tuple[Read, ...]:
    """Raise `SpecError` if `uses` do not make sense together; else give what they read.

    `given` are the names that are bound from outside; `None` if any may be.
    """
    uses = [use for use in uses if not isinstance(use.what, (int, float))]
    _check_names(uses, given)
    reads: dict[Read, None] = {}
    for use in uses:
        if isinstance(use.what, NamedDevice) and use.what.kind in parameters:
            problem = f"{use.what.kind} names both a device and an argument. Rename the argument."
            raise _error(use, use.what.kind, problem)
        for read in _reads(use):
            if read.root not in parameters:
                raise _unknown_argument(use, read, parameters)
            reads[read] = None
    return tuple(reads)


def reads_in(uses: Iterable[Use]) -> list[Read]:
    """What `uses` read from the arguments."""
    return [read for use in uses for read in _reads(use)]


def _reads(use: Use) -> list[Read]:
    if isinstance(use.what, (str, NamedDevice)):
        return []
    return [leaf for leaf in leaves(use.what) if isinstance(leaf, Read)]


def _unknown_argument(use: Use, read: Read, parameters: Collection[str]) -> SpecError:
    if read.use == "device":
        near = did_you_mean(read.root, [*devices.KINDS, *parameters])
        return _error(use, read.root, f"{read.root} is neither a device nor an argument.{near}")
    near = did_you_mean(read.root, parameters)
    return _error(use, read.root, f"There is no argument {read.root} to read.{near}")


def _check_names(uses: list[Use], given: Collection[str] | None) -> None:
    bound = set(given or ())
    many: dict[str, bool] = {}
    needy = []
    for use in uses:
        if isinstance(use.what, NamedDevice):
            continue
        names = _names(use.what)
        for name in names:
            if name[0] == "?" and not use.in_each:
                problem = f"{name} is one size per item, so it needs a tc.Each."
                rows = f" For the rows of a ragged tensor it stands alone, as in [b {name}]."
                raise _error(use, name, problem + rows)
            if many.setdefault(name, use.many) != use.many:
                raise _error(use, name, f"{name} stands for one axis and, as *{name}, for several.")
        if use.binds and isinstance(use.what, str):
            bound.add(use.what)
        elif names:
            needy.append((use, use.what, names))
    solved = True
    while solved:
        solved = False
        for use, size, names in needy:
            free = [name for name in names if name not in bound]
            if use.binds and len(free) == 1 and is_linear(size, free[0]):
                bound.add(free[0])
                solved = True
    for use, _, names in () if given is None else needy:
        for name in names:
            if name not in bound:
                advice = did_you_mean(name, bound) or (
                    f" Name an axis {name}, or write {{{name}}} to read an argument."
                )
                raise _error(use, name, f"Nothing gives the size {name} a value.{advice}")
    if given is not None and any(len(use.runs) > 1 for use in uses):
        _check_runs([use for use in uses if use.runs], given)


def _check_runs(uses: list[Use], given: Collection[str]) -> None:
    """Raise for a shape with several runs, if more than one can be bound by nothing else."""
    binding: list[Use] = []

    def unbound(use: Use) -> list[str]:
        known = {*given, *(one.what for one in binding if _can_both_apply(one, use))}
        free = (
            run
            for run in use.runs
            if run.takes_any_length or not (isinstance(run.size, Read) or run.size in known)
        )
        return list(dict.fromkeys(map(str, free)))

    while ready := [use for use in uses if len(unbound(use)) < 2]:
        uses = [use for use in uses if use not in ready]
        binding += [use for use in ready if Axis(use.what, True) in use.runs]  # type: ignore[arg-type]
    for use in uses[:1]:
        raise _error(
            use,
            str(use.what),
            f"Nothing tells where to cut this shape between {' and '.join(unbound(use))}. "
            "Of its runs of axes, all but one must be bound elsewhere.",
        )


def _can_both_apply(one: Use, other: Use) -> bool:
    taken = dict(one.options)
    return all(taken.get(choice, index) == index for choice, index in other.options)


_names = functools.lru_cache(maxsize=1024)(names_in)


def _error(use: Use, word: str, problem: str) -> SpecError:
    found = re.search(rf"(?<!\w){re.escape(word)}(?!\w)", use.text, re.IGNORECASE)
    return error_at(use.text, found.start() if found else 0, problem)
