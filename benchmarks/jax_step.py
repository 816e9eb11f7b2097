"""What `watch` costs on a jitted step of JAX, and a value clause with and without `defer`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tensor_contracts as tc
from benchmarks.timing import duration, interleaved, row

LEAVES = 300


def energy(x: Any) -> Any:
    return (x * x).mean()


checked_energy = tc.contract("float32[b d] finite")(energy)


def decay(loss_of: Callable[[Any], Any]) -> Any:
    """A step that does next to no work, so that its time is that of JAX's dispatch."""

    def step(weights: Any, x: Any) -> Any:
        loss = loss_of(x)
        return jax.tree.map(lambda w: w - 1e-6 * loss, weights), loss

    return jax.jit(step)


@jax.jit
def train(weights: Any, x: Any, labels: Any) -> Any:
    def loss_of(weights: Any) -> Any:
        scores = functools.reduce(lambda h, w: jnp.tanh(h @ w), weights, x)
        return -jnp.take_along_axis(jax.nn.log_softmax(scores), labels[:, None], 1).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients), loss


def compare(steps: dict[str, Any], *arguments: Any) -> dict[str, Any]:
    """Each step is waited for, as by a loop that logs its loss."""
    rivals = {name: lambda f=f: float(f(*arguments)[1]) for name, f in steps.items()}
    return interleaved(rivals, 101, 0.01)


def many_leaves() -> None:
    weights, x = [jnp.ones((8, 8)) + leaf for leaf in range(LEAVES)], jnp.ones((8, 8))
    steps = {
        "plain": decay(energy),
        "callback": decay(checked_energy),
        "deferred": tc.watch(decay(checked_energy), finite=False, defer=True),
        "both": tc.watch(decay(checked_energy), defer=True),
    }
    for name in ("deferred", "both"):
        try:
            steps[name](weights, x * np.nan)
        except tc.ContractError:
            continue
        raise SystemExit(f"{name}: a NaN passed")
    timings = compare(steps, weights, x)
    ratios = {name: timing.over(timings["plain"]) for name, timing in timings.items()}
    plain = duration(timings["plain"].best)
    row(f"A step of {LEAVES} leaves, with a value clause", f"{ratios['callback']:.1f}x {plain}")
    for work, name in (("  deferred", "deferred"), ("  deferred, and finite on each leaf", "both")):
        row(work, f"{ratios[name]:.2f}x", "1.2x", ratios[name] < 1.2)


def training() -> None:
    random = np.random.default_rng(0)
    weights = [jnp.asarray(random.normal(size=(256, 256)) / 16, "float32") for _ in range(8)]
    batch = jnp.asarray(random.normal(size=(512, 256)), "float32"), jnp.arange(512) % 256
    timings = compare({"plain": train, "watched": tc.watch(train)}, weights, *batch)
    ratio = timings["watched"].over(timings["plain"])
    row("watch on a training step of JAX", f"{ratio:.3f}x {duration(timings['plain'].best)}")


def main() -> None:
    many_leaves()
    training()


if __name__ == "__main__":
    main()
