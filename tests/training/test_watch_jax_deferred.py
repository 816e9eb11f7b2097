"""Value clauses in a step of JAX under `watch(defer=True)`, and steps on several devices."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tensor_contracts as tc
from tests.backends.test_sharded_jax import cpu_devices
from tests.expect import python

LABELS = np.array([0, 1, 2, 1], "int32")


@tc.contract("float[b c] finite", "int[b] in [0, c)")
def picked(scores, labels):
    return (scores * jax.nn.one_hot(labels, scores.shape[1])).sum()


def test_failure_has_the_eager_report_and_the_step_and_leaves_the_weights():
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, labels):
        optimizer.update(model, nnx.grad(lambda m: picked(m(jnp.eye(4)), labels))(model))

    with pytest.raises(tc.ContractError) as eager:
        picked(jnp.ones((4, 3)), jnp.asarray(LABELS + 1))
    with pytest.raises(tc.ContractError) as deferred:
        with tc.watch(model, optimizer, finite=False, defer=True):
            for labels in (LABELS, LABELS + 1):
                before = np.array(model.kernel[...])
                step(model, optimizer, labels)
    assert deferred.value.violations == eager.value.violations
    assert "This was at step 2." in str(deferred.value)
    assert str(deferred.value).partition("Hint:")[1:] == str(eager.value).partition("Hint:")[1:]
    assert (model.kernel[...] == before).all()


@pytest.mark.parametrize("through", ["scan", "cond", "while", "vmap", "checkpoint"])
def test_clause_is_read_from_inside_loops_and_transforms(through):
    halve = tc.contract("float[] in [0, 9]")(lambda x: x / 2)
    step = {
        "scan": lambda xs: jax.lax.map(halve, xs),
        "cond": lambda xs: jax.lax.cond(xs[0] < 0, lambda: halve(xs[0]), lambda: halve(xs[1])),
        "while": lambda xs: jax.lax.while_loop(
            lambda at: at[0] < 3, lambda at: (at[0] + 1, halve(xs[at[0]])), (0, 0.0)
        )[1],
        "vmap": jax.vmap(halve),
        "checkpoint": jax.grad(lambda xs: jax.checkpoint(lambda x: halve(x) ** 2)(xs[1])),
    }[through]
    watched, good = tc.watch(jax.jit(step), defer=True), np.array([1, 2, 3], "float32")
    assert np.array_equal(watched(good), step(jnp.asarray(good)))
    with pytest.raises(tc.ContractError, match="it has 11"):
        watched(np.array([1, 11, 12], "float32"))


def test_clause_is_told_before_the_nan_that_it_explains_and_warns_once_in_that_mode():
    scores = np.where(np.eye(4, 3), np.nan, 1).astype("float32")
    with pytest.raises(tc.ContractError, match=r"scores breaks 'finite': it has NaN at \[0, 0\]"):
        tc.watch(jax.jit(picked), defer=True)(scores, LABELS)
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="it has 3") as seen:
        watched = tc.watch(jax.jit(lambda *xs: picked(*xs)), defer=True)
        assert [watched(np.ones((4, 3)), LABELS + 1) for _ in range(2)] == [3, 3]
    assert len(seen) == 1


ON_FOUR_DEVICES = """
    import contextlib, os, sys, warnings
    import jax, jax.numpy as jnp, numpy as np, pytest
    from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
    import tensor_contracts as tc

    warnings.simplefilter("error", tc.UncheckedWarning)
    warnings.simplefilter("error", tc.ContractWarning)
    rng = np.random.default_rng(0)
    W, X, Y = rng.random((4, 4), "f4"), rng.random((8, 4), "f4"), np.arange(8, dtype="i4") % 4

    @tc.contract("[d d]", "float[b d] in [0, 1]")
    def loss_of(w, x, y):
        return jnp.sqrt(jnp.take_along_axis(x * w.sum(0), y[:, None], 1)).mean()

    def in_shards(mesh):
        mean = lambda *xs: jax.lax.pmean(loss_of(*xs), "d")
        return jax.shard_map(mean, mesh=mesh, in_specs=(P(), P("d"), P("d")), out_specs=P())

    for kind in ("automatic", "explicit", "shard_map"):
        print(kind)
        types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
        mesh = jax.make_mesh((4,), ("d",), axis_types=types)
        rows, whole = NamedSharding(mesh, P("d")), NamedSharding(mesh, P())
        loss = in_shards(mesh) if kind == "shard_map" else loss_of
        declared = {"in_shardings": (whole, rows, rows), "out_shardings": (rows, None)}

        def step(w, x, y):
            value, gradient = jax.value_and_grad(loss)(w, x, y)
            return w - 0.01 * gradient, value

        def run(function, x=X, y=Y):
            return function(*jax.device_put((W, x, y), (whole, rows, rows)))

        set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
        with set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
            step = jax.jit(step, donate_argnums=0, **(declared if kind == "automatic" else {}))
            watched = tc.watch(step, defer=True)
            for got, plain in zip(run(watched), run(step)):
                assert np.array_equal(got, plain) and got.sharding == plain.sharding
            last = np.arange(8) == 7
            with pytest.raises(tc.ContractError, match="it has 5 at"):
                run(watched, x=np.where(last[:, None], 5, X))
            with pytest.raises(tc.ContractWarning, match="index 9"):
                run(watched, y=np.where(last, 9, Y))
            with pytest.raises(tc.ContractError, match="backward pass, by sqrt"):
                run(watched, x=np.where(last[:, None], 0, X))

    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    from jax.experimental.compilation_cache import compilation_cache
    compilation_cache.reset_cache()
    cached = lambda: [name for name in os.listdir(sys.argv[1]) if "loss_of" in name]
    jax.jit(loss_of)(W, X, Y)
    assert not cached()
    tc.watch(jax.jit(loss_of), defer=True)(W, X, Y)
    assert cached()
    with pytest.raises(Exception, match="Contract violated"):  # without defer, by its callback
        tc.watch(jax.jit(loss_of))(W, X + 1, Y)
"""


def test_sharded_steps_work_and_a_deferred_clause_is_written_to_the_persistent_cache(tmp_path):
    python(ON_FOUR_DEVICES, tmp_path, **cpu_devices(4))


def test_passing_step_stays_on_fast_dispatch_and_is_read_once():
    watched, scores = tc.watch(jax.jit(picked), defer=True), jnp.ones((4, 3))
    labels, entered = jnp.asarray(LABELS), []
    watched(scores, labels)

    def note(frame, event, function):
        entered.append(frame.f_code.co_name if event == "call" else None)
        entered.append(function if event == "c_call" else None)

    sys.setprofile(note)
    try:
        watched(scores, labels)
    finally:
        sys.setprofile(None)
    assert "cache_miss" not in entered and entered.count(np.asarray) == 1
