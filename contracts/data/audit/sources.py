"""Going through each kind of source, with a progress bar."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import operator
import sys
import traceback
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from tensor_contracts.backends import datasets, registry
from tensor_contracts.backends.data import pipeline_splits, samplers
from tensor_contracts.backends.data.workers import lost_worker
from tensor_contracts.data.audit import readers, repeats
from tensor_contracts.data.audit.causes import words_of
from tensor_contracts.data.audit.profile import Column, Profile
from tensor_contracts.data.audit.readers import Raised, enter, guarded
from tensor_contracts.data.audit.reading import Epoch, Reading
from tensor_contracts.data.audit.stops import Whereabouts, is_stop, reason_for
from tensor_contracts.data.audit.tally import Profiled, Tally
from tensor_contracts.data.dataset import UNCHECKED
from tensor_contracts.data.samples import HELD, declared_by
from tensor_contracts.spec.structures import Written

_CHUNK = 256
_LEAST_UNKNOWN = 10_000  # samples read beneath a pipeline's batches, if they may never end


class Options(NamedTuple):
    """How a source is to be read."""

    form: Written | None
    workers: int
    limit: int | None
    is_split: bool  # it is one of two sources that are compared
    thorough: bool = True  # samples that its batches leave out are read too
    columns: tuple[Column, ...] | None = None  # of the samples, if not all are profiled


class SourceReader:
    """Reads a dataset, a loader or a stream into `reading`.

    `reading` is kept up to date, so that it is of use when the audit is cut short.
    """

    def __init__(self, options: Options) -> None:
        self.form, self.workers, self.limit, self.is_split, self.thorough, self.columns = options
        self.reading = Reading(Tally(self.form))
        self._may_redraw = self.thorough and self.columns is None
        self._workers_of_samples = array("H")  # of a stream
        self._is_miscount: Callable[[Exception], bool] = lambda error: False
        self._whereabouts = Whereabouts(shared=False)
        self._unreported: Iterable[int] = ()  # given to workers, whose answers have not come

    def read(self, source: Any) -> None:
        """Read `source` until it ends, or until Ctrl-C, `sys.exit` or the loss of a worker."""
        stop = _until_stopped(lambda: self._read(source))
        self._compare_workers()
        if stop is None:
            return
        (index, with_batch), reading = self._whereabouts.at(stop), self.reading
        loader = source if reading.epoch and reading.indexed else None
        dataset = source if loader is None else loader.dataset
        reading.interrupted = True
        reading.reason = reason_for(stop, _beneath_subsets(dataset, index), with_batch)
        if lost_worker(stop) and index is not None:
            # Answers are lost with a worker, so the samples before the fatal one are read again.
            lost = list(itertools.takewhile(lambda one: one != index, self._unreported))
            if lost:
                _until_stopped(lambda: sum(self._in_workers(dataset, lost, loader)))

    def _compare_workers(self) -> None:
        reading = self.reading
        reading.signs += repeats.same_augmentations(reading.samples.profile.redraws)
        if any(self._workers_of_samples):
            lanes = repeats.lanes_of_workers(reading.given, self._workers_of_samples)
            reading.signs += repeats.repeated_stream(lanes, "worker")

    def _given_by(self, worker: int) -> None:
        """Put the latest samples of a stream down to this worker."""
        known = self._workers_of_samples
        known.extend(itertools.repeat(worker, len(self.reading.given.hashes) - len(known)))

    def _read(self, source: Any) -> None:
        cls = source.__class__
        if datasets.is_loader(cls):
            self._loader(source)
        elif datasets.is_pipeline(source):
            self._pipeline(source)
        elif datasets.is_map_style(cls) and (total := datasets.length_of(source)) is not None:
            self._start(source, batched=datasets.is_of_batches(cls))
            self.reading.total, self.reading.indexed = total, True
            self._indices(source, range(total)[: self.limit])
        else:
            self._whole_stream(source, datasets.is_of_batches(cls))

    def _start(self, dataset: Any, batched: bool = False, of_batches: bool = False) -> None:
        """The samples are held to the spec given, unless it is one of batches; else their own."""
        form = declared_by(dataset) if self.form is None or of_batches else self.form
        batches = Tally(self.form) if of_batches else None
        # A loader that makes no batches may be giving samples.
        is_unbatched = datasets.is_loader(dataset.__class__) and dataset.batch_sampler is None
        profiled: Profiled = "rows" if batched and not is_unbatched else "samples"
        self.reading = Reading(Tally(form, profiled, self.columns), batches, batched=batched)

    def _guard(
        self,
        kind: Any,
        dataset: Any,
        workers: int,
        batch_size: int | None = None,
        first: Sequence[int] = (),
    ) -> Any:
        """`first` has the first index to be read, if the workers' augmentations can be compared."""
        self._whereabouts, self._unreported = Whereabouts(shared=workers > 0), ()
        self.reading.in_workers |= workers > 0
        redrawn = None
        if len(first) and workers > 1 and self._may_redraw:
            # Only once: the workers of a second loader would have the seeds of the first.
            redrawn, self._may_redraw = int(first[0]), False
        tally, declared = self.reading.samples, declared_by(dataset)
        task = (tally.form, declared, self._whereabouts, batch_size, tally.profiled, self.columns)
        return kind(dataset, readers.Task(*task, redrawn))

    def _workers(self, like: Any) -> int:
        return self.workers or int(getattr(like, "num_workers", 0))

    def _indices(self, dataset: Any, indices: Sequence[int], like: Any = None) -> None:
        rank, world = datasets.ranks()
        share = indices[len(indices) * rank // world : len(indices) * (rank + 1) // world]
        if self._workers(like):
            counts = self._in_workers(dataset, share, like)
        else:
            counts = readers.read_into(self.reading.samples, dataset, share, self._whereabouts)
        with _bar(len(share), "samples") as bar, readers.auditing(declared_by(dataset)):
            with contextlib.closing(counts):
                for count in counts:
                    bar.update(count)

    def _in_workers(
        self, dataset: Any, indices: Sequence[int], like: Any
    ) -> Generator[int, None, None]:
        """Have workers tally the samples at `indices`, and give the number in each answer."""
        workers = self._workers(like)
        size = max(1, min(_CHUNK, len(indices) // (8 * workers)))
        chunks = (indices[start : start + size] for start in range(0, len(indices), size))
        guard, done = self._guard(readers.Samples, dataset, workers, first=indices), 0
        self._unreported = indices
        parts = registry.loaders().load(guard, chunks, readers.unchanged, workers, like)
        with contextlib.closing(parts):
            for part in parts:
                done += part.checked
                self._unreported = itertools.islice(indices, done, None)
                self.reading.samples.absorb(part)
                yield part.checked

    def _counted(self, items: Iterable[Any], epoch: Epoch, limit: int | None) -> Iterator[Any]:
        totals = [n for n in (epoch.claimed, limit) if n is not None]
        with _bar(min(totals, default=None), epoch.noun) as bar:
            for item in itertools.islice(items, limit):
                if type(item) is Raised and self._is_miscount(item.error):
                    epoch.miscount = words_of(item.error)
                    break
                yield item
                epoch.yielded += 1
                epoch.ended_on_error = type(item) is Raised
                bar.update()
        epoch.ended = limit is None or epoch.yielded < limit

    def _stream(self, source: Any, tally: Tally, limit: int | None, noun: str = "samples") -> Epoch:
        epoch = Epoch(datasets.length_of(source), noun)
        unchecked = getattr(source, "__dict__", {}).get(UNCHECKED, source)
        is_loader = datasets.is_loader(source.__class__)
        workers = source.num_workers if is_loader and self.reading.is_stream else 0
        with readers.auditing(declared_by(source)):
            for position, item in enumerate(self._counted(guarded(unchecked), epoch, limit)):
                enter(tally, position, item)
                if workers:  # they take turns
                    self._given_by(position % workers)
        return epoch

    def _whole_stream(self, source: Any, batched: bool) -> None:
        self._start(source, batched)
        noun = "batches" if batched else "samples"
        if datasets.is_loader(source.__class__) and datasets.is_map_style(source.dataset.__class__):
            self.reading.repeats = True  # its sampler may draw with replacement
        else:
            self.reading.is_stream = True
            self.reading.repeats = datasets.is_pipeline(source) and registry.pipelines().repeats(
                source
            )
        self.reading.epoch = self._stream(source, self.reading.samples, self.limit, noun)

    def _loader(self, loader: Any) -> None:
        if not registry.loaders().is_plain(loader):
            return self._whole_stream(loader, batched=True)
        dataset, draws, first, chosen = loader.dataset, None, None, None
        total = datasets.length_of(dataset) if datasets.is_map_style(dataset.__class__) else None
        if datasets.is_map_style(dataset.__class__):
            rest = map(list, loader.batch_sampler)
            first = next(rest, [])
            if total is None or not all(map(_is_index, first)):
                return self._whole_stream(loader, batched=True)
            draws = itertools.chain([first] if first else [], rest)
            chosen = _of_any_rank(samplers.chosen_by(loader, total)) if self.is_split else None
        self._start(dataset, of_batches=self._is_of_batches(loader, first))
        reading, seen = self.reading, bytearray(total or 0)
        reading.total, reading.indexed = total, draws is not None
        reading.is_stream, reading.chosen = draws is None, chosen
        epoch = reading.epoch = Epoch(datasets.length_of(loader), "batches")
        marked = None if draws is None else self._marked(draws, seen)
        self._batches(loader, marked, epoch, first or ())
        shared = datasets.ranks()[1] > 1
        if draws is not None and ((epoch.whole and self.thorough) or shared):
            # Only the samples that were not drawn can show what the sampler misses.
            wanted = range(len(seen)) if chosen is None else map(int, chosen.nonzero()[0])
            left = array("I", (index for index in wanted if not seen[index]))
            step = 1 if epoch.ended or shared else 1 + len(left) // max(len(epoch.indices), 1)
            self._indices(dataset, left[::step], loader)

    def _marked(self, draws: Iterable[list[Any]], seen: bytearray) -> Iterator[readers.Draw]:
        """Ranks may draw the same sample, so they leave the samples to a pass of their own."""
        alone, total = datasets.ranks()[1] == 1, len(seen)
        for indices in itertools.islice(draws, self.limit):
            draw = readers.Draw(int(i) + total if -total <= i < 0 else int(i) for i in indices)
            draw.fresh = []
            for index in draw:
                inside = 0 <= index < total
                draw.fresh.append(alone and not seen[index] if inside else index > 0)
                if inside and alone:
                    seen[index] = True
            yield draw

    def _is_of_batches(self, loader: Any, first: list[Any] | None) -> bool:
        if self.form is None or self.form == declared_by(loader.dataset) or first == []:
            return False
        kind = readers.Stream if first is None else readers.Batches
        guard = self._guard(kind, loader.dataset, loader.num_workers, loader.batch_size)
        probe = readers.Collator(loader.collate_fn, self.form).prefers_batches
        draws = None
        if first is not None:
            draws = [readers.Draw(map(int, first))]
            draws[0].fresh = [False] * len(first)
        if first is None and hasattr(loader.dataset, "__next__"):
            return False  # a look at its first batch would use that up
        answers = registry.loaders().load(guard, draws, probe, loader.num_workers, loader)
        with contextlib.closing(answers):
            return bool(next(answers, False))

    def _batches(
        self, loader: Any, draws: Iterable[Any] | None, epoch: Epoch, first: Sequence[int]
    ) -> None:
        reading = self.reading
        # What a stream yields depends on how many workers read it.
        workers = loader.num_workers if draws is None else self._workers(loader)
        kind = readers.Stream if draws is None else readers.Batches
        guard = self._guard(kind, loader.dataset, workers, loader.batch_size, first)
        batch_form = None if reading.batches is None else reading.batches.form
        finish = readers.Collator(loader.collate_fn, batch_form)
        waiting: deque[readers.Draw] = deque()
        lanes: dict[int, int] = {}  # of the workers, by their process
        self._unreported = _fresh_indices(waiting)
        sent = None if draws is None else _noting(draws, waiting)
        batches = registry.loaders().load(guard, sent, finish, workers, loader)
        with contextlib.closing(batches):
            for batch in self._counted(batches, epoch, self.limit):
                if waiting:
                    waiting.popleft()
                offset = reading.samples.checked if draws is None else 0
                reading.samples.absorb(batch.samples, offset)
                reading.collated.absorb(batch.labels, offset)
                if draws is None and workers > 1:
                    self._given_by(lanes.setdefault(batch.worker, len(lanes)))
                epoch.indices.extend(index for index in batch.indices if index >= 0)
                if reading.batches is not None:
                    reading.batches.absorb(batch.batch, epoch.yielded)
                if batch.failure is not None:
                    epoch.fail(batch.failure)

    def _pipeline(self, pipeline: Any) -> None:
        pipelines = registry.pipelines()
        self._is_miscount = pipelines.is_miscount
        self.form = self.form or declared_by(pipeline)
        unchecked = vars(pipeline).get(UNCHECKED, pipeline)
        beneath = pipelines.beneath_batches(unchecked)
        if beneath is None:
            return self._whole_stream(pipeline, batched=False)
        if self.is_split and (split := pipeline_splits.split_of(unchecked, beneath.data)):
            samples = _cut(split)
            kept = beneath.kept if split.is_filtered_later else samples
            beneath = beneath._replace(data=samples, kept=kept)
        kept = beneath.kept if declared_by(beneath.data) is None else beneath.data
        of_batches = self.form is not None and readers.describes_batch(
            self.form, _first(kept), next(iter(_first(unchecked)), None)
        )
        is_own = self.form is not None and self.form == declared_by(pipeline)
        self._start(kept, of_batches=of_batches or is_own)
        reading, drawn = self.reading, Tally(None)
        epoch = reading.epoch = Epoch(datasets.length_of(unchecked), "batches")
        yielded = reading.yielded = Profile(self.columns)
        reading.is_stream, reading.batches_differ = True, pipelines.changes_batches(unchecked)
        reading.repeats = pipelines.repeats(unchecked if reading.batches_differ else kept)
        for batch in self._counted(guarded(unchecked), epoch, self.limit):
            if reading.batches is not None:
                enter(reading.batches, epoch.yielded, batch)
            if type(batch) is not Raised:
                sample, rows = pipelines.first_row(batch)
                epoch.rows += rows
                yielded.add_rows(readers.pieces_of(batch))
                if sample is not None and beneath.same_sizes:
                    drawn.add(epoch.yielded, sample)
            elif reading.batches is None:
                epoch.fail(words_of(batch.error))
        reading.drawn, epoch.ended_on_error = drawn, False
        if not self.thorough:
            return None
        whole = self._stream(kept, reading.samples, self._enough(kept, epoch)).ended
        if kept is not beneath.data and epoch.whole:
            reading.data = Tally(None)
            whole = self._stream(
                beneath.data, reading.data, self._enough(beneath.data, epoch)
            ).ended
        reading.total = (reading.data or reading.samples).checked if whole else None

    def _enough(self, samples: Any, epoch: Epoch) -> int | None:
        """How many samples to read beneath the batches. A `take` may be all that ends them."""
        made = max(epoch.yielded - epoch.failed, 1)
        drawn = max(epoch.rows * epoch.yielded // made, epoch.yielded)
        if not epoch.ended or datasets.is_endless(samples):
            return drawn
        known = datasets.length_of(samples) is not None
        return None if known else max(100 * drawn, _LEAST_UNKNOWN)


def _of_any_rank(chosen: Any) -> Any:
    """The samples that the sampler of any rank may draw; `None` for all."""
    if datasets.ranks()[1] == 1:
        return chosen
    each = registry.loaders().gather(chosen)
    return None if any(one is None for one in each) else functools.reduce(operator.or_, each)


def _cut(split: pipeline_splits.Split) -> Any:
    """The samples of `split`, with the contract that their pipeline has."""
    part, whole = split.cut(split.whole), vars(split.whole)
    if split.cuts and UNCHECKED in whole:
        vars(part).update({HELD: whole[HELD], UNCHECKED: split.cut(whole[UNCHECKED])})
    return part


def _until_stopped(work: Callable[[], object]) -> BaseException | None:
    """Do `work`, and give what stopped it early, if anything did."""
    try:
        work()
    except BaseException as error:
        if not is_stop(error):
            raise
        _release_loaders(error)
        return error
    return None


def _release_loaders(error: BaseException | None) -> None:
    """Let go of the iterators in the frames of `error`, so that their workers are shut down now.

    Else PyTorch would raise about a dead worker once more, in whatever code runs next.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _noting(draws: Iterable[readers.Draw], waiting: deque[readers.Draw]) -> Iterator[readers.Draw]:
    for draw in draws:
        waiting.append(draw)
        yield draw


def _fresh_indices(draws: Iterable[readers.Draw]) -> Iterator[int]:
    for draw in draws:
        yield from itertools.compress(draw, draw.fresh)


def _beneath_subsets(dataset: Any, index: int | None) -> int | None:
    """The index as the report gives it."""
    if index is None or not 0 <= index < (datasets.length_of(dataset) or 0):
        return index
    return int(datasets.beneath_subsets(dataset, index)[1])


def _first(pipeline: Any) -> list[Any]:
    """The first element that can be read, if one of the first few can."""
    items = itertools.islice(guarded(vars(pipeline).get(UNCHECKED, pipeline)), 8)
    return list(itertools.islice((item for item in items if type(item) is not Raised), 1))


def _is_index(key: Any) -> bool:
    return isinstance(key, numbers.Integral) or (
        getattr(key, "shape", None) == () and "int" in str(key.dtype)
    )


def _bar(total: int | None, noun: str) -> Any:
    quiet: dict[str, Any] = {"disable": True} if datasets.ranks()[0] else {}
    watched = sys.stderr is not None and sys.stderr.isatty()
    interval = 0.1 if watched else 2
    return tqdm(
        total=total, desc="audit", unit=f" {noun}", leave=False, mininterval=interval, **quiet
    )
