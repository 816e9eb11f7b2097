"""Value clauses inside XLA, which can neither assert nor call back.

While a watch is open, a clause that is traced for XLA writes its first failure to a variable. Each
function that holds the variable reads it after every call, also once the watch has closed.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tensor_contracts.backends.digest import Digest, Pending
from tensor_contracts.backends.tensorflow import private, saved_ledgers

# A row has the number of the check, which is negative if it only warns; the step; and the digest.
_CHECK, _STEP, _DIGEST = range(3)
_WIDTH = 48
_MAX_CHECKS = 1 << 14  # of one watch
_UNREAD = "Contract violated inside XLA. Trace this function under tc.watch to learn where."

_open: list[ClauseLedger] = []
_alive: weakref.WeakSet[ClauseLedger] = weakref.WeakSet()
_asserts: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def ledger_in_use() -> ClauseLedger | None:
    """The ledger that takes the clauses which are being traced, if any does."""
    return next((one for one in reversed(_open) if one.has_room and one.is_wanted()), None)


def note_assert(operation: Any) -> None:
    """`operation` checks values, so a watched update of its graph is to wait for it."""
    if _open and isinstance(operation, tf.Operation):
        _asserts.setdefault(operation.graph, []).append(operation.name)


def asserts_in(graph: Any) -> list[Any]:
    return [graph.get_operation_by_name(name) for name in _asserts.get(graph, ())]


def read_after_each_call(function: Any) -> None:
    """If a traced `function` writes to a ledger, have it read that. A SavedModel takes it along."""
    captured = set(map(id, function.captured_inputs))
    for ledger in (one for one in _alive if id(one.row.handle) in captured):
        private.around_calls(function, ledger.around_call)
        for variable in (ledger.row, ledger.warned):
            saved_ledgers.let_be_saved(function, variable)


class ClauseLedger:
    """`is_wanted()` says whether this trace is watched. `step()` gives a number or a tensor."""

    def __init__(self, is_wanted: Callable[[], bool], step: Callable[[], Any]) -> None:
        self.is_wanted, self._step = is_wanted, step
        self.row = tf.Variable(np.zeros(_WIDTH), trainable=False)
        self.warned = tf.Variable(np.zeros(_MAX_CHECKS + 1, bool), trainable=False)
        self._checks: list[tuple[Pending, Callable[[Any], Digest] | None]] = []
        self._can_raise = False
        _alive.add(self)
        _open.append(self)

    def close(self) -> None:
        """Take no more clauses, and let go of the watch."""
        if self in _open:
            _open.remove(self)
        self.is_wanted, self._step = bool, int

    @property
    def branches_are_free(self) -> bool:
        """False on a GPU, where XLA has the host wait for the condition of each branch."""
        return "CPU" in self.row.device

    @property
    def has_room(self) -> bool:
        return len(self._checks) < _MAX_CHECKS

    def note(self, pending: Pending, truth: Any, digest: Digest | None) -> None:
        """Add to the graph the writing of this check's failure, unless an earlier one is unread."""
        parts, unpack = _packed(digest)
        self._checks.append((pending, unpack))
        self._can_raise |= pending.fatal
        number, before = len(self._checks), self.row.read_value()
        is_news = ~truth & tf.equal(before[_CHECK], 0.0)
        if not pending.fatal:
            is_news &= ~self.warned.read_value()[number]
        head = [number if pending.fatal else -number, self._step()]
        row = tf.concat([tf.reshape(tf.cast(x, tf.float64), [-1]) for x in (*head, *parts)], 0)
        self.row.assign(tf.where(is_news, tf.pad(row, [[0, _WIDTH - row.shape[0]]]), before))

    def is_sound(self) -> Any:
        """In a graph, whether no failure waits to be raised. `None` if there can be none."""
        return self.row.read_value()[_CHECK] <= 0 if self._can_raise else None

    def around_call(self, run: Callable[[], Any]) -> Any:
        if not tf.executing_eagerly():
            result = run()
            if (is_sound := self.is_sound()) is not None:  # the caller may not read the ledger
                note_assert(tf.raw_ops.Assert(condition=is_sound, data=[_UNREAD]))
            return result
        try:
            result = run()
        except tf.errors.InvalidArgumentError:
            self.read()
            raise
        self.read()
        return result

    def read(self) -> None:
        """Report the failure that the row holds, if any."""
        row = self.row.numpy()
        if number := abs(int(row[_CHECK])):
            self.row.assign(np.zeros(_WIDTH))
            self.warned.assign(self.warned.numpy() | (np.arange(_MAX_CHECKS + 1) == number))
            pending, unpack = self._checks[number - 1]
            pending.fail(unpack and unpack(row[_DIGEST:]), int(row[_STEP]) or None)


def _packed(digest: Digest | None) -> tuple[list[Any], Callable[[Any], Digest] | None]:
    """The tensors of a digest that fits a row, and what makes it again from their numbers."""
    if digest is None or digest.shape.shape[0] is None:
        return [], None
    failed, position, value, least, greatest, shape, bounds = digest
    places, rank = position.shape[0], shape.shape[0]
    if _DIGEST + 4 + places + rank + len(bounds) > _WIDTH:
        return [], None
    unpack = functools.partial(_unpacked, value.dtype.as_numpy_dtype, [places, rank, len(bounds)])
    return [failed, value, least, greatest, position, shape, *bounds], unpack


def _unpacked(dtype: Any, lengths: list[int], numbers: Any) -> Digest:
    value, least, greatest = numbers[1:4].astype(dtype)
    position, shape, bounds, _ = np.split(numbers[4:], np.cumsum(lengths))
    return Digest(numbers[0], position, value, least, greatest, shape, tuple(bounds))
