"""Correct Keras training programs, each of which resembles a fault."""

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


def averaged_ensemble(around):
    """kind: logits
    The mean of two softmax heads is a distribution, as the loss expects."""
    x, y = _table(_seed(1))
    inputs = keras.Input((6,))
    out = layers.Average()([layers.Dense(3, "softmax")(inputs) for _ in range(2)])
    return _fit(around, keras.Model(inputs, out), "sparse_categorical_crossentropy", x, y)


def click_and_conversion_product(around):
    """kind: logits
    The last layer is linear, but the output is a product of two sigmoids and so a probability."""
    x, y = _table(_seed(2))
    inputs = keras.Input((6,))
    out = ops.sigmoid(layers.Dense(1)(inputs)) * ops.sigmoid(layers.Dense(1)(inputs))
    bought = (y == 0).astype("float32")[:, None]
    return _fit(around, keras.Model(inputs, out), "binary_crossentropy", x, bought, 4)


def distillation_at_a_temperature(around):
    """kind: logits
    The divergence gets two softmaxes, and the cross-entropy gets the student's logits."""
    x, y = _table(_seed(3), 16)
    model, teacher = _mlp(3), _mlp(3)
    teacher.trainable = False
    hard, soft = losses.SparseCategoricalCrossentropy(from_logits=True), losses.KLDivergence()

    def objective():
        out = model(x, training=True)
        return hard(y, out) + 4 * soft(ops.softmax(teacher(x) / 2), ops.softmax(out / 2))

    return _loop(around, model, 12, objective, graph=True)


def segmentation_with_ignored_class(around):
    """kind: labels
    The void label 255 is named to the loss as the class to ignore."""
    x = _seed(4).random((48, 6, 6, 3), "float32")
    y = x.argmax(-1)
    y[:, 0] = 255
    model = _stack((6, 6, 3), layers.Conv2D(3, 3, padding="same"))
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    return _fit(around, model, loss, x, y, 3)


def hinge_with_signed_labels(around):
    """kind: labels
    The hinge loss takes labels of -1 and 1 and an unbounded score."""
    x, _ = _table(_seed(5))
    return _fit(around, _mlp(1), "squared_hinge", x, np.sign(x[:, :1]), 5)


def flat_targets_for_builtin_loss(around):
    """kind: broadcast
    The built-in loss aligns flat targets with a column of predictions before it subtracts."""
    x, _ = _table(_seed(6), 80)
    return _fit(around, _mlp(1), losses.MeanSquaredError(), x, x.sum(1), validation_split=0.2)


def forecast_of_several_quantiles(around):
    """kind: broadcast
    Each target is set against the three quantiles of its own row."""
    x, _ = _table(_seed(7))
    levels = np.array([0.1, 0.5, 0.9], "float32")

    def pinball(truth, guess):
        error = truth - guess
        return ops.mean(ops.maximum(error * levels, error * (levels - 1)), axis=-1)

    return _fit(around, _mlp(3), pinball, x, x[:, :1] * 2, 3)


def hashed_ids_under_xla(around):
    """kind: index
    The ids are far larger than the table, but the model folds them into it first."""
    ids = _seed(8).integers(10**6, size=(64, 4)).astype("int32")
    inputs = keras.Input((4,), dtype="int32")
    h = layers.Embedding(18, 4)(ops.mod(inputs, 17) + 1)
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Flatten()(h)))
    return _fit(around, model, "binary_crossentropy", ids, ids[:, :1] % 2, jit=True)


def spectrogram_into_sequence(around):
    """kind: layout
    Frequency and channel axes are adjacent and are merged, while time keeps its place."""
    x = _seed(9).normal(size=(48, 8, 4, 1)).astype("float32")
    model = _stack(
        (8, 4, 1),
        layers.Conv2D(2, 3, padding="same", activation="relu"),
        layers.Reshape((8, 8)),
        layers.Conv1D(4, 3, padding="same", activation="softmax"),
    )
    return _fit(around, model, "sparse_categorical_crossentropy", x, x[..., 0].argmax(-1))


def unit_images_recentred(around):
    """kind: scale
    The rescaling layer maps unit images to the range -1 to 1 and does not divide by 255."""
    x = _seed(10).random((64, 6, 6, 3), "float32")
    model = _stack((6, 6, 3), layers.Rescaling(2.0, -1.0), layers.Flatten(), layers.Dense(1))
    return _fit(around, model, "mae", x, x[:, 0, 0, :1])


def unit_images_for_byte_backbone(around):
    """kind: scale
    Unit images are multiplied by 255 for a backbone that divides by 255."""
    x = _seed(11).random((48, 6, 6, 3), "float32")
    backbone = _stack((6, 6, 3), layers.Rescaling(1 / 255), layers.Conv2D(4, 3), layers.Flatten())
    model = _stack((6, 6, 3), layers.Rescaling(255.0), backbone, layers.Dense(1))
    return _fit(around, model, "mse", x, x[:, 2, 2, :1], 3)


def accumulation_with_warmup_and_average(around):
    """kind: steps
    The optimizer applies its sum on every fourth batch, at a rate that rises from zero."""
    x, y = _table(_seed(12))
    rate = keras.optimizers.schedules.CosineDecay(0.0, 30, warmup_target=0.01, warmup_steps=4)
    optimizer = keras.optimizers.AdamW(rate, gradient_accumulation_steps=4, use_ema=True)
    loss = "sparse_categorical_crossentropy"
    return _fit(around, _mlp(3, "softmax"), loss, x, y, 8, optimizer=optimizer)


def adversarial_pair_with_two_tapes(around):
    """kind: weights
    Each loss passes through both networks, and each network has an optimizer of its own."""
    real, _ = _table(_seed(13), 16)
    maker, judge, inputs = _mlp(6), _mlp(1), keras.Input((6,))
    optimizers = [keras.optimizers.Adam(1e-3), keras.optimizers.Adam(2e-3)]
    bce, ones = losses.BinaryCrossentropy(from_logits=True), tf.ones((16, 1))
    with around(keras.Model(inputs, judge(maker(inputs))), optimizers):
        for _ in range(8):
            with tf.GradientTape() as first, tf.GradientTape() as second:
                verdict = judge(maker(tf.random.normal((16, 6)), training=True), training=True)
                fooling = bce(ones, verdict)
                judging = bce(0.9 * ones, judge(real, training=True)) + bce(0 * ones, verdict)
            for net, tape, loss, optimizer in zip(
                (maker, judge), (first, second), (fooling, judging), optimizers, strict=True
            ):
                optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
    return float(judging)


def transfer_with_base_in_inference(around):
    """kind: mode
    The frozen base is called with training off, and the new head trains with its dropout."""
    x, y = _table(_seed(14), 80)
    base = _stack((6,), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2))
    base.trainable = False
    inputs = keras.Input((6,))
    out = layers.Dense(3, "softmax")(layers.Dropout(0.2)(base(inputs, training=False)))
    loss = "sparse_categorical_crossentropy"
    return _fit(around, keras.Model(inputs, out), loss, x, y, 3, validation_split=0.2)
