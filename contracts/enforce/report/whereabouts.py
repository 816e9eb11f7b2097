"""Saying in which layer, and at which step, a contract failed while a watch was open.

A contract knows its function, but not which of a model's many instances is running it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

from tensor_contracts.backends.call_context import building_graph
from tensor_contracts.enforce.report.record import Report


class Whereabouts(NamedTuple):
    layer: str | None  # None outside the model's layers
    step: int | None


locators: weakref.WeakKeyDictionary[Callable[[], Whereabouts | None], None]
locators = weakref.WeakKeyDictionary()
"""One for each open watch, in order. A watch that is abandoned must not be kept alive by this."""


def _whereabouts() -> Whereabouts | None:
    known = [found for locate in reversed(list(locators)) if (found := locate())]
    return next((one for one in known if one.layer), known[0] if known else None)


def located(report: Report) -> Report:
    """`report`, with a sentence on the layer and the step if a watch knows them."""
    found = _whereabouts()
    return report if found is None else placed(report, found)


def placed(report: Report, where: Whereabouts) -> Report:
    """`report`, with a sentence on as much as is known of the layer and the step."""
    parts = [f"in {where.layer}"] if where.layer else []
    parts += [] if where.step is None else [f"at step {where.step}"]
    sentences = [f"This was {', '.join(parts)}."] if parts else []
    return report._replace(sentences=[*report.sentences, *sentences])


def running_layer() -> str | None:
    """The layer of a watched model that the caller is in."""
    found = _whereabouts() if locators else None
    return found.layer if found else None


def layer_in_a_graph() -> tuple[str, ...]:
    """The end of a message that is being traced into a graph, which will serve many steps."""
    layer = running_layer() if building_graph() else None
    return (f" This was in {layer}.",) if layer else ()
