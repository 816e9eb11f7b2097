"""A training step with and without `watch`, on a ResNet-18 and on a small transformer."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

import tensor_contracts as tc
from benchmarks import step as small
from benchmarks.timing import duration, interleaved, row


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
        )
        self.net = transformers.ResNetForImageClassification(config)

    def forward(self, images: torch.Tensor) -> Any:
        return self.net(images).logits


class Steps(timeit.Timer):
    """Times steps in the middle of a run, so not the opening and closing of its watch."""

    def __init__(self, step: Callable[[], None], context: Callable[[], Any]) -> None:
        self.step, self.context = step, context

    def timeit(self, number: int = 1) -> float:
        with self.context():
            self.step()
            start = time.perf_counter()
            for _ in range(number):
                self.step()
            return time.perf_counter() - start


class Reads(torch.overrides.TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__")
        return function(*args, **(kwargs or {}))


def compare(
    name: str, model: nn.Module, optimizer: Any, inputs: Any, labels: Any, rounds: int
) -> None:
    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()
        optimizer.step()

    def reads(context: Callable[[], Any]) -> int:
        with context(), Reads() as counted:
            step()
        return counted.count

    def watched() -> Any:
        return tc.watch(model, optimizer)

    rivals = {"plain": torch.enable_grad, "ours": watched, "again": torch.enable_grad}
    timings = interleaved({k: Steps(step, context) for k, context in rivals.items()}, rounds)
    more, noise = (timings[one].over(timings["plain"]) - 1 for one in ("ours", "again"))
    figure = f"{more:+.2%} on {duration(timings['plain'].best)} (noise {noise:+.2%})"
    row(f"watch, {name}", figure, "under 3%", more < 0.03)
    extra = reads(watched) - reads(torch.enable_grad)
    row(f"watch, {name}, reads in a step", str(extra), "at most 1", extra <= 1)


def main() -> None:
    torch.manual_seed(0)
    model: nn.Module = ResNet18()
    images, labels = torch.rand(8, 3, 112, 112), torch.randint(1000, (8,))
    sgd = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    compare("ResNet-18", model, sgd, images, labels, 31)
    model, tokens = small.transformer(), torch.randint(small.WORDS, (small.BATCH, small.LENGTH))
    adam = torch.optim.AdamW(model.parameters(), lr=1e-5)
    compare("small transformer", model, adam, tokens, tokens, 151)


if __name__ == "__main__":
    main()
