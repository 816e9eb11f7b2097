"""The parts of a value that a contract leaves out, though they hold tensors."""

from __future__ import annotations

import re
from collections.abc import Collection

from tensor_contracts.backends import registry
from tensor_contracts.infer.recording.outlines import OTHER, Outline

_OF_A_MODEL = re.compile(
    r"(?i)(^|_)(params|variables|grads|updates|opt_state|batch_stats|state_dict|checkpoint)$"
)


def why_left_out(name: str, value: Outline) -> str:
    """Why the value of the parameter, variable or key `name` is not declared; or else ""."""
    if value.parts and _OF_A_MODEL.search(name):
        return "its structure is that of a model"
    framework = registry.FRAMEWORKS.get(value.framework)
    is_a_pair = value.name == "uint" and value.sizes[-1:] == (2,)
    is_raw_key = is_a_pair and framework is not None and framework.has_raw_keys
    if is_raw_key or (value.kind == "tensor" and value.name == "key"):
        return "it is a random key, which has two forms"
    return ""


def pruned(name: str, value: Outline, models: Collection[Outline]) -> Outline:
    """`value` without such parts. `models` are the arguments that were left out."""
    if why_left_out(name, value) or (value.parts and value in models):
        return OTHER
    names = map(str, value.keys or [""] * len(value.parts))
    pairs = zip(names, value.parts, strict=True)
    return value._replace(parts=tuple([pruned(key, part, models) for key, part in pairs]))
