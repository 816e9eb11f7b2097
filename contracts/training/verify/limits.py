"""Finding the least and the greatest size that `require` allows a name."""

from __future__ import annotations

import bisect

from tensor_contracts.spec.sizes import Operation
from tensor_contracts.training.verify.sizes import Names, Sizes

_INEQUALITIES = ("<", "<=", ">", ">=")
_UNLIMITED = 2**40
_MAX_STEPS_INWARDS = 1024  # from a bound to a size that also meets a condition such as t % 8 == 0


class Limits:
    """The ends of the range of each free name, found from sizes that are known to be allowed."""

    def __init__(self, names: Names, allowed: list[Sizes], pinned: set[str]) -> None:
        self._names, self._allowed, self._pinned = names, allowed, pinned
        self._requirements = names.requirements

    def to_try(self, free: list[str]) -> list[tuple[str, str, Sizes]]:
        """Each name with "least" or "greatest", and sizes that have it there. 1 is left out."""
        names = [name for name in free if name not in self._names.many]
        # One name's limit can widen another's, as in "t <= s and s <= 512".
        widened = [self._at_end(name, "greatest", self._allowed) for name in names]
        starts = [*self._allowed, *filter(None, widened)]
        found = [
            (name, end, self._at_end(name, end, starts))
            for name in names
            for end in ("least", "greatest")
        ]
        return [(name, end, sizes) for name, end, sizes in found if sizes and sizes[name] > 1]

    def _at_end(self, name: str, end: str, starts: list[Sizes]) -> Sizes | None:
        found = filter(None, (self._moved(name, end, sizes) for sizes in starts))
        return (min if end == "least" else max)(found, key=lambda one: one[name], default=None)

    def _moved(self, name: str, end: str, sizes: Sizes) -> Sizes | None:
        """`sizes` with `name` moved as far as the inequalities let it; `None` if without end."""
        bounds = [
            one
            for one in self._requirements
            if isinstance(one, Operation)
            and one.operator in _INEQUALITIES
            and name in self._names.names_in(one)
        ]

        def is_beyond(size: int) -> bool:
            return not all(self._names.holds(one, sizes | {name: size}) for one in bounds)

        way = range(sizes[name], 0, -1) if end == "least" else range(sizes[name], _UNLIMITED)
        if not bounds or not way or (end == "greatest" and not is_beyond(way[-1])):
            return None
        within = way[: bisect.bisect_left(way, True, key=is_beyond)]
        # The other names follow where they have to, as in "d == h * t".
        pinned = {*self._pinned, name}
        tries = (sizes | {name: size} for size in within[::-1][:_MAX_STEPS_INWARDS])
        return next(filter(None, (self._names.nearest(one, pinned) for one in tries)), None)
