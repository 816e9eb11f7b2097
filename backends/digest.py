"""What a device keeps of a tensor that fails a value clause, and how that becomes a report."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol


class Digest(NamedTuple):
    """The few numbers that explain a failed clause. They are tensors until they are read.

    They are about what the clause measures: the elements, or their sums.
    """

    failed: Any  # how many fail
    position: Any  # of the first that fails; empty where an index would mean nothing
    value: Any  # of that one
    least: Any  # these two leave out the NaNs
    greatest: Any
    shape: Any
    bounds: tuple[Any, ...] = ()  # those that only the running graph knew, in the message's order


class Pending(Protocol):
    """A check that has yet to run, with all that its report needs. It holds no tensor."""

    @property
    def fatal(self) -> bool:
        """Whether `fail` raises. If not, it warns."""

    @property
    def is_of_a_sample(self) -> bool:
        """Whether it checks a dataset. A loader reads ahead, so a sample belongs to no step."""

    def details(self, digest: Digest) -> str:
        """What follows the check's message: the value at fault, and any hint."""

    def fail(self, digest: Digest | None, step: int | None) -> None:
        """Raise or warn with the report that an eager call would give."""
