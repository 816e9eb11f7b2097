"""`watch` on JAX: NaNs, what it takes, and that it leaves a valid step alone."""

import contextlib
import copy
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import tensor_contracts as tc

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
Y = np.arange(6) % 3
W = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


def sgd(loss_of, **options):
    """A pure step, for `loss_of(scores)`."""

    def step(w, x):
        loss, gradient = jax.value_and_grad(lambda w: loss_of(x @ w))(w)
        return w - 0.1 * gradient, loss

    return jax.jit(step, **options)


def failure(step, *args, **options):
    with pytest.raises(tc.ContractError) as caught:
        tc.watch(step, **options)(*args)
    return " ".join(str(caught.value).split())


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@functools.cache
def _compile_events():
    """One listener serves all tests, since old releases of JAX cannot remove one."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: events.extend([event] * event.endswith("backend_compile_duration"))
    )
    return events


@contextlib.contextmanager
def compiles():
    seen, before = [], len(_compile_events())
    yield seen
    seen += _compile_events()[before:]


def nnx_parts(**options):
    model = nnx.Linear(4, 3, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @functools.partial(nnx.jit, **options)
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.linalg.norm(m(x), axis=1).mean())(model)
        optimizer.update(model, gradients)
        return loss

    return model, optimizer, step


@pytest.mark.parametrize(
    ("loss_of", "says"),
    [
        (lambda s: jnp.log(s).mean(), "NaN in its forward pass, by log.|A logarithm needs"),
        (lambda s: jnp.exp(1e3 * s).mean(), "inf in its forward pass, by exp.|exp overflows"),
        (lambda s: (s / (s - s)).mean(), "inf in its forward pass, by div.|A divisor is 0"),
        (lambda s: jnp.sqrt(0 * s).mean(), "backward pass, by sqrt.|no finite gradient at 0"),
        (lambda s: jnp.linalg.norm(0 * s), "NaN in its backward pass, by norm.|no finite gradient"),
        (lambda s: jnp.where(s > 0, jnp.sqrt(s), 0).sum(), "forward pass, by sqrt.|A where or a"),
        (lambda s: jax.nn.softmax(jnp.where(s > 99, s, -jnp.inf)).sum(), "by softmax.|whole row"),
    ],
    ids=["log", "exp", "div", "sqrt", "norm", "where", "masked row"],
)
def test_first_nan_is_named_by_operation_and_line(loss_of, says):
    message = failure(sgd(loss_of), W, X)
    assert f"test_watch_jax.py:{loss_of.__code__.co_firstlineno}:" in message
    assert all(phrase in message for phrase in ["in step at step 1", *says.split("|")]), message


def test_nan_that_is_masked_is_not_blamed_for_a_later_one():
    def loss_of(scores):
        harmless = jnp.where(X[:, :3] > 0, jnp.log(X[:, :3]), 0)
        attention = jax.nn.softmax(jnp.where(np.tri(6, 3, dtype=bool), scores, -jnp.inf))
        return jnp.arccos(harmless + attention + 5).mean()

    assert "forward pass, by acos" in failure(sgd(loss_of), W, X)


@pytest.mark.parametrize("through", ["scan", "cond", "while", "checkpoint", "jit"])
def test_nan_is_found_inside_loops_and_calls(through):
    def root(x):
        return jnp.sqrt(x - 2)

    inner = {
        "scan": lambda x: jax.lax.scan(lambda c, _: (root(c), c), x, length=3)[0],
        "cond": lambda x: jax.lax.cond(x > 0, lambda x: root(x - 5), jnp.log, x),
        "while": lambda x: jax.lax.while_loop(lambda c: c > 0, root, x),
        "checkpoint": jax.checkpoint(lambda x: root(-x)),
        "jit": jax.jit(lambda x: root(-x)),
    }[through]
    assert "return jnp.sqrt(x - 2)" in failure(jax.jit(lambda x: inner(x) + 1), 5.0)


def test_bad_input_and_bad_weight_are_named():
    step = sgd(lambda scores: (scores**2).mean())
    assert "The input x holds NaN" in failure(step, W, np.where(X > 1, np.nan, X))
    assert "w held inf before the call" in failure(step, np.where(W > 0.9, np.inf, W), X)


def test_nan_from_the_optimizer_is_told_from_one_in_the_gradients():
    adam = optax.adam(0.1, eps=0)

    @jax.jit
    def step(w, state):
        updates, state = adam.update(jax.grad(lambda w: w[0].sum())(w), state)
        return optax.apply_updates(w, updates), state

    message = failure(step, W, adam.init(W))
    assert "their update made the first NaN, by div" in message and "adam.update(" in message


def test_metrics_masks_and_skipped_steps_may_be_nan_or_infinite():
    guarded = optax.apply_if_finite(optax.sgd(0.1), 5)

    def step(w, state, best, optimizer, scale):
        loss, gradient = jax.value_and_grad(lambda w: scale * (w**2).sum())(w)
        updates, state = optimizer.update(gradient, state)
        metrics = jnp.exp(1e3 * loss), jnp.abs(gradient).sum() / 0, jnp.maximum(best, loss)
        return optax.apply_updates(w, updates), state, loss, metrics

    watched = tc.watch(jax.jit(step, static_argnames="optimizer"))
    for optimizer, scale in ((optax.sgd(0.1), 1.0), (guarded, np.inf)):
        w, *_, metrics = watched(W, optimizer.init(W), np.inf, optimizer, scale)
        assert np.isfinite(w).all() and not np.isfinite(metrics).any()
    assert np.isinf(tc.watch(jax.jit(lambda x: jnp.where(x > 0, x, -jnp.inf)))(X)).any()


def test_mask_among_the_weights_may_stay_infinite_and_is_not_blamed():
    def loss_of(weights, x):
        return jnp.log((jax.nn.softmax(x @ weights[0] + weights[1]) * x[:, :3] ** 2).sum())

    def step(weights, x):
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss_of)(weights, x))

    weights = tc.watch(jax.jit(step))((W, np.array([0, 0, -np.inf], "float32")), X)
    assert weights[1][2] == -np.inf
    assert "backward pass, by log" in failure(jax.jit(step), weights, 0 * X)


def test_step_that_loss_scaling_skips_may_return_its_gradient():
    @tc.watch
    @jax.jit
    def step(w, scale):
        gradient = jax.grad(lambda w: scale * (w**2).sum())(w) / scale
        return jnp.where(jnp.isfinite(gradient).all(), w - gradient, w), gradient

    w, gradient = step(W, np.inf)
    assert (w == W).all() and np.isnan(gradient).all()


@pytest.mark.parametrize("options", [{}, {"donate_argnums": (0, 1)}], ids=["plain", "donated"])
def test_nnx_model_keeps_its_weights_when_a_step_fails(options):
    model, optimizer, step = nnx_parts(**options)
    step(model, optimizer, X)  # it is traced before the watch
    with pytest.raises(tc.ContractError, match="Linear at step 3\n.*backward pass, by norm"):
        with tc.watch(model, optimizer) as w:
            for x in (X, X, 0 * X):
                before = bits(nnx.state((model, optimizer)))
                step(model, optimizer, x)
    assert bits(nnx.state((model, optimizer))) == before
    assert [(one.check, one.layer, one.step) for one in w.findings] == [("finite", "Linear", 3)]
    step(model, optimizer, 0 * X)  # the watch has let go
    assert np.isnan(model.kernel[...]).all()


def test_nnx_watch_sees_only_its_model_and_counts_training_steps():
    (model, optimizer, step), (other, others, _) = nnx_parts(), nnx_parts()
    evaluate = nnx.jit(lambda model, x: model(x))
    with pytest.raises(tc.ContractError, match="at step 2\nThe input x holds NaN"):
        with tc.watch(model, optimizer):
            step(other, others, 0 * X)
            evaluate(model, X)
            assert "dot_general" in step.lower(model, optimizer, X).as_text()
            step(model, optimizer, X)
            evaluate(model, X * np.nan)


def test_contract_that_fails_in_the_trace_gets_the_step():
    class Unhashable:
        __hash__ = None

        @tc.contract(x="float[b 4]")
        def prepare(self, x):
            return x

    model = nnx_parts()[0]
    step = nnx.jit(lambda model, x: model(Unhashable().prepare(x)))
    with pytest.raises(tc.ContractError, match="This was at step 2"), tc.watch(model):
        step(model, X)
        step(model, W)


def test_nnx_step_can_be_watched_as_a_function():
    model, optimizer, step = nnx_parts()
    watched = tc.watch(step)
    watched(model, optimizer, X)
    with pytest.raises(tc.ContractError, match="step at step 2"):
        watched(model, optimizer, 0 * X)
    assert optimizer.step[...] == 1


def test_nnx_model_that_is_not_trained_under_nnx_jit_is_said_to_be_unchecked():
    model, optimizer, step = nnx_parts()
    with pytest.warns(tc.UncheckedWarning, match="no function under nnx.jit"), tc.watch(model):
        model(X)
    with pytest.warns(tc.UncheckedWarning, match="training steps"), tc.watch(model, optimizer):
        nnx.jit(lambda model: model(X))(model)
        optimizer.update(model, nnx.state(model))


def test_donated_argument_is_freed_by_a_step_that_passes_and_kept_by_one_that_fails():
    step = sgd(lambda scores: jnp.sqrt(scores**2).mean(), donate_argnums=0)
    for options in ({}, {"finite": False}):
        w, x = jnp.array(W), jnp.array(X)
        new, _ = tc.watch(step, **options)(w, x)
        assert w.is_deleted() and not x.is_deleted()
    assert "by sqrt" in failure(step, new, 0 * X)
    assert np.isfinite(new).all()


def linen_run(wrap):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.LayerNorm()(linen.Embed(7, 8)(tokens))
            x = x + linen.MultiHeadDotProductAttention(2)(x, mask=linen.make_causal_mask(tokens))
            return linen.Dense(7)(linen.gelu(x))

    tokens, adam = np.arange(20).reshape(4, 5) % 7, optax.adamw(0.01)
    shapes = jax.eval_shape(Net().init, jax.random.key(0), tokens)
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), shapes)

    @wrap
    @jax.jit
    def step(params, state, tokens):
        def loss_of(params):
            scores = Net().apply(params, tokens)
            return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[::-1]).mean()

        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, state = adam.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = jax.jit(adam.init)(params)
    with compiles() as seen:
        for _ in range(4):
            params, state, loss = step(params, state, tokens)
    return bits((params, state, loss)), len(seen)


def equinox_run(wrap):
    model, momentum = eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(0)), optax.sgd(0.1, 0.9)

    @wrap
    @eqx.filter_jit(donate="all-except-first")
    def step(x, model, state, name):
        def loss_of(model):
            return optax.softmax_cross_entropy(jax.vmap(model)(x), np.eye(3)[Y]).mean()

        updates, state = momentum.update(eqx.filter_grad(loss_of)(model), state)
        return eqx.apply_updates(model, updates), state, name

    state = momentum.init(eqx.filter(model, eqx.is_array))
    with compiles() as seen:
        for _ in range(4):
            model, state, name = step(X, model, state, name="static")
    return bits(eqx.filter(model, eqx.is_array)), name, len(seen)


@pytest.mark.parametrize("run", [linen_run, equinox_run])
def test_valid_run_is_the_same_to_the_bit_with_as_many_compiles(run):
    plain = run(lambda step: step)
    assert run(tc.watch) == plain and plain[-1] > 0


def test_step_is_traced_and_run_once_and_a_second_watch_compiles_nothing():
    traces, runs = [], []

    def loss_of(scores):
        traces.append(None)
        jax.debug.callback(lambda: runs.append(None))
        return jax.nn.log_softmax(jax.nn.softmax(scores)).sum()

    step = sgd(loss_of)
    for expected in (1, 0):
        with compiles() as seen, pytest.warns(tc.ContractWarning, match="wants logits"):
            tc.watch(step)(W, X)
        assert len(seen) == expected
    jax.effects_barrier()
    assert (len(traces), len(runs)) == (1, 2)


def test_equinox_step_names_its_nan():
    model = eqx.nn.Linear(4, 3, key=jax.random.key(0))
    step = eqx.filter_jit(eqx.filter_grad(lambda model, x: jnp.log(jax.vmap(model)(x) * 0).sum()))
    assert "by log" in failure(step, model, X)


def test_settings_hold():
    step = sgd(lambda scores: jnp.sqrt(scores).mean())
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="holds NaN") as seen:
        watched = tc.watch(step)
        assert np.isnan(watched(*watched(W, X)[:1], X)[0]).any()
    assert len(seen) == 1
    for setting in ({"mode": "off"}, {"values_every": 0}):
        with tc.configure(**setting):
            assert np.isnan(tc.watch(step)(W, X)[1])


def test_watched_step_stands_in_for_the_step():
    class Trainer:
        @tc.watch
        @functools.partial(jax.jit, static_argnums=0)
        def step(self, x, *, by=2):
            """Scales."""
            return {"x": x * by, "nothing": None}

    assert Trainer().step(1.0, by=3) == {"x": 3, "nothing": None}
    assert (Trainer.step.__name__, Trainer.step.__doc__) == ("step", "Scales.")
    assert Trainer.step.eval_shape(Trainer(), X)["x"].shape == X.shape
    assert copy.copy(Trainer.step).findings == []
    with pytest.raises(TypeError, match="incompatible shapes"):
        Trainer().step(X, by=W)


def test_clearing_the_cache_of_a_watched_step_has_it_traced_again():
    factors = [2]
    watched = tc.watch(jax.jit(lambda x: x * factors[-1]))
    assert watched(1.0) == 2
    factors.append(3)
    watched.clear_cache()
    assert watched(1.0) == 3


def test_step_that_cannot_be_watched_runs_and_says_so():
    watched = tc.watch(jax.jit(lambda x: x + 1))
    with pytest.warns(tc.UncheckedWarning, match="outermost step"):
        assert jax.grad(watched)(1.0) == 1
    with pytest.warns(tc.UncheckedWarning, match="jit is disabled"), jax.disable_jit():
        assert watched(1) == 2
    row = jnp.asarray(X[0])
    climb = functools.partial(jax.lax.while_loop, lambda i: i < 4, lambda i: i + 1 + (row[i] > 9))
    with pytest.warns(tc.UncheckedWarning, match="while_loop under vmap"):
        assert (tc.watch(jax.jit(jax.vmap(climb)))(Y) == 4).all()


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this release has no references")
def test_step_that_changes_a_reference_runs_and_says_so():
    total = jax.new_ref(jnp.zeros(()))
    with pytest.warns(tc.UncheckedWarning, match="reference"):
        tc.watch(jax.jit(lambda total: total.set(total[...] + 1)))(total)
    assert total[...] == 1


def test_what_cannot_be_watched_is_refused():
    step = jax.jit(jnp.sin)
    with pytest.raises(TypeError, match="under jax.jit"):
        tc.watch(lambda x: step(x))
    with pytest.raises(TypeError, match=r"step = tc.watch\(step\)"):
        tc.watch(linen.Dense(3))
    with pytest.raises(TypeError, match="no optimizer"):
        tc.watch(step, optax.sgd(0.1))
    with pytest.raises(TypeError, match="with block"), tc.watch(step):
        pass
    with pytest.raises(TypeError, match="with block"):
        tc.watch(nnx_parts()[0])(X)
