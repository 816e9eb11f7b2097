"""From what was read to the warnings, and to the findings that rest on the samples' contents."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensor_contracts.backends import datasets
from tensor_contracts.data.audit import findings, oddities, repeats, splits
from tensor_contracts.data.audit.hashing import PLAIN, levels
from tensor_contracts.data.audit.remarks import Remark, Sign, counted, remark
from tensor_contracts.data.audit.sources import Epoch, Reading
from tensor_contracts.data.audit.splits import Split

CERTAIN = ("repeated", "overlap", "split")
"""The kinds of remark that are findings. All others are warnings."""


def dataset_of(source: Any, reading: Reading) -> Any:
    """The dataset whose indices the positions of samples are, if they are."""
    if not reading.indexed or reading.batched:
        return None
    return source.dataset if reading.epoch else source


def indices_in(source: Any, reading: Reading) -> Callable[[int], int]:
    """From the position of a sample to its index beneath any `Subset`."""
    dataset = dataset_of(source, reading)
    if not datasets.is_subset(dataset.__class__):
        return int
    total = reading.total or 0
    return lambda at: int(datasets.beneath_subsets(dataset, at)[1]) if at < total else at


def of_one_source(source: Any, reading: Reading, epochs: list[Epoch]) -> Iterator[Remark]:
    index_of, profile = indices_in(source, reading), reading.inspected
    signs = [*reading.signs, *oddities.of_profile(profile)]
    if not any(one.kind == "shifted" for one in signs):
        made = (oddities.of_targets(part) for part in reading.collated.parts.values())
        signs += [_once_collated(one) for some in made for one in some if one.kind == "shifted"]
    if not reading.repeats and not any(one.kind == "repeated" for one in signs):
        is_cut = reading.is_stream and not all(epoch.ended for epoch in epochs)
        for one in repeats.duplicates(profile, index_of):
            # A stream that was cut short may be one that goes round and round.
            if not (is_cut and one.total * 4 > len(profile.hashes)):
                signs.append(one)
    return (remark(one, index_of) for one in signs)


def _once_collated(found: Sign) -> Sign:
    return found._replace(sentence=f"After the collate function, {found.sentence}")


def split_of(source: Any, reading: Reading, epochs: list[Epoch]) -> Split:
    dataset = dataset_of(source, reading)
    drawn = None
    if dataset is not None and epochs:
        drawn = findings.was_drawn(reading.total or 0, epochs)
    return Split(source, reading.given, dataset, drawn, indices_in(source, reading))


def of_two_sources(ours: Split, theirs: Split, again: Split | None) -> Iterator[Remark]:
    """`again` is a second pass over `theirs`."""
    signs = list(splits.cut_from_a_reshuffle(ours.source, theirs.source))
    if not signs and again is not None:
        signs += splits.moved(ours, theirs, again)
    signs += [*splits.in_both(ours, theirs), *splits.differences(ours.profile, theirs.profile)]
    return (remark(one, ours.index_of) for one in signs)


def not_compared(*sides: Split) -> Iterator[str]:
    """A note on the samples that cannot be recognised by their content."""
    count = sum(int(np.count_nonzero(levels(side.hashes()) < PLAIN)) for side in sides)
    if count:
        yield (
            f"Of the two sources, {counted(count, 'samples')} could not be compared by content: "
            "they cannot be read, or hold too little to be recognised."
        )


def faults_of_the_other(reading: Reading, epochs: list[Epoch]) -> Iterator[Remark]:
    """The report is about the first source, but it does not hide that the second is faulty."""
    bad = {position for group in reading.samples.causes.values() for position in group.positions}
    if count := len(bad) + sum(epoch.failed for epoch in epochs):
        words = (
            f"In the data that this is audited against, {count:,} samples or batches raised an "
            "error or broke its contract. Audit it too."
        )
        yield remark(Sign("unread", words), int)
