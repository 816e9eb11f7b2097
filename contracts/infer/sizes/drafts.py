"""A spec whose structure and dtypes are settled, and whose axes wait for their names."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensor_contracts.infer.code.other_paths import Path
from tensor_contracts.infer.code.symbols import Repeated, Shaped, is_decided
from tensor_contracts.infer.recording.outlines import UNEVEN, Outline, as_each
from tensor_contracts.spec.sizes import Size
from tensor_contracts.spec.structures import Written, any_of

Seen = list[tuple[int, Outline]]
"""The values that one place has held, each with the number of its call."""

_MAX_TENSORS = 16  # in one argument; a larger spec is not worth reading
_MAX_RANKS = 3  # that are listed as alternatives
_WHOLE = {"int", "uint", "uint8", "bool"}
_DTYPE_GROUPS = (
    ("integer", {"int", "uint", "uint8"}),
    ("real", {"int", "uint", "uint8", "float"}),
    ("inexact", {"float", "complex"}),
)


@dataclass(eq=False)
class AxisDraft:
    symbol: str
    tensor: TensorDraft
    sizes: dict[int, int]  # by call
    role: str = "n"
    by_code: Size | None = None  # of a result: what the source says that it is
    text: str = "_"

    @property
    def is_guessed(self) -> bool:
        """Whether it is a result's, and came by way of code that the reading could not follow."""
        is_followed = isinstance(self.tensor.by_code, Shaped) and self.tensor.by_code.sure
        is_plain = self.by_code is None or (
            isinstance(self.by_code, str) and not is_decided(self.by_code)
        )
        return self.tensor.is_result and is_plain and not is_followed

    @property
    def is_first(self) -> bool:
        return self.tensor.axes[0] is self and not self.tensor.run


@dataclass(eq=False)
class TensorDraft:
    """The tensors of one place that one spec is to take. `run` is what stands before `axes`."""

    path: Path
    seen: Seen
    by_code: Any = None
    run: str = ""
    axes: list[AxisDraft] = field(default_factory=list)

    @property
    def is_result(self) -> bool:
        return self.path[0] == "return"

    @property
    def is_in_each(self) -> bool:
        return ... in self.path

    @property
    def is_length(self) -> bool:
        """Whether it is no tensor, and its one axis is the length of a collection."""
        return self.seen[0][1].kind == "each"

    @property
    def is_whole(self) -> bool:
        return all(one.name in _WHOLE for _, one in self.seen)

    def has_mark(self, mark: str) -> bool:
        return any(mark in one.marks for _, one in self.seen)

    def form(self) -> Written:
        return self.text([axis.text for axis in self.axes])

    def text(self, axes: list[str]) -> str:
        kinds = {one.name for _, one in self.seen}
        groups = (name for name, group in _DTYPE_GROUPS if len(kinds) > 1 and kinds <= group)
        dtype = "" if "" in kinds else next(groups, "|".join(sorted(kinds)))
        return f"{dtype}[{' '.join(filter(None, [self.run, *axes]))}]"


@dataclass(eq=False)
class Draft:
    """The spec of one place. `tag` is that of its written form, or "tensors", or "..."."""

    tag: str
    parts: dict[Hashable, Draft] = field(default_factory=dict)
    options: list[TensorDraft] = field(default_factory=list)  # or the length of an "each"
    may_be_none: bool = False

    def form(self, is_none_implied: bool = False) -> Written:
        forms = {key: part.form() for key, part in self.parts.items()}
        if self.tag == "tensors":
            form = any_of(*(option.form() for option in self.options))
        elif self.tag == "..." or all(one == "..." for one in forms.values()):
            return "..."
        elif self.tag == "fields":
            form = ("fields", *[(key, one) for key, one in forms.items() if one != "..."])
        elif self.tag == "each":
            length = self.options[0].axes[0].text
            form = ("each", forms[...], None if length == "_" else length)
        else:
            form = ("items", *forms.values())
        return any_of(form, "None") if self.may_be_none and not is_none_implied else form

    def tensors(self) -> list[TensorDraft]:
        return [*self.options, *(x for part in self.parts.values() for x in part.tensors())]

    def for_the_reader(self) -> Any:
        """The value that stands for this place while the source is read."""
        if self.tag == "tensors" and len(self.options) == 1:
            (one,) = self.options
            axes = tuple(axis.symbol for axis in one.axes)
            return Shaped(axes, True, one.is_whole, one.has_mark("channels last"), not one.run)
        parts = {key: part.for_the_reader() for key, part in self.parts.items()}
        return {"fields": parts, "items": list(parts.values())}.get(self.tag)


class Context(NamedTuple):
    """What the source says of the places, and whether they are those of a dataset's samples."""

    may_be_none: Collection[Path] = ()
    unpacked: Collection[str] = ()
    is_sample: bool = False


class Drafter:
    """Drafts the places of one function."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._symbols = (f"@{number}" for number in itertools.count())
        self._runs: dict[str, dict[int, tuple[int, ...]]] = {}

    def draft_all(self, places: dict[str, Seen], by_code: Any = None) -> dict[str, Draft]:
        drafts = {name: self._draft((name,), seen, by_code) for name, seen in places.items()}
        drafts = {name: one for name, one in drafts.items() if len(one.tensors()) <= _MAX_TENSORS}
        tensors = [tensor for draft in drafts.values() for tensor in draft.tensors()]
        for draft in drafts.values():
            self._give_axes(draft, tensors)
        return drafts

    def _draft(self, path: Path, seen: Seen, by_code: Any, is_missing: bool = False) -> Draft:
        present = [(call, one) for call, one in seen if one.kind != "none"]
        kinds = {one.kind for _, one in present}
        is_wanted = self._context.is_sample or any(one.has_tensors() for _, one in present)
        if not (present and is_wanted):
            return Draft("...")
        if kinds <= {"tensor", "unranked", "number"}:
            draft = Draft("tensors", options=[TensorDraft(path, present, by_code)])
        elif kinds == {"fields"}:
            draft = self._fields(path, present, by_code)
        elif kinds <= {"items", "each"}:
            draft = self._sequence(path, present, by_code)
        else:
            return Draft("...")
        was_none = is_missing or len(present) < len(seen)
        draft.may_be_none = was_none or path in self._context.may_be_none
        return draft

    def _fields(self, path: Path, seen: Seen, by_code: Any) -> Draft:
        fields: dict[Hashable, Seen] = defaultdict(list)
        for call, one in seen:
            for key, part in zip(one.keys, one.parts, strict=True):
                fields[key].append((call, part))
        optional = {key for _, one in seen for key in one.marks}
        by_key = by_code if isinstance(by_code, dict) else {}
        parts = {
            key: self._draft(
                (*path, key), own, by_key.get(key), len(own) < len(seen) or key in optional
            )
            for key, own in fields.items()
        }
        return Draft("fields", parts)

    def _sequence(self, path: Path, seen: Seen, by_code: Any) -> Draft:
        count = len(seen[0][1].parts)
        is_written_out = isinstance(by_code, list) and len(by_code) == count
        if all(one.kind == "items" and len(one.parts) == count for _, one in seen):
            is_unpacked = len(path) == 1 and path[0] in self._context.unpacked
            if is_written_out or is_unpacked or self._has_roles(path, seen):
                codes = by_code if is_written_out else [getattr(by_code, "item", None)] * count
                parts: dict[Hashable, Draft] = {
                    at: self._draft((*path, at), [(c, x.parts[at]) for c, x in seen], codes[at])
                    for at in range(count)
                }
                return Draft("items", parts)
        seen = [(call, as_each(one.parts) if one.kind == "items" else one) for call, one in seen]
        if any(one.kind != "each" for _, one in seen):
            return Draft("...")
        items = [(call, part) for call, one in seen for part in one.parts]
        item = self._draft((*path, ...), items, by_code.item if type(by_code) is Repeated else None)
        return Draft("each", {...: item}, [TensorDraft(path, seen)])

    def _has_roles(self, path: Path, seen: Seen) -> bool:
        """Like items may be one for each layer, and then another model has more of them."""
        if any(len({part.without_sizes() for part in one.parts}) > 1 for _, one in seen):
            return True
        is_whole_value = len(path) == 1 and all(one.name == "tuple" for _, one in seen)
        differ = any(len(set(one.parts)) > 1 for _, one in seen)
        return is_whole_value and (differ or self._context.is_sample)

    def _give_axes(self, draft: Draft, tensors: list[TensorDraft]) -> None:
        for part in draft.parts.values():
            self._give_axes(part, tensors)
        if draft.options:
            draft.options = self._by_rank(draft.options[0], tensors)

    def _by_rank(self, tensor: TensorDraft, tensors: list[TensorDraft]) -> list[TensorDraft]:
        """`tensor` with its axes. If its rank varies, that takes a run of axes, or alternatives."""
        ranks = sorted(_ranks(tensor))
        if any(one.kind == "unranked" for _, one in tensor.seen):
            return [self._with_axes(tensor, 0, "...")]
        if len(ranks) == 1:
            return [self._with_axes(tensor, ranks[0])]
        options = [
            TensorDraft(tensor.path, [x for x in tensor.seen if len(x[1].sizes) == rank])
            for rank in ranks
        ]
        kinds = {frozenset(one.name for _, one in option.seen) for option in options}
        if len(kinds) == 1 and not tensor.is_in_each:
            for name, runs in self._runs.items():
                for count in range(ranks[0] + 1):
                    if _share_a_run(runs, _runs(tensor, count)):
                        return [self._with_axes(tensor, count, name)]
            others = [one for one in tensors if one is not tensor and len(_ranks(one)) > 1]
            if others or not any(
                len(one.seen[0][1].sizes) > 1 for one in tensors if one is not tensor
            ):
                count = _trailing(tensor, others)
                name = f"*batch{len(self._runs) + 1}" if self._runs else "*batch"
                self._runs[name] = _runs(tensor, count)
                return [
                    self._with_axes(
                        tensor, count, "..." if tensor.is_result and not others else name
                    )
                ]
        if len(ranks) > _MAX_RANKS:
            return [self._with_axes(tensor, 0, "...")]
        return [self._with_axes(one, rank) for one, rank in zip(options, ranks, strict=True)]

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
