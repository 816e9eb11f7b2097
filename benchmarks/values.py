"""Value clauses, beside the check that one would write."""

import functools
from typing import Any

import torch

import tensor_contracts as tc
from benchmarks.timing import duration, interleaved, row


def largest_allocation(function: Any, x: torch.Tensor) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        function(x)
    return max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events())


def on(device: str) -> None:
    x = torch.rand(100_000, device=device)
    by_hand = {
        "finite": lambda x: bool(x.isfinite().all()),
        "in [0, 1]": lambda x: bool(((x >= 0) & (x <= 1)).all()),
    }
    for clause, rival in by_hand.items():
        ours = tc.contract(f"float32[n] {clause}")(lambda x: None)
        timings = interleaved(
            {"ours": functools.partial(ours, x), "hand": functools.partial(rival, x)}
        )
        lead, allocated = timings["hand"].over(timings["ours"]), largest_allocation(ours, x)
        figure = f"{duration(timings['ours'].best)}, {lead:.1f}x faster, {allocated} bytes"
        judged = (clause, device) == ("finite", "cpu")
        target = ("5x, no temporary", lead >= 5 and allocated < len(x)) if judged else ()
        row(f"{clause} on 100,000 floats, {device}", figure, *target)


def main() -> None:
    on("cpu")
    if torch.cuda.is_available():
        on("cuda")


if __name__ == "__main__":
    main()
