"""What the operands of an operation show about the NaN or the infinity that it made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tensor_contracts.backends.protocols.watch import Cause, Overflow

_BY_NAME: dict[str, Cause] = {
    **dict.fromkeys(("log", "log1p"), "logarithm"),
    **dict.fromkeys(("acos", "asin", "atanh"), "beyond one"),
    **dict.fromkeys(("exp", "exp2", "expm1"), "exponential"),
}
_finfo: Any = jnp.finfo
_POWERS = ("sqrt", "rsqrt", "pow", "integer_pow")
_MAY_OVERFLOW = {"add", "sub", "mul", "div", "square", "dot_general", "conv_general_dilated"}
_MAY_OVERFLOW |= {"reduce_sum", "convert_element_type", *_POWERS}


def cause_of(name: str, operands: Sequence[Any], bad: Any) -> Cause | None:
    """`operands` are NumPy arrays, and `bad` marks the elements of the result that are at fault."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    if not all(np.isfinite(one).all() for one in operands):  # those of a mask
        from_masks: dict[str, Cause] = {"mul": "mask times zero", "sub": "masked row"}
        return from_masks.get(name)
    if name == "div" and (by_zero := bad & (operands[1] == 0)).any():
        return "zero over zero" if (by_zero & (operands[0] == 0)).any() else "zero divisor"
    if name in _POWERS and (bad & (operands[0] == 0)).any():
        return "zero divisor"
    if name in _POWERS and name != "integer_pow" and (bad & (operands[0] < 0)).any():
        return "negative root"
    return "overflow" if name in _MAY_OVERFLOW else None


def overflow_of(name: str, operands: Sequence[Any], dtype: Any) -> Overflow:
    magnitudes = [float(np.abs(one).max()) for one in operands]
    if name == "div":
        magnitudes[1] = float(np.abs(operands[1]).min())
    return Overflow(tuple(magnitudes), np.dtype(dtype).name, float(_finfo(dtype).max))
