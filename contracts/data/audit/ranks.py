"""Joining what the ranks of a distributed job have read."""

from __future__ import annotations

import io
import pickle
from array import array
from typing import Any

from tensor_contracts.backends import datasets, registry
from tensor_contracts.data.audit import repeats
from tensor_contracts.data.audit.reading import Epoch, Reading
from tensor_contracts.data.audit.tally import Tally

_BYTES_AT_ONCE = 2**15


class _WithoutArrays(pickle.Pickler):
    """Leaves out the long arrays, which pickling and sending whole would copy several times."""

    arrays: list[array[int]]

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if type(value) is not array or len(value) * value.itemsize <= _BYTES_AT_ONCE:
            return None
        self.arrays.append(value)
        return value.typecode, len(value)


class _WithEmptyArrays(pickle.Unpickler):
    arrays: list[array[int]]

    def persistent_load(self, key: tuple[str, int]) -> array[int]:
        self.arrays.append(array(key[0], [0]) * key[1])
        return self.arrays[-1]


def _pieces(arrays: list[array[int]]) -> list[memoryview]:
    views = [memoryview(one).cast("B") for one in arrays]
    size = _BYTES_AT_ONCE
    return [view[start : start + size] for view in views for start in range(0, len(view), size)]


def _gathered(own: Reading) -> list[Reading]:
    """The reading of every rank. Long arrays follow in pieces, straight into their places."""
    gather, rank = registry.loaders().gather, datasets.ranks()[0]
    pickler = _WithoutArrays(file := io.BytesIO())
    pickler.arrays = []
    pickler.dump(own)
    readings, pieces = [], []
    for sender, pickled in enumerate(gather(file.getvalue())):
        unpickler = _WithEmptyArrays(io.BytesIO(pickled))
        unpickler.arrays = pickler.arrays if sender == rank else []
        readings.append(own if sender == rank else unpickler.load())
        pieces.append(_pieces(unpickler.arrays))
    for turn in range(max(map(len, pieces))):
        sent = gather(b"".join(pieces[rank][turn : turn + 1]))
        for places, piece in zip(pieces, sent, strict=True):
            if piece:
                places[turn][:] = piece
    return readings


def merged(own: Reading) -> tuple[Reading, list[Epoch]]:
    """The readings of all ranks as one, and the epoch of each."""
    readings = _gathered(own) if datasets.ranks()[1] > 1 else [own]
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
