"""What a contract asks of a framework that transforms Python functions.

Each protocol is met by a module.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tensor_contracts.backends.leaves import Trail


class Tracer(Protocol):
    """A compiler that traces the bytecode of a contract's wrapper, as Dynamo does."""

    AVAILABLE: bool
    """False if the installed release lacks the private names that the rest depends on."""

    def at_trace_time(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, run now as ordinary Python. Checks that it defers join the graph."""

    def look_at_trace_time(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, run now, on what can be seen of the arguments with no new guard."""

    def is_plain(self, value: Any) -> bool:
        """Whether `value` can be passed to `at_trace_time` as it is."""

    def anchor(self, value: Any, use: str) -> Any:
        """The tensor that stands for a module's "dtype" or "device", if it has one."""

    def recipe_of_size(self, size: Any) -> Any:
        """A size as nested tuples, which `at_trace_time` can return."""

    def compute_size(self, size: Any) -> Any:
        """In traced code, the size that `recipe_of_size` took apart."""


class Trees(Protocol):
    """Nested containers that a framework takes apart and builds again, as JAX does pytrees."""

    def is_node(self, cls: type) -> bool:
        """Whether instances of `cls` are taken apart."""

    def flatten(
        self, tree: Any, is_leaf: Callable[[Any], bool]
    ) -> tuple[list[tuple[Trail, Any]], Any]:
        """Each leaf with the way to it, and the tree's structure."""

    def has_structure(self, actual: Any, parts: Sequence[Any], open_end: str) -> bool:
        """Whether `actual` is `parts` nested in turn, with anything at its "top" or "bottom"."""
