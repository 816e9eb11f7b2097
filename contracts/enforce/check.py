"""`tc.check` and `Dims`: checks inside a body or a training loop."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeVar

from tensor_contracts.backends import tracing
from tensor_contracts.backends.call_context import building_graph
from tensor_contracts.backends.tracing import machinery
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.call.value_schedule import Schedule
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.match.places import show_sizes
from tensor_contracts.enforce.settings import settings
from tensor_contracts.enforce.value_checker import Checker, Sizes, checker_for, native
from tensor_contracts.spec.errors import did_you_mean
from tensor_contracts.spec.structures import written

if TYPE_CHECKING:
    from tensor_contracts.spec.structures import SpecLike

T = TypeVar("T")
_MAX_TEXTS = 1024
_by_text: dict[Hashable, Checker] = {}
_compiling = tracing.cheapest_compiling()  # chosen once, since Dynamo guards on it


@machinery
def check(value: T, spec: SpecLike, /, *, name: str | None = None, **sizes: Any) -> T:
    """Hold one value to a spec, inside a function or a training loop.

    Args:
        value: A tensor, or a structure of them.
        spec: What it must be, such as "float[b d] finite".
        name: What a failure calls the value.
        **sizes: Sizes that names in the spec must have, and the flags that its conditions read.

    Returns:
        The value. In a TensorFlow graph, go on with this result: it has the declared static shape.

    Example:
        >>> tc.check(np.zeros((8, 3)), "float[b 3]", b=8).shape
        (8, 3)
    """
    if _compiling():
        from tensor_contracts.enforce.call import traced_call

        traced_call.check(value, written(spec), name or "value", sizes, False)
        return value
    # One dict lookup for the usual call: lru_cache would be a fifth of its cost.
    checker = _by_text.get((spec, *sizes) if sizes else spec) if type(spec) is str else None
    if checker is None:
        checker = _checker(spec, sizes)
    if settings.off and not building_graph():
        return value
    schedule = _schedule(checker) if settings.values_every > 1 else checker.schedule
    fast = checker.fast
    if not settings.off and fast(value, sizes, schedule) is not None:
        return value
    try:
        checked: T
        checked, _ = checker.judge(value, sizes, name or "value", frames.caller, schedule=schedule)
    except ContractError:
        frames.trim_traceback()
        raise
    return checked


def _checker(spec: SpecLike, sizes: dict[str, Any]) -> Checker:
    checker = checker_for(written(spec), (*sizes,), False)
    if type(spec) is str and len(_by_text) < _MAX_TEXTS:
        _by_text[(spec, *sizes) if sizes else spec] = checker
    return checker


class Dims:
    """Sizes that several checks share. The first check to meet a name binds it.

    Args:
        **sizes: Sizes that are known from the start, and the flags that conditions read.

    Example:
        >>> dims = tc.Dims(c=10)
        >>> logits = dims.check(np.zeros((8, 10)), "float[b c]")
        >>> labels = dims.check(np.zeros(8, "int64"), "int[b] in [0, c)")
        >>> dims["b"]
        8
    """

    __module__ = "tensor_contracts"

    @machinery
    def __init__(self, /, **sizes: Any) -> None:
        self._sizes = sizes
        self._origins: dict[str, str] = {}

    @machinery
    def check(self, value: T, spec: SpecLike, /, *, name: str | None = None) -> T:
        """As `tc.check`. The names that `value` binds hold for every later check."""
        bound: Sizes | None
        if tracing.compiling():
            from tensor_contracts.enforce.call import traced_call

            bound = traced_call.check(value, written(spec), name or "value", self._sizes, True)
        else:
            checker = checker_for(written(spec), (*self._sizes,), True)
            schedule = _schedule(checker) if settings.values_every > 1 else checker.schedule
            bound = None if settings.off else checker.fast(value, self._sizes, schedule)
        if bound is None:
            try:
                value, bound = checker.judge(
                    value,
                    self._sizes,
                    name or "value",
                    frames.caller,
                    schedule=schedule,
                    origins=self._origins,
                )
            except ContractError:
                frames.trim_traceback()
                raise
        for key, size in bound.items():
            self._sizes[key], self._origins[key] = size, f"from {name or 'an earlier check'}"
        return value

    @machinery
    def __getitem__(self, name: str) -> Any:
        if name not in self._sizes:
            raise KeyError(f"No check has bound {name}.{did_you_mean(str(name), self._sizes)}")
        return self._sizes[name] if tracing.compiling() else native(self._sizes[name])

    def __contains__(self, name: object) -> bool:
        return name in self._sizes

    def __repr__(self) -> str:
        return f"Dims({', '.join(f'{k}={show_sizes(size)}' for k, size in self._sizes.items())})"


def _schedule(checker: Checker) -> Schedule:
    """The schedule of value checks for the calling line.

    Each line counts its own calls. If two lines shared a count, one of them might never be due.
    """
    frame = sys._getframe(2)
    return _schedule_at(checker, frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def _schedule_at(checker: Checker, code: CodeType, instruction: int) -> Schedule:
    return Schedule()
