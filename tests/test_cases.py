"""Real users' failures: the faulty program is refused by name, and the corrected one runs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn

import tensor_contracts as tc
from tests.expect import violation


class SignNet(nn.Module):
    def __init__(self, classes):
        super().__init__()

        def block(inputs, outputs):
            return nn.Conv2d(inputs, outputs, 5, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

        stages = *block(3, 12), *block(12, 12), nn.MaxPool2d(2), *block(12, 24), *block(24, 24)
        self.features, self.fc1 = nn.Sequential(*stages), nn.Linear(2400, classes)

    @tc.contract(images="self.dtype[b 3 h w]", returns="float[b classes]", device="self")
    def forward(self, images):
        return self.fc1(self.features(images).view(-1, 2400))


@tc.contract(logits="float[b c]", labels="int64[b] @logits in [0, c)", returns="float[] finite")
def sign_loss(logits, labels):
    return F.cross_entropy(logits, labels)


def test_sign_classifier_has_five_faults_behind_one_error():
    net, labels = SignNet(10), torch.tensor([0, 5, 19, 27])
    raw = torch.from_numpy(np.zeros((4, 52, 52, 3), np.uint8))
    with violation("images", kind="dtype", says=("uint8", "float32")):
        net(raw)
    with violation("images", kind="shape", says="images.permute(0, 3, 1, 2)"):
        net(raw.float())
    images = raw.float().permute(0, 3, 1, 2).contiguous()
    with violation("images", kind="device"):
        SignNet(10).to("meta")(images)
    with violation("return", kind="shape", says="grew 4 times, from 4 to 16"):
        net(images)
    images = torch.rand(4, 3, 32, 32)
    with violation("labels", kind="value", says=("c = 10", "27")):
        sign_loss(net(images), labels)
    net = SignNet(28)
    sign_loss(net(images), labels).backward()
    assert net.fc1.weight.grad.any()


def palms(box_size=4):
    def labels(index):
        return np.uint8([index % 2]), np.full(box_size, 0.5, np.float16)

    def load(index):
        return tf.ones([8, 8, 3]), tuple(tf.py_function(labels, [index], [tf.uint8, tf.float16]))

    return tf.data.Dataset.range(8).map(load).batch(2)


def fit_palm_detector(declare, data):
    class Detector(keras.Model):
        @declare
        def train_step(self, batch):
            images, (classes, boxes) = batch
            with tf.GradientTape() as tape:
                found, box = self(images, training=True)
                loss = keras.losses.BinaryCrossentropy()(classes, found)
                loss += tf.reduce_sum(tf.square(tf.cast(boxes, tf.float32) - box))
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"total": loss}

    keras.utils.set_random_seed(0)
    images = keras.Input([8, 8, 3])
    pooled = keras.layers.GlobalAveragePooling2D()(images)
    model = Detector(images, [keras.layers.Dense(n, activation="sigmoid")(pooled) for n in (1, 4)])
    model.compile(keras.optimizers.SGD(0.1), steps_per_execution=2)
    return model.fit(data, epochs=3, verbose=0).history["total"]


def test_contract_on_train_step_makes_the_palm_detector_train():
    with pytest.raises(ValueError, match="unknown rank"):
        fit_palm_detector(lambda step: step, palms())
    declare = tc.contract(("float32[b h w 3]", ("uint8[b 1]", "float16[b 4]")))
    losses = fit_palm_detector(declare, palms())
    assert losses[-1] < losses[0]
    with violation("batch[1][1]", says="has size] [5] [on axis 1") as caught:
        fit_palm_detector(declare, palms(box_size=5))
    assert isinstance(caught.value, tf.errors.OpError)


def test_mse_column_vs_flat():
    loss, target = tc.contract("float[b]", "float[b]")(nn.MSELoss()), torch.arange(6.0)
    assert loss(target, target) == 0
    with violation("input", kind="rank", says="would broadcast to [6 6]"):
        loss(target[:, None], target)


def test_view_changes_batch():
    @tc.contract("[b 6 h w]", returns="[b 6]")
    def pooled(maps, pool):
        return pool(maps).view(-1, 6)

    assert pooled(torch.rand(2, 6, 16, 16), nn.AdaptiveAvgPool2d(1)).shape == (2, 6)
    with violation("return", says="grew 4 times"):
        pooled(torch.rand(2, 6, 16, 16), nn.AvgPool2d(8))


def test_softmax_wrong_axis():
    @tc.contract("[b d]", "[b t d]", returns="[b t] in [0, 1] sums to 1 over t")
    def attention(query, keys, axis):
        return (keys @ query[..., None])[..., 0].softmax(axis)

    assert attention(torch.ones(2, 4), torch.ones(2, 5, 4), -1).shape == (2, 5)
    with violation("return", kind="value", says="a sum of 2.5"):
        attention(torch.ones(2, 4), torch.ones(2, 5, 4), 0)


def test_bce_mask_0_255():
    loss = tc.contract("float32[b 1 h w]", "float32[b 1 h w] in [0, 1]")(nn.BCEWithLogitsLoss())
    mask = torch.tensor([[[[0.0, 255.0]]]])
    assert loss(torch.ones_like(mask), mask / 255) > 0
    with violation("target", kind="value", says="divide by 255"):
        loss(torch.ones_like(mask), mask)


def test_table_left_on_cpu():
    @tc.contract("[b t 8]", returns="[t 8] @tokens")
    class Positions(nn.Module):
        def forward(self, tokens):
            return self.table[: tokens.shape[1]]

    tokens, registered, forgotten = torch.empty(2, 5, 8, device="meta"), Positions(), Positions()
    registered.register_buffer("table", torch.rand(32, 8))
    forgotten.table = torch.rand(32, 8)
    assert registered.to("meta")(tokens).is_meta
    with violation("return", kind="device", says="is on cpu, but tokens is on meta"):
        forgotten.to("meta")(tokens)


def test_label_out_of_range_xla():
    def class_loss(labels, logits):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    declare = tc.contract("int[b] in [0, c)", "float32[b c]", returns="[] finite")
    from_one, logits = tf.constant([1, 3, 2, 1]), tf.zeros([4, 3])
    outside = declare(tf.function(class_loss, jit_compile=True))
    assert outside(from_one - 1, logits).numpy() == pytest.approx(np.log(3))
    with violation("labels", says="in [0, c) with c = 3"):
        outside(from_one, logits)
    with pytest.warns(tc.UncheckedWarning, match="XLA") as caught:
        tf.function(declare(class_loss), jit_compile=True)(from_one, logits)
    assert len([w for w in caught if w.category is tc.UncheckedWarning]) == 1


@pytest.mark.parametrize("then", [lambda x: x, lambda x: x / 255])
def test_set_shape_is_false(then):
    @tf.function
    @tc.contract(returns="float32[6 4]")
    def load(shape):
        spectrogram = tf.numpy_function(lambda s: np.zeros(s, "f"), [shape], tf.float32)
        spectrogram.set_shape([6, 4])
        return then(spectrogram)

    assert load(tf.constant([6, 4])).shape == (6, 4)
    with violation("return", says="has size"):
        load(tf.constant([4, 6]))


def test_squeeze_loses_static_rank():
    def step(declare):
        encode, dense = (
            declare(lambda codes: tf.one_hot(tf.squeeze(codes), 3)),
            keras.layers.Dense(4),
        )
        signature = [tf.TensorSpec([None, None, 1], tf.int32)]
        return tf.function(lambda x: dense(encode(x)), signature)(tf.ones([2, 5, 1], tf.int32))

    with pytest.raises(ValueError):
        step(lambda encode: encode)
    assert step(tc.contract("int32[b t 1]", returns="float32[b t 3]")).shape == (2, 5, 4)


def test_rgba_among_rgb():
    def batches(channels):
        @tc.contract("string[]", returns="float32[4 4 3]")
        def decode(png):
            return tf.image.resize(tf.io.decode_png(png, channels), [4, 4])

        files = [tf.io.encode_png(tf.zeros([6, 8, c], tf.uint8)) for c in (3, 3, 3, 4)]
        return list(tf.data.Dataset.from_tensor_slices(files).map(decode).batch(2))

    assert len(batches(3)) == 2
    with violation("return", says="has size] [4] [on axis 2"):
        batches(0)


def test_float64_creeps_in():
    centre = tc.contract("[b h w 3]", returns="images.dtype[b h w 3]")(
        lambda images, means: images - means
    )
    images, means = np.ones((2, 4, 6, 3), np.float32), [0.4, 0.5, 0.6]
    assert centre(images, np.float32(means)).dtype == np.float32
    with violation("return", kind="dtype", says="NumPy makes float64"):
        centre(images, means)
