"""A spec whose structure and dtypes are settled, and whose axes wait for their names."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tensor_contracts.infer.code.other_paths import Path
from tensor_contracts.infer.code.symbols import Shaped, is_decided
from tensor_contracts.infer.recording.outlines import Outline
from tensor_contracts.spec.sizes import Size
from tensor_contracts.spec.structures import Written, any_of

Seen = list[tuple[int, Outline]]
"""The values that one place has held, each with the number of its call."""

_WHOLE = {"int", "uint", "uint8", "bool"}
_DTYPE_GROUPS = (
    ("integer", {"int", "uint", "uint8"}),
    ("real", {"int", "uint", "uint8", "float"}),
    ("inexact", {"float", "complex"}),
)


@dataclass(eq=False)
class AxisDraft:
    symbol: str
    tensor: TensorDraft
    sizes: dict[int, int]  # by call
    role: str = "n"
    by_code: Size | None = None  # of a result: what the source says that it is
    text: str = "_"

    @property
    def is_guessed(self) -> bool:
        """Whether it is a result's, and came by way of code that the reading could not follow."""
        is_followed = isinstance(self.tensor.by_code, Shaped) and self.tensor.by_code.sure
        is_plain = self.by_code is None or (
            isinstance(self.by_code, str) and not is_decided(self.by_code)
        )
        return self.tensor.is_result and is_plain and not is_followed

    @property
    def is_first(self) -> bool:
        return self.tensor.axes[0] is self and not self.tensor.run


@dataclass(eq=False)
class TensorDraft:
    """The tensors of one place that one spec is to take. `run` is what stands before `axes`."""

    path: Path
    seen: Seen
    by_code: Any = None
    run: str = ""
    axes: list[AxisDraft] = field(default_factory=list)

    @property
    def is_result(self) -> bool:
        return self.path[0] == "return"

    @property
    def label(self) -> str:
        """The name of its parameter, or its innermost key."""
        return next(key for key in reversed(self.path) if isinstance(key, str))

    @property
    def is_in_each(self) -> bool:
        return ... in self.path

    @property
    def is_length(self) -> bool:
        """Whether it is no tensor, and its one axis is the length of a collection."""
        return self.seen[0][1].kind == "each"

    @property
    def is_whole(self) -> bool:
        return all(one.name in _WHOLE for _, one in self.seen)

    def has_mark(self, mark: str) -> bool:
        return any(mark in one.marks for _, one in self.seen)

    def form(self) -> Written:
        return self.text([axis.text for axis in self.axes])

    def text(self, axes: list[str]) -> str:
        kinds = {one.name for _, one in self.seen}
        groups = (name for name, group in _DTYPE_GROUPS if len(kinds) > 1 and kinds <= group)
        dtype = "" if "" in kinds else next(groups, "|".join(sorted(kinds)))
        return f"{dtype}[{' '.join(filter(None, [self.run, *axes]))}]"


@dataclass(eq=False)
class Draft:
    """The spec of one place. `tag` is that of its written form, or "tensors", or "..."."""

    tag: str
    parts: dict[Hashable, Draft] = field(default_factory=dict)
    options: list[TensorDraft] = field(default_factory=list)  # or the length of an "each"
    may_be_none: bool = False

    def form(self, is_none_implied: bool = False) -> Written:
        forms = {key: part.form() for key, part in self.parts.items()}
        if self.tag == "tensors":
            form = any_of(*(option.form() for option in self.options))
        elif self.tag == "..." or all(one == "..." for one in forms.values()):
            return "..."
        elif self.tag == "fields":
            form = ("fields", *[(key, one) for key, one in forms.items() if one != "..."])
        elif self.tag == "each":
            length = self.options[0].axes[0].text
            form = ("each", forms[...], None if length == "_" else length)
        else:
            form = ("items", *forms.values())
        return any_of(form, "None") if self.may_be_none and not is_none_implied else form

    def tensors(self) -> list[TensorDraft]:
        return [*self.options, *(x for part in self.parts.values() for x in part.tensors())]

    def for_the_reader(self) -> Any:
        """The value that stands for this place while the source is read."""
        if self.tag == "tensors" and len(self.options) == 1:
            (one,) = self.options
            axes = tuple(axis.symbol for axis in one.axes)
            is_mask = any(outline.name == "bool" for _, outline in one.seen)
            is_last = one.has_mark("channels last")
            return Shaped(axes, True, one.is_whole, is_last, not one.run, is_mask)
        parts = {key: part.for_the_reader() for key, part in self.parts.items()}
        return {"fields": parts, "items": list(parts.values())}.get(self.tag)
