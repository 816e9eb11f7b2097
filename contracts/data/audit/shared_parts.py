"""Finding the parts by which two sources can be compared, if their structures differ."""

from __future__ import annotations

from typing import NamedTuple

from tensor_contracts.data.audit.profile import Column, Part, Profile
from tensor_contracts.data.audit.remarks import count_of, listed


class Shared(NamedTuple):
    """What the samples of two sources have in common."""

    columns: tuple[Column, ...] | None  # to read a source by, in this order; `None` for all
    stale: tuple[bool, bool] = (False, False)  # for each source, whether its hashes hold more
    left_out: tuple[Part, ...] = ()  # the parts that the other source lacks
    is_possible: bool = True


def shared_by(ours: Profile, theirs: Profile) -> Shared:
    a, b = _columns(ours), _columns(theirs)
    if not a or not b:  # nothing could be read, which is said elsewhere
        return Shared(None)
    both = [key for key in a if key in b and _is_filled(a[key]) == _is_filled(b[key])]
    usual = [_usual(a, ours), _usual(b, theirs)]
    left_out = tuple(part for side in usual for key, part in side.items() if key not in both)
    hashed = [{key: part for key, part in side.items() if part.is_hashed} for side in usual]
    if not any(key in both for side in hashed for key in side):
        # The parts have other names, as a tuple's and a dict's have, and may pair up in order.
        first, second = ([part.commonest("rank") for part in side.values()] for side in hashed)
        apart = tuple(part for part in left_out if not part.is_hashed)
        are_paired = len(usual[0]) == len(usual[1])
        return Shared(None, left_out=() if are_paired else apart, is_possible=first == second)
    ours_stale, theirs_stale = (any(key not in both for key in side) for side in hashed)
    orders = {tuple(key for key in side if key in usual[0] and key in usual[1]) for side in usual}
    stale = ours_stale, theirs_stale or len(orders) > 1
    return Shared(tuple(both) if any(stale) else None, stale, left_out)


def _columns(profile: Profile) -> dict[Column, Part]:
    """The outermost part of each column. A sample that could not be read leaves a bare root."""
    columns: dict[Column, Part] = {}
    for part in profile.parts.values():
        if part.trail or part.looks:
            columns.setdefault(part.column, part)
    return columns


def _usual(columns: dict[Column, Part], profile: Profile) -> dict[Column, Part]:
    """The columns that most samples have. Those of paths and `None` are not counted."""
    return {
        key: part
        for key, part in columns.items()
        if not part.looks or count_of(part.looks.values()) * 2 > len(profile.hashes)
    }


def _is_filled(part: Part) -> bool:
    """A test set often has `None` or an empty list in the place of its labels."""
    return any(look.size_bits for look, _ in part.by_look())


def paths_of(profile: Profile) -> str:
    return listed([part.path for part in _columns(profile).values()], 4)
