"""Where the processes of a recorded program leave what they have seen.

Each appends to a file of its own at once, since a loader's worker is ended with no notice.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensor_contracts.infer.recording.calls import CallLog

Site = tuple[str, int]
"""A file, and the line of a `def` in it."""


def note(folder: str, kind: str, subject: Any, detail: Any = None) -> None:
    """Add an entry. `Journal.read` has the kinds."""
    # The folder is gone if this process has outlived the command.
    with contextlib.suppress(FileNotFoundError):
        with open(os.path.join(folder, f"{os.getpid()}.notes"), "ab", buffering=0) as file:
            file.write(pickle.dumps((kind, subject, detail)))


@dataclass
class Journal:
    """What all the processes have seen."""

    digests: dict[str, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    logs: dict[Site, CallLog] = field(default_factory=lambda: defaultdict(CallLog))
    datasets: dict[Site, bool] = field(default_factory=dict)  # whether each gives batches
    skipped: dict[Site, str] = field(default_factory=dict)
    modules: set[tuple[str, str]] = field(default_factory=set)  # each with its file first

    @classmethod
    def read(cls, folder: str) -> Journal:
        journal = cls()
        for path in sorted(Path(folder).glob("*.notes")):
            entries = io.BytesIO(path.read_bytes())
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the last may be cut off
                while True:
                    journal._add(*pickle.load(entries))
        return journal

    def _add(self, kind: str, subject: Any, detail: Any) -> None:
        if kind == "loaded":
            self.modules.add((subject, detail[0]))
            self.digests[subject].add(detail[1])
        elif kind == "call":
            self.logs[subject].add(detail)
        elif kind == "dataset":
            self.datasets[subject] = detail
        else:
            self.skipped[subject] = detail
