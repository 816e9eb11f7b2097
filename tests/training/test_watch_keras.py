"""`watch` on Keras: eagerly, in `fit`'s graph, under XLA, and in loops of the user's own."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tensor_contracts as tc
from tests.expect import python, violation
from tests.training.keras_networks import (
    Classifier,
    around,
    data,
    fit,
    log_of_negative,
    root_of_zero,
)

MODES = {
    "graph": {"jit_compile": False},
    "eager": {"run_eagerly": True},
    "xla": {"jit_compile": True},
    "graph, 2 steps": {"jit_compile": False, "steps_per_execution": 2},
    "xla, 2 steps": {"jit_compile": True, "steps_per_execution": 2},
}


@pytest.fixture(params=MODES)
def options(request):
    return MODES[request.param]


@contextlib.contextmanager
def refused(model, path, kind=None, says=(), optimizer=None):
    with violation(path, kind, says) as caught, tc.watch(model, optimizer):
        yield
    assert type(caught.value) is tc.ContractError and caught.value.violations


@pytest.mark.parametrize(
    ("function", "says"), [(log_of_negative, "forward"), (root_of_zero, "backward")]
)
def test_a_nan_in_fit_is_traced_before_the_update(options, function, says):
    model = around(function, **options)
    before = [weight.numpy() for weight in model.trainable_weights]
    with refused(model, "middle", "value", [f"in its {says} pass", "at step 1"]):
        fit(model)
    np.testing.assert_equal([weight.numpy() for weight in model.trainable_weights], before)


def test_a_nan_in_the_data_gives_its_step_and_sample(options):
    x, model = data()[0], around(**options)
    x[9, 1] = np.nan
    with refused(
        model, model.__class__.__name__, "value", ["at step 3", "in sample 1 of the batch"]
    ):
        fit(model, x)


def test_the_losses_are_the_same(options):
    x = data(14)[0]
    expected = fit(around(**options), x, epochs=2, validation_data=data())
    with tc.watch(model := around(**options)):
        assert fit(model, x, epochs=2, validation_data=data()) == expected


@pytest.mark.parametrize("mode", ["graph", "eager", "xla"])
def test_evaluate_predict_and_single_batches(mode):
    model, (x, y) = around(log_of_negative, **MODES[mode]), data()
    model.predict(x, verbose=0)  # traced before the watch
    for run in (
        lambda: model.predict(x, verbose=0),
        lambda: model.evaluate(x, y, verbose=0),
        lambda: model.train_on_batch(x, y),
        lambda: model(x),
    ):
        with refused(model, "middle", "value"):
            run()


def test_a_nan_that_the_loss_made():
    model = around(loss=lambda y, p: root_of_zero(p))
    with refused(model, "Functional", "value", "The loss made it"):
        fit(model)


def test_a_minus_infinity_is_blamed_only_where_it_does_harm():
    with refused(model := around(lambda x: ops.log(x * 0)), "middle", "value", "first -inf"):
        fit(model)
    masked = layers.Lambda(lambda x: ops.where(ops.arange(4) > 2, -np.inf, x))
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), masked])
    model.compile("sgd", lambda y, p: ops.sum(ops.softmax(p)[:, :3] * y))
    with tc.watch(model):
        assert np.isfinite(fit(model)).all()


class Inline(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, layers.Dense(8), layers.Dense(3)

    def call(self, x):
        return self.last(self.function(self.first(x)))


@pytest.mark.parametrize("function", [log_of_negative, root_of_zero])
def test_code_between_layers_is_its_models(function):
    model = keras.Sequential([Inline(function)], name="outer")
    model.layers[0].name = "block"
    model.compile("sgd", "mse")
    with refused(model, "block", "value"):
        fit(model)


def test_the_replay_has_the_same_dropout():
    class Rare(layers.Layer):
        def __init__(self):
            super().__init__(name="rare")
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            return x / keras.random.dropout(ops.ones(()), 0.05, seed=self.seeds)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), Rare()])
    model.compile(keras.optimizers.SGD(1e-4), "mse", jit_compile=False)
    with refused(model, "rare", "value"):
        fit(model, data(800)[0])


@pytest.mark.parametrize("mode", ["graph", "eager", "xla"])
def test_an_overflow_that_loss_scaling_skips_is_fine(mode):
    def scaled(function):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**24)
        keras.config.set_dtype_policy("mixed_float16")
        try:
            return around(function, optimizer, **MODES[mode])
        finally:
            keras.config.set_dtype_policy("float32")

    expected = fit(scaled(ops.tanh), epochs=5)
    with tc.watch(model := scaled(ops.tanh)):
        assert fit(model, epochs=5) == expected
    assert 1 < model.optimizer.dynamic_scale.numpy() < 2.0**24
    with refused(model := scaled(log_of_negative), "middle", "value"):
        fit(model)


def test_sparse_gradients_masks_and_accumulation():
    def make():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.Embedding(9, 4, mask_zero=True), layers.GRU(3)])
        model.compile(keras.optimizers.AdamW(gradient_accumulation_steps=2), "mse")
        return model

    tokens = np.arange(60).reshape(12, 5) % 9
    expected = fit(make(), tokens)
    with tc.watch(model := make()):
        assert fit(model, tokens) == expected


@pytest.mark.parametrize("compile_", [lambda step: step, tf.function])
def test_a_loop_of_the_users_own(compile_):
    model, optimizer = around(root_of_zero), keras.optimizers.SGD()

    @compile_
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    with refused(model, "middle", "value", "backward", optimizer):
        step(data()[0])
    step(data()[0])
    assert optimizer.iterations.numpy() == 1


def test_what_a_users_graph_cannot_check_is_told():
    model = around()
    with pytest.warns(tc.UncheckedWarning, match="applies no gradients"), tc.watch(model):
        tf.function(lambda x: model(x))(data()[0])


def test_channels_first_gets_the_transpose(options):
    stem = layers.Conv2D(3, 8, name="stem")
    model = keras.Sequential([keras.Input((8, 8, 3)), stem, layers.Flatten()])
    model.compile("sgd", "mse", **options)
    with refused(model, "stem", "shape", "keras.ops.transpose(inputs, (0, 2, 3, 1))"):
        fit(model, np.zeros((4, 3, 8, 8), "f"))


def test_a_layer_is_named_by_its_attribute():
    model = Classifier(24)
    model(np.zeros((2, 2, 2, 3), "f"))
    with refused(model, "conv1", "shape", ["float32[2 3 2 2]", "kernel float32[1 1 3 6]"]):
        model(np.zeros((2, 3, 2, 2), "f"))
    with refused(model, "conv1", "dtype", 'keras.ops.cast(inputs, "float32") / 255'):
        model(np.zeros((2, 2, 2, 3), "uint8"))


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_an_operation_that_fails_only_when_the_graph_runs(mode):
    model = keras.Sequential([layers.Embedding(9, 3, name="words"), layers.GlobalMaxPooling1D()])
    model.compile("sgd", "mse", **MODES[mode])
    tokens = np.ones((12, 5), "int32")
    tokens[5, 2] = 12
    with refused(model, "words", "value", ["at step 2", "12 is not in [0, 9)"]):
        fit(model, tokens)


def test_the_users_own_error_passes_untouched():
    def fail(x):
        raise ValueError("my own check of the shape")

    model = Inline(fail)
    with pytest.raises(ValueError, match="my own check"), tc.watch(model):
        model(data()[0])


@pytest.mark.parametrize("samples", [8, 7])
@pytest.mark.parametrize("mode", ["graph", "eager", "xla"])
def test_a_reshape_that_cuts_samples(mode, samples):
    images, model = np.ones((samples, 4, 4, 3), "f"), Classifier(24 * 2)
    model.compile("sgd", lambda y, p: ops.mean(p), **MODES[mode])
    says = ["keras_networks.py", "rows = ops.reshape", "fc1 should then have 96 input features"]
    with refused(model, "Classifier", "shape", says):
        fit(model, images)
    for features in (96, 6):  # one row for each sample, and one for each pixel
        model = Classifier(features)
        model.compile("sgd", lambda y, p: ops.mean(p), **MODES[mode])
        with tc.watch(model):
            assert np.isfinite(fit(model, images)).all()


def test_heads_folded_into_the_batch_and_back_are_fine():
    model = Inline(lambda x: ops.reshape(ops.softmax(ops.reshape(x, (-1, 4))), (-1, 8)))
    model.compile("sgd", "mse")
    with tc.watch(model):
        assert np.isfinite(fit(model, data(7)[0])).all()


def test_optimizers():
    model, other = around(), around()
    other.optimizer.build(other.trainable_weights)
    with violation("Functional", "structure", "not the model's"), tc.watch(model, other.optimizer):
        pass
    model = Inline(ops.stop_gradient)
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning) as seen, tc.watch(model):
        fit(model)
    assert "kernel" in str(seen.pop(tc.ContractWarning).message)


@pytest.mark.parametrize("mode", ["graph", "eager", "xla"])
def test_warn_and_off(mode):
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="middle") as seen:
        with tc.watch(model := around(root_of_zero, **MODES[mode])):
            fit(model)
    assert sum(one.category is tc.ContractWarning for one in seen) == 1
    assert model.optimizer.iterations.numpy() == 3
    with tc.configure(mode="off"), tc.watch(model := around(root_of_zero, **MODES[mode])):
        assert np.isnan(fit(model)).all()


def classes():
    patched = (keras.Layer, keras.Model, keras.Optimizer, keras.optimizers.LossScaleOptimizer)
    return [dict(vars(cls)) for cls in patched]


@pytest.mark.parametrize("spoiled", [False, True])
def test_nothing_is_left_and_the_model_saves(spoiled, tmp_path):
    x, _ = data()
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    model.compile("adam", "mse")
    fit(model)
    # Keras itself leaves marks when it saves and exports.
    model.save(tmp_path / "before.keras")
    model.export(tmp_path / "before", verbose=False)
    before = classes(), [sorted(vars(one)) for one in (model, *model.layers, model.optimizer)]
    with contextlib.suppress(tc.ContractError), tc.watch(model):
        model.save(tmp_path / "during.keras")
        model.export(tmp_path / "exported", verbose=False)
        fit(model, x * np.nan if spoiled else x)
    assert (
        classes(),
        [sorted(vars(one)) for one in (model, *model.layers, model.optimizer)],
    ) == before
    model.save(tmp_path / "after.keras")
    np.testing.assert_equal(keras.saving.load_model(tmp_path / "after.keras")(x).numpy(), model(x))
    assert keras.saving.load_model(tmp_path / "during.keras")(x).shape == (12, 3)
    assert b"PyFunc" not in (tmp_path / "exported" / "saved_model.pb").read_bytes()
    assert np.isnan(fit(model, x * np.nan)).all()


ON_ANOTHER_BACKEND = """
    import numpy as np, pytest, keras, warnings
    import tensor_contracts as tc
    from tests.expect import violation
    from tests.training.keras_networks import *

    expected = fit(around())
    model = Classifier(24)
    model(np.zeros((2, 2, 2, 3), "f"))
    if keras.backend.backend() == "jax":
        with pytest.warns(tc.UncheckedWarning, match="batch: on Keras"), tc.watch(model):
            pass
        warnings.simplefilter("ignore", tc.UncheckedWarning)
    else:
        for function, says in ((log_of_negative, "forward"), (root_of_zero, "backward")):
            with violation("middle", "value", says), tc.watch(spoiled := around(function)):
                fit(spoiled)
        normed = keras.Sequential([layers.Lambda(ops.log), layers.BatchNormalization()])
        normed.add(layers.Dense(3))
        normed.compile("sgd", "mse")
        with violation("", "value"), tc.watch(normed):
            fit(normed)
        assert all(np.isfinite(weight).all() for weight in normed.get_weights())
        with violation("Classifier", "shape", "fc1 should then have 72"), tc.watch(model):
            model(np.zeros((2, 4, 3, 3), "f"))
    with violation("conv1", "shape", "channels first, not last"), tc.watch(model):
        model(np.zeros((2, 3, 2, 2), "f"))
    with tc.watch(model := around()):
        assert fit(model) == expected
    print("passed")
"""


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_on_another_backend(backend, request):
    done = python(ON_ANOTHER_BACKEND, cwd=request.config.rootpath, KERAS_BACKEND=backend)
    assert done.stdout.strip() == "passed"
