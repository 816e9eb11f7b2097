"""The table of a recorded model's layers, as text and as HTML.

A contract has names of its own. In the table a name means one size in all the layers.
"""

from __future__ import annotations

import html
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensor_contracts.infer.proposal import Proposal
from tensor_contracts.infer.recording.outlines import OPEN
from tensor_contracts.infer.sizes import roles
from tensor_contracts.infer.sizes.drafts import AxisDraft, Draft
from tensor_contracts.infer.sizes.naming import usual_name

_HEADINGS = ("layer", "class", "takes", "gives", "calls")
_NOTHING = "No layer of the model ran. Code that is compiled, or was traced earlier, is not seen."
_CELL_WIDTH = 36
_LEFT = 'style="text-align: left"'


class Row(NamedTuple):
    name: str
    kind: str
    calls: int
    proposal: Proposal


class _Names:
    """Gives the same name to axes that have had the same sizes in the same role."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, frozenset[int]], str] = {}
        self._counts: Counter[str] = Counter()

    def of(self, axis: AxisDraft) -> str:
        sizes = frozenset(axis.sizes.values())
        if min(sizes) < OPEN or (sizes == {1} and axis.role != roles.BATCH):
            return "1" if sizes == {1} else "_"
        stem = roles.LENGTH if axis.role in roles.LENGTHS else usual_name(axis.role)
        alike = [name for (_, theirs), name in self._names.items() if theirs == sizes]
        if (stem, sizes) not in self._names:
            if len(alike) == 1 and len(sizes) > 1 and stem not in ("h", "w"):
                return alike[0]
            self._counts[stem] += 1
            number = self._counts[stem]
            self._names[stem, sizes] = stem if number == 1 else f"{stem}{number}"
        return self._names[stem, sizes]

    def show(self, draft: Draft) -> str:
        parts = {key: self.show(part) for key, part in draft.parts.items()}
        if draft.tag == "tensors":
            return " | ".join(
                one.text([self.of(axis) for axis in one.axes]) for one in draft.options
            )
        if not any(parts.values()):
            return ""
        if draft.tag == "fields":
            return "{" + ", ".join(f"{key}: {text}" for key, text in parts.items() if text) + "}"
        listed = ", ".join(text or "..." for text in parts.values())
        return f"({listed})" if draft.tag == "items" else f"[{listed}, ...]"

    def legend(self) -> str:
        return ", ".join(f"{name} = {_span(sizes)}" for (_, sizes), name in self._names.items())


def _span(sizes: frozenset[int]) -> str:
    known = sorted(sizes - {OPEN})
    if len(known) != len(sizes) or not known:
        return "any"
    return " or ".join(map(str, known)) if len(known) < 3 else f"{known[0]} to {known[-1]}"


def _cells(rows: Sequence[Row]) -> tuple[list[tuple[str, ...]], list[str]]:
    """The rows of the table, and the lines beneath it."""
    names, notes = _Names(), []
    cells: list[tuple[str, ...]] = []
    for name, kind, calls, proposal in rows:
        shown = {key: names.show(draft) for key, draft in proposal.drafts.items()}
        gives = shown.pop("return", "")
        taken = {key: text for key, text in shown.items() if text}
        takes = ", ".join(
            f"{key}: {text}" if len(taken) > 1 else text for key, text in taken.items()
        )
        cells.append((name or "(model)", kind, takes, gives, str(calls)))
        notes += [
            f"{cells[-1][0]} has no contract: {why}." for part, why in proposal.notes if not part
        ]
    return cells, [*filter(None, [names.legend()]), *notes]


def as_text(rows: Sequence[Row]) -> str:
    if not rows:
        return _NOTHING
    cells, notes = _cells(rows)
    table = [[_wrapped(cell) for cell in row] for row in (_HEADINGS, *cells)]
    widths = [max(len(x) for cell in column for x in cell) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(map(str.ljust, line, widths)).rstrip()
        for row in table
        for line in itertools.zip_longest(*row, fillvalue="")
    ]
    return "\n".join([*lines, "", *notes]).rstrip()


def _wrapped(cell: str) -> list[str]:
    """The lines of a cell, which is broken only after a comma."""
    first, *rest = re.split(r"(?<=,) ", cell)
    lines = [first]
    for part in rest:
        if len(lines[-1]) + len(part) < _CELL_WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(part)
    return lines


def as_html(rows: Sequence[Row]) -> str:
    if not rows:
        return f"<p>{_NOTHING}</p>"
    cells, notes = _cells(rows)
    head = "".join(f"<th {_LEFT}>{heading}</th>" for heading in _HEADINGS)
    body = "".join(
        "<tr>" + "".join(f"<td {_LEFT}><code>{html.escape(x)}</code></td>" for x in row) + "</tr>"
        for row in cells
    )
    beneath = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{beneath}"
