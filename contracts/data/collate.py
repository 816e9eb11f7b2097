"""`tc.collate`: a `collate_fn` that pads where asked, and else says which sample is wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.stacking import stacker
from tensor_contracts.data import disagreements
from tensor_contracts.data.assembly import Assembly, Disagreement
from tensor_contracts.data.origins import origins_of_batch
from tensor_contracts.data.padding import Padding
from tensor_contracts.data.samples import NO_SIZES, ROOT, SampleContract
from tensor_contracts.enforce import frames, report
from tensor_contracts.enforce.checker import Sizes
from tensor_contracts.enforce.errors import ContractError, ContractWarning
from tensor_contracts.enforce.matcher import Matcher
from tensor_contracts.enforce.settings import settings
from tensor_contracts.spec import nodes
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.structures import written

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
) -> Callable[[Sequence[Any]], Any]:
    """A `collate_fn` for samples of `spec`, in which an `Each` becomes an axis.

    Sizes and dtypes must agree across the batch. A size in `pad` is filled out with `fill`, to the
    longest or to a given length; tensors with a size in `ragged` stay in lists. With `lengths`
    the result is `(batch, {name: lengths})`.
    """
    try:
        contract = SampleContract("..." if spec is None else written(spec))
    except SpecError as error:
        if isinstance(spec, list) and str(error).startswith("A spec is a string"):
            raise SpecError(f"{error} Did you mean collate_fn=tc.collate(), with brackets?") from None
        raise
    return Collate(contract, Padding(contract.checker.node, pad, ragged, truncate, fill), lengths)


class Collate:
    """An object, not a closure, so that it pickles for spawned workers."""

    def __init__(self, contract: SampleContract, padding: Padding, lengths: bool) -> None:
        self.contract, self._padding = contract, padding
        varying = [*padding.pad, *sorted(padding.ragged)]
        self._counted = [name for name in varying if name[0] != "?"] if lengths else []
        if lengths and not self._counted:
            raise SpecError("lengths needs a size in pad or ragged that each sample has one of.")
        self._declares = contract.checker.node != nodes.ANYTHING
        # Where nothing may differ, samples that stack with the first pass if it does.
        self._first_suffices = not (varying or contract.checker.has_values)

    def __call__(self, samples: Sequence[Any]) -> Any:
        try:
            return self._batch(samples if type(samples) is list else list(samples))
        except ContractError:
            frames.trim_traceback()
            raise

    def _batch(self, samples: list[Any]) -> Any:
        if not samples:
            raise ValueError("The batch is empty, so there is nothing to collate.")
        checker, sizes = self.contract.checker, [{}]  # type: ignore[var-annotated]
        if self._declares:
            sizes = self._check(samples, 1 if self._first_suffices else len(samples))
        assembly = Assembly(self._padding, sizes[0])
        node = checker.node if self._declares else nodes.ANYTHING
        batch = assembly.gather(node, samples, (), self._padding.fill)
        if assembly.disagreements or not assembly.uniform:
            if self._declares and self._first_suffices:
                self._check(samples, len(samples))
            if assembly.disagreements:
                self._disagree(assembly.disagreements, samples)
        if not self._counted:
            return batch
        return batch, {name: self._lengths(name, sizes) for name in self._counted}

    def _lengths(self, name: str, sizes: list[Sizes]) -> Any:
        lengths, most = [one.get(name, 0) for one in sizes], self._padding.pad.get(name)
        return stacker().stack(lengths if most is None else [min(n, most) for n in lengths])

    def _check(self, samples: list[Any], count: int) -> list[Sizes]:
        """The sizes of the first `count` samples."""
        checker = self.contract.checker
        fast, schedule = checker.fast, checker.schedule
        sizes: list[Any] = [fast(sample, NO_SIZES, schedule) for sample in samples[:count]]
        if None not in sizes:
            return sizes
        values = not settings.off and settings.values_every > 0
        sizes += [None] * (len(samples) - count)
        doubts: dict[int, Matcher] = {}
        for i, sample in enumerate(samples):
            if sizes[i] is None:
                sizes[i], matcher = self.contract.match(sample, values)
                if matcher.faults or matcher.skipped:
                    doubts[i] = matcher
        if doubts and not settings.off:
            self._object(doubts, samples)
        return sizes

    def _object(self, doubts: dict[int, Matcher], samples: list[Any]) -> None:
        origins = origins_of_batch(samples)
        bad = [i for i, matcher in doubts.items() if matcher.faults]
        if not bad or settings.mode != "raise":
            for i in doubts:
                # With an index, each place is warned of once, and not once for each sample.
                self.contract.checker.judge(
                    samples[i], NO_SIZES, ROOT, origins[i].title.__str__, index=origins[i].index or 0
                )
            return
        errors = [report.error_of(doubts[i], origins[i].title, origins[i].index) for i in bad]
        label, others = origins[bad[0]].label, len(samples) - len(bad)
        text = f"{errors[0]}\n\n"
        if len(bad) > 1:
            named = ", ".join(origins[i].label for i in bad[1:_MAX_NAMED])
            text += f"Also at fault: {named}{', ...' * (len(bad) > _MAX_NAMED)}. "
        if not others and len(bad) > 1:
            text += "No sample of this batch fits the spec: mend the dataset, or the spec."
        else:
            text += f"{others:,} of the {len(samples):,} in this batch fit the spec. "
            text += f"This sample is inconsistent with it: mend {label}."
        raise ContractError(text, [one for error in errors for one in error.violations])

    def _disagree(self, found: list[Disagreement], samples: list[Any]) -> None:
        """Mixed dtypes follow the mode. With any other disagreement there is no batch to give."""
        fatal = settings.mode == "raise" or any(one.what != "dtype" for one in found)
        if not fatal and settings.off:
            return
        error = disagreements.error_of(found, samples, origins_of_batch(samples))
        if fatal:
            raise error
        warned, places = self.contract.checker.declaration.warned, {v.path for v in error.violations}
        if not places <= warned:
            warned |= places
            frames.warn(ContractWarning(str(error)))
