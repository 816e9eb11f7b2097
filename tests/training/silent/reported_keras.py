"""Small Keras programs with silent faults, most of them after public reports.

name(True, around) runs the faulty program, and name(False, around) the corrected one.
around(model, optimizer) is entered around the training. Each returns its last loss.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def _normal(*shape):
    return np.random.randn(*shape).astype("float32")


def _fit(model, around, *data, **options):
    with around(model, model.optimizer):
        history = model.fit(*data, epochs=2, verbose=0, **options).history
    return float(history["val_loss" if "val_loss" in history else "loss"][-1])


def averaged_softmax_with_from_logits(bug, around):
    """check: logits
    after: https://github.com/mmalekzadeh/dana/issues/1
    The head's softmax is averaged over time, and the loss is told that it gets logits.
    """
    keras.utils.set_random_seed(0)
    x = _normal(128, 10, 4)
    inputs = keras.Input([10, 4])
    hidden = layers.Conv1D(8, 3, activation="relu")(inputs)
    scores = layers.Dense(4, "softmax" if bug else None)(hidden)
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(scores))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return _fit(model, around, x, x.mean(1).argmax(1), batch_size=16)


def linear_head_with_binary_crossentropy(bug, around):
    """check: logits
    after: https://github.com/tensorflow/tensorflow/issues/28718
    A head with no activation feeds the default binary loss, which wants probabilities.
    """
    keras.utils.set_random_seed(0)
    x = _normal(128, 6)
    head = layers.Dense(1, None if bug else "sigmoid")
    model = keras.Sequential([keras.Input([6]), layers.Dense(8, "relu"), head])
    model.compile(keras.optimizers.RMSprop(0.01), "binary_crossentropy")
    return _fit(model, around, x, (x[:, 0] > 0).astype("float32"), batch_size=16)


def softmax_on_a_single_output(bug, around):
    """check: logits
    after: https://geek-tips.imtqy.com/articles/557592/index.html
    A binary classifier has a softmax over its one output, and so always predicts 1.
    """
    keras.utils.set_random_seed(0)
    x = _normal(128, 6)
    head = layers.Dense(1, "softmax" if bug else "sigmoid")
    model = keras.Sequential([keras.Input([6]), layers.Dense(8, "relu"), head])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return _fit(model, around, x, (x[:, :1] > 0).astype("float32"), batch_size=16)


def label_past_last_class_under_xla(bug, around):
    """check: labels
    after: https://github.com/tensorflow/tensorflow/issues/8484
    Labels run from 1 to the number of classes, and the compiled loss gives NaN for the last.
    raises: under watch, for that NaN
    """
    keras.utils.set_random_seed(0)
    x = _normal(128, 6)
    grades = x[:, :4].argmax(1) + 1
    model = keras.Sequential([keras.Input([6]), layers.Dense(8, "relu"), layers.Dense(4)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, jit_compile=True)
    return _fit(model, around, x, grades if bug else grades - 1, batch_size=16)


def mask_rotated_with_interpolation(bug, around):
    """check: labels
    after: https://github.com/keras-team/keras/pull/22192
    Masks are rotated with bilinear interpolation, which gives fractional classes at the edges.
    """
    keras.utils.set_random_seed(0)
    masks = np.random.randint(3, size=(32, 2, 2, 1)).repeat(4, 1).repeat(4, 2).astype("float32")
    images = masks + 0.1 * _normal(32, 8, 8, 3)

    def rotate(batch, method):
        turn = layers.RandomRotation((0.05, 0.05), interpolation=method)
        return turn(batch, training=True).numpy()

    images, masks = rotate(images, "bilinear"), rotate(masks, "bilinear" if bug else "nearest")
    model = keras.Sequential([keras.Input([8, 8, 3]), layers.Conv2D(3, 1, activation="softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    data = tf.data.Dataset.from_tensor_slices((images, masks)).batch(4)
    return _fit(model, around, data, shuffle=False)


def binary_targets_of_minus_one(bug, around):
    """check: labels
    Attributes are coded as -1 and 1, and the binary loss wants 0 and 1.
    """
    keras.utils.set_random_seed(0)
    x = _normal(128, 6)
    signs = np.sign(x[:, :3])
    model = keras.Sequential([keras.Input([6]), layers.Dense(3, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.02), keras.losses.BinaryCrossentropy())
    return _fit(model, around, x, signs if bug else (signs + 1) / 2, batch_size=16)


def flat_targets_in_tape_loop(bug, around):
    """check: broadcast
    after: https://github.com/keras-team/keras/issues/14627
    A hand-written squared error subtracts a column of predictions from flat targets.
    """
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([6]), layers.Dense(8, "relu"), layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.05)
    with around(model, optimizer):
        for x in _normal(16, 12, 6):
            y = tf.constant(x[:, 0] - x[:, 1])
            with tf.GradientTape() as tape:
                guess = model(x, training=True)
                loss = tf.reduce_mean(tf.square(y - (guess if bug else guess[:, 0])))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return float(loss)


def flat_targets_in_loss_subclass(bug, around):
    """check: broadcast
    A subclass of Loss gets flat targets and a column of predictions, and compares all pairs.
    """

    class Pinball(keras.losses.Loss):
        def call(self, y_true, y_pred):
            error = (y_true if bug else keras.ops.reshape(y_true, (-1, 1))) - y_pred
            return keras.ops.mean(keras.ops.maximum(0.8 * error, -0.2 * error), axis=-1)

    keras.utils.set_random_seed(0)
    x = _normal(128, 6)
    model = keras.Sequential([keras.Input([6]), layers.Dense(8, "relu"), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), Pinball())
    return _fit(model, around, x, x[:, 0] + x[:, 1], batch_size=16)


def embedding_one_row_short_under_xla(bug, around):
    """check: index
    after: https://github.com/tensorflow/tensorflow/issues/61938
    The largest token id equals the table's size, and the compiled lookup raises nothing.
    """
    keras.utils.set_random_seed(0)
    tokens = np.random.randint(1, 41, size=(128, 6))
    model = keras.Sequential(
        [
            keras.Input([6], dtype="int32"),
            layers.Embedding(40 if bug else 41, 8),
            layers.GlobalAveragePooling1D(),
            layers.Dense(1, "sigmoid"),
        ]
    )
    model.compile("adam", "binary_crossentropy", jit_compile=True)
    return _fit(model, around, tokens, (tokens[:, :1] % 2).astype("float32"), batch_size=16)


def pitch_reaches_table_size(bug, around):
    """check: index
    after: https://github.com/xiph/LPCNet/issues/84
    raises: InvalidArgumentError
    A model's second input can be as large as its table's size, which is one past the last row.
    """
    keras.utils.set_random_seed(0)
    x, periods = _normal(128, 5), np.random.randint(8, 32, size=(128, 1))
    periods[90] = 32
    sound, pitch = keras.Input([5]), keras.Input([1], dtype="int32")
    looked_up = layers.Flatten()(layers.Embedding(32, 4)(pitch))
    model = keras.Model([sound, pitch], layers.Dense(1)(layers.Concatenate()([sound, looked_up])))
    model.compile("adam", "mse")
    inputs = [x, periods if bug else periods - 8]
    return _fit(model, around, inputs, x[:, :1], batch_size=16, shuffle=False)


def reshape_layer_moves_classes_first(bug, around):
    """check: layout
    after: https://github.com/divamgupta/image-segmentation-keras/issues/41
    Channels-last scores are reshaped as if the classes came first, which mixes them with pixels.
    """
    keras.utils.set_random_seed(0)
    images = _normal(32, 6, 8, 3)
    rows = [layers.Reshape((3, 48)), layers.Permute((2, 1))] if bug else [layers.Reshape((48, 3))]
    model = keras.Sequential([keras.Input([6, 8, 3]), layers.Conv2D(3, 1), *rows, layers.Softmax()])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    return _fit(model, around, images, images.argmax(-1).reshape(32, 48), batch_size=4)


def unit_range_images_for_nested_backbone(bug, around):
    """check: scale
    after: https://github.com/keras-team/keras-io/issues/1549
    Images in 0 to 1 are resized and given to a backbone that has its own division by 255.
    """
    keras.utils.set_random_seed(0)
    wanted = np.eye(3, dtype="float32")[np.arange(64) % 3]
    pixels = np.random.randint(128, size=(64, 6, 6, 3)) + 127 * wanted[:, None, None]
    inputs = keras.Input([8, 8, 3])
    features = layers.Conv2D(4, 3, activation="relu")(layers.Rescaling(1 / 255)(inputs))
    model = keras.Sequential(
        [
            keras.Input([6, 6, 3]),
            layers.Resizing(8, 8),
            keras.Model(inputs, features),
            layers.GlobalAveragePooling2D(),
            layers.Dense(3, "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.03), "categorical_crossentropy")
    images = (pixels / 255 if bug else pixels).astype("float32")
    return _fit(model, around, images, wanted, batch_size=8)


def layer_keeps_untracked_variables(bug, around):
    """check: weights
    after: https://github.com/keras-team/keras/issues/16797
    A layer appends raw TensorFlow variables to a list, and they are not among its weights.
    """

    class Polynomial(layers.Layer):
        def build(self, shape):
            self.factors = []
            for _ in range(2):
                if bug:
                    self.factors.append(tf.Variable(tf.ones(shape[-1])))
                else:
                    self.factors.append(self.add_weight(shape=shape[-1:], initializer="ones"))

        def call(self, x):
            return x * self.factors[0] + x * x * self.factors[1]

    keras.utils.set_random_seed(0)
    x = _normal(128, 6)
    model = keras.Sequential([keras.Input([6]), layers.Dense(8), Polynomial(), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    return _fit(model, around, x, x[:, :1] * x[:, 1:2], batch_size=16)


def tape_loop_without_training_flag(bug, around):
    """check: mode
    after: https://github.com/yusugomori/deeplearning-keras-tf2-torch/issues/2
    A custom step omits training=True, so dropout and batch norm act as they do in inference.
    """
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([6]),
            layers.Dense(12, use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Dropout(0.3),
            layers.Dense(3, "softmax"),
        ]
    )
    optimizer, criterion = keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = criterion(y, model(x) if bug else model(x, training=True))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    with around(model, optimizer):
        for x in _normal(20, 16, 6):
            loss = step(x, x[:, :3].argmax(1))
    return float(loss)


def dropout_fixed_to_training(bug, around):
    """check: mode
    A model always calls its dropout with training=True, so validation is random too.
    """

    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden = layers.Dense(12, "relu")
            self.dropout = layers.Dropout(0.4)
            self.head = layers.Dense(3, "softmax")

        def call(self, x, training=False):
            return self.head(self.dropout(self.hidden(x), training=True if bug else training))

    keras.utils.set_random_seed(0)
    x = _normal(160, 6)
    model = Classifier()
    model.compile("adam", "sparse_categorical_crossentropy")
    return _fit(model, around, x, x[:, :3].argmax(1), batch_size=16, validation_split=0.2)


def class_ids_scaled_with_the_features(bug, around):
    """check: labels
    A whole table is scaled into 0 to 1, so its column of class ids becomes fractional.
    """
    keras.utils.set_random_seed(0)
    x = np.random.rand(128, 6)
    table = np.column_stack([x, x[:, :4].argmax(1)]).astype("float32")
    scaled = table / table.max(0)
    model = keras.Sequential([keras.Input([6]), layers.Dense(4)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return _fit(model, around, scaled[:, :6], (scaled if bug else table)[:, 6], batch_size=16)
