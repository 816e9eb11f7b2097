"""Reading `{self.dim}`, `x.dtype`, `@x` and the flags of conditions from a call's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.registry import backend_of, describe
from tensor_contracts.backends.unknown import Unknown, apply
from tensor_contracts.spec.conditions import ABSENCE, TRUTH
from tensor_contracts.spec.dtypes import GROUPS
from tensor_contracts.spec.sizes import Read, Step


class Unreadable(NamedTuple):
    """What a read gives when it fails. That is a violation only where the size is needed."""

    reason: str


class Undecided(NamedTuple):
    """A flag whose truth neither this call nor a graph can tell."""

    reason: str


class TracedModule(NamedTuple):
    """A module under `torch.compile`, with the traced tensor that has its dtype or device."""

    module: Any
    anchor: Any


def follow(value: Any, step: Step) -> Any:
    """One step into `value`. `torch.compile` traces this."""
    kind, key = step
    if value is None:
        return None
    if kind == "len":
        return len(value)
    return getattr(value, str(key)) if kind == "attribute" else value[key]


def read_all(reads: Iterable[Read], arguments: Mapping[str, Any]) -> dict[Read, Any]:
    """The value at the end of each read."""
    found = {}
    for read in reads:
        try:
            value = arguments[read.root]
            for step in read.steps:
                value = _follow_in_graph(value, step)
        except Exception as error:
            if is_device_error(error):
                raise
            value = Unreadable(f"{type(error).__name__}: {str(error)[:100]}")
        found[read] = as_read(read, value)
    return found


def _follow_in_graph(value: Any, step: Step) -> Any:
    # In a TensorFlow graph x.shape[0] is None and len(x) fails, where the graph itself can tell.
    if step in (("attribute", "shape"), ("len", 0)) and backend_of(value).hides_unknown_sizes:
        facts = describe(value)
        if facts is not None and facts.shape is not None:
            return facts.shape[0] if step[0] == "len" else facts.shape
        if facts is not None:
            return (
                Unknown(facts.backend, "axis", value, 0) if step[0] == "len" else _Unranked(value)
            )
    return follow(value, step)


class _Unranked(NamedTuple):
    tensor: Any

    def __getitem__(self, axis: Any) -> Any:
        return Unknown(backend_of(self.tensor), "axis", self.tensor, axis)


def as_read(read: Read, value: Any) -> Any:
    """`value` as the matcher wants it: a size, a tuple of sizes, a truth, or the object itself."""
    if read.use == TRUTH:
        return as_truth(value)
    if read.use == ABSENCE and not isinstance(value, Unreadable):
        return value is None
    if read.use in ("dtype", "device") or value is None or isinstance(value, Unreadable):
        return value
    return as_sizes(value) if read.use == "sizes" else as_size(value)


def as_truth(value: Any) -> Any:
    """What `if value` would find: a bool, or an `Unknown`; else `Undecided` or `Unreadable`."""
    if isinstance(value, (bool, Unreadable)):
        return value
    if isinstance(value, Unknown):  # a size, as in `if x.shape[0]`
        return apply("!=", value, 0)
    facts = None
    try:
        facts = describe(value)
        if facts is None or facts.framework == "python":
            return bool(value)
        if (where := facts.backend.values_are(facts)) == "here":
            return bool(value)
        if where == "absent":
            return Undecided("its flag is a tensor that has no values")
        if facts.shape not in ((), None) or facts.dtype not in ("bool", *GROUPS["real"]):
            return Undecided("its flag is a traced tensor, and no single number")
        return apply("!=", facts.backend.size_of(value), 0)
    except Unchecked as why:
        return Undecided(str(why))
    except Exception as error:
        if is_device_error(error):
            raise
        raised = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"
        if facts is not None and facts.shape == ():  # as under vmap, where each sample has its own
            return Undecided(f"its flag is a tensor that has no one truth here ({raised})")
        return Unreadable(raised)


def as_size(value: Any) -> Any:
    """A number or an `Unknown`; `None` if it has no value here; else `Unreadable`."""
    if type(value) is int or value is None or isinstance(value, Unknown):
        return value
    try:
        size = backend_of(value).size_of(value)
    except Unchecked:
        return None
    if isinstance(size, (int, float, Unknown)):
        return size
    return Unreadable(f"it is a {value.__class__.__name__}, not a number")


def as_sizes(value: Any) -> Any:
    """A tuple of sizes, in which `None` is any; else `Unreadable`."""
    if isinstance(value, _Unranked):
        return Unknown(backend_of(value.tensor), "axes", value.tensor, 0, None)
    if isinstance(value, (int, Unknown)):
        return value if isinstance(value, Unknown) else (value,)
    try:
        sizes = tuple(as_size(size) for size in value)
    except (TypeError, ValueError):
        return Unreadable(f"it is a {value.__class__.__name__}, not a shape")
    return next((size for size in sizes if isinstance(size, Unreadable)), sizes)
