"""Ways to arrange drawn elements so that they may satisfy a predicate.

Nothing tells what a predicate asks for. So the tensors that it takes are arranged in each of the
ways that conditions on tensors commonly ask for, until it holds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.match.places import Place
from tensor_contracts.spec.nodes import Required

_MAX_STEPS = 8  # between the tensors of one predicate
_REDRAWS = 6


class Way(NamedTuple):
    """`change` gets an array of rank 2 or more, and its number among the predicate's tensors."""

    change: Callable[[Any, int], Any] = lambda x, number: x
    seed: int | None = None  # which all those tensors share, so that they are drawn alike


def _stepped(x: Any, steps: int) -> Any:
    """Greater with each step. Floats between 0 and 1 stay there."""
    return x * (steps + 1) / (steps + 2) if x.dtype.kind == "f" else x + steps


def _positive_definite(x: Any) -> Any:
    size = x.shape[-1]
    return (x @ x.swapaxes(-1, -2) / size + np.eye(size)) / 2 if x.shape[-2] == size else x


WAYS = (
    Way(seed=0),
    Way(lambda x, _: np.sort(x, -1)),
    Way(lambda x, _: np.sort(x, -1)[..., ::-1]),
    Way(lambda x, _: np.sort(x, -2)),
    Way(_stepped, seed=0),
    Way(lambda x, number: _stepped(x, max(_MAX_STEPS - number, 0)), seed=0),
    Way(lambda x, _: x / x.sum(-1, keepdims=True)),
    Way(lambda x, _: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    Way(lambda x, _: x - x.mean(-1, keepdims=True)),
    Way(lambda x, _: _positive_definite(x)),
    Way(lambda x, _: np.tril(x)),
    Way(lambda x, _: np.triu(x)),
    Way(lambda x, _: -x),
    Way(lambda x, _: x + 1),
    *(Way(seed=seed) for seed in range(1, _REDRAWS + 1)),
    Way(lambda x, _: np.ones_like(x)),
    Way(lambda x, _: np.zeros_like(x)),
    Way(lambda x, _: np.eye(*x.shape[-2:]) + 0 * x),
)


class Arrangement(NamedTuple):
    """The way of all the tensors at or beneath some places, in any item of an `Each`."""

    places: tuple[Place, ...]
    way: Way

    def covers(self, place: Place) -> bool:
        return any(_is_beneath(place, one) for one in self.places)

    def apply(self, array: Any, number: int) -> Any:
        if array.dtype.kind not in "fiub" or not array.size:
            return array
        numbers = array if array.dtype.kind == "f" else array.astype("int64")
        with np.errstate(all="ignore"):
            changed = self.way.change(np.atleast_2d(numbers), number).reshape(array.shape)
        is_usable = np.isfinite(changed).all()
        return np.array(changed, array.dtype) if is_usable else array


def to_try(matcher: Matcher) -> Iterator[Arrangement]:
    """What might mend the first violation, if that is a predicate's."""
    seen = matcher.violations[0].seen
    if not (isinstance(seen.node, Required) and seen.facts is not None):
        return
    places: tuple[Place, ...] = (seen.place,)
    for call in matcher.declaration.before_the_body:
        if seen.node.predicates == (call.predicate,) and len(call.takes) > 1:
            places = tuple(Place(take.source) for take in call.takes)
    for group in dict.fromkeys([places, *((place,) for place in places)]):
        yield from (Arrangement(group, way) for way in WAYS)


def _is_beneath(place: Place, above: Place) -> bool:
    steps = zip(_keys(place), _keys(above), strict=False)
    is_deeper = len(place.trail) >= len(above.trail)
    return (
        place.root == above.root and is_deeper and all(None in (a, b) or a == b for a, b in steps)
    )


def _keys(place: Place) -> list[Hashable]:
    """The keys of its trail, with `None` for the position in an `Each`."""
    return [None if key in place.position else key for _, key in place.trail]
