"""Sets of axes that have been found to share one size."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tensor_contracts.infer.code.symbols import value_of
from tensor_contracts.infer.recording.calls import Call
from tensor_contracts.infer.recording.outlines import OPEN, UNEVEN
from tensor_contracts.infer.sizes.drafts import AxisDraft
from tensor_contracts.spec.sizes import Size


class Group:
    def __init__(self, axis: AxisDraft) -> None:
        self.axes = [axis]
        self.sizes = {call: size for call, size in axis.sizes.items() if size != OPEN}
        self.open_in = axis.sizes.keys() - self.sizes.keys()  # the calls that left it unknown
        self.name = ""  # that the code gives it
        self.formula: Size | None = None  # in other axes, and in what a spec can read
        self.is_decided = False  # by the code, though there is no formula
        self.is_free = False  # if so, what it has equalled so far shows nothing
        self.broadcasts_to: Group | None = None

    @property
    def symbol(self) -> str:
        return self.axes[0].symbol

    @property
    def role(self) -> str:
        return self.axes[0].role

    @property
    def is_uneven(self) -> bool:
        """Whether it has differed among the items of a collection."""
        return any(size < UNEVEN for size in self.sizes.values())

    @property
    def varies(self) -> bool:
        return len(set(self.sizes.values())) > 1 or self.is_uneven

    @property
    def constant(self) -> int | None:
        """The one number that it has always been."""
        return None if self.varies or self.open_in else next(iter(self.sizes.values()))

    @property
    def is_of_results(self) -> bool:
        return all(axis.tensor.is_result for axis in self.axes)

    def agrees_with(self, other: Group) -> bool:
        """Whether some call has had both, and each that has had both has had them alike."""
        both = self.sizes.keys() & other.sizes.keys()
        if self.open_in & other.sizes.keys() or other.open_in & self.sizes.keys():
            return False  # a trace that knows only one of them shows that they are independent
        # Sizes that were only ever unknown show nothing, but a batch keeps its size as a rule.
        are_first = self.axes[0].is_first and other.axes[0].is_first
        met = both or (are_first and self.open_in & other.open_in)
        return bool(met) and all(self.sizes[call] == other.sizes[call] for call in both)

    def varies_with(self, other: Group) -> bool:
        shared = {size for call, size in self.sizes.items() if call in other.sizes}
        return self.agrees_with(other) and (len(shared) > 1 or any(n < UNEVEN for n in shared))


class Groups:
    """All the axes of one function. A ragged axis is in no group."""

    def __init__(self, axes: Iterable[AxisDraft], calls: Sequence[Call]) -> None:
        self._of = {x.symbol: Group(x) for x in axes if UNEVEN not in x.sizes.values()}
        self._fitted: set[tuple[AxisDraft, AxisDraft]] = set()
        self._numbers = [
            {f"{{{path}}}": n for path, n in zip(call.paths, call.numbers, strict=True)}
            for call in calls
        ]

    def all(self) -> list[Group]:
        """The groups, in the order of their first axes."""
        return list(dict.fromkeys(self._of.values()))

    def get(self, symbol: object) -> Group | None:
        return self._of.get(symbol) if isinstance(symbol, str) else None

    def join(self, a: Group, b: Group) -> None:
        order = self.all()
        first, second = sorted([a, b], key=order.index)
        if first is second or (a.formula is not None and b.formula not in (None, a.formula)):
            return
        first.axes += second.axes
        first.sizes.update(second.sizes)
        first.open_in |= second.open_in
        first.name = first.name or second.name
        first.is_free = first.is_free or second.is_free
        first.formula = second.formula if first.formula is None else first.formula
        self._of.update({axis.symbol: first for axis in second.axes})

    def note_fitted(self, fitted: Iterable[tuple[Size, Size]]) -> None:
        """Each pair is a size, and an axis of a tensor that the code resizes to it."""
        axes = {axis.symbol: axis for group in self.all() for axis in group.axes}
        for target, axis in ((axes.get(str(a)), axes.get(str(b))) for a, b in fitted):
            if target and axis and target.tensor is not axis.tensor:
                self._fitted.update((target, one) for one in axis.tensor.axes[1:])

    def are_fitted(self, a: Group, b: Group) -> bool:
        """Whether the code resizes one to the other, which shows that they may differ."""
        pairs = itertools.product(a.axes, b.axes)
        return any((x, y) in self._fitted or (y, x) in self._fitted for x, y in pairs)

    def confirm(self, group: Group, formula: Size) -> bool:
        """Whether `formula` has given the size of `group` in every call."""

        def gives(call: int, size: int) -> bool:
            def look_up(symbol: str) -> int | None:
                other = self._of.get(symbol)
                found = other.sizes.get(call) if other else self._numbers[call].get(symbol)
                return found if found is not None and found >= 0 else None

            return value_of(formula, look_up) == size

        return bool(group.sizes) and all(gives(*pair) for pair in group.sizes.items())

    def reads_equal_to(self, sizes: dict[int, int]) -> list[str]:
        """All that a spec could read, and that has had these sizes in these calls."""
        candidates = self._numbers[next(iter(sizes))] if sizes else ()
        return [
            x for x in candidates if all(self._numbers[c].get(x) == n for c, n in sizes.items())
        ]
