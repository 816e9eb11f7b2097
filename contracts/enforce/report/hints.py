"""Hints: the usual mistake behind a violation, named only where the evidence fits it."""

from __future__ import annotations

from itertools import combinations

from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.match.places import Seen
from tensor_contracts.enforce.report import shape_hints, value_hints
from tensor_contracts.enforce.report.hint_case import MAX_ROWS_TRIED, Case
from tensor_contracts.spec.nodes import Required, TensorSpec

_MAX_VIOLATIONS_TRIED = 4
# For each kind of violation. The first rule that finds its evidence gives the hint.
_RULES = {
    "rank": (shape_hints.stray_axis, shape_hints.one_hot, shape_hints.missing_axis),
    "shape": (
        shape_hints.stray_axis_in_a_run,
        shape_hints.channels,
        shape_hints.swapped_axes,
        shape_hints.ragged_list,
        shape_hints.grown_batch,
    ),
    "dtype": (value_hints.numpy_float64,),
    "value": (
        value_hints.byte_range,
        value_hints.counted_from_one,
        value_hints.rounded_past_a_bound,
        value_hints.coarse_totals,
        value_hints.missing_logarithm,
        value_hints.blended_labels,
    ),
}


def hints_for(matcher: Matcher) -> list[str]:
    """At most one hint for each of the first few values at fault."""
    swapped = _swapped_arguments(matcher)
    if swapped:
        return [swapped]
    hints: dict[tuple[Seen, bool], str] = {}
    for violation in matcher.violations[:_MAX_VIOLATIONS_TRIED]:
        spec, facts = violation.seen.node, violation.seen.facts
        key = violation.seen, violation.kind in ("rank", "shape")
        if isinstance(spec, TensorSpec) and facts is not None and key not in hints:
            if spec.runs_at and key[1]:
                continue  # another shape would be cut elsewhere
            case = Case(matcher, violation, spec, facts)
            found = (rule(case) for rule in _RULES.get(violation.kind, ()))
            hints[key] = next(filter(None, found), "")
    return [hint for hint in dict.fromkeys(hints.values()) if hint]


def _swapped_arguments(matcher: Matcher) -> str | None:
    """A hint, if two arguments fail and the whole call would pass with them exchanged."""
    at_fault = {violation.seen for violation in matcher.violations}
    if len(matcher.seen) > MAX_ROWS_TRIED or all(f.kind == "value" for f in matcher.violations):
        return None
    rows = [
        seen
        for seen in matcher.seen
        if seen.facts and not seen.place.position and seen.place.owner is None
        if not isinstance(seen.node, Required)
    ]
    suspects = [seen for seen in rows if seen in at_fault and not seen.place.trail]
    for a, b in combinations(suspects, 2):
        if "return" not in (a.place.root, b.place.root) and a.place != b.place:
            trial = Matcher(matcher.declaration, matcher.bindings.reads, matcher.values_now, False)
            swap = {a: b, b: a}
            trial.run((str(x.place), x.declared, swap.get(x, x).value) for x in rows)
            if not trial.violations:
                return f"{a.place} and {b.place} each fit the other's spec. Are they swapped?"
    return None
