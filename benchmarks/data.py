"""What a dataset contract adds to a sample, and `tc.collate` against PyTorch's own functions."""

from __future__ import annotations

import functools
import random

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

import tensor_contracts as tc
from benchmarks.timing import duration, interleaved, row

BATCH = 32
PAIR = ("float32[3 h w]", "int64[]")


class Pairs(Dataset):
    def __init__(self):
        self.sample = torch.zeros(3, 32, 32), torch.tensor(1)

    def __getitem__(self, index):
        return self.sample


@tc.dataset(PAIR)
class CheckedPairs(Pairs):
    pass


def sample_overhead() -> None:
    rivals = {"bare": Pairs(), "class": CheckedPairs(), "instance": tc.dataset(PAIR)(Pairs())}
    timings = interleaved({name: lambda d=dataset: d[0] for name, dataset in rivals.items()})
    for name in ("class", "instance"):
        added = timings[name].best - timings["bare"].best
        row(
            f"tc.dataset, two tensors, on the {name}", f"+{duration(added)}", "< 3 µs", added < 3e-6
        )


def compare(work, ours, theirs, name, samples) -> None:
    torch.testing.assert_close(ours(samples), theirs(samples))
    rivals = {"ours": ours, "theirs": theirs}
    timings = interleaved({key: functools.partial(f, samples) for key, f in rivals.items()})
    ratio = timings["ours"].over(timings["theirs"])
    figure = f"{duration(timings['ours'].best)}, {ratio:.2f}x {name}"
    row(f"tc.collate, {work}", figure, "<= 1.2x", ratio <= 1.2)


def equal_shapes() -> None:
    tokens = {"input_ids": "int64[t]", "attention_mask": "int64[t]", "label": "int64[]"}
    ids = functools.partial(torch.ones, 128, dtype=torch.int64)
    cases = {
        "[16] and a label": (("float32[d]", "int64[]"), lambda: (torch.rand(16), 1)),
        "[3 32 32], two tensors": (PAIR, lambda: (torch.rand(3, 32, 32), torch.tensor(1))),
        "[3 224 224] and a label": (PAIR, lambda: (torch.rand(3, 224, 224), 1)),
        "NumPy [3 32 32] and a label": (PAIR, lambda: (np.ones((3, 32, 32), "float32"), 1)),
        "dict of tokens": (
            tokens,
            lambda: {"input_ids": ids(), "attention_mask": ids(), "label": 1},
        ),
        "one [64] tensor": ("float32[d]", lambda: torch.rand(64)),
    }
    for work, (spec, make) in cases.items():
        samples = [make() for _ in range(BATCH)]
        compare(work, tc.collate(spec), default_collate, "default_collate", samples)
        compare(f"{work}, no spec", tc.collate(), default_collate, "default_collate", samples)


def padding() -> None:
    lengths = random.Random(0)
    theirs = functools.partial(pad_sequence, batch_first=True)
    for longest, rest in ((32, ()), (512, ()), (27, (64,)), (200, (80,)), (1000, (80,))):
        dtype = "float32" if rest else "int64"
        spec = f"{dtype}[{' '.join(map(str, ('t', *rest)))}]"
        samples = [
            torch.ones(lengths.randint(longest // 4, longest), *rest, dtype=getattr(torch, dtype))
            for _ in range(BATCH)
        ]
        compare(
            f"pad {spec}, t to {longest}",
            tc.collate(spec, pad="t"),
            theirs,
            "pad_sequence",
            samples,
        )


def main() -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader's worker
    try:
        sample_overhead()
        equal_shapes()
        padding()
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    main()
