"""A passing call on three torch tensors and a result: ours, by hand, and the other checkers.

`python -m benchmarks.peers CHART.svg` also draws the figures.
"""

import sys
import timeit
from collections.abc import Callable
from typing import Annotated, Any

import dltype
import torch
from beartype import beartype
from check_shapes import check_shapes
from jaxtyping import Float32, Int64, jaxtyped
from torch import Tensor, float32, int64

import tensor_contracts as tc
from benchmarks.timing import Timing, duration, interleaved, row

OURS, BY_HAND, UNCHECKED = "tensor-contracts", "hand-written asserts", "no check"


def unchecked(logits: Any, labels: Any, weights: Any) -> Any:
    return weights


def by_hand(logits: Any, labels: Any, weights: Any) -> Any:
    assert isinstance(logits, Tensor) and logits.dtype == float32
    b, c = logits.shape
    assert isinstance(labels, Tensor) and labels.dtype == int64 and labels.shape == (b,)
    assert isinstance(weights, Tensor) and weights.dtype == float32 and weights.shape == (b, c)
    result = weights
    assert isinstance(result, Tensor) and result.dtype == float32 and result.shape == (b, c)
    return result


ours = tc.contract(
    "torch.float32[b c]", "torch.int64[b]", "torch.float32[b c]", returns="torch.float32[b c]"
)(unchecked)


@jaxtyped(typechecker=beartype)
def with_jaxtyping(
    logits: Float32[Tensor, "b c"], labels: Int64[Tensor, " b"], weights: Float32[Tensor, "b c"]
) -> Float32[Tensor, "b c"]:
    return weights


@check_shapes("logits: [b, c]", "labels: [b]", "weights: [b, c]", "return: [b, c]")
def with_check_shapes(logits: Any, labels: Any, weights: Any) -> Any:
    return weights


@dltype.dltyped()
def with_dltype(
    logits: Annotated[Tensor, dltype.Float32Tensor["b c"]],
    labels: Annotated[Tensor, dltype.Int64Tensor["b"]],
    weights: Annotated[Tensor, dltype.Float32Tensor["b c"]],
) -> Annotated[Tensor, dltype.Float32Tensor["b c"]]:
    return weights


PEERS: dict[str, Callable[..., Any]] = {
    "jaxtyping with beartype": with_jaxtyping,
    "check_shapes (shapes only)": with_check_shapes,
    "dltype": with_dltype,
}


def rejects(function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except Exception:
        return True
    return False


def draw(timings: dict[str, Timing], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    names = sorted(timings.keys() - {UNCHECKED}, key=lambda name: -timings[name].best)
    ratios = [timings[name].over(timings[BY_HAND]) for name in names]
    figure, axes = plt.subplots(figsize=(7, 2.4), layout="constrained")
    bars = axes.barh(names, ratios, color=["#1f6feb" if n == OURS else "#8c959f" for n in names])
    axes.bar_label(bars, [f"{ratio:.3g}×" for ratio in ratios], padding=4)
    axes.set_xlabel("time of a passing call, in units of the hand-written asserts")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    logits, labels, weights = torch.ones(8, 4), torch.ones(8, dtype=int64), torch.ones(8, 4)
    checkers = {OURS: ours, BY_HAND: by_hand, **PEERS}
    for name, function in checkers.items():
        assert function(logits, labels, weights) is weights, name
        assert rejects(function, logits, labels[:1], weights), f"{name} passes a wrong batch"
    scope = {"logits": logits, "labels": labels, "weights": weights}
    timings = interleaved(
        {
            name: timeit.Timer("f(logits, labels, weights)", globals={**scope, "f": function})
            for name, function in {UNCHECKED: unchecked, **checkers}.items()
        },
        rounds=101,
    )
    for name, timing in timings.items():
        ratio = timing.over(timings[BY_HAND])
        target = ("1.25x", ratio <= 1.25) if name == OURS else ()
        row(name, f"{duration(timing.best)}, {ratio:.2f}x the asserts", *target)
    lead = min(timings[name].over(timings[OURS]) for name in PEERS)
    row("the fastest peer against ours", f"{lead:.1f}x", "20x or more", lead >= 20)
    if sys.argv[1:]:
        draw(timings, sys.argv[1])


if __name__ == "__main__":
    main()
