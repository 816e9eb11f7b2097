"""The leaves of a nest of containers, for `Each(spec, deep=True)`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from tensor_contracts.backends import registry
from tensor_contracts.backends.containers import Kind, kind_of, kind_of_type, parts_of
from tensor_contracts.backends.leaves import MAX_DEPTH, Trail
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.tracing import machinery
from tensor_contracts.enforce.match import container_access
from tensor_contracts.spec import nodes
from tensor_contracts.spec.nodes import Node

_STRUCTURES = (nodes.Items, nodes.Fields, nodes.Each)


@machinery
def leaves_of(nest: Any, item: Node | None = None) -> list[tuple[Trail, Any]]:
    """Each leaf with the way to it. `None` is no leaf, as in a pytree. May raise `Unchecked`.

    A container that is laid out like `item` is a leaf.
    """
    found: list[tuple[Trail, Any]] = []
    _visit(nest, (), item if item is not None and is_structure(item) else None, found, {})
    return found


def is_leaf(value: Any, item: Node) -> bool:
    """Whether `value` is matched against `item`, and is not entered."""
    return _steps(value) is None or (is_structure(item) and _is_laid_out_like(item, value))


def position_of(trail: Trail) -> tuple[Hashable, ...]:
    """What a leaf's `?n` is bound under. One level down, that is what a plain `Each` has."""
    return tuple([key for _, key in trail]) or (None,)


def is_structure(item: Node) -> bool:
    """Whether a container can be a leaf under this spec."""
    return any(isinstance(part, _STRUCTURES) for part in nodes.descendants(item))


def _visit(
    value: Any, trail: Trail, item: Node | None, found: list[Any], entered: dict[int, Any]
) -> None:
    if value is None or id(value) in entered:
        return
    if item is not None and _is_laid_out_like(item, value):
        return found.append((trail, value))
    cls: type = type(value)
    steps = _steps(value)
    if steps is None:
        return found.append((trail, value))
    if len(trail) >= MAX_DEPTH:
        raise Unchecked(f"it is nested more than {MAX_DEPTH} deep")
    entered[id(value)] = value
    for step, part in steps:
        of_part: type = type(part)
        if kind_of_type(of_part) == "tensor":
            found.append(((*trail, step), part))
        else:
            _visit(part, (*trail, step), item, found, entered)
    if kind_of_type(cls) != "object":  # a web of objects has countless paths through it
        del entered[id(value)]


def _steps(value: Any) -> Iterable[tuple[tuple[str, Hashable], Any]] | None:
    """The parts of a container, each with the step that leads to it; `None` for a leaf."""
    kind: Kind = kind_of(value)
    if kind == "atom" and container_access.is_collection(value):  # such as a ParameterList
        kind = "sequence"
    if kind in ("mapping", "sequence"):
        return [(("item", key), part) for key, part in parts_of(value, kind)]
    if kind == "tensor" or (kind != "record" and _is_an_array(value)):
        return None
    if registry.is_tree_node(type(value)):  # whose static fields are no leaves
        children, _ = registry.trees().flatten(value, lambda part: part is not value)
        return [(trail[0], part) for trail, part in children]
    if kind not in ("record", "object") or (kind == "object" and callable(value)):
        return None
    steps = [(("attribute", name), part) for name, part in parts_of(value, kind)]
    return steps if steps or kind == "record" else None


def _is_an_array(value: Any) -> bool:
    try:
        return registry.describe(value) is not None
    except Unchecked:
        return True


def _is_laid_out_like(node: Node, value: Any) -> bool:
    """Whether `value` has the containers that `node` has, down to its tensors."""
    if isinstance(node, nodes.Items):
        is_as_long = isinstance(value, (tuple, list)) and len(value) == len(node.items)
        return is_as_long and all(map(_is_laid_out_like, node.items, value))
    if isinstance(node, nodes.Fields):
        if not container_access.is_record(value):
            return False
        fields = [(one, container_access.field_of(value, key)[1]) for key, one in node.fields]
        return any(part is not None and _is_laid_out_like(one, part) for one, part in fields)
    if isinstance(node, nodes.Each):
        parts = container_access.entries(value) if container_access.is_collection(value) else ()
        fitting = [_is_laid_out_like(node.item, part) for _, part in parts]
        return bool(fitting) and all(fitting)
    if isinstance(node, nodes.TensorSpec):
        return _steps(value) is None
    options = nodes.children(node)
    if not options or isinstance(node, nodes.Leaves):
        return not isinstance(node, nodes.Instance) or isinstance(value, node.of)
    join = all if isinstance(node, nodes.Both) else any
    return join(_is_laid_out_like(option, value) for option in options)
