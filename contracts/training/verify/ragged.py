"""Making the ragged tensors that a `?n` outside an `Each` asks for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensor_contracts.backends.protocols.verify import DryRun
from tensor_contracts.enforce.match.places import Place
from tensor_contracts.spec import nodes
from tensor_contracts.spec.sizes import Size


class RaggedAxes:
    """The rows of one trial's inputs. Row `i` is as long as item `i` of an `Each` is.

    `even` has the names whose rows all get one length, since some tensor cannot be ragged there.
    """

    def __init__(self, roots: Iterable[nodes.Node], dry_run: DryRun) -> None:
        self._dry_run = dry_run
        self._made: dict[tuple[int, ...], Any] = {}
        self.even = {
            str(axis.size)
            for root in roots
            for spec in _outside_each(root)
            for index, axis in enumerate(spec.axes)
            if axis.is_per_item and not (index == 1 and self._can_be_cut(spec))
        }

    def _can_be_cut(self, spec: nodes.TensorSpec) -> bool:
        is_along_an_axis = any(clause.axis is not None for clause in spec.clauses)
        return self._can_be_ragged(spec) and not is_along_an_axis

    def _can_be_ragged(self, spec: nodes.TensorSpec) -> bool:
        has_rows = len(spec.axes) > 1 and spec.axes[1].is_per_item and not spec.axes[0].many
        is_own = spec.framework in (None, self._dry_run.name)
        return has_rows and is_own and self._dry_run.has_ragged_tensors

    def lengths(
        self, specs: list[nodes.TensorSpec], axes: list[tuple[int, Size]], place: Place
    ) -> tuple[int, ...]:
        """The length of each row of a tensor with these axes; empty if it is not to be ragged."""
        if place.position or not any(map(self._can_be_ragged, specs)):
            return ()
        (count, _), (first, name) = axes[:2]
        step = first > 1 and name not in self.even
        return tuple(first + step * row for row in range(count))

    def cut(self, tensor: Any, lengths: tuple[int, ...]) -> Any:
        """`tensor` with its rows cut to `lengths`."""
        self._made[lengths] = self._dry_run.ragged(tensor, lengths, self._made.get(lengths))
        return self._made[lengths]


def _outside_each(node: nodes.Node) -> list[nodes.TensorSpec]:
    if isinstance(node, nodes.TensorSpec):
        return [node]
    if isinstance(node, (nodes.Each, nodes.Leaves, nodes.Tree)):
        return []
    return [spec for child in nodes.children(node) for spec in _outside_each(child)]
