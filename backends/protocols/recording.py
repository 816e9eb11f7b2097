"""What `infer` and `tc.record` ask of a framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

Around: TypeAlias = Callable[[str, Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Is given a layer's dotted name, the layer, and a call of it to make: `run(*args, **kwargs)`."""

OpenAxis: TypeAlias = tuple[Any, int]
"""A tensor of a trace, and one of its axes whose size only the running graph will know."""

SizeTrials: TypeAlias = Callable[[Sequence[OpenAxis], Sequence[OpenAxis]], list[list[int]]]
"""Is given the open axes of a call's arguments, and those of its result. Each list that it returns
has a size for all of them, in that order, which the call's graph could have when it runs."""


class Layers(Protocol):
    """The layers of a framework's models. The protocol is met by a module."""

    def is_model(self, value: Any) -> bool:
        """Whether `value` is a model or a layer of this framework."""

    def entry_of(self, layer: Any) -> Callable[..., Any]:
        """The function of the layer's class that a contract on the layer would hold."""

    def intercepted(self, model: Any, around: Around) -> AbstractContextManager[None]:
        """A block in which each call of `model`, or of a layer in it, goes through `around`."""
