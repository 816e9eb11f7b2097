"""A leak is a finding only when it is certain, and is never passed over in silence."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import tensor_contracts as tc
from tests.data.test_audit_splits import IMAGES, LABELS, Stream, kinds

PROMPT = "Say in a few words what this picture shows."
TEXTS = [f"the film number {i} was rather too long" for i in range(100)]
TABLE = np.random.default_rng(0).normal(size=(100, 64)).astype("float32")
BESIDE_A_NAME = {
    "a class": lambda i: {"label": i % 4},
    "one prompt": lambda i: {"prompt": PROMPT, "label": i % 4},
    "a few questions": lambda i: {"question": TEXTS[i % 7]},
    "their tokens": lambda i: {"input_ids": np.arange(20)[None] * 7 + i % 7},
    "a matrix for each class": lambda i: {"embedding": IMAGES[i % 7]},
}


@pytest.mark.parametrize("rest", BESIDE_A_NAME)
@pytest.mark.parametrize("key", ["path", "file_name", "image_path", "image_id", "idx"])
def test_samples_that_only_a_name_tells_apart_are_distinct(key, rest):
    def sample(i):
        return {key: i if "id" in key else f"/data/{i}.jpg", **BESIDE_A_NAME[rest](i)}

    report = tc.audit([*map(sample, range(70))], against=[*map(sample, range(70, 100))])
    assert (report.findings, report.warnings) == ([], [])


@pytest.mark.parametrize("rest", ["a class", "one prompt", "a few questions"])
def test_same_file_that_is_loaded_later_is_in_both(rest):
    rows = [{"path": f"/data/{i}.jpg", **BESIDE_A_NAME[rest](i)} for i in range(100)]
    assert tc.audit(rows[:70], against=rows[68:]).findings[0].indices == [68, 69]


@pytest.mark.parametrize(("key", "name"), [("idx", int), ("file_name", "{}.jpg".format)])
def test_names_that_start_anew_in_each_split_prove_nothing(key, name):
    rows = [{key: name(i), "prompt": PROMPT} for i in range(70)]
    report = tc.audit(rows, against=rows[:30])
    assert report.ok and ("could not be compared" in str(report) or report.warnings)


def test_same_question_on_another_file_is_no_leak():
    rows = [{"image_path": f"/data/{i}.jpg", "question": TEXTS[i % 99]} for i in range(100)]
    report = tc.audit(rows[:70], against=rows[70:])
    assert report.ok and not report.warnings


def test_text_that_also_repeats_within_a_split_is_certain_only_under_its_own_id():
    rows = [{"idx": i, "question": TEXTS[{1: 0, 99: 5}.get(i, i)]} for i in range(100)]
    report = tc.audit(rows[:70], against=rows[69:])
    assert report.findings[0].indices == [69]
    assert [(x.kind, x.indices) for x in report.warnings][1:] == [("overlap", [5])]


def test_same_picture_under_another_path_is_in_both():
    rows = [{"path": f"/data/{i}.jpg", "image": IMAGES[i % 99]} for i in range(100)]
    assert tc.audit(rows[:70], against=rows[70:]).findings[0].indices == [0]


@pytest.mark.parametrize("shards", [False, True])
def test_workers_whose_samples_differ_only_by_an_id(shards):
    rows = [{"idx": i, "question": TEXTS[i // 2 % 5]} for i in range(40)]
    report = tc.audit(DataLoader(Stream(lambda: rows, shards), 4, num_workers=2))
    assert kinds(report.findings) == ["repeated"] * (not shards) and not report.warnings


def pair(i):
    return IMAGES[i], LABELS[i]


def record(i):
    return {"text": TEXTS[i], "label": i % 2}


FORMS = {
    "no label": (pair, lambda i: IMAGES[i]),
    "no target": (lambda i: (IMAGES[i], i / 7), lambda i: (IMAGES[i],)),
    "no mask": (lambda i: {"x": IMAGES[i], "mask": IMAGES[i] > 0.5}, lambda i: {"x": IMAGES[i]}),
    "an index": (lambda i: (*pair(i), i), pair),
    "two indices": (lambda i: (*pair(i), i), lambda i: (*pair(i), i + 500)),
    "a column": (lambda i: {**record(i), "source": "web"}, record),
    "a column each": (lambda i: {**record(i), "a": i}, lambda i: {"b": "web", **record(i)}),
    "label -1": (record, lambda i: {**record(i), "label": -1}),
    "label None": (record, lambda i: {**record(i), "label": None}),
    "key order": (lambda i: {"a": TEXTS[i], "b": "web"}, lambda i: {"b": "web", "a": TEXTS[i]}),
    "other keys": (pair, lambda i: {"image": IMAGES[i]}),
    "no boxes": (lambda i: (IMAGES[i], [{"area": i}]), lambda i: (IMAGES[i], [])),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("turn", [1, -1])
def test_splits_of_another_structure_are_compared_by_what_they_share(form, turn):
    ours, theirs = FORMS[form][::turn]
    train = [*map(ours, range(70))]
    (finding,) = tc.audit(train, against=[*map(theirs, range(68, 100))]).findings
    assert finding.indices == [68, 69]
    report = tc.audit(train, against=[*map(theirs, range(70, 100))])
    assert report.ok and not {"overlap", "structure"} & set(kinds(report.warnings))


def test_loaders_frames_and_pipelines_of_another_structure():
    import tensorflow as tf

    rows = [(IMAGES[i], i / 7) for i in range(70)]
    loader = DataLoader(rows, 8, shuffle=True, num_workers=2)
    assert tc.audit(loader, against=IMAGES[68:]).findings[0].indices == [68, 69]
    frame = pd.DataFrame(TABLE[:, :8], columns=[*"abcdefg", "price"])
    assert tc.audit(frame[:70], against=frame.iloc[68:, :7]).findings[0].indices == [68, 69]
    data = tf.data.Dataset.from_tensor_slices((IMAGES[:70], TABLE[:70, 0])).batch(8)
    assert tc.audit(data, against=IMAGES[68:]).findings[0].indices == [68, 69]


def test_shared_part_that_does_not_tell_samples_apart_proves_nothing():
    train = [{"prompt": PROMPT, "image": IMAGES[i]} for i in range(70)]
    report = tc.audit(train, against=[{"prompt": PROMPT, "url": f"u{i}"} for i in range(30)])
    assert report.ok and "could not be compared" in str(report)


def test_splits_that_cannot_be_compared_are_a_warning():
    train = [{"image": IMAGES[i], "mask": IMAGES[i] > 0.5} for i in range(70)]
    for report in (
        tc.audit(train, against=IMAGES[68:]),
        tc.audit(iter(train), against=[{"image": x} for x in IMAGES[68:]]),
    ):
        assert report.ok and kinds(report.warnings) == ["structure"]


def test_source_is_not_read_again_for_want_of_a_class():
    train = iter([pair(i) for i in range(70)])
    assert tc.audit(train, against=IMAGES[68:]).findings[0].indices == [68, 69]


def test_leak_says_whose_index_it_gives():
    (finding,) = tc.audit(IMAGES[:70], against=IMAGES[68:]).findings
    assert "Sample 68 here is sample 0 of `against`." in finding


SPOILT = np.concatenate([IMAGES[:90], IMAGES[:1] * 255, IMAGES[91:99], IMAGES[3:4] * np.nan])


@pytest.mark.parametrize(
    ("cut", "size"),
    [
        (lambda data: data.take(80).batch(8), 80),
        (lambda data: data.batch(8).take(10), 80),
        (lambda data: data.batch(8).prefetch(1).skip(2).take(8).repeat(2), 64),
        (lambda data: data.skip(10).take(70).shuffle(70).repeat(2).batch(8), 70),
        (lambda data: data.take(80).repeat().batch(8).take(30), 80),
        (lambda data: data.shuffle(2, 0, False).take(64).padded_batch(8), 64),
        (lambda data: data.take(80).batch(8).shuffle(4).take(5), 40),
        (lambda data: data.shard(4, 0).batch(8), 25),
        (lambda data: data.batch(10).shard(2, 0), 50),
    ],
)
def test_pipeline_is_not_blamed_for_samples_outside_its_split(cut, size):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(SPOILT)
    for whole in (data, data.apply(tc.dataset("float32[3 8 8]"))):
        report = tc.audit(cut(whole), against=IMAGES[99:])
        assert report.ok and not report.warnings and report.checked == size
        assert not report.never_drawn


def test_pipeline_is_blamed_for_samples_inside_its_split():
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(SPOILT)
    assert tc.audit(data.batch(8).skip(10), against=IMAGES[:1]).findings[0].indices == [19]
    declared = data.apply(tc.dataset("[3 8 8] finite"))
    report = tc.audit(declared.skip(80).batch(8), against=IMAGES[:1])
    assert [(one.index, one.kind) for one in report.violations] == [(19, "value")]


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(
    "sampler",
    [
        torch.utils.data.SubsetRandomSampler,
        lambda part: torch.utils.data.WeightedRandomSampler(np.isin(range(100), part) * 1.0, 500),
        list,
    ],
)
def test_loader_is_not_blamed_for_samples_outside_its_split(sampler, prepared):
    def loader(part):
        plain = DataLoader(SPOILT, 8, sampler=sampler(part))
        return prepare(plain) if prepared else plain

    report = tc.audit(loader(range(60)), against=loader(range(60, 90)))
    assert report.ok and not report.warnings and report.checked == 60
    assert tc.audit(loader(range(95, 100)), against=loader(range(9))).findings[0].indices == [99]


def prepare(loader):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=1, process_index=0)


def pad_left(rows):
    longest = max(len(row["input_ids"]) for row in rows)
    ids = [[2] * (longest - len(row["input_ids"])) + row["input_ids"] for row in rows]
    return {"input_ids": torch.tensor(ids)}


def test_loader_that_accelerate_prepared_is_audited_as_the_plain_one():
    rows = [{"input_ids": list(range(i, 2 * i + 20))} for i in range(100)]
    rows[40] = rows[7]
    train, validation = (
        DataLoader(part, 8, shuffle=True, collate_fn=pad_left) for part in (rows[:70], rows[68:])
    )
    report = tc.audit(prepare(train), against=prepare(validation))
    assert (report.findings[0].indices, report.warnings[0].indices) == ([68, 69], [7, 40])
    assert str(report) == str(tc.audit(train, against=validation))


def test_positions_in_an_epoch_are_not_passed_off_as_indices():
    class Own(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    assert "in the order in which" in str(tc.audit(Own(SPOILT[:95], 5, shuffle=True)))
