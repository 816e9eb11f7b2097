"""The value clauses of a watch with `defer=True`. Their verdicts wait for the step's one read."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from tensor_contracts.backends import deferral, registry
from tensor_contracts.backends.digest import Digest, Pending
from tensor_contracts.backends.torch import elements, private
from tensor_contracts.backends.torch.watch import nan_tests
from tensor_contracts.backends.torch.watch.layers import Layers, inside_model
from tensor_contracts.backends.value_tests import RULES, ValueTest

_MAX_WAITING = 4096  # clauses. With more, as in a long validation, they are read early.
_SMALL = 1 << 15  # bytes of a tensor that is always kept for the report
_MAX_BYTES_KEPT = 64 << 20  # of larger data. To keep activations would slow the step.
_NO_TENSOR: tuple[Callable[[], Any], int | None, ValueTest | None] = (lambda: None, None, None)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Eager(NamedTuple):
    """A test of an eager tensor. Its scalars are the extremes, or else the verdict alone."""

    scalars: Sequence[torch.Tensor]
    test: ValueTest
    bounds: tuple[Any, ...]
    origin: deferral.Origin
    shape: torch.Size
    dtype: torch.dtype
    kept: torch.Tensor | None
    version: int | None  # of `kept`, which rises with each change in place
    layer: nn.Module | None
    step: int


class _Compiled(NamedTuple):
    scalars: Sequence[torch.Tensor]
    numbers: torch.Tensor
    pending: Pending
    unpack: Callable[[torch.Tensor], Digest | None]
    step: int


class Clauses:
    """A `deferral.Taker`."""

    def __init__(
        self, layers: Layers, is_taking: Callable[[], bool], current_step: Callable[[], int]
    ) -> None:
        self._layers, self._is_taking, self._current_step = layers, is_taking, current_step
        self.waiting: list[_Eager | _Compiled] = []
        self._bytes_kept = 0
        self._last = _NO_TENSOR  # the last activation, its version and its test

    def is_taking(self) -> bool:
        return self._is_taking()

    @property
    def is_full(self) -> bool:
        return len(self.waiting) >= _MAX_WAITING

    def take(
        self, tensor: Any, test: ValueTest, bounds: tuple[Any, ...], origin: deferral.Origin
    ) -> bool:
        # One layer's result is the next one's argument.
        last, last_version, last_test = self._last
        if last() is tensor and last_test == test and last_version == private.version_of(tensor):
            return True
        if not _can_wait(tensor):
            return False
        x, version, size = tensor.detach(), private.version_of(tensor), tensor.nbytes
        if is_activation := tensor.grad_fn is not None:
            self._last = weakref.ref(tensor), version, test
        has_room = not is_activation and self._bytes_kept + size <= _MAX_BYTES_KEPT
        if is_kept := size <= _SMALL or has_room:
            self._bytes_kept += size
        by_extremes = x.dtype in _FLOATS and RULES[test.word].extremes_decide(test.numbers)
        scalars = x.aminmax() if by_extremes else (elements.flag(x, test),)
        kept, layer, step = x if is_kept else None, self._running_layer(), self._current_step()
        self.waiting.append(
            _Eager(scalars, test, bounds, origin, x.shape, x.dtype, kept, version, layer, step)
        )
        return True

    def take_result(self, numbers: Any, pending: Pending, unpack: Any) -> None:
        self.waiting.append(
            _Compiled((numbers[0],), numbers, pending, unpack, self._current_step())
        )

    def read(self) -> None:
        if not nan_tests.is_capturing():
            clauses = self.hand_over()
            self.judge(clauses, nan_tests.read([x for one in clauses for x in one.scalars]))

    def _running_layer(self) -> nn.Module | None:
        frame: FrameType | None = sys._getframe(3)
        while frame is not None and frame.f_code is not inside_model.__code__:
            code = frame.f_code
            if code.co_argcount and code.co_varnames[0] == "self":
                if (owner := frame.f_locals.get("self")) in self._layers:
                    return owner
            frame = frame.f_back
        return None

    def hand_over(self) -> list[_Eager | _Compiled]:
        """All that wait, whose scalars the caller is to read and give to `judge`."""
        waiting, self.waiting, self._bytes_kept, self._last = self.waiting, [], 0, _NO_TENSOR
        return waiting

    def judge(self, clauses: Sequence[_Eager | _Compiled], numbers: Sequence[float]) -> None:
        """Report the clauses that have failed, in the order of their calls."""
        start = 0
        for one in clauses:
            own = numbers[start : start + len(one.scalars)]
            start += len(own)
            if isinstance(one, _Compiled):
                if own[0]:
                    one.pending.fail(one.unpack(one.numbers), one.step)
            elif len(own) == 1:
                if not own[0]:
                    self._fail(one, None)
            elif not RULES[one.test.word].passes_between(own[0], own[1], one.test.numbers):
                self._fail(one, _digest_of_extremes(one, *own))

    def _fail(self, one: _Eager, digest: Digest | None) -> None:
        facts = registry.describe(one.scalars[0].new_empty((), dtype=one.dtype))
        assert facts is not None
        is_intact = one.kept is not None and private.version_of(one.kept) == one.version
        facts = facts._replace(value=one.kept if is_intact else None, shape=tuple(one.shape))
        layer = None if one.layer is None else self._layers.describe(one.layer).title
        one.origin.fail(facts, one.test, one.bounds, digest, layer, one.step)


def _can_wait(tensor: Any) -> bool:
    """A tensor of another kind is tested at once, by the code that knows every kind."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized or private.is_wrapped(tensor):
        return False
    is_observed = private.dispatch_modes() or (not tensor.is_cpu and nan_tests.is_capturing())
    return bool(tensor.numel()) and not is_observed


def _digest_of_extremes(one: _Eager, least: float, greatest: float) -> Digest:
    is_low = not RULES[one.test.word].passes_between(least, least, one.test.numbers)
    wide = torch.promote_types(one.dtype, torch.float32)
    low, high = torch.tensor([least, greatest], dtype=wide, device="cpu").numpy()
    return Digest(None, (), low if is_low else high, low, high, one.shape)
