"""A contract as Python source, laid out as Black and ruff would.

Whatever comes from the user's data, such as a key, is printed as a literal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensor_contracts.spec.structures import Written

LINE_LENGTH = 88
_INDENT = "    "


class Code(NamedTuple):
    """Text, or brackets around parts that may each go on a line of their own."""

    opening: str
    parts: Sequence[Code] = ()
    closing: str = ""

    def after(self, text: str) -> Code:
        return self._replace(opening=text + self.opening)

    def flat(self) -> str:
        is_one_tuple = len(self.parts) == 1 and self.opening[-2:] in ("(", "=(", " (")
        inner = ", ".join(part.flat() for part in self.parts)
        return f"{self.opening}{inner}{',' if is_one_tuple else ''}{self.closing}"

    def lines(self, width: int = LINE_LENGTH, end: str = "") -> list[str]:
        """Lines of at most `width` characters, where it can be broken to fit."""
        if not self.parts or len(self.flat() + end) <= width:
            return [self.flat() + end]
        inner = [line for part in self.parts for line in part.lines(width - len(_INDENT), ",")]
        return [self.opening, *(_INDENT + line for line in inner), self.closing + end]


def literal(value: object) -> str:
    text = repr(value)
    return f'"{text[1:-1]}"' if text[0] == "'" and not {'"', "'"} & set(text[1:-1]) else text


def spec_code(form: Written, package: str) -> Code:
    """`package` is the name under which `tensor_contracts` is imported."""
    if isinstance(form, str):
        return Code(form if form in ("...", "None") else literal(form))
    tag, *parts = form
    if tag == "items":
        return Code("(", [spec_code(part, package) for part in parts], ")")
    if tag == "fields":
        return Code(
            "{", [spec_code(x, package).after(f"{literal(key)}: ") for key, x in parts], "}"
        )
    if tag == "each":
        length = [] if parts[1] is None else [Code(f"length={literal(parts[1])}")]
        return Code(f"{package}.Each(", [spec_code(parts[0], package), *length], ")")
    if all(isinstance(part, str) for part in parts):
        return Code(literal(" | ".join(parts)))
    first = spec_code(parts[0], package)  # a structure, which can only be followed by None
    spec = first if parts[0][0] == "each" else Code(f"{package}.Spec(", [first], ")")
    return spec._replace(closing=f"{spec.closing} | None")


def contract_code(
    forms: Mapping[str, Written], returns: Written, positional: Sequence[str], package: str = "tc"
) -> Code:
    """The call of `tc.contract`. `positional` are the parameters that may go by position."""
    count = positional.index("returns") + 1 if "returns" in positional else 0
    parts = [spec_code(forms.get(name, "..."), package) for name in positional[:count]]
    named = {name: form for name, form in forms.items() if name not in positional[:count]}
    named |= {} if returns == "..." else {"returns": returns}
    parts += [spec_code(form, package).after(f"{name}=") for name, form in named.items()]
    return Code(f"{package}.contract(", parts, ")") if parts else Code(f"{package}.contract")


def dataset_code(form: Written, package: str) -> Code:
    return Code(f"{package}.dataset(", [spec_code(form, package)], ")")
