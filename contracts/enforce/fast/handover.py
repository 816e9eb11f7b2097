"""Going on in the matcher from where the fast path stopped: after the arguments, at the result."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from tensor_contracts.backends.registry import describe
from tensor_contracts.enforce.match.bindings import Binding, Claim
from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.spec.sizes import Operation, Read


class Progress(NamedTuple):
    """All that the fast path knew once the arguments had passed, before the body ran."""

    sizes: dict[Hashable, Any]
    reads: dict[Read, Any]
    claims: tuple[tuple[Claim, Any], ...]  # those that wait for a name, each with its real size
    requirements: tuple[tuple[str, Operation], ...]  # likewise
    first_on_a_device: Any  # under device="same", the tensor that the others must be beside


def resume(matcher: Matcher, arguments: dict[str, Any], progress: Progress) -> None:
    """Put a new matcher, made with `progress.reads`, in the state that `progress` describes.

    The body may have changed its arguments, so they are walked only to give the report its rows.
    """
    wanted = matcher.values_now, matcher.values_later
    matcher.values_now = matcher.values_later = False
    matcher.run((name, node, arguments[name]) for name, node in matcher.declaration.nodes.items())
    matcher.values_now, matcher.values_later = wanted
    matcher.violations, matcher.open, matcher.skipped, matcher.uncut = [], [], [], []

    bindings, walked = matcher.bindings, matcher.bindings.sizes
    bindings.sizes = {
        key: walked[key]
        if key in walked and walked[key].size == size
        else Binding(size, "from the arguments")
        for key, size in progress.sizes.items()
    }
    rows = {(seen.place, seen.node): seen for seen in matcher.seen}
    bindings.pending = [
        claim._replace(
            actual=actual, seen=rows.get((claim.seen.place, claim.seen.node), claim.seen)
        )
        for claim, actual in progress.claims
    ]
    matcher.requirements = list(progress.requirements)
    facts = describe(progress.first_on_a_device)
    matcher.device_of_arguments = None if facts is None else facts.device
