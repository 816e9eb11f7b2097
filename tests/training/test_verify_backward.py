"""`verify(backward=True)`: gradients are finite, reach every weight, and leave no trace."""

import functools

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from flax import nnx
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensor_contracts as tc
from tests.expect import python

ROWS = tc.contract(x="float32[3 4]")  # JAX compiles each operation for each size
KEY = jax.random.key(0)


def in_torch(combine):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        @ROWS
        def forward(self, x):
            return combine(torch, self.first(x), self.second(x), torch.Tensor.detach)

    return Net()


def in_keras(combine):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.first = keras.layers.Dense(4, name="first")
            self.second = keras.layers.Dense(4, name="second")

        @ROWS
        def call(self, x):
            return combine(keras.ops, self.first(x), self.second(x), keras.ops.stop_gradient)

    return Net()


def in_tensorflow(combine):
    class Net(tf.Module):
        def __init__(self):
            self.first, self.second = tf.Variable(tf.eye(4)), tf.Variable(tf.ones((4, 4)))

        @tf.function
        @ROWS
        def __call__(self, x):
            return combine(tf, x @ self.first, x @ self.second, tf.stop_gradient)

    return Net()


def in_nnx(combine):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
            self.norm = nnx.BatchNorm(4, use_bias=False, use_scale=False, rngs=rngs)
            self.drop = nnx.Dropout(0.1, rngs=rngs)

        @ROWS
        def __call__(self, x):
            x = self.drop(self.norm(x))
            return combine(jnp, self.first(x), self.second(x), jax.lax.stop_gradient)

    return Net(nnx.Rngs(0))


def around_nnx(combine):
    model = in_nnx(combine)
    return ROWS(lambda x: nnx.jit(type(model).__call__)(model, x))


def in_equinox(combine):
    class Net(eqx.Module):
        first: eqx.nn.Linear
        second: eqx.nn.Linear

        @ROWS
        def __call__(self, x):
            a, b = jax.vmap(self.first)(x), jax.vmap(self.second)(x)
            return combine(jnp, a, b, jax.lax.stop_gradient)

    return Net(eqx.nn.Linear(4, 4, key=KEY), eqx.nn.Linear(4, 4, key=KEY))


def jax_function(combine):
    def apply(params, x):
        return combine(jnp, x @ params["first"], x @ params["second"], jax.lax.stop_gradient)

    return apply


def in_a_partial(combine):
    params = {"first": jnp.eye(4), "second": jnp.ones((4, 4))}
    return functools.partial(jax.jit(ROWS(jax_function(combine))), params)


def in_an_argument(combine):
    params = dict.fromkeys(("first", "second"), "jnp.float32[4 4]")
    return tc.contract(params, "float32[b 4]")(jax_function(combine))


each_kind = pytest.mark.parametrize(
    "make",
    [
        *(in_torch, in_keras, in_tensorflow, in_nnx, around_nnx),
        *(in_equinox, in_a_partial, in_an_argument),
    ],
)


@each_kind
def test_sound_model_passes(make):
    verified = tc.verify(make(lambda ops, a, b, stop: a * b), backward=True)
    assert "The gradients are finite, and reach every trainable weight" in str(verified)


@each_kind
@pytest.mark.parametrize(
    "combine",
    [lambda ops, a, b, stop: a + 1, lambda ops, a, b, stop: a + ops.round(b - stop(b) / 2)],
    ids=["dropped", "rounded"],
)
def test_weight_that_no_gradient_reaches_is_named(make, combine):
    with pytest.raises(tc.ContractError, match="No gradient reaches .*second") as caught:
        tc.verify(make(combine), backward=True)
    assert all("second" in one.path and one.kind == "gradient" for one in caught.value.violations)


@each_kind
def test_stopped_layer_is_a_fault_unless_that_is_how_the_framework_freezes(make):
    is_jax = make not in (in_torch, in_keras, in_tensorflow)
    expect, kind = (
        (pytest.warns, tc.ContractWarning) if is_jax else (pytest.raises, tc.ContractError)
    )
    with expect(kind, match="No gradient reaches .*second"):
        tc.verify(make(lambda ops, a, b, stop: a * stop(b)), backward=True)


class WithATable(eqx.Module):
    layer: eqx.nn.Linear
    table: jax.Array
    use: object = eqx.field(static=True)

    @ROWS
    def __call__(self, x):
        return self.use(jax.vmap(self.layer)(x), self.table)


def frozen(rows, table):
    return rows * jax.lax.stop_gradient(jnp.cos(table[:3]))


def in_a_branch(rows, table):
    return jax.lax.cond(rows.sum() > 0, frozen, lambda *both: -frozen(*both), rows, table)


def in_a_loop(rows, table):
    return jax.lax.scan(lambda rows, _: (frozen(rows, table), None), rows, length=2)[0]


@pytest.mark.parametrize("use", [frozen, jax.checkpoint(frozen), in_a_branch, in_a_loop])
def test_array_that_stop_gradient_holds_fixed_is_no_weight(use):
    model = WithATable(eqx.nn.Linear(4, 4, key=KEY), jnp.ones((9, 4)), use)
    says = "reach every trainable weight (2). stop_gradient holds table fixed."
    assert says in str(tc.verify(model, backward=True))
    params = {"scale": jnp.ones(4), "table": model.table}
    apply = jax.jit(ROWS(lambda params, x: use(x * params["scale"], params["table"])))
    assert "['table'] fixed" in str(tc.verify(functools.partial(apply, params), backward=True))


@pytest.mark.parametrize(
    "use",
    [
        lambda rows, table: jnp.where(table[:3] == 0, 0, rows),
        lambda rows, table: frozen(rows, table) if rows.sum() < 99 else rows,
    ],
    ids=["mask", "cannot be traced"],
)
def test_array_that_may_be_a_buffer_is_only_doubted(use):
    model = WithATable(eqx.nn.Linear(4, 4, key=KEY), jnp.ones((9, 4)), use)
    with pytest.warns(tc.ContractWarning, match="No gradient reaches table"):
        tc.verify(model, backward=True)


def test_model_that_is_stopped_throughout_is_a_fault():
    with pytest.raises(tc.ContractError, match="No gradient reaches"):
        tc.verify(in_equinox(lambda ops, a, b, stop: stop(a * b)), backward=True)


@each_kind
def test_gradient_that_is_not_finite_is_named(make):
    model = make(lambda ops, a, b, stop: a + ops.sqrt(b - stop(b)))
    with pytest.raises(tc.ContractError, match="gradient of .*second.* has a NaN or an infinity"):
        tc.verify(model, backward=True)


def test_norm_at_zero_is_found_in_a_loss_with_no_weights():
    def loss(distances_of):
        return tc.contract("float[3 4]", returns="float[] finite")(
            lambda points: jnp.mean((distances_of(points[:, None] - points[None]) - 1) ** 2)
        )

    sound = loss(lambda gaps: jnp.sqrt((gaps**2).sum(-1) + 1e-12))
    assert "reach every input" in str(tc.verify(sound, backward=True))
    with pytest.raises(tc.ContractError, match="(?s)gradient of points has a NaN.*a norm"):
        tc.verify(loss(functools.partial(jnp.linalg.norm, axis=-1)), backward=True)


def test_loss_need_not_have_a_gradient_for_its_targets_and_weights():
    @tc.contract("float[b] in (0, 1)", "float[b] in 0 or 1", "float[b]", "float[b]")
    def loss(p, target, weight, old):
        entropy = torch.xlogy(target, target).sum() + (p - old.detach()).sum()
        return nn.functional.binary_cross_entropy(p.mul_(0.9), target, weight) + entropy

    notes = " ".join(tc.verify(loss, backward=True).notes)
    assert "None reaches old" in notes and "No gradient was taken for weight" in notes
    with pytest.raises(tc.ContractError, match="No gradient reaches x"):
        tc.verify(ROWS(lambda x: torch.tensor(x.sum().item())), backward=True)


def test_error_of_the_backward_pass_is_reported():
    in_place = in_torch(lambda ops, a, b, stop: a.sigmoid().mul_(b))
    for target in (in_place, ROWS(lambda x: torch.sigmoid(x).add_(1))):
        with pytest.raises(tc.ContractError, match="(?s)inplace operation.*with backward=True"):
            tc.verify(target, backward=True)


class Mixed(nn.Module):
    """All that resembles a fault here is meant."""

    def __init__(self):
        super().__init__()
        self.frozen, self.inside = nn.Linear(4, 4).requires_grad_(False), nn.LazyLinear(4)
        self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)
        self.table, self.if_no_ids = nn.Embedding(9, 4, sparse=True), nn.Parameter(torch.ones(4))
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
        nn.init.zeros_(self.up.weight)

    @tc.contract("float32[b 4]", "int64[b] in [0, 9)")
    def forward(self, x, ids=None):
        x = self.frozen(x) + self.up(self.down(x))
        x = checkpoint(self.inside, x, use_reentrant=True)
        x = x + (self.if_no_ids if ids is None else self.table(ids))
        x = torch.stack([self.experts[i % 8](row) for i, row in enumerate(x)])
        return x.masked_fill(torch.arange(4) == 0, -torch.inf).log_softmax(1), x.argmax(1)

    @ROWS
    def encode(self, x):
        return self.down(x)


def test_lookalikes_pass_with_a_note():
    with torch.no_grad():
        notes = " ".join(tc.verify(Mixed(), backward=True).notes)
    assert "reach every trainable weight (24)" in notes
    assert "The gradient of down.weight and down.bias is 0" in notes
    assert "None reaches if_no_ids" in str(tc.verify(Mixed().encode, backward=True))


def test_teacher_of_a_function_needs_no_gradient():
    student, teacher = nn.Linear(4, 2), nn.Linear(4, 2)
    loss = ROWS(lambda x: (student(x) - teacher(x).detach()).square().mean())
    assert "None reaches Linear#2.weight" in str(tc.verify(loss, backward=True))


def test_doubts_only_warn():
    with pytest.warns(tc.ContractWarning, match="Every gradient is 0"):
        tc.verify(in_torch(lambda ops, a, b, stop: 0 * a * b), backward=True)
    layer = nn.Linear(4, 2)
    with pytest.warns(tc.ContractWarning, match="gradient of the input x has a NaN"):
        tc.verify(ROWS(lambda x: layer(x + (x - x).sqrt())), backward=True)


def test_statistics_of_linen_are_no_weights():
    module = flax.linen.BatchNorm(use_running_average=False)
    apply = ROWS(lambda variables, x: module.apply(variables, x, mutable="batch_stats")[0])
    variables = module.init(KEY, jnp.ones((3, 4)))
    target = functools.partial(apply, variables)
    for one in (target, ROWS(lambda x: apply(variables, x))):
        assert "every trainable weight (2)" in str(tc.verify(one, backward=True, backend="jax"))


def test_what_cannot_be_differentiated_is_not_passed_over():
    dense = flax.linen.Dense(4)
    params = dense.init(KEY, jnp.ones((3, 4)))["params"]
    with pytest.warns(tc.UncheckedWarning, match="weights: they were not found"):
        tc.verify(ROWS(lambda x: dense.apply({"params": params}, x)), backward=True, backend="jax")
    with pytest.warns(tc.UncheckedWarning, match="have no values"):
        tc.verify(in_torch(lambda ops, a, b, stop: a * b).to("meta"), backward=True)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradients_and_random_state_stay_as_they_were(is_reentrant):
    def combine(ops, a, b, stop):
        return checkpoint(nn.functional.dropout, a * b * scale, use_reentrant=is_reentrant)

    scale = torch.ones((), requires_grad=True)
    model = in_torch(combine)
    model.first.weight.grad = kept = torch.ones(4, 4)
    before = torch.get_rng_state()
    tc.verify(model, backward=True)
    assert model.first.weight.grad is kept and kept.eq(1).all()
    assert model.second.weight.grad is None and scale.grad is None
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("make", [in_nnx, in_equinox])
def test_jax_module_keeps_its_own_attributes(make):
    model, reference = (make(lambda ops, a, b, stop: a * b) for _ in range(2))
    first, x = model.first, jnp.arange(12.0).reshape(3, 4)
    tc.verify(model, backward=True)
    assert model.first is first
    np.testing.assert_array_equal(model(x), reference(x))


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_on_other_backends(backend):
    program = """
        import keras, tensor_contracts as tc
        from keras import layers
        inputs = {"ids": keras.Input((3,), batch_size=2)}
        y = layers.Dense(4, use_bias=False, name="head")(layers.Embedding(9, 4)(inputs["ids"]))
        print(tc.verify(keras.Model(inputs, layers.Dropout(0.1)(y)), backward=True, causal="t"))
        try:
            cut = layers.Dense(4, use_bias=False)(keras.ops.stop_gradient(y))
            tc.verify(keras.Model(inputs, cut), backward=True)
        except tc.ContractError as error:
            print(error)
    """
    printed = python(program, KERAS_BACKEND=backend).stdout
    assert "reach every trainable weight (2)" in printed and "No output depends" in printed
    assert "and head/kernel (2 of 3" in printed


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="numpy does not have"):
        tc.verify(ROWS(lambda x: x), backend="numpy", backward=True)
    with pytest.raises(ValueError, match="no trainable weight and no input of floats"):
        tc.verify(tc.contract("int64[b]")(lambda x: x), backend="torch", backward=True)
