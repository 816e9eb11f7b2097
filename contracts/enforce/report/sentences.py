"""The sentence for a size that does not fit. In a graph, its sizes are filled in at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensor_contracts.enforce.match.bindings import Binding, Bindings, Comparison
from tensor_contracts.enforce.match.places import Place
from tensor_contracts.spec.nodes import Axis, TensorSpec
from tensor_contracts.spec.sizes import Operation, Read, Size, leaves, show_size
from tensor_contracts.spec.value_clauses import Clause


def origin_of(binding: Binding) -> str:
    """Who bound a name."""
    origin = binding.origin
    if isinstance(origin, str):
        return origin
    if origin.index is None:
        return f"from the length of {origin.seen.place}"
    has_a_number = isinstance(origin.index, int) and not origin.axis.many
    return f"from {origin.seen.place}" + (f" axis {origin.index}" if has_a_number else "")


def as_declared(clause: Clause, spec: TensorSpec) -> str:
    """A value clause, with its axis by its name where that is beyond doubt."""
    at, count = spec.many_at, len(spec.axes)
    fixed = range(-count, count) if at is None else range(max((at, *spec.runs_at)) + 1 - count, at)
    if clause.axis is not None and clause.axis in fixed:
        axis = spec.axes[clause.axis]
        if isinstance(axis.size, str) and spec.axes.count(axis) == 1:
            return clause.text(axis.size)
    return str(clause)


def about_size(comparison: Comparison, bindings: Bindings) -> tuple[Any, ...]:
    axis, actual, seen, index = comparison.claim
    if index is None:
        found: tuple[Any, ...] = (f"{seen.place} has length ", actual)
    elif axis.many:
        found = (f"{seen.place} has ", *_run(actual), f" for {axis}")
    else:
        axis_number = (f" on axis {index}",) if isinstance(index, int) else (" on axis ", index)
        found = (f"{seen.place} has size ", actual, *axis_number)
    size, expected = axis.size, comparison.expected
    assert size is not None
    if comparison.problem:
        return (*found, f", but {comparison.problem}.")
    if isinstance(size, int):
        whole = seen.node.shape_text if isinstance(seen.node, TensorSpec) else "its spec"
        return (*found, f", but {whole} asks for {size}{' or 1' if axis.broadcast else ''}.")
    link = ", which does not broadcast to" if axis.broadcast else ", but"
    said = (*found, f"{link} {'*' if axis.many else ''}{show_size(size)} = ", *_run(expected))
    if isinstance(size, str):
        binding = bindings.sizes.get(seen.place.key(size))
        return (*said, f" ({origin_of(binding)})." if binding else " (from the others).")
    return (*said, *values_in(size, seen.place, bindings), ".")


def with_bounds(clause: Clause, spec: TensorSpec, bounds: Sequence[Any]) -> tuple[Any, ...]:
    """Text and sizes: the clause as it was declared, and the value of each bound that is a name."""
    words: list[Any] = [as_declared(clause, spec)]
    for bound in dict.fromkeys(b for b in clause.bounds if not isinstance(b, (int, float))):
        words += [", " if len(words) > 1 else " with ", f"{show_size(bound)} = "]
        words.append(bounds[clause.bounds.index(bound)])
    return tuple(words)


def values_in(size: Size, place: Place, bindings: Bindings) -> tuple[Any, ...]:
    """`, where d = 3 (from x axis 1)`, for each name in an expression."""
    parts: list[Any] = []
    for leaf in dict.fromkeys(leaves(size)) if isinstance(size, Operation) else ():
        if isinstance(leaf, str) and place.key(leaf) not in bindings.sizes:
            continue  # multiplied by 0, it has no say
        parts += [" and " if parts else ", where ", f"{show_size(leaf)} = "]
        parts.append(bindings.value_of(leaf, place))
        if not isinstance(leaf, Read):
            parts.append(f" ({origin_of(bindings.sizes[place.key(leaf)])})")
    return tuple(parts)


def runs_in(axes: Sequence[Axis], place: Place, bindings: Bindings) -> tuple[Any, ...]:
    """`, where *a = [2 3] (from x)`, for each of these runs, which are bound."""
    parts: list[Any] = []
    for axis in dict.fromkeys(axes):
        parts += [" and " if parts else ", where ", f"{axis} = "]
        parts += _run(bindings.value_of(axis.size or 0, place))
        if isinstance(axis.size, str):
            parts.append(f" ({origin_of(bindings.sizes[place.key(axis.size)])})")
    return tuple(parts)


def _run(sizes: Any) -> list[Any]:
    if not isinstance(sizes, tuple):
        return [sizes]
    return ["[", *[part for size in sizes for part in (" ", size)][1:], "]"]
