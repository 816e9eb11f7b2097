"""What an audit has seen so far. Workers and ranks each keep a tally, and tallies add up."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import time
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np

from tensor_contracts.backends.data.workers import lost_worker
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.data.audit.causes import Causes, violations_of, violations_of_error
from tensor_contracts.data.audit.layout_matching import InferredVerdicts, Verdicts
from tensor_contracts.data.audit.passed_ranges import PassedRanges, ranges_decide
from tensor_contracts.data.audit.profile import Column, Profile
from tensor_contracts.data.samples import NO_SIZES, ROOT, SampleContract
from tensor_contracts.enforce.call.value_schedule import Schedule
from tensor_contracts.observe.inference import Inferred, Observed
from tensor_contracts.observe.layouts import NO_SIZE, Layout, Piece, Spans, paths_in, survey
from tensor_contracts.spec.structures import Written

MAX_LAYOUTS = 4096
_MAX_TENSORS = 200_000  # in all layouts together
_MAX_UNCHECKED = 8
_ROWS_AT_ONCE = 512

Profiled = Literal["samples", "rows"] | None
"""What a tally's profile is of: its samples, their rows where they are batches, or nothing."""


class Table:
    """Rows of a position and its sizes, at four bytes each. Only whole rows are ever added."""

    def __init__(self, width: int) -> None:
        self.width, self.cells = width, array("I")

    def rows(self) -> Any:
        """The rows as an array over the same memory. None can be added while it is alive."""
        return np.frombuffer(self.cells, np.uint32).reshape(-1, self.width)

    def absorb(self, other: Table, offset: int) -> None:
        start = len(self.cells) // self.width
        self.cells += other.cells
        if offset:
            self.rows()[start:, 0] += offset


class Span:
    """The values seen in one tensor of a layout."""

    def __init__(self) -> None:
        self.low: tuple[Any, int] = (math.inf, 0)  # with the position that has it
        self.high: tuple[Any, int] = (-math.inf, 0)
        self.not_finite = array("I")

    def absorb(self, other: Span, offset: int = 0) -> None:
        self.low = min(self.low, (other.low[0], other.low[1] + offset))
        theirs = (other.high[0], other.high[1] + offset)
        self.high = max(self.high, theirs, key=lambda pair: (pair[0], -pair[1]))
        self.not_finite.extend(position + offset for position in other.not_finite)


class Kind:
    """The samples of one layout. Their rows are kept only while there is no spec to match."""

    def __init__(self, width: int, tensors: int) -> None:
        self.count, self.table = 0, Table(width)
        self.spans = [Span() for _ in range(tensors)]
        self.passed: PassedRanges | None = None

    def note_passed(self, spans: Spans) -> None:
        if all(span is not None and span[2] for span in spans):
            self.passed = self.passed or PassedRanges(spans)
            self.passed.widen(spans)


class _Fixed(Schedule):
    """A schedule that checks the values of every sample or of none, whatever `values_every` is."""

    def __init__(self, is_due: bool) -> None:
        self._is_due = is_due

    def due(self) -> bool:
        return self._is_due


_ALWAYS, _NEVER = _Fixed(True), _Fixed(False)
contract_for = functools.lru_cache(maxsize=16)(SampleContract)


def raise_if_fatal(error: Exception) -> None:
    """Raise `error` again, unless it is the fault of one sample and the audit can go on."""
    if lost_worker(error) or is_device_error(error):
        raise error


class Tally:
    """The sizes, values and violations of the samples read so far.

    With no `form`, the samples are kept as rows of sizes, and `judge` matches them later.
    """

    def __init__(
        self,
        form: Written | None,
        profiled: Profiled = None,
        columns: tuple[Column, ...] | None = None,
    ) -> None:
        self.form, self.checked, self.overflow = form, 0, 0
        self.profiled, self.profile = profiled, Profile(columns)
        self.kinds: dict[Layout, Kind] = {}
        self.sizes: dict[tuple[Any, ...], Table] = {}  # by the names that were bound
        self.causes = Causes()
        self.unchecked: dict[str, None] = {}
        self.fit_shown = array("I")  # outliers that the inferred spec, as it is shown, would take
        self._tensors = self._judged = 0

    def add(self, position: int, sample: Any) -> None:
        row: list[int] = [position]
        spans: Spans = []
        pieces: list[Piece] | None = [] if self.profiled else None
        try:
            layout = survey(sample, row, spans, pieces)
            kind = self.kinds.get(layout)
            if self.form is not None:
                is_covered = kind and kind.passed and kind.passed.cover(spans)
                contract = contract_for(self.form)
                if self._match(contract, position, sample, bool(is_covered)) and not is_covered:
                    if kind and ranges_decide(contract, layout):
                        kind.note_passed(spans)
        except Exception as error:  # a lazy sample may fail only once it is looked into
            raise_if_fatal(error)
            return self.add_error(position, error)
        self.checked += 1
        if pieces is not None and self.profiled == "rows":
            self.profile.add_rows(pieces)
        elif pieces is not None:
            self.profile.add(position, pieces, sample)
        kind = kind or self._new_kind(layout, len(row), len(spans), 1)
        if kind is None:
            return None
        kind.count += 1
        if self.form is None:
            kind.table.cells.fromlist(row)
        for span, seen in zip(kind.spans, spans, strict=True):
            if seen is not None:
                if seen[0] < span.low[0]:
                    span.low = (seen[0], position)
                if seen[1] > span.high[0]:
                    span.high = (seen[1], position)
                if not seen[2]:
                    span.not_finite.append(position)

    def add_error(self, position: int, error: Exception) -> None:
        self.causes.add(position, violations_of_error(error))
        if self.profiled == "samples":
            self.profile.add_unread(position)
        self.checked += 1

    def _new_kind(self, layout: Layout, width: int, tensors: int, count: int) -> Kind | None:
        if len(self.kinds) >= MAX_LAYOUTS:
            self.overflow += count
            return None
        if self._tensors >= _MAX_TENSORS:
            if self.form is None:
                self._skip("some samples: they have too many different keys. Give a spec")
            return None
        self._tensors += tensors
        for path, part in paths_in(layout, ROOT) if self.form is None else ():
            if part.unchecked:
                self._skip(f"what {path} holds: {part.unchecked}")
        return self.kinds.setdefault(layout, Kind(width, tensors))

    def _skip(self, text: str) -> None:
        if text not in self.unchecked:
            self.unchecked[text if len(self.unchecked) < _MAX_UNCHECKED else "and more"] = None

    def _match(
        self, contract: SampleContract, position: int, sample: Any, is_covered: bool
    ) -> bool:
        """Match a sample, and say whether it surely passes. If `is_covered`, its values do."""
        sizes = contract.checker.fast(sample, NO_SIZES, _NEVER if is_covered else _ALWAYS)
        passes = sizes is not None
        if sizes is None:
            sizes, matcher = contract.match(sample)
            if matcher.violations:
                self.causes.add(position, violations_of(matcher, self.causes))
            for what, seen, why in matcher.skipped:
                self._skip(f"{what} {seen.place}: {why}")
            for one in matcher.open:
                self._skip(f"the {one.kind} of {one.seen.place}: it is not known yet")
        if sizes:
            self._bind(position, sizes)
        return passes

    def _bind(self, position: int, sizes: dict[str, Any]) -> None:
        names: tuple[Any, ...] = tuple(sizes)
        row = [position, *sizes.values()]
        if not all(type(size) is int and size < NO_SIZE for size in row):
            # A name of several axes is kept with their number.
            runs = {k: v if isinstance(v, tuple) else (v,) for k, v in sizes.items()}
            known = [k for k in runs if all(type(n) is int and n < NO_SIZE for n in runs[k])]
            names = tuple((k, len(runs[k])) if runs[k] is sizes[k] else k for k in known)
            row = [position, *(size for name in known for size in runs[name])]
        table = self.sizes.get(names) or self.sizes.setdefault(names, Table(len(row)))
        table.cells.fromlist(row)

    def absorb(self, other: Tally, offset: int = 0) -> None:
        """Add `other`, whose positions count from `offset`. That takes its sizes from it."""
        for layout, theirs in other.kinds.items():
            shape = (theirs.table.width, len(theirs.spans), theirs.count)
            kind = self.kinds.get(layout) or self._new_kind(layout, *shape)
            if kind is not None:
                kind.count += theirs.count
                kind.table.absorb(theirs.table, offset)
                for span, seen in zip(kind.spans, theirs.spans, strict=True):
                    span.absorb(seen, offset)
        for names in list(other.sizes):
            width = other.sizes[names].width
            self.sizes.setdefault(names, Table(width)).absorb(other.sizes.pop(names), offset)
        self.causes.absorb(other.causes, offset)
        rows = len(self.profile.hashes)
        self.profile.absorb(other.profile, rows if self.profiled == "rows" else offset)
        for text in other.unchecked:
            self._skip(text)
        self.checked += other.checked
        self.overflow += other.overflow

    def observed(self) -> Iterator[Observed]:
        """All that a spec is inferred from."""
        for layout, kind in self.kinds.items():
            yield Observed(layout, kind.table.rows(), [bool(x.not_finite) for x in kind.spans])

    def judge(self, spec: Written | Inferred, until: float = math.inf) -> bool:
        """Match the rows that were kept against `spec`, and say whether all of them were.

        It goes on from where an earlier call was interrupted, and ends at the time `until`.
        """
        layouts = list(self.kinds)
        if isinstance(spec, Inferred):
            verdicts: Verdicts = InferredVerdicts(spec, layouts, self.causes)
        else:
            verdicts = Verdicts(spec, layouts, self.causes)
        tables = [_in_order(kind.table, i) for i, kind in enumerate(self.kinds.values())]
        for position, number, *row in itertools.islice(heapq.merge(*tables), self._judged, None):
            if time.monotonic() > until:
                return False
            sizes, violations, fits_shown = verdicts.on(number, row)
            self._judged += 1
            if sizes:
                self._bind(position, sizes)
            if violations:
                self.causes.add(position, violations)
            if fits_shown:
                self.fit_shown.append(position)
        return True

    def keep_only_sizes(self) -> None:
        """Let go of all that a finished report does not need."""
        self.kinds, self.causes, self.fit_shown = {}, Causes(), array("I")
        del self.profile

    def names(self) -> list[str]:
        found = (name for names in self.sizes for name in names)
        return list(dict.fromkeys(name if isinstance(name, str) else name[0] for name in found))

    def column(self, wanted: str) -> Iterator[tuple[int, Any]]:
        """Each position that binds the name `wanted`, with that size."""
        for names, table in self.sizes.items():
            start = 1
            for name in names:
                width = 1 if isinstance(name, str) else name[1]
                cells = memoryview(table.cells)
                positions = cells[:: table.width]
                if name == wanted:
                    yield from zip(positions, cells[start :: table.width], strict=True)
                elif name == (wanted, width):
                    axes = [cells[start + i :: table.width] for i in range(width)]
                    for position, *run in zip(positions, *axes, strict=True):
                        yield position, tuple(run)
                start += width


def _in_order(table: Table, number: int) -> Iterable[list[int]]:
    """The rows by position, each with `number` after its position."""
    rows = table.rows()
    if (rows[1:, 0] < rows[:-1, 0]).any():
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield from np.insert(rows[start : start + _ROWS_AT_ONCE], 1, number, 1).tolist()
