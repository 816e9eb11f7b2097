"""What a dry run asks of a framework: making tensors, and leaving state as it was found."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.backends.protocols.backward import Backward

Undo = Callable[[], object]


class DeclaredInput(NamedTuple):
    """A tensor that a model says it takes. A size that is free is `None`."""

    dtype: str
    shape: tuple[int | None, ...]
    channels_first: bool
    vocabulary: int | None  # if it holds ids, how many there are


class DryRun:
    """Makes the tensors of a dry run, and saves and restores state. The defaults suit NumPy."""

    name = "numpy"
    integer = "int64"  # the dtype that its users give indices
    takes_dict_subclasses = True
    traces = False
    backward: Backward | None = None  # for a framework that has gradients
    has_ragged_tensors = False

    def tensor(self, array: Any, dtype: str, device: Any) -> Any:
        """`array` as a tensor of `dtype`. `device` has a `kind` and a `number`, or is `None`."""
        return array if dtype == "string" else array.astype(dtype)

    def ragged(self, tensor: Any, lengths: tuple[int, ...], like: Any) -> Any:
        """`tensor` with axis 1 cut to `lengths`. `like` is an earlier one with them, or `None`."""
        raise NotImplementedError

    def requiring_grad(self, tensor: Any) -> Any:
        """`tensor` with PyTorch's property `requires_grad`, if the framework has that."""
        return tensor

    def declared_inputs(self, model: Any) -> Any:
        """For a model that declares its argument, a `DeclaredInput` or a list or dict of them."""
        return None

    def beneath(self, target: Any) -> Any:
        """The model inside a wrapper that compiles or distributes it; else `None`."""
        return None

    def raw_key_size(self) -> int | None:
        """How many `uint32` the framework takes in place of a random key, if it has keys."""
        return None

    def holds_state(self, value: Any) -> bool:
        """Whether `value` is a model, an optimizer, a variable or a random generator."""
        return isinstance(value, (np.random.Generator, np.random.RandomState))

    def snapshot(self, value: Any) -> Undo | None:
        """A function that puts back what `value` holds outside its Python attributes, if anything.

        That is the elements of a tensor or the state of a generator. It may be called many times.
        """
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            return functools.partial(setattr, bits, "state", bits.state)
        if isinstance(value, np.random.RandomState):
            return functools.partial(value.set_state, value.get_state(legacy=False))
        if issubclass(type(value), random.Random) and not isinstance(value, random.SystemRandom):
            return functools.partial(value.setstate, value.getstate())
        is_array = issubclass(type(value), np.ndarray) and not isinstance(value, np.memmap)
        return _restoring_array(value) if is_array and value.flags.writeable else None

    def parts_of(self, value: Any) -> Iterable[Any]:
        """What `value` holds that neither its attributes nor its items show."""
        is_array = issubclass(type(value), np.ndarray)
        return value.flat if is_array and value.dtype == object else ()

    def is_sealed(self, value: Any) -> bool:
        """Whether the attributes of `value` are the framework's own, and must not be restored."""
        return False

    def calm(self, holder: Any, wholly: bool) -> None:
        """Turn batch statistics off, and if `wholly` dropout too. A snapshot undoes it."""

    def has_a_mode(self, holder: Any) -> bool:
        """Whether `holder` is a model that keeps, as an attribute, whether it is training."""
        return False

    def train(self, holder: Any) -> None:
        """Put a model that `has_a_mode` into that of training. A snapshot undoes it."""
        holder.train()

    def training_keywords(self, holder: Any) -> dict[str, Any]:
        """For a model that is told its mode in each call, how to say that it is training."""
        return {}

    def is_unbuilt(self, holder: Any) -> bool:
        """Whether the first call of `holder` will make its weights."""
        return False

    def twin(self, holder: Any) -> Any:
        """A copy of an unbuilt `holder`, or `None` if there can be none."""
        return None

    def own_randomness(self) -> Undo:
        """A function that puts the global random state back to what it is now."""
        python, numpy = random.getstate(), np.random.get_state()

        def undo() -> None:
            random.setstate(python)
            np.random.set_state(numpy)

        return undo

    def reseed(self) -> None:
        """Give the global random generators a fixed seed, so that two calls draw alike."""
        random.seed(0)
        np.random.seed(0)

    def finish(self, result: Any) -> None:
        """Wait for the work behind `result`, so that its errors come now."""

    def traced(self, call: Any, inputs: Any, unknown: dict[int, set[int]]) -> Any:
        """`call` on `(args, kwargs)`, as a graph that lacks some sizes, listed by tensor `id`."""
        raise NotImplementedError


dry_run = DryRun()


def _restoring_array(array: Any) -> Undo:
    before = array.copy()

    def undo() -> None:
        if array.shape == before.shape and array.tobytes() != before.tobytes():
            array[...] = before

    return undo
