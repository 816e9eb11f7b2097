"""The `layout` check: a reshape must not stand where axes have to change places.

A reshape keeps the order of the elements. Its sizes alone prove nothing, so the evidence is what
the operations before and after it take each axis for.
"""

from __future__ import annotations

import itertools
import math
import operator

from tensor_contracts.backends.protocols.flow import Node, Shape
from tensor_contracts.backends.protocols.watch import Backward, Inspected, Loss, Operation
from tensor_contracts.training.watch.check import Check, register
from tensor_contracts.training.watch.hints import sizes
from tensor_contracts.training.watch.history import origin

_LAYERS = ("linear", "convolution", "batch norm", "norm", "recurrent")
_ELEMENTWISE = frozenset(
    ("copy", "detach", "activation", "sigmoid", "dropout", "add", "subtract", "multiply", "divide")
) | {"softmax", "log softmax", "clip"}


def _before_elementwise(node: Node) -> Node:
    while node.kind in _ELEMENTWISE and node.inputs and node.inputs[0].shape == node.shape:
        node = node.inputs[0]
    return node


def _before_reshapes(node: Node) -> Node:
    """The tensor that a run of reshapes began with."""
    while (earlier := _before_elementwise(node)).kind in ("reshape", "new axis"):
        node = earlier.inputs[0]
    return earlier


def _features_axis(node: Node) -> int | None:
    """The axis on which a layer has put its features, if `node` is a layer's output."""
    while node.kind in ("max", "mean", "blend") and len(node.inputs[0].shape) == len(node.shape):
        node = _before_elementwise(node.inputs[0])
    if node.kind == "linear":
        return len(node.shape) - 1
    return node.axis if node.kind in _LAYERS else None


def _mixes_axes(before: Shape, after: Shape) -> bool:
    """False if the reshape only splits axes, or only merges them."""
    known = [[size for size in shape if size is not None] for shape in (before, after)]
    one, other = ({1, *itertools.accumulate(shape, operator.mul)} for shape in known)
    return not (one <= other or other <= one)


def _swapped_channels(source: Node, after: Shape, axis: int) -> str | None:
    """Where the channels were, if a layer wants them on `axis` and they were not moved there."""
    before, channels, made_on = source.shape, after[axis], _features_axis(source)
    if channels in (None, 1) or None in (*before[1:], *after[1:]) or len(before) < 3:
        return None
    last = len(before) - 1
    if axis < len(after) - 1:
        fits = before[:axis] == after[:axis] and before[last] == channels and axis < last
        return "last" if fits and made_on in (None, last) and _mixes_axes(before, after) else None
    if before[1] != channels or before[last] == channels or made_on not in (None, 1):
        return None
    if len(after) == 2:  # a row for each pixel
        is_a_whole_map = math.prod(size or 1 for size in before[2:]) == channels
        return "first" if made_on == 1 and before[0] != after[0] and not is_a_whole_map else None
    return "first" if before[0] == after[0] and _mixes_axes(before, after) else None


def _is_attention_output(node: Node) -> bool:
    if node.kind != "matmul":
        return node.kind == "attention"
    return origin(node.inputs[0], ("copy", "dropout", "reshape")).kind == "softmax"


@register
class LayoutCheck(Check):
    name = "layout"

    def begin(self) -> None:
        # Data of rank 3 may be one long signal in pieces. A later reshape back shows that.
        self._maybe_regrouped: dict[tuple[Shape, Shape], tuple[Node, Node, str]] = {}
        self.watch.subscribe(Backward, self._on_end_of_pass)
        self.watch.subscribe(Inspected, self._on_end_of_pass)
        self.watch.subscribe(Operation, self._on_operation)
        self.watch.subscribe(Loss, self._on_loss)

    def _on_operation(self, event: Operation) -> None:
        node = event.node
        if node.kind in _LAYERS and node.axis is not None and node.inputs:
            if len(node.inputs[0].shape) > 2:  # rows that are no samples are the concern of `batch`
                self._check_channels(node.inputs[0], node.axis, "the next layer")
            if node.kind == "recurrent":
                self._check_time(node.inputs[0])
        elif node.kind == "reshape":
            self._maybe_regrouped.pop((node.shape, node.inputs[0].shape), None)
            self._check_merged_heads(node)
        elif node.kind in ("attention", "matmul"):
            self._check_split_heads(node.inputs[0])

    def _on_loss(self, loss: Loss) -> None:
        if loss.axis is not None:
            self._check_channels(loss.scores_node, loss.axis, loss.name)

    def _check_channels(self, given: Node, axis: int, consumer: str) -> None:
        reshape = _before_elementwise(given)
        if reshape.kind == "join" and reshape.inputs[0].shape == given.shape[1:] and axis > 0:
            reshape, axis = _before_elementwise(reshape.inputs[0]), axis - 1  # sample by sample
        is_moved = reshape.kind == "transpose" and 0 <= axis < len(reshape.shape)
        if is_moved and (before := reshape.inputs[0]).shape.count(reshape.shape[axis]) == 1:
            reshape, axis = _before_elementwise(before), before.shape.index(reshape.shape[axis])
        if reshape.kind != "reshape" or not 0 <= axis < len(reshape.shape):
            return
        source = _before_reshapes(reshape)
        if is_moved and _features_axis(source) is None:  # data may be regrouped on purpose
            return
        if was := _swapped_channels(source, reshape.shape, axis):
            evidence = (
                f"The {reshape.shape[axis]} channels were {was}, and {consumer} then takes them "
                f"from axis {axis}, where it finds a mix of channels and positions."
            )
            if _features_axis(source) is None and len(source.shape) == 3:
                self._maybe_regrouped[source.shape, reshape.shape] = source, reshape, evidence
            else:
                self._report(source, reshape, evidence)

    def _on_end_of_pass(self, _: Backward | Inspected) -> None:
        suspects, self._maybe_regrouped = self._maybe_regrouped, {}
        for suspect in suspects.values():
            self._report(*suspect)

    def _check_time(self, given: Node) -> None:
        reshape = _before_elementwise(given)
        if reshape.kind == "reshape" and len(reshape.shape) == 3:
            source = _before_reshapes(reshape)
            samples, steps, width = reshape.shape
            if source.shape == (steps, samples, width) and len({1, samples, steps}) == 3:
                self._report(
                    source, reshape, "The recurrent layer then gets samples mixed in time."
                )

    def _check_merged_heads(self, reshape: Node) -> None:
        source, after = _before_reshapes(reshape), reshape.shape
        if len(source.shape) not in (3, 4) or len(after) != 3 or not _is_attention_output(source):
            return
        *leading, positions, width = source.shape
        if width is None or after[-1] is None or positions == 1 or positions not in after[:2]:
            return
        heads, rest = divmod(after[-1], width)
        has_those_heads = leading[-1] == heads or (len(leading) == 1 and after[0] != leading[0])
        if heads > 1 and not rest and has_those_heads:
            sentence = (
                f"It merges {heads} heads that still lie before the positions, and so mixes those."
            )
            self._report(source, reshape, sentence)

    def _check_split_heads(self, given: Node) -> None:
        reshape = _before_elementwise(given)
        if reshape.kind != "reshape" or len(reshape.shape) not in (3, 4):
            return
        source = _before_reshapes(reshape)
        if len(source.shape) != 3 or _features_axis(source) != 2:
            return
        (_, positions, width), (*_, before_positions, rows, columns) = source.shape, reshape.shape
        if None in (width, columns) or positions in (None, 1) or rows != positions:
            return
        if width != columns and before_positions != positions:
            sentence = "It splits the features into heads, and puts those before the positions."
            self._report(source, reshape, sentence)

    def _report(self, source: Node, reshape: Node, evidence: str) -> None:
        if reshape.site is not None:
            self.report_at(
                reshape.site,
                f"A reshape from {sizes(source.shape)} to {sizes(reshape.shape)} moves no "
                f"element. {evidence}",
                "Use permute or transpose to move an axis, and reshape only to split or merge.",
            )
