"""Correct Keras training programs, each of which resembles one kind of silent bug."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


def _seed(seed):
    keras.utils.set_random_seed(seed)
    return np.random.default_rng(seed)


def _blobs(rng, count):
    y = rng.integers(3, size=count)
    return (rng.normal(size=(count, 6)) + 2 * np.eye(6)[y]).astype("float32"), y


def _fit(around, model, x, y, **options):
    with around(model, model.optimizer):
        history = model.fit(x, y, batch_size=16, epochs=2, verbose=0, **options)
    return float(history.history["loss"][-1])


def stacker_that_starts_as_the_identity(around):
    """kind: logits
    The inputs are probabilities from a fixed classifier, and the calibrating layer starts as the
    identity. Its outputs look like probabilities at first, but they are free scores: logits."""
    rng = _seed(1)
    x, y = _blobs(rng, 160)
    votes = np.exp(x[:, :3]) / np.exp(x[:, :3]).sum(1, keepdims=True)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, kernel_initializer="identity")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.05), loss)
    return _fit(around, model, votes, y)


def segmentation_from_scribbles(around):
    """kind: labels
    Pixels that no scribble touches carry the void label 255, which the loss is told to ignore.
    They are most of the pixels, and all of them in some images."""
    rng = _seed(2)
    images = rng.normal(size=(128, 6, 6, 3)).astype("float32")
    labels = np.where(rng.random((128, 6, 6)) < 0.1, images.argmax(-1), 255)
    labels[::3] = 255
    model = keras.Sequential(
        [
            keras.Input((6, 6, 3)),
            layers.Conv2D(8, 3, padding="same", activation="relu"),
            layers.Conv2D(3, 1),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    model.compile(keras.optimizers.Adam(0.02), loss)
    return _fit(around, model, images, labels)


def cox_partial_likelihood(around):
    """kind: broadcast
    Each patient is compared with all who survived at least as long. The column of times against
    the vector of times builds those risk sets."""
    rng = _seed(3)
    x = rng.normal(size=(160, 5)).astype("float32")
    death, leaving = rng.exponential(np.exp(-x[:, 0])), rng.exponential(3, 160)
    y = np.stack([np.minimum(death, leaving), death <= leaving], 1).astype("float32")

    def partial_likelihood(outcome, risk):
        at_risk = outcome[:, :1] <= outcome[:, 0]
        relative = ops.where(at_risk, risk[:, 0] - risk, -1e9)
        return outcome[:, 1] * ops.logsumexp(relative, axis=1)

    model = keras.Sequential(
        [keras.Input((5,)), layers.Dense(8, activation="tanh"), layers.Dense(1, use_bias=False)]
    )
    model.compile(keras.optimizers.Adam(0.02), partial_likelihood)
    return _fit(around, model, x, y)


def quotient_and_remainder_embeddings(around):
    """kind: index
    Item ids run to 400 while both tables have 20 rows. One table takes the quotient and the other
    the remainder, so each id has a pair of rows that no other id has."""
    rng = _seed(4)

    class Compositional(layers.Embedding):
        def __init__(self, rows, width):
            super().__init__(rows, width)
            self.coarse = layers.Embedding(rows, width)

        def build(self, input_shape=None):
            super().build(input_shape)
            self.coarse.build(input_shape)

        def call(self, ids):
            return super().call(ids % self.input_dim) + self.coarse(ids // self.input_dim)

    ids = rng.integers(400, size=(160, 3)).astype("int32")
    clicked = (ids[:, :1] % 2).astype("float32")
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            Compositional(20, 6),
            layers.Flatten(),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy")
    return _fit(around, model, ids, clicked)


def interleaved_audio_samples_regrouped(around):
    """kind: layout
    Interleaved stereo arrives as 2 packets of 12 numbers. Reshaping to 12 instants of 2 channels
    restores the recording, and a Permute would mix channels with time.
    draws: layout, falsely. Nothing in the run tells it from the fault."""
    rng = _seed(5)
    pitch = rng.integers(3, size=128)
    phase = 0.5 * (1 + pitch)[:, None, None] * np.arange(12)[:, None] + rng.random((128, 1, 2))
    packets = np.sin(phase).astype("float32").reshape(128, 2, 12)
    model = keras.Sequential(
        [
            keras.Input((2, 12)),
            layers.Reshape((12, 2)),
            layers.Conv1D(8, 5, activation="relu"),
            layers.GlobalAveragePooling1D(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    return _fit(around, model, packets, pitch)


def unit_images_for_a_backbone_that_takes_bytes(around):
    """kind: scale
    The data is in 0..1 and the backbone divides by 255. An adapter first multiplies by 255, so the
    backbone receives the range it was made for."""
    rng = _seed(6)
    images = rng.random((128, 6, 6, 3), dtype="float32")
    backbone = keras.Sequential(
        [
            keras.Input((6, 6, 3)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(6, 3, activation="relu"),
            layers.GlobalAveragePooling2D(),
        ]
    )
    inputs = keras.Input((6, 6, 3))
    model = keras.Model(inputs, layers.Dense(3)(backbone(inputs * 255.0)))
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return _fit(around, model, images, images.mean((1, 2)))


def curiosity_by_random_network_distillation(around):
    """kind: weights
    The target branch is a random network that must never change. Its output is cut from the
    gradient, and only the predictor's weights go to the optimizer."""
    rng = _seed(7)
    predictor, target = (
        keras.Sequential([keras.Input((6,)), layers.Dense(12, activation="elu"), layers.Dense(4)])
        for _ in range(2)
    )
    states = keras.Input((6,))
    model = keras.Model(states, [predictor(states), target(states)])
    optimizer = keras.optimizers.Adam(0.01)
    with around(model, optimizer):
        for _ in range(20):
            with tf.GradientTape() as tape:
                guess, fixed = model(_blobs(rng, 16)[0], training=True)
                loss = tf.reduce_mean(tf.square(guess - tf.stop_gradient(fixed)))
            weights = predictor.trainable_weights
            optimizer.apply(tape.gradient(loss, weights), weights)
    return float(loss)


def accumulation_with_warmup_from_zero(around):
    """kind: steps
    The optimizer gathers eight batches for each update, and the warm-up starts at a rate of zero.
    The schedule counts batches, and the weights rightly stand still on seven of every eight."""
    rng = _seed(8)
    x, y = _blobs(rng, 320)
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(12, activation="relu"), layers.Dense(3)]
    )
    rate = keras.optimizers.schedules.CosineDecay(0.0, 40, warmup_target=0.05, warmup_steps=16)
    model.compile(
        keras.optimizers.Adam(rate, gradient_accumulation_steps=8),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return _fit(around, model, x, y)


def fine_tuning_with_fixed_statistics_and_sampled_dropout(around):
    """kind: mode
    The backbone trains with training=False to keep its batch norm statistics. The head's dropout
    is always on, so that repeated predictions give a Monte Carlo estimate of uncertainty."""
    rng = _seed(9)
    x, y = _blobs(rng, 64)
    backbone = keras.Sequential(
        [keras.Input((6,)), layers.Dense(12), layers.BatchNormalization(), layers.ReLU()]
    )
    for _ in range(10):
        backbone(_blobs(rng, 32)[0], training=True)

    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.backbone, self.drop, self.head = backbone, layers.Dropout(0.2), layers.Dense(3)

        def call(self, x, training=False):
            return self.head(self.drop(self.backbone(x, training=False), training=True))

    model, optimizer = Classifier(), keras.optimizers.Adam(0.02)
    model(x)
    criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    chosen = np.arange(16)
    with around(model, optimizer):
        for step in range(18):
            with tf.GradientTape() as tape:
                loss = criterion(y[chosen], model(x[chosen], training=True))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            if step % 6 == 5:
                draws = np.stack([tf.nn.softmax(model(x, training=False)) for _ in range(4)])
                doubt = draws.var(0).sum(1)
                doubt[chosen] = -1
                chosen = np.concatenate([chosen, doubt.argsort()[-8:]])
    return float(loss)
