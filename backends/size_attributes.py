"""The attributes of a layer that may hold sizes, such as `width` and `fc.in_features`.

Only `__dict__` is read, so no property of the user's runs. No framework is imported.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Width(NamedTuple):
    """What an attribute of a stock layer means."""

    is_taken: bool  # whether it is a size of the input, and not of the output
    axis: Literal["last", "channels", "new"]  # a new axis comes after those of the input
    position: int  # among the arguments that the layer is made with


WIDTHS = {
    "in_features": Width(True, "last", 0),
    "nx": Width(True, "last", 1),
    "input_size": Width(True, "last", 0),
    "normalized_shape": Width(True, "last", 0),
    "in_channels": Width(True, "channels", 0),
    "num_channels": Width(True, "channels", 1),
    "num_features": Width(True, "channels", 0),
    "out_features": Width(False, "last", 1),
    "nf": Width(False, "last", 0),
    "units": Width(False, "last", 0),
    "out_channels": Width(False, "channels", 1),
    "filters": Width(False, "channels", 0),
    "embedding_dim": Width(False, "new", 1),
    "output_dim": Width(False, "new", 1),
}

_WIDTHS = frozenset(WIDTHS)
_SETTINGS = frozenset({"config", "cfg", "conf", "hparams", "args", "opt", "opts", "options"})
_CHILDREN = "_modules"  # where PyTorch keeps them
_MAX_IN_SEQUENCE = 16
_MAX_IN_TUPLE = 4

Sizes = list[tuple[str, int]]


def size_attributes(layer: Any, root: str) -> Sizes:
    """Each whole number of the layer and of its settings, and the widths of the layers in it.

    They come with their paths from `root`, as a spec would read them.
    """
    own = _attributes(layer)
    found: Sizes = []
    for name, value in own.items():
        if type(value) is int or type(value) is tuple:
            _add(found, root, name, value)
        elif name in _SETTINGS:
            reads_keys = isinstance(value, Mapping) and hasattr(type(value), "__getattr__")
            for key, setting in (value if reads_keys else _attributes(value)).items():
                _add(found, f"{root}.{name}", key, setting)
        elif callable(value) and _is_public(name):
            _add_widths(found, f"{root}.{name}", value)
    _add_sequence(found, root, own)
    for name, child in own.get(_CHILDREN, {}).items():
        if _is_public(name):
            _add_widths(found, f"{root}.{name}", child)
    return found


def is_of_an_inner_layer(path: str) -> bool:
    """Whether a path that `size_attributes` gave leads into a layer, as "self.fc.nx" does."""
    owner = path.rpartition(".")[0]
    return not owner.isidentifier() and owner.rpartition(".")[2] not in _SETTINGS and bool(owner)


def _attributes(value: Any) -> Mapping[str, Any]:
    try:
        attributes: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _is_public(name: Any) -> bool:
    return type(name) is str and name.isidentifier() and name[0] != "_"


def _add(found: Sizes, owner: str, name: Any, value: Any) -> None:
    if type(value) is int:
        if value > 0 and _is_public(name):
            found.append((f"{owner}.{name}", value))
    elif type(value) is tuple and len(value) <= _MAX_IN_TUPLE and _is_public(name):
        for at, size in enumerate(value):
            if type(size) is int and size > 0:
                found.append((f"{owner}.{name}[{at}]", size))


def _add_widths(found: Sizes, path: str, layer: Any, is_in_sequence: bool = False) -> None:
    own = _attributes(layer)
    for name in sorted(_WIDTHS.intersection(own)):
        _add(found, path, name, own[name])
    if not is_in_sequence:
        _add_sequence(found, path, own)


def _add_sequence(found: Sizes, path: str, own: Mapping[str, Any]) -> None:
    children = own.get(_CHILDREN)
    if children and "0" in children and len(children) <= _MAX_IN_SEQUENCE:
        for at, child in enumerate(children.values()):
            _add_widths(found, f"{path}[{at}]", child, True)
