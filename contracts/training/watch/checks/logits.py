"""The `logits` check: a loss must be given the kind of scores that it wants.

How the scores were computed is the evidence. Their values decide only where that is not known,
since true logits can lie between 0 and 1 and even sum to 1.
"""

from __future__ import annotations

import functools
import math

from tensor_contracts.backends.protocols.flow import Allowed, Node, Site, Summary
from tensor_contracts.backends.protocols.watch import Loss, Operation, Tensor
from tensor_contracts.training.watch.check import Check, register
from tensor_contracts.training.watch.finding import Finding
from tensor_contracts.training.watch.hints import sizes
from tensor_contracts.training.watch.history import SAME_ELEMENTS, ends, origin, place_of

_SLACK = 0.01  # for rounding in half precision
_KEEP_THE_KIND = SAME_ELEMENTS | {"blend", "mean", "max", "dropout"}
_SQUASHED = ("softmax", "sigmoid")
_LOGARITHMS = ("log softmax", "log sigmoid")
_UNBOUNDED = ("linear", "convolution", "batch norm", "norm")


def _made_from(node: Node) -> tuple[Node, ...]:
    """The inputs that `node` only moves, averages or scales down."""
    if node.kind == "join" or (node.kind == "add" and node.number is None):
        return node.inputs
    if node.kind in ("multiply", "divide") and node.number and node.number > 0:
        factor = node.number if node.kind == "multiply" else 1 / node.number
        # A sigmoid times a large number is a way to cap logits.
        return node.inputs[:1] if factor <= 1 or origin(node.inputs[0]).kind == "softmax" else ()
    if node.kind == "add" and 0 <= (node.number or 0) < _SLACK:
        return node.inputs[:1]
    if node.kind == "clip" and origin(node.inputs[0]).kind in _SQUASHED:
        return node.inputs[:1]
    return node.inputs[:1] if node.kind in _KEEP_THE_KIND else ()


def _source(node: Node, kinds: tuple[str, ...]) -> Node | None:
    """The operation that gave `node` its elements, if all of them come from one of `kinds`."""
    sources = ends([node], _made_from)
    return sources[0] if all(one.kind in kinds for one in sources) else None


def _is_over_one_unit(node: Node) -> bool:
    """Whether `node` is a softmax over the features of a layer that has just one."""
    if node.kind not in ("softmax", "log softmax") or node.axis is None:
        return False
    if node.shape[node.axis] != 1 or len(node.shape) < 2:
        return False
    layer = origin(
        node.inputs[0], ("copy", "activation", "dropout", "add", "batch norm", "sigmoid")
    )
    return layer.kind in ("linear", "convolution") and layer.axis == node.axis


def _over_another_axis(loss: Loss) -> Node | None:
    """The softmax behind the scores, if its sizes show that the classes lie on another axis."""
    made = origin(loss.scores_node, ("copy", "reshape", "transpose"))
    if made.kind not in ("softmax", "log softmax") or made.axis is None or loss.axis is None:
        return None
    classes, size = loss.scores_node.shape[loss.axis], made.shape[made.axis]
    is_elsewhere = classes is not None and classes != size and classes in made.shape
    is_known = size is not None or made.shape == loss.scores_node.shape
    is_a_choice = loss.takes == "classes" and not loss.is_masked
    return made if is_elsewhere and is_known and is_a_choice else None


@register
class LogitsCheck(Check):
    name = "logits"

    def begin(self) -> None:
        self.watch.subscribe(Loss, self._on_loss)
        self.watch.subscribe(Operation, self._on_operation)

    def _on_operation(self, event: Operation) -> None:
        node = event.node
        if _is_over_one_unit(node):
            gives = 1 if node.kind == "softmax" else 0
            self.report_at(
                event.site,
                f"A {node.kind} over one unit always gives {gives}, and passes no gradient back.",
                "For two classes use a sigmoid, or two units. To weigh positions, take the "
                "softmax over their axis.",
            )
        elif node.kind == "log softmax" and (made := _source(node.inputs[0], ("softmax",))):
            if made.is_learned:
                self._report_probabilities(event.site, "log_softmax", made)

    def _on_loss(self, loss: Loss) -> None:
        scores = loss.scores_node
        if loss.axis is not None and scores.shape[loss.axis] == 1 and len(scores.shape) > 1:
            if not any(map(_is_over_one_unit, ends([scores], _made_from))):
                self.report_at(
                    loss.site,
                    f"{loss.name} was given scores for one class, so it is always 0.",
                    "For two classes use a binary cross-entropy, or two units.",
                )
        elif loss.wants != "logits" and (made := _over_another_axis(loss)):
            self._report(
                loss.site,
                made,
                f"The {made.kind}{place_of(made)} runs over axis {made.axis} of "
                f"{sizes(made.shape)}, and not over the classes that {loss.name} chooses among.",
                "Take it over the axis of the classes.",
            )
        elif loss.wants == "logits":
            self._expect_logits(loss)
        elif loss.wants == "probabilities":
            self._expect_probabilities(loss)
        elif loss.wants == "log-probabilities" and not (loss.is_masked and loss.takes == "classes"):
            # Without a reduction, `nll_loss` also serves to pick one element from each row.
            self._expect_logarithms(loss, loss.scores, scores, "its input")
        if loss.takes == "log-distribution":
            self._expect_logarithms(loss, loss.target, loss.target_node, "its target")
        elif loss.takes == "distribution" and (made := _source(loss.target_node, _LOGARITHMS)):
            self._report(
                loss.site,
                made,
                f"{loss.name} wants probabilities as its target, but was given the output of a "
                f"{made.kind}{place_of(made)}.",
                "Use a softmax for the target, or tell the loss that it is in logarithms.",
            )

    def _expect_logits(self, loss: Loss) -> None:
        if made := _source(loss.scores_node, _SQUASHED):
            self._report_probabilities(loss.site, loss.name, made)
        elif loss.axis is not None and _source(loss.scores_node, ("unknown", "divide")):
            then = functools.partial(self._if_rows_sum_to_one, loss.site, loss.name)
            self.watch.probe.values.summarise(loss.scores, then, loss.axis)

    def _if_rows_sum_to_one(self, site: Site, name: str, seen: Summary, step: int) -> None:
        sums_to_one = abs(seen.least_sum - 1) < _SLACK and abs(seen.greatest_sum - 1) < _SLACK
        if sums_to_one and 0 <= seen.least < seen.greatest - _SLACK:
            self.report_at(
                site,
                f"{name} wants logits, but was given probabilities: none of its scores is "
                "negative, and each row of them sums to 1.",
                "Remove the softmax before the loss, which applies its own.",
                step,
            )

    def _expect_probabilities(self, loss: Loss) -> None:
        made = _source(loss.scores_node, _SQUASHED)
        if made is None:
            source = origin(loss.scores_node).site
            layer = source.describe_layer().name if source and source.within else ""
            then = functools.partial(self._report_outside, loss.site, loss.name, layer)
            self.watch.probe.values.expect(loss.scores, Allowed(-_SLACK, 1 + _SLACK), then)
        elif earlier := _source(made.inputs[0], _SQUASHED):
            self._report_probabilities(made.site or loss.site, f"A {made.kind}", earlier)

    def _report_outside(self, site: Site, name: str, layer: str, seen: Summary, step: int) -> None:
        source = f", by the layer {layer}" if layer else ""
        self.report_at(
            site,
            f"{name} wants probabilities, but was given scores from {seen.least:.3g} to "
            f"{seen.greatest:.3g}{source}. It clips them, and the clipped ones learn nothing.",
            "If they are logits, pass from_logits=True, or end the model in a softmax or sigmoid.",
            step,
        )

    def _expect_logarithms(self, loss: Loss, tensor: Tensor, node: Node, role: str) -> None:
        wants = f"{loss.name} wants log-probabilities as {role}"
        hint = "Use log_softmax there. For logits and class labels, cross_entropy does that itself."
        if made := _source(node, _SQUASHED + _UNBOUNDED):
            what = "probabilities, from a" if made.kind in _SQUASHED else "the raw output of a"
            kind = made.kind if made.kind in _SQUASHED else "layer"
            sentence = f"{wants}, but was given {what} {kind}{place_of(made)}."
            self._report(loss.site, made, sentence, hint)
        elif logarithm := _source(node, ("log",)):
            made = _source(logarithm.inputs[0], ("softmax",))
            if made and (earlier := _source(made.inputs[0], ("softmax",))):
                self._report_probabilities(made.site or loss.site, "A softmax", earlier)
        elif _source(node, ("unknown", "activation", "matmul")):
            site = loss.site

            def report(seen: Summary, step: int) -> None:
                sentence = f"{wants}, which are never above 0, but was given {seen.greatest:.3g}."
                self.report_at(site, sentence, hint, step)

            self.watch.probe.values.expect(tensor, Allowed(-math.inf, _SLACK), report)

    def _report_probabilities(self, site: Site, user: str, made: Node) -> None:
        self._report(
            site,
            made,
            f"{user} wants logits, but was given probabilities, from a {made.kind}"
            f"{place_of(made)}.",
            f"Remove that {made.kind} for training: the loss applies its own.",
        )

    def _report(self, site: Site, made: Node, sentence: str, hint: str) -> None:
        """The finding is at the line of `site`, and in the layer that `made` the scores."""
        layer = (made.site or site).describe_layer()
        step = self.watch.probe.current_step()
        self.report(Finding(layer, sentence, [hint], step=step, line=site.line))
