"""What `tc.collate` says of samples that make no batch."""

import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, random_split

import tensor_contracts as tc
from tests.data.sources import PHOTO, Photos, Stream, grey

ones = torch.ones


def load(dataset, collate=None, **options):
    options = {"batch_size": 4, "collate_fn": collate or tc.collate(), **options}
    return list(DataLoader(dataset, **options))


def found(error):
    return [(one.path, one.kind, one.index) for one in error.violations]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("spec", [None, ("float32[c h w]", "int64[]")])
def test_grey_image_is_named_and_not_offered_padding(spec, size, failure):
    error = failure(lambda: load(Photos({6: grey()}), tc.collate(spec), batch_size=size))
    assert found(error) == [("sample[0]", "shape", 6)]
    assert "sample 6 of Photos" in str(error) and "convert('RGB')" in str(error)
    assert "pad=" not in str(error)


def test_whole_text_for_a_size_that_differs(failure):
    dataset = Photos({6: (ones(3, 9, 8), 0)})
    assert str(failure(load, dataset, tc.collate(PHOTO))).splitlines() == [
        "Contract violated in the batch with sample 6 of Photos",
        "Samples differ in length:",
        "  sample 6: sample[0] has size 9 on axis 1 of [3 9 8] (h = 9)",
        "  in the other 3 samples it has 8",
        "",
        "Hint: If the size may vary, give tc.collate one of",
        "  pad='h', to fill out to the longest;",
        "  pad={'h': 8}, truncate=True, to fill out or cut to that;",
        "  ragged='h', to keep lists.",
        "Or batch samples of one size together with tc.BucketSampler.",
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: ones(n, 2),
        lambda n: (ones(3, n, n + 1), 1),
        lambda n: {"ids": [1] * n, "mask": np.ones(n, bool), "y": 0},
        lambda n: ([ones(64)] * n, "name"),
        lambda n: ({"boxes": ones(n, 4)},),
        lambda n: [ones(n)] * 16,
    ],
)
def test_each_remedy_can_be_pasted(make, failure):
    samples = [make(n) for n in (5, 5, 7)]
    text = str(failure(tc.collate(), samples))
    spec = re.search(r"the spec (.*) and one of", text)[1]
    remedies = re.findall(r"^  ((?:pad|ragged)=.*), to ", text, re.MULTILINE)
    assert len(remedies) == 3
    for remedy in remedies:
        assert eval(f"tc.collate({spec}, {remedy})")(samples) is not None


@pytest.mark.parametrize(
    "compose",
    [
        lambda dataset: dataset,
        lambda dataset: Subset(dataset, [9, 3, 1, 6]),
        lambda dataset: random_split(Subset(dataset, range(2, 10)), [8, 0])[0],
        lambda dataset: tc.dataset(("[c h w]", ...))(Subset(dataset, [9, 3, 1, 6])),
    ],
)
def test_index_survives_shuffling_and_subsets(compose, failure):
    dataset = compose(Photos({6: (ones(3, 9, 8), 0)}))
    assert found(failure(lambda: load(dataset, shuffle=True))) == [("sample[0]", "shape", 6)]


def test_part_of_a_concatenation_is_named(failure):
    error = failure(load, Photos() + Photos({6: None}))
    assert "sample 18 of ConcatDataset (in its part 1, sample 6 of Photos)" in str(error)


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda samples: [sample for sample in samples if sample is not None],
        lambda samples: [sample for sample in reversed(samples) if sample],
        lambda samples: [sample[0] for sample in samples if sample],
        lambda samples: [{"y": s[1], "x": s[0]} for s in samples if s],
    ],
)
def test_index_survives_a_collate_function_of_the_user(rearrange, failure):
    dataset = Photos({4: None, 6: grey()})
    error = failure(load, dataset, lambda samples: tc.collate()(rearrange(samples)))
    assert error.violations[0].index == 6


def test_index_is_never_guessed(failure):
    copies = lambda samples: tc.collate()([image + 0 for image, _ in samples[::-1]])  # noqa: E731
    assert found(failure(load, Photos({6: grey()}), copies)) == [("sample", "shape", None)]
    error = failure(load, Stream([(ones(3, 8, 8), 0)] * 6 + [grey()]))
    assert "item 2 of the batch" in str(error)


@pytest.mark.parametrize("index", [4, 5])
def test_none_is_named_wherever_it_stands(index, failure):
    error = failure(lambda: load(Photos({index: None}), batch_size=2))
    assert found(error) == [("sample", "type", index)] and "sample is None" in str(error)


@pytest.mark.parametrize(
    ("usual", "odd", "path", "kind", "says"),
    [
        (ones(2), ones(2).double(), "sample", "dtype", "has dtype float64"),
        (np.ones(2), np.ones(2, "float32"), "sample", "dtype", "has dtype float32"),
        (ones(2), np.ones(2), "sample", "dtype", "has dtype float64"),
        ((ones(2), 1), (ones(2), 1.5), "sample[1]", "dtype", "has dtype float64"),
        (1, True, "sample", "dtype", "has dtype bool"),
        (ones(3, 2, 2), ones(2, 2), "sample", "rank", "has rank 2 and shape [2 2]"),
        (ones(2), ones(2, device="meta"), "sample", "device", "is on meta"),
        ({"a": 1, "b": 2}, {"a": 1}, "sample['b']", "structure", "is missing"),
        ({"a": 1}, {"a": 1, "b": 2}, "sample['b']", "structure", "is present"),
        ({"a": 1}, {"a": "1"}, "sample['a']", "type", "is a str"),
        ({"a": ones(1)}, {"a": [1.0]}, "sample['a']", "type", "is a list"),
    ],
)
@pytest.mark.parametrize("at", [0, 2])
def test_odd_sample_is_set_against_the_others(usual, odd, path, kind, says, at, failure):
    samples = [odd if i == at else usual for i in range(4)]
    error = failure(load, samples)
    assert found(error) == [(path, kind, at)]
    assert f"sample {at}: {path} {says}" in str(error) and "the other 3 samples" in str(error)


@pytest.mark.parametrize("value", [None, object(), np.array(["a"]), np.array([None])])
def test_what_no_batch_can_hold(value, failure):
    error = failure(tc.collate(), [{"x": 1, "extra": value}] * 2)
    assert found(error) == [("sample['extra']", "type", None)]


@pytest.mark.parametrize(
    ("odd", "kind"),
    [
        (ones(2, 1), "shape"),
        (ones(2, 4).double(), "dtype"),
        (ones(2, 4, device="meta"), "device"),
        (ones(2, 4, 1), "rank"),
    ],
)
def test_padding_hides_no_other_difference(odd, kind, failure):
    error = failure(tc.collate("float[t ...]", pad="t"), [ones(3, 4), ones(5, 4), odd])
    assert [one.kind for one in error.violations] == [kind]


def test_sizes_within_one_sample_must_agree_though_they_are_padded(failure):
    samples = [(ones(3), ones(3)), (ones(4), ones(5)), (ones(2), ones(2))]
    error = failure(load, samples, tc.collate(("[t]", "[t]"), pad="t"))
    assert found(error) == [("sample[1]", "shape", 1)]
    assert "inconsistent" in str(error) and "Mend sample 1" in str(error)


@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize(
    ("odd", "kind"),
    [(ones(4), "shape"), (np.ones(3, "float32"), "type"), (ones(3) * 2, "value")],
)
def test_every_sample_is_held_to_the_spec(at, odd, kind, failure):
    collate = tc.collate("torch.float32[3]" + " in [0, 1]" * (kind == "value"))
    collate([ones(3)] * 4)
    error = failure(load, [odd if i == at else ones(3) for i in range(4)], collate)
    assert [(one.index, one.path) for one in error.violations] == [(at, "sample")]


def test_spec_that_no_sample_fits(failure):
    error = failure(load, Photos(), tc.collate(("uint8[h w 3]", ...)))
    assert {one.index for one in error.violations} == {0, 1, 2, 3}
    assert "No sample of this batch fits" in str(error)


def test_source_and_target_of_other_lengths_are_not_called_corrupt(failure):
    samples = [(ones(4), ones(4), ones(n)) for n in (6, 7, 6)]
    assert "Samples differ in length" in str(failure(tc.collate(), samples))


@pytest.mark.parametrize(("dtype", "fill"), [("uint8", -1), ("bool", -100), ("int64", 0.5)])
def test_fill_is_not_cast(dtype, fill, failure):
    samples = [np.ones(n, dtype) for n in (1, 2)]
    error = failure(tc.collate("[t]", pad="t", fill=fill), samples)
    assert f"The fill {fill} does not fit the dtype" in str(error)


def test_text_stays_short_when_everything_differs(failure):
    samples = [{f"k{k}": ones(n + k) for k in range(20)} for n in range(500)]
    assert len(str(failure(tc.collate(), samples)).splitlines()) < 32


def test_mixed_dtypes_follow_the_mode():
    collate, samples = tc.collate(), [ones(2), ones(2).double()]
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="dtype") as caught:
        assert collate(samples).dtype == collate(samples).dtype == torch.float64
    assert len(caught) == 1
    with tc.configure(mode="off"):
        assert tc.collate()(samples).dtype == torch.float64


def test_spec_follows_the_mode_but_padding_always_works():
    collate, samples = tc.collate("float32[t] in [0, 1]", pad="t"), [ones(1), ones(2) * 2]
    with tc.configure(mode="off"):
        assert collate(samples).tolist() == [[1, 0], [2, 2]]
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="item 1") as caught:
        assert collate(samples).shape == collate(samples).shape == (2, 2)
    assert len(caught) == 1


@pytest.mark.parametrize("mode", ["warn", "off"])
def test_samples_that_cannot_be_stacked_fail_in_every_mode(mode, failure):
    with tc.configure(mode=mode):
        assert failure(load, Photos({6: grey()})).violations[0].index == 6


def test_remedy_adds_to_a_spec_that_is_there(failure):
    samples = [{"ids": ones(n), "mask": ones(n)} for n in (2, 3)]
    error = failure(tc.collate({"ids": "[t]"}, pad="t"), samples)
    assert "by adding {'mask': 'float32[n]'} to its spec" in str(error)
