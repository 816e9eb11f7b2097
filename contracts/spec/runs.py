"""Cutting a shape between the runs of a spec that has several, as `[*a n *b m]` has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensor_contracts.spec.nodes import Axis, TensorSpec


class Lengths(NamedTuple):
    """How many axes each entry of a spec takes. Those of its one free run have `None`."""

    known: tuple[Any, ...]

    @property
    def free(self) -> int:
        """How often the free run occurs."""
        return sum(length is None for length in self.known)

    def at_rank(self, rank: int) -> tuple[int, ...] | None:
        """The number of axes of each entry, in a shape of this rank; `None` if there is no cut."""
        rest = rank - sum(filter(None, self.known))
        if rest < 0 or (rest % self.free if self.free else rest):
            return None
        return tuple(rest // self.free if length is None else length for length in self.known)


def lengths_of(spec: TensorSpec, length_of: Callable[[Axis], Any]) -> Lengths | None:
    """What `length_of` knows of the runs, if it knows all of them but one."""
    known = tuple(
        (None if axis.takes_any_length else length_of(axis)) if axis.many else 1
        for axis in spec.axes
    )
    free = {axis for axis, length in zip(spec.axes, known, strict=True) if length is None}
    return Lengths(known) if len(free) < 2 else None
