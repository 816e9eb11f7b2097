"""Operations that cut, pad, resize or select, so that a size may follow no rule.

A run seldom reaches both sides of a limit: `ids[:, :512]` looks like `ids` until a long text comes.
Such a size is free, and no record can tie it to another.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from tensor_contracts.infer.code.operations import Arguments
from tensor_contracts.infer.code.symbols import Evidence, Repeated, Shaped, combine, is_size
from tensor_contracts.spec.sizes import names_in

_RESIZES = re.compile(
    r"(?i)^(?!.*mask).*(pad|crop|truncat|resiz|resampl|interpolat|rot90|letterbox)"
)
_SELECTS = re.compile(
    r"(?i)nms|non_?max|unique|nonzero|argwhere|masked_select|boolean_mask|^compress$|^filter_"
)


def resizes(name: str) -> bool:
    """Whether a function or layer of that name changes lengths, heights or widths."""
    return bool(_RESIZES.search(name))


def selects(name: str) -> bool:
    """Whether the values decide how many rows a function of that name gives."""
    return bool(_SELECTS.search(name))


def resized(found: Evidence, name: str, x: Shaped, call: Arguments) -> Shaped:
    """What the function `name`, which `resizes`, gives."""
    for size in _sizes_in([*call.args, *call.keywords.values()]):
        found.fitted += [(target, x.axes[0]) for target in names_in(size) if x.axes]
    followed = _FOLLOWED.get(name)
    return (followed and followed(found, x, call)) or with_free_extent(found, x)


def with_free_extent(found: Evidence, x: Shaped) -> Shaped:
    """`x` with only its first axis, and the channels of a batch of images, as they were."""
    kept = {0, 3 if x.channels_last else 1} if len(x.axes) == 4 else {0} if x.axes[1:] else set()
    return replace(with_free_axes(found, x, kept), sure=False)


def with_free_axes(found: Evidence, x: Shaped, kept: Collection[int]) -> Shaped:
    """`x` with a free size on each axis but those that are `kept`."""
    found.resizes = True
    return x.with_axes(size if at in kept else found.free(size) for at, size in enumerate(x.axes))


def _sizes_in(values: list[Any]) -> list[Any]:
    nested = [size for value in values if isinstance(value, list) for size in _sizes_in(value)]
    return [*filter(is_size, values), *nested]


def _pad(found: Evidence, x: Shaped, call: Arguments) -> Shaped | None:
    """PyTorch lists the amounts from the last axis on. The others give a pair for each axis."""
    amounts = call.get(0, "pad", "pad_width", "paddings")
    if not isinstance(amounts, list) or not amounts:
        return None
    if all(isinstance(pair, list) and len(pair) == 2 for pair in amounts):
        pairs = amounts[::-1]
    elif x.channels_last or len(amounts) % 2:
        return None
    else:
        pairs = [amounts[at : at + 2] for at in range(0, len(amounts), 2)]
    axes = list(x.axes)
    for at, (before, after) in enumerate(pairs[: len(axes)], 1):
        is_told = is_size(before) and is_size(after)
        found.resizes |= not is_told
        axes[-at] = (
            combine("+", combine("+", axes[-at], before), after)
            if is_told
            else found.free(axes[-at])
        )
    return x.with_axes(axes)


def _interpolate(found: Evidence, x: Shaped, call: Arguments) -> Shaped | None:
    size, factor = call.get(0, "size"), call.get(1, "scale_factor")
    if is_size(factor):
        size = [combine("*", factor, one) for one in x.axes[2:]]
    if isinstance(size, list) and len(size) == len(x.axes) - 2 and all(map(is_size, size)):
        return x.with_axes([*x.axes[:2], *size])
    return None


def _resize(found: Evidence, x: Shaped, call: Arguments) -> Shaped | None:
    """Only numbers are followed, since libraries differ in the order of height and width."""
    size = call.get(0, "size")
    if x.channels_last and len(x.axes) > 2 and isinstance(size, list):
        if [type(one) for one in size] == [int, int]:
            return x.with_axes([*x.axes[:-3], *size, x.axes[-1]])
    return None


def top(found: Evidence, x: Shaped, call: Arguments) -> Repeated:
    """The values and the indices that `topk` gives."""
    axes, count = list(x.axes), call.get(0, "k")
    found.resizes |= not is_size(count)
    axes[x.index(call.axis(1, -1))] = count if is_size(count) else found.free()
    return Repeated(x.with_axes(axes))


_FOLLOWED: dict[str, Callable[[Evidence, Shaped, Arguments], Shaped | None]] = {
    "pad": _pad,
    "interpolate": _interpolate,
    "resize": _resize,
}
