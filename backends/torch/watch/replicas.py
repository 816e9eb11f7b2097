"""Measuring for `replicas`: what each rank of a `DistributedDataParallel` holds, and is fed.

No collective is added. The fingerprints come with the step's one read, and go through the store.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tensor_contracts.backends.call_context import distributed_rank
from tensor_contracts.backends.flow import INSPECTED_STEPS
from tensor_contracts.backends.protocols.replicas import (
    BatchesCompared,
    BatchFingerprint,
    Replicated,
    WeightSample,
    WeightsCompared,
    WeightsExchanged,
    WeightsFingerprint,
)
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.protocols.watch import Listener
from tensor_contracts.backends.torch import private
from tensor_contracts.backends.torch.watch import backward, fingerprints
from tensor_contracts.backends.torch.watch.calls import Call
from tensor_contracts.backends.torch.watch.layers import Layers, unwrapped
from tensor_contracts.backends.torch.watch.optimizers import Optimizers
from tensor_contracts.backends.torch.watch.ranks import Mailbox
from tensor_contracts.backends.torch.watch.readings import Readings
from tensor_contracts.backends.tracing import machinery, run_uncompiled

_SCHEDULE = sorted(INSPECTED_STEPS)
_LAST_BATCH = 8  # the last update whose batch is compared
_MAX_TENSORS = 64  # of one kind, in the fingerprint of a batch
_MAX_WEIGHTS, _ELEMENTS = 512, 4
_UPDATES_TO_COLLECT = 3  # after a post. A note that comes later is found after the next post.
_MAX_WATCHES = 100  # of one class of model. Of any further ones, ever fewer compare their ranks.
_watches: collections.Counter[str] = collections.Counter()


def _peers(wrapper: DistributedDataParallel) -> list[int]:
    """The ranks 1, 2, 4 ... places further on in the wrapper's own process group."""
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    place, steps = ranks.index(dist.get_rank()), range((len(ranks) - 1).bit_length())
    return [ranks[(place + 2**step) % len(ranks)] for step in steps]


class ReplicaMeter:
    """Finds the wrappers of the watched model, and tells each one's `_Replica` of its steps."""

    def __init__(
        self, layers: Layers, listener: Listener, values: Readings, optimizers: Optimizers
    ) -> None:
        self.layers, self.listener = layers, listener
        self.values, self.optimizers = values, optimizers
        self._replicas: dict[nn.Module, _Replica] = {}  # by the module that is wrapped
        self._known: weakref.WeakKeyDictionary[nn.Module, _Replica | None]
        self._known = weakref.WeakKeyDictionary()
        self._has_searched = False
        self.is_needed = True  # until training is found to have no other rank

    @functools.cached_property
    def _name(self) -> str | None:
        """What this watch is called on every rank, or `None` if it is not to compare them."""
        kind = type(self.layers.model).__name__
        count = _watches[kind] = _watches[kind] + 1
        return f"{kind}/{count}" if count <= _MAX_WATCHES or count in INSPECTED_STEPS else None

    def _is_on(self) -> bool:
        return WeightsCompared in self.listener.wanted and distributed_rank() is not None

    def _replica_of(self, wrapper: DistributedDataParallel) -> _Replica | None:
        if wrapper not in self._known:
            self._known[wrapper] = None
            inner, peers = unwrapped(wrapper), []
            if inner in self.layers or any(one is self.layers.model for one in inner.modules()):
                # The wrapper may be left from a group that has been destroyed.
                with contextlib.suppress(KeyError, ValueError):
                    peers = _peers(wrapper)
            if peers and self._name is not None:
                self._known[wrapper] = self._add(wrapper, peers)
        return self._known[wrapper]

    def _add(self, wrapper: DistributedDataParallel, peers: list[int]) -> _Replica:
        """A wrapper takes the place of an earlier one around the same module."""
        self.is_needed = True
        if not self._replicas:
            with contextlib.suppress(Unchecked):
                backward.intercept(self._around_backward)
            self.listener.emit(Replicated(self._note_target))
        inner = unwrapped(wrapper)
        earlier = self._replicas.get(inner)
        name = f"{earlier.name}/anew" if earlier else f"{self._name}/{self.layers.name_of(inner)}"
        replica = self._replicas[inner] = _Replica(self, wrapper, name, peers)
        return replica

    def note_wrapper(self, module: nn.Module | None) -> None:
        """`module` is about to run. It may be a wrapper, or a compiled one."""
        while module is not None and not isinstance(module, DistributedDataParallel):
            module = private.compiled_module(module)
        if module is not None and torch.is_grad_enabled() and self._is_on():
            if (replica := self._replica_of(module)) is not None:
                replica.wrapper_runs(module.require_backward_grad_sync)

    def before_call(self, module: nn.Module, call: Call) -> None:
        if not call.with_gradients:
            return
        if module is not call.module:
            self.note_wrapper(module)
        if not self._has_searched and call.module.training:
            self._has_searched = True
            self._search()
            self.is_needed = distributed_rank() is not None
        for replica in self._replicas.values():
            replica.before_call(call)

    def _search(self) -> None:
        """Find the wrappers that have not been called. A model has no reference to its own."""
        if any(self.layers.model in replica.modules for replica in self._replicas.values()):
            return
        if self._is_on() and not self.layers.sharded and self._name is not None:
            for one in gc.get_objects():
                if issubclass(type(one), DistributedDataParallel) and hasattr(one, "reducer"):
                    if unwrapped(one) not in self._replicas:
                        self._replica_of(one)

    def _note_target(self, target: object) -> None:
        for replica in self._replicas.values():
            replica.add_to_batch("targets", [target])

    def _around_backward(self, run: Callable[[], Any], roots: tuple[Any, ...], stores: bool) -> Any:
        if stores:
            self._note_losses(roots)
        return run()

    @machinery
    def _note_losses(self, roots: tuple[Any, ...]) -> None:
        for replica in self._replicas.values():
            replica.add_to_batch("losses", roots)

    def before_update(self, parameters: Sequence[Any], step: int) -> None:
        for replica in self._replicas.values():
            replica.before_update(parameters, step)

    def after_update(self, optimizer: Any) -> None:
        for replica in self._replicas.values():
            replica.after_update(optimizer)

    def finish(self) -> None:
        for replica in self._replicas.values():
            replica.finish()

    def detach(self) -> None:
        backward.release(self._around_backward)
        while self._replicas:
            self._replicas.popitem()[1].mailbox.announce_end()


run_uncompiled(ReplicaMeter._around_backward.__code__)


class _Replica:
    """This rank's copy of what one wrapper holds."""

    def __init__(
        self, meter: ReplicaMeter, wrapper: DistributedDataParallel, name: str, peers: list[int]
    ) -> None:
        self._meter, self.name, self.mailbox = meter, name, Mailbox(name, peers)
        self._model, self._ignored = wrapper.module, set(wrapper.parameters_to_ignore)
        self.modules = set(self._model.modules())
        self._weight_ids = set(map(id, self._model.parameters()))
        self._optimizer: Any = None
        self._updates = self._bypassed = self._unsynced = self._collect_until = 0
        # The averaged passes, or one for a step without any. Unlike the count of updates, this
        # stays the same on all ranks where one of them skips an update.
        self._clock = 0
        self._begin_step()
        self._is_averaged = True  # the last update
        self._sentinels: list[Any] = []
        self._after_last_update: torch.Tensor | None = None  # some elements of the sentinels
        self._were_set: torch.Tensor | None = None  # whether those changed between two updates

    def _begin_step(self) -> None:
        self._has_run, self._averaged_passes = False, 0
        self._wrapper_averages: bool | None = None  # in its last call, if it was called
        self._batch: dict[str, list[torch.Tensor]] = {"inputs": [], "targets": [], "losses": []}

    def wrapper_runs(self, averages: bool) -> None:
        self._has_run, self._wrapper_averages = True, averages
        self._averaged_passes += averages

    def before_call(self, call: Call) -> None:
        if call.module in self.modules or call.module is self._meter.layers.model:
            self._has_run = True
            self.add_to_batch("inputs", call.tensors)

    def add_to_batch(self, kind: str, tensors: Sequence[Any]) -> None:
        if self._updates < _LAST_BATCH and self._updates + 1 in INSPECTED_STEPS:
            digests = self._batch[kind]
            found = map(fingerprints.digest, tensors[: _MAX_TENSORS - len(digests)])
            digests.extend(one for one in found if one is not None)

    def before_update(self, parameters: Sequence[Any], step: int) -> None:
        """Of several optimizers that step after one pass, or one inside another, one counts."""
        if not self._has_run or self._weight_ids.isdisjoint(map(id, parameters)):
            return
        self._look_for_an_exchange()
        self._updates += 1
        self._is_averaged = bool(self._wrapper_averages)
        self._bypassed += self._wrapper_averages is None
        self._unsynced += self._wrapper_averages is False
        earlier, self._clock = self._clock, self._clock + max(self._averaged_passes, 1)
        if bisect.bisect(_SCHEDULE, earlier) != bisect.bisect(_SCHEDULE, self._clock):
            self._ask_about_an_exchange()
            self._post_weights(step)
        if self._updates <= _LAST_BATCH and self._updates in INSPECTED_STEPS:
            self._post_batch(step)
        self._begin_step()

    def after_update(self, optimizer: Any) -> None:
        optimizers = self._meter.optimizers
        if self._optimizer is None:
            if not self._weight_ids.isdisjoint(map(id, optimizers.of_optimizer(optimizer))):
                self._optimizer = optimizer
        if not self._is_averaged:
            self._after_last_update = fingerprints.joined(self._sentinels, 256)
            if optimizers.has_custom_step(optimizer):
                self._meter.listener.emit(WeightsExchanged(self.name))
        if self._updates <= self._collect_until:
            self.mailbox.collect()

    def finish(self) -> None:
        self._look_for_an_exchange()
        self._ask_about_an_exchange()
        self._meter.values.read()
        if self._updates:
            self.mailbox.close()

    # Local SGD lets the ranks drift on purpose, and then sets their weights to the average.

    def _look_for_an_exchange(self) -> None:
        before, self._after_last_update = self._after_last_update, None
        now = None if before is None else fingerprints.joined(self._sentinels, 256)
        if before is not None and now is not None and now.shape == before.shape:
            differs = (now != before.to(now.device)).any()
            self._were_set = differs if self._were_set is None else differs | self._were_set

    def _ask_about_an_exchange(self) -> None:
        def tell(numbers: list[float]) -> None:
            if numbers[0]:
                self._meter.listener.emit(WeightsExchanged(self.name))

        were_set, self._were_set = self._were_set, None
        if were_set is not None:
            self._meter.values.ask([were_set.float()], tell)

    # The fingerprints.

    def _trained_weights(self) -> list[tuple[str, Any]]:
        """Those that should be alike on all ranks, by their names in the watched model."""
        named = self._model.named_parameters()
        alike = {id(one) for name, one in named if name not in self._ignored}
        named_in_watch = self._meter.layers.named_parameters()
        found = [(k, one) for k, one in named_in_watch if id(one) in alike and one.grad is not None]
        return found[:: -(len(found) // _MAX_WEIGHTS + 1)][::-1]  # the last is the likeliest new

    def _post_weights(self, step: int) -> None:
        weights = self._trained_weights()
        self._sentinels = [one for _, one in weights[:: -(len(weights) // 3 + 1)]]
        sampled: list[tuple[str, float]] = []
        parts: list[Sequence[torch.Tensor]] = []
        for name, weight in weights:
            elements = fingerprints.spread(weight, _ELEMENTS)
            gradient = fingerprints.spread(weight.grad, _ELEMENTS)
            if elements is not None and gradient is not None:
                sampled.append((name, torch.finfo(weight.dtype).eps))
                parts += elements.unbind(), gradient.unbind()
        rate = self._optimizer and self._meter.optimizers.rate_of(self._optimizer)
        state = rate, self._bypassed, self._unsynced, self._is_averaged
        topic, is_first = f"weights/{self._clock}", self._updates == 1

        def post(numbers: list[list[float]]) -> None:
            rows = zip(sampled, numbers[::2], numbers[1::2], strict=True)
            samples = {name: WeightSample(x, grad, epsilon) for (name, epsilon), x, grad in rows}
            own = WeightsFingerprint(step, samples, *state)
            self.mailbox.post(topic, own, functools.partial(compare, own))

        def compare(own: WeightsFingerprint, notes: dict[int, Any]) -> None:
            peers = {rank: _weights_in(note) for rank, note in notes.items()}
            self._meter.listener.emit(WeightsCompared(self.name, own, peers, is_first))

        self._read(parts, post)

    def _post_batch(self, step: int) -> None:
        topic, is_last = f"batch/{self._updates}", self._updates == _LAST_BATCH

        def post(numbers: list[list[float]]) -> None:
            own = BatchFingerprint(step, *numbers)
            self.mailbox.post(topic, own, functools.partial(compare, own))

        def compare(own: BatchFingerprint, notes: dict[int, Any]) -> None:
            peers = {rank: BatchFingerprint(*note) for rank, note in notes.items()}
            self._meter.listener.emit(BatchesCompared(self.name, own, peers, is_last))

        self._read(list(self._batch.values()), post)

    def _read(
        self, parts: Sequence[Sequence[torch.Tensor]], then: Callable[[list[list[float]]], None]
    ) -> None:
        """Have the scalars of each part read with the step's others, and posted by `then`."""

        def regroup(numbers: list[float]) -> None:
            rest = iter(numbers)
            then([list(itertools.islice(rest, len(part))) for part in parts])

        self._collect_until = self._updates + _UPDATES_TO_COLLECT
        self._meter.values.ask([scalar for part in parts for scalar in part], regroup)


def _weights_in(note: Any) -> WeightsFingerprint:
    found = WeightsFingerprint(*note)
    return found._replace(samples={k: WeightSample(*one) for k, one in found.samples.items()})
