"""A spec as a jaxtyping annotation, where jaxtyping can say it."""

from __future__ import annotations

import ast

from tensor_contracts.backends import registry
from tensor_contracts.infer.sizes.drafts import Draft, TensorDraft
from tensor_contracts.infer.writing.imports import Imports
from tensor_contracts.infer.writing.printing import literal

_DTYPES = {
    "float": "Float",
    "int": "Int",
    "uint": "UInt",
    "uint8": "UInt8",
    "integer": "Integer",
    "bool": "Bool",
    "complex": "Complex",
    "real": "Real",
    "inexact": "Inexact",
    "key": "Key",
}


def can_be_an_annotation(draft: Draft) -> bool:
    """Whether it is made of tensors and tuples alone, each tensor of one framework."""
    if draft.tag == "items":
        return all(map(can_be_an_annotation, draft.parts.values()))
    return draft.tag == "tensors" and all(map(_array_class, draft.options))


def annotation(draft: Draft, imports: Imports, may_be_none: bool = False) -> str:
    """Its source. The names that it uses are added to `imports`."""
    if draft.tag == "items":
        text = f"tuple[{', '.join(annotation(part, imports) for part in draft.parts.values())}]"
    else:
        text = " | ".join(_of_a_tensor(option, imports) for option in draft.options)
    return f"{text} | None" if may_be_none or draft.may_be_none else text


def _array_class(tensor: TensorDraft) -> str | None:
    frameworks = {one.framework for _, one in tensor.seen}
    record = registry.FRAMEWORKS.get(frameworks.pop()) if len(frameworks) == 1 else None
    is_plain = not any(one.kind != "tensor" or "unusual" in one.marks for _, one in tensor.seen)
    return record.tensor_classes[0] if record and record.tensor_classes and is_plain else None


def _of_a_tensor(tensor: TensorDraft, imports: Imports) -> str:
    dtype, _, shape = str(tensor.form()).partition("[")
    module, _, cls = str(_array_class(tensor)).rpartition(".")
    shape = shape.removesuffix("]")
    # A linter would look up the names in a string that is valid Python.
    shape = literal(f" {shape}" if _is_python(shape) else shape)
    group = imports.name_from("jaxtyping", _DTYPES.get(dtype, "Shaped"))
    return f"{group}[{imports.member(module, cls)}, {shape}]"


def _is_python(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return True
