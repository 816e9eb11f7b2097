"""Part of the `weights` check: a weight that the loss depends on must be trained by something.

An optimizer may take a weight on later, and code may update one by hand. So a weight is reported
only once it has stayed as it was for many steps, or until the end.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensor_contracts.backends.protocols.watch import (
    Backward,
    Gradient,
    Milestone,
    Optimizer,
    Unregistered,
    Weight,
)
from tensor_contracts.training.watch.check import Check, register
from tensor_contracts.training.watch.finding import Finding, listed
from tensor_contracts.training.watch.history import reached

_UPDATES_FOR_UNREGISTERED, _UPDATES_FOR_UNHELD, _LEAST_UPDATES = 8, 200, 3
_MAX_UNREGISTERED = 256  # a layer that is made in each call has new weights each time


@register
class UntrainedCheck(Check):
    name = "weights"

    def begin(self) -> None:
        self._weights, self._values = self.watch.probe.weights, self.watch.probe.values
        self._optimizers: list[Optimizer] = list(self._weights.optimizers)
        self._updated: set[int] = set()
        # By the id of the weight, each with a memory of what it was when first seen.
        self._unheld: dict[int, tuple[Weight, object]] = {}
        self._unregistered: dict[int, tuple[Unregistered, object]] = {}
        self._settled: set[int] = set()  # reported or excused
        self._in_train_mode: set[int] = set()  # those of `_unheld` that were, in a backward pass
        self.watch.subscribe(Backward, self._on_backward)
        self.watch.subscribe(Unregistered, self._on_unregistered)
        self.watch.subscribe_in_inspections(Gradient, self._on_gradient)
        self.watch.subscribe(Milestone, self._on_milestone)

    def _held(self) -> set[int]:
        held = (one for each in self._optimizers for one in self._weights.of_optimizer(each))
        return self._updated | set(map(id, held))

    def _on_gradient(self, event: Gradient) -> None:
        self._updated |= set(map(id, event.weights))

    def _on_backward(self, event: Backward) -> None:
        held = self._held()
        unheld = set(map(id, event.weights)) - held - self._settled
        for weight in self._weights.of_model() if unheld - self._unheld.keys() else ():
            if id(weight) in unheld and id(weight) not in self._unheld:
                self._unheld[id(weight)] = weight, self._values.remember([weight])
                unheld.remove(id(weight))
        for key in (self._unheld.keys() - self._in_train_mode) & set(map(id, event.weights)):
            if self._weights.layer_of(self._unheld[key][0]).in_train_mode:
                self._in_train_mode.add(key)
        if unheld & self._unheld.keys():
            self._excuse_fixed_networks(event, held)

    def _excuse_fixed_networks(self, event: Backward, held: set[int]) -> None:
        """A network that is called on its own, and whose gradients are dropped, is meant to be."""
        passes = {node.site.within for node in reached(event.roots) if node.site}
        for network in (one.weights for one in passes if one and not one.weights & held):
            for key in network & self._unheld.keys():
                if self._weights.gradient_of(self._unheld[key][0]) is None:
                    del self._unheld[key]
                    self._settled.add(key)

    def _on_unregistered(self, event: Unregistered) -> None:
        key = id(event.weight)
        if key not in self._unregistered and len(self._unregistered) < _MAX_UNREGISTERED:
            self._unregistered[key] = event, self._values.remember([event.weight])

    def _on_milestone(self, event: Milestone) -> None:
        if event.optimizer not in self._optimizers:
            self._optimizers.append(event.optimizer)
        is_last = event.is_last and event.updates >= _LEAST_UPDATES
        if self._unregistered and (is_last or event.updates >= _UPDATES_FOR_UNREGISTERED):
            self._judge_unregistered()
        if self._unheld and (is_last or event.updates >= _UPDATES_FOR_UNHELD):
            self._judge_unheld()

    def _unchanged(self, memories: dict[int, object]) -> set[int]:
        """The keys of the weights that no optimizer holds, and that are as they were."""
        unchanged, held = set(), self._held()

        def note(key: int, shares: list[float], step: int) -> None:
            if not any(shares):
                unchanged.add(key)

        for key, memory in memories.items():
            if key not in held:
                self._values.compare(memory, functools.partial(note, key))
        self._values.read()
        return unchanged

    def _judge_unregistered(self) -> None:
        suspects, self._unregistered = self._unregistered, {}
        unchanged = self._unchanged({key: memory for key, (_, memory) in suspects.items()})
        unchanged -= set(map(id, self._weights.of_model()))
        by_layer: dict[str, list[Unregistered]] = {}
        for key, (event, _) in suspects.items():
            if key in unchanged:
                by_layer.setdefault(event.layer.name, []).append(event)
        for events in by_layer.values():
            names = list(dict.fromkeys(one.name for one in events))
            finding = Finding(
                events[0].layer,
                f"This layer uses {listed(names)}, which {_is(names)} not among the model's "
                "weights. Nothing trains, moves or saves such a weight.",
                [
                    "Make each layer once, in __init__, and keep several in an nn.ModuleList or "
                    "nn.ModuleDict. Make a tensor an nn.Parameter, or in Keras use add_weight."
                ],
                step=self.watch.probe.current_step(),
                topic="unregistered",
            )
            self.report(finding)

    def _judge_unheld(self) -> None:
        suspects, self._unheld = self._unheld, {}
        self._settled |= suspects.keys()
        if self._held().isdisjoint(map(id, self._weights.of_model())):
            return  # something else is being optimised, such as the input
        unchanged = self._unchanged({key: memory for key, (_, memory) in suspects.items()})
        weights = [weight for key, (weight, _) in suspects.items() if key in unchanged]
        if suspects.keys() - unchanged - self._held():
            # Code updates weights by hand. A bias may stay even so, if its gradient cancels out.
            weights = [one for one in weights if len(self._weights.shape_of(one)) > 1]
        # A layer in eval mode is taken to be fixed on purpose, as a teacher is.
        weights = [one for one in weights if id(one) in self._in_train_mode]
        if names := self._weights.names_of(weights):
            finding = Finding(
                self._weights.layer_of(weights[0]),
                f"The loss depends on {listed(names)}, which {_is(names)} trainable, but in no "
                "optimizer, and never changed.",
                [
                    "Make the optimizer after the last layer was added or replaced, and give it "
                    "all weights. If these are to stay fixed, freeze them."
                ],
                step=self.watch.probe.current_step(),
                topic="unheld",
            )
            self.report(finding)


def _is(names: Sequence[str]) -> str:
    return "is" if len(names) == 1 else "are"
