"""What the contents of the samples were like, for the warnings and for comparing two datasets.

Samples are sorted into bins as they are read, so all but their hashes takes bounded memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.backends.data.files import file_in_record
from tensor_contracts.backends.extremes import Extremes
from tensor_contracts.backends.leaves import Trail, path_of
from tensor_contracts.data.audit import hashing, targets
from tensor_contracts.data.audit.batch_rows import rows_in
from tensor_contracts.data.audit.causes import one_line
from tensor_contracts.data.audit.hashing import MAX_LABEL, NO_HASH, PLAIN, RICH, TRIVIAL, Hashes
from tensor_contracts.data.audit.remarks import MAX_POSITIONS, Members
from tensor_contracts.data.audit.roles import role_of
from tensor_contracts.data.samples import ROOT
from tensor_contracts.observe.layouts import EACH, UNREAD, Piece

_MAX_PARTS = 512
_MAX_CLASSES = 1200
_OF_EACH_CLASS = 64
_MAX_OPENING = 600
_MAX_SHORT_ROWS = 256
_MAX_COLUMNS = 64
_MAX_FILES = 1000
_NUMBERS = (int, float, bool)
ZERO = -2000
"""The `magnitude` of what holds only zeros, or no numbers."""


class Look(NamedTuple):
    """What one part of one sample is like, coarsely enough that most samples share a few."""

    dtype: str  # or "text", or "list"
    rank: int
    size_bits: int  # the bit length of its number of elements, so 0 if it is empty
    magnitude: int  # every value is below 2 ** magnitude
    negative: bool
    fractional: bool  # it is known to hold a value that is no whole number


class Part:
    """One place in the samples, such as `sample['image']`."""

    def __init__(self, trail: Trail) -> None:
        self.trail, self.role, self.is_item = trail, role_of(trail), EACH in trail
        self.is_target = self.role in ("labels", "target", "mask", "boxes")
        self.looks: dict[tuple[Any, ...], Members] = {}  # by the fields of `Look`
        self.classes: dict[Hashable, Members] | None = {}  # `None` if there are too many
        self.verdicts: dict[str, Members] = {}  # those of `targets`
        self.shapes: dict[int, tuple[int | None, ...]] = {}  # by rank; `None` where sizes vary
        self.last_shape: tuple[int, ...] = ()
        self.low, self.high = math.inf, -math.inf

    @property
    def path(self) -> str:
        steps = ("[*]" if step == EACH else path_of((step,)) for step in self.trail)
        return one_line(ROOT + "".join(steps))

    def by_look(self) -> list[tuple[Look, Members]]:
        return [(Look._make(look), members) for look, members in self.looks.items()]

    def commonest(self, field: str) -> Any:
        """The value of this field of `Look` that most samples have."""
        counts: Counter[Any] = Counter()
        for look, members in self.by_look():
            counts[getattr(look, field)] += members.count
        return max(counts, key=counts.__getitem__, default=None)

    def add(
        self, position: int, dtype: str, rank: int, size: int, span: Extremes | None, dense: bool
    ) -> None:
        """`dense` says that it has more values than there are whole numbers in its range."""
        magnitude, negative, fractional = ZERO, False, False
        if span is not None and (low := span[0]) <= (high := span[1]):
            if low < self.low:
                self.low = low
            if high > self.high:
                self.high = high
            if top := high if high > -low else -low:
                magnitude = top.bit_length() if type(top) is int else math.frexp(top)[1]
                negative, fractional = low < 0, dense or high % 1 > 0 or low % 1 > 0
        look = (dtype, rank, size.bit_length(), magnitude, negative, fractional)
        (self.looks.get(look) or self.looks.setdefault(look, Members())).add(position)

    def add_number(self, position: int, dtype: str, span: Extremes) -> None:
        self.add(position, dtype, 0, 1, span, False)
        if self.is_target and self.classes is not None:
            (self.classes.get(span[0]) or self.members_of(span[0])).add(position)

    def add_plain(self, position: int, content: Any) -> int:
        """Add what is no number and no array, and say about how many numbers it is worth."""
        if isinstance(content, (str, bytes)):
            self.add(position, "text", 1, len(content), None, False)
            if self.is_target and len(content) < _MAX_COLUMNS:
                self.members_of(content).add(position)
            return 1 + len(content) // 4
        if isinstance(content, (list, range)):
            self.add(position, "list", 1, len(content), None, False)
        return len(content) if isinstance(content, list) else 0

    def add_shape(self, shape: tuple[Any, ...]) -> None:
        self.last_shape, before = shape, self.shapes.get(len(shape), shape)
        pairs = zip(before, shape, strict=True)
        self.shapes[len(shape)] = tuple([a if a == b else None for a, b in pairs])

    def members_of(self, label: Hashable) -> Members:
        """The samples of one class. Once there are too many classes, none are kept."""
        if self.classes is not None:
            if members := self.classes.get(label):
                return members
            if len(self.classes) < _MAX_CLASSES and (type(label) is not float or label % 1 == 0):
                return self.classes.setdefault(label, Members(_OF_EACH_CLASS))
        self.classes = None
        return Members()

    def absorb(self, other: Part, offset: int) -> None:
        _absorb_bins(self.looks, other.looks, offset)
        _absorb_bins(self.verdicts, other.verdicts, offset)
        if other.classes is None:
            self.classes = None
        for label, members in (other.classes or {}).items():
            self.members_of(label).absorb(members, offset)
        for shape in other.shapes.values():
            self.add_shape(shape)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)


def _absorb_bins(ours: dict[Any, Members], theirs: dict[Any, Members], offset: int) -> None:
    for key, members in theirs.items():
        (ours.get(key) or ours.setdefault(key, Members(MAX_POSITIONS))).absorb(members, offset)


class Profile:
    """The parts and the hashes of the samples read so far. Like tallies, profiles add up."""

    def __init__(self) -> None:
        self.parts: dict[Trail, Part] = {}
        self.hashes = Hashes()
        self.opening: list[tuple[Any, ...]] = []  # the hash of each piece, in the first samples
        self.short_rows: list[tuple[Any, ...]] = []  # the numbers in the first samples
        self.files: dict[int, str] = {}  # by position, for the first samples that name one
        self.redraws: list[list[int]] = []  # for each worker, its hashes of one and the same sample

    def add(self, position: int, pieces: list[Piece], sample: Any = None) -> None:
        """Add a sample. If it is given itself, the file that it names is kept."""
        hashes: list[Any] = []
        ids: list[int] = []
        label_at, numbers, rich, readable = -1, 0, False, True
        for piece in pieces:
            trail, content, span, dtype = piece
            part = self.parts.get(trail) or self._new_part(trail)
            cls = type(content)
            if cls in _NUMBERS and span is not None and span[2]:
                own, amount = content, 1
                part.add_number(position, dtype, span)
                if label_at < 0 and part.is_target and cls is int and 0 <= content <= MAX_LABEL:
                    label_at = len(hashes)
            elif cls is np.ndarray:
                own = hashing.hash_of_array(content)
                amount = content.size if span is None or span[0] or span[1] else 0
                rich = self._add_array(position, part, piece, pieces, rich)
            elif content is UNREAD:
                own, amount, readable = 0, 0, False
            else:
                own, amount = hashing.hash_of_plain(content), part.add_plain(position, content)
                rich = rich or (part.role != "id" and hashing.is_rich_plain(content))
            if part.role == "id":
                ids.append(len(hashes))
            else:
                numbers += amount
            hashes.append(own)
        if len(self.opening) < _MAX_OPENING:
            self._add_to_opening(position, pieces, hashes, sample, rich)
        elif self.files and len(self.files) < _MAX_FILES:
            self._add_file(position, sample)
        label, level = 0, RICH if rich else PLAIN if numbers > 2 else TRIVIAL
        if label_at >= 0:
            label, hashes[label_at] = hashes[label_at], 0
        for place in ids if rich else ():  # a copy is a copy under any name
            hashes[place] = 0
        whole = hashing.hash_of_sample(hashes, label, level) if readable else NO_HASH
        self.hashes.add(position, whole)

    def add_rows(self, pieces: list[Piece]) -> None:
        """Add the samples of a batch. Their positions are counted as they come."""
        for row in rows_in(pieces):
            self.add(len(self.hashes), row)

    def add_unread(self, position: int) -> None:
        self.add(position, [((), UNREAD, None, "")])

    def _new_part(self, trail: Trail) -> Part:
        part = Part(trail)
        if len(self.parts) < _MAX_PARTS:
            self.parts[trail] = part
        return part

    def _add_array(
        self, position: int, part: Part, piece: Piece, pieces: list[Piece], rich: bool
    ) -> bool:
        """Sort an array into its bins, and say whether the sample is known to be rich now."""
        _, values, span, dtype = piece
        shape, dense = values.shape, False
        if shape != part.last_shape:
            part.add_shape(shape)
        if span is not None:
            if not rich and part.role not in ("id", "other"):
                rich = hashing.is_rich_array(values, span)
                dense = rich and span[1] - span[0] < 7
            elif span[:2] == (0, 1) and values.dtype.kind == "f":
                dense = hashing.has_many_values(values)
            if part.is_target and span[2]:
                if verdict := targets.verdict_on(part.role, piece, pieces):
                    bins = part.verdicts
                    (bins.get(verdict) or bins.setdefault(verdict, Members())).add(position)
                if part.classes is not None and (values.size == 1 or values.dtype.kind in "iu"):
                    part.members_of(span[1]).add(position)
        part.add(position, dtype, len(shape), values.size, span, dense)
        return rich

    def _add_to_opening(
        self, position: int, pieces: list[Piece], hashes: list[Any], sample: Any, rich: bool
    ) -> None:
        self.opening.append(tuple(hashes[:_MAX_COLUMNS]))
        if len(self.short_rows) < _MAX_SHORT_ROWS:
            self.short_rows.append(() if rich else _numbers_in(pieces))
        if self.files or len(self.opening) < 4:
            self._add_file(position, sample)

    def _add_file(self, position: int, sample: Any) -> None:
        if file := file_in_record(sample):
            self.files[position] = file

    def absorb(self, other: Profile, offset: int) -> None:
        """Add `other`, whose positions count from `offset`."""
        for trail, theirs in other.parts.items():
            (self.parts.get(trail) or self._new_part(trail)).absorb(theirs, offset)
        self.hashes.absorb(other.hashes, offset)
        self.opening += other.opening[: _MAX_OPENING - len(self.opening)]
        self.short_rows += other.short_rows[: _MAX_SHORT_ROWS - len(self.short_rows)]
        if len(self.files) < _MAX_FILES:
            self.files.update((position + offset, file) for position, file in other.files.items())
        self.redraws += other.redraws


def _numbers_in(pieces: list[Piece]) -> tuple[Any, ...]:
    """The first floats of a sample."""
    numbers: list[Any] = []
    for _, content, span, dtype in pieces[:_MAX_COLUMNS]:
        if span is not None and "float" in dtype:
            is_array = type(content) is np.ndarray
            numbers += content.flat[:_MAX_COLUMNS].tolist() if is_array else [content]
    return tuple(numbers[:_MAX_COLUMNS])
