"""Value clauses that `watch` reads once a step: in eager PyTorch, and in Keras under XLA."""

from __future__ import annotations

import functools
import time
import timeit
from typing import Any

import keras
import numpy as np
import torch

import tensor_contracts as tc
from benchmarks import step as small
from benchmarks.timing import Timing, duration, interleaved, row
from benchmarks.watch import Run, Steps, reads


def more_row(work: str, timings: dict[str, Timing], rival: str) -> None:
    more, noise = (timings[one].over(timings["plain"]) - 1 for one in (rival, "again"))
    figure = f"{more:+.2%} on {duration(timings['plain'].best)} (noise {noise:+.2%})"
    row(work, figure, "under 3%", more < 0.03)


def transformer_run(has_contracts: bool) -> Run:
    model, tokens = small.transformer(), torch.randint(small.WORDS, (small.BATCH, small.LENGTH))
    if has_contracts:
        small.declare(model, "finite")
    return Run(model, torch.optim.AdamW(model.parameters(), lr=1e-5), tokens, tokens)


def transformer() -> None:
    plain, ours = transformer_run(False), transformer_run(True)
    deferring = functools.partial(ours.watched, defer=True)
    rivals = {
        "plain": Steps(plain, torch.enable_grad, plain.step),
        "at once": Steps(ours, ours.watched, ours.reach_steady_state),
        "deferred": Steps(ours, deferring, ours.reach_steady_state),
    }
    timings = interleaved({**rivals, "again": rivals["plain"]}, 15, 0.5)
    more_row("transformer, finite on every module, watch", timings, "at once")
    more_row("the same with defer=True", timings, "deferred")
    own = reads(plain, torch.enable_grad)
    row("reads in that step", str(reads(ours, ours.watched) - own))
    extra = reads(ours, deferring) - own
    row("the same with defer=True", str(extra), "1", extra == 1)


def classifier(has_contracts: bool) -> Any:
    hidden = [keras.layers.Dense(512, "relu") for _ in range(4)]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if has_contracts:
        for layer in hidden:
            tc.contract("float[b 512]", returns="float[b 512] finite")(layer)
        tc.contract(y_true="real[b] in [0, c)", y_pred="float[b c]")(loss)
    model = keras.Sequential([keras.Input((512,)), *hidden, keras.layers.Dense(10)])
    model.compile("adam", loss, jit_compile=True)
    return model


class Epochs(timeit.Timer):
    """Times the steps of an epoch of `fit`, so not its setting up."""

    def __init__(self, model: Any) -> None:
        self.model, self.rows = model, np.random.default_rng(0).random((256 * 6, 512), np.float32)

    def timeit(self, number: int = 1) -> float:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: ends.append(time.perf_counter())
        )
        labels = np.arange(len(self.rows)) % 10
        self.model.fit(self.rows, labels, 256, verbose=0, callbacks=[clock])
        return (ends[-1] - ends[1]) / (len(ends) - 2) * number


def fit_under_xla() -> None:
    """One watch stays open, since each new one would compile the step again."""
    plain, ours = Epochs(classifier(False)), Epochs(classifier(True))
    with tc.watch(ours.model):
        timings = interleaved({"plain": plain, "ours": ours, "again": plain}, 21)
    more_row("Keras fit under XLA, contracts and watch", timings, "ours")


if __name__ == "__main__":
    transformer()
    fit_under_xla()
