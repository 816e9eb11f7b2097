"""The calls of one function that are worth keeping.

A call is kept while there are few, and after that only if it shows something that no kept call
does. So memory is bounded, and still any linear relation among the sizes of the kept calls, such
as `a == b`, `a == 8` or `a == 2*b + c`, holds for every call that was ever made.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensor_contracts.infer.recording.outlines import OTHER, Outline

MAX_LAYOUTS = 200
TOO_MANY_LAYOUTS = f"its calls have more than {MAX_LAYOUTS} different structures"
_ALWAYS_KEPT = 24  # for each layout
_MAX_REMEMBERED = 256


class Call(NamedTuple):
    """One call, or one item that a generator has yielded."""

    names: tuple[str, ...]  # of the parameters that were given a value
    arguments: tuple[Outline, ...]
    paths: tuple[str, ...]  # of what a spec could read, such as "self.width"
    numbers: tuple[int, ...]  # what those held when the call began
    result: Outline = OTHER
    raised: str = ""  # the class of the error, where there is no result

    def with_sizes(self, change: Callable[[int], int]) -> Call:
        arguments = tuple([one.with_sizes(change) for one in self.arguments])
        return self._replace(arguments=arguments, result=self.result.with_sizes(change))

    def has_tensors(self) -> bool:
        return any(one.has_tensors() for one in (*self.arguments, self.result))


class CallLog:
    """`calls` are those that were kept. With more than `MAX_LAYOUTS` layouts it `is_incomplete`."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.is_incomplete = False
        self._remembered: set[Call] = set()
        self._layouts: dict[Call, _Rows] = {}

    def add(self, call: Call) -> bool:
        """Take note of a call, and say whether it was kept."""
        if call in self._remembered:
            return False
        if len(self._remembered) < _MAX_REMEMBERED:
            self._remembered.add(call)
        outlines = (*call.arguments, call.result)
        bare = [one.without_sizes() for one in outlines]
        layout = call._replace(arguments=tuple(bare[:-1]), numbers=(), result=bare[-1])
        if layout not in self._layouts:
            if len(self._layouts) == MAX_LAYOUTS:
                self.is_incomplete = True
                return False
            self._layouts[layout] = _Rows()
        row = (1, *call.numbers, *(size for one in outlines for size in one.all_sizes()))
        is_news = self._layouts[layout].add(row)
        if is_news:
            self.calls.append(call)
        return is_news


class _Rows:
    """The sizes of the calls of one layout. A row opens with 1, for the constant of a relation."""

    def __init__(self) -> None:
        self._first: set[Sequence[int]] = set()
        self._traits: set[tuple[int, int]] = set()
        self._relations: list[dict[int, int]] = []  # factors by column, whose sum is always 0

    def add(self, row: Sequence[int]) -> bool:
        if not self._first:
            self._relations = [{column: 1} for column in range(len(row))]
        is_early = len(self._first) < _ALWAYS_KEPT and row not in self._first
        if is_early:
            self._first.add(row)
        return self._breaks_a_relation(row) | self._has_a_new_trait(row) | is_early

    def _has_a_new_trait(self, row: Sequence[int]) -> bool:
        """Whether a size is for the first time 0, 1, odd, even or uneven among items."""
        known = len(self._traits)
        self._traits.update(enumerate([max(n, -1) if n < 2 else 2 + n % 2 for n in row]))
        return len(self._traits) > known

    def _breaks_a_relation(self, row: Sequence[int]) -> bool:
        """If so, the relations are reduced to those that still hold, by one step of elimination."""
        errors = [sum([factor * row[i] for i, factor in one.items()]) for one in self._relations]
        if not any(errors):
            return False
        at = next(i for i, error in enumerate(errors) if error)
        pivot, pivot_error = self._relations.pop(at), errors.pop(at)
        for i, error in enumerate(errors):
            if error:
                old = self._relations[i]
                new = {
                    k: old.get(k, 0) * pivot_error - pivot.get(k, 0) * error for k in old | pivot
                }
                divisor = math.gcd(*new.values())
                self._relations[i] = {k: factor // divisor for k, factor in new.items() if factor}
        return True
