"""Watching a jitted function: one of JAX, of Equinox's `filter_jit`, or of `nnx.jit`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tensor_contracts.backends.jax.watch import twins
from tensor_contracts.backends.jax.watch.probe import StepProbe
from tensor_contracts.backends.protocols.watch import Listener

_HOLDERS = ("_cached", "jitted_fn")  # where Equinox and NNX keep the function that JAX has jitted


def _holder_in(function: Any) -> str | None:
    attributes = getattr(function, "__dict__", {})
    return next((name for name in _HOLDERS if twins.is_jitted(attributes.get(name))), None)


def is_step(function: Any) -> bool:
    return twins.is_jitted(function) or _holder_in(function) is not None


class FunctionProbe(StepProbe):
    def __init__(self, function: Any, optimizers: Sequence[Any], listener: Listener) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__), listener)
        self._function, self._holder = function, _holder_in(function)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        function = self._function
        names = functools.partial(self.by_name, function, args, kwargs)
        if twins.is_jitted(function):
            return self.run(function, args, kwargs, names)
        return self._through_its_wrapper(names)(*args, **kwargs)

    def attribute(self, name: str) -> Any:
        found = getattr(self._function, name)

        def clear_cache() -> None:
            twins.forget(self._function)
            found()

        return clear_cache if name == "clear_cache" else found

    def _through_its_wrapper(self, names: Any) -> Any:
        """What does all that the wrapper does, but calls us in the place of its jitted function."""
        function, holder = self._function, str(self._holder)
        jitted = vars(function)[holder]
        attributes = vars(function) | {holder: lambda *a, **k: self.run(jitted, a, k, names)}
        cls: type = type(function)
        stand_in: Any = object.__new__(_alike(cls))
        vars(stand_in).update(attributes, _stands_for=function)
        return stand_in


@functools.cache
def _alike(cls: type) -> type:
    """NNX finds the state of a call by the wrapper, so a stand-in for one must be equal to it."""
    if cls.__module__.startswith("equinox"):
        return cls
    methods = {
        "jitted_fn": None,  # hides the property of an open watch
        "__hash__": lambda self: hash(self._stands_for),
        "__eq__": lambda self, other: getattr(other, "_stands_for", other) is self._stands_for,
    }
    return type(cls.__name__, (cls,), methods)
