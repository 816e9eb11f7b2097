"""Laying out a finding of `watch` as a report."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensor_contracts.enforce.errors import Violation
from tensor_contracts.enforce.report.record import Report, heading_for
from tensor_contracts.training.watch.finding import MAX_QUOTED, Finding, Mismatch
from tensor_contracts.training.watch.hints import shown

_MAX_ROWS = 12
_SILENCE = 'If this is meant, silence the check with ignore=["{0}"], or --ignore {0}.'


def report_of(finding: Finding, check: str) -> Report:
    layer = finding.layer
    title = layer.title
    title += "" if finding.step is None else f" at step {finding.step}"
    title += "" if finding.replica is None else f" on replica {finding.replica}"
    where = [f"  at {finding.line[:MAX_QUOTED]}"] if finding.line else []
    mismatches = finding.mismatches or [
        Mismatch("value", f"no finding of {check}", finding.sentence)
    ]
    return Report(
        heading_for(title),
        [finding.sentence, *where],
        [Violation(layer.name or layer.kind, *one) for one in mismatches],
        _table(finding.tensors, finding.at_fault),
        finding.hints,
        [] if finding.certain else [_SILENCE.format(check)],
    )


def _table(rows: Mapping[str, object], at_fault: Collection[str]) -> list[str]:
    chosen = sorted(rows, key=lambda name: name not in at_fault)[:_MAX_ROWS]
    width = max(map(len, chosen), default=0)
    lines = [
        f"  {'>' if name in at_fault else ' '} {name:{width}}  {shown(value)}"
        for name, value in rows.items()
        if name in chosen
    ]
    if len(rows) > len(chosen):
        lines.append(f"    ... and {len(rows) - len(chosen):,} more")
    return lines
