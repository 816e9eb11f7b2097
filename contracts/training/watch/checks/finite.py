"""The `finite` check: no output and no gradient may hold a NaN or an infinity.

The probes reduce and read the values, since that is bound to graphs and devices. They ask the
`Schedule` when to do so, and emit a `NonFinite` once they have traced a NaN to its layer.
"""

from __future__ import annotations

from tensor_contracts.backends.protocols.watch import NonFinite
from tensor_contracts.enforce.settings import settings
from tensor_contracts.training.watch.check import Check, register
from tensor_contracts.training.watch.finding import Finding, Mismatch, listed
from tensor_contracts.training.watch.hints import for_non_finite


class Schedule:
    """The `FinitePolicy` of one watch: when values are read, and what follows a NaN."""

    lowest_useful_scale = 2.0**-8

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self.has_given_up = False

    @property
    def is_on(self) -> bool:
        return self._is_wanted and settings.values_every > 0

    def is_due(self, step: int | None) -> bool:
        every = settings.values_every
        if not self._is_wanted or every <= 0 or self.has_given_up:
            return False
        return step is None or (step - 1) % every == 0

    def start_search(self) -> bool:
        """Only a run that is about to end is replayed.

        In a run that goes on, the NaN will spread, so the first warning is the last.
        """
        will_raise = settings.mode == "raise"
        self.has_given_up = not will_raise
        return will_raise


@register
class FiniteCheck(Check):
    """Words a `NonFinite`. Also with `finite=False`, an operation's failure can lead to one."""

    name = "finite"
    always_runs = True

    def begin(self) -> None:
        self.watch.subscribe(NonFinite, self._on_non_finite)

    def _on_non_finite(self, found: NonFinite) -> None:
        layer = found.layer
        finding = Finding(
            layer,
            _sentence(found),
            for_non_finite(found),
            [Mismatch("value", "finite", found.value)],
            certain=True,
            step=found.step,
            replica=found.replica,
            line=found.line,
            tensors={} if found.source in ("peer", "loss") else {**layer.inputs, **layer.weights},
            at_fault=[found.what] if found.source == "weight" and found.what else [],
            named_as="labels" if found.cause == "ignored labels" else "",
        )
        self.report(finding)


def _sentence(found: NonFinite) -> str:
    value, by = found.value, f", by {found.what}" if found.what else ""
    reached = "the output" if found.seen_in == "output" else "the gradients"
    plural = "s" if len(found.samples) > 1 else ""
    samples = f"sample{plural} {listed(found.samples)} of the batch"
    in_samples = f", in {samples}" if found.samples else ""
    named = "" if found.what in (None, "input", "inputs") else f" {found.what}"
    after = "the loss" if found.seen_in == "output" else "the gradient that came back to it"
    maker = "The step" if found.is_of_a_step else "This layer"
    sentence = {
        "forward": f"{maker} made the first {value} in its forward pass{by}.",
        "backward": f"{maker} made the first {value} in its backward pass{by}.",
        "update": f"The gradients are sound, but their update made the first {value}{by}.",
        "input": f"The input{named} holds {value}{in_samples}.",
        "between": f"The input{named} of this layer already holds {value}.",
        "weight": f"{found.what or 'A tensor that this layer uses'} held {value} before the call.",
        "loss": f"The output is sound, but {after} holds {value}.",
        "peer": f"The gradients hold {value} that came from {found.what}.",
        "unknown": _of_unknown_source(found),
    }[found.source]
    if found.source in ("forward", "backward", "input", "weight") and found.replayed:
        sentence += f" It reached {reached}."
    if found.samples and found.source != "input":
        sentence += f" It is in {samples}."
    return sentence


def _of_unknown_source(found: NonFinite) -> str:
    if found.is_of_a_step:
        holder = "output holds" if found.seen_in == "output" else "gradients or new weights hold"
        searched = " No operation could be shown to have made it." if found.replayed else ""
        return f"The {holder} {found.value}.{searched}"
    if found.seen_in == "output":
        sentence = f"The output holds {found.value}."
    else:
        sentence = (
            f"A gradient holds {found.value}. This is the last layer that has such a gradient."
        )
    if found.suspects:
        sentence += f" Next to run: {listed(found.suspects)}."
    return f"{sentence} No layer could be shown to have made it." if found.replayed else sentence
