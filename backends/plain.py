"""Values of no framework: Python numbers, and any array that has a shape and a dtype."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tensor_contracts.backends.protocols.tensors import (
    CPU,
    Backend,
    Device,
    Facts,
    FastAccess,
    Unchecked,
)
from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.backends.value_tests import RULES, ValueTest

_DTYPES = ((bool, "bool"), (int, "int64"), (float, "float64"), (complex, "complex128"))


class Scalars(Backend):
    """A Python number has the dtype that a `DataLoader` gives it. The matcher may allow more."""

    name = "python"

    def describe(self, value: Any) -> Facts | None:
        dtype = next(name for kind, name in _DTYPES if isinstance(value, kind))
        return Facts(value, self, self.name, dtype, (), CPU)

    def fast_access(self, value: Any) -> FastAccess | None:
        return FastAccess(dtype=None, device=None)

    def has_property(self, value: Any, word: str) -> bool:
        return word != "requires_grad"

    def size_of(self, value: Any) -> Any:
        if isinstance(value, complex):
            return None
        return int(value) if isinstance(value, int) else float(value)

    def screen(self, tests: Sequence[tuple[Any, ValueTest]]) -> bool:
        return all(
            RULES[test.word].passes_between(value, value, test.numbers) for value, test in tests
        )

    def to_numpy(self, value: Any, dense: bool = False) -> Any:
        import numpy as np

        return np.asarray(value)


class Arrays(Backend):
    """Any other array: CuPy, Dask, pandas, HDF5, a `TensorSpec`."""

    name = "array"

    def describe(self, value: Any) -> Facts | None:
        if isinstance(value, type) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
            return None
        shape = tuple(
            operator.index(size) if hasattr(size, "__index__") else Unknown(self, "axis", value, i)
            for i, size in enumerate(value.shape)
        )
        dtype = str(getattr(value.dtype, "name", value.dtype)).rpartition(".")[2].lower()
        return Facts(value, self, type(value).__name__, dtype, shape, None)

    def device_of(self, value: Any) -> Device | None:
        if not isinstance(value, str):
            return None
        kind, _, number = value.lower().partition(":")
        return Device(kind, int(number) if number.isdecimal() else 0)

    def values_are(self, facts: Facts) -> str:
        if facts.framework == "Series" and facts.dtype.startswith(("float", "int", "uint", "bool")):
            return "here"
        raise Unchecked(f"there is no adapter that reads the values of a {facts.framework}")

    def to_numpy(self, value: Any, dense: bool = False) -> Any:
        if type(value).__name__ != "Series":
            raise Unchecked(
                f"there is no adapter that reads the values of a {type(value).__name__}"
            )
        return value.to_numpy()


scalars = Scalars()
arrays = Arrays()
