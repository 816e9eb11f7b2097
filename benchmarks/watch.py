"""A training step with and without `watch`, on a ResNet-18 and on a small transformer."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from torch import nn

import tensor_contracts as tc
from benchmarks import step as small
from benchmarks.timing import Timing, duration, interleaved, row


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
        )
        self.net = transformers.ResNetForImageClassification(config)

    def forward(self, images: torch.Tensor) -> Any:
        return self.net(images).logits


Context = Callable[[], AbstractContextManager[Any]]


class Run:
    """A model that is trained on one batch."""

    def __init__(self, model: nn.Module, optimizer: Any, inputs: Any, labels: Any) -> None:
        self.model, self.optimizer, self.inputs, self.labels = model, optimizer, inputs, labels

    def step(self) -> None:
        self.optimizer.zero_grad()
        scores = self.model(self.inputs).flatten(0, -2)
        nn.functional.cross_entropy(scores, self.labels.flatten()).backward()
        self.optimizer.step()

    def watched(self, defer: bool = False) -> Any:
        return tc.watch(self.model, self.optimizer, defer=defer)

    def reach_steady_state(self) -> None:
        """Go on to step 146. The next that is inspected is 233. Empty steps take no time."""
        for _ in range(3):
            self.step()
        self.optimizer.zero_grad()
        for _ in range(141):
            self.optimizer.step()
        self.step()


class Steps(timeit.Timer):
    """Times the steps that follow `prepare`, so not the opening and closing of a watch."""

    def __init__(self, run: Run, context: Context, prepare: Callable[[], None]) -> None:
        self.run, self.context, self.prepare = run, context, prepare

    def timeit(self, number: int = 1) -> float:
        with self.context():
            self.prepare()
            return timeit.Timer(self.run.step).timeit(number)


class Reads(torch.overrides.TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__")
        return function(*args, **(kwargs or {}))


def reads(run: Run, context: Context) -> int:
    with context():
        run.reach_steady_state()
        with Reads() as counted:
            run.step()
    return counted.count


def steady_timings(run: Run, rounds: int, span: float = 0.01) -> dict[str, Timing]:
    plain = Steps(run, torch.enable_grad, run.step)
    ours = Steps(run, run.watched, run.reach_steady_state)
    return interleaved({"plain": plain, "ours": ours, "again": plain}, rounds, span)


def compare(name: str, run: Run, rounds: int, span: float) -> None:
    timings = steady_timings(run, rounds, span)
    more, noise = (timings[one].over(timings["plain"]) - 1 for one in ("ours", "again"))
    figure = f"{more:+.2%} on {duration(timings['plain'].best)} (noise {noise:+.2%})"
    row(f"watch, {name}", figure, "under 3%", more < 0.03)
    extra = reads(run, run.watched) - reads(run, torch.enable_grad)
    row(f"watch, {name}, reads in a step", str(extra), "at most 1", extra <= 1)
    contexts = {"plain": torch.enable_grad, "ours": run.watched}
    second = interleaved({k: Steps(run, one, run.step) for k, one in contexts.items()}, 5)
    row(f"watch, {name}, an inspected step", f"{second['ours'].over(second['plain']) - 1:+.0%}")


def fixed_cost() -> None:
    """What `watch` adds to the step of a model so small that the host does all the work."""
    model = nn.Sequential(nn.Linear(8, 4))
    sgd = torch.optim.SGD(model.parameters(), lr=1e-4)
    timings = steady_timings(Run(model, sgd, torch.rand(4, 8), torch.arange(4)), 101)
    more = timings["ours"].best - timings["plain"].best
    figure = f"{duration(more)} on {duration(timings['plain'].best)}"
    row("watch, fixed cost of a step", figure, "under 60 µs", more < 60e-6)


def main() -> None:
    torch.manual_seed(0)
    fixed_cost()
    model: nn.Module = ResNet18()
    images, labels = torch.rand(8, 3, 112, 112), torch.randint(1000, (8,))
    sgd = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    compare("ResNet-18", Run(model, sgd, images, labels), 11, 1.6)
    model, tokens = small.transformer(), torch.randint(small.WORDS, (small.BATCH, small.LENGTH))
    adam = torch.optim.AdamW(model.parameters(), lr=1e-5)
    compare("small transformer", Run(model, adam, tokens, tokens), 31, 0.5)


if __name__ == "__main__":
    main()
