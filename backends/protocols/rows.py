"""The lengths of the rows of a ragged axis, which a `?n` on that axis stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Rows:
    """Lengths that can be read now. A subclass that `is_traced` answers with `Unknown`s.

    `depth` is the number of indices that pick one row. Deeper rows are numbered end to end.
    """

    is_traced = False
    can_be_printed = True  # whether a failure can show a row's number and length

    def __init__(self, lengths: Any, depth: int = 1) -> None:
        self._lengths, self.depth = lengths, depth

    @property
    def lengths(self) -> Sequence[int]:
        found: Sequence[int] = self._lengths
        return found

    @property
    def count(self) -> Any:
        return len(self.lengths)

    def length(self, row: Any) -> Any:
        """The length of one row. Any number will do for a row that there is not."""
        return self.lengths[row] if row < len(self.lengths) else 0

    def first_unlike(self, other: Rows | None) -> Any:
        """The first row that differs from that of `other`, or else from row 0; 0 if none does."""
        own = self.lengths
        theirs = [self.length(0)] * len(own) if other is None else other.lengths
        pairs = enumerate(zip(own, theirs, strict=False))
        return 0 if own == theirs else next((row for row, (a, b) in pairs if a != b), 0)

    def alongside(self, other: Rows) -> Rows:
        """`other`, in the form in which these can be compared with it. May raise `Unchecked`."""
        return other

    def are_surely(self, other: Rows) -> bool:
        """Whether these are the very rows of `other`, told without reading a length."""
        return False
