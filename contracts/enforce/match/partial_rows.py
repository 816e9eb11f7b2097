"""Whether the elements that a clause judges together can be had together, and how."""

from __future__ import annotations

from collections.abc import Iterator

from tensor_contracts.backends.protocols.tensors import RAGGED, Facts, Unchecked
from tensor_contracts.backends.value_tests import ValueTest
from tensor_contracts.enforce.clauses.bad_values import BadValues, find_bad_values
from tensor_contracts.enforce.clauses.clause import ValueClause


def refuse_partial_rows(clause: ValueClause, facts: Facts) -> None:
    """Raise `Unchecked` if they lie in several processes, or across the gaps of ragged rows."""
    shape = facts.shape or ()
    spanned = clause.axes_spanned(len(shape))
    if spanned and not set(spanned).isdisjoint(facts.backend.split_axes(facts.value)):
        raise Unchecked(f"this process holds only a part of {clause.axis_words}")
    if len(spanned) != 1 or RAGGED not in shape[spanned[0] :]:
        return
    if clause.skips_gaps and not shape.index(RAGGED) == spanned[0] == len(shape) - 1:
        raise Unchecked(
            "the clause holds only after a tensor's ragged axes, or along its only one if "
            "that is the last"
        )
    if len(shape) - spanned[0] > 2 and RAGGED in shape[spanned[0] + 1 :]:
        raise Unchecked("the rows that it would add up differ in length")


def must_be_taken_apart(facts: Facts, axis: int) -> bool:
    """Whether one array of all the elements would join rows, or add rows that are only padding.

    A backend makes that array by padding `[b ?n]`, and by laying the rows of `[b ?n d]` end to end.
    `axis` is that of the clause, counted from the end.
    """
    shape = facts.shape or ()
    is_inner = len(shape) > 2 and RAGGED in shape and axis != -len(shape)
    return is_inner and (RAGGED in shape[2:] or axis == 1 - len(shape))


def first_bad_part(
    facts: Facts, axis: int, test: ValueTest
) -> tuple[tuple[int, ...], BadValues] | None:
    """The index of the first row that fails, in a tensor that `must_be_taken_apart`, and how."""
    backend = facts.backend
    if backend.screens_ragged_rows and backend.screen([(facts.value, test)]):
        return None
    parts = dict(_parts_of(facts, axis))
    if not backend.screen([(part.value, test) for part in parts.values()]):
        for index, part in parts.items():
            if (found := find_bad_values(part, test)) is not None:
                return index, found
    return None


def _parts_of(
    facts: Facts, axis: int, index: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], Facts]]:
    for row in range((facts.shape or (0,))[0]):
        part = facts.backend.describe(facts.value[row])
        assert part is not None
        if must_be_taken_apart(part, axis):
            yield from _parts_of(part, axis, (*index, row))
        else:
            yield (*index, row), part
