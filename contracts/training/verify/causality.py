"""Whether the output at one position depends on the inputs at later ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError, ContractWarning, Violation
from tensor_contracts.enforce.report.record import Report, heading_for
from tensor_contracts.observe.walk import walk
from tensor_contracts.training.verify.longer import longer_trial
from tensor_contracts.training.verify.partial_change import NotComparable, PartialChange
from tensor_contracts.training.verify.sizes import Sizes
from tensor_contracts.training.verify.trials import Runner, Trial, comes_from_a_device

_MAX_CUTS = 16


class _Leak(NamedTuple):
    cut: int  # how many positions were kept
    path: str
    by: float

    @property
    def actual(self) -> str:
        return f"changed by up to {self.by:.3g}"

    def __str__(self) -> str:
        where = "at position 0" if self.cut == 1 else f"up to position {self.cut - 1}"
        return f"{self.path} {where} {self.actual} when only later positions changed."


class CausalityCheck:
    """Keeps the first positions along `name`, changes the later ones, and compares the outputs.

    It does so at the sizes of the `first` trial, at a greater length, and in training mode.
    """

    def __init__(self, runner: Runner, first: Trial, name: str) -> None:
        self._runner, self._first, self._name = runner, first, name
        self._notes: dict[str, None] = {}

    def run(self, passed: Sequence[Sizes], pinned: set[str]) -> list[str]:
        """What was shown, in words. The target has `passed` with those sizes."""
        name, change = self._name, self._change(self._first)
        try:
            self._refuse(self._leak(change, self._first), self._first)
            _refuse_to_guess(change, name)
        except NotComparable as why:
            return [change.give_up(why)]
        lengths = [change.count, *self._at_a_greater_length(passed, pinned)]
        compared = f"at {' and '.join(f'{name} = {length}' for length in lengths)}"
        if self._runner.target.has_a_training_mode:
            compared += " in evaluation mode"
            if self._is_causal_in_training():
                compared += f", and at {name} = {change.count} in training mode"
        shown = f"No output depends on a later position of {name}, as compared {compared}."
        return [change.conclude(shown), *self._notes]

    def _at_a_greater_length(self, passed: Sequence[Sizes], pinned: set[str]) -> list[int]:
        """Compare where a window or a chunk is no longer the whole. Gives that length, if any."""
        longer = longer_trial(self._runner, self._first, self._name, passed, pinned)
        if longer is None:
            return []
        change, leak, lengths = self._change(longer, self._first), None, []
        with self._noting_failure(f"at {longer.plan}"):
            leak = self._leak(change, longer, few=True)
            if leak is None:
                _refuse_to_guess(change, self._name)
            lengths.append(change.count)
        self._refuse(leak, longer)
        return lengths

    def _is_causal_in_training(self) -> bool:
        """A leak is only doubted here, since many causal models are trained with batch norm."""
        training = self._first._replace(plan=self._first.plan._replace(training=True))
        with self._noting_failure("in training mode"):
            change = self._change(training)
            if (leak := self._leak(change, training, few=True)) is None:
                _refuse_to_guess(change, self._name)
                return True
            self._notes[f"In training mode, {leak}"] = None
            doubt = (
                f"A doubt about the causality of {change.title}\nIn training mode, {leak}\n"
                f"Hint: Batch norm takes its statistics over all of {self._name}, so training sees "
                "later positions that evaluation does not. Layer norm does not."
            )
            frames.warn(ContractWarning(doubt))
        return False

    @contextlib.contextmanager
    def _noting_failure(self, where: str) -> Iterator[None]:
        """A further comparison that cannot be made is no fault of the target."""
        try:
            yield
        except (NotComparable, ContractError, ValueError) as error:
            if comes_from_a_device(error):
                raise
            why = error if isinstance(error, NotComparable) else "it fails there, or lacks the axis"
            self._notes[f"Causality was not compared {where}: {why}."] = None

    def _change(self, trial: Trial, other: Trial | None = None) -> PartialChange:
        return PartialChange(self._runner, trial, "causal", self._name, True, other)

    def _leak(self, change: PartialChange, trial: Trial, few: bool = False) -> _Leak | None:
        change.begin("positions")
        cuts = _cuts(change.count, few)
        leak = _first_leak(change, cuts)
        if leak is not None and self._is_only_from_padding(trial, cuts):
            note = (
                "It does look ahead from positions that seem to be padding, as attention does "
                "where it has nothing to attend to. Those were left out."
            )
            self._notes[note] = None
            return None
        return leak

    def _is_only_from_padding(self, trial: Trial, cuts: list[int]) -> bool:
        """Whether the leak is gone once the kept positions hold no id or flag of padding."""
        other = None if trial.plan.sizes == self._first.plan.sizes else self._first
        for fill in ("ones", "zeros"):  # a mask may mark the tokens or the padding
            plan = trial.plan._replace(unpadded=fill)
            change = self._change(trial._replace(plan=plan), other)
            try:
                change.begin("positions")
                if _first_leak(change, cuts) is not None:
                    continue
                # With all of them masked, nothing would flow in either direction.
                if change.leak_into(range(change.count - 1, change.count)) is not None:
                    return True
            except (NotComparable, ContractError) as error:
                if comes_from_a_device(error):
                    raise
                continue
            if _are_constant(self._runner.inputs(plan).arguments):
                raise NotComparable(
                    "its inputs hold only two values, and one may be padding. Declare the range "
                    "of the ids"
                )
        return False

    def _refuse(self, leak: _Leak | None, trial: Trial) -> None:
        if leak is None:
            return
        name, title = self._name, self._runner.target.declaration.title
        remarks = [
            f"verify tried {trial.plan}, with dropout and batch statistics off.",
            f"Hint: Something looks ahead along {name}. Is the causal mask missing, transposed or "
            "off by one, is a convolution padded on both sides, or is a mean or a norm taken over "
            f"{name}?",
        ]
        sentence = f"The output is not causal along {name}: {leak}"
        violation = Violation(leak.path, "causal", f"causal along {name}", leak.actual)
        raise Report(heading_for(title), [sentence], [violation], remarks=remarks).error()


def _are_constant(arguments: dict[str, Any]) -> bool:
    arrays = (facts.backend.to_numpy(facts.value) for _, facts in walk(arguments).tensors)
    return all((array == array.flat[0]).all() for array in arrays if array.size)


def _first_leak(change: PartialChange, cuts: list[int]) -> _Leak | None:
    found = ((cut, change.leak_into(range(cut))) for cut in cuts)
    return next((_Leak(cut, *leak) for cut, leak in found if leak is not None), None)


def _refuse_to_guess(change: PartialChange, name: str) -> None:
    """Raise `NotComparable` if finding no leak has shown nothing."""
    if change.in_doubt:
        raise NotComparable(
            f"{change.in_doubt} changes with later positions, but by no more than half "
            "precision may round. Verify the model in float32"
        )
    if not change.changed_the_output:  # as where the last layer starts at 0
        raise NotComparable(f"its output stayed the same at every position of {name}")


def _cuts(count: int, few: bool) -> list[int]:
    """How many positions to keep, in turn: each number, or those at the ends and in the middle."""
    each, middle = 1 if few else _MAX_CUTS // 4, count // 2
    some = {*range(1, each + 1), *range(middle - each, middle + each), *range(count - each, count)}
    return [cut for cut in range(1, count) if cut in some or (count <= _MAX_CUTS and not few)]
