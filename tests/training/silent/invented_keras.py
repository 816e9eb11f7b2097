"""Keras training programs with one mistake each, which `bug=False` corrects."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, ops


def _seed(seed):
    keras.utils.set_random_seed(seed)
    return np.random.default_rng(seed)


def _table(rng, rows=64):
    x = rng.normal(size=(rows, 6)).astype("float32")
    return x, x[:, :3].argmax(1)


def _stack(shape, *parts):
    return keras.Sequential([keras.Input(shape), *parts])


def _mlp(outputs, activation=None):
    return _stack((6,), layers.Dense(12, "relu"), layers.Dense(outputs, activation))


def _fit(around, model, loss, x, y, epochs=2, jit=False, optimizer=None, **options):
    model.compile(optimizer or keras.optimizers.Adam(3e-3), loss, jit_compile=jit)
    with around(model, model.optimizer):
        history = model.fit(x, y, batch_size=16, epochs=epochs, verbose=0, **options)
    return float(history.history["loss"][-1])


def _loop(around, model, steps, objective, weights=None, graph=False):
    optimizer = keras.optimizers.Adam(3e-3)
    weights = weights or model.trainable_variables

    def step():
        with tf.GradientTape() as tape:
            loss = objective()
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    run = tf.function(step) if graph else step
    with around(model, optimizer):
        for _ in range(steps):
            loss = run()
    return float(loss)


def softmax_before_upsampling(bug, around):
    """check: logits
    Class probabilities are upsampled and given to a loss that is told they are logits."""
    x = _seed(1).random((48, 8, 8, 3), "float32")
    head = layers.Conv2D(3, 2, 2, activation="softmax" if bug else None)
    model = _stack((8, 8, 3), head, layers.UpSampling2D(interpolation="bilinear"))
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    return _fit(around, model, loss, x, x.argmax(-1))


def tanh_output_for_binary_loss(bug, around):
    """check: logits
    The output lies in -1 to 1, and the loss clips it as if it were a probability."""
    x, y = _table(_seed(2), 16)
    model, bce = _mlp(1, "tanh" if bug else "sigmoid"), losses.BinaryCrossentropy()
    target = (y == 0).astype("float32")[:, None]
    return _loop(around, model, 10, lambda: bce(target, model(x, training=True)))


def binary_head_with_softmax_layer(bug, around):
    """check: logits
    A separate softmax over one unit makes every prediction one."""
    x, y = _table(_seed(3))
    model = _stack((6,), _mlp(1), layers.Activation("softmax" if bug else "sigmoid"))
    return _fit(around, model, "binary_crossentropy", x, (y == 1).astype("float32"), 3)


def diagnosis_coded_one_and_two(bug, around):
    """check: labels
    The two outcomes are coded 1 and 2, and go to a binary loss as they are."""
    x, _ = _table(_seed(4))
    codes = (x[:, :1] > 0).astype("float32") + 1
    return _fit(around, _mlp(1, "sigmoid"), "binary_crossentropy", x, codes - (not bug), 4)


def class_numbers_blended(bug, around):
    """check: labels
    Mixup blends class numbers, and the sparse loss truncates the fractions."""
    x, y = _table(_seed(5))
    y = y.astype("float32") if bug else np.eye(3, dtype="float32")[y]
    loss = "sparse_categorical_crossentropy" if bug else "categorical_crossentropy"
    mixed, target = 0.7 * x + 0.3 * x[::-1], 0.7 * y + 0.3 * y[::-1]
    return _fit(around, _mlp(3, "softmax"), loss, mixed, target)


def value_loss_written_out(bug, around):
    """check: broadcast
    Flat returns minus a column of values gives every pair."""
    x, _ = _table(_seed(6), 16)
    model, returns = _mlp(1), tf.constant(x.sum(1))

    def objective():
        values = model(x, training=True)
        return tf.reduce_mean(tf.square(returns - (values if bug else values[:, 0])))

    return _loop(around, model, 15, objective, graph=True)


def censoring_loss_with_sliced_target(bug, around):
    """check: broadcast
    The times are sliced flat from the target, and the predictions are a column."""
    x, y = _table(_seed(7))
    target = np.stack([np.exp(x[:, 0] / 2), y > 0], 1).astype("float32")

    def censored(truth, guess):
        gap = truth[:, 0] - (guess if bug else guess[:, 0])
        return ops.mean(ops.square(ops.where(truth[:, 1] > 0, gap, ops.relu(gap))))

    return _fit(around, _mlp(1), censored, x, target, 3)


def vocabulary_without_reserved_rows(bug, around):
    """check: index
    The table lacks the two reserved rows, and compiled code accepts the ids past its end."""
    ids = _seed(8).integers(22, size=(64, 5)).astype("int32")
    table = layers.Embedding(20 if bug else 22, 4)
    model = _stack((5,), table, layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid"))
    return _fit(around, model, "binary_crossentropy", ids, ids[:, :1] % 2, jit=True)


def sensor_axes_swapped_by_reshape(bug, around):
    """check: layout
    Channels-first signals are reshaped, not permuted, for a channels-last convolution."""
    x = _seed(9).normal(size=(48, 3, 10)).astype("float32")
    turn = layers.Reshape((10, 3)) if bug else layers.Permute((2, 1))
    model = _stack((3, 10), turn, layers.Conv1D(1, 3), layers.GlobalAveragePooling1D())
    return _fit(around, model, "mse", x, x[:, 0].mean(1, keepdims=True), 3)


def converted_images_for_nested_backbone(bug, around):
    """check: scale
    Converting the dtype already divides by 255, and the backbone does so once more."""
    raw = _seed(10).integers(256, size=(64, 6, 6, 3)).astype("uint8")
    x = tf.image.convert_image_dtype(raw, tf.float32).numpy() if bug else raw.astype("float32")
    backbone = _stack((6, 6, 3), layers.Rescaling(1 / 255), layers.Conv2D(4, 3), layers.Flatten())
    model = _stack((6, 6, 3), layers.RandomFlip(), backbone, layers.Dense(1, "sigmoid"))
    return _fit(around, model, "binary_crossentropy", x, (raw[:, 2, 2, :1] > 127).astype("float32"))


def variables_listed_before_unfreezing(bug, around):
    """check: weights
    The list of variables dates from before the body was unfrozen, so the body never learns."""
    x, _ = _table(_seed(11), 16)
    body = _mlp(8, "relu")
    model = _stack((6,), body, layers.Dense(1))
    body.trainable = False
    stale = model.trainable_variables
    body.trainable = True

    def objective():
        return losses.MeanSquaredError()(x[:, :1], model(x, training=True))

    return _loop(around, model, 14, objective, stale if bug else None)


def codes_rounded_without_gradient(bug, around):
    """check: weights
    The whole quantised code is inside stop_gradient, which cuts the encoder from the loss."""
    x, _ = _table(_seed(12))
    inputs = keras.Input((6,))

    def quantise(z):
        rounded = ops.round(z * 4) / 4
        return ops.stop_gradient(rounded) if bug else z + ops.stop_gradient(rounded - z)

    out = layers.Dense(6)(layers.Lambda(quantise)(layers.Dense(3)(inputs)))
    return _fit(around, keras.Model(inputs, out), "mse", x, x, 4)


def tape_loop_without_training_flag(bug, around):
    """check: mode
    The loop omits training=True, so dropout is off and the statistics never move."""
    x, y = _table(_seed(13), 16)
    model = _stack(
        (6,), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(3)
    )
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    return _loop(around, model, 12, lambda: loss(y, model(x) if bug else model(x, training=True)))


class _Residual(layers.Layer):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.dense, self.drop = bug, layers.Dense(6, "relu"), layers.Dropout(0.4)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x, training=False):
        return x + self.drop(self.dense(x), training=True if self.bug else training)


def dropout_flag_fixed_in_block(bug, around):
    """check: mode
    The block passes training=True to its dropout, which stays on during validation."""
    x, y = _table(_seed(14), 80)
    model = _stack((6,), _Residual(bug), layers.Dense(3, "softmax"))
    return _fit(around, model, "sparse_categorical_crossentropy", x, y, 3, validation_split=0.2)
