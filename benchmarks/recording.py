"""What `infer` and `tc.record` add to a training step, and the memory that they keep."""

import contextlib
import gc
import io
import itertools
import sys
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import tensor_contracts as tc
from benchmarks import step
from benchmarks.timing import duration, interleaved, row
from tensor_contracts.infer.recording.instrumenting import instrumented

VARYING = b"def pool(x, mask, step):\n    return x[:, 0]\n"


def recording_module(source: bytes, filename: str, folder: str) -> types.ModuleType:
    """The module of that source, loaded as the command loads it."""
    module = types.ModuleType("recorded")
    tree = instrumented(source, filename, filename, folder, module.__name__)
    exec(compile(tree, filename, "exec"), vars(module))
    return module


def time_of_a_step(folder: str) -> None:
    module = recording_module(Path(step.__file__).read_bytes(), step.__file__, folder)
    model = step.transformer()
    rivals = {
        "plain": step.trainer(False),
        "infer": module.trainer(False),
        "record": step.trainer(False, model),
    }
    with contextlib.redirect_stdout(io.StringIO()), tc.record(model):
        timings = interleaved(rivals, rounds=101)
    for name in ("infer", "record"):
        times = timings[name].over(timings["plain"])
        figure = f"{times:.3f} times {duration(timings['plain'].best)}"
        row(f"transformer step under {name}", figure, "at most 2 times", times <= 2)


def memory(work: str, call: Callable[[int, int, int], object]) -> None:
    """Each call has another step, and one of a million shapes."""
    sizes = ((step % 997 + 1, step % 1009 + 1, step) for step in itertools.count())
    gc.collect()
    kept, before, start = [], sys.getallocatedblocks(), time.process_time()
    for count in (100_000, 900_000):
        for arguments in itertools.islice(sizes, count):
            call(*arguments)
        gc.collect()
        kept.append(sys.getallocatedblocks() - before)
    each = duration((time.process_time() - start) / 1_000_000)
    figure = f"{kept[0]:,}, then {kept[1]:,} objects; {each} a call"
    row(f"{work}, 100,000 to 1,000,000 calls", figure, "flat", kept[1] < kept[0] * 1.05)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        time_of_a_step(folder)
        pool, one = recording_module(VARYING, "pool.py", folder).pool, np.ones(1)

        def pooled(b: int, t: int, step: int) -> None:
            pool(np.broadcast_to(one, (b, t, 8)), np.broadcast_to(one, (b, t)), step)

        memory("memory of infer", pooled)
    model, zero = torch.nn.Identity(), torch.zeros(1)
    with contextlib.redirect_stdout(io.StringIO()) as printed, tc.record(model):
        memory("memory of record", lambda b, t, step: model(zero.expand(b, t)))
    print(printed.getvalue().splitlines()[0])


if __name__ == "__main__":
    main()
