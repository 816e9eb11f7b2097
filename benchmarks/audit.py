"""The audit against a plain loop over the same images, and its growth in time and memory."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import random
import socket
import tempfile
import time
import timeit
import tracemalloc
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

import tensor_contracts as tc
from benchmarks.timing import duration, interleaved, row

IMAGE = ("float32[3 h w]", "int64[]")
BOUNDED = ("float32[3 h w] in [0, 1]", "int64[] in [0, 10)")
SEQUENCE = ("float32[n 4]", "int64[]")
TOKENS = {"ids": tc.Each("int64[]", "s"), "labels": tc.Each("int64[]", "t")}


class Photos:
    """JPEG files in memory, decoded and scaled as `torchvision.transforms.ToTensor` does it."""

    def __init__(self, side: int, length: int, seed: int = 0) -> None:
        chance, self.files = np.random.default_rng(seed), []
        for _ in range(length):
            coarse = Image.fromarray(chance.integers(256, size=(16, 16, 3), dtype=np.uint8))
            coarse.resize((side, side)).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        pixels = np.array(Image.open(io.BytesIO(self.files[index])).convert("RGB"))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float().div(255), index % 10


class Sequences:
    """Costs next to nothing to read, so the time is the audit's own. No two samples are alike."""

    def __init__(self, length: int) -> None:
        self.length, self.rows = length, torch.rand(length + 16, 4)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.rows[index : index + 2 + index % 14], index % 10


def plain_loop(dataset: Any) -> None:
    for index in range(len(dataset)):
        dataset[index]


def audit(dataset: Any, spec: Any, against: Any = None) -> Any:
    with contextlib.redirect_stderr(io.StringIO()):
        return tc.audit(dataset, spec, against=against)


def against_loading() -> None:
    specs = {"shapes": IMAGE, "shapes and values": BOUNDED, "no spec": None}
    for side, length in ((224, 200), (64, 600)):
        photos = Photos(side, length)
        rivals = {name: functools.partial(audit, photos, spec) for name, spec in specs.items()}
        rivals["loop"] = functools.partial(plain_loop, photos)
        timers = {name: timeit.Timer(run, timer=time.process_time) for name, run in rivals.items()}
        timings = interleaved(timers, rounds=11)
        for name in specs:
            ratio, each = timings[name].over(timings["loop"]), timings[name].best / length
            figure = f"{ratio:.2f}x a plain loop, {duration(each)} a sample"
            row(f"audit, {side}x{side} JPEG, {name}", figure, "at most 1.5x", ratio <= 1.5)


def token_lists() -> None:
    """Hardly two rows have the same lengths, so inferring gains nothing by remembering rows."""
    chance = random.Random(0)

    def tokens(shortest: int, longest: int) -> list[int]:
        return chance.choices(range(50_000), k=chance.randint(shortest, longest))

    for shortest, longest in ((50, 400), (5, 40)):
        rows = [
            {"ids": tokens(shortest, longest), "labels": tokens(shortest, longest)}
            for _ in range(2000)
        ]
        timers = {
            name: timeit.Timer(functools.partial(audit, rows, spec), timer=time.process_time)
            for name, spec in (("inferred", None), ("given", TOKENS))
        }
        timings = interleaved(timers, rounds=11)
        ratio, each = timings["inferred"].over(timings["given"]), timings["inferred"].best / 2000
        figure = f"{ratio:.2f}x with the spec given, {duration(each)} a sample"
        work = f"audit, lists of {shortest} to {longest} tokens, no spec"
        row(work, figure, "at most 2x", ratio <= 2)


def against_another() -> None:
    train, validation = Photos(224, 200), Photos(224, 50, seed=1)

    def loop() -> None:
        plain_loop(train)
        plain_loop(validation)

    rivals = {"loop": loop, "audit": functools.partial(audit, train, None, validation)}
    timers = {name: timeit.Timer(run, timer=time.process_time) for name, run in rivals.items()}
    timings = interleaved(timers, rounds=11)
    ratio = timings["audit"].over(timings["loop"])
    figure = f"{ratio:.2f}x a plain loop over both"
    row("audit, 224x224 JPEG, against another", figure, "at most 1.5x", ratio <= 1.5)


def growth(title: str, spec: Any, shown: bool = True) -> None:
    """The time is that of one process, for each sample that it reads."""
    each, ranks = [], dist.get_world_size() if dist.is_initialized() else 1
    for length in (100_000, 1_000_000):
        data, start = Sequences(length), time.process_time()
        audit(data, spec)
        each.append((time.process_time() - start) / length * ranks)
    data = Sequences(200_000)
    tracemalloc.start()
    report = audit(data, spec)
    held, peak = (size / report.checked for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    if shown:
        figure = f"{duration(each[0])}, then {duration(each[1])} a sample"
        row(f"audit, 100,000 to 1,000,000, {title}", figure, "linear", each[1] < 1.3 * each[0])
        figure = f"{held:.1f} bytes a sample kept, {peak:.1f} at the peak"
        row(f"audit, memory, {title}", figure, "at most 24 bytes", peak <= 24)


def on_a_rank(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback interface
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    growth("a spec, two ranks", SEQUENCE, shown=rank == 0)
    dist.destroy_process_group()


def main() -> None:
    against_loading()
    against_another()
    token_lists()
    growth("a spec", SEQUENCE)
    growth("no spec", None)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_a_rank, (f"{folder}/store",), nprocs=2)


if __name__ == "__main__":
    main()
