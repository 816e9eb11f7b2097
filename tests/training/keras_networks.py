"""Small Keras models with the faults that `watch` is to find. They run on every Keras backend."""

import keras
import numpy as np
from keras import layers, ops


def log_of_negative(x):
    return ops.log(-1 - ops.abs(x))


def root_of_zero(x):
    """Finite, with a gradient that is not."""
    return ops.sqrt(x - ops.stop_gradient(x))


def around(function=ops.tanh, optimizer="adam", **options):
    """`middle` applies `function`, beside a skip connection and between two dense layers."""
    keras.utils.set_random_seed(0)
    given = keras.Input((4,))
    hidden = layers.Dropout(0.2)(layers.BatchNormalization()(layers.Dense(8, name="first")(given)))
    middle = layers.Lambda(function, output_shape=(8,), name="middle")(hidden)
    beside = layers.Dense(8, name="beside")(hidden)
    model = keras.Model(given, layers.Dense(3, name="last")(middle + beside))
    model.compile(optimizer, options.pop("loss", "mse"), **options)
    return model


class Classifier(keras.Model):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.conv1, self.fc1 = layers.Conv2D(6, 1), layers.Dense(5)

    def call(self, images):
        rows = ops.reshape(self.conv1(images), (-1, self.features))
        return self.fc1(rows)


def data(samples=12):
    generator = np.random.default_rng(0)
    return generator.normal(size=(samples, 4)).astype("f"), generator.random((samples, 3), "f")


def fit(model, x=None, **options):
    x = data()[0] if x is None else x
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, data(len(x))[1], **options).history["loss"]
