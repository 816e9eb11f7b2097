"""Comparing a dataset with the one that it is audited against."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.backends import datasets, registry
from tensor_contracts.backends.data.files import labelled_file_of
from tensor_contracts.data.audit.hashing import PLAIN, RICH, levels, slices, telling_bits
from tensor_contracts.data.audit.profile import ZERO, Part, Profile
from tensor_contracts.data.audit.remarks import Sign, count_of, counted
from tensor_contracts.data.audit.repeats import is_beyond_chance

OTHER = "the data that this is audited against"
_CHANCE = 1e-5
_LEAST_SAMPLES = 8
_CHANGES = "The split changes with each pass"
_SO = "So in time every validation sample is trained on."


class Split(NamedTuple):
    """What one pass over one of the two sources gave."""

    source: Any
    profile: Profile
    dataset: Any  # in which the positions are indices, if they are
    drawn: Any  # for a loader, whether its sampler gave each index
    index_of: Callable[[int], int]

    def hashes(self) -> Any:
        values = self.profile.hashes.values()
        return values if self.drawn is None else values[self._kept()]

    def positions(self) -> Any:
        positions = self.profile.hashes.positions()
        return positions if self.drawn is None else positions[self._kept()]

    def _kept(self) -> Any:
        positions = self.profile.hashes.positions()
        return np.append(self.drawn, False)[np.minimum(positions, len(self.drawn))]


def in_both(ours: Split, theirs: Split) -> Iterator[Sign]:
    """The samples that are surely in both: by their content, their index or their file."""
    here, there = _equal(ours.hashes(), theirs.hashes(), ours.profile)
    pairs = [(ours.positions()[here], theirs.positions()[there])]
    if ours.dataset is not None and theirs.dataset is not None:
        pairs += [_same_index(ours, theirs), _same_file(ours, theirs)]
    own, other = (np.concatenate(side).astype(np.int64) for side in zip(*pairs, strict=True))
    if len(own):
        members, first = np.unique(own, return_index=True)
        twin = theirs.index_of(int(other[first[0]]))
        which = "It is" if len(members) == 1 else "They are"
        words = (
            f"{which} in both this data and the data that it is audited against, where "
            f"{'it' if len(members) == 1 else 'the first'} is sample {twin}. "
            "A score on samples that were trained on is too good."
        )
        yield Sign("overlap", words, members.tolist(), len(members))


def _equal(ours: Any, theirs: Any, profile: Profile) -> tuple[Any, Any]:
    """The places in `ours` of the samples that are copies of one in `theirs`, and those places."""
    own_places, other_places, plain, within, expected = [], [], 0, 0, 0.0
    share = len(ours) / max(len(ours) + len(theirs), 1)
    bits = telling_bits(ours) | telling_bits(theirs)
    for here, there in slices(ours, theirs):
        here, there = here[levels(ours[here]) >= PLAIN], there[levels(theirs[there]) >= PLAIN]
        a, b = ours[here] & bits, theirs[there] & bits
        distinct, first = np.unique(b, return_index=True)
        is_shared = np.isin(a, distinct)
        own_places.append(here[is_shared])
        other_places.append(there[first[np.searchsorted(distinct, a[is_shared])]])
        every, counts = np.unique(np.append(a, b), return_counts=True)
        repeated = (counts > 1) & (levels(every) == PLAIN)
        both = int(np.isin(every[repeated], a[is_shared]).sum())
        plain, within = plain + both, within + int(repeated.sum()) - both
        expected += (1 - share ** counts[repeated] - (1 - share) ** counts[repeated]).sum()
    own, other = np.concatenate(own_places), np.concatenate(other_places)
    is_rich = levels(ours[own]) == RICH
    if (
        is_beyond_chance(profile, len(ours) * len(theirs), plain)
        or _is_excess(plain, plain + within, expected)
        or (not within and is_rich.sum() >= plain)
    ):
        return own, other
    return own[is_rich], other[is_rich]


def _is_excess(shared: int, repeated: int, expected: float) -> bool:
    """Whether more of the `repeated` short samples lie in both than a random split would put there.

    This is Chernoff's bound. A stratified split parts equal samples a little more often.
    """
    if shared <= 1.5 * expected:
        return False
    surprise = shared * math.log(shared / expected)
    if shared < repeated:
        surprise += (repeated - shared) * math.log((repeated - shared) / (repeated - expected))
    return surprise > -math.log(_CHANCE)


def _same_index(ours: Split, theirs: Split) -> tuple[Any, Any]:
    """Subsets of one dataset have a sample in common, however it is augmented."""
    roots = [datasets.beneath_subsets(one.dataset, 0)[0] for one in (ours, theirs)]
    if roots[0] is not roots[1]:
        return np.empty(0), np.empty(0)
    own, other = ours.positions(), theirs.positions()
    indices = [
        np.fromiter(map(split.index_of, map(int, positions)), np.int64, len(positions))
        for split, positions in ((ours, own), (theirs, other))
    ]
    _, here, there = np.intersect1d(indices[0], indices[1], return_indices=True)
    return own[here], other[there]


def _same_file(ours: Split, theirs: Split) -> tuple[Any, Any]:
    """Two folders of images may share a file, and augment it in different ways."""
    pairs: list[tuple[int, int]] = []
    if all(labelled_file_of(one.dataset, 0) for one in (ours, theirs)):
        files = {file: position for position, file in _files(theirs)}
        found = [(position, file) for position, file in _files(ours) if file in files]
        # Where a file gives several samples, as a film gives clips, they may well differ.
        if len(files) == len(theirs.positions()) and len({file for _, file in found}) == len(found):
            pairs = [(position, files[file]) for position, file in found if os.path.isfile(file)]
    return np.array([own for own, _ in pairs]), np.array([other for _, other in pairs])


def _files(split: Split) -> Iterator[tuple[int, str]]:
    length = len(split.dataset)
    for position in map(int, split.positions()):
        if position < length and (file := labelled_file_of(split.dataset, position)):
            yield position, os.path.abspath(file)


def cut_from_a_reshuffle(ours: Any, theirs: Any) -> Iterator[Sign]:
    """Two pipelines whose steps show that the split changes, whatever their samples are."""
    if datasets.is_pipeline(ours) and datasets.is_pipeline(theirs):
        if registry.pipelines().cut_from_one_reshuffle(ours, theirs):
            yield Sign(
                "split",
                f"{_CHANGES}: both parts are taken from one shuffle, which draws a new order each "
                f"time. {_SO} Split before the shuffle, or give it reshuffle_each_iteration=False.",
            )


def moved(ours: Split, theirs: Split, again: Split) -> Iterator[Sign]:
    """A second pass that has samples of `ours` which the first had not.

    A new order gives no new sample, and what a random augmentation gives is not in `ours`.
    """
    second = again.hashes()
    new = second[~np.isin(second, theirs.hashes())]
    count = len(np.unique(_equal(ours.hashes(), new, ours.profile)[1]))
    if ours.dataset is not None and theirs.drawn is not None and again.drawn is not None:
        fresh = again._replace(drawn=again.drawn & ~theirs.drawn)
        count, new = max(count, len(_same_index(ours, fresh)[0])), fresh.hashes()
    if count > 1 and count * 4 >= len(new):
        yield Sign(
            "split",
            f"{_CHANGES}: a second pass over {OTHER} had "
            f"{counted(count, 'samples')} of this data that the first had not. {_SO} "
            "Split once, before any shuffling.",
        )


def differences(ours: Profile, theirs: Profile) -> Iterator[Sign]:
    """Parts that have another dtype, size or scale in the other data."""
    for trail, own in ours.parts.items():
        other = theirs.parts.get(trail)
        if other is None or not own.looks or not other.looks or own.role == "id":
            continue
        for kind, differ in (("dtype", _dtypes), ("size", _shapes), ("scale", _ranges)):
            if pair := differ(own, other):
                words = f"{own.path} has the {kind} {pair[0]} here, but {pair[1]}"
                yield Sign(kind, f"{words} in {OTHER}.")


def _dtypes(own: Part, other: Part) -> tuple[str, str] | None:
    pair = own.commonest("dtype"), other.commonest("dtype")
    return pair if pair[0] != pair[1] and "list" not in pair else None


def _shapes(own: Part, other: Part) -> tuple[str, str] | None:
    """An axis differs only if it has one size in each, and in more samples than chance explains."""
    if {"list", "text"} & {own.commonest("dtype"), other.commonest("dtype")}:
        return None
    a, b = (part.shapes.get(part.commonest("rank"), ()) for part in (own, other))
    fewest = min(count_of(part.looks.values()) for part in (own, other))
    fixed = [(m, n) for m, n in zip(a, b, strict=False) if m is not None and n is not None]
    if len(a) == len(b) and (fewest < 2 or all(m == n for m, n in fixed)):
        return None
    first, second = (" ".join("_" if n is None else str(n) for n in shape) for shape in (a, b))
    return f"[{first}]", f"[{second}]"


def _ranges(own: Part, other: Part) -> tuple[str, str] | None:
    """Nearly all samples of one are several times larger; or only one has negative values."""
    is_image = own.commonest("rank") >= 2 and not own.is_target
    if not (is_image or all("float" in part.commonest("dtype") for part in (own, other))):
        return None
    if own.role in ("mask", "other"):
        return None
    seen = [_magnitudes(part) for part in (own, other)]
    is_large = own.commonest("size_bits") > 5
    if min(count for *_, count in seen) < (2 if is_large else _LEAST_SAMPLES):
        return None
    (low_a, high_a, signed_a, count_a), (low_b, high_b, signed_b, count_b) = seen
    is_apart = max(low_a - high_b, low_b - high_a) >= 3
    signed, unsigned = (signed_a, count_b) if own.low < 0 else (signed_b, count_a)
    is_shifted = (own.low < 0) != (other.low < 0) and signed >= 0.25
    if is_apart or (is_shifted and (1 - min(signed, 0.999)) ** unsigned < _CHANCE):
        return f"{own.low:.4g} to {own.high:.4g}", f"{other.low:.4g} to {other.high:.4g}"
    return None


def _magnitudes(part: Part) -> tuple[int, int, float, int]:
    """The magnitudes between which most samples lie, the share with a negative, and their count."""
    looks = sorted(
        (look.magnitude, look.negative, members.count)
        for look, members in part.by_look()
        if look.magnitude > ZERO
    )
    if not looks:
        return 0, 0, 0.0, 0
    magnitudes, negative, counts = np.array(looks).T
    total = int(counts.sum())
    low, high = magnitudes[np.searchsorted(counts.cumsum(), [0.1 * total, 0.9 * total])]
    return int(low), int(high), float(counts @ negative / total), total
