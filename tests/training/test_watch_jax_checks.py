"""The checks `logits`, `labels`, `broadcast` and `index` on JAX, each beside valid lookalikes."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.nn import log_softmax, sigmoid, softmax
from optax import huber_loss, kl_divergence, softmax_cross_entropy
from optax import sigmoid_binary_cross_entropy as binary
from optax import softmax_cross_entropy_with_integer_labels as by_label

import tensor_contracts as tc

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
W = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
Y = np.arange(6) % 3
HOT, FLAGS = np.eye(3, dtype="float32")[Y], (Y > 0).astype("float32")
PADDED, ROWS = np.where(Y == 2, -100, Y), jnp.asarray(W)


def findings(loss_of, target):
    @jax.jit
    def step(w, x, target):
        return w - 0.1 * jax.grad(lambda w: loss_of(x @ w, target).mean())(w)

    watched = tc.watch(step, finite=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tc.ContractWarning)
        watched(watched(W, X, target), X, target)
    return watched.findings


def scan_rows(loss_of):
    return lambda s, y: jax.lax.scan(lambda c, row: (c + loss_of(*row), None), 0.0, (s, y))[0]


FAULTS = {
    "logits: from a softmax": (lambda s, y: by_label(softmax(s), y), Y),
    "logits: softmax_cross_entropy wants": (lambda s, y: softmax_cross_entropy(softmax(s), y), HOT),
    "logits: from a sigmoid": (lambda s, y: binary(sigmoid(s)[:, 0], y), FLAGS),
    "logits: log_softmax wants": (lambda s, y: -y * log_softmax(softmax(s)), HOT),
    "logits: wants log-probabilities": (lambda s, y: kl_divergence(softmax(s), y), HOT),
    "logits: sums to 1": (lambda s, y: by_label(s * s / (s * s).sum(1, keepdims=True), y), Y),
    "logits: for one class": (lambda s, y: softmax_cross_entropy(s[:, :1], y[:, None]), FLAGS),
    "logits: given probabilities": (jax.vmap(lambda s, y: by_label(softmax(s), y)), Y),
    "labels: Subtract 1": (lambda s, y: by_label(s, y), Y + 1),
    "labels: the label -1,": (lambda s, y: by_label(s, y), Y - 1),
    "labels: the label 4,": (scan_rows(lambda s, y: by_label(s, y)), 2 * Y),
    "labels: from -1 to 1": (lambda s, y: binary(s[:, 0], y), 2 * FLAGS - 1),
    "labels: one-hot rows": (lambda s, y: softmax_cross_entropy(s, y[:, None]), Y),
    "labels: had fractions": (lambda s, y: by_label(s, y.astype(int)), Y / 2),
    "broadcast: The loss sets [6 1] against [6]": (lambda s, y: (s[:, :1] - y) ** 2, FLAGS),
    "broadcast: huber_loss sets": (lambda s, y: huber_loss(s[:, :1], y), FLAGS),
    "broadcast: entropy sets [6 1] against [6]": (lambda s, y: binary(s[:, :1], y), FLAGS),
    "index: 6 was looked up in a table of 6": (lambda s, y: s[y], 3 * Y),
    "index: 8 was looked up": (lambda s, y: jnp.take(s, y, axis=0), 4 * Y),
    "index: 3 was looked up in a table of 3": (lambda s, y: s[jnp.arange(6), y], Y + 1),
    "index: 4 was looked up in a table of 3": (jax.vmap(lambda s, y: s[y]), 2 * Y),
    "index: 5 was looked up": (scan_rows(lambda s, y: s[y]), Y + 3 * (Y == 2)),
    "index: 12 was looked up": (lambda s, y: s * ROWS[y], 6 * Y),
    "index: 7 was looked up": (lambda s, y: s[7], Y),
    "index: -100 was": (lambda s, y: jnp.take_along_axis(s, y[:, None], 1), PADDED),
    "index: 10 was": (jax.checkpoint(lambda s, y: jnp.sin(s[y])), 5 * Y),
}
VALID = {
    "logits": (lambda s, y: by_label(s, y) + softmax_cross_entropy(s / 0.5, HOT), Y),
    "log-probabilities as logits": (lambda s, y: by_label(log_softmax(s), y), Y),
    "capped logits": (lambda s, y: by_label(30 * sigmoid(s), y), Y),
    "a gate": (lambda s, y: binary(jax.nn.silu(s)[:, 0], y), FLAGS),
    "distillation": (lambda s, y: kl_divergence(log_softmax(s), softmax(y)), HOT),
    "padding under where": (lambda s, y: jnp.where(y >= 0, by_label(s, y), 0), PADDED),
    "padding times a mask": (lambda s, y: by_label(s, y) * (y >= 0), Y - 1),
    "padding in a masked mean": (lambda s, y: by_label(s, y).mean(where=y >= 0), PADDED),
    "padding told to the loss": (lambda s, y: by_label(s, y, where=y >= 0), PADDED),
    "padding cut off": (lambda s, y: by_label(s, y)[:2], PADDED),
    "unknown targets": (lambda s, y: binary(s[:, 0], y) @ (y >= 0), FLAGS - 1),
    "one shape": (lambda s, y: (s[:, 0] - y) ** 2 + huber_loss(s[:, 0], y), FLAGS),
    "pairs of one array": (lambda s, y: (s[:, 0][:, None] - s[:, 0][None]) ** 2, Y),
    "pairs that are spelled out": (lambda s, y: (s[:, :1] - y[None, :]) ** 2, FLAGS),
    "pairs by vmap": (lambda s, y: jax.vmap(lambda one: (one - y) ** 2)(s[:, 0]), FLAGS),
    "a scalar target under vmap": (lambda s, y: jax.vmap(huber_loss)(s[:, :1], y), FLAGS),
    "indices from the end": (lambda s, y: s[y - 6] + s[-1], Y),
    "clip": (lambda s, y: jnp.take(s, y, axis=0, mode="clip"), 9 * Y),
    "wrap": (lambda s, y: jnp.take(s, y, axis=0, mode="wrap"), 9 * Y),
    "fill": (lambda s, y: s.at[y].get(mode="fill", fill_value=0), 9 * Y),
    "clip of one index": (lambda s, y: s.at[y].get(mode="clip"), 9),
    "a masked lookup": (lambda s, y: jnp.where((y < 6)[:, None], s[y], 0), 9 * Y),
    "a branch not taken": (lambda s, y: jax.lax.cond(y < 6, lambda: s[y], lambda: s[0]), 9),
    "JAX's own clamping": (lambda s, y: jnp.interp(y, jnp.arange(6.0), s[:, 0]), 9.0 * Y),
    "a window": (lambda s, y: jax.lax.dynamic_slice_in_dim(s, y, 1), 9),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_named_once_with_its_line(fault):
    check, _, says = fault.partition(": ")
    [found] = findings(*FAULTS[fault])
    assert (found.check, found.step) == (check, 1) and says in " ".join(found.message.split())
    assert fault[:30] in found.line


@pytest.mark.parametrize("name", VALID)
def test_lookalike_draws_nothing(name):
    assert findings(*VALID[name]) == []


def test_index_is_tested_in_every_step_also_in_a_branch_and_an_open_loop():
    def total(x, stop):
        def add(state):
            i, total = state
            return i + 1, total + jax.lax.cond(i > 0, lambda: x[i], lambda: 0.0)

        return jax.lax.while_loop(lambda state: state[0] < stop, add, (0, 0.0))[1]

    watched = tc.watch(jax.jit(total))
    with pytest.warns(tc.ContractWarning, match="step 4\nThe index 6 was"):
        results = [watched(FLAGS, stop) for stop in (6, 6, 6, 9)]
    assert results == [4, 4, 4, 7]


def test_embeddings_of_flax_and_equinox_are_checked():
    table = nnx.Embed(3, 2, rngs=nnx.Rngs(0))
    with pytest.warns(tc.ContractWarning, match="index 3"):
        with pytest.raises(tc.ContractError, match="NaN in its forward pass, by take"):
            with tc.watch(table):
                nnx.jit(lambda table, tokens: table(tokens))(table, Y + 1)
    step = tc.watch(eqx.filter_jit(lambda table, tokens: jax.vmap(table)(tokens)))
    with pytest.warns(tc.ContractWarning, match="index 3"):
        step(eqx.nn.Embedding(weight=jnp.ones((3, 2))), Y + 1)


def test_strict_raises_and_ignore_silences():
    step = jax.jit(lambda x, i: x[i])
    assert tc.watch(step, ignore="index")(FLAGS, 9) == 1
    with pytest.raises(tc.ContractError, match="index 9"):
        tc.watch(step, strict=True)(FLAGS, 9)


def test_model_that_was_really_donated_gets_its_weights_before_a_strict_error():
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: by_label(softmax(m(X)), Y).mean())(model))

    with pytest.raises(tc.ContractError, match="wants logits"):
        with tc.watch(model, optimizer, finite=False, strict=True):
            step(model, optimizer)
    assert np.isfinite(model.kernel[...]).all()
