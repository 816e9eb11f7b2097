"""Sizes, and conditions on them, that are not known until a graph runs.

The matcher computes with these as it does with numbers, and an adapter turns the result into
its framework's operations. The leaves are:

    ("axis", tensor, i)          the size of axis `i`, which may count from the end
    ("rank", tensor)
    ("axes", tensor, i, j)       a run of axes of a tensor of unknown rank, as a vector
    ("vector", *sizes)           a known number of sizes, in that form
    ("size", value)              a symbolic scalar that the caller passed
    ("holds", tensor, test)      whether the values pass a `ValueTest`
    ("row", tensor, i)           the length of row `i` of a jagged tensor
    ("first unlike", a, b)       the first row in which two jagged tensors differ

In a shape with several runs, `i` and `j` may themselves be unknown.

A vector has `VECTOR_LENGTH` entries, filled at the front with `ABSENT`. Operations on it work
entry by entry, and ("all", condition) joins the results.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from tensor_contracts.backends.digest import Pending

LEAVES = ("axis", "rank", "axes", "size", "holds", "row", "first unlike")
ABSENT = -1
VECTOR_LENGTH = 64

OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "quotient": operator.floordiv,  # where the divisor may turn out to be 0, and any result does
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "where": lambda condition, a, b: a if condition else b,
    "all": bool,
}


class Unknown:
    """`op` applied to `args`. `symbol` is the framework's own object for a leaf, if it has one."""

    __slots__ = ("args", "backend", "op", "symbol")

    def __init__(self, backend: GraphBackend, op: str, *args: Any, symbol: Any = None) -> None:
        self.backend, self.op, self.args, self.symbol = backend, op, args, symbol

    def leaves(self) -> Iterator[Unknown]:
        if self.op in LEAVES:
            yield self
        else:
            for arg in self.args:
                if isinstance(arg, Unknown):
                    yield from arg.leaves()

    def reads_values(self) -> bool:
        return any(leaf.op == "holds" for leaf in self.leaves())


class Deferred(NamedTuple):
    """A condition for the graph to check when it runs."""

    condition: Unknown
    message: tuple[Any, ...]  # text and sizes, to be printed in turn
    fatal: bool  # False to log and go on
    report: Callable[[str], None]  # raises or warns, for a graph that can call back into Python
    prepare: Callable[[], Pending]  # while tracing, for a report that a digest will fill in
    open_bounds: tuple[Unknown, ...] = ()  # of a value clause: those that only the graph knows


class GraphBackend:
    """The part of an adapter that answers for its `Unknown`s. An eager one keeps the defaults."""

    name: str

    def decide(self, condition: Unknown) -> bool | None:
        """The truth of `condition`, if tracing can tell it."""
        return None

    def has_example(self, size: Unknown) -> bool:
        """Whether `size` stands for a size in the very inputs that are being traced."""
        return False

    def show_size(self, size: Unknown) -> str:
        """`size` as a message shows it."""
        return "?"

    def is_in_reach(self, size: Unknown) -> bool:
        """Whether the graph being traced can use `size`, which an earlier check has bound."""
        return True

    def native_size(self, size: Unknown) -> Any:
        """`size` as the framework's own code would hold it."""
        return None

    def defer(self, checks: Sequence[Deferred], unchecked: Callable[[Deferred, str], None]) -> Any:
        """Put `checks` into the graph, and give the gate that later operations must wait for."""
        for check in checks:
            unchecked(check, f"{self.name} cannot check it in a graph")
        return None

    def behind(self, gate: Any) -> AbstractContextManager[Any] | None:
        """A context whose operations run only after `gate`."""
        return None


def apply(op: str, *args: Any) -> Any:
    """`op` on `args`: a number or a bool where that can be told, else an `Unknown`."""
    unknown = next((arg for arg in args if isinstance(arg, Unknown)), None)
    if unknown is None:
        return OPERATORS[op](*args)
    first, last = args[0], args[-1]
    if op == "==" and first is last:
        return True
    if op == "where" and not isinstance(first, Unknown):
        return args[1] if first else last
    if op in ("and", "or") and not (isinstance(first, Unknown) and isinstance(last, Unknown)):
        known = last if first is unknown else first
        return unknown if bool(known) == (op == "and") else known
    if type(last) is int and (op, last) in (("+", 0), ("-", 0), ("*", 1), ("quotient", 1)):
        return first
    if type(first) is int and (op, first) in (("+", 0), ("*", 1)):
        return last
    return Unknown(unknown.backend, op, *args)


def fold(op: str, conditions: list[Any]) -> Any:
    """The "and" or the "or" of any number of conditions, as a shallow tree."""
    if len(conditions) < 2:
        return conditions[0] if conditions else op == "and"
    half = len(conditions) // 2
    return apply(op, fold(op, conditions[:half]), fold(op, conditions[half:]))


def evaluate(size: Any, leaf: Callable[[Unknown], Any], operators: dict[str, Any]) -> Any:
    """`size` computed with a framework's `operators`, and with `leaf` for its leaves."""
    if not isinstance(size, Unknown):
        return size
    if size.op in LEAVES:
        return leaf(size)
    return operators[size.op](*(evaluate(arg, leaf, operators) for arg in size.args))
