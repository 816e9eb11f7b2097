"""What counts as a container, and how to open one, without importing any library that has them.

This is the base of the one walker. It lies here so that the adapters and probes can use it too.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

Kind = Literal["tensor", "atom", "mapping", "sequence", "record", "object", "opaque"]
"""How a value is looked into.

tensor    a tensor of any framework, another array, an image or a number
atom      holds no data to check: `None`, text, a date, a function, a dtype, a model
mapping   parts by key: also a TensorDict, a pandas row or frame, a structured array
sequence  parts by position: also a named tuple, a set, an array of objects
record    parts by attribute, which its class declares: a dataclass or an attrs class
object    parts by attribute, from `__dict__` and `__slots__`
opaque    cannot be entered: an iterator, or an object whose state lies outside Python
"""

TEXT = (str, bytes, bytearray)
_FRAMEWORKS = frozenset({"numpy", "torch", "tensorflow", "keras", "tf_keras", "jax", "jaxlib"})
_ARRAY_PROTOCOLS = (
    *("__array__", "__array_interface__", "__array_priority__", "__array_namespace__"),
    *("__cuda_array_interface__", "__dlpack__", "__jax_array__"),
)
_ATOMS = (
    *(*TEXT, range, slice, type, enum.Enum, BaseException, functools.partial),
    *(types.NoneType, types.EllipsisType, types.ModuleType),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType),
)
_PACKAGES_OF_ATOMS = frozenset(
    {"datetime", "decimal", "fractions", "ipaddress", "logging", "pathlib", "re", "uuid"}
    | {"random", "threading", "_thread", "weakref", "zoneinfo"}
)
_ATOMS_BY_PACKAGE = {
    "torch": {"Module", "Optimizer", "Generator", "dtype", "device", "layout", "memory_format"},
    "tensorflow": {"Module", "DType", "TensorShape"},
    "keras": {"Operation", "BaseOptimizer"},
    "jaxlib": {"Device"},
    "numpy": {"dtype", "Generator", "RandomState", "ufunc"},
    "pandas": {"NAType", "Period", "Interval"},
}
_SOURCES_OF_DATA = {
    "torch": {"Dataset", "DataLoader"},
    "tensorflow": {"DatasetV2"},
    "datasets": {"Dataset", "IterableDataset"},
}


def kind_of(value: Any) -> Kind:
    """How `value` is looked into."""
    cls: type = type(value)
    kind = kind_of_type(cls)
    return _kind_of_array(value) if kind is None else kind


@functools.lru_cache(maxsize=1024)
def kind_of_type(cls: type) -> Kind | None:
    """The kind of all values of `cls`; `None` for NumPy's and pandas's, where the dtype decides."""
    bases = {(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__}
    packages = {package for package, _ in bases}
    if bases & {("numpy", "ndarray"), ("numpy", "void"), ("pandas", "Series")}:
        return None
    if issubclass(cls, (int, float, complex)) or bases & {("numpy", "generic"), ("PIL", "Image")}:
        return "tensor"
    if cls is object or issubclass(cls, _ATOMS) or _is_among(bases, _ATOMS_BY_PACKAGE):
        return "atom"
    if issubclass(cls, Mapping) or ("pandas", "DataFrame") in bases:
        return "mapping"
    if issubclass(cls, (tuple, list)):
        return "sequence"
    if hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__"):
        return "record"
    if hasattr(cls, "shape") and hasattr(cls, "dtype"):
        if packages & _FRAMEWORKS or any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS):
            return "tensor"
    if packages & _PACKAGES_OF_ATOMS:
        return "atom"
    if hasattr(cls, "__next__") or cls is memoryview or _is_among(bases, _SOURCES_OF_DATA):
        return "opaque"
    if any(map(_has_native_state, cls.__mro__)):
        return "sequence" if issubclass(cls, Collection) else "opaque"
    return "sequence" if issubclass(cls, Sequence) else "object"


def _is_among(bases: set[tuple[str, str]], classes: dict[str, set[str]]) -> bool:
    return any(name in classes.get(package, ()) for package, name in bases)


def _has_native_state(cls: type) -> bool:
    """Whether instances hold more than their `__dict__` and `__slots__` show."""
    shown = cls.__dictoffset__ or "__slots__" in vars(cls)
    return not shown and cls.__basicsize__ > object.__basicsize__


def _kind_of_array(array: Any) -> Kind:
    dtype = array.dtype
    if _is_series(array):
        if array.index.dtype.kind == "O":  # labels, as a row has; numbers or dates make a column
            return "mapping"
        return "sequence" if dtype.kind == "O" else "tensor"
    if dtype.names:
        return "mapping"
    if dtype.kind != "O":
        return "tensor"
    return "sequence" if array.ndim else "mapping"


def _is_series(array: Any) -> bool:
    return hasattr(type(array), "iloc")


def parts_of(container: Any, kind: Kind) -> Iterable[tuple[Hashable, Any]]:
    """The keys, positions or attribute names in a container of this `kind`, with the parts."""
    if kind == "sequence":
        return enumerate(container)
    if kind == "mapping":
        return items_of(container)
    if kind in ("record", "object"):
        return _attributes_of(container)
    raise ValueError(f"A value of the kind {kind!r} has no parts.")


def items_of(mapping: Any) -> Iterable[tuple[Hashable, Any]]:
    """The items of anything of the kind "mapping". A frame's columns come as NumPy arrays."""
    if isinstance(mapping, dict):
        return mapping.items()
    if isinstance(mapping, Mapping):
        # A TensorDict iterates over its rows, and its items() leaves text wrapped.
        return [(key, mapping[key]) for key in mapping.keys()]  # noqa: SIM118
    if hasattr(type(mapping), "columns"):
        return [(label, column.to_numpy()) for label, column in mapping.items()]
    if _is_series(mapping):
        return zip(mapping.index, mapping.to_numpy(), strict=True)
    return [(name, mapping[name]) for name in mapping.dtype.names or [()]]


def item_in_table(table: Any, key: Hashable) -> Any:
    """What `items_of` a pandas row or frame, or of a structured array, has at `key`, or `None`."""
    if hasattr(type(table), "columns"):
        return table[key].to_numpy() if key in table.columns else None
    if _is_series(table):
        return table.to_numpy()[table.index.get_loc(key)] if key in table.index else None
    return table[key] if key in (table.dtype.names or [()]) else None


def _attributes_of(record: Any) -> Iterable[tuple[Hashable, Any]]:
    cls: type = type(record)
    fields, slots = declared_attributes(cls)
    if fields:
        # __post_init__ may add more. Private ones tend to repeat the fields, as a tensorclass's do.
        added = [name for name in getattr(record, "__dict__", ()) if not name.startswith("_")]
        return [(name, getattr(record, name, None)) for name in dict.fromkeys([*fields, *added])]
    filled = [(name, getattr(record, name)) for name in slots if hasattr(record, name)]
    return [*filled, *(vars(record).items() if cls.__dictoffset__ else ())]


@functools.lru_cache(maxsize=1024)
def declared_attributes(cls: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The fields of a dataclass or attrs class, and the slots of any class."""
    fields = [one.name for one in getattr(cls, "__attrs_attrs__", ())]
    if dataclasses.is_dataclass(cls):
        fields = [one.name for one in dataclasses.fields(cls)]
    slots = [
        name
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    ]
    return tuple(fields), tuple(slots)
