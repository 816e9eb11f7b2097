"""What a dry run asks of a framework: making tensors, and leaving state as it was found."""

from __future__ import annotations

import contextlib
import importlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensor_contracts.backends.lookup import backend_of

FRAMEWORKS = ("numpy", "torch", "tensorflow", "jax", "keras")
Undo = Callable[[], None]


class Stage:
    """The defaults suit NumPy, which has no models."""

    name = "numpy"
    integer = "int64"  # the dtype that its users give indices
    takes_dict_subclasses = True
    traces = False

    def tensor(self, array: Any, dtype: str, device: Any) -> Any:
        """`array` as a tensor of `dtype`. `device` has a `kind` and a `number`, or is `None`."""
        return array if dtype == "string" else array.astype(dtype)

    def beneath(self, target: Any) -> Any:
        """The model inside a wrapper that compiles or distributes it; else `None`."""
        return None

    def holds_state(self, value: Any) -> bool:
        """Whether `value` is a model, an optimizer or a variable."""
        return False

    def snapshot(self, holder: Any) -> Undo:
        """What puts `holder` back as it is now, as often as it is called."""
        return lambda: None

    def calm(self, holder: Any, wholly: bool) -> None:
        """Turn batch statistics off, and if `wholly` dropout too. A snapshot undoes it."""

    def training_keywords(self, holder: Any) -> dict[str, Any]:
        """For a model that is told its mode in each call, how to say that it is training."""
        return {}

    def is_unbuilt(self, holder: Any) -> bool:
        """Whether the first call of `holder` will make its weights."""
        return False

    def twin(self, holder: Any) -> Any:
        """A copy of an unbuilt `holder`, or `None` if there can be none."""
        return None

    @contextlib.contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Draws within leave no trace on the global random state."""
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

    def reseed(self) -> None:
        random.seed(0)
        np.random.seed(0)

    def finish(self, result: Any) -> None:
        """Wait for the work behind `result`, so that its errors come now."""

    def traced(self, call: Any, inputs: Any, unknown: dict[int, set[int]]) -> Any:
        """`call` on `(args, kwargs)`, as a graph that lacks some sizes, listed by tensor `id`."""
        raise NotImplementedError


stage = Stage()


def restoring(variables: Any) -> Undo:
    """What gives each of TensorFlow's or Keras's `variables` the value that it has now."""
    saved = [(variable, np.array(variable.numpy())) for variable in variables]

    def undo() -> None:
        for variable, before in saved:
            if not np.array_equal(variable.numpy(), before):
                variable.assign(before)

    return undo


def stage_named(framework: str) -> Stage:
    if framework == "numpy":
        return stage
    found: Stage = importlib.import_module(f"tensor_contracts.backends.{framework}.stage").stage
    return found


def stage_of(value: Any) -> Stage | None:
    """The stage of the framework that `value` belongs to."""
    name = backend_of(value).name
    return stage_named(name) if name in FRAMEWORKS else None


def stages_in_use() -> list[Stage]:
    return [stage_named(name) for name in FRAMEWORKS if name in sys.modules]
