"""Timing rivals side by side, so that a busy machine slows them all alike."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Timing(NamedTuple):
    """Seconds per call, in each round."""

    rounds: list[float]

    @property
    def best(self) -> float:
        """The quickest round, which is the one that other work disturbed least."""
        return min(self.rounds)

    def over(self, other: Timing) -> float:
        """The median, over the rounds, of this time divided by the other's."""
        return statistics.median(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


def interleaved(
    rivals: Mapping[str, Callable[[], object] | timeit.Timer], rounds: int = 41, span: float = 0.004
) -> dict[str, Timing]:
    """Each round runs every rival for about `span` seconds, in an order that alternates."""
    timers = {k: r if isinstance(r, timeit.Timer) else timeit.Timer(r) for k, r in rivals.items()}
    counts = {}
    for name, timer in timers.items():
        timer.timeit(2)
        counts[name] = max(1, int(span / min(timer.repeat(3, 1))))
    timings = {name: Timing([]) for name in timers}
    for turn in range(rounds):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            timings[name].rounds.append(timers[name].timeit(counts[name]) / counts[name])
    return timings


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(seconds) >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def row(work: str, figure: str, target: str = "", met: bool | None = None) -> None:
    """Print one line of the benchmark's table."""
    verdict = "" if met is None else "met" if met else "MISSED"
    print(f"{work:<52} {figure:<44} {target:<22} {verdict}".rstrip(), flush=True)
