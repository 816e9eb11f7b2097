"""`tc.dataset` on `tf.data` pipelines and Keras's `PyDataset`."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor_contracts as tc
from tests.expect import violation

Dataset = tf.data.Dataset


def rows(*sizes):
    """Vectors of these sizes, made by Python code, so that not even their rank is known."""

    def read(size):
        return tf.numpy_function(lambda n: np.ones(n, np.float32), [size], tf.float32)

    return Dataset.from_tensor_slices(list(sizes)).map(read)


def test_element_spec_gains_the_static_shapes_and_nothing_else_changes():
    source = Dataset.zip({"x": rows(4, 4), "more": (rows(1, 2), rows(3, 3))})
    checked = source.apply(tc.dataset({"x": "float32[4]", "more": ("[n]", ...)}))
    assert checked.element_spec == {
        "x": tf.TensorSpec([4]),
        "more": (tf.TensorSpec([None]), tf.TensorSpec(None)),
    }
    np.testing.assert_equal(list(checked.as_numpy_iterator()), list(source.as_numpy_iterator()))


@pytest.mark.parametrize(
    "shape", [lambda d: d, lambda d: d.repeat(), lambda d: d.filter(lambda _: True)]
)
def test_cardinality_is_kept(shape):
    source = shape(rows(4, 4, 4))
    assert tc.dataset("float32[4]")(source).cardinality() == source.cardinality()


def test_failure_gives_the_position_and_the_sizes():
    checked = iter(rows(4, 4, 5, 4).apply(tc.dataset("float32[4]")))
    next(checked), next(checked)
    with violation("sample", says=["element 2", "size 5", "test_tensorflow.py"]):
        next(checked)


def test_names_are_shared_within_an_element():
    pairs = Dataset.zip(rows(1, 2, 3), rows(1, 2, 4)).apply(tc.dataset(("[n]", "[n]")))
    assert len(list(pairs.take(2))) == 2
    with violation("sample[1]", says="element 2"):
        list(pairs)


def test_values_are_checked_in_the_graph():
    with violation("sample", says=["element 28", "[0, 28)"]):
        list(Dataset.range(30).apply(tc.dataset("int64[] in [0, 28)")))


@pytest.mark.parametrize("spec", ["float32[3]", "int32[2]", "[3 1]", ("[3]", "[3]")])
def test_what_is_static_fails_when_the_pipeline_is_built(spec):
    with pytest.raises(
        tc.ContractError, match="Contract violated in the dataset at test_tensorflow.py"
    ):
        tc.dataset(spec)(Dataset.from_tensors([1, 2, 3]))


def test_rgba_among_rgb_is_named_before_the_batch():
    files = [tf.io.encode_png(tf.zeros([6, 8, c], tf.uint8)) for c in (3, 3, 3, 4)]

    def batches(channels):
        decode = lambda png: tf.image.resize(tf.io.decode_png(png, channels), [4, 4])  # noqa: E731
        images = Dataset.from_tensor_slices(files).map(decode)
        return list(images.apply(tc.dataset("float32[4 4 3]")).batch(2))

    assert len(batches(3)) == 2
    with violation("sample", says=["element 3", "size 4"]):
        batches(0)


def test_false_static_shape_of_an_earlier_step_is_not_trusted():
    def claim(row):
        row.set_shape([4])
        return row

    checked = rows(4, 5).map(claim).apply(tc.dataset("float32[4]"))
    assert checked.element_spec.shape == [4] and len(list(checked.take(1))) == 1
    with violation("sample", says=["element 1", "size 5"]):
        list(checked)


def test_ragged_sparse_and_string_parts_pass():
    element = tf.ragged.constant([[1], [2, 3]]), tf.sparse.eye(2), "name"
    source = Dataset.zip(rows(2), Dataset.from_tensors(element))
    checked = source.apply(tc.dataset(("[n]", ("int32[n _]", "float32[n n]", "string[]"))))
    assert checked.element_spec[1] == source.element_spec[1] and len(list(checked)) == 1


def test_iterator_can_be_checkpointed(tmp_path):
    elements = iter(Dataset.range(9).apply(tc.dataset("int64[] in [0, 2)")))
    checkpoint = tf.train.Checkpoint(elements=elements)
    next(elements)
    saved = checkpoint.save(str(tmp_path / "at"))
    next(elements)
    checkpoint.restore(saved)
    assert next(elements) == 1
    with violation("sample", says="element 2"):
        next(elements)


def test_function_that_makes_a_pipeline():
    make = tc.dataset("float32[4]")(rows)
    assert make(4).element_spec.shape == [4]
    with violation("sample", says="element 1"):
        list(make(4, 3))


@pytest.mark.parametrize("mode", ["warn", "off"])
def test_other_modes_let_values_by_and_still_give_shapes(mode):
    with tc.configure(mode=mode):
        checked = rows(4, 4).apply(tc.dataset("float32[4] in [2, 3]"))
    assert checked.element_spec.shape == [4] and len(list(checked)) == 2


class Batches(keras.utils.PyDataset):
    def __init__(self, bad=None, **options):
        super().__init__(**options)
        self.bad, self.epochs = bad, 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.ones((4, 3), "float32"), np.full(4, 1 + (index == self.bad))

    def on_epoch_end(self):
        self.epochs += 1


BATCH = ("float32[b 3]", "int64[b] in [0, 2)")


@tc.dataset(BATCH)
class CheckedBatches(Batches):
    pass


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("on_class", [True, False])
def test_py_dataset_trains_and_names_the_batch(on_class, workers):
    def make(bad=None):
        if on_class:
            return CheckedBatches(bad, workers=workers)
        return tc.dataset(BATCH)(Batches(bad, workers=workers))

    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    batches = pickle.loads(pickle.dumps(make()))
    model.fit(batches, epochs=2, verbose=0)
    assert batches.epochs >= 2 and model.optimizer.iterations == 12
    with violation("sample[1]", says="batch 4 of"):
        model.fit(make(bad=4), verbose=0)
