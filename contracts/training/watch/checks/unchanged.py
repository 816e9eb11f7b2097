"""Part of the `weights` check: the steps of an optimizer must change its weights."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tensor_contracts.backends.protocols.watch import Milestone, Optimizer, Weight
from tensor_contracts.training.watch.check import Check, register
from tensor_contracts.training.watch.finding import Finding, listed
from tensor_contracts.training.watch.hints import facts_of

_MAX_WEIGHTS = 32
_LEAST_UPDATES = 4  # between two looks
_PATIENCE = 200  # updates, for which a schedule may keep the rate at or near 0
_FEW = 0.1  # the share of its elements below which a half-precision weight counts as stuck
_TO_ROUND = 20  # updates, after which a half-precision weight that has not changed is stuck
_NO_RATE = 1e-12


@dataclass
class _Memory:
    weights: list[Weight]
    elements: object
    updates: int
    has_moved: bool
    had_a_rate: bool = False  # at some look since; a schedule may end at 0


def _is_half(weight: Weight) -> bool:
    facts = facts_of(weight)
    return facts is not None and facts.dtype.endswith("16")


def _stuck(weights: list[Weight], shares: list[float], updates: int) -> list[Weight]:
    """The half-precision weights that have hardly changed, if they are most, or have had time."""
    half = [(one, share) for one, share in zip(weights, shares, strict=True) if _is_half(one)]
    slow = [one for one, share in half if share < _FEW]
    if len(slow) >= len(weights) / 2:
        return slow
    return [one for one, share in half if share == 0] if updates >= _TO_ROUND else []


@register
class UnchangedCheck(Check):
    name = "weights"

    def begin(self) -> None:
        self._weights, self._values = self.watch.probe.weights, self.watch.probe.values
        self._memories: dict[Optimizer, _Memory] = {}
        self.watch.subscribe(Milestone, self._on_milestone)

    def _on_milestone(self, event: Milestone) -> None:
        memory = self._memories.get(event.optimizer)
        if memory is None:
            self._remember(event, has_moved=False)
            return
        rate = self._weights.rate_of(event.optimizer)
        memory.had_a_rate |= rate is None or rate >= _NO_RATE
        if event.updates - memory.updates >= _LEAST_UPDATES:
            judge = functools.partial(self._judge, event, memory, rate)
            self._values.compare(memory.elements, judge)

    def _remember(self, event: Milestone, has_moved: bool) -> None:
        weights = self._weights
        held = [one for one in weights.of_optimizer(event.optimizer) if weights.is_trainable(one)]
        if weights.optimizers_hold_weights:  # one without a gradient is the concern of others
            held = [one for one in held if weights.gradient_of(one) is not None]
        if held := held[:: -(len(held) // _MAX_WEIGHTS + 1)]:
            elements = self._values.remember(held)
            self._memories[event.optimizer] = _Memory(held, elements, event.updates, has_moved)

    def _judge(
        self, event: Milestone, memory: _Memory, rate: float | None, shares: list[float], step: int
    ) -> None:
        name, count = type(event.optimizer).__name__, event.updates - memory.updates
        has_no_rate = rate is not None and rate < _NO_RATE
        may_be_stuck = memory.had_a_rate and not memory.has_moved
        stuck = _stuck(memory.weights, shares, count) if may_be_stuck else []
        if any(shares) and not stuck:
            if memory.has_moved or not any(map(_is_half, memory.weights)) or count >= _TO_ROUND:
                self._remember(event, has_moved=True)
        elif not event.is_last and event.updates < _PATIENCE:
            return
        elif stuck:
            self._report(
                f"{count} steps of {name} left {listed(self._weights.names_of(stuck))} all but "
                "unchanged. Half precision rounds such small updates away.",
                "Keep the weights in float32, and compute in half precision with autocast.",
                step,
            )
        elif not memory.has_moved:
            self._report_unchanged(name, count, rate, step)
        elif has_no_rate:
            self._report(
                f"The last {count} steps of {name} changed no weight. Its learning rate has "
                f"fallen to {rate:.2g}.",
                "Is a schedule that counts epochs stepped after each batch?",
                step,
            )

    def _report_unchanged(self, name: str, count: int, rate: float | None, step: int) -> None:
        if rate is not None and rate < _NO_RATE:
            hint = f"Its learning rate is {rate:.2g}. Is a warm-up schedule never stepped?"
        else:
            hint = "Is the learning rate 0, or is every gradient 0, as behind a round or an argmax?"
        self._report(f"{count} steps of {name} changed no weight.", hint, step)

    def _report(self, sentence: str, hint: str, step: int) -> None:
        model = self.watch.probe.describe_model()
        self.report(Finding(model, sentence, [hint], step=step, topic="unchanged"))
