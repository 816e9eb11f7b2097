"""Findings about a dataset or loader as a whole, which no single sample shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensor_contracts.data.audit.readers import MAX_ERRORS_IN_A_ROW
from tensor_contracts.data.audit.reading import Epoch, Reading
from tensor_contracts.data.audit.remarks import counted
from tensor_contracts.data.audit.tally import MAX_LAYOUTS, Tally
from tensor_contracts.enforce.match.places import show_sizes

_CHANCE = 0.05  # below this, a fair sampler would hardly have done it


def of_epoch(epoch: Epoch, where: str) -> Iterator[str]:
    """What went wrong in one pass over a source. `where` names the rank, if there are several."""
    yielded = counted(epoch.yielded, epoch.noun)
    if epoch.miscount:
        yield f"The asserted cardinality, which len() gives, is false{where}. {epoch.miscount}"
    elif epoch.ended and epoch.ended_on_error:
        yield (
            f"The source ended on an error{where}, after {yielded}. Whatever follows was not "
            f"read: a generator cannot go on, and the audit stops at {MAX_ERRORS_IN_A_ROW:,} "
            "errors in a row."
        )
    elif epoch.claimed is not None and epoch.whole and epoch.claimed != epoch.yielded:
        so_far = yielded if epoch.ended else f"at least {yielded}"
        yield (
            f"len() is {epoch.claimed:,}{where}, but it yielded {so_far}. "
            "Schedulers and progress bars go by len()."
        )
    if epoch.failed:
        yield (
            f"{epoch.failed:,} of {yielded} could not be made{where}. "
            f"The first is {epoch.first_failure}"
        )


def never_drawn(reading: Reading, epochs: list[Epoch]) -> int | None:
    """How many samples no batch held, where that can be told."""
    if reading.total is None or not epochs or not all(epoch.ended for epoch in epochs):
        return None
    if reading.indexed:
        missed = ~was_drawn(reading.total, epochs)
        return int((missed if reading.chosen is None else missed & reading.chosen).sum())
    rows = sum(epoch.rows for epoch in epochs)
    return None if not rows or epochs[0].failed else max(reading.total - rows, 0)


def was_drawn(total: int, epochs: list[Epoch]) -> Any:
    drawn = np.zeros(total, bool)
    for epoch in epochs:
        indices = np.array(epoch.indices, np.int64)
        drawn[indices[indices < total]] = True
    return drawn


def never_drawn_words(count: int, reading: Reading) -> str:
    total = (reading.total or 0) if reading.chosen is None else int(reading.chosen.sum())
    return f"{count:,} of {total:,} samples ({count / total:.1%}) were never drawn."


def of_draws(reading: Reading, epochs: list[Epoch], deliberate: bool) -> Iterator[str]:
    """Findings that the batches miss part of the data.

    `deliberate` says that the sampler is meant to leave samples out.
    """
    if not epochs or not all(epoch.whole for epoch in epochs):
        return
    data, batches = reading.data or reading.samples, sum(epoch.yielded for epoch in epochs)
    drawn = was_drawn(reading.total or 0, epochs) if reading.indexed else None
    stuck = []
    for name in data.names():
        sizes = Counter(size for _, size in data.column(name))
        if drawn is not None:
            seen = {size for at, size in data.column(name) if at < len(drawn) and drawn[at]}
        else:
            seen = {size for _, size in reading.drawn.column(name)} if reading.drawn else set()
        if len(seen) == 1 and (sizes[size := seen.pop()] / sizes.total()) ** batches < _CHANCE:
            stuck.append(
                f"All {batches:,} batches have one size, {name} = {show_sizes(size)}, but the "
                f"data has {len(sizes):,} sizes of {name}. Is the bucket drawn once an epoch? "
                "tc.BucketSampler draws one for each batch."
            )
    yield from stuck[:2]
    missed = never_drawn(reading, epochs)
    gap = None if drawn is None or deliberate or not missed else _unlikely_gap(drawn)
    if missed and reading.total and (stuck or gap):
        words = never_drawn_words(missed, reading)
        yield words if stuck or not gap else f"{words} They include all of {gap[0]} to {gap[1]}."


def _unlikely_gap(drawn: Any) -> tuple[int, int] | None:
    """A quarter of the data or more in one stretch, which random draws would not have missed."""
    edges = np.flatnonzero(np.concatenate([[True], drawn, [True]]))
    widest = int(np.diff(edges).argmax())
    first, last = int(edges[widest]), int(edges[widest + 1]) - 2
    share, count = (last - first + 1) / len(drawn), int(drawn.sum())
    return (first, last) if share >= 0.25 and count * (1 - share) ** count < _CHANCE else None


def of_layouts(tally: Tally) -> Iterator[str]:
    if tally.overflow and tally.form is None:
        yield (
            f"The samples have over {MAX_LAYOUTS:,} different structures, so "
            f"{tally.overflow:,} of them were compared with nothing. Give a spec."
        )
