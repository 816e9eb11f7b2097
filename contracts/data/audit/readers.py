"""Reading samples without stopping at a bad one. All of this may run in a loader's workers."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensor_contracts.data.audit.causes import words_of
from tensor_contracts.data.audit.tally import Tally, contract_for
from tensor_contracts.data.samples import audited
from tensor_contracts.spec.structures import Written

MAX_ERRORS_IN_A_ROW = 1000
_HANDFUL, _HANDFUL_SECONDS = 32, 0.0004
_PROGRESS_SECONDS = 0.05


class Raised(NamedTuple):
    """In place of a sample that could not be read."""

    error: Exception


class Draw(list[int]):
    """The indices of a batch. `fresh` says of each whether this is the time to audit it."""

    fresh: list[bool]


class Fetched(list[Any]):
    """The samples of a `Draw`, and what the dataset made of it if that was no list of them."""

    draw: Draw
    whole: Any = None


class Batch(NamedTuple):
    """What became of one batch."""

    indices: list[int]
    samples: Tally
    batch: Tally | None  # if the spec is one of batches
    failure: str | None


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
        return Raised(error)


def enter(tally: Tally, position: int, sample: Any) -> None:
    if type(sample) is Raised:
        tally.add_error(position, sample.error)
    else:
        tally.add(position, sample)


def read_into(tally: Tally, dataset: Any, indices: Sequence[int]) -> Iterator[int]:
    """Tally the samples at `indices`, and now and then give the number since the last time."""
    read, waiting = dataset.__getitem__, iter(indices)
    count, due = 0, time.perf_counter() + _PROGRESS_SECONDS
    while taken := _read_handful(tally, read, waiting):
        count += taken
        if time.perf_counter() > due:
            yield count
            count, due = 0, time.perf_counter() + _PROGRESS_SECONDS
    yield count


def _read_handful(tally: Tally, read: Callable[[int], Any], waiting: Iterator[int]) -> int:
    """Decoding an image evicts the checks from the processor's caches, so taking turns sample by
    sample makes them several times slower. Samples that are slow, and so may be large, go singly.
    """
    handful, until = [], time.perf_counter() + _HANDFUL_SECONDS
    try:
        for index in itertools.islice(waiting, _HANDFUL):
            handful.append((index, attempt(read, index)))
            if time.perf_counter() > until:
                break
    finally:  # on Ctrl-C too
        for index, sample in handful:
            enter(tally, index, sample)
    return len(handful)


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
            item, errors = Raised(error), errors + 1
        yield item


class _Guard:
    """Stands for a dataset in a loader. A `worker_init_fn` reaches the dataset's attributes."""

    _tc_guarded: Any
    _tc_form: Written | None
    _tc_declared: Written | None

    def __init__(self, dataset: Any, form: Written | None, declared: Written | None) -> None:
        self.__dict__.update(_tc_guarded=dataset, _tc_form=form, _tc_declared=declared)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_tc_")):
            raise AttributeError(name)
        return getattr(self._tc_guarded, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tc_guarded, name, value)


class Samples(_Guard):
    """Gives the tally of some indices, so that no tensor has to leave a worker."""

    def __getitems__(self, indices: Sequence[int]) -> Tally:
        tally = Tally(self._tc_form)
        with auditing(self._tc_declared):
            sum(read_into(tally, self._tc_guarded, indices))
        return tally


class Batches(_Guard):
    """Fetches a draw as a loader would, or sample by sample where that fails."""

    def __getitems__(self, draw: Draw) -> Fetched:
        dataset, whole = self._tc_guarded, None
        with auditing(self._tc_declared):
            if getattr(dataset, "__getitems__", None):
                whole = attempt(dataset.__getitems__, list(draw))
            if isinstance(whole, list) and len(whole) == len(draw):
                fetched = Fetched(whole)
            else:
                fetched = Fetched(attempt(dataset.__getitem__, index) for index in draw)
                fetched.whole = None if type(whole) is Raised else whole
        fetched.draw = draw
        return fetched


class Stream(_Guard):
    def __iter__(self) -> Iterator[Any]:
        with auditing(self._tc_declared):
            yield from guarded(self._tc_guarded)


@dataclass(frozen=True)
class Collator:
    """Audits the samples of a batch, and then tries the user's collate function on them."""

    collate: Callable[[Any], Any]
    form: Written | None
    batch_form: Written | None

    def __call__(self, fetched: list[Any]) -> Batch:
        draw, tally = getattr(fetched, "draw", None), Tally(self.form)
        for i, sample in enumerate(fetched):
            if draw is None or draw.fresh[i]:
                enter(tally, i if draw is None else draw[i], sample)
        batch, failure, batches = self._collated(fetched), None, None
        if self.batch_form is not None:
            batches = Tally(self.batch_form)
            unread = [sample for sample in fetched if type(sample) is Raised]
            enter(batches, 0, unread[0] if unread else batch)
        elif type(batch) is Raised:
            failure = words_of(batch.error)
        return Batch(list(draw or ()), tally, batches, failure)

    def _collated(self, fetched: list[Any]) -> Any:
        whole = getattr(fetched, "whole", None)
        samples = [sample for sample in fetched if type(sample) is not Raised]
        return attempt(self.collate, samples if whole is None else whole) if samples else None

    def prefers_batches(self, fetched: list[Any]) -> bool:
        """Whether `form` describes this batch rather than its samples."""
        assert self.form is not None
        samples = [sample for sample in fetched if type(sample) is not Raised]
        return describes_batch(self.form, samples, self._collated(fetched))


def describes_batch(form: Written, samples: list[Any], batch: Any) -> bool:
    """Whether `form` fits `batch` better than any of `samples`, by structure and rank first."""

    def misfit(value: Any) -> tuple[int, int]:
        faults = contract_for(form).match(value, False)[1].faults
        return sum(fault.kind in ("type", "structure", "rank") for fault in faults), len(faults)

    if not samples or batch is None or type(batch) is Raised:
        return False
    return misfit(batch)[0] == 0 and misfit(batch) < min(map(misfit, samples))


def unchanged(value: Any) -> Any:
    return value
