"""The expensive search: following NaNs and reshaped batches through every operation of a call."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
import traceback
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from tensor_contracts.backends import symptoms
from tensor_contracts.backends.findings import Cut, Layer, NonFinite
from tensor_contracts.backends.torch.watch import internals
from tensor_contracts.backends.torch.watch.layers import Layers
from tensor_contracts.backends.torch.watch.values import FINITE, NAMES, NAN, level_of, tensors_of

_RESHAPES = ("view", "_unsafe_view", "reshape", "_reshape_alias")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")
_MAX_SAMPLES = 8


class NeedsOtherRanks(BaseException):
    """The call reached a collective, where one rank on its own would hang."""


class Site(NamedTuple):
    layer: Layer
    line: str | None


class Origin(NamedTuple):
    """Where non-finite values entered. Those of a mask, or of unwritten memory, are `meant`."""

    finding: NonFinite
    level: int
    meant: bool
    order: int


def _storage(tensor: torch.Tensor) -> Any:
    """Views share their storage, so what is known of one is known of all."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage() if plain and not tensor.is_nested else None


class Trace(internals.DispatchMode):  # type: ignore[misc]
    """While it is entered, each tensor is tagged with the reshape or the NaN that it stems from."""

    def __init__(
        self, layers: Layers, inputs: Mapping[str, Any], values: bool, alone: bool
    ) -> None:
        super().__init__()
        self._layers, self._values, self._alone = layers, values, alone
        self._inputs = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        # A key means that the tensor stems from an input; its value is the reshape that cut it.
        self._cuts: weakref.WeakKeyDictionary[Any, Cut | None] = weakref.WeakKeyDictionary()
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self._sites: dict[int, Site] = {}  # by the number of the autograd node
        self._nodes = internals.nodes_made()
        self._order = itertools.count()
        self.made: list[Origin] = []
        self.latest: NonFinite | None = None  # behind the last non-finite result
        self.last_operands: list[torch.Tensor] = []
        self._cuts.update(
            {key: None for x in self._inputs.values() if (key := _storage(x)) is not None}
        )

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass runs first, and we see what it does
        kwargs = kwargs or {}
        if getattr(op, "namespace", None) in _COLLECTIVES:
            if self._alone:
                raise NeedsOtherRanks
            return op(*args, **kwargs)
        name = op.__name__.partition(".")[0]
        operands = [x for x in tensors_of((args, kwargs)) if _storage(x) is not None]
        self.last_operands = operands
        reading = self._values and not getattr(op, "is_view", False)
        causes = [(x, level) for x in operands if reading and (level := level_of(x))]
        if self._values:
            self._note_nodes()
        outcome = op(*args, **kwargs)
        for result in tensors_of(outcome):
            if _storage(result) is not None:
                self._follow_rows(name, operands, result)
                if reading:
                    self._follow_values(name, (*args, *kwargs.values()), causes, result)
        return outcome

    def cut_of(self, tensors: Iterable[torch.Tensor]) -> Cut | None:
        """The reshape that gave one of `tensors` its first axis."""
        for tensor in tensors:
            cut = None if (key := _storage(tensor)) is None else self._cuts.get(key)
            if cut is not None and tensor.shape[:1] == cut.after[:1]:
                return cut
        return None

    def origin_of(self, tensors: Iterable[torch.Tensor], least: int) -> NonFinite | None:
        """What made the values in `tensors` that are at the level `least` or worse."""
        causes = [
            (x, n) for x in tensors if _storage(x) is not None and (n := level_of(x)) >= least
        ]
        return self._worst(causes).finding if causes else None

    def _site(self) -> Site | None:
        stack = traceback.walk_stack(sys._getframe(1))
        frames = list(itertools.takewhile(lambda one: not _is_boundary(one[0]), stack))
        for module, args, kwargs in internals.calls_in(frames):
            if module in self._layers:
                return Site(
                    self._layers.describe(module, args, kwargs), symptoms.users_line(frames)
                )
        return None

    def _site_or_model(self) -> Site:
        return self._site() or Site(self._layers.describe(self._layers.model), None)

    def _note_nodes(self) -> None:
        made = internals.nodes_made()
        if made > self._nodes:
            node = internals.running_node()  # a checkpoint's, which makes its nodes anew
            site = self._site() or (node and self._sites.get(node[0])) or self._site_or_model()
            self._sites.update(dict.fromkeys(range(self._nodes, made), site))
            self._nodes = made

    def _follow_rows(self, name: str, operands: list[torch.Tensor], result: torch.Tensor) -> None:
        fed = [x for x in operands if _storage(x) in self._cuts]
        if not fed or internals.in_backward():
            return
        # Layers fold further axes into the first and unfold them again, so a multiple counts.
        carried = ((x, self._cuts[_storage(x)]) for x in fed if x.ndim)
        cut = next((c for x, c in carried if c and x.shape[0] % (c.after[0] or 1) == 0), None)
        if cut is None and name in _RESHAPES and result.numel():
            if result.dtype == fed[0].dtype and symptoms.cuts_samples(fed[0].shape, result.shape):
                layer, line = self._site_or_model()
                cut = Cut(layer, tuple(fed[0].shape), tuple(result.shape), line)
        elif cut is not None and cut.consumer is None:
            layer = self._site_or_model().layer
            if layer.channels is not None:
                cut = dataclasses.replace(cut, consumer=layer)
        self._cuts[_storage(result)] = cut

    def _follow_values(
        self,
        name: str,
        arguments: tuple[Any, ...],
        causes: list[tuple[torch.Tensor, int]],
        result: torch.Tensor,
    ) -> None:
        level = level_of(result)
        if level == FINITE:
            return
        if causes and "empty" not in name:
            origin = self._worst(causes)
            if origin.meant and level == NAN and all(n < NAN for _, n in causes):
                origin = self._made_here(name, level, meant=False, from_mask=True)
        else:
            literal = any(isinstance(one, float) and math.isinf(one) for one in arguments)
            origin = self._made_here(name, level, meant=literal or "empty" in name)
        self._origins[_storage(result)] = origin
        self.latest = self.latest if origin.meant else origin.finding

    def _made_here(self, name: str, level: int, meant: bool, from_mask: bool = False) -> Origin:
        site, node = self._site(), internals.running_node()
        source: Literal["forward", "backward"] = "forward"
        if site is None and node is not None:  # with a site, a checkpoint is running forward again
            site, source, name = self._sites.get(node[0]), "backward", node[1]
        layer, line = site or self._site_or_model()
        name = name.strip("_")
        finding = NonFinite(layer, source, NAMES[level], "output", name, line, (), from_mask)
        origin = Origin(finding, level, meant, next(self._order))
        if not meant:
            self.made.append(origin)
        return origin

    def _worst(self, causes: list[tuple[torch.Tensor, int]]) -> Origin:
        known = [self._origins.get(_storage(x)) or self._found(x, level) for x, level in causes]
        # A NaN among the running statistics is the effect of the one in the input.
        return min(known, key=lambda o: (o.meant, o.finding.source == "weight", -o.level, o.order))

    def _found(self, tensor: torch.Tensor, level: int) -> Origin:
        """The origin of values that were there before the call."""
        layer, line = self._site_or_model()
        key = _storage(tensor)
        given = next((name for name, x in self._inputs.items() if _storage(x) is key), None)
        if given is None:
            held = (name for name, x in layer.weights.items() if _storage(x) is key)
            finding = NonFinite(layer, "weight", NAMES[level], "output", next(held, None), line)
        else:
            samples = bad_samples(self._inputs[given], level)
            finding = NonFinite(layer, "input", NAMES[level], "output", given, None, samples)
        meant = level < NAN and given is None and not isinstance(tensor, nn.Parameter)
        self._origins[key] = origin = Origin(finding, level, meant, next(self._order))
        return origin


def bad_samples(tensor: torch.Tensor, level: int) -> tuple[int, ...]:
    """The first rows of `tensor` that hold values of this level."""
    rows = enumerate(tensor.detach()) if tensor.ndim > 1 else ()
    return tuple(itertools.islice((i for i, x in rows if level_of(x) == level), _MAX_SAMPLES))


def _is_boundary(frame: Any) -> bool:
    return bool(frame.f_code is within.__code__)


def within(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` under `trace`. Frames outside this one are no part of the model."""
    with trace:
        return function(*args, **kwargs)
