"""Joining what the ranks of a distributed job have read."""

from __future__ import annotations

from typing import Any

from tensor_contracts.backends import datasets, registry
from tensor_contracts.data.audit import repeats
from tensor_contracts.data.audit.reading import Epoch, Reading
from tensor_contracts.data.audit.tally import Tally


def merged(own: Reading) -> tuple[Reading, list[Epoch]]:
    """The readings of all ranks as one, and the epoch of each."""
    readings = [own]
    if datasets.ranks()[1] > 1:
        readings = registry.loaders().gather(own)
    first, *others = readings
    first.interrupted = any(one.interrupted for one in readings)
    reasons = [f"Rank {rank}: {one.reason}" for rank, one in enumerate(readings) if one.reason]
    if others and reasons:
        first.reason = reasons[0]
    first.signs = list({one.kind: one for reading in readings for one in reading.signs}.values())
    if others and first.is_stream:
        first.signs += repeats.repeated_stream(
            [repeats.lane(one.given) for one in readings], "rank"
        )
    if first.yielded is not None:
        for profile in [one.given for one in others if one.given.hashes != first.given.hashes]:
            first.yielded.absorb(profile, len(first.yielded.hashes))
    # A source that does not split itself gives every rank the same, which is counted once.
    if not first.indexed and all(_marks(one.samples) == _marks(first.samples) for one in others):
        others = []
    same_draws = first.indexed and all(one.epoch == first.epoch for one in others)
    for other in others:
        first.collated.absorb(other.collated, 0 if first.indexed else first.samples.checked)
        for part in ("samples", "data", "drawn", *([] if same_draws else ["batches"])):
            ours, theirs = getattr(first, part), getattr(other, part)
            if ours is not None and theirs is not None:
                ours.absorb(theirs, 0 if first.indexed and part == "samples" else ours.checked)
    if others and not first.indexed:
        first.total = None
    epochs = [one.epoch for one in (first, *([] if same_draws else others))]
    return first, [epoch for epoch in epochs if epoch is not None]


def _marks(tally: Tally) -> list[Any]:
    """What tells one stream from another."""
    spans = [(span.low, span.high) for kind in tally.kinds.values() for span in kind.spans]
    tables = [*tally.sizes.values(), *(kind.table for kind in tally.kinds.values())]
    bad = [group.positions for group in tally.causes.values()]
    return [tally.checked, spans, [table.cells for table in tables], bad, tally.profile.hashes]
