"""Sparing value clauses a second read of each tensor, whose extremes the audit has anyway."""

from __future__ import annotations

import functools

from tensor_contracts.data.samples import SampleContract
from tensor_contracts.enforce.clauses.finite import Finite
from tensor_contracts.enforce.clauses.within import Within
from tensor_contracts.observe.layouts import Layout, Spans, paths_in
from tensor_contracts.spec import nodes
from tensor_contracts.spec.value_clauses import Clause

_FIXED = (nodes.TensorSpec, nodes.Items, nodes.Fields, nodes.Instance)


class PassedRanges:
    """For each tensor of one layout, the least and the greatest value that has passed the spec.

    It serves a spec whose clauses are `finite` and single fixed intervals, which whatever lies
    between two passing values passes too.
    """

    def __init__(self, spans: Spans) -> None:
        self._ends = [[span[0], span[1]] for span in spans if span is not None]

    def cover(self, spans: Spans) -> bool:
        for (low, high), span in zip(self._ends, spans, strict=True):
            if span is None or not (span[2] and low <= span[0] and span[1] <= high):
                return False
        return True

    def widen(self, spans: Spans) -> None:
        for ends, span in zip(self._ends, spans, strict=True):
            if span is not None:
                ends[:] = min(ends[0], span[0]), max(ends[1], span[1])


@functools.lru_cache(maxsize=64)
def ranges_decide(contract: SampleContract, layout: Layout) -> bool:
    """Whether each clause always meets the same tensor of `layout`, and allows one interval."""
    parts = list(nodes.descendants(contract.checker.node))
    clauses = [one for part in parts if isinstance(part, nodes.TensorSpec) for one in part.clauses]
    is_fixed = all(type(part) in _FIXED for part in parts)
    is_plain = all(_is_seen_whole(part) for _, part in paths_in(layout, ""))
    return is_fixed and is_plain and bool(clauses) and all(map(_is_one_interval, clauses))


def _is_seen_whole(part: Layout) -> bool:
    """A run shares one range among its items, and an object may have properties."""
    if part.tag == "items":
        return not part.keys
    return part.tag in ("tensor", "text", "none") or (part.tag, part.name) == ("fields", "mapping")


def _is_one_interval(clause: Clause) -> bool:
    if type(clause) is Within and len(clause.intervals) == 1:
        return all(type(bound) in (int, float) for bound in clause.bounds)
    return type(clause) is Finite
