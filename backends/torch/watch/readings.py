"""The numbers that the checks ask for. They wait on the device for the step's one read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tensor_contracts.backends.protocols.flow import Allowed, Summary
from tensor_contracts.backends.torch import private
from tensor_contracts.backends.torch.watch import nan_tests
from tensor_contracts.backends.torch.watch.clauses import Clauses

_MAX_ELEMENTS = 1 << 22  # of a larger tensor only the first rows are summarised, to bound memory
_MAX_LOSSES = 64  # of one step
_REMEMBERED = 64  # elements of each weight
_LEAST_SHARE = 1e-6  # stands for a change that none of those elements shows


class _Question(NamedTuple):
    scalars: Sequence[torch.Tensor]
    then: Callable[[list[float]], None]


def plain(tensor: Any) -> torch.Tensor | None:
    """This rank's elements, if reading them can disturb nothing."""
    # A dispatch mode may count the operations, as selective checkpointing does.
    if private.dispatch_modes() or private.jit_tracing() or nan_tests.is_capturing():
        return None
    if not isinstance(tensor, torch.Tensor) or private.is_wrapped(tensor):
        return None
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if tensor.is_meta or tensor.is_complex() or tensor.is_quantized or not tensor.numel():
        return None
    return tensor if tensor.untyped_storage().nbytes() else None  # FSDP frees it


def _first_rows(tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
    for other in range(tensor.ndim):
        if other != axis and tensor.numel() > _MAX_ELEMENTS:
            rows = tensor.shape[other] * _MAX_ELEMENTS // tensor.numel()
            tensor = tensor.narrow(other, 0, max(rows, 1))
    return tensor


def _summary(tensor: torch.Tensor, axis: int | None, ignored: float | None) -> list[torch.Tensor]:
    x = _first_rows(tensor, axis).float()
    counts = torch.ones_like(x, dtype=torch.bool) if ignored is None else x != ignored
    scalars = [
        x.where(counts, math.inf).amin(),
        x.where(counts, -math.inf).amax(),
        (x - x.round()).abs().amax(),
        counts.sum().float(),
    ]
    return scalars if axis is None else [*scalars, *x.sum(axis).aminmax()]


def _sample(weight: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """A few elements of `weight`, and the sum of all."""
    elements = plain(weight)
    if elements is None or elements.element_size() < 2:
        return None
    flat = elements.reshape(-1)
    return flat[:: len(flat) // _REMEMBERED | 1].clone(), flat.sum()


class Readings:
    """The `Values` of a PyTorch probe."""

    def __init__(self, current_step: Callable[[], int], on_nan_loss: Callable[[], None]) -> None:
        self._current_step, self._on_nan_loss = current_step, on_nan_loss
        self._waiting: list[_Question] = []
        self._losses: list[torch.Tensor] = []
        self._answers: list[Callable[[], None]] = []
        self.clauses: Clauses | None = None  # of a watch that defers them

    def ask(self, scalars: Sequence[torch.Tensor], then: Callable[[list[float]], None]) -> None:
        self._waiting.append(_Question(scalars, then))

    def note_loss(self, loss: Any) -> None:
        """Have `loss` read if the test for NaNs reads anything. It is not worth a read itself."""
        if len(self._losses) < _MAX_LOSSES and nan_tests.is_ordinary(loss) and not loss.ndim:
            if loss.is_cpu or not nan_tests.is_capturing():
                self._losses.append(loss.detach())

    def summarise(
        self, tensor: Any, then: Callable[[Summary, int], None], axis: int | None = None
    ) -> None:
        self._summarise(tensor, then, axis, None)

    def expect(self, tensor: Any, allowed: Allowed, then: Callable[[Summary, int], None]) -> None:
        def if_broken(summary: Summary, step: int) -> None:
            if allowed.is_broken_by(summary):
                then(summary, step)

        self._summarise(tensor, if_broken, None, allowed.ignored)

    def _summarise(
        self,
        tensor: Any,
        then: Callable[[Summary, int], None],
        axis: int | None,
        ignored: float | None,
    ) -> None:
        if (elements := plain(tensor)) is not None:
            step = self._current_step()
            self.ask(_summary(elements, axis, ignored), lambda got: then(Summary(*got), step))

    def remember(self, weights: Sequence[Any]) -> object:
        return [(weight, _sample(weight)) for weight in weights]

    def compare(self, remembered: Any, then: Callable[[list[float], int], None]) -> None:
        shares, step = [], self._current_step()
        for weight, before in remembered:
            now = _sample(weight)
            if before is None or now is None or now[0].shape != before[0].shape:
                shares.append(torch.tensor(math.nan, device="cpu"))
                continue
            few, total = (new != old.to(new) for new, old in zip(now, before, strict=True))
            shares.append(few.float().mean().maximum(total * _LEAST_SHARE))
        if shares:
            self.ask(shares, lambda got: then(got, step))

    def read_with(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        """Read `scalars`, and by the same transfer all that waits. `read` gives those answers."""
        waiting, losses = self._waiting, self._losses if scalars else []
        self._waiting, self._losses = [], []
        asked = [one for question in waiting for one in question.scalars] if waiting else ()
        if self.clauses is None:
            numbers = nan_tests.read([*scalars, *losses, *asked])
        else:  # a contract that has failed tells more than anything that follows from it
            clauses = self.clauses.hand_over()
            theirs = [one for clause in clauses for one in clause.scalars]
            numbers = nan_tests.read([*scalars, *losses, *asked, *theirs])
            self.clauses.judge(clauses, numbers[len(numbers) - len(theirs) :])
        start = len(scalars) + len(losses)
        if math.isnan(sum(numbers[len(scalars) : start])):
            self._answers.append(self._on_nan_loss)
        for question in waiting:
            end = start + len(question.scalars)
            self._answers.append(functools.partial(question.then, numbers[start:end]))
            start = end
        return numbers[: len(scalars)]

    def read(self) -> None:
        is_due = self._waiting or (self.clauses is not None and self.clauses.waiting)
        if is_due and not nan_tests.is_capturing():
            self.read_with(())
        self._losses = []
        while self._answers:
            self._answers.pop(0)()

    def read_clauses(self) -> None:
        """Read the deferred clauses alone. One may be the cause of an error."""
        if self.clauses is not None:
            self.clauses.read()

    def forget(self) -> None:
        self._waiting, self._losses, self._answers = [], [], []
