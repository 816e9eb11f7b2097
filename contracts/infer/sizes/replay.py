"""Holding a proposed contract against the recorded calls, with the one matcher."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.match.reads import Unreadable
from tensor_contracts.infer.recording.calls import Call
from tensor_contracts.infer.recording.outlines import NONE, UNEVEN, Outline
from tensor_contracts.observe.layouts import NO_SIZE, Layout
from tensor_contracts.observe.stand_ins import stand_in
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.structures import Written

_DTYPES = {
    "float": "float32",
    "int": "int64",
    "uint": "uint16",
    "complex": "complex64",
    "": "other",
}
_NUMBERS = {"bool": False, "int": 0, "float": 0.0, "complex": 0j}
_ITEMS_TRIED = 4


def refused_calls(
    forms: Mapping[str, Written], returns: Written, calls: Sequence[Call], is_sample: bool
) -> list[Call]:
    """The calls that the contract would not pass. Of one that raised, only the arguments count."""
    parameters = {"self", *(name for call in calls for name in call.names)}
    try:
        declaration = Declaration("", forms, returns, parameters=parameters, sample=is_sample)
    except SpecError:
        return list(calls)
    return [call for call in calls if not _passes(declaration, call)]


def _passes(declaration: Declaration, call: Call) -> bool:
    numbers = dict(zip(call.paths, call.numbers, strict=True))
    reads = {
        read: numbers.get(str(read), Unreadable("it is missing")) for read in declaration.reads
    }
    given = dict(zip(call.names, call.arguments, strict=True))
    matcher = Matcher(declaration, reads, False, False)
    matcher.run(
        [(x, node, _stand_in(given.get(x, NONE), 0)) for x, node in declaration.nodes.items()]
    )
    if not call.raised:
        matcher.run([("return", declaration.returns, _stand_in(call.result, 0))])
    return not matcher.violations


def _stand_in(outline: Outline, position: int) -> Any:
    """A value with that outline. `position` is where it is in its collection, if it is in one."""
    if outline.kind in ("tensor", "unranked"):
        shape = [n if n >= 0 else position - n if n < UNEVEN else NO_SIZE for n in outline.sizes]
        dtype = _DTYPES.get(outline.name, outline.name)
        return stand_in(Layout("tensor", "array", dtype=dtype, rank=len(shape)), iter(shape))
    if outline.kind == "each":
        return _Collection(outline, position)
    parts = [_stand_in(part, position) for part in outline.parts]
    if outline.kind == "fields":
        return dict(zip(outline.keys, parts, strict=True))
    if outline.kind == "number":
        return _NUMBERS[outline.name]
    return parts if outline.kind == "items" else None if outline.kind == "none" else ""


class _Collection:
    """Has the recorded length, and gives a few items of each kind."""

    def __init__(self, outline: Outline, position: int) -> None:
        (length,) = outline.sizes
        self._length = length if length >= 0 else position - length
        self._kinds = outline.parts

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for kind in self._kinds:
            yield from (_stand_in(kind, position) for position in range(_ITEMS_TRIED))
