"""Holding the rows of ragged axes to their `?n`.

Row `i` of `[b ?n]` has the `?n` of item `i` of an `Each`. On an axis that is not ragged, every row
has the same size. Rows take no part in the choice among alternatives, and are compared after it.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import Any

from tensor_contracts.backends.protocols.rows import Rows
from tensor_contracts.backends.protocols.tensors import RAGGED, Unchecked
from tensor_contracts.backends.unknown import apply
from tensor_contracts.enforce.match.bindings import Binding, Claim
from tensor_contracts.enforce.match.match_state import MatchState, Skipped
from tensor_contracts.enforce.match.places import Seen, show_sizes
from tensor_contracts.enforce.report.sentences import origin_of
from tensor_contracts.spec.item_names import item_names
from tensor_contracts.spec.sizes import names_in


def compare_rows(
    state: MatchState, earlier_sizes: int, earlier_rows: int, earlier_lists: int
) -> None:
    """Compare the rows with each other and with the items. The earlier ones agree already."""
    sizes = state.bindings.sizes
    new_keys = set(list(sizes)[earlier_sizes:])
    groups: dict[Hashable, list[tuple[Claim, bool]]] = {}
    for number, claim in enumerate(state.rows):
        key = claim.seen.place.key(str(claim.axis.size))
        groups.setdefault(key, []).append((claim, number >= earlier_rows))
    items, awaited = _items_by_container(state), _awaited(state)
    with_lists = _above([*sizes, *awaited])
    for key, claims in groups.items():
        assert isinstance(key, tuple)
        name, owner, position = key
        ragged = [one for one in claims if one[0].actual is RAGGED]
        first, is_new = (ragged or claims)[0]
        try:
            named = _NamedRows(state, first)
            for claim in [claim for claim, is_fresh in ragged[1:] if is_fresh]:
                named.compare_rows(claim)
            if ragged and key in sizes and (is_new or key in new_keys):
                named.compare_one_size(sizes[key])
            for seen, length in state.lists[0 if is_new else earlier_lists :] if ragged else ():
                if seen.place.key(name) == key and name in item_names(seen.node):
                    named.compare_count(seen, length)
            for row in items.get((owner, position), ()):
                item_key = (name, owner, (*position, row))
                if item_key in sizes and (is_new or item_key in new_keys):
                    named.compare_item(sizes[item_key], row)
                elif item_key in awaited and item_key not in sizes:
                    named.bind_item(item_key, row)
            if ragged and key in awaited and key not in sizes:
                raise Unchecked("it differs from row to row, so the tensor cannot compute with it")
            if key in with_lists and named.depth > 1:
                raise Unchecked("a list is compared only with the rows of axis 1")
        except Unchecked as why:
            state.skipped.append(Skipped(f"the size {name} of", first.seen, str(why)))


def _items_by_container(state: MatchState) -> dict[Hashable, dict[int, None]]:
    """The indices of the items that have been met, by the owner and position of their `Each`."""
    items: dict[Hashable, dict[int, None]] = {}
    for place in (seen.place for seen in state.seen):
        if place.position and type(row := place.position[-1]) is int and row >= 0:
            items.setdefault((place.owner, place.position[:-1]), {})[row] = None
    return items


def _awaited(state: MatchState) -> set[Hashable]:
    """The names that an axis or a clause waits for."""
    waiting = [(claim.seen, claim.axis.size or 0) for claim in state.bindings.pending]
    waiting += [(seen, bound) for seen, clause in state.clauses for bound in clause.bounds]
    return {seen.place.key(name) for seen, size in waiting for name in names_in(size)}


def _above(keys: Iterable[Hashable]) -> set[Hashable]:
    """For each name of an item, its keys at every position that lies above the item."""
    own = (key for key in keys if isinstance(key, tuple))
    return {(name, owner, at[:depth]) for name, owner, at in own for depth in range(len(at))}


def _rows_of(claim: Claim) -> Rows:
    facts = claim.seen.facts
    assert facts is not None and claim.index is not None
    return facts.backend.rows_of(facts.value, claim.index)


class _NamedRows:
    """The first axis that has a name, a ragged one if any is. Others are compared with it."""

    def __init__(self, state: MatchState, claim: Claim) -> None:
        self._state, self._claim, self._name = state, claim, claim.axis.size
        self._origin = f"from {claim.seen.place} axis {show_sizes(claim.index)}"

    @functools.cached_property
    def _rows(self) -> Rows | None:
        return _rows_of(self._claim) if self._claim.actual is RAGGED else None

    @property
    def depth(self) -> int:
        return 1 if self._rows is None else self._rows.depth

    def compare_rows(self, claim: Claim) -> None:
        own, other, place = self._rows, _rows_of(claim), claim.seen.place
        assert own is not None
        if own.are_surely(other):
            return
        said = (f"{place} has ", other.count, f" rows for {self._name}, but there are ", own.count)
        violations = len(self._state.violations)
        self._demand(other.count, own.count, claim.seen, (*said, f" ({self._origin})."))
        if len(self._state.violations) == violations:
            other, own = own.alongside(other), other.alongside(own)
            row = own.first_unlike(other)
            self._demand_row(claim, other, row, own.length(row), self._origin)

    def compare_one_size(self, binding: Binding) -> None:
        """Hold every row to the size of an axis that is not ragged."""
        rows, violations = self._rows, len(self._state.violations)
        assert rows is not None
        for row in (0, rows.first_unlike(None)):
            if len(self._state.violations) == violations:
                self._demand_row(self._claim, rows, row, binding.size, origin_of(binding))

    def compare_count(self, seen: Seen, length: int) -> None:
        """Hold a list whose items use the name to one item for each row."""
        if self._rows is not None and self.depth == 1:
            count = self._rows.count
            said = (f"{seen.place} has length {length}, but there are ", count)
            message = (*said, f" rows for {self._name} ({self._origin}).")
            shown = {"expected": show_sizes(count), "actual": str(length)}
            condition = apply("==", length, count)
            self._state.demand(condition, "structure", seen, message, None, None, **shown)

    def bind_item(self, key: Hashable, row: int) -> None:
        """Give an item the size of its row, for its expressions and its bounds."""
        if self.depth == 1:
            binding = Binding(self._length(row), f"{self._origin}, row {row}")
            self._state.bindings.sizes[key] = binding

    def compare_item(self, binding: Binding, row: int) -> None:
        if self.depth > 1:
            return
        length, origin = self._length(row), binding.origin
        if isinstance(origin, Claim) and origin.axis.is_per_item and origin.index is not None:
            seen = origin.seen
            said = (f"{seen.place} has size ", binding.size, " on axis ", origin.index, ", but ")
            message = (*said, f"{self._name} = ", length, f" ({self._origin}, row {row}).")
            self._demand(binding.size, length, seen, message, self._lacks(self._rows, row))
        else:
            self._demand_row(self._claim, self._rows, row, binding.size, origin_of(binding))

    def _length(self, row: int) -> Any:
        return self._claim.actual if self._rows is None else self._rows.length(row)

    def _lacks(self, rows: Rows | None, row: Any) -> Any:
        return rows is not None and apply(">=", row, rows.count)

    def _demand_row(
        self, claim: Claim, rows: Rows | None, row: Any, size: Any, origin: str
    ) -> None:
        length = claim.actual if rows is None else rows.length(row)
        found = (f"{claim.seen.place} has size ", length, " on axis ", claim.index, " in row ", row)
        message: tuple[Any, ...] = (*found, f", but {self._name} = ", size, f" ({origin}).")
        if rows is not None and not rows.can_be_printed:
            other = f"another length than {self._name} ({origin})"
            message = (f"{claim.seen.place} has a row on axis {claim.index} of {other}.",)
        self._demand(length, size, claim.seen, message, self._lacks(rows, row))

    def _demand(
        self, actual: Any, expected: Any, seen: Seen, message: tuple[Any, ...], unless: Any = False
    ) -> None:
        condition = apply("or", unless, apply("==", actual, expected))
        shown = {"expected": show_sizes(expected), "actual": show_sizes(actual)}
        self._state.demand(condition, "shape", seen, message, None, None, **shown)
