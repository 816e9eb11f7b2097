"""Programs in Keras, on the backend of the process."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.transparency.harness import Programs

program = Programs(watchable=True)
ROWS = {"x": "float32[b 4] finite", "returns": "float[b 3] finite"}


class Net(keras.Model):
    """`middle` comes before a dense layer. It is built by its first call."""

    def __init__(self, *middle):
        super().__init__()
        self.middle, self.last = list(middle), layers.Dense(3)

    def call(self, x, training=False):
        for layer in self.middle:
            x = layer(x, training=training)
        return self.last(x)


class Counting(layers.Layer):
    """It keeps a count in a weight, and adds a loss."""

    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        self.calls.assign_add(1.0)
        self.add_loss(0.01 * ops.mean(x**2))
        return x + 0.1 * self.calls


def noisy():
    return Net(layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), Counting())


def fit(run, model, x=None, optimizer="sgd", **options):
    """Three steps. `options` go to `compile`."""
    x = np.random.randn(6, 4).astype("float32") if x is None else x
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=run.counter("batches"))
    model.compile(optimizer, "mse", **options)
    with run.watched(model):
        done = model.fit(x, np.random.rand(6, 3), batch_size=2, callbacks=[callback], verbose=0)
    run.keep("history", done.history)
    run.keep("optimizer", model.optimizer)


@program
def stateful_model_that_fit_builds(run):
    fit(run, run.declare(noisy(), **ROWS))


@program
def built_model_with_a_verified_backward_pass(run):
    model = keras.Sequential([keras.Input([4]), noisy()])
    fit(run, run.declare(model, "float32[b 4] unique over -1", verify={"backward": True}))


@program
def momentum_without_reordered_products(run):
    """Grappler reorders `gradient * rate` with the product that made the gradient, unless something
    else reads that gradient, as `watch` must. docs/training.md states this limit."""
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    try:
        fit(run, run.declare(noisy(), **ROWS), optimizer=keras.optimizers.SGD(momentum=0.9))
    finally:
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": True})


@program
def stateful_recurrence_run_eagerly(run):
    given = keras.Input(batch_shape=(2, 2, 4))
    hidden = layers.SimpleRNN(3, stateful=True, dropout=0.5, unroll=True)(given)
    model = run.declare(keras.Model(given, hidden), "float32[2 2 4]", returns="float[2 3] finite")
    fit(run, model, np.random.randn(6, 2, 4).astype("float32"), run_eagerly=True)


@program
def compiled_by_xla(run):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh")])
    model = run.declare(model, "float32[b 4]", returns="float[b 3]")
    model.compile("sgd", "mse", jit_compile=True)
    with run.watched(model):
        for _ in range(2):
            run.keep("loss", model.train_on_batch(np.random.randn(2, 4), np.random.rand(2, 3)))


@program
def masks_and_logits_that_ride_on_tensors(run):
    embed = layers.Embedding(10, 4, mask_zero=True)
    embed = run.declare(embed, "int32[b t] in [0, 10)", returns="float[b t 4] finite")
    head = layers.Dense(3, "softmax", kernel_initializer=keras.initializers.RandomNormal(0, 3000))
    head = run.declare(head, "float32[b 4] finite", returns="float[b 3] in [0, 1]")
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), embed, layers.GlobalAveragePooling1D(), head]
    )
    model.compile("sgd", "sparse_categorical_crossentropy")
    tokens = np.array([[1, 2, 0], [3, 0, 0], [4, 5, 6]], "int32")
    with run.watched(model):
        run.keep("losses", [model.train_on_batch(tokens, np.arange(3)) for _ in range(2)])


@program
def loop_of_its_own_under_a_tape(run):
    import tensorflow as tf

    def step(x):
        with tf.GradientTape() as tape:
            loss = ops.mean(run.activation(model(x, training=True)) ** 2) + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)
        return loss, gradients

    model, optimizer = noisy(), keras.optimizers.SGD()
    model(ops.ones((2, 4)))
    model = run.declare(model, **ROWS)
    with run.watched(model, optimizer):
        for _ in range(3):
            run.keep("step", step(run.activation(tf.random.normal([6, 4]))))
            run.end_step()


@program(faulty=True)
def nan_in_the_last_step(run):
    model = Net(Counting(), layers.GaussianNoise(0.1), layers.Lambda(ops.log))
    model = run.declare(model, "float32[b 4] in [-100, 100]", returns="float[b 3]")
    model.compile("sgd", "mse")
    with run.watched(model):
        for fill in (5, 5, -50):
            run.keep("loss", model.train_on_batch(np.full((2, 4), fill, "f"), np.ones((2, 3))))
