"""Samples that come more than once: duplicates, and what workers or ranks repeat."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.data.audit.hashing import NO_HASH, PLAIN, RICH, levels, slices, telling_bits
from tensor_contracts.data.audit.profile import Part, Profile
from tensor_contracts.data.audit.remarks import MAX_POSITIONS, Sign

CERTAIN_BITS = 24
"""Two independent runs of random draws agree in this many bits once in 16 million times."""
TELLING = 0.9
"""Contents tell samples apart if they have this many different values for each sample."""

_LEAST_SHARED = 12  # small samples, such as labels, that two readers must have in common
_LEAST_IN_ORDER = 24
_NARROW = 6  # columns, among which one coincidence means nothing


def is_beyond_chance(profile: Profile, pairs: float, equal: int) -> bool:
    """Whether `equal` short rows, among so many `pairs` of rows, must be copies.

    Measurements are often rounded, so that two flowers of the iris set are the same. How likely
    that is shows in how often each column repeats a value, in the first samples.
    """
    width, count = (Counter(map(len, profile.short_rows)).most_common(1) or [(0, 0)])[0]
    rows = {row for row in profile.short_rows if len(row) == width}
    if count < 0.9 * len(profile.short_rows) or len(rows) * 2 < count or len(rows) < 8:
        return False
    bits = 0.0
    for column in zip(*rows, strict=True):
        alike = sum(n * (n - 1) for n in Counter(column).values()) / (len(rows) * (len(rows) - 1))
        # Columns that do repeat tend to go together, so they count half.
        bits += -math.log2(alike) / 2 if alike else 2 * math.log2(len(rows))
    return bits >= math.log2(max(pairs, 1)) + 10 and (equal > 1 or width > _NARROW)


def duplicates(profile: Profile, index_of: Callable[[int], int]) -> Iterator[Sign]:
    hashes = profile.hashes.values()
    copies, originals, bits = [], [], telling_bits(hashes)
    if profile.hashes.has_names:
        # Where many samples differ only by an id, it stands for data that is loaded later.
        contents, samples = (profile.hashes.count_distinct(RICH, told) for told in (bits, None))
        if contents < (0.4 if profile.has_pictures else TELLING) * samples:
            return
    for (places,) in slices(hashes):
        places = places[levels(hashes[places]) >= PLAIN]
        _, first, group = np.unique(hashes[places] & bits, return_index=True, return_inverse=True)
        is_copy = first[group] != np.arange(len(places))
        copies.append(places[is_copy].astype(np.uint32))
        originals.append(places[first[group[is_copy]]].astype(np.uint32))
    copy, original = np.concatenate(copies), np.concatenate(originals)
    is_rich = levels(hashes[copy]) == RICH
    if not is_beyond_chance(profile, len(hashes) ** 2 / 2, len(copy) - int(is_rich.sum())):
        copy, original = copy[is_rich], original[is_rich]
    copy, original = (profile.hashes.positions_of(places) for places in (copy, original))
    if index_of is not int:  # a Subset that lists an index twice does so on purpose
        differ = [index_of(a) != index_of(b) for a, b in zip(copy, original, strict=True)]
        copy, original = copy[differ], original[differ]
    if len(copy):
        members, at = np.union1d(copy, original), np.minimum(copy, original).argmin()
        earlier, later = sorted(index_of(int(one[at])) for one in (copy, original))
        words = "They are duplicates of each other."
        if len(members) > 2:
            words = f"Each has a duplicate among them: {later} is the same as {earlier}."
        yield Sign("duplicates", words, members[:MAX_POSITIONS].tolist(), len(members))


class Lane(NamedTuple):
    """What one worker or rank gave of a stream."""

    hashes: Any
    opening: list[tuple[Any, ...]]
    parts: list[Part]


def lane(profile: Profile) -> Lane:
    return Lane(profile.hashes.with_names(), profile.opening, list(profile.parts.values()))


def lanes_of_workers(profile: Profile, workers: Sequence[int]) -> list[Lane]:
    """`workers` has the number of the worker that gave each sample."""
    by = np.asarray(workers)[: len(profile.hashes)]
    whole = lane(profile)
    hashes, opening = whole.hashes[: len(by)], list(zip(whole.opening, by, strict=False))
    return [
        Lane(hashes[by == n], [x for x, k in opening if k == n], whole.parts)
        for n in range(int(by.max(initial=0)) + 1)
    ]


def repeated_stream(lanes: list[Lane], who: str) -> Iterator[Sign]:
    """The sign "repeated" is certain, and "same order" is not. `who` is "worker" or "rank"."""
    how = {
        "worker": "Give each its share, by torch.utils.data.get_worker_info().",
        "rank": "Give each its share, by its rank and the world size.",
    }[who]
    same = 1 + sum(_gives_the_same(lanes[0].hashes, one.hashes) for one in lanes[1:])
    if same > 1:
        which = f"Each of the {same} {who}s" if same == len(lanes) else f"Each of {same} {who}s"
        times = "twice" if same == 2 else f"{same} times"
        words = f"{which} repeats the same stream, so an epoch has every sample {times}."
        yield Sign("repeated", f"{words} {how}")
    elif len(lanes) > 1 and who == "worker" and _is_short_echo(lanes):
        words = "The workers give the same few samples. Does each repeat the whole stream?"
        yield Sign("same order", f"{words} {how}")
    elif len(lanes) > 1 and (part := _part_in_step(lanes[0], lanes[1])):
        words = (
            f"The {who}s give the same {part.path} in the same order, and only other parts "
            f"differ. Does each {who} repeat the whole stream, with its own augmentations?"
        )
        yield Sign("same order", f"{words} {how}")


def _gives_the_same(ours: Any, theirs: Any) -> bool:
    """Readers that draw at random from one pool also meet, but each then repeats itself too."""
    known = own = other = shared = rich = 0
    for here, there in slices(ours, theirs):
        a, b = ours[here], theirs[there]
        known += int(np.count_nonzero(a))
        a, b = np.unique(a[a != NO_HASH]), np.unique(b[b != NO_HASH])
        both = np.intersect1d(a, b, assume_unique=True)
        own, other, shared = own + len(a), other + len(b), shared + len(both)
        rich += int(np.count_nonzero(levels(both) == RICH))
    length = min(len(ours), len(theirs))
    if shared > 1 and np.array_equal(ours[:length], theirs[:length]):
        if rich > 1 or _is_irregular(ours[:256].tolist()):
            return True
    if shared < 0.9 * max(own, other) or (shared < _LEAST_SHARED and rich < 2):
        return False
    return bool(own >= 0.9 * known or (rich > 1 and np.array_equal(np.sort(ours), np.sort(theirs))))


def _is_short_echo(lanes: list[Lane]) -> bool:
    """Whether all readers give one run of different samples, too short to be sure about."""
    first = lanes[0].hashes
    is_short = 3 <= len(first) < _LEAST_SHARED and len(set(first.tolist())) == len(first)
    return is_short and all(np.array_equal(first, one.hashes) for one in lanes[1:])


def _part_in_step(first: Lane, second: Lane) -> Part | None:
    """A part that two readers give in the same order, where no counter or cycle explains that."""
    pairs = list(zip(first.opening, second.opening, strict=False))
    if len(pairs) < _LEAST_IN_ORDER or {len(x) for pair in pairs for x in pair} != {
        len(first.parts)
    }:
        return None
    for column, part in enumerate(first.parts):
        ours = [one[column] for one, _ in pairs]
        if ours == [one[column] for _, one in pairs]:
            if (part.role == "id" and len(set(ours)) == len(ours)) or _is_irregular(ours):
                return part
    return None


def _is_irregular(numbers: list[Any]) -> bool:
    steps = [after - before for before, after in zip(numbers, numbers[1:], strict=False)]
    stretches = [tuple(steps[start : start + 12]) for start in range(len(steps) - 11)]
    changes = sum(a != b for a, b in zip(steps, steps[1:], strict=False))
    is_long = len(numbers) >= _LEAST_IN_ORDER and changes * 2 >= len(steps)
    return is_long and len(set(stretches)) >= 0.8 * len(stretches)


def bits_in(draws: Sequence[int]) -> float:
    """How unlikely a run of draws is, by how often each outcome occurs in it."""
    return sum(count * math.log2(len(draws) / count) for count in Counter(draws).values())


def same_augmentations(redraws: list[list[int]]) -> Iterator[Sign]:
    """Each worker has read one sample several times. The results differ, but in the same way."""
    runs = Counter(tuple(run) for run in redraws if bits_in(run) >= CERTAIN_BITS)
    if runs and (same := max(runs.values())) > 1:
        yield Sign(
            "augmentations",
            f"{same} workers draw the same random augmentations. Each has a copy of one generator, "
            "or is given the same seed. Seed it in worker_init_fn, from get_worker_info().seed.",
        )
