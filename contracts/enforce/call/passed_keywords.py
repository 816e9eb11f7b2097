"""Names that a contract uses for keywords that arrive through `**kwargs`.

Any name may be such a keyword, so a misspelt one would never be checked. A name that is one slip
away from a parameter is therefore refused, and one that is as near to a keyword of a call is
warned of.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tensor_contracts.enforce.call.parameters import MANY_POSITIONS, Parameters
from tensor_contracts.spec.errors import did_you_mean

_SHORTEST = 4  # x and y are one slip apart, and no slip of each other
_OPTIONS = ("returns", "device", "require")


class ArgumentNames:
    """Tells which names are arguments. `spelled_out` are those that the contract gives a spec."""

    def __init__(self, parameters: Parameters, spelled_out: Collection[str]) -> None:
        self.parameters, self._spelled_out = parameters, spelled_out

    def admit(self, name: str) -> bool:
        """Whether `name` is an argument. A keyword of `**kwargs` then becomes a parameter."""
        parameters = self.parameters
        if name not in parameters.slots:
            if parameters.rest is None or name in ("self", "cls") or self.meant_by(name):
                return False
            parameters.add_keyword(name)
        return True

    def meant_by(self, name: str) -> str | None:
        """The parameter or option that `name` seems to be a misspelling of."""
        code = getattr(inspect.unwrap(self.parameters.function), "__code__", None)
        if name in getattr(code, "co_consts", ()):  # as in kwargs.get("masks")
            return None
        known = [*self.parameters.signature.parameters, *_OPTIONS]
        return _slip_among(name, (one for one in known if one not in self._spelled_out))

    def advice(self, name: str) -> str:
        """For a name that is no argument, a sentence or two, with a leading space."""
        names, meant = list(self.parameters.signature.parameters), self.meant_by(name)
        if meant in names and self.parameters.rest is not None:
            return (
                f" Did you mean {meant}? If {name} does arrive through **{self.parameters.rest}, "
                f"name both in the contract, as with {meant}=..."
            )
        return did_you_mean(name, [*names, *_OPTIONS]) or f" It has: {', '.join(names) or 'none'}."


def doubts_about(
    parameters: Parameters,
    spelled_out: Collection[str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Iterator[str]:
    """Why a keyword that this call lacks may be in it all the same, under no name or another.

    `spelled_out` are the parameters that the contract gives a spec.
    """
    absent = [name for name in parameters.passed_on if name not in kwargs]
    others = [name for name in kwargs if name not in parameters.slots]
    for name in absent:
        if meant := _slip_among(name, others):
            yield f"the keyword {name}: the call passes {meant}. Is one of them misspelt?"
    for slot in parameters.written:
        is_free = slot.name not in spelled_out and parameters.defaults[slot.name] is None
        if is_free and parameters.pick(slot, args, kwargs) is not None:
            alike = [name for name in parameters.passed_on if _is_a_kind_of(name, slot.name)]
            if alike and set(alike) <= set(absent):
                yield (
                    f"the keyword {alike[0]}: the call passes {slot.name} instead. If that is the "
                    f"same value, give {slot.name} the spec too. If not, write {slot.name}=..."
                )
    spare = [slot for slot in parameters.written if slot.kind == MANY_POSITIONS]
    if spare and spare[0].position <= 1 and len(absent) == len(parameters.passed_on):
        takes_self = spare[0].position == 0 or parameters.written[0].name in ("self", "cls")
        if takes_self and args[spare[0].position :]:
            yield (
                f"the keyword {absent[0]}: the call passes values through *{spare[0].name}, where "
                "they have no names. Put the contract on the function that names them"
            )


def _is_a_kind_of(keyword: str, parameter: str) -> bool:
    """Whether `keyword` is to `parameter` as `input_ids` is to `inputs`."""
    return parameter.endswith("s") and keyword.startswith((f"{parameter[:-1]}_", f"{parameter}_"))


def _slip_among(name: str, known: Iterable[str]) -> str | None:
    return next((one for one in known if one != name and _is_a_slip(name, one)), None)


def _is_a_slip(name: str, other: str) -> bool:
    """Whether the two differ only in letter case, in one letter, or in the order of two."""
    a, b = name.lower(), other.lower()
    if max(len(a), len(b)) < _SHORTEST:
        return False
    words = [set(one.split("_")) for one in (a, b)]
    if a != b and max(map(len, words[0] ^ words[1]), default=0) == 1:  # as x_min and y_min
        return False
    start = len(os.path.commonprefix([a, b]))
    a, b = a[start:][::-1], b[start:][::-1]
    end = len(os.path.commonprefix([a, b]))
    a, b = a[end:], b[end:]
    if (a + b).isdecimal():  # as image1 and image2
        return False
    return max(len(a), len(b)) <= 1 or (len(a) == 2 and a == b[::-1])
