"""From what was read to the warnings, and to the findings that rest on the samples' contents."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensor_contracts.backends import datasets
from tensor_contracts.data.audit import findings, oddities, repeats, splits
from tensor_contracts.data.audit.differences import differences
from tensor_contracts.data.audit.hashing import PLAIN, TRIVIAL, levels
from tensor_contracts.data.audit.reading import Pass
from tensor_contracts.data.audit.remarks import Remark, Sign, counted, listed, remark
from tensor_contracts.data.audit.shared_parts import Shared, paths_of
from tensor_contracts.data.audit.splits import OTHER, Split

_CERTAIN = ("repeated", "overlap", "split", "interrupted")


class Said(NamedTuple):
    findings: list[Remark]
    warnings: list[Remark]
    notes: list[str]


class Compared(NamedTuple):
    """The passes that were made to compare a source with the one that it is audited against."""

    first: Pass  # over that other source
    shared: Shared
    ours: Pass  # these two have the hashes of the parts that the sources share
    theirs: Pass
    again: Pass | None  # over the other source, if it may change with each pass


def judged(own: Pass, compared: Compared | None) -> Said:
    signs, said = _of_one_source(own), Said([], [], [])
    if compared is not None:
        signs += _of_two_sources(own, compared)
    remarks = [remark(one, own.index_of()) for one in signs]
    for one in remarks:
        if one.kind == "note":
            said.notes.append(str(one))
        else:
            (said.findings if one.kind in _CERTAIN else said.warnings).append(one)
        one.kind = one.kind.removeprefix("likely ")
    if datasets.is_loader(own.source.__class__) and own.reading.samples.profiled == "rows":
        if any(one.indices for one in remarks):
            said.notes.append(
                "Samples are counted in the order in which the loader gave them, which is not "
                "that of its dataset if it shuffles."
            )
    return said


def _of_two_sources(own: Pass, compared: Compared) -> Iterator[Sign]:
    first, shared, again = compared.first, compared.shared, compared.again
    ours, theirs = _split(compared.ours, own, shared), _split(compared.theirs, first, shared)
    changes = list(splits.cut_from_a_reshuffle(ours.source, theirs.source))
    if again and not changes:
        changes += splits.moved(ours, theirs, _split(again, first, shared))
    yield from changes
    yield from splits.in_both(ours, theirs, shared.is_possible)
    yield from differences(own.reading.given, first.reading.given)
    yield from _faults_of(compared)
    if shared.is_possible:
        yield from _not_compared(ours, theirs)
    else:
        yield Sign(
            "structure",
            f"The samples have {paths_of(own.reading.given)} here, but "
            f"{paths_of(first.reading.given)} in {OTHER}. They could not be compared by content, "
            "so a sample may be in both. Give both the same parts.",
        )


def _of_one_source(own: Pass) -> list[Sign]:
    reading, profile = own.reading, own.reading.inspected
    signs = [*reading.signs, *oddities.of_profile(profile)]
    kinds = {one.kind for one in signs}
    for part in reading.collated.parts.values():
        signs += [one for one in oddities.of_collated(part) if one.kind not in kinds]
    if not reading.repeats and "repeated" not in kinds:
        is_cut = reading.is_stream and not all(epoch.ended for epoch in own.epochs)
        for one in repeats.duplicates(profile, own.index_of()):
            # A stream that was cut short may be one that goes round and round.
            if not (is_cut and one.total * 10 > len(profile.hashes)):
                signs.append(one)
    return signs


def _split(read: Pass, first: Pass, shared: Shared) -> Split:
    """`first` is the pass over the same source that took in every part."""
    drawn, whole = None, first.reading.given.hashes
    if read.dataset is not None and read.epochs:
        drawn = findings.was_drawn(read.reading.total or 0, read.epochs)
    profile, index_of = read.reading.given, read.index_of()
    return Split(read.source, profile, read.dataset, drawn, index_of, whole, shared.left_out)


def _not_compared(*sides: Split) -> Iterator[Sign]:
    if paths := list(dict.fromkeys(part.path for part in sides[0].left_out)):
        words = f"The two sources were compared without {listed(paths, 4)}, which one lacks."
        yield Sign("note", words)
    least = TRIVIAL if all(splits.known_by_file(side.profile) for side in sides) else PLAIN
    if count := sum(int(np.count_nonzero(levels(side.hashes()) < least)) for side in sides):
        yield Sign(
            "note",
            f"Of the two sources, {counted(count, 'samples')} could not be compared by content, "
            "being unreadable, or too small to be recognised.",
        )


def _faults_of(compared: Compared) -> Iterator[Sign]:
    """The report is about the first source, but it does not hide that the second is faulty."""
    causes, epochs = compared.first.reading.samples.causes, compared.first.epochs
    bad = {position for group in causes.values() for position in group.positions}
    if count := max(len(bad), sum(epoch.failed for epoch in epochs)):
        words = f"samples or batches raise an error or break their contract ({count:,} of them)"
        yield Sign("unread", f"In {OTHER}, {words}. Audit that too.")
    for read in (compared.ours, compared.theirs, compared.again):
        if read is not None and read.reading.interrupted:
            what = "this data again" if read is compared.ours else OTHER
            words = f"The audit was interrupted while it read {what}. {read.reading.reason}"
            yield Sign("interrupted", words.strip())
