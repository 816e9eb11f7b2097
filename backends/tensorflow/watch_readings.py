"""The numbers that the checks ask for, of TensorFlow's eager tensors and of those in graphs.

A graph cannot call back under XLA, so it leaves its answers in a variable, one row for each
question. A row keeps the first answer that is written to it, until it is read.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tensor_contracts.backends.protocols.flow import WHOLE_WITHIN, Allowed, Summary
from tensor_contracts.backends.tensorflow import saved_ledgers

_ROWS = 256
_COLUMNS = 1 + len(Summary._fields)  # the step, which is 0 in an empty row, and the summary
_REMEMBERED = 64  # elements of each weight
_LEAST_SHARE = 1e-6  # stands for a change that none of those elements shows
_UNKNOWN_STEP = -1.0

# A graph holds its variables weakly, and may outlive the watch that it was traced in.
_ledgers: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class _Question(NamedTuple):
    tensor: Any
    then: Callable[[Summary, int], None]
    axis: int | None = None
    allowed: Allowed | None = None


def _summary(question: _Question) -> list[Any]:
    """The fields of a `Summary`. Those that the question has no use for are 0, to save the work."""
    allowed, tensor = question.allowed, question.tensor
    x = tf.cast(tensor, tf.float32)
    if allowed is None or allowed.ignored is None:
        least, greatest, counted = tf.reduce_min(x), tf.reduce_max(x), tf.size(x)
    else:
        counts = tf.not_equal(x, float(allowed.ignored))
        least = tf.reduce_min(tf.where(counts, x, math.inf))
        greatest = tf.reduce_max(tf.where(counts, x, -math.inf))
        counted = tf.math.count_nonzero(counts)
    may_be_off = tensor.dtype.is_floating and (allowed is None or allowed.only_whole)
    off_whole = tf.reduce_max(tf.abs(x - tf.math.rint(x))) if may_be_off else 0.0
    numbers = [least, greatest, off_whole, tf.cast(counted, tf.float32)]
    if question.axis is None:
        return [*numbers, 0.0, 0.0]
    sums = tf.reduce_sum(x, question.axis)
    return [*numbers, tf.reduce_min(sums), tf.reduce_max(sums)]


def _breaks(summary: list[Any], allowed: Allowed) -> Any:
    """`Allowed.is_broken_by`, in a graph."""
    least, greatest, off_whole, counted, *_ = summary
    is_broken = (least < float(allowed.low)) | (greatest > float(allowed.high))
    if tf.is_tensor(off_whole):
        is_broken |= off_whole > WHOLE_WITHIN
    return is_broken | tf.equal(counted, 0.0) if allowed.needs_one else is_broken


def _answer(question: _Question, numbers: Sequence[float], step: int) -> None:
    summary = Summary(*numbers)
    if question.allowed.is_broken_by(summary) if question.allowed else summary.counted:
        question.then(summary, step)


def _sample(weight: Any) -> Any:
    """A few elements of `weight` and then the sum of all, or `None` if it has no elements yet."""
    try:
        with tf.init_scope():
            flat = tf.reshape(tf.stop_gradient(tf.convert_to_tensor(weight)), [-1])
            few = flat[:: len(flat) // _REMEMBERED | 1]
            return tf.concat([few, tf.reduce_sum(flat, keepdims=True)], 0)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return None  # it was made inside a function that has not yet run


class Readings:
    """The `Values` of a TensorFlow probe."""

    def __init__(self, current_step: Callable[[], int], optimizer: Callable[[], Any]) -> None:
        """`optimizer` gives the one that counts the steps, if there is one."""
        self._current_step, self._optimizer = current_step, optimizer
        self._waiting: list[tuple[Any, Callable[[list[float]], None]]] = []  # each a vector
        self._ledger: Any = None
        self._rows: list[_Question] = []
        self._held_back: list[_Question] | None = []
        self._owners: weakref.WeakSet[Any] = weakref.WeakSet()

    def open(self) -> None:
        """Make the variable. A function that is being traced is not free to."""
        if tf.executing_eagerly() and not tf.distribute.has_strategy():
            self._ledger = tf.Variable(tf.zeros([_ROWS, _COLUMNS]), trainable=False)

    def summarise(
        self, tensor: Any, then: Callable[[Summary, int], None], axis: int | None = None
    ) -> None:
        self._ask(_Question(tensor, then, axis))

    def expect(self, tensor: Any, allowed: Allowed, then: Callable[[Summary, int], None]) -> None:
        self._ask(_Question(tensor, then, None, allowed))

    def _ask(self, question: _Question) -> None:
        tensor = question.tensor
        if not isinstance(tensor, tf.Tensor):
            return
        if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
            return
        if not tf.is_symbolic_tensor(tensor):
            with tf.init_scope():
                numbers = tf.stack(_summary(question._replace(tensor=tf.stop_gradient(tensor))))
            bare, step = question._replace(tensor=None), self._current_step()
            self._waiting.append((numbers, functools.partial(_answer, bare, step=step)))
        elif self._held_back is not None:
            self._held_back.append(question)
        else:
            self._put_in_graph(question)

    def begin_graph(self, is_ours: bool) -> None:
        """A graph of the user's own gets no tests until it shows that it trains.

        It may be meant for serving, and should then hold nothing of ours.
        """
        self._held_back = None if is_ours else []

    def graph_trains(self) -> None:
        held_back, self._held_back = self._held_back, None
        for question in held_back or ():
            self._put_in_graph(question)

    def end_graph(self) -> None:
        self._held_back = []

    def _put_in_graph(self, question: _Question) -> None:
        graph, ledger, row = tf.compat.v1.get_default_graph(), self._ledger, len(self._rows)
        if ledger is None or row == _ROWS or question.tensor.graph is not graph:
            return
        _ledgers.setdefault(graph, []).append(ledger)
        self._rows.append(question._replace(tensor=None))
        question = question._replace(tensor=tf.stop_gradient(question.tensor))
        optimizer = self._optimizer()
        step = _UNKNOWN_STEP if optimizer is None else tf.cast(optimizer.iterations, tf.float32) + 1
        before = ledger.sparse_read(row)
        is_empty = tf.equal(before[0], 0.0)
        if question.allowed is None:  # the work is done only in the step that follows a read
            after = tf.cond(is_empty, lambda: tf.stack([step, *_summary(question)]), lambda: before)
        else:
            summary = _summary(question)
            is_first_failure = is_empty & _breaks(summary, question.allowed)
            after = tf.where(is_first_failure, tf.stack([step, *summary]), before)
        ledger.scatter_nd_update([[row]], after[None])

    def let_be_saved(self, function: Any) -> None:
        """A SavedModel refuses a function with a variable that none of the saved objects owns."""
        if self._rows and function not in self._owners:
            self._owners.add(function)
            saved_ledgers.let_be_saved(function, self._ledger)

    def remember(self, weights: Sequence[Any]) -> object:
        return [(weight, _sample(weight)) for weight in weights]

    def compare(self, remembered: Any, then: Callable[[list[float], int], None]) -> None:
        pairs = [(before, _sample(weight)) for weight, before in remembered]
        known = [(old, new) for old, new in pairs if old is not None and new is not None]
        step = self._current_step()

        def answer(changes: list[float]) -> None:
            shares, start = [], 0
            for old, new in pairs:
                if old is None or new is None:
                    shares.append(math.nan)
                    continue
                *few, total = changes[start : start + len(old)]
                shares.append(max(sum(few) / max(len(few), 1), total * _LEAST_SHARE))
                start += len(old)
            then(shares, step)

        if known:
            with tf.init_scope():
                changes = tf.concat([tf.not_equal(old, new) for old, new in known], 0)
                self._waiting.append((tf.cast(changes, tf.float32), answer))

    def read(self) -> None:
        waiting, self._waiting = self._waiting, []
        with tf.init_scope():
            if self._rows:
                rows = tf.reshape(self._ledger[: len(self._rows)], [-1])
                waiting.insert(0, (rows, self._answer_rows))
            if not waiting:
                return
            numbers = tf.concat([vector for vector, _ in waiting], 0).numpy().tolist()
        start = 0
        for vector, answer in waiting:
            answer(numbers[start : start + len(vector)])
            start += len(vector)

    def _answer_rows(self, numbers: list[float]) -> None:
        rows = np.reshape(numbers, (-1, _COLUMNS)).tolist()
        if any(step for step, *_ in rows):
            with tf.init_scope():
                self._ledger.assign(tf.zeros([_ROWS, _COLUMNS]))
        for question, (step, *summary) in zip(self._rows, rows, strict=False):
            if step:
                _answer(question, summary, int(step) if step > 0 else self._current_step())

    def forget(self) -> None:
        self._waiting, self._held_back = [], []
