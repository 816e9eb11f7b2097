"""How a predicate is called: which values it takes, and what came of one call."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tensor_contracts.backends.predicates import call_unrecorded
from tensor_contracts.spec.predicates import Predicate

RESULT = "return"
# What is done where a value is None: it is passed, or left to its default, or nothing is checked.
PASS, OMIT, SKIP = range(3)


class Take(NamedTuple):
    """One parameter of a predicate."""

    source: str  # an argument of the call, or RESULT
    keyword: str | None  # None if it is passed by position
    if_none: int


class PredicateCall(NamedTuple):
    """A predicate, and the values that it takes."""

    predicate: Predicate
    takes: tuple[Take, ...] = (Take("", None, PASS),)  # that of a spec takes its one value

    @property
    def takes_the_result(self) -> bool:
        return any(take.source == RESULT for take in self.takes)

    def key(self, values: Sequence[Any]) -> Hashable:
        """What is the same for two calls on the very same objects."""
        return self.predicate, *map(id, values)

    def run(self, values: Sequence[Any]) -> Outcome:
        """Call the predicate with a value for each of `takes`."""
        given = spelled(self.takes, values)
        try:
            answer = given is None or call_unrecorded(self.predicate.function, *given)
        except Exception as error:
            return Outcome(values, None, error)
        return Outcome(values, answer)


class Outcome(NamedTuple):
    """What a predicate returned or raised. It keeps `values` alive, so that their ids hold."""

    values: Sequence[Any]
    answer: Any
    error: Exception | None = None


def spelled(
    takes: Sequence[tuple[str, str | None, int]], values: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments for a predicate; `None` if it is not to be called. Dynamo traces this."""
    args, kwargs = [], {}
    for i, (_, keyword, if_none) in enumerate(takes):
        value = values[i]
        if value is None and if_none != PASS:
            if if_none == SKIP:
                return None
        elif keyword is None:
            args.append(value)
        else:
            kwargs[keyword] = value
    return args, kwargs


class _HandedOver(threading.local):
    """The outcome that the fast path could not pass. The matcher judges it, and calls no more."""

    outcomes: dict[Hashable, Outcome] | None = None


handed_over = _HandedOver()
