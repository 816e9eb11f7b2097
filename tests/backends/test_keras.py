"""Keras on its three backends."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor_contracts as tc
from tests.expect import python, violation


@keras.saving.register_keras_serializable("tests")
class Gate(keras.layers.Layer):
    supports_masking = True

    @tc.contract(x="self.dtype[b t d]", mask="bool[b t]", returns="self.dtype[b t d]")
    def call(self, x, mask=None, training=False):
        return x * keras.ops.cast(mask, x.dtype)[..., None] + float(training)


def gated_model():
    ids = keras.Input([None], dtype="int32")
    embedded = keras.layers.Embedding(4, 2, "ones", mask_zero=True)(ids)
    return keras.Model(ids, Gate()(embedded))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_stops_at_eight_rows_against_one(jit_compile):
    def plain(target, pred):
        return keras.ops.mean((pred - target) ** 2)

    def fit(loss, rows):
        batches = lambda: [(np.ones((8, 3), "f"), np.zeros((rows, 4), "f"))]  # noqa: E731
        signature = (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 4]))
        data = tf.data.Dataset.from_generator(batches, output_signature=signature).repeat()
        model = keras.Sequential([keras.layers.Dense(4, kernel_initializer="ones")])
        model.compile("sgd", loss, jit_compile=jit_compile)
        # Several steps a call keep the batch unknown while tracing.
        model.steps_per_execution = 2
        return model.fit(data, steps_per_epoch=2, verbose=0).history["loss"]

    checked = tc.contract("[b 4]", "[b 4]")(plain)
    assert fit(checked, 8) == fit(plain, 8)
    with violation("pred", says=("8", "1")) as caught:
        fit(checked, 1)
    assert isinstance(caught.value, tf.errors.OpError)


def test_mask_and_training_reach_the_layer_and_the_file_loads(tmp_path):
    ids = np.array([[1, 0]])
    gated_model().save(tmp_path / "gated.keras")
    model = keras.saving.load_model(tmp_path / "gated.keras")
    assert model.predict(ids, verbose=0).tolist() == [[[1, 1], [0, 0]]]
    assert model(ids, training=True).numpy().tolist() == [[[2, 2], [1, 1]]]


@pytest.mark.parametrize("activation", [keras.activations.sigmoid, tf.sigmoid])
def test_logits_are_found_behind_a_given_shape(activation):
    def plain(pred):
        return keras.losses.binary_crossentropy(tf.zeros([1, 1]), pred)

    def run(loss):
        signature = [tf.TensorSpec([None, None])]
        return tf.function(lambda x: loss(activation(x)), input_signature=signature)([[30.0]])

    assert run(tc.contract("[b 1]")(plain)) == run(plain) == 30


def test_mask_is_found_behind_a_given_shape():
    has_mask = tc.contract("[b 3 2]")(lambda x: tf.constant(x._keras_mask is not None))
    embedding = keras.layers.Embedding(4, 2, mask_zero=True)
    signature = [tf.TensorSpec([None, None], tf.int32)]
    assert tf.function(lambda ids: has_mask(embedding(ids)), input_signature=signature)([[1, 0, 0]])


def test_placeholder_is_checked_as_far_as_it_is_known():
    function = tc.contract("float32[b 4] finite @gpu", "[b n]")(lambda x, y: x)
    assert isinstance(function(keras.Input([4]), keras.Input([None])), keras.KerasTensor)
    with violation("x", kind="shape"):
        function(keras.Input([5]), keras.Input([None]))


def test_layer_that_someone_else_wrote_stays_itself(tmp_path):
    layer = keras.layers.Dense(2)
    assert tc.contract("[b 3] finite", returns="self.dtype[b 2]")(layer) is layer
    model = keras.Sequential([keras.Input([3]), layer])
    model.save(tmp_path / "model.keras")
    ones = np.ones((1, 3), "f")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(ones), model(ones)
    )
    for same in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(same) is keras.layers.Dense
        np.testing.assert_array_equal(same(ones), layer(ones))
        with violation("inputs"):
            same(ones * np.nan)


def test_loss_that_someone_else_wrote():
    loss = tc.contract("[b 2]", "[b 2]")(keras.losses.MeanSquaredError())
    assert loss(tf.ones([3, 2]), tf.zeros([3, 2])) == 1
    with violation("y_pred"):
        loss(tf.ones([3, 2]), tf.zeros([1, 2]))


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_builds_trains_and_fails_on_every_backend(backend):
    program = """
        import warnings, keras, numpy as np, pytest, tensor_contracts as tc
        warnings.simplefilter("error", tc.UncheckedWarning)

        class Resample(keras.layers.Layer):
            def build(self, shape):
                self.scale = self.add_weight(shape=(), initializer="ones")

            @tc.contract("self.dtype[b h w 3] in [2, 9]", returns="[b h w 3]", require="h % 2 == 0")
            def call(self, x):
                tc.check(self.scale, "float32[]")
                small = keras.ops.max_pool(x, 2, 2) * self.scale
                return keras.ops.repeat(keras.ops.repeat(small, 2, 1), 2, 2)

        images = keras.Input([None, None, 3])
        model = keras.Model(images, keras.layers.GlobalAveragePooling2D()(Resample()(images)))
        model.compile("sgd", tc.contract("[b 3]", "[b 3] finite")(lambda t, p: (t - p) ** 2))
        good, targets = np.full((4, 4, 6, 3), 2, "f"), np.ones((4, 3), "f")
        assert model.fit(good, targets, verbose=0).history["loss"] == [1]
        with pytest.raises(Exception, match="x (has values that fail|breaks)"):
            model.fit(good * 0, targets, verbose=0)
        with pytest.raises(Exception, match="Contract violated"):
            model(np.full((4, 4, 5, 3), 2, "f"))
        with pytest.raises(Exception, match="x has size 1 on axis 3"):
            Resample()(keras.Input([4, 4, 1]))

        class Placed(keras.layers.Dense):
            @tc.contract("[b 3]", device="self")
            def call(self, x):
                return super().call(x)

        placed = Placed(2)
        placed(keras.Input([3]))
        assert placed(np.ones((1, 3), "f")).shape == (1, 2)
        print(keras.backend.backend())
    """
    assert python(program, KERAS_BACKEND=backend).stdout.split()[-1] == backend


def test_contract_on_a_metric_holds_its_updates():
    metric = tc.contract("real[b]", "float[b c]")(keras.metrics.SparseCategoricalAccuracy())
    assert metric(np.arange(2), np.eye(2)) == 1
    for update in (metric, metric.update_state):
        with violation("y_pred"):
            update(np.arange(2), np.eye(3))


def test_contract_on_a_model_that_has_already_trained():
    model, x = keras.Sequential([keras.layers.Dense(1)]), np.ones((2, 4), "f")
    model.compile("sgd", "mse")
    runs = (lambda: model.fit(x, x[:, :1], verbose=0), lambda: model.predict(x, verbose=0))
    for run in runs:
        run()
    tc.contract("[b 99]")(model)
    for run in runs:
        with violation("inputs"):
            run()


def test_sums_under_a_mixed_policy():
    @tc.contract(y_pred="float[b c] sums to 1 over c")
    def loss(y_true, y_pred):
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred)

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = keras.Sequential([keras.layers.Dense(50, "softmax")])
        model.compile("sgd", loss)
        history = model.fit(np.random.rand(32, 4), np.arange(32), verbose=0).history
    finally:
        keras.config.set_dtype_policy("float32")
    assert np.isfinite(history["loss"]).all()
