"""Comparing a dataset with the one that it is audited against."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.backends import datasets, registry
from tensor_contracts.backends.data.files import labelled_file_of
from tensor_contracts.data.audit.hashing import (
    BUT_THE_LABEL,
    PLAIN,
    RICH,
    TRIVIAL,
    Hashes,
    levels,
    slices,
    telling_bits,
)
from tensor_contracts.data.audit.profile import Part, Profile
from tensor_contracts.data.audit.remarks import Sign, counted
from tensor_contracts.data.audit.repeats import TELLING, is_beyond_chance

OTHER = "the data that this is audited against"
_CHANCE = 1e-5
_NO_COPIES = np.empty(0, int), np.empty(0, int), np.empty(0, bool), False
_CHANGES = "The split changes with each pass"
_SO = "So in time every validation sample is trained on."


class Split(NamedTuple):
    """What one pass over one of the two sources gave."""

    source: Any
    profile: Profile
    dataset: Any  # in which the positions are indices, if they are
    drawn: Any  # for a loader, whether its sampler gave each index
    index_of: Callable[[int], int]
    whole: Hashes  # of all parts, where `profile` may be of those that the sources share
    left_out: tuple[Part, ...]  # the parts that only one of the sources has

    def hashes(self) -> Any:
        values = self.profile.hashes.values()
        return values if self.drawn is None else values[self._kept()]

    def positions(self) -> Any:
        positions = self.profile.hashes.positions()
        return positions if self.drawn is None else positions[self._kept()]

    def _kept(self) -> Any:
        positions = self.profile.hashes.positions()
        return np.append(self.drawn, False)[np.minimum(positions, len(self.drawn))]


def in_both(ours: Split, theirs: Split, is_comparable: bool) -> Iterator[Sign]:
    """The samples that are in both: by their content, their index or their file.

    The sign "overlap" is certain, "likely overlap" is not, and "note" says what is not known.
    """
    here, there, is_sure, is_likely = _copies(ours, theirs) if is_comparable else _NO_COPIES
    own, other = ours.positions()[here], theirs.positions()[there]
    pairs = [(own[is_sure], other[is_sure])]
    if ours.dataset is not None and theirs.dataset is not None:
        pairs += [_same_index(ours, theirs), _same_file(ours, theirs)]
    sure, twins = (np.concatenate(side).astype(np.int64) for side in zip(*pairs, strict=True))

    def sign(kind: str, positions: Any, twins: Any, words: str, advice: str) -> Sign:
        members, first = np.unique(positions, return_index=True)
        index, twin = ours.index_of(int(members[0])), theirs.index_of(int(twins[first[0]]))
        words = (
            f"{'It is' if len(members) == 1 else 'They are'} {words} this data and the data that "
            f"it is audited against. Sample {index} here is sample {twin} of `against`. {advice}"
        )
        return Sign(kind, words, members.tolist(), len(members))

    if len(sure):
        advice = "A score on samples that were trained on is too good."
        yield sign("overlap", sure, twins, "in both", advice)
    unsure = ~np.isin(own, sure)
    if unsure.any() and is_likely:
        advice = "That is not certain, since an id, a file or a part that one lacks may differ."
        yield sign("likely overlap", own[unsure], other[unsure], "perhaps in both", advice)
    elif unsure.any():
        yield Sign(
            "note",
            f"{counted(int(unsure.sum()), 'samples')} could not be compared by content: what the "
            "two sources share does not tell samples apart.",
        )


def _copies(ours: Split, theirs: Split) -> tuple[Any, Any, Any, bool]:
    """The places of equal samples, which of them surely are copies, and whether the rest may be.

    Equal hashes prove nothing if what they leave out is what tells samples apart.
    """
    sides, left_out = (ours, theirs), ours.left_out
    bits = telling_bits(ours.hashes()) | telling_bits(theirs.hashes())
    if any(part.is_label for part in left_out):
        bits = BUT_THE_LABEL
    by_file = [known_by_file(side.profile) for side in sides]
    here, there = _equal(ours.hashes(), theirs.hashes(), ours.profile, bits, all(by_file))
    has_names = any(side.profile.hashes.has_names for side in sides)
    is_sure = np.full(len(here), False not in by_file)
    if not len(here) or not (has_names or left_out):
        return here, there, is_sure, True
    least = TRIVIAL if all(by_file) else PLAIN if left_out else RICH
    share = min(
        side.profile.hashes.count_distinct(least, bits) / max(side.whole.count_distinct(least), 1)
        for side in sides
    )
    lacks_input = any(part.is_hashed and not part.is_target for part in left_out)
    is_input_known = ours.profile.has_pictures or all(by_file) or not (has_names or lacks_input)
    if share < (TELLING if is_input_known else 1):
        has_both_names = all(side.profile.hashes.has_names for side in sides)
        is_sure &= has_both_names and not lacks_input and _have_one_name(sides, here, bits)
    return here, there, is_sure, share >= TELLING


def known_by_file(profile: Profile) -> bool | None:
    """Whether the files that its samples name, but do not hold, are the same ones everywhere.

    Each split may number its files anew, in a folder of its own. `None` if they name none.
    """
    files = [part.file for part in profile.parts.values() if part.file is not None]
    is_known = any(os.path.isabs(x) or "://" in x or os.path.isfile(x) for x in files)
    return is_known if files else None


def _have_one_name(sides: tuple[Split, Split], here: Any, bits: Any) -> Any:
    """For these samples of the first side, whether all that equal one have the same ids."""
    wanted = sides[0].hashes()[here] & bits
    found = []
    for hashes in (side.profile.hashes for side in sides):
        places = np.isin(hashes.values() & bits, wanted)
        found.append(np.stack([hashes.values()[places] & bits, hashes.names()[places]]))
    contents, names = np.unique(np.unique(np.hstack(found), axis=1)[0], return_counts=True)
    return np.isin(wanted, contents[names == 1])


def _equal(
    ours: Any, theirs: Any, profile: Profile, bits: Any, by_file: bool = False
) -> tuple[Any, Any]:
    """The places in `ours` of the samples that are copies of one in `theirs`, and those places.

    Samples that are known `by_file` are copies however little else they hold.
    """
    own_places, other_places, plain, within, expected = [], [], 0, 0, 0.0
    share, least = len(ours) / max(len(ours) + len(theirs), 1), TRIVIAL if by_file else PLAIN
    for here, there in slices(ours, theirs):
        here, there = here[levels(ours[here]) >= least], there[levels(theirs[there]) >= least]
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
        by_file
        or is_beyond_chance(profile, len(ours) * len(theirs), plain)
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
    _, there, is_sure, _ = _copies(ours, again)
    count = int(np.isin(second[np.unique(there[is_sure])], new).sum())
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
