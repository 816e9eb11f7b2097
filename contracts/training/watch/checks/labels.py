"""The `labels` check: the target of a loss must hold what that loss can use."""

from __future__ import annotations

import functools
import math

from tensor_contracts.backends.protocols.flow import WHOLE_WITHIN, Allowed, Node, Site, Summary
from tensor_contracts.backends.protocols.watch import Inspected, Loss, NanLoss, Operation
from tensor_contracts.training.watch.check import Check, register
from tensor_contracts.training.watch.history import SAME_ELEMENTS, origin, place_of

_SLACK = 0.01  # for rounding in half precision
_NOISE = 0.25  # that the targets of a GAN's discriminator are given on purpose
_FRACTIONS = (
    "Resize masks with the nearest neighbour, and keep labels out of any scaling or mixing."
)
_ALL_IGNORED = "Were the labels masked or truncated away? Drop such samples, or skip the batch."


@register
class LabelsCheck(Check):
    name = "labels"

    def begin(self) -> None:
        self._fractions: dict[Node, Summary] = {}  # what each cast to integers was given
        self._means: dict[str | None, tuple[Site, str, int]] = {}  # losses that skip labels
        self._with_remainder: set[Node] = set()
        self._casts_to_labels: list[tuple[Node, Site, str, int]] = []
        self._answered_later: dict[Node, tuple[Site, str]] = {}  # a graph runs after its inspection
        self.watch.subscribe(Operation, self._on_operation)
        self.watch.subscribe(Loss, self._on_loss)
        self.watch.subscribe(NanLoss, self._on_nan_loss)
        self.watch.subscribe(Inspected, self._on_inspected)

    def _on_operation(self, event: Operation) -> None:
        """A cast hides fractions from the loss. After a product, it is a way to make bins."""
        node = event.node
        if node.kind == "subtract" and node.number is None:  # the fraction is put to use
            self._with_remainder.update(map(origin, node.inputs))
        if node.kind == "copy" and not node.is_float and node.shape and node.inputs[0].is_float:
            if event.args and origin(node).kind in ("unknown", "blend"):
                note = functools.partial(self._note_fractions, node)
                self.watch.probe.values.expect(
                    event.args[0], Allowed(-math.inf, math.inf, True), note
                )

    def _note_fractions(self, cast: Node, seen: Summary, step: int) -> None:
        if cast in self._answered_later:
            self._report_cast(cast, *self._answered_later[cast], seen, step)
        else:
            self._fractions[cast] = seen

    def _on_loss(self, loss: Loss) -> None:
        values, site, name = self.watch.probe.values, loss.site, loss.name
        if loss.takes == "classes" and loss.axis is not None:
            classes = loss.scores_node.shape[loss.axis]
            # With weights, a label out of range may be one that is masked.
            is_bounded = classes is not None and classes > 1 and not loss.is_masked
            low, high = (0, (classes or 0) - 1) if is_bounded else (-math.inf, math.inf)
            allowed = Allowed(low, high, True, loss.ignored, loss.is_mean)
            report = functools.partial(self._report_classes, site, name, allowed)
            values.expect(loss.target, allowed, report)
            if loss.is_mean and loss.ignored is not None:
                self._means[site.line] = site._replace(within=None), name, loss.ignored
            node = loss.target_node
            while node.kind in SAME_ELEMENTS and node.inputs and not node.inputs[0].is_float:
                node = node.inputs[0]
            if node.kind == "copy" and not node.is_float:
                self._casts_to_labels.append((node, site, name, self.watch.probe.current_step()))
        elif loss.takes in ("binary", "distribution") and not loss.is_masked:
            if origin(loss.target_node).kind not in ("log softmax", "log sigmoid"):  # see `logits`
                report = functools.partial(self._report_targets, site, name, loss.takes)
                slack = _NOISE if loss.takes == "binary" else _SLACK
                values.expect(loss.target, Allowed(-slack, 1 + slack), report)

    def _report_classes(
        self, site: Site, name: str, allowed: Allowed, seen: Summary, step: int
    ) -> None:
        if not seen.counted:
            sentence = f"Every label is {allowed.ignored}, so {name} is a mean over nothing."
            hint = _ALL_IGNORED
        elif seen.off_whole > WHOLE_WITHIN:
            sentence = (
                f"{name} takes class labels, but was given fractions, up to {seen.off_whole:.2g} "
                "from a whole number. It cuts them off."
            )
            hint = _FRACTIONS
        else:
            worst = seen.least if seen.least < 0 else seen.greatest
            sentence = (
                f"{name} was given the label {worst:.0f}, but its scores are for "
                f"{allowed.high + 1:.0f} classes, 0 to {allowed.high:.0f}."
            )
            counts_from_one = seen.least == 1 and seen.greatest == allowed.high + 1
            hint = (
                "The labels run from 1. Subtract 1 from them."
                if counts_from_one
                else "Add a unit for each class, or have the loss ignore that label."
            )
        self.report_at(site, sentence, hint, step)

    def _report_targets(self, site: Site, name: str, takes: str, seen: Summary, step: int) -> None:
        if takes == "distribution":
            hint = (
                "Give it one-hot rows or probabilities. Class labels need a loss that takes them."
            )
        elif (seen.least, seen.greatest) == (-1, 1):
            hint = "Map -1 and 1 to 0 and 1, with (y + 1) / 2. If -1 means unknown, mask it out."
        elif seen.greatest == 255:
            hint = "Divide the targets by 255."
        else:
            hint = "Scale the targets to between 0 and 1. For several classes, use a cross-entropy."
        sentence = (
            f"{name} takes targets from 0 to 1, but was given some from {seen.least:.3g} to "
            f"{seen.greatest:.3g}."
        )
        self.report_at(site, sentence, hint, step)

    def _on_nan_loss(self, event: NanLoss) -> None:
        if self._means:
            (site, name, ignored), *others = self._means.values()
            subject = f"{name}, here or at another line," if others else name
            sentence = (
                f"The loss is NaN, yet its gradients are finite. {subject} gives that when every "
                f"label is {ignored}, as a mean over nothing."
            )
            self.report_at(site, sentence, _ALL_IGNORED, event.step)

    def _on_inspected(self, _: Inspected) -> None:
        casts, fractions, meant = self._casts_to_labels, self._fractions, self._with_remainder
        self._casts_to_labels, self._fractions, self._with_remainder = [], {}, set()
        for cast, site, name, step in casts:
            if origin(cast) in meant:
                continue
            if cast in fractions:
                self._report_cast(cast, site, name, fractions[cast], step)
            else:
                self._answered_later[cast] = site._replace(within=None), name

    def _report_cast(self, cast: Node, site: Site, name: str, seen: Summary, step: int) -> None:
        sentence = (
            f"The class labels of {name} had fractions, up to {seen.off_whole:.2g} from a whole "
            f"number, until a cast{place_of(cast)} cut them off."
        )
        self.report_at(site, sentence, _FRACTIONS, step)
