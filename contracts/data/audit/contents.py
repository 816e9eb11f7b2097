"""From what was read to the warnings, and to the findings that rest on the samples' contents."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensor_contracts.data.audit import findings, oddities, repeats, splits
from tensor_contracts.data.audit.hashing import PLAIN, levels
from tensor_contracts.data.audit.reading import Pass
from tensor_contracts.data.audit.remarks import Remark, Sign, counted, remark
from tensor_contracts.data.audit.splits import OTHER, Split

_CERTAIN = ("repeated", "overlap", "split", "interrupted")


class Said(NamedTuple):
    findings: list[Remark]
    warnings: list[Remark]
    notes: list[str]


def judged(own: Pass, others: list[Pass]) -> Said:
    """`others` are the passes over the source that `own` is audited against: none, one or two."""
    signs, said = _of_one_source(own), Said([], [], [])
    if others:
        ours, theirs, *again = map(_split, (own, *others))
        changes = list(splits.cut_from_a_reshuffle(ours.source, theirs.source))
        if again and not changes:
            changes += splits.moved(ours, theirs, again[0])
        signs += [*changes, *splits.in_both(ours, theirs)]
        signs += [*splits.differences(ours.profile, theirs.profile), *_faults_of(others)]
        said.notes.extend(_not_compared(ours, theirs))
    index_of = own.index_of()
    for one in signs:
        (said.findings if one.kind in _CERTAIN else said.warnings).append(remark(one, index_of))
    return said


def _of_one_source(own: Pass) -> list[Sign]:
    reading, profile = own.reading, own.reading.inspected
    signs = [*reading.signs, *oddities.of_profile(profile)]
    kinds = {one.kind for one in signs}
    for part in reading.collated.parts.values() if "shifted" not in kinds else ():
        for one in oddities.of_targets(part):
            if one.kind == "shifted":
                signs.append(one._replace(sentence=f"After the collate function, {one.sentence}"))
    if not reading.repeats and "repeated" not in kinds:
        is_cut = reading.is_stream and not all(epoch.ended for epoch in own.epochs)
        for one in repeats.duplicates(profile, own.index_of()):
            # A stream that was cut short may be one that goes round and round.
            if not (is_cut and one.total * 10 > len(profile.hashes)):
                signs.append(one)
    return signs


def _split(read: Pass) -> Split:
    drawn = None
    if read.dataset is not None and read.epochs:
        drawn = findings.was_drawn(read.reading.total or 0, read.epochs)
    return Split(read.source, read.reading.given, read.dataset, drawn, read.index_of())


def _not_compared(*sides: Split) -> Iterator[str]:
    if count := sum(int(np.count_nonzero(levels(side.hashes()) < PLAIN)) for side in sides):
        yield (
            f"Of the two sources, {counted(count, 'samples')} could not be compared by content, "
            "being unreadable, or too small to be recognised."
        )


def _faults_of(others: list[Pass]) -> Iterator[Sign]:
    """The report is about the first source, but it does not hide that the second is faulty."""
    causes, epochs = others[0].reading.samples.causes, others[0].epochs
    bad = {position for group in causes.values() for position in group.positions}
    if count := max(len(bad), sum(epoch.failed for epoch in epochs)):
        words = f"samples or batches raise an error or break their contract ({count:,} of them)"
        yield Sign("unread", f"In {OTHER}, {words}. Audit that too.")
    if (last := others[-1].reading).interrupted:
        words = f"The audit was interrupted while it read {OTHER}. {last.reason}"
        yield Sign("interrupted", words.strip())
