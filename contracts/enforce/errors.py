"""What a broken or unenforceable contract raises and warns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Violation:
    """One way in which one value differs from its spec."""

    path: str
    kind: str
    expected: str
    actual: str
    index: int | None = None


class ContractError(TypeError, AssertionError):
    """A contract was violated. The text says everything; `violations` has it as data.

    Loader workers and Keras rebuild an exception from its text alone, and `torch.compile`
    lets only an `AssertionError` through.
    """

    __module__ = "tensor_contracts"
    ag_pass_through = True  # or AutoGraph raises another type in its place

    def __init__(self, text: str = "", violations: Iterable[Violation] = ()) -> None:
        super().__init__(text)
        self.violations = list(violations)


class ContractWarning(UserWarning):
    """A contract was violated, and the call went on."""

    __module__ = "tensor_contracts"
    ag_pass_through = True


class UncheckedWarning(UserWarning):
    """Something declared cannot be enforced where it runs."""

    __module__ = "tensor_contracts"
    ag_pass_through = True
