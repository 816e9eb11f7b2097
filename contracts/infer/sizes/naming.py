"""Giving each axis its text: a name, or a formula."""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Iterator

from tensor_contracts.infer.code.symbols import EXACTLY
from tensor_contracts.infer.sizes import roles
from tensor_contracts.infer.sizes.formulas import expanded
from tensor_contracts.infer.sizes.groups import Group, Groups
from tensor_contracts.spec.sizes import Operation, Size, names_in, show_size

_RESERVED = {"none", "min", "max", "inf", "infinity", "nan", "len"}
_CHOICES = {
    roles.BATCH: ("b", "n", "m"),
    roles.LENGTH: ("t", "s"),
    roles.KEY_LENGTH: ("s",),
    roles.COUNT: ("n", "m"),
    roles.SOURCE_WIDTH: ("d", "d_source"),
    "n": ("n", "m", "k"),
}


def usual_name(role: str) -> str:
    return _CHOICES.get(role, (role,))[0]


def name_axes(groups: Groups) -> None:
    """Set the `text` of each axis."""
    formulas = {x: expanded(groups, x.symbol) for x in groups.all() if x.formula is not None}
    used = {name for formula in formulas.values() for name in names_in(formula)}
    plain = [x for x in groups.all() if x.formula is None and x.broadcasts_to is None]
    names: dict[str, str] = {}
    for group in sorted(plain, key=lambda one: not _is_a_name(one.name)):
        is_alone = len(group.axes) == 1 and group.symbol not in used
        if not (is_alone and _says_nothing(group)):
            taken = {name.lstrip("?") for name in names.values()}
            name = next(one for one in _choices(group) if one not in taken)
            is_per_item = all(axis.tensor.is_in_each for axis in group.axes)
            names[group.symbol] = f"?{name}" if is_per_item else name
    for group in groups.all():
        if group.broadcasts_to is not None:
            text = f"#{names.get(group.broadcasts_to.symbol, '')}".rstrip("#") or "_"
        elif group in formulas:
            parts = [names.get(x) for x in names_in(formulas[group]) if groups.get(x)]
            text = show_size(_in_names(formulas[group], names)) if all(parts) else "_"
        else:
            text = names.get(group.symbol, "_")
        for axis in group.axes:
            axis.text = text if axis.tensor.is_in_each or "?" not in text else "_"


def _is_a_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name.lower() not in _RESERVED


def _says_nothing(group: Group) -> bool:
    """Whether a name would mislead, as on the axis of a mask that is only there to broadcast."""
    is_filler = group.constant == 1 and group.role not in (*roles.WIDTHS, roles.BATCH)
    return group.role == roles.COUNT or (is_filler and not group.name)


def _choices(group: Group) -> Iterator[str]:
    role = next((x.role for x in group.axes if x.role != roles.COUNT), group.role)
    is_lone_row = role == roles.BATCH and all(len(axis.tensor.axes) == 1 for axis in group.axes)
    usual = ("n", "m") if is_lone_row and len(group.axes) == 1 else _CHOICES.get(role, (role,))
    first = group.name if _is_a_name(group.name) else usual[0]
    yield first
    yield from [f"{first}_out"] if group.is_of_results and role != roles.BATCH else []
    yield from usual
    yield from (f"{first}{number}" for number in itertools.count(2))


def _in_names(size: Size, names: dict[str, str]) -> Size:
    if isinstance(size, Operation):
        operator = "//" if size.operator == EXACTLY else size.operator
        return Operation(operator, _in_names(size.left, names), _in_names(size.right, names))
    return names.get(size, size) if isinstance(size, str) else size
