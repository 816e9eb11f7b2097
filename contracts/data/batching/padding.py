"""The options of `tc.collate` that let sizes differ, checked against its spec."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from tensor_contracts.backends.unknown import OPERATORS
from tensor_contracts.data.sampler import whole_number
from tensor_contracts.spec import dtypes, nodes
from tensor_contracts.spec.errors import SpecError, did_you_mean
from tensor_contracts.spec.nodes import Axis, Node, TensorSpec
from tensor_contracts.spec.sizes import Operation, Size, names_in


class Padding:
    """`pad` has the length of each padded name, or `None` for the longest in the batch.

    `varying` has the `id` of each part of the spec that has a size that may differ between samples.
    `left` is whether the fill goes before the values.
    """

    def __init__(
        self, node: Node, pad: Any, ragged: Any, truncate: bool, fill: Any, side: Any
    ) -> None:
        self.axes = axes = _axes(node)
        given = pad.items() if isinstance(pad, Mapping) else ((n, None) for n in _words(pad, "pad"))
        self.pad = {
            _known(name, axes, "pad"): None if to is None else _length(to, name)
            for name, to in given
        }
        self.ragged = {_known(name, axes, "ragged") for name in _words(ragged, "ragged")}
        self.truncate, self.fill = truncate, fill
        for name in self.pad:
            if name in self.ragged:
                raise SpecError(f"{name} is in both pad and ragged. Choose one.")
            if any(axis.many or axis.broadcast for axis in axes[name]):
                raise SpecError(f"pad cannot take {name}, which the spec has with a * or a #.")
        if truncate and not any(self.pad.values()):
            raise SpecError("truncate needs a length to cut to, as in pad={'frames': 500}.")
        self.left = _is_left(side)
        if self.left and not self.pad:
            raise SpecError("side needs a size to pad, as in pad='t'.")
        _check_fill(fill, node, "fill")
        self._roles = {axis.size: self._role(axis.size) for each in axes.values() for axis in each}
        self.varying = {
            id(part)
            for part in nodes.descendants(node)
            if any(self.role(axis.size) for each in _axes(part).values() for axis in each)
        }

    def _role(self, size: Size | None) -> str | None:
        names = () if size is None else names_in(size)
        if not self.ragged.isdisjoint(names):
            return "ragged"
        return None if self.pad.keys().isdisjoint(names) else "pad"

    def role(self, size: Size | None) -> str | None:
        """For a size that may differ between samples, "pad" or "ragged"."""
        return self._roles.get(size)

    def length(self, size: Size, sizes: Mapping[str, Any]) -> int | None:
        """The fixed length that a padded size goes to. `sizes` are those of any one sample."""
        if isinstance(size, str):
            return self.pad[size] if size in self.pad else sizes.get(size)
        if not isinstance(size, Operation):
            return size if isinstance(size, int) else None
        left, right = self.length(size.left, sizes), self.length(size.right, sizes)
        return None if left is None or right is None else OPERATORS[size.operator](left, right)


def _is_left(side: Any) -> bool:
    word = side.strip().lower() if isinstance(side, str) else None
    if word not in ("left", "right"):
        raise SpecError(f"side is 'left' or 'right', not {side!r}.")
    return word == "left"


def _length(length: Any, name: str) -> int:
    try:
        return whole_number(length, f"pad[{name!r}]", 1)
    except ValueError as error:
        raise SpecError(f"{error} None pads to the longest.") from None


def _axes(node: Node) -> dict[str, list[Axis]]:
    found: dict[str, list[Axis]] = {}
    for part in nodes.descendants(node):
        axes = part.axes if isinstance(part, TensorSpec) else ()
        for axis in (Axis(part.length),) if isinstance(part, nodes.Each) else axes:
            for name in () if axis.size is None else names_in(axis.size):
                found.setdefault(name, []).append(axis)
    return found


def _words(names: Any, option: str) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str):
        return names.replace(",", " ").split() or [names]
    if not isinstance(names, Iterable):
        raise SpecError(f"{option} takes the names of sizes, such as 'frames', not {names!r}.")
    return list(names)


def _known(name: Any, axes: Mapping[str, Any], option: str) -> str:
    word = str(name).strip().lstrip("*#")
    for spelling in (word, f"?{word}"):
        if spelling in axes:
            return spelling
    if not axes:
        advice = " Name one in the spec, as in tc.collate('float32[frames 64]', pad='frames')."
    else:
        advice = did_you_mean(word, axes) or f" It has {', '.join(axes)}."
    raise SpecError(f"{option} names {name!r}, but the spec has no such size.{advice}")


def _check_fill(fill: Any, node: Node, where: str) -> None:
    if isinstance(fill, numbers.Number):
        return
    if not isinstance(fill, (Mapping, tuple, list)):
        raise SpecError(f"{where} must be a number, or mirror the sample, not be {fill!r}.")
    while isinstance(node, (nodes.Each, nodes.Either, nodes.Own, nodes.Both)):
        node = min(nodes.children(node), key=lambda child: isinstance(child, nodes.Instance))
    parts: dict[Hashable, Node] = {}
    if isinstance(node, nodes.Fields):
        parts = dict(node.fields)
    elif isinstance(node, nodes.Items):
        parts = dict(enumerate(node.items))
    in_order = isinstance(node, nodes.Items) and len(fill) == len(parts)
    if not (in_order or isinstance(fill, Mapping)):
        raise SpecError(f"{where} has {len(fill)} parts, which does not mirror {nodes.show(node)}.")
    for key, part in fill.items() if isinstance(fill, Mapping) else enumerate(fill):
        if key not in parts:
            near = did_you_mean(str(key), map(str, parts))
            raise SpecError(f"{where} has {key!r}, which {nodes.show(node)} has not.{near}")
        if part is not None:
            _check_fill(part, parts[key], f"{where}[{key!r}]")


def fill_at(fill: Any, key: Any) -> Any:
    """The fill of one part of a sample. A part that `fill` leaves out has 0."""
    if type(fill) is int or isinstance(fill, numbers.Number):
        return fill
    if isinstance(fill, Mapping):
        return fill.get(key) or 0
    return (fill[key] or 0) if isinstance(key, int) and key < len(fill) else 0


def holds(dtype: str, fill: Any) -> bool:
    """Whether `fill` stays the number it is in a tensor of `dtype`, rounding aside."""
    if isinstance(fill, complex):
        return dtype in dtypes.COMPLEX
    if dtype == "bool":
        return fill in (0, 1)
    if dtype not in dtypes.INTEGERS:
        return dtype != "float16" or not 65504 < abs(fill) < float("inf")
    bits = int(dtype.rpartition("t")[2])
    least = 0 if dtype in dtypes.UNSIGNED else -(2 ** (bits - 1))
    return bool(least <= fill < least + 2**bits and fill == int(fill))
