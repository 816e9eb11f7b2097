"""Without a watch, a running graph tells which value failed, where, and among what."""

import pkgutil
import re

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor_contracts as tc
from tensor_contracts.backends.tensorflow import digests

GRID = np.array([[0.5, 0.25, 0.0], [1.0, 7.5, -2.0]], np.float32)


def checked(spec):
    return tc.contract(x=spec)(lambda x: x)


def message_of(function, *args):
    with pytest.raises(Exception, match="Contract violated") as caught:
        jax.block_until_ready(function(*args))
    return str(caught.value)


def in_tensorflow(spec, x, shape=None):
    signature = [tf.TensorSpec(shape, x.dtype)]
    text = message_of(tf.function(checked(spec), signature, autograph=False), x)
    return re.sub(r"[\[\]]", "", text[text.index("assertion failed") :])


@pytest.mark.parametrize("shape", [None, [None, 3], [2, 3]], ids=str)
def test_tensorflow_gives_the_value_its_position_and_the_extremes(shape):
    text = in_tensorflow("float[b 3] in [0, 1]", GRID, shape)
    assert "The first is 7.5 at 1 1 in the shape 2 3 and 2 fail in all" in text
    assert "The values span -2 to 7.5" in text


def test_tensorflow_leaves_nans_out_of_the_extremes():
    text = in_tensorflow("float[b 3] finite", np.where(GRID == 1, np.nan, GRID))
    assert "The first is nan at 1 0" in text and "span -2 to 7.5" in text


def test_tensorflow_gives_sums_and_large_integers_exactly():
    assert "The first is 0.75 at 0 in" in in_tensorflow("float[b 3] sums to 1 over -1", GRID)
    assert f"The first is {2**60 + 1} at 1" in in_tensorflow(
        "int[b] in [0, 9]", np.array([3, 2**60 + 1])
    )


def test_tensorflow_gives_no_position_in_a_ragged_tensor():
    function = tf.function(checked("int[b _] in [0, 9]"), autograph=False)
    text = message_of(function, tf.ragged.constant([[1], [2, 12]]))
    assert "[12] [and] [1] [of] [3] [fail. The values span] [1] [to] [12]" in text


@pytest.mark.parametrize(
    ("make", "says", "digest_has"),
    [
        (tf.constant, "It gives False at] [1 1] [in the shape] [2 2] [and] [1]", ["1", "1"]),
        (tf.ragged.constant, "It gives False for] [1] [of] [4] [elements.]", []),
    ],
)
def test_tensorflow_does_not_quote_the_answers_of_a_predicate_as_data(make, says, digest_has):
    function = tf.function(tc.contract(require=lambda x: x < 9)(lambda x: x), autograph=False)
    text = message_of(function, make([[1, 2], [3, 12]]))
    assert says in text and "span" not in text
    _, digest = digests.failure_in(text)  # as a watch reads it back
    assert (digest.failed, digest.position) == (1, digest_has)


def test_xla_says_where_the_callback_is():
    path = "tensor_contracts.integrations.keras.Watch"
    with pytest.warns(tc.UncheckedWarning, match=path):
        tf.function(checked("float[b 3] finite"), autograph=False, jit_compile=True)(GRID)
    assert pkgutil.resolve_name(path)


def test_tensorflow_logs_the_same_in_the_mode_warn(capfd):
    with tc.configure(mode="warn"):
        tf.function(checked("float[b 3] in [0, 1]"), autograph=False)(GRID)
    assert "The first is 7.5 at [1 1]" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("spec", "x"),
    [
        ("float[b 3] in [0, 1]", GRID),
        ("float[b 3] finite", np.where(GRID == 1, np.nan, GRID)),
        ("float[b 3] sums to 1 over -1", GRID),
        ("float[] in [0, 1]", np.float32(2)),
        ("int[b] in [0, 3)", np.array([1, 2, 3], np.int8)),
        ("float[b] in [0, 1]", np.array([0, 30, 200, 255], np.float16)),
    ],
)
def test_jax_says_what_an_eager_call_does(spec, x):
    eager = message_of(checked(spec), jnp.asarray(x))
    text = message_of(jax.jit(checked(spec)), x)
    assert re.search("it has (.*)", eager)[1] in text
    assert re.findall("Hint: .*", eager) == re.findall("Hint: .*", text)[:1]


def test_jax_gives_no_hint_of_bytes_for_one_outlier():
    x = np.array([0.1, 0.2, 200, 0.3], np.float32)
    assert "Hint" not in message_of(jax.jit(checked("float[b] in [0, 1]")), x)


@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_jax_tells_of_the_first_sample_that_fails_under_vmap_and_grad(compile_):
    gradient = jax.grad(lambda x: checked("float[3] in [0, 1]")(x).sum())
    text = message_of(compile_(jax.vmap(gradient)), GRID)
    assert "It has 7.5 at [1] (2 of 3 elements; they span -2 to 7.5)." in text


def test_jax_gives_a_bound_that_is_traced():
    function = jax.jit(tc.contract(x="int[b] in [0, {n})")(lambda x, n: x))
    assert "It has 5 at [1]" in message_of(function, np.array([1, 5]), 4)


@pytest.mark.parametrize("on", ["instance", "class"])
def test_a_stock_keras_loss_is_named_by_its_own_class(on):
    contract = tc.contract(y_true="real[b] in [0, 3)")
    stock = keras.losses.SparseCategoricalCrossentropy
    loss = contract(stock()) if on == "instance" else contract(type("Strict", (stock,), {}))()
    text = message_of(loss, np.array([3]), np.ones((1, 3), "f"))
    assert f"Contract violated in {type(loss).__name__}.call" in text
    assert "LossFunctionWrapper" not in text


def scanned(function, rows):
    return jax.lax.scan(lambda total, row: (total + function(row), None), 0.0, rows)[0]


LOOPS = {
    "scan": scanned,
    "remat": lambda function, rows: scanned(jax.checkpoint(function), rows),
    "map": lambda function, rows: jax.lax.map(function, rows).sum(),
    "fori": lambda f, rows: jax.lax.fori_loop(0, 2, lambda i, total: total + f(rows[i]), 0.0),
    "jit in a scan": lambda function, rows: scanned(jax.jit(function), rows),
    "cond in a scan": lambda f, rows: scanned(
        lambda x: jax.lax.cond(x[0] > 0, f, jnp.sum, x), rows
    ),
    "scan in a scan": lambda function, rows: scanned(lambda x: scanned(function, x[None]), rows),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_jax_keeps_a_clause_in_a_loop_that_is_differentiated(loop):
    def loss(weights, rows):
        return LOOPS[loop](lambda row: (checked("float[3] in [0, 1]")(row) * weights).sum(), rows)

    gradient = jax.jit(jax.grad(loss))
    assert gradient(jnp.ones(3), GRID.clip(0, 1)).tolist() == [1.5, 1.25, 0]
    assert "It has 7.5 at [1]" in message_of(gradient, jnp.ones(3), GRID)
