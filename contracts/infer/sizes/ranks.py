"""Giving a drafted tensor its axes. A rank that varies takes a run of axes, or alternatives."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

from tensor_contracts.infer.code.symbols import Shaped, is_decided
from tensor_contracts.infer.recording.outlines import UNEVEN
from tensor_contracts.infer.sizes.drafts import AxisDraft, Draft, TensorDraft

_MAX_ALTERNATIVES = 3


class Ranks:
    """Serves the arguments of one function, and then its result, which may share their runs."""

    def __init__(self) -> None:
        self._symbols = (f"@{number}" for number in itertools.count())
        self._runs: dict[str, dict[int, tuple[int, ...]]] = {}

    def give_axes(self, draft: Draft, tensors: list[TensorDraft]) -> None:
        """`tensors` are all those that were drafted along with `draft`."""
        for part in draft.parts.values():
            self.give_axes(part, tensors)
        if draft.options:
            draft.options = self._options(draft.options[0], tensors)

    def _options(self, tensor: TensorDraft, tensors: list[TensorDraft]) -> list[TensorDraft]:
        ranks = sorted(_ranks(tensor))
        code = tensor.by_code
        is_squeezed = isinstance(code, Shaped) and code.is_squeezed and (code.sure or ranks[-1])
        if is_squeezed or any(one.kind == "unranked" for _, one in tensor.seen):
            return [self._with_axes(tensor, 0, "...")]
        if len(ranks) == 1:
            return [self._with_axes(tensor, ranks[0])]
        options = {
            rank: TensorDraft(tensor.path, [x for x in tensor.seen if len(x[1].sizes) == rank])
            for rank in ranks
        }
        kinds = {frozenset(one.name for _, one in option.seen) for option in options.values()}
        if len(kinds) == 1 and not tensor.is_in_each and (run := self._run_of(tensor, tensors)):
            return [self._with_axes(tensor, *run)]
        if len(ranks) > _MAX_ALTERNATIVES:
            return [self._with_axes(tensor, 0, "...")]
        return [self._with_axes(option, rank) for rank, option in options.items()]

    def _run_of(self, tensor: TensorDraft, tensors: list[TensorDraft]) -> tuple[int, str] | None:
        """How many axes follow the run, and its name; or `None` if alternatives say more."""
        least = min(_ranks(tensor))
        for name, runs in self._runs.items():
            for count in range(least + 1):
                if _share_a_run(runs, _runs(tensor, count)):
                    return count, name
        others = [one for one in tensors if one is not tensor and len(_ranks(one)) > 1]
        has_numbers = any(one.kind == "number" for _, one in tensor.seen)
        if not others and (tensor.is_result or has_numbers or "mask" in tensor.label):
            return None
        count = _trailing(tensor, others)
        name = f"*batch{len(self._runs) + 1}" if self._runs else "*batch"
        self._runs[name] = _runs(tensor, count)
        return count, name

    def _with_axes(self, tensor: TensorDraft, count: int, run: str = "") -> TensorDraft:
        tensor.run = run
        for at in range(-count, 0):
            sizes: dict[int, int] = {}
            for call, one in tensor.seen:
                sizes[call] = (
                    one.sizes[at] if sizes.get(call, one.sizes[at]) == one.sizes[at] else UNEVEN
                )
            tensor.axes.append(AxisDraft(next(self._symbols), tensor, sizes))
        if isinstance(shaped := tensor.by_code, Shaped):
            fits = len(shaped.axes) == count if shaped.has_rank and not run else not shaped.has_rank
            told = shaped.axes if fits else [x for x in shaped.axes[-1:] if is_decided(x)]
            for axis, size in zip(tensor.axes[::-1], told[::-1], strict=False):
                axis.by_code = size
        return tensor


def _ranks(tensor: TensorDraft) -> set[int]:
    return {len(one.sizes) for _, one in tensor.seen}


def _runs(tensor: TensorDraft, trailing: int) -> dict[int, tuple[int, ...]]:
    return {call: one.sizes[: len(one.sizes) - trailing] for call, one in tensor.seen}


def _share_a_run(ours: dict[int, tuple[int, ...]], theirs: dict[int, tuple[int, ...]]) -> bool:
    calls = ours.keys() & theirs.keys()
    return len({len(ours[call]) for call in calls}) > 1 and all(ours[x] == theirs[x] for x in calls)


def _trailing(tensor: TensorDraft, others: Iterable[TensorDraft]) -> int:
    """How many axes follow the run: one as a rule, or as many as let others share the run."""
    least = min(_ranks(tensor))

    def sharers(count: int) -> int:
        runs = _runs(tensor, count)
        return sum(
            any(_share_a_run(runs, _runs(one, n)) for n in range(min(_ranks(one)) + 1))
            for one in others
        )

    def looks_alike(count: int) -> bool:
        """Whether the axis that many from the end has sizes that all the ranks share."""
        by_rank = defaultdict(set)
        for _, one in tensor.seen:
            by_rank[len(one.sizes)].add(one.sizes[-count])
        return bool(set.intersection(*by_rank.values()))

    usual = min(least, 1)
    while usual < least == 3 and looks_alike(usual + 1):  # an image, or a batch of them
        usual += 1
    return max([usual, *range(least + 1)], key=sharers)
