"""Reading a report back from an error, of which only the text may be left.

Keras, loader workers and running graphs raise an error of their own that quotes ours, so the
report's data is lost on the way. This is the only file that parses the text of a report. The
TensorFlow adapter reads the numbers of its own `Assert`s.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensor_contracts.enforce.errors import Violation
from tensor_contracts.enforce.report.record import OPENING, Report, heading_for


def report_from(text: str, violations: Sequence[Violation]) -> Report:
    """The report that prints as `text`."""
    heading, *lines = text.split("\n")
    return Report(heading, lines, violations)


def is_report(text: str) -> bool:
    """Whether `text` is a report with nothing put before it."""
    return text.startswith(OPENING)


def quoted_summary(text: str) -> str | None:
    """The heading and the sentences of the last report that `text` quotes."""
    return text[text.rindex(OPENING) :].partition("\n\n")[0] if OPENING in text else None


def quoted_from_a_graph(text: str) -> str | None:
    """The last report of a running graph that `text` quotes. Such a report has one line."""
    lines: list[str] = re.findall(rf"{OPENING} in .*: .*", text)
    return lines[-1] if lines else None


def is_about_the_result(text: str, title: str) -> bool:
    """Whether `text` quotes a report on what the function called `title` returned."""
    heading = heading_for(title)
    return f"{heading}\nreturn" in text or f"{heading}: return" in text


def is_about_a_rank(text: str) -> bool:
    """Whether the report that `text` quotes says that a tensor has the wrong rank."""
    return " has rank " in text
