"""Part of the `weights` check: an optimizer must hold the model's weights, which need gradients.

A weight is "idle" until it has had a gradient. An idle weight of the model draws a warning. Idle
weights that stand in the place of the model's own are "foreign": an error, if that is certain.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensor_contracts.backends.protocols.watch import (
    Backward,
    End,
    Gradient,
    Optimizer,
    Update,
    Weight,
)
from tensor_contracts.training.watch.check import Check, register
from tensor_contracts.training.watch.finding import Finding, Mismatch, listed
from tensor_contracts.training.watch.hints import shown

_STEPS_BEFORE_IDLE = 200


@register
class OptimizerCheck(Check):
    name = "weights"

    def begin(self) -> None:
        self._weights = weights = self.watch.probe.weights
        self._idle: dict[int, Weight] = {}  # by id, as are the sets below
        self._steps = 0
        self._outside: set[int] = set()  # held weights that were not the model's at a first step
        self._for_other_weights: list[Optimizer] = []  # built for none of the model's, and unused
        self.watch.subscribe(End, self._on_end)
        if weights.optimizers_hold_weights:
            self._begin_with_held_weights()
        else:
            self._begin_with_named_weights()

    def _on_end(self, _: End) -> None:
        for optimizer in self._for_other_weights:
            self._report_built_for_others(optimizer)
        if self._steps:
            self._report_idle()

    # Optimizers that hold their weights, and find a gradient stored with each.

    def _begin_with_held_weights(self) -> None:
        self._idle = {id(one): one for one in self._held() if self._weights.is_trainable(one)}
        self._stepped: set[int] = set()
        self._unexamined: list[Optimizer] = []  # those that have just taken their first step
        self._unheld: list[Weight] = []  # the model's, with a gradient then and no optimizer
        if self._idle:
            self.watch.subscribe(Gradient, self._before_step)
            self.watch.subscribe(Update, self._after_step)
            self.watch.subscribe(Backward, self._on_backward)

    def _on_backward(self, event: Backward) -> None:
        """A gradient may be cleared again before any step sees it."""
        for weight in event.weights:
            self._idle.pop(id(weight), None)

    def _held(self) -> list[Weight]:
        weights = self._weights
        return [one for optimizer in weights.optimizers for one in weights.of_optimizer(optimizer)]

    def _before_step(self, event: Gradient) -> None:
        self._steps += event.counts_as_step
        if id(event.optimizer) not in self._stepped:
            # Only at a step does a sharded model show the weights that the optimizer holds.
            self._stepped.add(id(event.optimizer))
            self._unexamined.append(event.optimizer)
            models, held = self._weights.of_model(), set(map(id, self._held()))
            self._outside |= set(map(id, event.weights)) - set(map(id, models))
            self._unheld = [
                one for one in models if id(one) not in held and self._holds_gradient(one)
            ]
        self._note_stored_gradients()

    def _after_step(self, _: Update) -> None:
        # An optimizer may hand its master weights their gradients inside its own step.
        self._note_stored_gradients()
        if self._unexamined and (stale := self._stale(self._unexamined.pop())):
            for weight in stale:
                del self._idle[id(weight)]
            # A step of the user's own may feed master weights, and clear their gradients again.
            is_custom = any(map(self._weights.has_custom_step, self._weights.optimizers))
            self._report_foreign(stale, len(self._held()), certain=not is_custom)
        elif self._steps >= _STEPS_BEFORE_IDLE:
            self._report_idle()

    def _holds_gradient(self, weight: Weight) -> bool:
        return self._weights.gradient_of(weight) is not None

    def _note_stored_gradients(self) -> None:
        self._idle = {key: one for key, one in self._idle.items() if not self._holds_gradient(one)}
        if not self._idle:  # nothing is left to find, so the later steps are spared the events
            self.watch.unsubscribe(Gradient, self._before_step)
            self.watch.unsubscribe(Update, self._after_step)

    def _stale(self, optimizer: Optimizer) -> list[Weight]:
        """The weights that `optimizer` holds in the place of the model's, if that is certain.

        A weight outside the model is no fault if it gets gradients, as master weights do. It may
        also get its first one later. So the model must have gradients that no optimizer uses, and
        either nothing at all was trained, or those gradients pair off with the unused weights.
        """
        weights = self._weights
        held = [one for one in weights.of_optimizer(optimizer) if weights.is_trainable(one)]
        stale = [one for one in held if id(one) in self._idle and id(one) in self._outside]
        if not self._unheld or not stale:
            return []
        if len(stale) == len(held) and len(weights.optimizers) == 1:
            return stale
        return stale if self._ranks(stale) == self._ranks(self._unheld) else []

    def _ranks(self, weights: Sequence[Weight]) -> list[int]:
        return sorted(len(self._weights.shape_of(one)) for one in weights)

    # Optimizers that are built for some weights, and are given weights with each update.

    def _begin_with_named_weights(self) -> None:
        self._fed: set[int] = set()
        for optimizer in self._weights.optimizers:
            built_for = self._weights.of_optimizer(optimizer)
            if built_for and not self._any_is_the_models(built_for):
                self._for_other_weights.append(optimizer)
        self.watch.subscribe(Gradient, self._before_update)

    def _before_update(self, event: Gradient) -> None:
        # An optimizer of other weights, such as master copies, is in order if it updates those.
        if event.optimizer in self._for_other_weights:
            self._for_other_weights.remove(event.optimizer)
            if self._any_is_the_models(event.weights):
                self._report_built_for_others(event.optimizer)
        self._steps += 1
        for weight, gradient in zip(event.weights, event.gradients, strict=False):
            if gradient is not None:
                self._fed.add(id(weight))
                self._idle.pop(id(weight), None)
            elif id(weight) not in self._fed:
                self._idle[id(weight)] = weight

    def _any_is_the_models(self, weights: Sequence[Weight]) -> bool:
        return not set(map(id, weights)).isdisjoint(map(id, self._weights.of_model()))

    def _report_built_for_others(self, optimizer: Optimizer) -> None:
        built_for = self._weights.of_optimizer(optimizer)
        self._report_foreign(built_for, len(built_for), certain=True)

    # The findings.

    def _report_idle(self) -> None:
        """Warn of the weights that no step has had a gradient for. Each is named once."""
        weights, idle, self._idle = self._weights, list(self._idle.values()), {}
        if not weights.shows_idle_weights:
            return
        if weights.optimizers_hold_weights:
            # A held weight may have been frozen since, and a rank's shard of one can be empty.
            idle = [x for x in idle if weights.is_trainable(x) and 0 not in weights.shape_of(x)]
            # An optimizer that has not stepped may have had its day before the watch opened.
            in_use = (one for one in weights.optimizers if id(one) in self._stepped)
            held = {id(x) for one in in_use for x in weights.of_optimizer(one)}
            idle = [x for x in idle if id(x) in held]
        if outside := [one for one in idle if id(one) in self._outside]:
            self._report_foreign(outside, len(self._held()), certain=False)
        if idle and (names := weights.names_of(idle)):
            sentence = f"The optimizer holds {listed(names)}, which never got a gradient."
            hint = "Is a layer unused, or behind a detach? If that is meant, freeze it."
            self.report(Finding(self.watch.probe.describe_model(), sentence, [hint], topic="idle"))

    def _report_foreign(self, foreign: Sequence[Weight], held: int, certain: bool) -> None:
        count = len(foreign)
        hint = (
            "Was the optimizer made before the model was rebuilt, copied, moved or sharded?"
            if count == held
            else "Was a layer replaced after the optimizer was made?"
        )
        sentence = (
            f"{count:,} of the {held:,} parameters that the optimizer holds "
            f"{'is' if count == 1 else 'are'} not the model's, and got no gradient: "
            f"{listed([shown(one) for one in foreign])}."
        )
        mismatch = Mismatch("structure", "the model's parameters", sentence)
        model = self.watch.probe.describe_model()
        self.report(Finding(model, sentence, [hint], [mismatch], certain, topic="foreign"))
