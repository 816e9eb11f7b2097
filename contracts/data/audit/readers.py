"""Reading samples without stopping at a bad one. All of this may run in a loader's workers."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensor_contracts.data.audit.batch_rows import rows_in
from tensor_contracts.data.audit.causes import words_of
from tensor_contracts.data.audit.profile import Column, Profile
from tensor_contracts.data.audit.repeats import CERTAIN_BITS, bits_in
from tensor_contracts.data.audit.stops import Whereabouts
from tensor_contracts.data.audit.tally import Profiled, Tally, contract_for, raise_if_fatal
from tensor_contracts.data.samples import audited
from tensor_contracts.observe.layouts import Piece, survey
from tensor_contracts.spec.structures import Written

MAX_ERRORS_IN_A_ROW = 1000
_PROGRESS_SECONDS = 0.05
_LEAST_REDRAWS, _MOST_REDRAWS, _REDRAW_SECONDS = 8, 64, 2


class Raised(NamedTuple):
    """Takes the place of a sample that could not be read, and holds the error."""

    error: Exception


class Draw(list[int]):
    """The indices of a batch. `fresh` says of each whether this is the time to audit it."""

    fresh: list[bool]


class Fetched(list[Any]):
    """The samples of a `Draw`, and what the dataset made of it if that was no list of them."""

    draw: Draw
    tally: Tally
    whole: Any = None


class Streamed(NamedTuple):
    """A sample of a stream, and the tally of the batch that it goes into."""

    sample: Any
    tally: Tally


class Batch(NamedTuple):
    """The outcome of making one batch."""

    indices: list[int]
    samples: Tally
    batch: Tally | None  # if the spec is one of batches
    failure: str | None
    worker: int  # the id of its process
    labels: Profile  # of the tokens and labels that the collate function gave


@contextlib.contextmanager
def auditing(form: Written | None) -> Iterator[None]:
    """Have a dataset whose contract is `form` hand over its bad samples too."""
    before, audited.form = audited.form, form
    try:
        yield
    finally:
        audited.form = before


def attempt(read: Callable[..., Any], *args: Any) -> Any:
    try:
        return read(*args)
    except Exception as error:
        raise_if_fatal(error)
        return Raised(error)


def enter(tally: Tally, position: int, sample: Any) -> None:
    if type(sample) is Raised:
        tally.add_error(position, sample.error)
    else:
        tally.add(position, sample)


def pieces_of(value: Any) -> list[Piece]:
    """The contents of a sample or a batch; none if they cannot be read."""
    pieces: list[Piece] = []
    failed = type(value) is Raised or type(attempt(survey, value, [], [], pieces)) is Raised
    return [] if failed else pieces


def read_into(
    tally: Tally, dataset: Any, indices: Sequence[int], whereabouts: Whereabouts
) -> Generator[int, None, None]:
    """Tally the samples at `indices`, and now and then give the number since the last time.

    Each is tallied before the next is read, since a dataset may use one buffer for all of them.
    """
    read = dataset.__getitem__
    count, due = 0, time.perf_counter() + _PROGRESS_SECONDS
    for index in whereabouts.marking(indices):
        enter(tally, index, attempt(read, index))
        count += 1
        if time.perf_counter() > due:
            yield count
            count, due = 0, time.perf_counter() + _PROGRESS_SECONDS
    yield count


def guarded(stream: Iterable[Any]) -> Iterator[Any]:
    """The items of `stream`, with a `Raised` for each that fails. A generator ends at its first."""
    items, errors = attempt(iter, stream), 0
    if type(items) is Raised:
        yield items
        return
    while errors < MAX_ERRORS_IN_A_ROW:
        try:
            item, errors = next(items), 0
        except StopIteration:
            return
        except Exception as error:
            raise_if_fatal(error)
            item, errors = Raised(error), errors + 1
        yield item


class Task(NamedTuple):
    """What a worker is told, besides the dataset."""

    form: Written | None  # that the samples are held to
    declared: Written | None  # that the dataset has itself
    whereabouts: Whereabouts
    batch_size: int | None
    profiled: Profiled
    columns: tuple[Column, ...] | None  # of the samples, if not all are profiled
    redrawn: int | None  # the index by which the workers' augmentations are compared


class _Guard:
    """Stands for a dataset in a loader. A `worker_init_fn` reaches the dataset's attributes."""

    _tc_guarded: Any
    _tc_task: Task

    def __init__(self, dataset: Any, task: Task) -> None:
        self.__dict__.update(_tc_guarded=dataset, _tc_task=task)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_tc_")):
            raise AttributeError(name)
        return getattr(self._tc_guarded, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tc_guarded, name, value)

    def _tc_tally(self) -> Tally:
        """A new tally. The first one of a worker also gets that worker's redraws."""
        task = self._tc_task
        tally = Tally(task.form, task.profiled, task.columns)
        if task.redrawn is not None:
            self.__dict__["_tc_task"] = task._replace(redrawn=None)
            task.whereabouts.mark(task.redrawn)
            with auditing(task.declared):
                tally.profile.redraws.append(_redraws(self._tc_guarded, task.redrawn))
        return tally


def _redraws(dataset: Any, index: int) -> list[int]:
    """The hashes of one sample, read until it shows no randomness, or enough of it to compare."""
    profile, due, hashes = Profile(), time.monotonic() + _REDRAW_SECONDS, []
    for count in range(1, _MOST_REDRAWS + 1):
        pieces = pieces_of(attempt(dataset.__getitem__, index))
        profile.add(count, pieces)
        hashes = profile.hashes.values().tolist()
        bits = bits_in(hashes)
        is_known = bits >= CERTAIN_BITS or (count >= _LEAST_REDRAWS and not bits)
        if is_known or not pieces or time.monotonic() > due:
            break
    return hashes


class Samples(_Guard):
    """A dataset that gives the tally of some indices, so that no tensor has to leave a worker."""

    def __getitems__(self, indices: Sequence[int]) -> Tally:
        task, tally = self._tc_task, self._tc_tally()
        with auditing(task.declared):
            sum(read_into(tally, self._tc_guarded, indices, task.whereabouts))
        return tally


class Batches(_Guard):
    """Fetches a draw as a loader would, or sample by sample where that fails, and tallies it."""

    def __getitems__(self, draw: Draw) -> Fetched:
        dataset, task, fetched, whole = self._tc_guarded, self._tc_task, Fetched(), None
        fetched.draw, fetched.tally = draw, self._tc_tally()
        with auditing(task.declared):
            if draw and _fetches_batches(dataset):
                task.whereabouts.mark(draw[0], with_batch=True)
                whole = attempt(dataset.__getitems__, list(draw))
            given = whole if isinstance(whole, list) and len(whole) == len(draw) else None
            for i, index in enumerate(draw):
                task.whereabouts.mark(index)
                fetched.append(attempt(dataset.__getitem__, index) if given is None else given[i])
                if draw.fresh[i]:
                    enter(fetched.tally, index, fetched[i])
        task.whereabouts.mark(None)
        if given is None and type(whole) is not Raised:
            fetched.whole = whole
        return fetched


def _fetches_batches(dataset: Any) -> bool:
    """Whether the dataset reads a batch at once.

    A `Subset` has `__getitems__` too, but only loops unless the dataset beneath it has one.
    """
    method = getattr(dataset, "__getitems__", None)
    if getattr(method, "__qualname__", "") == "Subset.__getitems__" and hasattr(dataset, "dataset"):
        return _fetches_batches(dataset.dataset)
    return bool(method)


class Stream(_Guard):
    """Tallies each sample as it is read, which is before the loader has made a batch of them."""

    def __iter__(self) -> Iterator[Streamed]:
        task, tally = self._tc_task, self._tc_tally()
        with auditing(task.declared):
            for sample in guarded(self._tc_guarded):
                if tally.checked == task.batch_size:
                    tally = self._tc_tally()
                enter(tally, tally.checked, sample)
                yield Streamed(sample, tally)


def _as_fetched(items: list[Any]) -> Fetched:
    """What a loader hands to its collate function, which for a stream is a list of `Streamed`."""
    if isinstance(items, Fetched):
        return items
    fetched = Fetched(item.sample for item in items)
    fetched.draw, fetched.tally = Draw(), items[0].tally
    return fetched


@dataclass(frozen=True)
class Collator:
    """Tries the user's collate function on the samples of a batch."""

    collate: Callable[[Any], Any]
    batch_form: Written | None

    def __call__(self, items: list[Any]) -> Batch:
        fetched = _as_fetched(items)
        batch, failure, batches = self._collated(fetched), None, None
        if self.batch_form is not None:
            batches = Tally(self.batch_form)
            unread = [sample for sample in fetched if type(sample) is Raised]
            enter(batches, 0, unread[0] if unread else batch)
        elif type(batch) is Raised:
            failure = words_of(batch.error)
        labels = _labels_in(batch, fetched.draw)
        return Batch(list(fetched.draw), fetched.tally, batches, failure, os.getpid(), labels)

    def _collated(self, fetched: Fetched) -> Any:
        samples, whole = [sample for sample in fetched if type(sample) is not Raised], fetched.whole
        return attempt(self.collate, samples if whole is None else whole) if samples else None

    def prefers_batches(self, items: list[Any]) -> bool:
        """Whether `batch_form` describes this batch rather than its samples."""
        assert self.batch_form is not None
        fetched = _as_fetched(items)
        samples = [sample for sample in fetched if type(sample) is not Raised]
        return describes_batch(self.batch_form, samples, self._collated(fetched))


def _labels_in(batch: Any, indices: list[int]) -> Profile:
    """A collate function often makes the labels of a language model, which no sample has."""
    labels, whole = Profile(), Profile()
    if isinstance(batch, Mapping) and "input_ids" in batch and "labels" in batch:
        rows = list(rows_in(pieces_of({key: batch[key] for key in ("input_ids", "labels")})))
        for position, row in zip(indices or range(len(rows)), rows, strict=False):
            whole.add(max(position, 0), row)
        labels.parts = whole.parts
    return labels


def describes_batch(form: Written, samples: list[Any], batch: Any) -> bool:
    """Whether `form` fits `batch` better than any of `samples`, by structure and rank first."""

    def misfit(value: Any) -> tuple[int, int]:
        violations = contract_for(form).match(value, False)[1].violations
        return sum(
            violation.kind in ("type", "structure", "rank") for violation in violations
        ), len(violations)

    if not samples or batch is None or type(batch) is Raised:
        return False
    return misfit(batch)[0] == 0 and misfit(batch) < min(map(misfit, samples))


def unchanged(value: Any) -> Any:
    return value
