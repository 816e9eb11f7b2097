"""The batches that `tc.collate` makes."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import tensor_contracts as tc
from tests.expect import python

Pair = collections.namedtuple("Pair", "x y")
TOKENS = {"input_ids": "int64[t]", "labels": "int64[t]"}


def tokens(*lengths):
    return [{"input_ids": torch.arange(1, n + 1), "labels": torch.full((n,), 7)} for n in lengths]


def same(a, b):
    """Equal in structure, classes, dtypes and values."""
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor):
        assert_close(a, b, rtol=0, atol=0)
    elif isinstance(a, dict):
        same(list(a.items()), list(b.items()))
    elif isinstance(a, (list, tuple)):
        for one, other in zip(a, b, strict=True):
            same(one, other)
    else:
        assert a == b


_leaves = st.sampled_from(
    [
        int,
        float,
        bool,
        str,
        np.float32,
        np.bool_,
        lambda i: b"x" * i,
        lambda i: torch.full((2, 3), i),
        lambda i: torch.tensor(i, dtype=torch.bfloat16),
        lambda i: np.full((0, 2), i),
        lambda i: np.full(4, i, np.uint8),
        lambda i: np.array(i),
    ]
)
_containers = st.sampled_from(
    [
        list,
        tuple,
        lambda parts: dict(enumerate(parts)),
        lambda parts: collections.OrderedDict(zip("abc", parts, strict=False)),
        lambda parts: Pair(parts, 0),
    ]
)
_makers = st.recursive(
    _leaves,
    lambda inner: st.builds(
        lambda box, parts: lambda i: box([make(i) for make in parts]),
        _containers,
        st.lists(inner, max_size=3),
    ),
    max_leaves=8,
)


@given(_makers, st.integers(1, 4))
def test_with_no_arguments_it_is_the_default_collate(make, count):
    samples = [make(i) for i in range(count)]
    same(tc.collate()(samples), default_collate(samples))


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
    st.sampled_from([(), (3,), (200,), (2, 0)]),
    st.sampled_from([torch.float32, torch.int64, torch.bfloat16]),
    st.sampled_from([0, -100]),
)
def test_padding_agrees_with_pad_sequence(lengths, rest, dtype, fill):
    samples = [(torch.rand(n, *rest) * 50).to(dtype) for n in lengths]
    expected = pad_sequence(samples, True, fill)
    batch, found = tc.collate("[t ...]", pad="t", fill=fill, lengths=True)(samples)
    same(batch, expected)
    assert found["t"].tolist() == lengths
    if any(lengths):
        as_lists = [list(sample) for sample in samples]
        same(tc.collate(tc.Each("[...]", "t"), pad="t", fill=fill)(as_lists), expected)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1), st.integers(1, 6))
def test_each_sample_lies_in_the_corner_of_its_row(shapes, most):
    samples = [torch.rand(2, h, w) + 1 for h, w in shapes]
    batch = tc.collate("float32[2 h w]", pad={"h": most, "w": None}, truncate=True)(samples)
    assert batch.shape == (len(shapes), 2, most, max(w for _, w in shapes))
    for row, sample in zip(batch, samples, strict=True):
        kept = sample[:, :most]
        same(row[:, : kept.shape[1], : kept.shape[2]], kept)
        assert row.count_nonzero() == kept.numel()


def test_fill_mirrors_the_sample():
    batch = tc.collate(TOKENS, pad="t", fill={"labels": -100})(tokens(3, 1))
    assert batch["input_ids"].tolist() == [[1, 2, 3], [1, 0, 0]]
    assert batch["labels"].tolist() == [[7, 7, 7], [7, -100, -100]]
    pairs = [tuple(one.values()) for one in tokens(2, 1)]
    ids, labels = tc.collate(("int64[t]", "int64[t]"), pad="t", fill=(9, -1))(pairs)
    assert (ids[1].tolist(), labels[1].tolist()) == ([1, 9], [7, -1])


def test_fill_keeps_every_digit():
    batch = tc.collate(TOKENS, pad="t", fill=2**62 + 1)(tokens(4000, 1))
    assert batch["labels"][1, -1].item() == 2**62 + 1


def test_fixed_length_is_filled_out_and_cut_only_on_request(failure):
    assert tc.collate(TOKENS, pad={"t": 5})(tokens(3, 1))["labels"].shape == (2, 5)
    error = failure(tc.collate(TOKENS, pad={"t": 5}), tokens(3, 8))
    assert "item 1: sample['input_ids'] has size 8" in str(error) and "truncate=True" in str(error)
    batch, lengths = tc.collate(TOKENS, pad={"t": 5}, truncate=True, lengths=True)(tokens(3, 8))
    assert batch["input_ids"].tolist() == [[1, 2, 3, 0, 0], [1, 2, 3, 4, 5]]
    same(lengths, {"t": torch.tensor([3, 5])})


def test_sizes_that_depend_on_a_padded_one_follow_it():
    spec = ("float32[t]", "float32[t-1]", "float32[2*t]", "bool[t t]")
    samples = [
        (torch.ones(t), torch.ones(t - 1), torch.ones(2 * t), torch.ones(t, t).bool())
        for t in (2, 3)
    ]
    for pad, t in (("t", 3), ({"t": 6}, 6)):
        shapes = [part.shape[1:] for part in tc.collate(spec, pad=pad)(samples)]
        assert shapes == [(t,), (t - 1,), (2 * t,), (t, t)]


def test_each_becomes_an_axis():
    clips = [[{"pose": torch.ones(4), "time": 0.5, "file": "a"}] * n for n in (2, 1)]
    spec = tc.Each({"pose": "float32[4]", "time": "float64[]"}, "frames")
    batch = tc.collate(spec, pad="frames")(clips)
    assert batch["pose"].shape == (2, 2, 4)
    same(batch["time"], torch.tensor([[0.5, 0.5], [0.5, 0]], dtype=torch.float64))
    assert batch["file"] == [["a", "a"], ["a"]]


def test_lists_of_lists_of_numbers_are_padded_on_both_axes():
    spec = tc.Each(tc.Each("int64[]", "?words"), "sentences")
    batch = tc.collate(spec, pad=["sentences", "words"], fill=-1)([[[1, 2], [3]], [[4]]])
    assert batch.tolist() == [[[1, 2], [3, -1]], [[4, -1], [-1, -1]]]


def test_batch_in_which_every_list_is_empty():
    collate = tc.collate(tc.Each(("float32[4]", "int64[]"), "n"), pad="n")
    boxes, labels = collate([[], []])
    assert (boxes.shape, labels.shape, labels.dtype) == ((2, 0, 4), (2, 0), torch.int64)


def test_ragged_tensors_stay_in_lists():
    spec = ("float32[3 h w]", {"boxes": "float32[n 4]", "labels": "int64[n]"})
    samples = [
        (torch.ones(3, h, 5), {"boxes": torch.ones(n, 4), "labels": np.ones(n, int), "id": n})
        for h, n in ((4, 0), (6, 2))
    ]
    images, targets = tc.collate(spec, ragged="h w n")(samples)
    assert images[1] is samples[1][0]
    assert [tuple(one.shape) for one in targets["boxes"]] == [(0, 4), (2, 4)]
    same(targets["labels"][1], torch.ones(2, dtype=torch.int64))
    same(targets["id"], torch.tensor([0, 2]))
    images, targets = tc.collate(spec, pad="h", ragged="n")(samples)
    assert images.shape == (2, 3, 6, 5) and len(targets["boxes"][1]) == 2


def test_ragged_each_gives_one_tensor_a_sample():
    clips = [[torch.ones(4)] * n for n in (2, 0, 3)]
    batch = tc.collate(tc.Each("float32[4]", "frames"), ragged="frames")(clips)
    assert [tuple(clip.shape) for clip in batch] == [(2, 4), (0, 4), (3, 4)]


def test_tensor_may_be_both_ragged_and_padded():
    masks = [torch.ones(1, 2), torch.ones(3, 4)]
    batch = tc.collate("float32[n w]", pad="w", ragged="n")(masks)
    assert [tuple(mask.shape) for mask in batch] == [(1, 4), (3, 4)]


def test_optional_part():
    spec = {"x": "float32[2]", "boxes": tc.Spec("float32[n 4]") | None}
    bare, full = {"x": torch.ones(2)}, {"x": torch.ones(2), "boxes": torch.ones(1, 4)}
    assert tc.collate(spec)([{**bare, "boxes": None}] * 2)["boxes"] is None
    assert tc.collate(spec, ragged="n")([bare, full])["boxes"] == [None, full["boxes"]]


def test_records_keep_their_class():
    @dataclasses.dataclass(frozen=True)
    class Clip:
        audio: torch.Tensor
        name: str
        note: str | None = None

    clips = [Clip(torch.ones(n), str(n)) for n in (1, 2)]
    batch = tc.collate({"audio": "float32[t]"}, pad="t")(clips)
    assert (type(batch), batch.name, batch.note) == (Clip, ["1", "2"], None)
    assert batch.audio.tolist() == [[1, 0], [1, 1]] and len(clips[0].audio) == 1
    for spec in ({"x": "float32[t]"}, ("float32[t]", ...)):
        pair = tc.collate(spec, pad="t")([Pair(torch.ones(n), n) for n in (1, 2)])
        same(pair, Pair(batch.audio, torch.tensor([1, 2])))


def test_class_that_the_default_collate_was_taught(monkeypatch):
    @dataclasses.dataclass
    class Graph:
        nodes: int

    monkeypatch.setitem(default_collate_fn_map, Graph, lambda graphs, **_: len(graphs))
    assert tc.collate()([{"graph": Graph(1)}] * 3) == {"graph": 3}


def test_numpy_arrays_of_any_layout_become_tensors():
    image = np.arange(6, dtype=np.float32).reshape(2, 3)
    flipped = [image[:, ::-1], image.astype(">f4"), torch.from_numpy(image)]
    expected = torch.tensor([[[2.0, 1, 0], [5, 4, 3]], *[image.tolist()] * 2])
    same(tc.collate()(flipped), expected)
    same(tc.collate()([flipped[0]] * 2), expected[[0, 0]])
    same(tc.collate("float32[n 3]", pad="n")(flipped), expected)


def test_without_pytorch_batches_are_numpy_arrays():
    python("""
        import sys
        import numpy as np
        import tensor_contracts as tc

        spec = {"x": "float32[t 2]", "words": tc.Each("int64[]", "n"), "y": "int64[]"}
        samples = [{"x": np.ones((n, 2), "float32"), "words": [5] * n, "y": n} for n in (1, 2)]
        batch, lengths = tc.collate(spec, pad="t n", fill=-1, lengths=True)(samples)
        assert {type(part) for part in (*batch.values(), lengths["t"])} == {np.ndarray}
        assert batch["x"].dtype == "float32" and batch["x"][0].tolist() == [[1, 1], [-1, -1]]
        assert batch["words"].tolist() == [[5, -1], [5, 5]] and batch["y"].tolist() == [1, 2]
        for odd, says in ((np.ones(3), "size 3"), (np.ones(2, "float32"), "dtype float32")):
            try:
                tc.collate()([np.ones(2), np.ones(2), odd])
                raise SystemExit("it passed")
            except tc.ContractError as error:
                assert f"item 2: sample has {says}" in str(error), error
        assert list(tc.BucketSampler([1, 1], 2)) and "torch" not in sys.modules
    """)


@pytest.mark.parametrize("width", [1, 2000])
def test_gradients_flow_through_padding(width):
    samples = [torch.ones(n, width, requires_grad=True) for n in (1, 3)]
    tc.collate("float32[t d]", pad="t")(samples).sum().backward()
    assert all(sample.grad.eq(1).all() for sample in samples)


def test_samples_are_left_unchanged_and_share_no_memory_with_the_batch():
    samples = tokens(2)
    tc.collate(TOKENS, pad="t")(samples)["input_ids"].zero_()
    same(samples, tokens(2))


def test_it_pickles_after_use():
    collate = tc.collate(TOKENS, pad={"t": 2}, truncate=True, fill={"labels": -1}, lengths=True)
    expected = collate(tokens(1, 3))
    same(pickle.loads(pickle.dumps(collate))(tokens(1, 3)), expected)


@pytest.mark.parametrize("pad", ["h w", "h,w", " h , w ", ["h", "w"], ("w", "h"), {"h", "w"}])
def test_names_may_be_listed_in_any_way(pad):
    assert tc.collate("[h w]", pad=pad)([torch.ones(1, 2), torch.ones(2, 1)]).shape == (2, 2, 2)


@pytest.mark.parametrize(
    ("spec", "options", "says"),
    [
        ("[frames 4]", {"pad": "frame"}, "no such size. Did you mean frames"),
        ("[frames 4]", {"pad": "Frames"}, "no such size. Did you mean frames"),
        ("[t d]", {"ragged": "length"}, "ragged names 'length'.* It has t, d"),
        (None, {"pad": "t"}, "Name one in the spec"),
        ("[t]", {"pad": True}, "pad takes the names of sizes"),
        ("[t]", {"pad": 512}, "pad takes the names of sizes"),
        ("[t]", {"pad": ""}, "no such size"),
        ("[t]", {"pad": {"t": -1}}, "whole number of 1 or more"),
        ("[t]", {"pad": {"t": "max"}}, "None pads to the longest"),
        ("[t]", {"pad": "t", "ragged": "t"}, "both pad and ragged"),
        ("[*t]", {"pad": "t"}, "pad cannot take t"),
        ("[t]", {"pad": "t", "truncate": True}, "truncate needs a length"),
        ("[t]", {"lengths": True}, "lengths needs a size"),
        ("[t]", {"pad": "t", "fill": "0"}, "fill must be a number"),
        (TOKENS, {"pad": "t", "fill": {"label": -100}}, "Did you mean labels"),
        (("[t]", "[t]"), {"pad": "t", "fill": (0, 0, 0)}, "3 parts"),
        ([torch.ones(2)], {}, r"collate_fn=tc.collate\(\)"),
    ],
)
def test_options_that_make_no_sense_are_refused_at_once(spec, options, says):
    with pytest.raises(tc.SpecError, match=says):
        tc.collate(spec, **options)


def test_what_is_no_batch_is_refused():
    with pytest.raises(ValueError, match="batch is empty"):
        tc.collate()([])
    with pytest.raises(TypeError, match="list of samples, not a dict"):
        tc.collate()({"x": torch.ones(2)})
