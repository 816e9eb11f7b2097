"""What the audit says about some of the samples: a warning, or a finding that has samples."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

MAX_POSITIONS = 1000


class Members:
    """The samples that have something in common: how many they are, and the first of them."""

    __slots__ = ("count", "last", "positions", "room")

    def __init__(self, room: int = MAX_POSITIONS) -> None:
        self.count, self.last, self.positions, self.room = 0, -1, array("I"), room

    def add(self, position: int) -> None:
        if position != self.last:  # each item of a sample's list may bring it here
            self.last = position
            self.count += 1
            if self.count <= self.room:
                self.positions.append(position)

    def absorb(self, other: Members, offset: int) -> None:
        room = self.room - len(self.positions)
        self.positions.extend(position + offset for position in other.positions[:room])
        self.count += other.count


def count_of(groups: Iterable[Members]) -> int:
    return sum(group.count for group in groups)


class Sign(NamedTuple):
    """What one rule has found, with the first positions of the `total` samples that show it."""

    kind: str
    sentence: str
    positions: Sequence[int] = ()
    total: int = 0


def sign(kind: str, sentence: str, groups: Iterable[Members]) -> Sign:
    groups = list(groups)
    positions = {position for group in groups for position in group.positions}
    unlisted = sum(group.count - len(group.positions) for group in groups)
    first = heapq.nsmallest(MAX_POSITIONS, positions)
    return Sign(kind, sentence, first, len(positions) + unlisted)


class Remark(str):
    """A line of the report. It is text, and also says which samples it is about.

    Attributes:
        kind: A word for what was found, such as "scale" or "duplicates".
        sentence: The text, without the list of samples that opens it.
        indices: The first of those samples, or all of them; none if it is about the whole data.
        sample_count: How many they are.
        files: The file of each index, where the dataset knows it.
    """

    kind: str
    sentence: str
    indices: list[int]
    sample_count: int
    files: dict[int, str]


def about(text: str, kind: str, indices: Sequence[int]) -> Remark:
    """`text`, which already lists its samples, as a remark."""
    made = Remark(text)
    made.kind, made.sentence, made.indices = kind, text, list(indices)
    made.sample_count, made.files = len(indices), {}
    return made


def remark(found: Sign, index_of: Callable[[int], int]) -> Remark:
    indices = [index_of(position) for position in found.positions]
    if found.total > 1:
        opening = f"{found.total:,} samples ({listed(indices)}): "
    else:
        opening = f"Sample {indices[0]}: " if indices else ""
    made = about(opening + found.sentence, found.kind, indices)
    made.sentence, made.sample_count = found.sentence, found.total
    return made


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural if count != 1 else {'batches': 'batch'}.get(plural, plural[:-1])}"


def listed(numbers: Sequence[object], most: int = 8) -> str:
    return ", ".join([*map(str, numbers[:most]), *(["..."] if len(numbers) > most else [])])
