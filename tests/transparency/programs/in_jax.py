"""Programs in JAX, Flax NNX and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import tensor_contracts as tc
from tests.transparency.harness import Programs

program = Programs()
ROWS = {"x": "float32[3 4] finite", "returns": "float[3 3] finite"}


def rows():
    return jnp.asarray(np.random.randn(3, 4), "float32")


def call_twice(run, function):
    for _ in range(2):
        run.keep("result", function(run.activation(rows())))
        run.end_step()


@program
def checkpointed_scan_under_jit(run):
    def cell(state, x):
        traced()
        return jnp.tanh(state + x), state

    def loss(x):
        return jax.lax.scan(jax.checkpoint(cell), jnp.zeros(4), x)[0].sum()

    traced = run.counter("traces")
    cell = run.declare(cell, "float32[4]", "float32[4] finite", returns=("[4] finite", "[4]"))
    call_twice(run, jax.jit(jax.value_and_grad(loss)))


@program
def predicate_whose_own_gradient_is_not_finite(run):
    def energy(x):
        return jnp.tanh(x).sum()

    energy = run.declare(energy, "float32[3 4]", require=lambda x: jnp.linalg.norm(x - x) == 0)
    call_twice(run, jax.jit(jax.grad(energy)))


@program
def custom_gradient_mapped_over_samples(run):
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    def energy(x):
        return (rounded(x) * x).sum()

    rounded.defjvp(lambda x, tangent: (jnp.round(*x), *tangent))
    energy = run.declare(energy, "float32[4] finite unique not all 0", returns="float[] finite")
    call_twice(run, jax.vmap(jax.grad(energy)))


@program
def jitted_with_a_donated_argument_and_a_weak_type(run):
    def decay(x):
        return x * 0.5, jnp.asarray(1.0)

    decay = run.declare(jax.jit(decay, donate_argnums=0), "float32[3 4] finite")
    x = rows()
    run.keep("result", decay(decay(x)[0]))
    run.keep("donated", x.is_deleted())


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.dropout, self.calls = nnx.Dropout(0.5, rngs=rngs), nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return self.dropout(self.norm(self.linear(x))) * self.calls[...]


@program(watchable=True)
def nnx_module_trained_under_jit(run):
    @nnx.jit
    def step(model, optimizer, x):
        traced()
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss, jax.tree.leaves(gradients)

    model = run.declare(Stateful(nnx.Rngs(0)), **ROWS, verify={"backend": "jax", "backward": True})
    optimizer, traced = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), run.counter("traces")
    with run.watched(model, optimizer):
        call_twice(run, lambda x: step(model, optimizer, x))


@program(watchable=True, faulty=True)
def nnx_module_that_is_donated_and_meets_a_nan(run):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sqrt(model(x) * 0).sum())(model))

    model = run.declare(Stateful(nnx.Rngs(0)), "float32[3 4]", verify={"backend": "jax"})
    optimizer, kernel = (
        nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param),
        model.linear.kernel[...],
    )
    with run.watched(model, optimizer):
        call_twice(run, lambda x: step(model, optimizer, x))
    run.keep("donated", kernel.is_deleted())


@program
def nnx_method_split_merged_and_evaluated(run):
    model = Stateful(nnx.Rngs(0))
    forward = run.declare(model.__call__, **ROWS, verify={"backend": "jax"})
    call_twice(run, forward)
    twin = nnx.merge(*nnx.split(model))
    twin.eval()
    call_twice(run, twin)
    run.keep("models", [model, twin])


@program
def equinox_module_trained_under_jit(run):
    @eqx.filter_jit
    def step(model, x):
        traced()
        loss, gradients = eqx.filter_value_and_grad(lambda m: jax.vmap(m)(x).sum())(model)
        return loss, eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients))

    model, traced = eqx.nn.MLP(4, 3, 4, 1, key=jax.random.key(0)), run.counter("traces")
    model = run.declare(model, "float32[4] finite", returns="float[3] finite")
    for _ in range(2):
        loss, model = step(model, run.activation(rows()))
        run.keep("step", [loss, jax.tree.leaves(model), isinstance(model, eqx.nn.MLP)])
        run.end_step()


@program
def every_leaf_and_a_traced_flag(run):
    def scale(tree, x, flip):
        return jax.tree.map(lambda leaf: leaf * jnp.where(flip, -x.sum(), x.sum()), tree)

    leaves = tc.Each("float[*?s] finite", deep=True)
    scale = run.declare(scale, leaves, "[3 4] if flip else [3 _]", returns=leaves)
    tree = {"w": jnp.ones((2, 3)), "more": [jnp.ones(2), None]}
    call_twice(run, lambda x: jax.jit(scale)(tree, x, x[0, 0] > 0))
