"""What the callbacks for Lightning and for Transformers share: their options and their watch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensor_contracts.backends.torch.watch.probe import TorchProbe
from tensor_contracts.training.watch import watch
from tensor_contracts.training.watch.finding import WatchFinding
from tensor_contracts.training.watch.options import options_of


class TorchCallback:
    def __init__(
        self,
        *,
        finite: bool = True,
        batch: bool = True,
        devices: bool = True,
        ignore: str | Iterable[str] = (),
        strict: bool = False,
        defer: bool = False,
    ) -> None:
        switches = {"finite": finite, "batch": batch, "devices": devices}
        ignored = sorted(options_of(ignore, strict, defer, **switches).ignored)
        self._checks: dict[str, Any] = {
            **switches,
            "ignore": ignored,
            "strict": strict,
            "defer": defer,
        }
        self._open: watch.Watch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    @property
    def findings(self) -> list[WatchFinding]:
        """What was found in every loop that this callback has watched."""
        # A callback that was pickled by an earlier release comes without the list.
        found: list[WatchFinding] = vars(self).setdefault("_findings", [])
        return found

    @property
    def _probe(self) -> TorchProbe | None:
        probe = None if self._open is None else self._open.probe
        return probe if isinstance(probe, TorchProbe) else None

    def _start(self, model: Any, optimizers: Any, steps_done: int) -> None:
        opened = watch.watch(model, optimizers, **self._checks)
        opened._go_on_from(self.findings, self.__dict__.setdefault("_warned", set()))
        self._open = opened.__enter__()
        if self._probe is not None:
            self._probe.step = steps_done + 1

    def _end(self, error: BaseException | None = None) -> None:
        opened, self._open = self._open, None
        if opened is not None:
            opened.__exit__(None if error is None else type(error), error, None)
