"""Which `?n` belong to the items of one `Each`, and not to those of another inside it."""

from __future__ import annotations

from collections.abc import Iterator

from tensor_contracts.spec import nodes
from tensor_contracts.spec.sizes import names_in


def tensors_outside_each(node: nodes.Node) -> Iterator[nodes.TensorSpec]:
    """The specs of tensors in `node`, without entering an `Each` or a dataclass's own names."""
    if isinstance(node, nodes.TensorSpec):
        yield node
    elif not isinstance(node, (nodes.Each, nodes.Leaves, nodes.Tree, nodes.Own)):
        for child in nodes.children(node):
            yield from tensors_outside_each(child)


def item_names(each: nodes.Node) -> list[str]:
    """The names with `?` that the items of `each` use, in their shapes or in their clauses."""
    specs = [spec for item in nodes.children(each) for spec in tensors_outside_each(item)]
    sizes = [axis.size or 0 for spec in specs for axis in spec.axes]
    sizes += [bound for spec in specs for clause in spec.clauses for bound in clause.bounds]
    return [name for size in sizes for name in names_in(size) if name.startswith("?")]
