"""A tensor against `contiguous`, `requires_grad` and `detached`."""

from __future__ import annotations

from tensor_contracts.backends.protocols.tensors import Facts, Unchecked
from tensor_contracts.backends.registry import NUMPY
from tensor_contracts.enforce.match.dtypes_and_devices import noun_of
from tensor_contracts.enforce.match.match_state import MatchState, Skipped
from tensor_contracts.enforce.match.places import Seen

# What a tensor is that lacks the property, and the usual cause in PyTorch.
_WITHOUT = {
    "contiguous": (
        "not contiguous",
        "A transpose, a slice or an expand gives such a view, and .contiguous() copies it.",
    ),
    "requires_grad": (
        "detached",
        "No gradient can flow through it. Was it made under no_grad, from frozen weights, "
        "or by way of .detach(), .data or NumPy?",
    ),
    "detached": (
        "attached to autograd",
        "Gradients flow through it, and it keeps its graph alive. .detach() ends both.",
    ),
}


def match_property(state: MatchState, word: str, facts: Facts, seen: Seen) -> None:
    """Record a violation if the tensor lacks the property `word`, or that nothing can tell."""
    try:
        if facts.backend.has_property(facts.value, word):
            return
    except Unchecked as why:
        return state.skipped.append(Skipped(f"'{word}' on", seen, str(why)))
    actual, cause = _WITHOUT[word]
    if facts.framework in (NUMPY.name, "python"):
        cause = f"It is {noun_of(facts.framework)}."
    sentence = f"{seen.place} breaks '{word}': it is {actual}. {cause}"
    state.add_violation("property", seen, sentence, word, actual)
