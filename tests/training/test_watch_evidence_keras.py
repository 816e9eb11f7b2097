"""What `watch` shows of an error in a Keras model on TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor_contracts as tc

IDS, LABELS = np.ones((4, 3), "int32"), np.arange(4)


def classifier(eager):
    layers = [keras.layers.Embedding(50, 4, name="tokens"), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input([3], dtype="int32"), *layers, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, run_eagerly=eager, jit_compile=False)
    return model


def fit(model, x, y):
    model.fit(x, y, batch_size=2, shuffle=False, verbose=0)


def places(watch):
    return [(one.check, one.layer, one.step) for one in watch.findings]


@pytest.mark.parametrize("eager", [False, True])
def test_a_token_past_the_embedding_is_listed_under_index(eager):
    model = classifier(eager)
    with pytest.raises(tc.ContractError, match="needs 51 rows"), tc.watch(model) as watch:
        fit(model, IDS * [[1], [1], [1], [50]], LABELS)
    assert places(watch) == [("index", "tokens", 2)]


@pytest.mark.parametrize("eager", [False, True])
def test_a_label_out_of_range_stays_tensorflows_error(eager):
    model = classifier(eager)
    with pytest.warns(tc.ContractWarning, match="label 10, but its scores are for 10 classes"):
        with pytest.raises(tf.errors.InvalidArgumentError), tc.watch(model) as watch:
            fit(model, IDS, LABELS + 7)
    assert places(watch) == [("labels", "Sequential", 2)]


class Attention(keras.layers.Layer):
    @tc.contract("float[b 3] in [0, 1]")
    def call(self, x):
        return x


class Block(keras.Model):
    def __init__(self, eager):
        super().__init__()
        self.attn, self.head = Attention(name="attn"), keras.layers.Dense(1)
        self.compile("sgd", "mse", run_eagerly=eager, jit_compile=False)

    def call(self, x):
        return self.head(self.attn(x))


TOO_LARGE = np.float32(IDS * [[1], [1], [1], [2]])


def test_a_contract_names_the_instance_and_the_step():
    says = r"This was in attn \(Attention\), at step 2\."
    with pytest.raises(tc.ContractError, match=says), tc.watch(model := Block(eager=True)):
        fit(model, TOO_LARGE, LABELS)
    with tc.configure(mode="warn"), tc.watch(model := Block(eager=True)):
        with pytest.warns(tc.ContractWarning, match=says):
            fit(model, TOO_LARGE, LABELS)


def test_a_contract_in_a_running_graph_names_the_instance_and_the_step():
    model = Block(eager=False)
    with pytest.raises(tc.ContractError) as watched, tc.watch(model):
        fit(model, TOO_LARGE, LABELS)
    assert "This was in attn (Attention), at step 2." in str(watched.value)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Contract violated") as unwatched:
        fit(model, TOO_LARGE, LABELS)
    assert "This was" not in str(unwatched.value)
