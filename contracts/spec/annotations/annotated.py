"""The specs among the extras of an `Annotated`."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from tensor_contracts.spec import dtypes, name_checks
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.nodes import Conditional, TensorSpec
from tensor_contracts.spec.sizes import Read, leaves
from tensor_contracts.spec.structures import Written, any_of, node_of

_OPENS_A_SPEC = re.compile(r"\s*(?:[\w.]+(?:\s*\|\s*[\w.]+)*)?\[")
_WORD_THEN_SHAPE = re.compile(r"\s*(?:\w+\.)*(\w+)(?:\s*\|\s*[\w.]+)*\s+\[")
_HAS_A_CONDITION = re.compile(r"\bif\b.*\belse\b", re.IGNORECASE | re.DOTALL)


def opens_a_spec(extra: object) -> bool:
    """Whether `extra` is meant as a spec, and is no note or other library's marker."""
    if not isinstance(extra, str):
        return False
    if "[" in extra and _HAS_A_CONDITION.search(extra):  # which may open with None or a bracket
        with contextlib.suppress(SpecError):
            return node_of(extra) is not None
    spaced = _WORD_THEN_SHAPE.match(extra)
    return bool(_OPENS_A_SPEC.match(extra) or (spaced and spaced[1].lower() in dtypes.SPELLINGS))


def is_surely_a_spec(extra: Any) -> bool:
    """Whether `extra` could be nothing else, whatever type it stands on."""
    with contextlib.suppress(SpecError):
        node = node_of(extra) if opens_a_spec(extra) else None
        if isinstance(node, Conditional):
            return True
        return isinstance(node, TensorSpec) and node.dtypes is not None
    return False


def roots_read(form: Written) -> set[str]:
    """The arguments that `form` reads."""
    found: list[Any] = [use.what for use in name_checks.uses_in(node_of(form))]
    return {leaf.root for what in found for leaf in leaves(what) if isinstance(leaf, Read)}


def together(theirs: Written, ours: Written) -> Written:
    """One form for several specs on one value.

    A spec that has only clauses is merged into the other, so that a report shows one row.
    """
    if not isinstance(theirs, str) and theirs[0] == "either":
        return any_of(*(o if o == "None" else together(o, ours) for o in theirs[1:]))
    if isinstance(theirs, str) and isinstance(ours, str) and ours.startswith("[...]"):
        with contextlib.suppress(SpecError):
            joined = theirs + ours.removeprefix("[...]")
            if isinstance(node_of(joined), TensorSpec):
                return joined
    return ("both", theirs, ours)
