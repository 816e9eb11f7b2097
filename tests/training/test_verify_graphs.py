"""`verify` on TensorFlow, Keras and JAX."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
from jaxtyping import PRNGKeyArray

import tensor_contracts as tc
from tests.expect import python


class Jitter(keras.layers.Layer):
    def __init__(self, static, **options):
        super().__init__(**options)
        self.static = static

    @tc.contract("float32[b 4]", returns="float32[b 4]")
    def call(self, mean):
        return mean + tf.random.normal(mean.shape if self.static else tf.shape(mean))


@pytest.mark.parametrize("sizes", [None, {"b": 2}])
def test_static_batch_that_is_none_in_a_graph_is_found(sizes):
    with pytest.raises(tc.ContractError, match=r"(?s)traced with b unknown.*tf\.shape") as caught:
        tc.verify(Jitter(static=True), sizes=sizes)
    assert "at test_verify_graphs.py:" in str(caught.value) and "\x1b" not in str(caught.value)
    verified = tc.verify(Jitter(static=False), sizes=sizes, independent="b")
    assert verified.tried[-1].endswith("traced with b unknown")


def test_tf_function_either_way_round_and_as_a_method():
    def flatten(x):
        return tf.reshape(x, [x.shape[0], -1])

    def sound(x):
        if tf.reduce_sum(x) > 0:
            x = -x
        return tf.reshape(x, [tf.shape(x)[0], -1])

    contract = tc.contract("float32[b t 2]", returns="float32[b 2*t]")
    for wrap in (contract, lambda f: contract(tf.function(f)), lambda f: tf.function(contract(f))):
        assert tc.verify(wrap(sound)).backend == "tensorflow"
        with pytest.raises(tc.ContractError, match="traced with b, t unknown"):
            tc.verify(wrap(flatten))

    class Counter(tf.Module):
        def __init__(self):
            self.total, self.width = tf.Variable(0.0), 2

        @tf.function
        @tc.contract("float32[b {self.width}]")
        def __call__(self, x):
            return self.total.assign_add(tf.reduce_sum(x))

    counter = Counter()
    for target in (counter, counter.__call__):
        assert len(tc.verify(target).tried) == 3 and counter.total.numpy() == 0


def cnn(*first):
    layers = keras.layers
    blocks = [
        layers.Conv2D(4, 3),
        layers.BatchNormalization(),
        layers.MaxPool2D(),
        layers.Dropout(0.5),
    ]
    return keras.Sequential([*first, *blocks, layers.GlobalAveragePooling2D(), layers.Dense(6)])


@pytest.mark.parametrize("spec", ["float[b h w 3]", "float[b h w c]"])
@pytest.mark.parametrize("built", [True, False])
def test_pooling_cnn_needs_no_sizes_and_an_unbuilt_one_stays_so(spec, built):
    model = tc.contract(spec, returns="float[b 6] finite")(
        cnn(keras.Input((None, None, 3))) if built else cnn()
    )
    verified = tc.verify(model, independent="b")
    assert "unknown" in verified.tried[-1] and model.built == built


def test_keras_failures_keep_their_violations():
    model = tc.contract("float[b h w 3]", returns="float[b 5]")(cnn())
    with pytest.raises(tc.ContractError, match="^Contract violated") as caught:
        tc.verify(model)
    assert [(one.path, one.kind) for one in caught.value.violations] == [("return", "shape")]


def test_attention_across_the_batch_is_found():
    class Mixer(keras.layers.Layer):
        def __init__(self, axis, **options):
            super().__init__(**options)
            self.axis, self.dense = axis, keras.layers.Dense(4)

        @tc.contract("float[b t d]", "bool[b t]", returns="float[b t 4]")
        def call(self, x, mask=None, training=False):
            return tf.nn.softmax(self.dense(x), self.axis)

    tc.verify(Mixer(1), independent="b")
    with pytest.raises(tc.ContractError, match="not independent"):
        tc.verify(Mixer(0), independent="b")


def test_statistics_and_every_random_state_are_left_as_they_were():
    def draws(verified):
        keras.backend.clear_session()
        keras.utils.set_random_seed(7)
        tf.random.get_global_generator().reset_from_seed(7)
        model = cnn(keras.Input((8, 8, 3)))
        keras.random.normal([1])

        @tc.contract("float32[b 8 8 3]", returns="float32[b 6]")
        def step(x):
            noise = keras.random.normal([]) if tf.executing_eagerly() else 0.0
            noise += tf.random.normal([]) + tf.random.get_global_generator().normal([])
            return model(x, training=True) + noise

        if verified:
            tc.verify(step)
            tc.verify(Jitter(static=False), independent="b")
        result = step(tf.ones([2, 8, 8, 3]))
        return [np.asarray(one).tolist() for one in (result, *model.variables)]

    assert draws(verified=True) == draws(verified=False)


def test_fault_that_only_training_meets_is_found():
    class Halving(keras.layers.Layer):
        @tc.contract("float[b 4]", returns="float[b 4]")
        def call(self, x, training=False):
            return x[:, :2] if training else x

    with pytest.raises(tc.ContractError, match="tried b = 3, training=True"):
        tc.verify(Halving())


@pytest.mark.filterwarnings("ignore:In loss categorical_crossentropy")
def test_keras_loss():
    loss = tc.contract("float[b c] sums to 1 over c", "float[b c] in (0, 1]", returns="[b] finite")
    assert tc.verify(loss(keras.losses.CategoricalCrossentropy())).backend == "tensorflow"


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_on_other_backends(backend):
    program = """
        import keras, tensor_contracts as tc
        layers = keras.layers
        stack = [layers.Conv2D(2, 3), layers.BatchNormalization(), layers.MaxPool2D()]
        model = keras.Sequential(stack)
        tc.contract("float[b h w 3]", returns="float[b _ _ 2]")(model)
        print(tc.verify(model, independent="b").backend, model.built)
        model.build((None, None, None, 3))
        print(tc.verify(model, independent="b").backend)
    """
    assert python(program, KERAS_BACKEND=backend).stdout.split() == [backend, "False", backend]


@pytest.mark.parametrize(("generator", "size"), [("threefry2x32", 2), ("rbg", 4)])
def test_only_keys_that_jax_takes_are_tried(generator, size):
    shapes = set()

    @tc.contract("float[4]", returns="float[4]")
    def noisy(x, key: PRNGKeyArray):
        shapes.add(key.shape)
        return x + jax.random.normal(key)

    with jax.default_prng_impl(generator):
        assert f"takes raw keys of uint32[{size}]" in str(tc.verify(noisy))
    assert shapes == {(), (size,)}


def test_jax_function_jitted_or_not():
    @tc.contract("key[]", {"w": "float[d k]"}, "float[b d]", returns="float[b k] in [0, 1]")
    def predict(key, params, x):
        return jax.nn.sigmoid(x @ params["w"] + jax.random.normal(key))

    for target in (predict, jax.jit(predict)):
        assert tc.verify(target, independent="b").backend == "jax"
    shift = tc.contract("float[b]", returns="float[b] in [0, 1]")(lambda x: jnp.exp(x))
    with pytest.raises(
        tc.ContractError, match=r"^Contract violated in .*: return .*\s+verify tried b = 3"
    ):
        tc.verify(jax.jit(shift))


def test_model_whose_init_takes_no_keywords_stays_unbuilt():
    @tc.contract("float32[b d]", returns="float32[b 3]")
    class Head(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(3)

        def call(self, x):
            return self.dense(x)

    assert not tc.verify(model := Head()).notes and not model.built
    assert model(np.ones((2, 20), "f")).shape == (2, 3)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("in_a_function", [False, True])
def test_unbuilt_model_of_tf_keras_is_verified_and_stays_unbuilt(in_a_function, backward):
    import tf_keras

    model = tf_keras.Sequential([tf_keras.layers.Dense(3)])
    declare = tc.contract("float32[b d]", returns="float32[b 3]")
    assert tc.verify(declare((lambda x: model(x)) if in_a_function else model), backward=backward)
    assert not model.built and model(tf.ones((2, 5))).shape == (2, 3)
