"""From the journal of a run to the changes in each source file."""

from __future__ import annotations

import ast
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tensor_contracts.infer.code.definitions import Definition, definitions_in
from tensor_contracts.infer.proposal import Subject, propose
from tensor_contracts.infer.recording.calls import TOO_MANY_LAYOUTS
from tensor_contracts.infer.recording.instrumenting import DEFINED_OFTEN, HAS_A_CONTRACT
from tensor_contracts.infer.recording.journal import Journal
from tensor_contracts.infer.writing.editing import Addition, NotEditable, with_contracts
from tensor_contracts.infer.writing.files import Change, shown

NEVER_CALLED = "it was never called"
NO_TENSORS = "it took and gave no tensors"


@dataclass
class Plan:
    """`skipped` has, for each reason, the functions or the parts of them that it holds for."""

    changes: list[Change] = field(default_factory=list)
    count: int = 0  # of contracts
    skipped: dict[str, list[str]] = field(default_factory=dict)

    def skip(self, what: str, why: str) -> None:
        self.skipped.setdefault(why, []).append(what)


class Changed(Exception):
    """The files that the arguments name are no longer what the program ran."""


def plan_from(journal: Journal, style: str) -> Plan:
    sources = unchanged_sources(journal)
    plan = Plan()
    for path, source in sorted(sources.items()):
        additions = list(_additions(path, source, journal, plan))
        try:
            if additions:
                new = with_contracts(source, additions, style, _Neighbours(path).has)
                plan.changes.append(Change(path, source, new))
                plan.count += len(additions)
        except NotEditable as why:
            plan.skip(shown(path), str(why))
    return plan


def unchanged_sources(journal: Journal) -> dict[str, bytes]:
    """The text of each file that the program loaded. Raises `Changed`."""
    sources = {x: Path(x).read_bytes() if os.path.isfile(x) else b"" for x in journal.digests}
    changed = [
        x for x, text in sources.items() if journal.digests[x] != {hashlib.sha256(text).digest()}
    ]
    if changed:
        raise Changed(*map(shown, sorted(changed)))
    return sources


def _additions(path: str, source: bytes, journal: Journal, plan: Plan) -> Iterator[Addition]:
    for definition in definitions_in(ast.parse(source)):
        site = (path, definition.node.lineno)
        title = f"{definition.name} ({shown(path)}:{site[1]})"
        if not definition.may_be_recorded():
            continue
        if why := _why_skipped(definition, journal, path):
            if definition.node.name != "__init__" or why not in (NEVER_CALLED, NO_TENSORS):
                plan.skip(title, why)
            continue
        is_dataset = site in journal.datasets and definition.owner is not None
        subject = Subject(
            definition,
            definition.defaults_to_none(),
            [x.arg for x in (definition.node.args.vararg, definition.node.args.kwarg) if x],
            is_dataset=is_dataset,
            gives_batches=journal.datasets.get(site, False),
        )
        proposal = propose(subject, journal.logs[site].calls)
        for part, why in proposal.notes:
            plan.skip(f"{part} of {title}" if part else title, why)
        if not proposal.is_empty:
            yield Addition(definition, proposal, is_dataset)


def _why_skipped(definition: Definition, journal: Journal, path: str) -> str:
    site = (path, definition.node.lineno)
    if definition.has_contract() or journal.skipped.get(site) == HAS_A_CONTRACT:
        return HAS_A_CONTRACT
    if definition.why_not_wrapped():
        return definition.why_not_wrapped()
    if site not in journal.logs:
        return journal.skipped.get(site, NEVER_CALLED)
    log = journal.logs[site]
    if site not in journal.datasets and not any(call.has_tensors() for call in log.calls):
        return NO_TENSORS
    around = journal.logs.get((path, definition.outer.lineno)) if definition.outer else None
    if around is not None and any(call.has_tensors() for call in around.calls):
        return DEFINED_OFTEN
    if any(one.arg == "returns" for one in definition.node.args.kwonlyargs):
        return "it has a keyword called returns, which only an annotation can declare"
    return journal.skipped.get(site, TOO_MANY_LAYOUTS if log.is_incomplete else "")


class _Neighbours:
    """Tells which top-level packages belong to the project that a file is in."""

    def __init__(self, path: str) -> None:
        root = Path(path).parent
        while (root / "__init__.py").exists():
            root = root.parent
        self._folders = [
            x for x in (root, Path.cwd()) if x.name not in ("site-packages", "dist-packages")
        ]

    def has(self, package: str) -> bool:
        names = (package, f"{package}.py")
        return any((folder / name).exists() for folder in self._folders for name in names)
