"""The meeting point of contracts and a watch with `defer=True`, for tensors that exist already.

A contract offers each value clause to the watch, which tests it without waiting for the device.
"""

from __future__ import annotations

import os
from typing import Any, Protocol

from tensor_contracts.backends.digest import Digest, Pending
from tensor_contracts.backends.protocols.tensors import Facts
from tensor_contracts.backends.value_tests import ValueTest


class Origin(Protocol):
    """The contract, the argument and the clause that a test belongs to."""

    def fail(
        self,
        facts: Facts,
        test: ValueTest,
        bounds: tuple[Any, ...],
        digest: Digest | None,
        layer: str | None,
        step: int,
    ) -> None:
        """Raise or warn. `facts.value` is the tensor if that was kept, and otherwise `None`."""


class Taker(Protocol):
    def is_taking(self) -> bool: ...

    @property
    def is_full(self) -> bool:
        """Whether so many tests wait that the caller is to `read` them."""

    def read(self) -> None:
        """Report each waiting test that has failed. This waits for the device."""

    def take(self, tensor: Any, test: ValueTest, bounds: tuple[Any, ...], origin: Origin) -> bool:
        """Whether the test is taken. If it is not, the caller runs it now."""

    def take_result(self, numbers: Any, pending: Pending, unpack: Any) -> None:
        """Take what a compiled graph has found. `numbers[0]` is not 0 if its check has failed."""


takers: list[Taker] = []


def taker() -> Taker | None:
    """That of the innermost watch which defers at this moment."""
    for one in reversed(takers):
        if one.is_taking():
            return one
    return None


if hasattr(os, "register_at_fork"):  # nobody would read what a loader's worker defers
    os.register_at_fork(after_in_child=takers.clear)
