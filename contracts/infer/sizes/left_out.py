"""The parts of a value that a contract leaves out, though they hold tensors."""

from __future__ import annotations

import re
from collections.abc import Collection

from tensor_contracts.infer.recording.outlines import OTHER, Outline

_OF_A_MODEL = re.compile(
    r"(?i)(^|_)(params|variables|grads|updates|opt_state|batch_stats|state_dict|checkpoint)$"
)


def why_left_out(name: str, value: Outline) -> str:
    """Why the value of the parameter, variable or key `name` is not declared; or else ""."""
    if value.parts and _OF_A_MODEL.search(name):
        return "its structure is that of a model"
    is_raw_key = value.framework == "jax" and value.name == "uint" and value.sizes[-1:] == (2,)
    if is_raw_key or (value.kind == "tensor" and value.name == "key"):
        return "it is a random key, of which JAX has two forms"
    return ""


def pruned(name: str, value: Outline, models: Collection[Outline]) -> Outline:
    """`value` without such parts. `models` are the arguments that were left out."""
    if why_left_out(name, value) or (value.parts and value in models):
        return OTHER
    names = map(str, value.keys or [""] * len(value.parts))
    pairs = zip(names, value.parts, strict=True)
    return value._replace(parts=tuple([pruned(key, part, models) for key, part in pairs]))
