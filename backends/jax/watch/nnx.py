"""Watching a Flax NNX model: every function under `nnx.jit` that is given it runs as its twin.

Such a function keeps a plain jitted one in its attribute `jitted_fn`, and writes that one's results
back to the model. While a watch is open, its class has a property of that name. So a function that
was made before the watch is found too, and a fault is raised before anything is written back.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any

import jax

from tensor_contracts.backends.jax.watch.plan import Plan
from tensor_contracts.backends.jax.watch.probe import StepProbe
from tensor_contracts.backends.private_names import optional, required
from tensor_contracts.backends.protocols.watch import Listener

_ATTRIBUTE = "jitted_fn"
_open: list[NnxProbe] = []
_lock = threading.Lock()


def _classes() -> list[type]:
    later = (
        optional("flax.nnx.transforms.compilation:SimpleJitWrapped"),
        optional("flax.nnx.transforms.compilation:SimpleJitPartialWrapped"),
    )
    return [required("flax.nnx.transforms.compilation:JitWrapped"), *filter(None, later)]


class _Routed:
    """Stands for a jitted function. A call goes to the innermost watch whose model it is given."""

    def __init__(self, jitted: Any) -> None:
        self.jitted = jitted

    def __getattr__(self, name: str) -> Any:
        return getattr(self.jitted, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = set(map(id, jax.tree.leaves((args, kwargs))))
        for probe in _open[::-1]:
            if probe.has_a_weight_among(given):
                return probe.run_for_model(self.jitted, args, kwargs)
        return self.jitted(*args, **kwargs)


def _get(function: Any) -> _Routed:
    return _Routed(vars(function)[_ATTRIBUTE])


def _set(function: Any, jitted: Any) -> None:
    vars(function)[_ATTRIBUTE] = jitted.jitted if isinstance(jitted, _Routed) else jitted


def _array_in(variable: Any) -> Any:
    """Without the hooks that a variable may run when it is read."""
    is_recent = hasattr(type(variable), "get_raw_value")
    return variable.get_raw_value() if is_recent else variable.raw_value


class NnxProbe(StepProbe):
    def __init__(self, model: Any, optimizers: Sequence[Any], listener: Listener) -> None:
        super().__init__(type(model).__name__, listener)
        self._network, self._optimizers = model, optimizers
        self._variables: list[Any] = []
        self._updates_before = 0
        self._has_been_called = False
        self._held_back: list[Exception] = []

    def attach(self) -> None:
        super().attach()
        nnx, classes = sys.modules["flax.nnx"], _classes()
        nodes = (node for _, node in nnx.iter_graph(self._network))
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._updates_before = self._updates()
        with _lock:
            _open.append(self)
            for cls in classes:
                setattr(cls, _ATTRIBUTE, property(_get, _set))

    def detach(self) -> None:
        with _lock:
            if self in _open:
                _open.remove(self)
                for cls in () if _open else _classes():
                    delattr(cls, _ATTRIBUTE)

    def _updates(self) -> int:
        """How many the optimizers have made, as far as they tell."""
        variables = [one.step for one in self._optimizers if hasattr(one, "step")]
        counts = [x for one in variables for x in jax.tree.leaves(one) if _can_be_read(x)]
        return sum(int(jax.device_get(count).sum()) for count in counts)

    def has_a_weight_among(self, ids: set[int]) -> bool:
        return any(id(_array_in(variable)) in ids for variable in self._variables)

    def counts(self, plan: Plan) -> bool:
        return plan.trains or not self._optimizers

    def run_for_model(self, jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._raise_what_was_held_back()
        self._has_been_called = True

        def names() -> dict[str, Any]:
            nnx = sys.modules["flax.nnx"]
            nodes = nnx.iter_graph(self._network)
            return {
                ".".join(map(str, path)): _array_in(node)
                for path, node in nodes
                if isinstance(node, nnx.Variable)
            } | self.by_name(getattr(jitted.__wrapped__, "f", jitted), args, kwargs)

        return self.run(jitted, args, kwargs, names)

    def raise_after_donation(self, error: Exception) -> None:
        """The model must first be given the results, or it would be left without weights."""
        self._held_back.append(error)

    def _raise_what_was_held_back(self) -> None:
        if self._held_back:
            raise self._held_back.pop()

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            return
        self._raise_what_was_held_back()
        if not self._has_been_called:
            what = "anything: no function under nnx.jit was given the model"
        elif not self.training_steps and self._updates() > self._updates_before:
            what = "the training steps: they were not under nnx.jit"
        else:
            return
        self.listener.unchecked(f"{what}. For a step under jax.jit, write step = tc.watch(step)")


def _can_be_read(count: Any) -> bool:
    is_concrete = isinstance(count, jax.Array) and not isinstance(count, jax.core.Tracer)
    return is_concrete and count.is_fully_addressable and not count.is_deleted()
