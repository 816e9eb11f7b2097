"""`require=` on a dataset, and a spec that has one in `collate` and the audit."""

from typing import Annotated

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

import tensor_contracts as tc
from tests.expect import violation

TOKENS = {"input_ids": "int64[t]", "labels": "int64[t]"}


def unshifted(sample):
    return (sample["labels"] == sample["input_ids"]) | (sample["labels"] == -100)


def texts(shifted=()):
    rows = [torch.arange(start, start + 6) for start in range(8)]
    samples = [{"input_ids": row, "labels": row + (i in shifted)} for i, row in enumerate(rows)]
    samples[0]["labels"][:2] = -100
    return samples


def test_labels_that_the_dataset_has_shifted_already_are_named():
    declare = tc.dataset(TOKENS, require=["t >= 2", unshifted])
    assert len(list(DataLoader(declare(texts()), 4))) == 2
    with violation("sample", "require", ["sample 5 of", "unshifted", "False at [0]"]) as caught:
        list(DataLoader(declare(texts([5])), 4, shuffle=True))
    assert caught.value.violations[0].index == 5


def test_boxes_given_by_their_sizes_are_named_on_the_loss_and_on_the_data():
    def corners(boxes):
        return boxes[..., 2:] > boxes[..., :2]

    @tc.contract(log_sizes="float[b 2]", boxes="float[b 4]", require=corners)
    def loss(log_sizes, boxes):
        return (log_sizes - (boxes[:, 2:] - boxes[:, :2]).log()).abs().mean()

    by_corners = torch.tensor([[1.0, 1, 4, 4], [8, 2, 11, 9]])
    by_sizes = torch.tensor([[1.0, 1, 3, 3], [8, 2, 3, 7]])
    declare = tc.dataset(("[]", tc.Spec("float[4]", require=corners)))
    loss(torch.ones(2, 2), by_corners), list(declare(list(enumerate(by_corners))))
    with violation("boxes", "require", "corners: it gives False at [1, 0]"):
        loss(torch.ones(2, 2), by_sizes)
    with violation("sample[1]", "require", "sample 1 of"):
        list(declare(list(enumerate(by_sizes))))


def test_text_compares_the_sizes_of_each_sample():
    rows = tc.dataset("[h w]", require="h <= w")([np.ones((2, 3))] * 2 + [np.ones((3, 2))])
    with violation("sample", "require", ["sample 2 of", "h = 3"]):
        list(rows)
    with pytest.raises(tc.SpecError, match="Nothing gives the size c"):
        tc.dataset("[h w]", require="c == 3")


def test_it_joins_an_annotation_or_stands_alone():
    @tc.dataset(require=lambda row: row < 2)
    class Rows(Dataset):
        def __getitem__(self, index) -> Annotated[np.ndarray, "[2]"]:
            return np.full(2 + (index == 1), index)

    Rows()[0]
    for index, kind in ((1, "shape"), (2, "require")):
        with violation("sample", kind):
            Rows()[index]
    with violation("sample", "require", "sample 1 of"):
        list(tc.dataset(require=str.islower)(["a", "B"]))


def test_every_sample_is_checked_whatever_values_every_is():
    with tc.configure(values_every=100), violation("sample", "require"):
        list(tc.dataset(TOKENS, require=unshifted)(texts([3])))


def test_its_index_error_does_not_end_a_loop_in_silence():
    rows = tc.dataset("[n]", require=lambda row: row[1] > 0)([np.ones(2), np.ones(1)])
    with pytest.raises(IndexError) as caught:
        Subset(rows, [0, 1])[1]
    assert "sample 1 of" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="IndexError.*<lambda>.*sample 1 of"):
        list(Subset(rows, [0, 1]))


def test_a_lambda_reaches_spawned_workers():
    rows = tc.dataset("[2]", require=lambda row: row > 0)([np.ones(2), np.zeros(2)])
    with violation("", says=["sample 1 of", "<lambda>(row)"]):
        list(DataLoader(rows, num_workers=1, multiprocessing_context="spawn"))


def test_collate_checks_each_sample_and_still_pads():
    spec = tc.Spec(TOKENS, require=unshifted)
    uneven = [*texts()[:2], {"input_ids": torch.arange(2), "labels": torch.arange(2)}]
    batch = tc.collate(spec, pad="t", fill={"labels": -100})(uneven)
    assert batch["labels"][2].tolist() == [0, 1, *[-100] * 4]
    with violation("sample", "require", ["unshifted", "Mend sample 6"]):
        list(DataLoader(texts([6]), 4, collate_fn=tc.collate(spec)))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_audit_names_each_sample_that_fails(workers):
    spec = tc.Spec(TOKENS, require=lambda sample: unshifted(sample))
    assert tc.audit(texts(), spec, workers=workers).ok
    for report in (
        tc.audit(texts([2, 7]), spec, workers=workers),
        tc.audit(tc.dataset(spec)(texts([2, 7])), workers=workers),
    ):
        assert [(one.index, one.kind) for one in report.violations] == [
            (2, "require"),
            (7, "require"),
        ]
        assert not report.ok and "<lambda>(sample)" in str(report)


def test_a_pipeline_of_tensorflow_has_it_in_its_graph():
    import tensorflow as tf

    def read(index):
        return np.array([index, 2], "float32")

    rows = tf.data.Dataset.range(4).map(lambda i: tf.numpy_function(read, [i], tf.float32))
    rising = rows.apply(tc.dataset("float[2]", require=lambda row: row[0] <= row[1]))
    assert len(list(rising.take(3))) == 3
    with violation("sample", says=["element] [3", "<lambda>(row)"]):
        list(rising)
    with violation("sample", says="element] [3"):
        list(rows.apply(tc.dataset(require=lambda row: row[0] <= row[1])))


def test_a_hugging_face_dataset_keeps_it_until_a_column_is_taken():
    import datasets

    columns = {"input_ids": [[1, 2], [3, 4]], "labels": [[1, 2], [4, 5]], "text": ["a", "b"]}
    rows = tc.dataset(TOKENS, require=unshifted)(datasets.Dataset.from_dict(columns))
    rows = rows.with_format("torch").remove_columns("text")
    with violation("sample", "require", "sample 1 of"):
        rows.select([1])[0]
    with pytest.warns(tc.UncheckedWarning, match="remove_columns"):
        assert len(list(rows.remove_columns("labels"))) == 2
