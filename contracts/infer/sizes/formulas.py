"""Formulas that the record shows for a size: an attribute that it equals, or arithmetic."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator

from tensor_contracts.backends.size_attributes import is_of_an_inner_layer
from tensor_contracts.infer.code.symbols import EXACTLY, combine, is_read, substituted
from tensor_contracts.infer.sizes import roles
from tensor_contracts.infer.sizes.groups import Group, Groups
from tensor_contracts.spec.sizes import Operation, Size, leaves, names_in

_MAX_SYMBOLS = 3  # in a formula that is still easier to read than a name
_OF_A_WIDTH = re.compile(
    r"(?i)dim|width|feat|chan|hidden|emb|class|vocab|units|filters|label|action|latent|model"
    r"|(in|out|head)\w*_size|\.[dc]\}"
)
_OF_AN_OUTPUT = re.compile(r"(?i)out|units|filters|class|vocab|label")
_OF_HEADS = re.compile(r"(?i)heads?\}")
_OF_A_LIMIT = re.compile(r"(?i)max|min_|batch|block_size|context|ctx|position|len|step|epoch|seed")
_SHRINKS = re.compile(r"(?i)pool|conv|stride|down|interpolate|resize")


def read_attributes(groups: Groups, given_widths: Collection[Size]) -> None:
    """Give a size as `{self.width}` where that attribute, and no other, may be meant.

    `given_widths` are those of the outputs of layers, which say nothing of an argument.
    """
    for group in groups.all():
        if group.formula is not None or group.open_in or group.broadcasts_to or group.constant == 1:
            continue
        reads = [] if group.is_free else _own(groups.reads_equal_to(group.sizes))
        if group.varies:
            reads = [x for x in reads if group.is_of_results or not _OF_A_LIMIT.search(x)]
            is_input = not group.is_of_results
            reads.sort(key=lambda read: bool(_OF_AN_OUTPUT.search(read)) == is_input)
            group.formula = next(iter(reads), None)
        elif len({read.rpartition(".")[2] for read in reads}) == 1:
            is_given = reads[0] in given_widths and not group.is_of_results
            if not is_given and _may_be_meant(groups, group, reads[0]):
                group.formula = reads[0]


def _own(reads: list[str]) -> list[str]:
    return [read for read in reads if not is_of_an_inner_layer(read[1:-1])]


def _may_be_meant(groups: Groups, group: Group, read: str) -> bool:
    """Whether the name of the one attribute that has a size's number suits the axis."""
    alike = [one for one in groups.all() if one is not group and one.constant == group.constant]
    alike = [one for one in alike if one.formula != read]
    if "." not in read:  # an argument. One that is called dim may well be an axis
        return group.is_of_results and not alike and (group.constant or 0) > 3
    if _OF_HEADS.search(read) or group.role == "heads":
        return bool(_OF_HEADS.search(read)) and group.role == "heads"
    if not _OF_A_WIDTH.search(read) or _OF_A_LIMIT.search(read) or group.role not in roles.WIDTHS:
        return False
    is_output = bool(_OF_AN_OUTPUT.search(read))
    if is_output and not (group.is_of_results or group.role == roles.CLASSES):
        return False
    rivals = [one for one in alike if one.role in roles.WIDTHS and one.formula is None]
    return not [one for one in rivals if one.is_of_results or not is_output]


def find_arithmetic(groups: Groups, words: set[str]) -> None:
    """Give a size that has varied in terms of earlier ones, as `t-1` or `b*t`."""
    shrinks = any(map(_SHRINKS.search, words))
    earlier: list[Group] = []
    for group in groups.all():
        has_no_rule = group.is_uneven or group.broadcasts_to or group.is_free
        if group.formula is None and group.varies and not has_no_rule:
            found = (
                x for x in _candidates(groups, group, earlier, shrinks) if groups.confirm(group, x)
            )
            group.formula = next(found, None)
        is_plain = group.formula is None or all(map(is_read, names_in(group.formula)))
        if is_plain and not has_no_rule:
            earlier.append(group)


def _candidates(
    groups: Groups, group: Group, earlier: list[Group], shrinks: bool
) -> Iterator[Size]:
    usable = [one for one in earlier if group.sizes.keys() <= one.sizes.keys()]
    usable = [one for one in usable if not groups.are_fitted(group, one)]
    beside = {groups.get(x.symbol) for axis in group.axes for x in axis.tensor.axes}
    apart = [one for one in usable if one not in beside and one.constant != 1]
    for count in (2, 3):
        for factors in itertools.combinations(apart, count):
            if set.intersection(*({axis.tensor for axis in one.axes} for one in factors)):
                yield _product(factors)  # axes of one tensor that were merged
    for a, b in itertools.combinations(apart, 2):
        if a.role == b.role or {a.role, b.role} <= {*roles.LENGTHS, "n"}:
            yield combine("+", a.symbol, b.symbol)
    call, size = max(group.sizes.items(), key=lambda pair: pair[1])
    for other in apart:
        if other.role != group.role and {other.role, group.role} & {"h", "w"}:
            continue  # as the two may only be alike while the images are square
        theirs = other.sizes[call]
        if abs(size - theirs) == 1:
            yield combine("+" if size > theirs else "-", other.symbol, 1)
        if theirs and size % theirs == 0 and _is_in_the_code(groups, group, size // theirs):
            yield combine("*", size // theirs, other.symbol)
        if any(other.sizes[call] % 2 for call in group.sizes):  # which shows how it is rounded
            yield combine("//", other.symbol, 2)
            yield combine("//", combine("+", other.symbol, 1), 2)
        elif other.role in roles.WIDTHS and not shrinks and _is_in_the_code(groups, group, 2):
            yield combine(EXACTLY, other.symbol, 2)


def _product(factors: tuple[Group, ...]) -> Size:
    size: Size = 1
    for factor in factors:
        size = combine("*", size, factor.symbol)
    return size


def _is_in_the_code(groups: Groups, group: Group, factor: int) -> bool:
    """Whether a factor is small, and no attribute or argument that could be changed has it."""
    return factor in (2, 3) and not _own(groups.reads_equal_to(dict.fromkeys(group.sizes, factor)))


def make_readable(groups: Groups) -> None:
    """Write `2*d` to `d` for an even split, and give up formulas that say less than a name."""
    taken = {
        name
        for group in groups.all()
        if group.formula is not None and not group.is_of_results
        for name in names_in(group.formula)
    }
    for group in [one for one in groups.all() if one.formula is not None]:
        formula = group.formula
        assert formula is not None
        if isinstance(formula, Operation) and formula.operator == EXACTLY:
            whole = groups.get(formula.left)
            is_fixed = all(map(is_read, names_in(formula.right)))
            if whole is not None and is_fixed and whole.formula is None and not whole.name:
                whole.formula, group.formula = combine("*", formula.right, group.symbol), None
                continue
        symbols = list(map(str, leaves(expanded(groups, formula))))
        inner = [x for x in symbols if is_read(x) and is_of_an_inner_layer(x[1:-1])]
        if len(symbols) > _MAX_SYMBOLS or not taken.issuperset(inner):
            group.formula = None


def expanded(groups: Groups, size: Size, within: tuple[Group, ...] = ()) -> Size:
    """`size` in terms of reads, and of the first axes of groups that have no formula."""

    def expand(symbol: str) -> Size:
        group = groups.get(symbol)
        if group is None:
            return symbol
        if group.formula is None or group in within:
            return group.symbol
        return expanded(groups, group.formula, (*within, group))

    return substituted(size, expand)
