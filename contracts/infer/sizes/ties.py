"""Which axes share a size. In order of strength, the grounds are:

1. The source passes one on as the other, or needs them to be equal.
2. They have varied together.
3. They never varied, and hold the same place in shapes that otherwise agree.

Each also needs the two to have been equal in every call.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from tensor_contracts.infer.code.symbols import Evidence, is_decided, is_free, is_read
from tensor_contracts.infer.sizes import roles
from tensor_contracts.infer.sizes.drafts import AxisDraft, TensorDraft
from tensor_contracts.infer.sizes.groups import Group, Groups
from tensor_contracts.spec.sizes import Size, names_in

_MAX_RANK = 6  # of shapes that are fitted into each other
_HAVE_A_PLACE = (*roles.LENGTHS, "heads", "h", "w")


def tie_by_code(groups: Groups, tensors: list[TensorDraft], evidence: Evidence) -> None:
    """Also gives a group the formula and the name that the source has for it."""
    groups.note_fitted(evidence.fitted)
    for named, name in evidence.names.items():
        if (group := groups.get(named)) is not None:
            group.name = group.name or name
    for pair in evidence.equalities:
        for ours, theirs in (pair, pair[::-1]):
            if (group := groups.get(ours)) is not None:
                _apply_equality(groups, group, theirs)
    by_size: dict[Size, AxisDraft] = {}
    for axis in (axis for tensor in tensors for axis in tensor.axes):
        group, size = groups.get(axis.symbol), axis.by_code
        if group is None or size is None:
            continue
        other = groups.get(size) or groups.get(by_size.setdefault(size, axis).symbol)
        if other not in (None, group) and other and group.agrees_with(other):
            if not _is_a_poor_guess(axis, group, other):
                groups.join(group, other)
                continue
        elif groups.get(size) is None:
            group.name = evidence.names.get(size, "")
            if groups.confirm(group, size):
                group.formula = size
                continue
            if is_decided(size) or is_free(size):
                group.is_decided, group.is_free = True, is_free(size)
                continue
        axis.by_code = None


def _apply_equality(groups: Groups, group: Group, size: Size) -> None:
    other = groups.get(size)
    if other is not None:
        if group.agrees_with(other) and group.constant != 1:  # which may only be broadcast
            groups.join(group, other)
    elif group.formula is None and groups.confirm(group, size):
        parts = [groups.get(name) for name in names_in(size) if not is_read(name)]
        if all(part is not None and part is not group and part.formula is None for part in parts):
            group.formula = size


def _is_a_poor_guess(axis: AxisDraft, group: Group, other: Group) -> bool:
    """Whether unknown code lay in between, and all that speaks for the tie is one number."""
    if not axis.is_guessed or group.varies:
        return False
    is_of_another_kind = axis.tensor.is_whole != other.axes[0].tensor.is_whole
    return group.constant == 1 or (is_of_another_kind and not axis.is_first)


def tie_by_variation(groups: Groups) -> None:
    for a, b in itertools.combinations(groups.all(), 2):
        first, second = groups.get(a.symbol), groups.get(b.symbol)
        assert first is not None and second is not None
        is_a_width = second.is_decided and second.role in roles.WIDTHS
        if second.formula is not None and second.is_of_results or is_a_width:
            continue
        if first.is_free or second.is_free or groups.are_fitted(first, second):
            continue
        is_batch = first.role == second.role == roles.BATCH
        if first.varies_with(second) and (is_batch or not _are_told_apart(first, second)):
            groups.join(first, second)


def _are_told_apart(a: Group, b: Group) -> bool:
    """By their names in the code, or as the height and the width of images that were square."""
    found = {axis.role for axis in (*a.axes, *b.axes)}
    return bool(a.name and b.name and a.name != b.name) or {"h", "w"} <= found


def tie_by_place(
    groups: Groups,
    tensors: list[TensorDraft],
    unbatched: Collection[TensorDraft],
    evidence: Evidence,
) -> None:
    """`unbatched` are the weights and tables among the tensors."""
    for a, b in itertools.combinations(
        [one for one in tensors if one.axes and not one.is_length], 2
    ):
        if a.path == b.path:
            continue
        for ours, theirs in _Shapes(groups, a, b).places(a in unbatched or b in unbatched):
            first, second = groups.get(ours.symbol), groups.get(theirs.symbol)
            if first and second and first.agrees_with(second):
                pairs = {(x.symbol, y.symbol) for x in first.axes for y in second.axes}
                are_apart = pairs & evidence.apart or groups.are_fitted(first, second)
                if not are_apart and _may_tie(first, second, ours, theirs):
                    groups.join(first, second)


def _may_tie(a: Group, b: Group, ours: AxisDraft, theirs: AxisDraft) -> bool:
    if ours.by_code is not None or theirs.by_code is not None:
        settled = theirs if theirs.by_code is not None else ours
        if not settled.is_first or settled is theirs:
            return False
    if a.is_decided or b.is_decided or _are_told_apart(a, b) or _share_a_tensor(a, b):
        return False
    # A bare result takes the place of either length, but must not bring two of them together.
    is_mapped = len(ours.tensor.axes) == len(theirs.tensor.axes) and not a.is_of_results
    named = [x for x in (*a.axes, *b.axes) if x.tensor.label != "return" or not is_mapped]
    found, pair = {x.role for x in named}, {x.role for x in (ours, theirs) if x in named}
    lengths = [{x.role for x in one.axes if x in named} & {*roles.LENGTHS} for one in (a, b)]
    are_other_lengths = all(lengths) and not set.intersection(*lengths)
    return not are_other_lengths and not (len(pair) > 1 and roles.SOURCE_WIDTH in found)


class _Shapes:
    """Two tensors, and the axes that hold the same place in them."""

    def __init__(self, groups: Groups, a: TensorDraft, b: TensorDraft) -> None:
        self._groups, self._a, self._b = groups, a, b

    def _agree(self, ours: AxisDraft, theirs: AxisDraft) -> bool:
        first, second = self._groups.get(ours.symbol), self._groups.get(theirs.symbol)
        return first is not None and second is not None and first.agrees_with(second)

    def _is_one(self, axis: AxisDraft) -> bool:
        return set(axis.sizes.values()) == {1}

    def _is_unmistakable(self, ours: AxisDraft, theirs: AxisDraft) -> bool:
        """Whether no other axis of the two tensors has that size."""
        pairs = itertools.product(self._a.axes, self._b.axes)
        return sum(self._agree(x, y) for x, y in pairs if x is ours or y is theirs) == 1

    def places(self, has_a_weight: bool) -> Iterator[tuple[AxisDraft, AxisDraft]]:
        a, b = self._a, self._b
        is_same_rank = len(a.axes) == len(b.axes) and bool(a.run) == bool(b.run)
        pairs = self._side_by_side() if is_same_rank else self._fitted()
        is_same_shape = is_same_rank and len(pairs) == len(a.axes)
        if a.is_in_each != b.is_in_each and not (is_same_shape or len(a.axes) > 2 < len(b.axes)):
            return
        if self._agree(a.axes[0], b.axes[0]) and a.axes[0].role == b.axes[0].role == roles.BATCH:
            both = itertools.product(a.axes, b.axes)
            alike = [(x, y) for x, y in both if x.role == y.role and x.role in _HAVE_A_PLACE]
            pairs = [(a.axes[0], b.axes[0]), *pairs, *alike]
        both = itertools.product(a.axes, b.axes)
        pairs += [(x, y) for x, y in both if x.role == y.role in ("h", "w") and not a.axes[3:]]
        if self._only_the_last_are_fixed():
            pairs.append((a.axes[-1], b.axes[-1]))
        for ours, theirs in pairs:
            is_batch = roles.BATCH in (ours.role, theirs.role)
            if self._is_one(ours) and (
                ours.is_first or not is_same_shape or a.is_whole != b.is_whole
            ):
                continue
            are_alike = ours.role == theirs.role or {ours.role, theirs.role} <= {*roles.WIDTHS}
            is_mapped = is_same_shape and b.is_result and a.is_whole == b.is_whole
            is_odd = has_a_weight or not (are_alike or is_mapped)
            if (has_a_weight and is_batch) or (is_odd and not self._is_unmistakable(ours, theirs)):
                continue
            yield ours, theirs

    def _only_the_last_are_fixed(self) -> bool:
        others = [*self._a.axes[:-1], *self._b.axes[:-1]]
        return bool(others) and all(len(set(axis.sizes.values())) > 1 for axis in others)

    def _side_by_side(self) -> list[tuple[AxisDraft, AxisDraft]]:
        pairs = list(zip(self._a.axes, self._b.axes, strict=True))
        agreed = [pair for pair in pairs if self._agree(*pair)]
        if len(agreed) >= len(pairs) - 1:
            return agreed
        return list(itertools.takewhile(lambda pair: self._agree(*pair), pairs))

    def _fitted(self) -> list[tuple[AxisDraft, AxisDraft]]:
        """The pairs, if the shorter shape is the longer with axes left out in just one way."""
        short, long = sorted([self._a.axes, self._b.axes], key=len)
        ways = [
            set(zip(short, chosen, strict=True))
            for chosen in itertools.combinations(long[:_MAX_RANK], len(short))
            if all(map(self._agree, short, chosen))
        ]
        sure = [
            pair for pair in itertools.product(short, long) if ways and all(pair in x for x in ways)
        ]
        return sure if short is self._a.axes else [(y, x) for x, y in sure]


def tie_by_broadcast(groups: Groups, tensors: list[TensorDraft], evidence: Evidence) -> None:
    """A first axis that is 1 wherever it is not the batch's size becomes `#b`."""
    firsts = [one.axes[0] for one in tensors if one.axes and one.axes[0].role == roles.BATCH]
    batches = list(dict.fromkeys(filter(None, (groups.get(axis.symbol) for axis in firsts))))
    batches = [one for one in batches if all(x.role not in roles.LENGTHS for x in one.axes)]
    given = [one for one in batches if not one.is_of_results and one.formula is None]
    if not given:
        return
    batch = max(given, key=lambda one: max(one.sizes.values(), default=2))
    combined = [set(map(groups.get, pair)) for pair in evidence.equalities]
    for group in batches:
        has_rank = all(len(axis.tensor.axes) > 1 for axis in group.axes)
        is_open = group.formula is None and not group.is_decided
        if is_open and has_rank and not _share_a_tensor(group, batch):
            pairs = {(size, batch.sizes.get(call, size)) for call, size in group.sizes.items()}
            has_met = any(a == b and (a > 1 or not batch.varies) for a, b in pairs)
            has_met = has_met or {group, batch} in combined
            if has_met and 1 in group.sizes.values() and all(a in (1, b) for a, b in pairs):
                group.broadcasts_to = batch


def _share_a_tensor(a: Group, b: Group) -> bool:
    return bool({axis.tensor for axis in a.axes} & {axis.tensor for axis in b.axes})
