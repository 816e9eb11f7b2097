"""Whether the target's gradients are finite, and reach every trainable weight."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError, ContractWarning, Violation
from tensor_contracts.enforce.report.record import Report, heading_for
from tensor_contracts.enforce.report.unchecked import warn_not_checked
from tensor_contracts.observe.walk import walk
from tensor_contracts.training.verify.elements import Infeasible
from tensor_contracts.training.verify.gradients import (
    ABSENT,
    FROZEN,
    NOT_FINITE,
    STOPPED,
    ZERO,
    Source,
    differentiate,
    inputs_to_differentiate,
)
from tensor_contracts.training.verify.inputs import Plan
from tensor_contracts.training.verify.trials import Runner, Trial, words_of

_MAX_NAMED = 6
_NOT_FINITE_HINT = (
    "Hint: A square root, a norm, a logarithm or a division has no finite gradient at 0, not even "
    "in the branch that a where leaves out. Add a small number inside it."
)
_UNREACHED_HINT = (
    "Hint: Is a layer never called, or is its result dropped, detached, rounded or put through "
    "argmax or NumPy? Freeze a weight that is not meant to be trained."
)
_STOPPED_HINT = (
    "Hint: That may be meant, as for a frozen layer or a mask. If so, put the array itself behind "
    "stop_gradient, or leave it out of the parameters."
)


class BackwardCheck:
    """Runs the backward pass for plans whose forward pass has run, and judges them together."""

    def __init__(self, runner: Runner, first: Trial) -> None:
        self._runner, self._first = runner, first
        self._title = runner.target.declaration.title
        self._states: dict[Source, int] = {}
        self._unseen: dict[str, None] = {}
        self._left_out: dict[str, str] = {}  # by input, the error that its gradient gave

    def run(self, plans: Sequence[Plan], larger: Plan | None) -> list[str]:
        """What was shown, in words. A weight counts as reached if any of the `plans` reaches it."""
        tensors = walk(self._first.result, numbers=False).tensors
        if any(facts.backend.values_are(facts) == "absent" for _, facts in tensors):
            why = "backward=True: its tensors have no values"
            warn_not_checked(self._title, [f"{why}."])
            return [f"Not checked: {why}."]
        for plan in plans:
            self._record(self._passing(plan))
        # Dropout may have skipped a layer, and a router may have had too few tokens for an expert.
        for retry, calm in ((self._first.plan, True), (larger, False)):
            if retry is not None and self._having(ABSENT, weights=True):
                try:
                    self._record(self._attempt(retry, calm=calm))
                except Infeasible:
                    continue
        if not self._states:
            raise ValueError(
                f"backward=True needs something to differentiate, but {self._title} has no "
                "trainable weight and no input of floats."
            )
        if self._unseen:
            warn_not_checked(self._title, [f"backward=True {why}." for why in self._unseen])
        return [*self._judge_reach(), *self._doubts()]

    def _attempt(self, plan: Plan, left_out: Sequence[str] = (), calm: bool = False) -> Trial:
        inputs = self._runner.inputs(plan)
        through = functools.partial(
            differentiate, self._runner, inputs, {*self._left_out, *left_out}
        )
        return self._runner.run(inputs, self._first, calm, through=through)

    def _passing(self, plan: Plan) -> Trial:
        """The trial of `plan`, without the inputs that the body cannot differentiate.

        Only a target without weights is held to have a gradient for its first input.
        """
        trial = self._attempt(plan)
        if trial.error is None:
            return trial
        rows = inputs_to_differentiate(self._runner, self._runner.inputs(plan))
        names = [str(one.place) for one in rows if str(one.place) not in self._left_out]
        without_any = self._attempt(plan, names)
        if without_any.error is None:
            for name in names if without_any.result.states else names[1:]:
                alone = self._attempt(plan, [one for one in names if one != name])
                if alone.error is not None:
                    self._left_out[name] = words_of(alone.error)
            trial = self._attempt(plan)
        if trial.error is not None:
            tried = f"verify tried {plan}, with backward=True. It passed without gradients."
            raise self._runner.failure(trial, tried)
        return trial

    def _record(self, trial: Trial) -> None:
        if trial.error is not None:
            return
        for source, state in trial.result.states.items():
            self._states[source] = max(state, self._states.get(source, ABSENT))
        self._unseen |= dict.fromkeys(trial.result.unseen)
        if at_fault := self._having(NOT_FINITE, self._has_weights):
            sentence = f"The gradient of {_listed(at_fault)} has a NaN or an infinity."
            raise self._error(sentence, at_fault, "not finite", trial.plan, _NOT_FINITE_HINT)

    @property
    def _has_weights(self) -> bool:
        return any(source.model for source in self._states)

    def _having(self, state: int, weights: bool) -> list[Source]:
        """The weights, or else the inputs, whose gradient is in `state`."""
        sources = (one for one, found in self._states.items() if found == state)
        return [one for one in sources if bool(one.model) == weights]

    def _judge_reach(self) -> list[str]:
        weights = self._has_weights
        sources = [one for one in self._states if bool(one.model) == weights]
        unreached = [one for one in sources if self._states[one] < ZERO]
        at_fault = unreached
        if len(unreached) < len(sources):
            # A function may use another model as a teacher, and a method only a part of its own.
            trained = {one.model for one in sources if self._states[one] >= ZERO}
            is_whole = weights and not self._runner.target.is_side_method
            expected = [one for one in unreached if is_whole and one.model in trained]
            at_fault = [one for one in expected if self._states[one] == ABSENT]
            stopped = [one for one in expected if self._states[one] == STOPPED]
            if stopped and not at_fault:
                self._warn(f"No gradient reaches {_listed(stopped)}.\n{_STOPPED_HINT}")
        noun = "trainable weight" if weights else "input"
        if at_fault and not self._unseen:
            sentence = (
                f"No gradient reaches {_listed(at_fault)} "
                f"({len(at_fault)} of {len(sources)} {noun}s)."
            )
            raise self._error(sentence, at_fault, "none", self._first.plan, _UNREACHED_HINT)
        note = f"The gradients are finite, and reach every {noun} ({len(sources)})."
        frozen = self._having(FROZEN, weights)
        if others := [one for one in unreached if one not in frozen]:
            note = f"The gradients are finite. None reaches {_listed(others)}."
        elif frozen:
            reached = len(sources) - len(frozen)
            note = f"The gradients are finite, and reach every {noun} ({reached})."
        note += f" stop_gradient holds {_listed(frozen)} fixed." if frozen else ""
        return [note if weights else f"No trainable weight was found. {note}"]

    def _doubts(self) -> list[str]:
        """Notes on what may be right, and a warning for what seldom is."""
        weights = self._has_weights
        notes = [
            f"No gradient was taken for {name}, since that raised {words}"
            for name, words in self._left_out.items()
        ]
        if zero := self._having(ZERO, weights):
            notes.append(
                f"The gradient of {_listed(zero)} is 0 here, as behind a layer that starts at 0."
            )
            if all(x <= ZERO for one, x in self._states.items() if bool(one.model) == weights):
                self._warn("Every gradient is 0, so a step would change nothing.")
        if inputs := self._having(NOT_FINITE, weights=False):
            self._warn(
                f"The gradient of the input {_listed(inputs)} has a NaN or an infinity. That "
                f"harms any layer that comes before this one.\n{_NOT_FINITE_HINT}"
            )
        return notes

    def _warn(self, text: str) -> None:
        frames.warn(ContractWarning(f"A doubt about the gradients of {self._title}\n{text}"))

    def _error(
        self, sentence: str, sources: list[Source], actual: str, plan: Plan, hint: str
    ) -> ContractError:
        violations = [
            Violation(one.name, "gradient", "a finite gradient", actual) for one in sources
        ]
        remarks = [f"verify tried {plan}, with backward=True.", hint]
        return Report(heading_for(self._title), [sentence], violations, remarks=remarks).error()


def _listed(sources: Sequence[Source]) -> str:
    names = [one.name for one in sources[:_MAX_NAMED]]
    names += [f"{len(sources) - _MAX_NAMED} more"] if len(sources) > _MAX_NAMED else []
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
