"""The report of an audit, and its text."""

from __future__ import annotations

import dataclasses
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensor_contracts.data.audit.causes import MAX_VIOLATIONS, Group, is_mixed, one_line
from tensor_contracts.data.audit.drawing import page
from tensor_contracts.data.audit.remarks import Remark, counted, listed
from tensor_contracts.data.audit.tally import Span, Tally
from tensor_contracts.data.samples import ROOT
from tensor_contracts.enforce.match.places import show_sizes
from tensor_contracts.observe.layouts import paths_in
from tensor_contracts.spec.errors import did_you_mean
from tensor_contracts.spec.structures import Spec

_OF_EACH_CAUSE = 10  # violations that are kept even if another cause has thousands before them
MAX_ROWS = 10
_MAX_FILES = 3  # in a line of the text


class Cause(NamedTuple):
    """The samples that are wrong in one way. The words are those for the first of them."""

    sentence: str
    hint: str
    indices: Sequence[int]


class Values(NamedTuple):
    """What one tensor held over all samples. `low` and `high` are finite, or `None`."""

    dtypes: Counter[str]
    low: float | None
    high: float | None
    low_index: int | None
    high_index: int | None
    not_finite: Sequence[int]


class Report:
    """What `tc.audit` found. It prints as a table, and draws in a notebook.

    `violations` holds at most 1,000, of `violation_count`; `causes` has every bad sample's index.
    `warnings` leave `ok` alone. `files` has the file of each bad sample whose file is known.
    """

    def __init__(
        self, tally: Tally, spec: Spec, title: str, noun: str, index_of: Callable[[int], int]
    ) -> None:
        self._tally, self._title, self._noun = tally, title, noun
        self._notes: list[str] = []
        self._length = tally.checked
        self.spec, self.checked, self.inferred = spec, tally.checked, tally.form is None
        self.findings: list[str] = []
        self.warnings: list[Remark] = []
        self.files: dict[int, str] = {}
        self.never_drawn: int | None = None
        self.sizes: dict[str, Counter[Any]] = {
            name: Counter(dict(_in_order(Counter(size for _, size in tally.column(name)))))
            for name in tally.names()
        }
        self.values = _values(tally, index_of)
        groups = [(key, group) for key, group in tally.causes.items() if group.positions]
        for _, group in groups:
            group.first.sort(key=lambda pair: pair[0])
        groups.sort(key=lambda pair: (-len(pair[1].positions), pair[1].first[0][0]))
        self.causes = [_cause(group, is_mixed(key), index_of) for key, group in groups]
        self.violation_count = sum(group.count for _, group in groups)
        ranked = sorted(
            (i >= _OF_EACH_CAUSE, position, number, i)
            for number, (_, group) in enumerate(groups)
            for i, (position, _) in enumerate(group.first)
        )
        self.violations = [
            dataclasses.replace(groups[number][1].first[i][1].violation, index=index_of(position))
            for position, number, i in sorted(one[1:] for one in ranked[:MAX_VIOLATIONS])
        ]
        self._bad = len({position for _, group in groups for position in group.positions})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A report that an earlier release stored has no warnings and no files."""
        vars(self).update({"warnings": [], "files": {}, **state})

    @property
    def ok(self) -> bool:
        """Whether there is neither a violation nor a finding."""
        return not (self.violation_count or self.findings)

    def per_sample(self, name: str) -> list[Any]:
        """The size `name` of each sample, in the source's order; `None` where it has none."""
        if name not in self.sizes:
            known = (
                did_you_mean(name, self.sizes) or f" There are: {', '.join(self.sizes) or 'none'}."
            )
            raise KeyError(f"No sample has a size named {name}.{known}")
        sizes: list[Any] = [None] * self._length
        for position, size in self._tally.column(name):
            sizes += [None] * (position + 1 - len(sizes))
            sizes[position] = size
        return sizes

    def __repr__(self) -> str:
        blocks = [[headline(self), spec_line(self)]]
        for heading, rows in tables(self):
            cells = [heading, *rows]
            widths = [max(len(row[i]) for row in cells) for i in range(len(heading))]
            lines = ["  " + "   ".join(map(str.ljust, row, widths)) for row in cells]
            blocks.append([line.rstrip() for line in lines])
        blocks += [list(cause_lines(self)), list(remarks(self))]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _repr_html_(self) -> str:
        sizes, lines = list(self.sizes.items())[:MAX_ROWS], [*cause_lines(self), *remarks(self)]
        return page(headline(self), spec_line(self), tables(self), sizes, lines)


def _in_order(counts: Counter[Any]) -> list[tuple[Any, int]]:
    return sorted(counts.items())


def _cause(group: Group, mixed: bool, index_of: Callable[[int], int]) -> Cause:
    first = group.first[0][1]
    indices = array("q", map(index_of, sorted(set(group.positions))))
    sentence = f"Other causes, such as: {first.sentence}" if mixed else first.sentence
    return Cause(sentence, first.hint, indices)


def _values(tally: Tally, index_of: Callable[[int], int]) -> dict[str, Values]:
    kinds = sorted(tally.kinds.items(), key=lambda pair: (-pair[1].count, repr(pair[0])))
    lists: set[str] = set()
    for layout, _ in kinds:
        lists |= {path for path, part in paths_in(layout, ROOT, lists) if part.tag == "runs"}
    found: dict[str, tuple[Counter[str], Span]] = {}
    for layout, kind in kinds:
        parts = paths_in(layout, ROOT, lists)
        tensors = [(path, part.dtype) for path, part in parts if part.tag == "tensor"]
        for (path, _), span in zip(tensors, kind.spans, strict=True):
            found.setdefault(path, (Counter(), Span()))[1].absorb(span)
        for path, dtype in dict.fromkeys(tensors):
            found[path][0][dtype] += kind.count
    values = {}
    for path, (dtypes, span) in found.items():
        ends: tuple[Any, ...] = (None,) * 4
        if span.low[0] <= span.high[0]:
            ends = (span.low[0], span.high[0], index_of(span.low[1]), index_of(span.high[1]))
        not_finite = array("q", map(index_of, sorted(set(span.not_finite))))
        values[path] = Values._make((dtypes, *ends, not_finite))
    return values


def headline(report: Report) -> str:
    verdicts = []
    if report.violation_count:
        verdicts.append(f"{report._bad:,} bad ({counted(report.violation_count, 'violations')})")
    if report.findings:
        verdicts.append(counted(len(report.findings), "findings"))
    verdicts = verdicts or ["ok"]
    if report.warnings:
        verdicts.append(counted(len(report.warnings), "warnings"))
    checked = counted(report.checked, report._noun)
    return one_line(f"Audit of {report._title}: {checked}, {', '.join(verdicts)}")


def spec_line(report: Report) -> str:
    return f"{'Inferred spec' if report.inferred else 'Spec'}: {report.spec!r}"


def tables(report: Report) -> Iterator[tuple[list[str], list[list[str]]]]:
    """The headings and the rows of each table."""
    tensors = [
        [one_line(path), _dtypes(seen.dtypes), _range(seen)] for path, seen in report.values.items()
    ]
    sizes = [[name, *_distribution(counts)] for name, counts in report.sizes.items()]
    headings = (["tensor", "dtype", "values"], ["size", "range", "commonest"])
    for heading, rows in zip(headings, (tensors, sizes), strict=True):
        if len(rows) > 2 * MAX_ROWS:
            rows = [*rows[: 2 * MAX_ROWS], [f"... and {len(rows) - 2 * MAX_ROWS:,} more", "", ""]]
        if rows:
            yield heading, rows


def _dtypes(counts: Counter[str]) -> str:
    if len(counts) == 1:
        return one_line(next(iter(counts)))
    return one_line(", ".join(f"{name} ({count:,})" for name, count in counts.most_common(4)))


def _range(seen: Values) -> str:
    parts = []
    if seen.low is not None:
        parts.append(" to ".join(dict.fromkeys(map(_rounded, (seen.low, seen.high)))))
    if seen.not_finite:
        parts.append(f"not finite in {len(seen.not_finite):,}")
    return ", ".join(parts)


def _rounded(number: Any) -> str:
    """Four digits; or more, where those would pass 1.0000001 off as 1."""
    if not isinstance(number, float):
        return str(number)
    texts = (f"{number:.{digits}g}" for digits in range(4, 18))
    hides_fraction = abs(number) < 1000 and not number.is_integer()
    return next(text for text in texts if not (hides_fraction and float(text).is_integer()))


def _distribution(counts: Counter[Any]) -> list[str]:
    ends = " to ".join(dict.fromkeys(map(show_sizes, (min(counts), max(counts)))))
    common = ", ".join(f"{show_sizes(size)} ({count:,})" for size, count in counts.most_common(4))
    return [ends, f"{common} and {len(counts) - 4:,} more" if len(counts) > 4 else common]


def cause_lines(report: Report) -> Iterator[str]:
    for sentence, hint, indices in report.causes[:MAX_ROWS]:
        if len(indices) == 1:
            yield f"{counted(1, report._noun)[2:].capitalize()} {indices[0]}: {sentence}"
        else:
            many = counted(len(indices), report._noun)
            yield f"{many} ({listed(indices)}), the first: {sentence}"
        yield from _file_line(indices, report.files)
        if hint:
            yield f"  Hint: {hint}"
    if len(report.causes) > MAX_ROWS:
        yield f"... and {len(report.causes) - MAX_ROWS:,} more causes, in report.causes."


def _file_line(indices: Sequence[int], files: Mapping[int, str]) -> Iterator[str]:
    named = [one_line(files[index]) for index in indices[: _MAX_FILES + 1] if index in files]
    if named:
        yield f"  File{'s' * (len(named) > 1)}: {listed(named, _MAX_FILES)}"


def remarks(report: Report) -> Iterator[str]:
    for title, said in (("Finding", report.findings), ("Warning", report.warnings[: 2 * MAX_ROWS])):
        for one in said:
            yield f"{title}: {one}"
            if isinstance(one, Remark):
                yield from _file_line(one.indices, one.files)
    if len(report.warnings) > 2 * MAX_ROWS:
        yield f"... and {len(report.warnings) - 2 * MAX_ROWS:,} more, in report.warnings."
    yield from (f"Note: {note}" for note in report._notes)


def as_data(report: Report) -> dict[str, Any]:
    """The report in the types that JSON has."""
    leaks = [one for one in report.findings if isinstance(one, Remark) and one.kind == "overlap"]
    return {
        "ok": report.ok,
        "checked": report.checked,
        "spec": repr(report.spec),
        "inferred": report.inferred,
        "violation_count": report.violation_count,
        "violations": [dataclasses.asdict(one) for one in report.violations],
        "causes": [{**one._asdict(), "indices": list(one.indices)} for one in report.causes],
        "findings": report.findings,
        "warnings": [{"message": one, **vars(one)} for one in report.warnings],
        "in_both": [i for one in leaks for i in one.indices],
        "files": report.files,
        "never_drawn": report.never_drawn,
        "sizes": {
            name: {show_sizes(size): count for size, count in counts.items()}
            for name, counts in report.sizes.items()
        },
        "values": {
            path: {**seen._asdict(), "not_finite": list(seen.not_finite)}
            for path, seen in report.values.items()
        },
    }
