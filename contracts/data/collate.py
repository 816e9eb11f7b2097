"""`tc.collate`: a `collate_fn` that pads where asked, and else says which sample is wrong."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.registry import stacker
from tensor_contracts.data.batching import column_report
from tensor_contracts.data.batching.assembly import Assembly
from tensor_contracts.data.batching.padding import Padding
from tensor_contracts.data.origins import origins_of_batch
from tensor_contracts.data.samples import NO_SIZES, SampleContract
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.report.match_report import report_of, violations_of
from tensor_contracts.enforce.report.raising import raise_or_warn
from tensor_contracts.enforce.report.record import Report
from tensor_contracts.enforce.report.unchecked import warn_unchecked
from tensor_contracts.enforce.settings import settings
from tensor_contracts.enforce.value_checker import Sizes
from tensor_contracts.spec import nodes
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.structures import Written, written

if TYPE_CHECKING:
    from tensor_contracts.spec.structures import SpecLike

_MAX_NAMED = 8


def collate(
    spec: SpecLike = None,
    *,
    pad: str | Iterable[str] | Mapping[str, int | None] | None = None,
    ragged: str | Iterable[str] | None = None,
    truncate: bool = False,
    fill: Any = 0,
    lengths: bool = False,
    side: str = "right",
) -> Callable[[Sequence[Any]], Any]:
    """Make a `collate_fn` that pads where asked, and otherwise says which sample does not fit.

    Args:
        spec: What a sample must be. An `Each` in it becomes an axis of the batch.
        pad: The sizes to pad: to the longest in the batch, or by a mapping to given lengths.
        ragged: The sizes that may differ. Tensors that have one stay in lists.
        truncate: Whether to cut what is longer than a length given in `pad`.
        fill: The value to pad with.
        lengths: Whether to give `(batch, {name: lengths})` in place of the batch.
        side: Where the padding goes: "right", after the values, or "left", before them.

    Example:
        >>> collate = tc.collate("int[t]", pad="t", fill=-1)
        >>> collate([np.array([1, 2, 3]), np.array([4])]).tolist()
        [[1, 2, 3], [4, -1, -1]]
    """
    try:
        form = "..." if spec is None else written(spec)
    except SpecError as error:
        advice = " For a loader write collate_fn=tc.collate(), with brackets."
        raise SpecError(str(error) + (advice if isinstance(spec, list) else "")) from None
    return Collate(form, pad, ragged, truncate, fill, lengths, side)


class Collate:
    """The function that `tc.collate` gives. It is an object, so that it pickles for workers."""

    def __init__(
        self,
        form: Written,
        pad: Any,
        ragged: Any,
        truncate: bool,
        fill: Any,
        lengths: bool,
        side: str = "right",
    ) -> None:
        self.contract = SampleContract(form)
        self._checker = checker = self.contract.checker
        self._padding = padding = Padding(checker.node, pad, ragged, truncate, fill, side)
        self._arguments = form, padding.pad, padding.ragged, truncate, fill, lengths, side
        varying = [*padding.pad, *sorted(padding.ragged)]
        single = [n for n in varying if n[0] != "?" and not padding.axes[n][0].many]
        self._counted = single if lengths else []
        if lengths and not single:
            raise SpecError("lengths needs a size in pad or ragged that each sample has one of.")
        self._declares = checker.node != nodes.ANYTHING
        # Where nothing may differ, samples that stack with the first pass if it does.
        self._first_suffices = not (varying or checker.has_values) and not any(
            isinstance(part, (nodes.Tree, nodes.Leaves)) or getattr(part, "properties", ())
            for part in nodes.descendants(checker.node)
        )
        self._may_be_bare = self._first_suffices and not isinstance(checker.node, nodes.Each)

    def __reduce__(self) -> tuple[Any, ...]:
        return Collate, self._arguments

    def __call__(self, samples: Sequence[Any]) -> Any:
        # Where a sample is one small tensor, taking samples apart would cost half as much again.
        if self._may_be_bare and type(samples) is list and samples:
            first, checker, stacks = samples[0], self._checker, stacker()
            if type(first) is stacks.tensor and (
                not self._declares or checker.fast(first, NO_SIZES, checker.schedule) is not None
            ):
                if (batch := stacks.stack_if_alike(samples)) is not None:
                    return batch
        try:
            return self._batch(samples if type(samples) is list else _as_list(samples))
        except ContractError:
            frames.trim_traceback()
            raise

    def _batch(self, samples: list[Any]) -> Any:
        if not samples:
            raise ValueError("The batch is empty, so there is nothing to collate.")
        checker = self._checker
        sizes: list[Sizes] = []
        spared = self._declares and self._first_suffices
        if spared and (first := checker.fast(samples[0], NO_SIZES, checker.schedule)) is not None:
            sizes = [first]
        elif self._declares:
            sizes, spared = self._check(samples), False
        assembly = Assembly(self._padding, sizes[0] if sizes else NO_SIZES)
        batch = assembly.gather(checker.node, samples, (), self._padding.fill)
        if assembly.violations or not assembly.uniform:
            if spared:
                self._check(samples)
            if assembly.violations:
                self._disagree(assembly, samples)
        if not self._counted:
            return batch
        lengths = {name: self._lengths(name, sizes) for name in self._counted}
        return batch, {name: assembly.stacker.stack(found) for name, found in lengths.items()}

    def _lengths(self, name: str, sizes: list[Sizes]) -> list[int]:
        lengths, most = [one.get(name, 0) for one in sizes], self._padding.pad.get(name)
        return lengths if most is None else [min(n, most) for n in lengths]

    def _check(self, samples: list[Any]) -> list[Sizes]:
        """Hold each sample to the spec, and give the sizes that it binds."""
        checker, schedule = self._checker, self._checker.schedule
        sizes: list[Sizes] = []
        doubts = {}
        for sample in samples:
            bound = checker.fast(sample, NO_SIZES, schedule)
            if bound is None:
                bound, matcher = self.contract.match(
                    sample, schedule.due() and not settings.off, "tc.collate"
                )
                schedule.advance()
                if matcher.violations or matcher.skipped:
                    doubts[len(sizes)] = matcher
            sizes.append(bound)
        if doubts and not settings.off:
            self._object(doubts, samples)
        return sizes

    def _object(self, doubts: dict[int, Matcher], samples: list[Any]) -> None:
        notes: list[tuple[Hashable, str]] = [
            ((what, seen.node, why), f"{what} {seen.place}: {why}")
            for matcher in doubts.values()
            for what, seen, why in matcher.skipped
        ]
        bad = {i: matcher for i, matcher in doubts.items() if matcher.violations}
        if bad:
            places = {(f.seen.node, f.kind) for matcher in bad.values() for f in matcher.violations}
            warned = self._checker.declaration.warned
            raise_or_warn(settings.mode, lambda: _report_of(bad, samples), places, warned)
        warn_unchecked(self._checker.declaration, "tc.collate", notes)

    def _disagree(self, assembly: Assembly, samples: list[Any]) -> None:
        def report() -> Report:
            found, origins = assembly.violations, origins_of_batch(samples)
            return column_report.report_of(found, samples, origins, self._declares)

        mode = settings.mode if assembly.whole else "raise"  # there is no batch to go on with
        places = (tuple(s for s in one.trail if type(s) is tuple) for one in assembly.violations)
        raise_or_warn(mode, report, places, self._checker.declaration.warned)


def _as_list(samples: Any) -> list[Any]:
    if isinstance(samples, (Mapping, str)) or not isinstance(samples, Iterable):
        raise TypeError(
            f"A collate function takes a list of samples, not a {type(samples).__name__}. "
            "Does the loader have batch_size=None?"
        )
    return list(samples)


def _report_of(bad: dict[int, Matcher], samples: list[Any]) -> Report:
    """The report of the first sample that breaks the spec, and how the rest of the batch did."""
    origins = origins_of_batch(samples)
    first, *more = bad
    remarks = []
    if more:
        named = ", ".join(origins[i].label for i in more[:_MAX_NAMED])
        remarks.append(f"Also at fault: {named}{', ...' if len(more) > _MAX_NAMED else ''}.")
    if fitting := len(origins) - len(bad):
        remarks.append(
            f"This sample is inconsistent with the spec, which {fitting:,} of the "
            f"{len(origins):,} in the batch fit. Mend {origins[first].label}."
        )
    else:
        remarks.append("No sample of this batch fits the spec. Mend the dataset, or the spec.")
    violations = [one for i in bad for one in violations_of(bad[i], origins[i].index)]
    report = report_of(bad[first], origins[first].title)
    return report._replace(violations=violations, remarks=remarks)
