"""Drafting the structure of a spec: tuples, dicts, collections and `None`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from tensor_contracts.infer.code.other_paths import Path
from tensor_contracts.infer.code.symbols import Repeated
from tensor_contracts.infer.recording.outlines import as_each
from tensor_contracts.infer.sizes.drafts import Draft, Seen, TensorDraft
from tensor_contracts.infer.sizes.ranks import Ranks

_MAX_TENSORS = 16  # in one argument; a larger spec is not worth reading


class Context(NamedTuple):
    """What the source says of the places, and whether they are those of a dataset's samples."""

    may_be_none: Collection[Path] = ()
    unpacked: Collection[str] = ()
    is_sample: bool = False


class Drafter:
    """Drafts the places of one function."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._ranks = Ranks()

    def draft_all(self, places: dict[str, Seen], by_code: Any = None) -> dict[str, Draft]:
        drafts = {name: self._draft((name,), seen, by_code) for name, seen in places.items()}
        drafts = {name: one for name, one in drafts.items() if len(one.tensors()) <= _MAX_TENSORS}
        tensors = [tensor for draft in drafts.values() for tensor in draft.tensors()]
        for draft in drafts.values():
            self._ranks.give_axes(draft, tensors)
        return drafts

    def _draft(self, path: Path, seen: Seen, by_code: Any, is_missing: bool = False) -> Draft:
        present = [(call, one) for call, one in seen if one.kind != "none"]
        kinds = {one.kind for _, one in present}
        is_wanted = self._context.is_sample or any(one.has_tensors() for _, one in present)
        if not (present and is_wanted):
            return Draft("...")
        if kinds <= {"tensor", "unranked", "number"}:
            draft = Draft("tensors", options=[TensorDraft(path, present, by_code)])
        elif kinds == {"fields"}:
            draft = self._fields(path, present, by_code)
        elif kinds <= {"items", "each"}:
            draft = self._sequence(path, present, by_code)
        else:
            return Draft("...")
        was_none = is_missing or len(present) < len(seen)
        draft.may_be_none = was_none or path in self._context.may_be_none
        return draft

    def _fields(self, path: Path, seen: Seen, by_code: Any) -> Draft:
        fields: dict[Hashable, Seen] = defaultdict(list)
        for call, one in seen:
            for key, part in zip(one.keys, one.parts, strict=True):
                fields[key].append((call, part))
        optional = {key for _, one in seen for key in one.marks}
        # A numbered key, such as "loss_2", may be one for each layer.
        optional |= {key for key in fields if any(map(str.isdigit, str(key)))}
        by_key = by_code if isinstance(by_code, dict) else {}
        parts = {
            key: self._draft(
                (*path, key), own, by_key.get(key), len(own) < len(seen) or key in optional
            )
            for key, own in fields.items()
        }
        return Draft("fields", parts)

    def _sequence(self, path: Path, seen: Seen, by_code: Any) -> Draft:
        count = len(seen[0][1].parts)
        is_written_out = isinstance(by_code, list) and len(by_code) == count
        if all(one.kind == "items" and len(one.parts) == count for _, one in seen):
            is_unpacked = len(path) == 1 and path[0] in self._context.unpacked
            if is_written_out or is_unpacked or self._has_roles(path, seen):
                codes = by_code if is_written_out else [getattr(by_code, "item", None)] * count
                parts: dict[Hashable, Draft] = {
                    at: self._draft((*path, at), [(c, x.parts[at]) for c, x in seen], codes[at])
                    for at in range(count)
                }
                return Draft("items", parts)
        seen = [(call, as_each(one.parts) if one.kind == "items" else one) for call, one in seen]
        if any(one.kind != "each" for _, one in seen):
            return Draft("...")
        items = [(call, part) for call, one in seen for part in one.parts]
        item = self._draft((*path, ...), items, by_code.item if type(by_code) is Repeated else None)
        return Draft("each", {...: item}, [TensorDraft(path, seen)])

    def _has_roles(self, path: Path, seen: Seen) -> bool:
        """Like items may be one for each layer, and then another model has more of them."""
        if any(len({part.without_sizes() for part in one.parts}) > 1 for _, one in seen):
            return True
        is_whole_value = len(path) == 1 and all(one.name == "tuple" for _, one in seen)
        differ = any(len(set(one.parts)) > 1 for _, one in seen)
        is_pair = differ and len(seen[0][1].parts) == 2
        return is_whole_value and (is_pair or self._context.is_sample)
