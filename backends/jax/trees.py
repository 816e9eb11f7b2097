"""JAX's pytrees, for jaxtyping's `PyTree`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax import tree_util

Trail = tuple[tuple[str, Hashable], ...]


def flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[tuple[Trail, Any]], Any]:
    """Each leaf with the way to it, and the tree's structure."""
    leaves, structure = tree_util.tree_flatten_with_path(tree, is_leaf=is_leaf)
    return [(tuple(map(_step, path)), leaf) for path, leaf in leaves], structure


def _step(key: Any) -> tuple[str, Hashable]:
    if isinstance(key, tree_util.GetAttrKey):
        return "attribute", key.name
    return "item", key.idx if isinstance(key, tree_util.SequenceKey) else key.key


def has_structure(actual: Any, parts: Sequence[Any], open_end: str) -> bool:
    """Whether `actual` is `parts` nested in turn, with anything at its "top" or "bottom"."""
    wanted = functools.reduce(lambda outer, inner: outer.compose(inner), parts)
    if not open_end:
        return bool(actual == wanted)
    tree = actual.unflatten([0] * actual.num_leaves)
    if open_end == "top":
        matches = lambda part: tree_util.tree_structure(part) == wanted  # noqa: E731
        return all(map(matches, tree_util.tree_leaves(tree, is_leaf=matches)))
    try:
        wanted.flatten_up_to(tree)
    except ValueError:
        return False
    return True
