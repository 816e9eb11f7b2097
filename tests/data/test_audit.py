"""The audit of a dataset: causes, sizes, inferred specs, and the report."""

import collections
import dataclasses
import itertools
import pickle
import tracemalloc
import types
import weakref
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

import tensor_contracts as tc

PHOTO = ("float32[3 h w] in [0, 1]", "int64[] in [0, 10)")


class Photos(Dataset):
    """`odd` maps an index to what stands there: an image, a whole sample's absence, or an error."""

    def __init__(self, length, odd=()):
        self.length, self.odd = length, dict(odd)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = self.odd.get(index, torch.full((3, 8 + index % 3, 8), 0.5))
        if isinstance(image, Exception):
            raise image
        return None if image is None else (image, index % 10)


ODD = {
    6: torch.zeros(1, 8, 8),
    11: None,
    12: torch.zeros(3, 8, 8, dtype=torch.float64),
    20: OSError("a.png is cut short"),
    31: OSError("b.png is cut short"),
    33: torch.full((3, 8, 8), 255.0),
    34: torch.zeros(4, 8, 8),
}


def found(report):
    return [(one.index, one.path, one.kind) for one in report.violations]


def test_clean_dataset_is_ok_and_has_its_sizes_dtypes_and_ranges():
    report = tc.audit(Photos(30), PHOTO)
    assert (report.ok, report.checked, report.violations, report.findings) == (True, 30, [], [])
    assert report.spec == tc.Spec(PHOTO)
    assert report.sizes == {"h": Counter({8: 10, 9: 10, 10: 10}), "w": Counter({8: 30})}
    assert report.per_sample("h") == [8, 9, 10] * 10
    assert report.values["sample[1]"][:5] == ({"int64": 30}, 0, 9, 0, 9)


def test_every_bad_sample_is_found_and_grouped_by_cause():
    report = tc.audit(Photos(40, ODD), PHOTO)
    assert found(report) == [
        (6, "sample[0]", "shape"),
        (11, "sample", "structure"),
        (12, "sample[0]", "dtype"),
        (20, "sample", "error"),
        (31, "sample", "error"),
        (33, "sample[0]", "value"),
        (34, "sample[0]", "shape"),
    ]
    assert [list(cause.indices) for cause in report.causes] == [[6, 34], [20, 31], [11], [12], [33]]
    assert not report.ok and report.checked == 40
    assert report.per_sample("h")[10:13] == [9, None, 8]
    text = str(report)
    assert text.startswith("Audit of Photos: 40 samples, 7 bad (7 violations)")
    assert "2 samples (20, 31), the first: It raised OSError: a.png is cut short (test_" in text
    assert "float32 (36), float64 (1)   0 to 255" in text
    assert "Hint:" in text and len(text.splitlines()) < 25


@pytest.mark.parametrize("settings", [{}, {"mode": "off"}, {"mode": "warn"}, {"values_every": 0}])
def test_declared_spec_is_taken_and_held_in_every_mode(settings):
    dataset = tc.dataset(PHOTO)(Photos(40, ODD))
    with tc.configure(**settings):
        report = tc.audit(dataset)
    assert report.spec == tc.Spec(PHOTO) and not report.inferred
    assert found(report) == found(tc.audit(Photos(40, ODD), PHOTO))
    with pytest.raises(tc.ContractError):
        dataset[6]


def test_given_spec_replaces_the_declared_one():
    report = tc.audit(tc.dataset(PHOTO)(Photos(10, ODD)), ("float32[c h w]", ...))
    assert report.ok and report.sizes["c"] == {1: 1, 3: 9}


def test_parts_with_their_own_contracts_are_reported():
    parts = [tc.dataset(PHOTO)(Photos(10, ODD)), tc.dataset(("[c h w]", ...))(Photos(5))]
    assert found(tc.audit(ConcatDataset(parts[::-1]))) == [(11, "sample[0]", "shape")]


def test_index_is_the_one_beneath_a_subset_and_sizes_are_in_its_order():
    report = tc.audit(Subset(Subset(Photos(40, ODD), range(2, 40)), [5, 4, 0]), PHOTO)
    assert found(report) == [(6, "sample[0]", "shape")]
    assert report.per_sample("h") == [9, 8, 10]


def test_outliers_among_ten_thousand_need_no_spec():
    odd = {17: ODD[6], 4000: ODD[12], 9999: None}
    report = tc.audit(Photos(10_000, odd))
    assert report.spec == tc.Spec(("float32[3 h 8]", "int64[]")) and report.inferred
    assert [(one.index, one.kind) for one in report.violations] == [
        (17, "shape"),
        (4000, "dtype"),
        (9999, "structure"),
    ]
    pasted = tc.dataset(eval(repr(report.spec)))(Photos(10_000, odd))
    assert pasted[16][0].shape == (3, 9, 8)
    with pytest.raises(tc.ContractError, match="sample 17"):
        pasted[17]


def test_one_outlier_among_a_handful_is_found():
    assert found(tc.audit(Photos(8, {6: ODD[6]}))) == [(6, "sample[0]", "shape")]
    assert found(tc.audit(Photos(9, {5: None}))) == [(5, "sample", "structure")]


def test_rare_sizes_of_a_large_dataset_are_all_found():
    usual, odd = np.zeros((4, 2)), np.zeros((4, 3))
    samples = [odd if i in (7, 29_999) else usual for i in range(30_000)]
    assert [one.index for one in tc.audit(samples).violations] == [7, 29_999]


@pytest.mark.parametrize("frame", [torch.zeros, lambda n: [0.5] * n])
@pytest.mark.parametrize("spec", [None, "declared"])
def test_longer_clip_is_a_size_and_a_short_frame_is_corrupt(frame, spec):
    clips = [[frame(64)] * (27 if i == 181 else 16) for i in range(200)]
    clips[40][9] = frame(63)
    inner = "float32[64]" if frame is torch.zeros else tc.Each("float64[]", 64)
    report = tc.audit(clips, spec and tc.Each(inner, "n"))
    assert report.spec == tc.Each(inner, "n")
    assert [(one.index, one.path) for one in report.violations] == [(40, "sample[9]")]
    assert report.sizes["n"] == {16: 199, 27: 1}


def test_axes_that_agree_share_a_name_and_the_sample_where_they_do_not_is_named():
    def target(i):
        count = i % 7
        return {"boxes": np.zeros((count, 4)), "labels": np.zeros(count + (i == 50), int)}

    report = tc.audit([{**target(i), "name": None if i == 3 else "a"} for i in range(100)])
    assert report.spec == tc.Spec({"boxes": "float64[n 4]", "labels": "int64[n]", "name": ...})
    assert found(report) == [(3, "sample['name']", "type"), (50, "sample['labels']", "shape")]


@dataclasses.dataclass
class Pair:
    x: np.ndarray
    mask: np.ndarray | None


@pytest.mark.parametrize(
    ("make", "spec"),
    [
        (lambda i: [np.zeros(3), 1], ("float64[3]", "int64[]")),
        (lambda i: [np.zeros(i % 4), np.zeros(2)], ("float64[n]", "float64[2]")),
        (lambda i: {"ids": [1] * (i % 9)}, {"ids": tc.Each("int64[]", "n")}),
        (lambda i: [np.zeros(k + i % 3) for k in range(i % 20)], tc.Each("float64[_]", "n")),
        (lambda i: tuple(np.zeros(2) for _ in range(i % 5)), tc.Each("float64[2]", "n")),
        (lambda i: np.zeros((20 + i % 3, 30 + i % 7, 3), "uint8"), "uint8[h w 3]"),
        (
            lambda i: Pair(np.zeros(2), np.ones(2, bool) if i % 2 else None),
            {"x": "float64[2]", "mask": "bool[2] | None"},
        ),
        (lambda i: ("text", np.array(["a"]), True), (..., "string[1]", "bool[]")),
        (lambda i: torch.zeros(2, dtype=torch.bfloat16), "bfloat16[2]"),
        (lambda i: torch.eye(2).to_sparse(), "float32[2 2]"),
        (lambda i: torch.ones(2, 3, requires_grad=True).T, "float32[3 2]"),
        (lambda i: torch.empty(2, device="meta"), "float32[2]"),
    ],
)
def test_inferred_spec_of_sound_data(make, spec):
    report = tc.audit([make(i) for i in range(60)])
    assert report.spec == tc.Spec(spec) and report.ok


_leaves = st.one_of(
    st.sampled_from([None, 1, 0.5, "a", b"a", np.nan]),
    st.builds(np.zeros, st.lists(st.integers(0, 2), max_size=2), st.sampled_from(["f4", "i8"])),
)
_Named = collections.namedtuple("_Named", "a b")
_holders = st.sampled_from(
    [
        collections.deque,
        lambda items: np.fromiter(items, object),
        lambda items: types.SimpleNamespace(a=items[0]),
        lambda items: _Named(items[0], items[-1]),
    ]
)
_samples = st.recursive(
    _leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=10),
        st.tuples(inner, inner),
        st.dictionaries(st.sampled_from("ab"), inner),
        st.builds(lambda hold, items: hold(items), _holders, st.lists(inner, min_size=1)),
    ),
    max_leaves=12,
)


@given(st.lists(_samples, min_size=1, max_size=4), st.integers(1, 30))
def test_inferred_spec_refuses_only_samples_that_the_report_names(samples, copies):
    samples = samples[:1] * copies + samples
    assert_same_when_pasted_back(samples)


def assert_same_when_pasted_back(samples):
    report = tc.audit(samples)
    again = tc.audit(samples, eval(repr(report.spec)))
    outliers, refused = ({i for one in x.causes for i in one.indices} for x in (report, again))
    assert refused <= outliers.union(*(seen.not_finite for seen in report.values.values()))
    assert outliers <= refused or "A spec cannot ask for text" in str(report)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [({}, np.zeros(0, "f4")), ({"a": None}, np.zeros(2)), ([{}], [np.zeros(())]), ({}, b"a")],
)
def test_tensor_among_records_with_no_required_field_is_named(usual, odd):
    assert [one.index for one in tc.audit([usual] * 9 + [odd]).violations] == [9]
    assert_same_when_pasted_back([usual] * 9 + [odd])


def test_outlier_that_only_a_class_would_refuse_is_noted():
    assert_same_when_pasted_back([collections.deque([1, "a"])] * 5 + [(None, 0.5)])


def test_other_outliers_need_no_spec():
    pictures = [Image.new("L" if i == 4 else "RGB", (2, 2)) for i in range(30)]
    assert "PIL image of mode L" in str(tc.audit(pictures))
    mixed = [np.zeros(2, "float32") if i == 4 else torch.zeros(2) for i in range(30)]
    assert found(tc.audit(mixed)) == [(4, "sample", "type")]
    report = tc.audit([np.array([i, np.nan if i == 4 else 0]) for i in range(30)])
    assert report.findings == ["sample holds a NaN or an infinity in 1 sample: 4."]
    assert report.values["sample"][1:3] == (0, 29)


def test_names_of_several_axes_and_of_some_samples():
    samples = [(np.zeros((2,) * i), np.zeros(i) if i else None) for i in range(3)]
    report = tc.audit(samples, ("[*shape]", "[n] | None"))
    assert report.per_sample("shape") == [(), (2,), (2, 2)]
    assert report.per_sample("n") == [None, 1, 2]
    assert "<svg" in report._repr_html_()
    with pytest.raises(KeyError, match="Did you mean shape"):
        report.per_sample("shap")


def test_violations_are_capped_but_counted_and_a_late_cause_is_kept():
    report = tc.audit([np.zeros(3)] * 2500 + [None], "[2]")
    assert (len(report.violations), report.violation_count) == (1000, 2501)
    assert report.violations[-1].index == 2500
    assert list(report.causes[0].indices) == list(range(2500))


def test_no_tensor_is_kept_and_a_sample_costs_a_few_bytes():
    alive = weakref.WeakSet()

    def samples():
        for i in range(20):
            alive.add(tensor := torch.zeros(2 + i % 2))
            yield tensor

    report = tc.audit(samples(), "[2]")
    assert report.violation_count == 10 and not alive
    rows = [np.zeros(i % 50) for i in range(50)] * 400
    tc.audit(rows[:50], "[n]")
    tracemalloc.start()
    report = tc.audit(rows, "[n]")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held / report.checked < 12


class Lines(IterableDataset):
    def __len__(self):
        return 10

    def __iter__(self):
        return (np.zeros(3 if i == 2 else 2) for i in range(7))


def test_stream_gives_positions_and_its_wrong_len():
    report = tc.audit(tc.dataset("[2]")(Lines()))
    assert found(report) == [(2, "sample", "shape")]
    assert "len() is 10, but it yielded 7 samples" in report.findings[0]
    assert not tc.audit(Lines(), "[n]", limit=3).findings


def test_generator_that_raises_says_that_the_rest_was_not_read():
    def samples():
        yield 1
        raise KeyError("label")

    report = tc.audit(samples)
    assert found(report) == [(1, "sample", "error")] and "was not read" in report.findings[0]


def test_iterator_goes_on_after_an_error_but_not_for_ever():
    assert [one.index for one in tc.audit(map(int, "1x2y3")).violations] == [1, 3]
    assert tc.audit(map(int, itertools.cycle("x"))).checked == 1000


def test_hugging_face_dataset():
    import datasets

    table = datasets.Dataset.from_dict({"ids": [[1, 2], [3], [4, 99]], "text": ["a", "b", "c"]})
    for source in (table.with_format("torch"), table.to_iterable_dataset().with_format("torch")):
        report = tc.audit(source, {"ids": "int64[t] in [0, 50)"})
        assert found(report) == [(2, "sample['ids']", "value")]
        assert report.per_sample("t") == [2, 1, 2]
    with pytest.raises(TypeError, match="split"):
        tc.audit(datasets.DatasetDict(train=table))


@pytest.mark.parametrize("spec", [None, PHOTO])
def test_ctrl_c_gives_the_report_so_far(spec):
    class Interrupted(Photos):
        def __getitem__(self, index):
            if index == 10:
                raise KeyboardInterrupt
            return super().__getitem__(index)

    report = tc.audit(Interrupted(40, ODD), spec)
    assert found(report) == [(6, "sample[0]", "shape")] and report.checked == 10
    assert report.findings == ["The audit was interrupted after 10 of 40 samples."]


def test_progress_bar_goes_to_stderr(capsys):
    tc.audit(Photos(30))
    out, err = capsys.readouterr()
    assert out == "" and "0/30" in err


def test_limit_reads_the_first_samples():
    report = tc.audit(Photos(40, ODD), PHOTO, limit=6)
    assert report.ok and report.checked == 6 and "limit was reached" in str(report)
    assert tc.audit(itertools.count(), limit=5).checked == 5


def test_clause_that_cannot_be_checked_is_not_passed_over():
    class Foreign:
        shape, dtype = (2,), "float32"

    with pytest.warns(tc.UncheckedWarning, match="finite"):
        tc.audit([Foreign()] * 3, "float32[2] finite")


def test_drawing_has_histograms_and_users_text_stays_text():
    markup = "<script>alert('\x1b[2J')</script>"

    class Marked(Photos):
        def __getitem__(self, index):
            return {markup[:8]: super().__getitem__(index)}

    Marked.__name__ = "<img src=x>"
    report = tc.audit(Marked(30, {3: ValueError(markup)}))
    tags, words = Counter(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag])
    parser.handle_data = words.append
    parser.feed(report._repr_html_())
    assert tags["svg"] == 1 and tags["rect"] == 3 and not {"script", "img"} & set(tags)
    assert "h = 8: 9" in words and any("<script>alert" in text for text in words)
    assert "\x1b" not in str(report)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


@pytest.mark.parametrize(
    ("source", "options", "error", "says"),
    [
        ([], {}, ValueError, "the list is empty"),
        (iter(()), {}, ValueError, "is empty"),
        (itertools.count(), {}, ValueError, "never end"),
        (Photos, {}, TypeError, r"Did you mean Photos\(\)"),
        ("data/train", {}, TypeError, "not a str"),
        (None, {}, TypeError, "a dataset or a loader"),
        ([1], {"limit": 0}, ValueError, "limit must be a whole number of 1"),
        ([1], {"workers": -1}, ValueError, "workers must be"),
        ([1], {"spec": "flaot[3]"}, tc.SpecError, "float"),
    ],
)
def test_bad_input_is_refused(source, options, error, says):
    with pytest.raises(error, match=says):
        tc.audit(source, **options)


@pytest.mark.parametrize("spoiled", [1, 20, 100])
def test_nan_is_a_finding_in_any_share_unless_a_spec_allows_it(spoiled):
    samples = [np.full(3, np.nan if i < spoiled else 1.0) for i in range(100)]
    (finding,) = tc.audit(samples).findings
    assert f"holds a NaN or an infinity in {spoiled} sample" in finding
    assert tc.audit(samples, "float[3]").ok
    assert tc.audit(samples, "float[3] finite").violation_count == spoiled


def test_text_among_records_is_named_whatever_their_fields():
    assert found(tc.audit([{}] * 9 + ["a"])) == [(9, "sample", "structure")]


@pytest.mark.parametrize(
    ("spec", "odd"),
    [
        ("[n] in [0, 9]", [0, 9.5]),
        ("[n] in [0, 9]", [1, np.nan]),
        ("[n] in [0, 1] or [8, 9]", [0, 5]),
        ("[n] in [0, n]", [0, 5]),
        ("[n] whole", [0, 0.5]),
        (tc.Spec("[n] in [0, 9]", require=lambda sample: sample != 5), [0, 5]),
        ("[10] | [2] in [0, 1]", [0, 5]),
    ],
)
def test_bad_value_is_found_after_many_samples_have_passed(spec, odd):
    samples = [np.array([0.0, 9.0] * 5)] * 20 + [np.array(odd, float)]
    assert {one.index for one in tc.audit(samples, spec).violations} == {20}
