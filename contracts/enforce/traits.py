"""A tensor's framework, dtype and device against its spec."""

from __future__ import annotations

from typing import Any

from tensor_contracts.backends.lookup import backend_of, describe
from tensor_contracts.backends.protocol import Device, Facts, Unchecked
from tensor_contracts.enforce.reads import Unreadable
from tensor_contracts.spec import dtypes

FRAMEWORK_NOUNS = {
    "numpy": "a NumPy array",
    "torch": "a PyTorch tensor",
    "tensorflow": "a TensorFlow tensor",
    "jax": "a JAX array",
    "python": "a Python number",
}
_KINDS = {
    "bool": frozenset({"bool"}),
    "int64": dtypes.INTEGERS,
    "float64": dtypes.FLOATS,
    "complex128": dtypes.COMPLEX,
}


def dtypes_of(facts: Facts, sample: bool = False) -> frozenset[str]:
    """The dtypes that a value passes for: a Python number, outside a sample, for its whole kind."""
    if facts.framework == "python" and not sample:
        return _KINDS[facts.dtype]
    return frozenset({facts.dtype})


def dtype_referred_to(value: Any) -> tuple[str, frozenset[str]]:
    """The dtype that `x.dtype` means when `x` is `value`, and those that pass for it."""
    if isinstance(value, Unreadable):
        raise Unchecked(f"it cannot be read ({value.reason})")
    facts = describe(value)
    if facts is not None:
        return facts.dtype, dtypes_of(facts)
    name = backend_of(value).dtype_of(value)
    if name is None:
        raise Unchecked(f"this {value.__class__.__name__} has no dtype and no floating weights")
    return name, frozenset({name})


def has_dtype_of(facts: Facts, value: Any, sample: bool = False) -> bool:
    name, passing = dtype_referred_to(value)
    return bool(dtypes_of(facts, sample) & passing) or facts.backend.interchangeable(facts, name)


def known_device(facts: Facts) -> Device:
    if facts.device is None:
        raise Unchecked(f"the device of this {facts.framework} value is not known in a trace")
    return facts.device


def device_referred_to(value: Any) -> Device | None:
    """The device that `@x` means when `x` is `value`; `None` where any will do."""
    if isinstance(value, Unreadable):
        raise Unchecked(f"it cannot be read ({value.reason})")
    facts = describe(value)
    if facts is not None:
        return None if facts.framework == "python" else known_device(facts)
    device = backend_of(value).device_of(value)
    if device is None and value is not None:
        raise Unchecked(f"this {value.__class__.__name__} has no device and no weights")
    return device
