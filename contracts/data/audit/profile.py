"""What the contents of the samples were like, for the warnings and for comparing two datasets.

Samples are sorted into bins as they are read, so all but their hashes takes bounded memory.
"""

from __future__ import annotations

import math
import os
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
from tensor_contracts.data.audit.hashing import (
    MAX_LABEL,
    MIN_LABEL,
    NO_HASH,
    PLAIN,
    RICH,
    TRIVIAL,
    Hashes,
)
from tensor_contracts.data.audit.remarks import MAX_POSITIONS, Members
from tensor_contracts.data.audit.roles import names_a_file, role_of
from tensor_contracts.data.samples import ROOT
from tensor_contracts.observe.layouts import EACH, UNREAD, Piece

_MAX_PARTS = 512
_MAX_CLASSES = 1200
_OF_EACH_CLASS = 64
_MAX_OPENING = 600
_MAX_SHORT_ROWS = 256
_MAX_COLUMNS = 64
_MAX_FILES = 1000
_MAX_GLIMPSES = 32
_NUMBERS = (int, float, bool)
_PATHS = (str, bytes, os.PathLike)
ZERO = -2000
"""The `magnitude` of what holds only zeros, or no numbers."""
Column = tuple[Any, ...]
"""The keys that lead to a part, or to the list that it is in. A bare sample is a tuple of one."""


class Look(NamedTuple):
    """What one part of one sample is like, coarsely enough that most samples share a few."""

    dtype: str  # or "text", or "list"
    rank: int
    size_bits: int  # the bit length of its number of elements, so 0 if it is empty
    magnitude: int  # every value is below 2 ** magnitude
    negative: bool
    fractional: bool  # it is known to hold a value that is no whole number


class Glimpse(NamedTuple):
    """What the values of one of the first arrays are like, by a few of them."""

    mean: float
    mean_size: float  # of their absolute values
    spread: float  # from the least to the greatest of all its values


class Part:
    """One place in the samples, such as `sample['image']`."""

    def __init__(self, trail: Trail) -> None:
        self.trail, self.role, self.is_item = trail, role_of(trail), EACH in trail
        self.is_target = self.role in ("labels", "target", "mask", "boxes")
        self.column = _column(trail)
        self.is_file = self.role == "id" and names_a_file(trail)
        # An integer behind a tuple's label is usually the index of its sample.
        self.may_be_id = self.role == "target" and self.column[0] in range(2, _MAX_COLUMNS)
        self.is_label = self.is_name = False  # whether some sample's hash has left it out as one
        self.file: Any = None  # the first that it named, where the sample did not hold its data
        self.looks: dict[tuple[Any, ...], Members] = {}  # by the fields of `Look`
        self.classes: dict[Hashable, Members] | None = {}  # `None` if there are too many
        self.verdicts: dict[str, Members] = {}  # those of `targets`
        self.shapes: dict[int, tuple[int | None, ...]] = {}  # by rank; `None` where sizes vary
        self.last_shape: tuple[int, ...] = ()
        self.low, self.high = math.inf, -math.inf
        self.glimpses: list[Glimpse] = []

    @property
    def path(self) -> str:
        steps = ("[*]" if step == EACH else path_of((step,)) for step in self.trail)
        return one_line(ROOT + "".join(steps))

    @property
    def is_hashed(self) -> bool:
        """Whether it is among the contents by which samples are compared."""
        is_label = self.is_label and self.low >= MIN_LABEL and self.high <= MAX_LABEL
        return not (is_label or self.is_name)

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
            self.add(position, "text", 1, 0 if content.isspace() else len(content), None, False)
            if self.is_target and len(content) < _MAX_COLUMNS:
                self.members_of(content).add(position)
            return 1 + len(content) // 4
        if isinstance(content, (list, range)):
            self.add(position, "list", 1, len(content), None, False)
        return len(content) if isinstance(content, list) else 0

    def add_glimpse(self, values: Any, span: Extremes) -> None:
        if len(self.glimpses) < _MAX_GLIMPSES:
            few = values.flat[:: values.size // 64 | 1].tolist()
            means = sum(few) / len(few), sum(map(abs, few)) / len(few)
            self.glimpses.append(Glimpse(*means, span[1] - span[0]))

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
        self.glimpses += other.glimpses[: _MAX_GLIMPSES - len(self.glimpses)]
        self.is_label |= other.is_label
        self.is_name |= other.is_name
        self.file = other.file if self.file is None else self.file


def _column(trail: Trail) -> Column:
    outer = trail[: trail.index(EACH)] if EACH in trail else trail
    return tuple([key for _, key in outer]) or (0,)


def _is_picture(part: Part, dtype: str, shape: tuple[int | None, ...]) -> bool:
    """Whether an array is an image or a recording, and not tokens, features or a target."""
    if part.role != "none" or not ("float" in dtype or dtype in ("uint8", "int16", "uint16")):
        return False
    sides = [_MAX_COLUMNS if size is None else size for size in shape if size != 1]
    return math.prod(sides) >= (64 if len(sides) > 1 else 4097) or shape == (None,)


def _absorb_bins(ours: dict[Any, Members], theirs: dict[Any, Members], offset: int) -> None:
    for key, members in theirs.items():
        (ours.get(key) or ours.setdefault(key, Members(MAX_POSITIONS))).absorb(members, offset)


class Profile:
    """The parts and the hashes of the samples read so far. Like tallies, profiles add up.

    If it is given `columns`, it takes only those of each sample, and in that order.
    """

    def __init__(self, columns: tuple[Column, ...] | None = None) -> None:
        self._order = None if columns is None else {key: n for n, key in enumerate(columns)}
        self.parts: dict[Trail, Part] = {}
        self.hashes = Hashes()
        self.opening: list[tuple[Any, ...]] = []  # the hash of each piece, in the first samples
        self.short_rows: list[tuple[Any, ...]] = []  # the numbers in the first samples
        self.files: dict[int, str] = {}  # by position, for the first samples that name one
        self.redraws: list[list[int]] = []  # for each worker, its hashes of one and the same sample

    @property
    def has_pictures(self) -> bool:
        return any(
            _is_picture(part, part.commonest("dtype"), part.shapes.get(part.commonest("rank"), ()))
            for part in self.parts.values()
            if part.looks
        )

    def add(self, position: int, pieces: list[Piece], sample: Any = None) -> None:
        """Add a sample. If it is given itself, the file that it names is kept."""
        hashes: list[Any] = []
        ids: list[tuple[int, Part]] = []
        if (order := self._order) is not None:
            pieces = [piece for piece in pieces if _column(piece[0]) in order]
            pieces.sort(key=lambda piece: order[_column(piece[0])])
        label_at, numbers, rich, readable = -1, 0, False, True
        for piece in pieces:
            trail, content, span, dtype = piece
            part = self.parts.get(trail) or self._new_part(trail)
            cls = type(content)
            if cls in _NUMBERS and span is not None and span[2]:
                own, amount = content, 1
                part.add_number(position, dtype, span)
                if part.is_target and cls is int:
                    if label_at < 0 and MIN_LABEL <= content <= MAX_LABEL:
                        label_at, part.is_label = len(hashes), True
                    elif part.may_be_id:
                        ids.append((len(hashes), part))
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
                ids.append((len(hashes), part))
            else:
                numbers += amount
            hashes.append(own)
        if len(self.opening) < _MAX_OPENING:
            self._add_to_opening(position, pieces, hashes, sample, rich)
        elif self.files and len(self.files) < _MAX_FILES:
            self._add_file(position, sample)
        label, level = 0, RICH if rich else PLAIN if numbers > 2 else TRIVIAL
        name, apart = 0, self._names_among(ids, pieces, rich) if ids else None
        if apart:
            name = hash(tuple([hashes[place] for place in apart])) % (2**32 - 1) + 1
        if label_at >= 0:
            label = hashes.pop(label_at)
        for place in reversed(apart) if apart else ():
            del hashes[place - (0 <= label_at < place)]
        whole = hashing.hash_of_sample(hashes, label, level) if readable else NO_HASH
        self.hashes.add(position, whole, name)

    def _names_among(
        self, ids: list[tuple[int, Part]], pieces: list[Piece], rich: bool
    ) -> list[int]:
        """The places of the ids that the hash leaves out, since a copy is a copy under any name.

        The name of a file stays in, unless the sample has a picture, which is taken to be its data.
        """
        places = []
        for place, part in ids:
            if rich and (not part.is_file or any(map(self._holds_picture, pieces))):
                places.append(place)
                part.is_name = True
            elif part.is_file and part.file is None:
                content = pieces[place][1]
                part.file = os.fsdecode(content) if isinstance(content, _PATHS) else ""
        return places

    def _holds_picture(self, piece: Piece) -> bool:
        trail, content, _, dtype = piece
        part = self.parts.get(trail) if type(content) is np.ndarray else None
        return part is not None and _is_picture(part, dtype, content.shape)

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
            if (position < _MAX_GLIMPSES or not part.looks) and span[2]:
                part.add_glimpse(values, span)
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
