"""The specs in a function's annotations."""

from __future__ import annotations

import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from tensor_contracts.spec.structures import Spec, Written, any_of, written

_OPENS_A_SPEC = re.compile(r"\s*[\w.|]*\[")


class Annotated(NamedTuple):
    """By parameter, and under "return": the specs found, and why an annotation was not read."""

    forms: dict[str, Written]
    skipped: dict[str, str]


NO_ANNOTATIONS = Annotated({}, {})


def has_annotations(function: Callable[..., Any]) -> bool:
    return bool(getattr(inspect.unwrap(function), "__annotations__", None))


def read(function: Callable[..., Any], signature: inspect.Signature) -> Annotated:
    """The specs in the annotations of `function`, postponed ones included."""
    hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    hints["return"] = signature.return_annotation
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    found = Annotated({}, {})
    for name, hint in hints.items():
        try:
            hint = eval(hint, namespace) if isinstance(hint, str) else hint
        except (NameError, AttributeError) as error:
            found.skipped[name] = str(error)
        else:
            form = form_of(hint)
            if form is not None:
                found.forms[name] = form
    return found


def form_of(hint: Any) -> Written | None:
    """The spec in one annotation, if it holds any."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        for extra in args[1:]:
            if isinstance(extra, Spec) or (isinstance(extra, str) and _OPENS_A_SPEC.match(extra)):
                return written(extra)
    if origin in (typing.Union, types.UnionType):
        forms = ["None" if arg is type(None) else form_of(arg) for arg in args]
        if any(form not in (None, "None") for form in forms):
            return any_of(*(form or "..." for form in forms))
    return None
