"""The `broadcast` check: a loss must not set each sample against every other by accident.

`[b 1]` against `[b]` gives `[b b]`. Pairwise losses do that on purpose, so a hand-written one is
reported only if nothing shows that its pairs are meant.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tensor_contracts.backends.protocols.flow import Node, Shape, Site
from tensor_contracts.backends.protocols.watch import Backward, Loss
from tensor_contracts.training.watch.check import Check, register
from tensor_contracts.training.watch.hints import sizes
from tensor_contracts.training.watch.history import SAME_ELEMENTS, origin, reached

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "where")
_BENDS = ("abs", "log", "exp", "clip", "sigmoid", "log sigmoid", "activation", "root")
_ELEMENTWISE = (*_ARITHMETIC, *_BENDS, "square", "copy", "detach")
_REDUCTIONS = ("mean", "sum", "loss")
_MAX_DEPTH = 12


def _are_crossed(one: Shape, other: Shape) -> bool:
    """Whether both begin with the batch, and broadcasting puts their batches on different axes."""
    short, long = sorted((one, other), key=len)
    if not short or len(short) == len(long) or short[0] == 1 or short[0] != long[0]:
        return False
    return long[len(long) - len(short)] == 1 or long == (*short, 1)


class _Later(NamedTuple):
    """What happens to a tensor on its way to the loss."""

    squared_after: int | None = None  # the operations between it and a square, if one follows
    meets_targets: bool = False  # its error from one target for each sample is the loss


def _are_meant(pair: tuple[Node, Node], later: _Later) -> bool:
    short, long = sorted(pair, key=lambda node: len(node.shape))
    sources = origin(short), origin(long)
    # Rows that are looked up in a weight are samples, if their error from a target is squared.
    is_an_error = later.squared_after == 0 and short.is_learned != long.is_learned
    whole = [origin(one, SAME_ELEMENTS - {"select"}) for one in pair] if is_an_error else sources
    if sources[0] is sources[1] or any(one.kind == "weight" for one in whole):
        return True
    was_given_the_axis = origin(long, ("copy", "detach")).kind == "new axis"
    if short.is_learned and long.is_learned:
        return was_given_the_axis or not (later.squared_after == 0 or later.meets_targets)
    return was_given_the_axis and later.squared_after is None


def _crossing(node: Node, later: _Later, depth: int = 0) -> Node | None:
    """The accidental broadcast that gave `node` its shape, if nothing else has that shape."""
    if node.kind not in _ELEMENTWISE or depth > _MAX_DEPTH:
        return None
    full = [one for one in node.inputs if one.shape == node.shape]
    for pair in () if full else itertools.combinations(node.inputs, 2):
        if _are_crossed(pair[0].shape, pair[1].shape):
            return None if _are_meant(pair, later) else node
    squared_after, meets_targets = later
    if node.kind == "subtract" and squared_after == 0:
        meets_targets |= any(_is_one_target_a_sample(one, node) for one in node.inputs)
    if node.kind == "square":
        squared_after = 0
    elif squared_after is not None:
        squared_after = None if node.kind in _BENDS else squared_after + 1
    found = [_crossing(one, _Later(squared_after, meets_targets), depth + 1) for one in full]
    return found[0] if found and all(found) else None


def _is_one_target_a_sample(node: Node, pairs: Node) -> bool:
    return not node.is_learned and bool(node.shape) and _extent(node.shape) < _extent(pairs.shape)


def _elementwise_inputs(node: Node) -> list[Node]:
    return [x for x in node.inputs if x.shape == node.shape] if node.kind in _ELEMENTWISE else []


def _pairs_a_tensor_with_itself(node: Node) -> bool:
    """Whether `node` shows that its loss is one over pairs."""
    if node.kind not in _ARITHMETIC or len(node.inputs) != 2:
        return False
    one, other = node.inputs
    return _are_crossed(one.shape, other.shape) and origin(one) is origin(other)


def _terms_of(node: Node) -> tuple[Node, ...]:
    """What a loss is summed from. Anything else that follows a sum over one axis may mean it."""
    if node.kind in (*_REDUCTIONS, "copy", "reshape", "root", "join", "add"):
        return node.inputs
    is_scaled = node.kind in _ARITHMETIC and (node.number is not None or not node.shape)
    return node.inputs if is_scaled else ()


@register
class BroadcastCheck(Check):
    name = "broadcast"

    def begin(self) -> None:
        self.watch.subscribe(Loss, self._on_loss)
        self.watch.subscribe(Backward, self._on_backward)

    def _on_loss(self, loss: Loss) -> None:
        scores, target = loss.scores_node, loss.target_node
        if loss.takes != "classes" and loss.name != "ctc_loss":
            if _are_crossed(scores.shape, target.shape) and origin(scores) is not origin(target):
                self._report(loss.site, loss.name, scores.shape, target.shape)

    def _on_backward(self, event: Backward) -> None:
        sums = [node for node in reached(event.roots, _terms_of) if node.kind in _REDUCTIONS]
        parts = reached((one for node in sums for one in node.inputs), _elementwise_inputs)
        if any(map(_pairs_a_tensor_with_itself, parts)):
            return
        for node in sums:
            operands = node.inputs[: 2 if node.kind == "loss" else 1]
            largest = max((one.shape for one in operands), key=_extent)
            full = [one for one in operands if one.shape == largest]
            # Against a single column, a built-in loss cannot mean a matrix of pairs.
            later = _Later(1, meets_targets=True) if len(full) < len(operands) else _Later()
            found = [_crossing(one, later) for one in full]
            if all(found) and found[0] is not None and found[0].site is not None:
                shapes = sorted({one.shape for one in found[0].inputs}, key=len)
                self._report(found[0].site, "The loss", shapes[-1], shapes[-2])

    def _report(self, site: Site, subject: str, one: Shape, other: Shape) -> None:
        short, long = sorted((one, other), key=len)
        padded = (1,) * (len(long) - len(short)) + short
        both = [a if b == 1 else b for a, b in zip(long, padded, strict=True)]
        self.report_at(
            site,
            f"{subject} sets {sizes(one)} against {sizes(other)}. They broadcast to {sizes(both)}, "
            "so each sample is compared with every other.",
            f"Give both one shape: squeeze the axis of size 1 out of {sizes(long)}.",
        )


def _extent(shape: Shape) -> int:
    return sum(size != 1 for size in shape)
