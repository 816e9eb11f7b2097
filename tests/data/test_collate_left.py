"""`tc.collate(..., side="left")`."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import tensor_contracts as tc
from tensor_contracts.data.collate import Collate
from tests.expect import python

TOKENS = {"input_ids": "int64[t]", "labels": "int64[t]"}


def tokens(*lengths):
    return [{"input_ids": torch.arange(1, n + 1), "labels": torch.full((n,), 7)} for n in lengths]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(1, 3))
def test_it_pads_as_pytorch_does(lengths, width):
    rows = [torch.arange(float(n * width)).view(n, width) for n in lengths]
    batch = tc.collate("float32[t d]", pad="t", fill=-1, side="left")(rows)
    assert torch.equal(batch, pad_sequence(rows, True, -1, padding_side="left"))


def test_each_part_has_its_fill_and_the_lengths_are_those_of_the_values():
    collate = tc.collate(TOKENS, pad="t", fill={"labels": -100}, lengths=True, side=" Left")
    batch, lengths = collate(tokens(3, 1))
    assert batch["input_ids"].tolist() == [[1, 2, 3], [0, 0, 1]]
    assert batch["labels"].tolist() == [[7, 7, 7], [-100, -100, 7]]
    assert lengths["t"].tolist() == [3, 1]


def test_a_sample_that_is_cut_keeps_its_start():
    collate = tc.collate(TOKENS, pad={"t": 3}, truncate=True, lengths=True, side="left")
    batch, lengths = collate(tokens(5, 2))
    assert batch["input_ids"].tolist() == [[1, 2, 3], [0, 1, 2]]
    assert lengths["t"].tolist() == [3, 2]


def test_every_padded_axis_is_filled_at_its_start():
    batch = tc.collate("[h w]", pad="h w", side="left")([torch.ones(1, 2), torch.ones(2, 1)])
    assert batch.tolist() == [[[0, 0], [1, 1]], [[0, 1], [0, 1]]]


def test_the_items_of_an_each_come_last():
    collate = tc.collate(tc.Each("int64[]", "t"), pad="t", side="left")
    assert collate([[1, 2, 3], [], [4]]).tolist() == [[1, 2, 3], [0, 0, 0], [0, 0, 4]]


def test_tensors_that_stay_in_a_list_are_padded_too():
    collate = tc.collate("[n t]", pad="t", ragged="n", side="left")
    batch = collate([torch.ones(1, 2), torch.ones(2, 1)])
    assert [one.tolist() for one in batch] == [[[1, 1]], [[0, 1], [0, 1]]]


def test_numpy_batches_are_padded_alike():
    python("""
        import numpy as np, tensor_contracts as tc
        collate = tc.collate(("int[t]", tc.Each("int[]", "t")), pad="t", side="left")
        arrays, lists = collate([(np.array([1, 2]), [1, 2]), (np.array([3]), [3])])
        assert type(arrays) is np.ndarray and arrays.tolist() == lists.tolist() == [[1, 2], [0, 3]]
    """)


def test_the_side_is_pickled_and_is_the_right_in_a_pickle_that_has_none():
    left = pickle.loads(pickle.dumps(tc.collate(TOKENS, pad="t", side="left")))
    make, arguments = left.__reduce__()
    assert make is Collate and left(tokens(2, 1))["input_ids"][1].tolist() == [0, 1]
    assert make(*arguments[:6])(tokens(2, 1))["input_ids"][1].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("options", "says"),
    [({"pad": "t", "side": "pre"}, "'left' or 'right'"), ({"side": "left"}, "a size to pad")],
)
def test_a_side_that_means_nothing_is_refused(options, says):
    with pytest.raises(tc.SpecError, match=says):
        tc.collate(TOKENS, **options)
