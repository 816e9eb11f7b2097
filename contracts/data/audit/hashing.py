"""Hashes by which samples are recognised. They are the same in every process.

The standard library's quickest hash would add a third to the time of decoding an image.
"""

from __future__ import annotations

import enum
import os
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tensor_contracts.backends.extremes import Extremes

TRIVIAL, PLAIN, RICH = 1, 2, 3
"""How much a sample holds. It is kept in the last two bits of its hash.

TRIVIAL   a number or two, or zeros: equal ones say nothing
PLAIN     a short row or text: equal ones may be chance
RICH      so many different values that equal ones are copies
"""
NO_HASH = 0
MAX_LABEL = 1023
"""A sample's class, up to this, has the next ten bits, so that its input can be compared alone."""
MIN_LABEL = -100
"""A negative class, which stands for none, wraps round into those bits."""

_ALL, BUT_THE_LABEL = np.uint64(2**64 - 1), np.uint64(2**64 - 1 - 4 * MAX_LABEL)
_LARGE = 4096
_PADDING = (0, -100)
_MANY_VALUES = 8
_SORTED_AT_ONCE = 10_000


def hash_of_sample(pieces: list[Any], label: int, level: int) -> int:
    """`pieces` has a number for each piece of the sample."""
    return hash(tuple(pieces)) & (2**64 - 2**12) | (label & MAX_LABEL) << 2 | level


def hash_of_plain(value: Any) -> int:
    """The hash of text, of a list of texts, or of any other value but an array or a number."""
    if isinstance(value, (bytes, bytearray)):
        return xxh3_64_intdigest(value)
    if isinstance(value, (os.PathLike, enum.Enum)) or not callable(value):
        return xxh3_64_intdigest(str(value).encode(errors="surrogatepass"))
    return id(value)  # a function or a model, whose text may be long


def hash_of_array(values: Any) -> int:
    """The hash of all elements. The padding at the end of a row of integers is left out."""
    kind, shape = values.dtype.kind, values.shape
    if kind not in "fiubc":
        return hash_of_plain(values.tolist())
    if len(shape) == 1 and kind == "i" and shape[0] and (last := values.item(-1)) in _PADDING:
        (kept,) = (values != last).nonzero()
        if len(kept):
            values = values[: kept.item(-1) + 1]
            shape = values.shape
    if not values.flags.c_contiguous:
        if values.size > _LARGE:  # a permuted image is read as it lies, which spares a slow copy
            order = sorted(range(len(shape)), key=values.strides.__getitem__, reverse=True)
            if values.transpose(order).flags.c_contiguous:
                values, shape = values.transpose(order), (*shape, *order)
        values = np.ascontiguousarray(values)
    return hash((xxh3_64_intdigest(values), shape))


def is_rich_plain(value: Any) -> bool:
    """Whether it is a text of some length, or a list of many words."""
    if isinstance(value, (str, bytes)):
        return len(value) >= 48 or len(value.split()) >= 6
    return isinstance(value, list) and len(set(value[:64])) >= _MANY_VALUES


def is_rich_array(values: Any, span: Extremes) -> bool:
    """Whether it has many different values, and is no short row of a table."""
    size = values.size
    if size < 32 if values.dtype.kind == "f" else span[1] - span[0] < 12:
        return False
    return span[0] < span[1] and has_many_values(values)


def has_many_values(values: Any) -> bool:
    """Looks at a few elements first, and then at more, since most of a row may be padding."""
    flat, size = values.ravel() if values.flags.c_contiguous else values.flat, values.size
    if len(set(flat[:: size // 16 | 1].tolist())) >= _MANY_VALUES:
        return True
    seen = {*flat[:32].tolist(), *flat[-32:].tolist(), *flat[:: size // 256 | 1].tolist()}
    return len(seen) >= _MANY_VALUES


class Hashes:
    """The hash of each sample, at 8 bytes. Positions are kept only if they are out of order.

    Ids that a hash leaves out are the sample's *name*, whose own hash takes 4 bytes more.
    """

    def __init__(self) -> None:
        self._hashes = array("Q")
        self._names = array("I")  # it ends at the last sample that has one
        self._start = 0
        self._positions: array[int] | None = None

    def __len__(self) -> int:
        return len(self._hashes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Hashes):
            return False
        return self._hashes == other._hashes and self._names == other._names

    @property
    def has_names(self) -> bool:
        return bool(self._names)

    def add(self, position: int, value: int, name: int = 0) -> None:
        if name:
            self._all_names().append(name)
        if not self._continues_at(position):
            self._listed().append(position)
        self._hashes.append(value)

    def absorb(self, other: Hashes, offset: int) -> None:
        if len(other):
            if other._positions is not None or not self._continues_at(other._start + offset):
                self._listed().frombytes((other.positions() + np.uint32(offset)).tobytes())
            if other._names:
                self._all_names().extend(other._names)
            self._hashes += other._hashes

    def _all_names(self) -> array[int]:
        if missing := len(self._hashes) - len(self._names):
            self._names.frombytes(bytes(missing * self._names.itemsize))
        return self._names

    def _continues_at(self, position: int) -> bool:
        if not self._hashes and self._positions is None:
            self._start = position
        return self._positions is None and position == self._start + len(self._hashes)

    def _listed(self) -> array[int]:
        if self._positions is None:
            self._positions = array("I", self.positions().tobytes())
        return self._positions

    def values(self) -> Any:
        """The hashes as an array over the same memory. None can be added while it is alive."""
        return np.frombuffer(self._hashes, np.uint64)

    def names(self) -> Any:
        """The hash of each sample's name, or 0."""
        if not self._names:
            return np.broadcast_to(np.uint32(0), len(self))
        return np.frombuffer(self._all_names(), np.uint32)

    def with_names(self, places: Any = slice(None)) -> Any:
        """Hashes that also tell apart samples which differ only by their names."""
        values = self.values()[places]
        return values ^ (self.names()[places].astype(np.uint64) << 32) if self._names else values

    def count_distinct(self, least: int, bits: Any = None) -> int:
        """How many samples of the level `least` or more differ in these `bits`; or else at all."""
        values, count = self.values(), 0
        for (places,) in slices(values):
            places = places[levels(values[places]) >= least]
            told = self.with_names(places) if bits is None else values[places] & bits
            count += len(np.unique(told))
        return count

    def positions(self) -> Any:
        if self._positions is None:
            return np.arange(self._start, self._start + len(self), dtype=np.uint32)
        return np.array(self._positions, np.uint32)[: len(self)]

    def positions_of(self, places: Any) -> Any:
        """The positions of the samples at these places in `values()`."""
        return places + self._start if self._positions is None else self.positions()[places]


def levels(hashes: Any) -> Any:
    """`TRIVIAL`, `PLAIN` or `RICH` for each hash, and 0 for a sample that has none."""
    return hashes.astype(np.uint8) & 3


def telling_bits(hashes: Any) -> Any:
    """The bits that tell samples apart. A copy under another label is still a copy.

    But where many samples share an input, they are meant to, and their labels count.
    """
    samples = inputs = 0
    for (places,) in slices(hashes):
        distinct = np.unique(hashes[places])
        samples += len(distinct)
        inputs += len(np.unique(distinct & BUT_THE_LABEL))
    return BUT_THE_LABEL if inputs >= 0.8 * samples else _ALL


def slices(*several: Any) -> Iterator[list[Any]]:
    """For one part of all possible hashes at a time, the places in each array that fall into it.

    Equal hashes meet in one slice, so they can be sorted with little more memory than they take.
    """
    if max(map(len, several)) <= _SORTED_AT_ONCE:
        yield [np.arange(len(hashes)) for hashes in several]
        return
    keys = [np.ascontiguousarray(hashes).view(np.uint8)[3::8] for hashes in several]
    for byte in range(256):
        yield [np.flatnonzero(key == byte) for key in keys]
