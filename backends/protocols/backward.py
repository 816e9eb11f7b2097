"""What `verify` asks of a framework in order to run the backward pass."""

from __future__ import annotations

import contextlib
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Forward = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""Given stand-ins for the weights and for the inputs, it gives the outputs that are floats."""

StandIns = Mapping[int, Any]
"""By the `id` of a weight, the tensor to compute with in its place."""


class Stop(enum.IntEnum):
    """How code keeps the gradient from a weight that the outputs are computed from."""

    FROZEN = 0  # the weight itself is held fixed, as a buffer is
    DOUBTFUL = 1  # in a way that may be meant, as by stopping the result of a whole layer


class Backward(ABC):
    """Finds trainable weights and takes gradients.

    The defaults suit a framework that differentiates a weight where it lies, with no stand-in.
    """

    @abstractmethod
    def is_model(self, value: Any) -> bool:
        """Whether `value` is of a kind that may have weights: a module or a variable."""

    @abstractmethod
    def weights(self, holder: Any) -> list[tuple[str, Any]]:
        """The trainable weights of a model or of a nest of parameters, each with its path."""

    @abstractmethod
    def gradients(
        self, forward: Forward, weights: Sequence[Any], inputs: Sequence[Any]
    ) -> list[Any]:
        """For each weight and then each input, the gradient of a random mix of the outputs.

        It is `None` where no differentiable operation leads from that tensor to an output.
        """

    def stops(
        self, forward: Forward, weights: Sequence[Any], inputs: Sequence[Any]
    ) -> list[Stop | None]:
        """For each weight and input, how `forward` holds it fixed, if that is how to freeze one."""
        return [None] * (len(weights) + len(inputs))

    def hides_weights(self, value: Any) -> bool:
        """Whether `value` is a model whose weights are kept elsewhere."""
        return False

    def lending(
        self, models: Sequence[Any], stand_ins: StandIns
    ) -> contextlib.AbstractContextManager[Any]:
        """A context in which `models` compute with the stand-ins for their weights."""
        return contextlib.nullcontext()

    def rebuilt(self, nest: Any, stand_ins: StandIns) -> Any:
        """A nest of parameters with the stand-ins for its weights."""
        return nest

    def added_losses(self, model: Any) -> list[Any]:
        """The losses that the last call has left on `model`, beside its result."""
        return []


def direction(output: Any, number: int) -> Any:
    """The factors by which the elements of an output, a NumPy array, enter the mix.

    They are random, since a plain sum has no gradient behind a softmax or a normalisation. An
    infinity, such as a masked logit, is left out, as a loss would leave it.
    """
    factors = np.random.default_rng(number).normal(size=output.shape) / max(output.size, 1) ** 0.5
    return np.where(np.isinf(output), 0.0, factors)
