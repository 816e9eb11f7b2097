"""What ends an audit early, and the words for where that happened."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterable, Iterator
from typing import Any

from tensor_contracts.backends.data.workers import lost_worker
from tensor_contracts.backends.user_frames import where_raised
from tensor_contracts.data.audit.causes import one_line

_SLOTS = 1024


class Whereabouts:
    """The index that each process is reading. If `shared`, it outlasts a worker that dies."""

    def __init__(self, shared: bool) -> None:
        self._slots: Any = multiprocessing.RawArray("q", _SLOTS) if shared else [0] * _SLOTS

    def mark(self, index: int | None, with_batch: bool = False) -> None:
        """Note that this process reads `index`, alone or with the rest of its batch; or nothing."""
        self._slots[os.getpid() % _SLOTS] = 0 if index is None else 2 * (index + 1) + with_batch

    def marking(self, indices: Iterable[int]) -> Iterator[int]:
        """The `indices`, each marked as it is given."""
        slots, own = self._slots, os.getpid() % _SLOTS
        for index in indices:
            slots[own] = 2 * (index + 1)
            yield index
        slots[own] = 0

    def at(self, error: BaseException) -> tuple[int | None, bool]:
        """What was last marked by the process that `error` is about."""
        lost = lost_worker(error)
        pid = lost.pid if lost and lost.pid else os.getpid()
        count, with_batch = divmod(self._slots[pid % _SLOTS], 2)
        return count - 1 if count > 0 else None, bool(with_batch)


def is_stop(error: BaseException) -> bool:
    """Whether `error` ends the audit with the report so far."""
    return isinstance(error, (KeyboardInterrupt, SystemExit)) or lost_worker(error) is not None


def reason_for(stop: BaseException, index: int | None, with_batch: bool) -> str:
    """A sentence on why the reading stopped, at the sample `index`. Ctrl-C needs none."""
    what = "the batch that starts with sample" if with_batch else "sample"
    where = "" if index is None else f" while reading {what} {index}"
    if isinstance(stop, SystemExit):
        code, line = "" if stop.code is None else repr(stop.code), where_raised(stop)
        at = f" ({line})" if line else ""
        return one_line(f"The data called sys.exit({code}){where}") + f"{at}."
    lost = lost_worker(stop)
    return "" if lost is None else one_line(f"A worker {lost.words}{where}: {lost.detail}.")
