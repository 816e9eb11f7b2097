"""Small Flax NNX programs with silent faults, the first of them after a public report.

name(True, around) runs the faulty program, and name(False, around) the corrected one.
around(model, optimizer) is entered around the training. Each returns its losses.
"""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

_POINTS = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def _train(model, loss_of, around, *batch):
    @nnx.jit
    def step(model, optimizer, *batch):
        loss, gradients = nnx.value_and_grad(loss_of)(model, *batch)
        optimizer.update(model, gradients)
        return loss

    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    with around(model, optimizer):
        return [float(step(model, optimizer, *batch)) for _ in range(3)]


def norm_gradient_at_zero(bug, around):
    """check: finite
    after: https://github.com/jax-ml/jax/issues/3058
    raises: the loss is finite, but the distance of a point from itself has no finite gradient.
    """

    def spread(model, x):
        points = model(x)
        gaps = points[:, None] - points[None]
        distances = jnp.linalg.norm(gaps, axis=-1) if bug else jnp.sqrt((gaps**2).sum(-1) + 1e-12)
        return jnp.mean((distances - 1) ** 2)

    return _train(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), spread, around, _POINTS)


def classifier_that_ends_in_a_softmax(bug, around):
    """check: logits"""

    def loss_of(model, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), *[nnx.softmax] * bug)
    return _train(model, loss_of, around, _POINTS, np.arange(8) % 2)


def regression_on_a_column(bug, around):
    """check: broadcast"""

    def loss_of(model, x, prices):
        return jnp.mean((model(x) - (prices if bug else prices[:, None])) ** 2)

    return _train(nnx.Linear(4, 1, rngs=nnx.Rngs(0)), loss_of, around, _POINTS, _POINTS[:, 0])
