"""The open watch: it hands a probe's events to the checks, and delivers what those find."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tensor_contracts.backends.protocols.watch import (
    Event,
    Inspected,
    Inspecting,
    Listener,
    Measurement,
    Probe,
)
from tensor_contracts.enforce.errors import ContractWarning
from tensor_contracts.enforce.report.raising import raise_or_warn
from tensor_contracts.enforce.report.record import Report
from tensor_contracts.enforce.report.unchecked import warn_not_checked_once
from tensor_contracts.enforce.settings import settings
from tensor_contracts.training.watch.check import E, registered

# Importing from the package `checks` also registers every check in it.
from tensor_contracts.training.watch.checks.finite import Schedule
from tensor_contracts.training.watch.finding import Finding, WatchFinding
from tensor_contracts.training.watch.options import Options
from tensor_contracts.training.watch.report import report_of
from tensor_contracts.training.watch.running import whereabouts_in


class Dispatcher:
    """The `Listener` of one probe, and the `OpenWatch` of its checks."""

    def __init__(
        self,
        make_probe: Callable[[Listener], Probe],
        model_name: str,
        options: Options,
        findings: list[WatchFinding],
        warned: set[Hashable],
    ) -> None:
        """`findings` and `warned` are added to. They outlive this object."""
        self._model_name, self._options = model_name, options
        self._findings, self._warned = findings, warned
        self.is_failing = False  # the watch is being ended by an error
        self.wanted: dict[type, tuple[Callable[[Any], None], ...]] = {}
        self.finite = Schedule("finite" not in options.ignored)
        self.probe = make_probe(self)
        self.locate = functools.partial(whereabouts_in, self.probe)
        self._is_muted = False
        running = [x for x in registered() if x.always_runs or x.name not in options.ignored]
        self.checks = frozenset(check.name for check in running)
        for check in running:
            check(self).begin()

    @property
    def active(self) -> bool:
        return not settings.off

    @property
    def fatal(self) -> bool:
        return settings.mode == "raise"

    @property
    def defers(self) -> bool:
        return self._options.defers

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        was_muted, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = was_muted

    def subscribe(self, kind: type[E], handler: Callable[[E], None]) -> None:
        self.wanted[kind] = (*self.wanted.get(kind, ()), handler)

    def subscribe_in_inspections(self, kind: type[E], handler: Callable[[E], None]) -> None:
        self.subscribe(Inspecting, lambda _: self.subscribe(kind, handler))
        self.subscribe(Inspected, lambda _: self.unsubscribe(kind, handler))

    def unsubscribe(self, kind: type[E], handler: Callable[[E], None]) -> None:
        others = tuple(one for one in self.wanted.get(kind, ()) if one != handler)
        if others:
            self.wanted[kind] = others
        else:
            self.wanted.pop(kind, None)

    def emit(self, event: Event) -> None:
        for handler in self.wanted.get(type(event), ()):
            handler(event)

    def report(self, found: Measurement, step: int | None, replica: int | None = None) -> None:
        self.emit(dataclasses.replace(found, step=step, replica=replica))

    def deliver(self, check: str, finding: Finding) -> None:
        if self._is_muted:
            return
        if finding.named_as and finding.named_as not in self._options.ignored:
            check = finding.named_as
        elif finding.named_as and not finding.certain:
            return
        # The error that is ending the watch is not to be replaced by a suspicion.
        is_aside = (self.is_failing or finding.cause is not None) and not finding.certain
        is_raised = self.fatal and (finding.certain or self._options.strict) and not is_aside
        place = check, finding.topic, finding.layer.name, None if finding.certain else finding.line
        if place in self._warned and not is_raised:
            return
        report = report_of(finding, check)
        layer, step = finding.layer, finding.step or self.probe.current_step()
        found = WatchFinding(check, layer.name or layer.kind, step, finding.line, report.text())
        with contextlib.suppress(*[ContractWarning] if is_aside else []):
            self.announce(found, finding, report, place, is_raised)

    def announce(
        self, found: WatchFinding, finding: Finding, report: Report, place: Hashable, raises: bool
    ) -> None:
        """List a new finding, and raise its report or warn with it."""
        self._findings.append(found)
        mode = "raise" if raises else "warn"
        raise_or_warn(mode, lambda: report, [place], self._warned, finding.cause)

    def unchecked(self, what: str) -> None:
        if not self._is_muted:
            warn_not_checked_once(f"the watch of {self._model_name}", what, self._warned)
