"""The warning for a dtype that is too narrow for its declared range."""

from __future__ import annotations

from collections.abc import Callable

from tensor_contracts.enforce import frames
from tensor_contracts.enforce.clauses.narrow_dtypes import place_of
from tensor_contracts.enforce.errors import ContractWarning
from tensor_contracts.enforce.match.tensor_matcher import TensorMatcher
from tensor_contracts.spec.nodes import TensorSpec


def warn_of_narrow_dtypes(matcher: TensorMatcher, title: Callable[[], str]) -> None:
    """Warn of those that the match has met, once for each spec and dtype."""
    found, matcher.narrow = matcher.narrow, []
    for seen, clause, shortfall in found:
        assert isinstance(seen.node, TensorSpec) and seen.facts is not None
        place = place_of(seen.node, seen.facts.dtype)
        if place not in matcher.declaration.warned:
            matcher.declaration.warned.add(place)
            text = (
                f"A dtype is too narrow in {title()}\n"
                f"{seen.place} is declared '{clause}', but {shortfall}.\n"
                "Hint: Use a wider dtype, or declare the range that the values really have."
            )
            frames.warn(ContractWarning(text))
