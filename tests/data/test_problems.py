"""Four users' problems that begin in the data, at their real sizes."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.data import DataLoader, Dataset

import tensor_contracts as tc
from tests.data.sources import Keypoints
from tests.data.test_sampler import chance_of
from tests.expect import violation

CLIP = tc.Each("float32[64]", "frames")


def batches(dataset, collate, size=32):
    return list(DataLoader(dataset, batch_size=size, shuffle=True, collate_fn=collate))


@pytest.mark.parametrize("spec", [CLIP, None])
def test_keypoints_longer_clip_is_normal_and_is_offered_remedies(spec, failure):
    error = failure(batches, Keypoints(frames={181: 27}), tc.collate(spec))
    assert [(one.index, one.expected, one.actual) for one in error.violations] == [
        (181, "16", "27")
    ]
    for phrase in (
        "differ in length",
        "sample 181",
        "pad=",
        "truncate",
        "ragged=",
        "BucketSampler",
    ):
        assert phrase in str(error)
    assert "inconsistent" not in str(error) and ("frames = 27" in str(error)) == (spec is CLIP)


@pytest.mark.parametrize("size", [2, 32])
@pytest.mark.parametrize(
    "collate",
    [
        tc.collate(),
        tc.collate(CLIP),
        tc.collate(CLIP, pad="frames"),
        tc.collate(tc.Each("float32[d]", "frames"), pad="frames"),
        tc.collate(tc.Each(..., "frames"), pad="frames"),
    ],
)
def test_keypoints_short_frame_is_corrupt_and_is_offered_no_padding(collate, size, failure):
    for _ in range(4):
        error = failure(batches, Keypoints(corrupt={181: 9}), collate, size)
        assert [(one.index, one.path) for one in error.violations] == [(181, "sample[9]")]
        assert "inconsistent" in str(error) and "Mend sample 181" in str(error)
        assert "pad=" not in str(error)


@pytest.mark.parametrize("spec", [CLIP, None])
def test_keypoints_corruption_comes_first_in_a_batch_with_both(spec, failure):
    dataset = Keypoints(frames={181: 27}, corrupt={40: 9})
    error = failure(batches, dataset, tc.collate(spec), 256)
    assert (error.violations[0].index, error.violations[0].path) == (40, "sample[9]")


def test_keypoints_each_remedy_works():
    dataset = tc.dataset(CLIP)(Keypoints(frames={181: 27}))
    padded = batches(dataset, tc.collate(CLIP, pad="frames", lengths=True))
    assert Counter(batch.shape for batch, _ in padded) == {(32, 16, 64): 7, (32, 27, 64): 1}
    for batch, lengths in padded:
        assert torch.equal(batch[..., 0].count_nonzero(1), lengths["frames"])
    cut = batches(dataset, tc.collate(CLIP, pad={"frames": 16}, truncate=True))
    assert {batch.shape for batch in cut} == {(32, 16, 64)}
    sampler = tc.BucketSampler(map(len, dataset), 32)
    bucketed = DataLoader(dataset, batch_sampler=sampler, collate_fn=tc.collate(CLIP))
    assert Counter(batch.shape[:2] for batch in bucketed) == {(32, 16): 7, (31, 16): 1, (1, 27): 1}


class Signs(Dataset):
    """Images as they are read from disk, and labels from a table of 28 classes."""

    def __init__(self, transform):
        self.transform, self.labels = transform, np.arange(56) % 28

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = np.random.default_rng(index).integers(0, 256, (32, 32, 3), np.uint8)
        return self.transform(image), self.labels[index]


def signs(transform, classes=28):
    spec = ("torch.float32[3 32 32] in [0, 1]", f"int64[] in [0, {classes})")
    return list(DataLoader(tc.dataset(spec)(Signs(transform)), batch_size=4))


def to_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


def test_signs_raw_image_is_told_of_its_type_dtype_and_layout_at_once(failure):
    error = failure(signs, lambda image: image)
    assert {"type", "dtype", "shape"} <= {one.kind for one in error.violations}
    assert "sample 0 of Signs" in str(error) and "channels" in str(error)


def test_signs_later_faults_are_each_named(failure):
    assert "255" in str(failure(signs, lambda image: to_tensor(image) * 255))
    assert "52" in str(failure(signs, lambda image: torch.zeros(3, 52, 52)))
    (label,) = failure(signs, to_tensor, 10).violations
    assert (label.index, label.path, label.kind) == (10, "sample[1]", "value")
    assert len(signs(to_tensor)) == 14


PALM = ("float32[120 120 3]", ("uint8[1]", "float16[4]"))


def palms(long_box=None):
    def read(index):
        return [index % 2], [0.5] * (5 if index == long_box else 4)

    images = tf.data.Dataset.from_tensors(tf.ones([120, 120, 3])).repeat(32)
    labels = tf.data.Dataset.range(32, output_type=tf.int32).map(
        lambda index: tf.py_function(lambda i: read(int(i)), [index], [tf.uint8, tf.float16])
    )
    return tf.data.Dataset.zip(images, labels)


class Tracker(keras.Model):
    def train_step(self, batch):
        images, (present, box) = batch
        with tf.GradientTape() as tape:
            scores, boxes = self(images, training=True)
            loss = keras.losses.BinaryCrossentropy()(present, scores)
            loss += tf.reduce_sum(tf.square(tf.cast(box, tf.float32) - boxes))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def fit(pipeline, own_step):
    image = keras.Input([120, 120, 3])
    features = keras.layers.GlobalMaxPooling2D()(keras.layers.Conv2D(4, 3, 4)(image))
    heads = [keras.layers.Dense(units, "sigmoid")(features) for units in (1, 4)]
    model = (Tracker if own_step else keras.Model)(image, tuple(heads))
    losses = None if own_step else (keras.losses.BinaryCrossentropy(), "mse")
    model.compile("adam", losses, steps_per_execution=2)
    return model.fit(pipeline.prefetch(2), verbose=0).history["loss"][0], model


@pytest.mark.parametrize("own_step", [True, False])
def test_palm_detector_trains_once_its_dataset_has_a_contract(own_step):
    with pytest.raises(ValueError, match="unknown (rank|TensorShape)"):
        fit(palms().batch(8), own_step)
    batched = ("float32[b 120 120 3]", ("uint8[b 1]", "float16[b 4]"))
    for pipeline in (tc.dataset(PALM)(palms()).batch(8), tc.dataset(batched)(palms().batch(8))):
        loss, model = fit(pipeline, own_step)
        assert np.isfinite(loss) and model.optimizer.iterations == 4


@pytest.mark.parametrize("own_step", [True, False])
def test_palm_detector_box_of_five_fails_by_name(own_step):
    with violation("sample[1][1]", says=["element 21", "size 5"]):
        fit(palms(long_box=21).apply(tc.dataset(PALM)).batch(8), own_step)


BUCKETS = [19, 63, 30, 6192, 16564, 15115, 12195, 13303, 22578, 5103, 894, 155, 33, 2]


@tc.dataset(("float32[n 4 1]", "int64[] in [0, n)"))
class Choices(Dataset):
    def __init__(self):
        self.sizes = np.repeat(np.arange(2, 16), BUCKETS).tolist()
        self.options = {n: torch.zeros(n, 4, 1) for n in range(2, 16)}

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return self.options[self.sizes[index]], index % self.sizes[index]


@pytest.mark.parametrize("power", [0, 0.5])
def test_buckets_each_of_a_thousand_batches_draws_its_own(power):
    dataset = Choices()
    weights = {n: count**power + 20 for n, count in enumerate(BUCKETS, 2)}
    sampler = tc.BucketSampler(dataset.sizes, 32, weights=weights, num_batches=1000)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=tc.collate())
    shapes = [options.shape for options, _ in loader]
    assert len(loader) == len(shapes) == 1000 and {shape[0] for shape in shapes} == {32}
    drawn = Counter(shape[1] for shape in shapes)
    assert set(drawn) == set(weights) and chance_of(drawn, weights) > 0.001


def test_buckets_without_weights_every_sample_comes_once():
    drawn = [index for batch in tc.BucketSampler(Choices().sizes, 32) for index in batch]
    assert sorted(drawn) == list(range(92_246))
