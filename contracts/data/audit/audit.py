"""`tc.audit`: read a whole dataset or loader, and say all that is wrong with it."""

from __future__ import annotations

import functools
import inspect
import math
import os
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends import datasets, registry
from tensor_contracts.backends.data import samplers
from tensor_contracts.data.audit import contents, findings
from tensor_contracts.data.audit.causes import one_line
from tensor_contracts.data.audit.contents import Compared
from tensor_contracts.data.audit.file_names import FileNames
from tensor_contracts.data.audit.ranks import merged
from tensor_contracts.data.audit.reading import Pass, Reading
from tensor_contracts.data.audit.remarks import about, counted, listed
from tensor_contracts.data.audit.report import Report
from tensor_contracts.data.audit.rows import Arrays, by_position
from tensor_contracts.data.audit.shared_parts import shared_by
from tensor_contracts.data.audit.sources import Options, SourceReader
from tensor_contracts.data.audit.tally import contract_for
from tensor_contracts.data.origins import name_of
from tensor_contracts.data.sampler import BucketSampler, whole_number
from tensor_contracts.data.samples import HELD
from tensor_contracts.enforce.report.unchecked import warn_not_checked
from tensor_contracts.observe.axes import is_rare
from tensor_contracts.observe.inference import Inferred, infer
from tensor_contracts.spec.structures import Written, spec_of, written

if TYPE_CHECKING:
    from tensor_contracts.spec.structures import SpecLike

_SECONDS_AFTER_CTRL_C = 1


def audit(
    source: Any,
    spec: SpecLike = None,
    *,
    against: Any = None,
    workers: int = 0,
    limit: int | None = None,
) -> Report:
    """Read all of a dataset or loader, never stopping at a bad sample, and report on it.

    Ctrl-C, `sys.exit` or a worker that dies gives the report so far, which is not `ok`. In a
    `torch.distributed` job every rank must call it, and each gets the merged report.

    Args:
        source: A dataset, a loader, a pair of arrays `(X, y)`, or any iterable of samples.
        spec: What a sample must be. Without it the audit takes the dataset's own contract, or
            infers a spec and points at the outliers.
        against: A second source, such as the validation set. Samples that are in both, and a split
            that changes with each pass, are findings.
        workers: How many `DataLoader` workers read the samples.
        limit: The most samples, or batches, to read of each source.

    Returns:
        A report with `ok`, `violations`, `findings`, `warnings`, `sizes`, `per_sample(name)` and
        `spec`.

    Example:
        >>> report = tc.audit([np.ones(2)] * 9 + [np.ones(3)])
        >>> report.ok, report.violations[0].index
        (False, 9)
    """
    form = None if spec is None else written(spec)
    if form is not None:
        contract_for(form)  # so that a faulty spec is refused before anything is read
    limit = None if limit is None else whole_number(limit, "limit", 1)
    options = Options(form, whole_number(workers, "workers", 0), limit, against is not None)
    given, source = source, _opened(source, "audit", options)
    other = None if against is None else _opened(against, "against", options)
    own = _read(source, options)
    _refuse_empty(own, source, "audit")
    reading, compared = own.reading, None
    if other is not None and not reading.interrupted:
        compared = _read_other(own, given, other, against, options)
    files, said = FileNames(own), contents.Said([], [], [])
    try:
        said = contents.judged(own, compared)
        compared = None
        reading.forget_contents()
        report = _report(own, math.inf)
    except KeyboardInterrupt:
        reading.interrupted = True
        report = _report(own, time.monotonic() + _SECONDS_AFTER_CTRL_C)
    reading.forget_contents()
    report.findings += said.findings
    report.warnings = said.warnings
    report._notes += said.notes
    files.add_to(report)
    tally = reading.batches or reading.samples
    tally.keep_only_sizes()
    if tally.unchecked:
        warn_not_checked(f"the audit of {_title(source)}", [f"{one}." for one in tally.unchecked])
    return report


def _opened(source: Any, taker: str, options: Options) -> Any:
    source = samplers.unwrapped(source() if _makes_samples(source) else source)
    _refuse_misuse(source, taker, options.workers, options.limit)
    return source


def _read(source: Any, options: Options) -> Pass:
    reader = SourceReader(options if options.thorough else options._replace(form=None))
    rows = by_position(source, options.form)
    reader.read(rows)
    reading, epochs = merged(reader.reading)
    return Pass(rows, reading, epochs, "the arrays" if type(rows) is Arrays else _title(source))


def _read_other(own: Pass, given: Any, other: Any, against: Any, options: Options) -> Compared:
    """Read `other`, which is `against` opened, and then whichever source must be read again."""
    options = options._replace(thorough=False)
    first = _read(other, options)
    _refuse_empty(first, other, "audit against")
    shared = shared_by(own.reading.given, first.reading.given)
    options, passes = options._replace(columns=shared.columns), [own, first]
    for side, source in enumerate((given, against)):
        if shared.stale[side] and shared.is_possible:
            if is_possible := _can_be_read_again(source) and not any(
                one.reading.interrupted for one in passes
            ):
                passes[side] = _read(_opened(source, "audit", options), options)
            is_possible = is_possible and len(passes[side].reading.given.hashes) > 0
            shared = shared._replace(is_possible=is_possible)
    again = None
    if not any(one.reading.interrupted for one in passes) and _may_change(against, first):
        again = _read(_opened(against, "against", options), options)
    return Compared(first, shared, passes[0], passes[1], again)


def _refuse_empty(read: Pass, source: Any, purpose: str) -> None:
    is_empty = not read.epochs[0].yielded if read.epochs else not read.reading.samples.checked
    if is_empty and not read.reading.interrupted:
        raise ValueError(f"There is nothing to {purpose}: {name_of(source)} is empty.")


def _can_be_read_again(source: Any) -> bool:
    return not isinstance(getattr(source, "dataset", source), Iterator)


def _may_change(source: Any, first: Pass) -> bool:
    """Whether a second pass is possible, and could give other samples."""
    reading = first.reading
    if not _can_be_read_again(source):
        return False
    if reading.indexed:
        return bool(findings.never_drawn(reading, first.epochs))
    return True


def _makes_samples(source: Any) -> bool:
    """Whether `source` is a generator function, or another function under `tc.dataset`."""
    if isinstance(source, functools.partial):
        return _makes_samples(source.func)
    if not inspect.isroutine(source):
        return False
    is_generator = any(map(inspect.isgeneratorfunction, (source, inspect.unwrap(source))))
    return is_generator or hasattr(source, HELD)


def _title(source: Any) -> str:
    return "the tf.data pipeline" if datasets.is_pipeline(source) else name_of(source)


def _refuse_misuse(source: Any, taker: str, workers: int, limit: int | None) -> None:
    """`taker` is the function or the argument that was given `source`."""
    cls = source.__class__
    if isinstance(source, type):
        raise TypeError(
            f"{taker} takes a dataset, not its class. Did you mean {source.__name__}()?"
        )
    if datasets.is_tensordict(cls):
        if not source.batch_size:
            raise TypeError(
                f"{taker} reads the rows of a {cls.__name__}, and this one has no batch axis. "
                "Give it a batch_size, or pass [source] if it is one sample."
            )
    elif isinstance(source, Mapping):
        raise TypeError(
            f"{taker} takes one dataset, not a {cls.__name__}. Pass one of its values, such as a "
            "split; or, if they are samples, list(source.values())."
        )
    readable = datasets.is_map_style(cls) or getattr(cls, "__iter__", None)
    if isinstance(source, (str, bytes, os.PathLike)) or not readable:
        raise TypeError(f"{taker} takes a dataset or a loader, not a {cls.__name__}.")
    if limit is None and datasets.is_endless(source):
        raise ValueError(f"The audit of {name_of(source)} would never end. Give it a limit.")
    if workers and not registry.loaders_are_installed():
        raise ValueError("workers are those of PyTorch's DataLoader, and torch is not installed.")


def _judged(reading: Reading, until: float) -> tuple[Written, bool]:
    """The spec of the samples, and whether all that was kept for want of one is matched now."""
    spec: Written | Inferred | None = reading.samples.form
    if spec is not None:
        shown, whole = spec, True
    else:
        spec = infer(reading.samples.observed(), reading.batched)
        shown, whole = spec.shown, reading.samples.judge(spec, until)
        if reading.data is not None:
            spec = infer(reading.data.observed(), False)  # a filter may have left one size only
    for tally in (reading.data, reading.drawn):
        if tally is not None:
            tally.judge(spec, until)
    return shown, whole


def _report(own: Pass, until: float) -> Report:
    """The report. Samples that are not yet matched at the time `until` are left out."""
    source, reading, epochs, title = own
    (form, whole), tally = _judged(reading, until), reading.batches or reading.samples
    noun = "batches" if reading.batched or reading.batches else "samples"
    index_of = int if reading.batches else own.index_of()
    report = Report(tally, spec_of(tally.form or form), title, noun, index_of)
    said, notes = report.findings, report._notes
    if type(source) is Arrays and len(set(source.lengths)) > 1:
        said.append(f"The arrays have {listed(source.lengths)} rows, so they do not pair up.")
    for rank, epoch in enumerate(epochs):
        said += findings.of_epoch(epoch, f" on rank {rank}" if len(epochs) > 1 else "")
    if len({epoch.yielded for epoch in epochs}) > 1 and all(epoch.ended for epoch in epochs):
        counts = listed([epoch.yielded for epoch in epochs])
        said.append(
            f"The ranks yield {counts} {epochs[0].noun}, so some would wait for the others."
        )
    if reading.interrupted:
        of = f" of {reading.total:,}" if reading.total and tally is reading.samples else ""
        stop = f"The audit was interrupted after {tally.checked:,}{of} {noun}."
        unmatched = "" if whole else "Not all of those were compared with the inferred spec."
        said.append(" ".join(filter(None, (stop, reading.reason, unmatched))))
    else:
        said += findings.of_draws(reading, epochs, _leaves_samples_out(source, reading))
        report.never_drawn = findings.never_drawn(reading, epochs)
        if not all(epoch.ended for epoch in epochs) or (
            not epochs and tally.checked < (reading.total or 0)
        ):
            notes.append("The limit was reached, and what lies past it was not read.")
    said += findings.of_layouts(tally)
    for path, seen in report.values.items() if report.inferred else ():
        if seen.not_finite:
            where = counted(len(seen.not_finite), noun)
            which = listed(seen.not_finite)
            words = f"{one_line(path)} holds a NaN or an infinity in {where}: {which}."
            if not is_rare(len(seen.not_finite), tally.checked):
                words += " If that is meant, give the audit its spec without finite."
            said.append(words if noun == "batches" else about(words, "not finite", seen.not_finite))
    if tally.fit_shown:
        which = listed(list(map(index_of, tally.fit_shown)))
        notes.append(f"A spec cannot ask for text or for a class, so this one would take {which}.")
    if report.never_drawn and reading.total and not any("never drawn" in one for one in said):
        notes.append(findings.never_drawn_words(report.never_drawn, reading))
    if reading.indexed and epochs and tally is reading.samples:
        report._length = reading.total or 0
    return report


def _leaves_samples_out(source: Any, reading: Reading) -> bool:
    if not (reading.indexed and reading.epoch):
        return False
    in_buckets = isinstance(source.batch_sampler, BucketSampler)
    return in_buckets or reading.chosen is not None or registry.loaders().chooses_samples(source)
