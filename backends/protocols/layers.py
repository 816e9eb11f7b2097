"""A layer of a watched model, as a probe describes it to the checks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Channels(NamedTuple):
    """What a layer that is built for one size on one axis wants of its input."""

    axis: int
    size: int
    rank: int | None = None  # with the batch axis; None if any rank will do


@dataclass(frozen=True, slots=True)
class Layer:
    """A layer, described in terms that every framework shares. The model itself has the name ""."""

    name: str
    kind: str
    inputs: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Any] = field(default_factory=dict)  # parameters, then buffers
    channels: Channels | None = None
    table_rows: int | None = None  # of an embedding
    in_train_mode: bool = True  # False only where the layer itself holds a mode

    @property
    def title(self) -> str:
        """How a report names it: `h.1.attn (Attention)`."""
        return f"{self.name} ({self.kind})" if self.name else self.kind
