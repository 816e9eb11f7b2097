"""Samples that come twice: in both splits, or from each worker and rank."""

import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    get_worker_info,
)

import tensor_contracts as tc
from tensor_contracts.integrations.cli import main
from tests.data.test_audit_loaders import torchrun

IMAGES = np.random.default_rng(0).random((100, 3, 8, 8), "float32")
LABELS = np.random.default_rng(0).integers(5, size=100)
SAMPLES = list(zip(IMAGES, LABELS, strict=True))
TRAIN, LEAKY, CLEAN = SAMPLES[:70], SAMPLES[68:], SAMPLES[70:]


def kinds(remarks):
    return [one.kind for one in remarks]


class Augmented:
    def __init__(self, draw=np.random.random):
        self.draw = draw

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return IMAGES[index] + np.float32(self.draw()), LABELS[index]


class Stream(IterableDataset):
    def __init__(self, make, shards=False):
        self.make, self.shards = make, shards

    def __iter__(self):
        worker, samples = get_worker_info(), list(self.make())
        return iter(samples[worker.id :: worker.num_workers] if self.shards else samples)


def shuffled(samples):
    return random.sample(samples, len(samples))


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        iter,
        lambda samples: DataLoader(samples, 8, shuffle=True),
        lambda samples: DataLoader(samples, None),
        lambda samples: Stream(lambda: shuffled(samples)),
        lambda samples: tuple(map(np.stack, zip(*samples, strict=True))),
    ],
)
def test_samples_in_both_are_a_finding_and_a_new_order_is_none(wrap):
    report = tc.audit(TRAIN, against=wrap(LEAKY))
    (finding,) = report.findings
    assert finding.indices == [68, 69] and "in both" in finding and not report.ok
    report = tc.audit(wrap(TRAIN), against=wrap(CLEAN))
    assert report.ok and not report.warnings


def test_stream_that_can_be_read_only_once_is_compared():
    once = iter(LEAKY)
    assert tc.audit(TRAIN, against=Stream(lambda: once)).findings[0].indices == [68, 69]


def test_many_samples_are_compared_slice_by_slice():
    rows = np.random.default_rng(0).integers(50_000, size=(10_500, 9))
    rows[10_100] = rows[5]
    report = tc.audit(rows[:10_400], against=rows[10_399:])
    assert (report.findings[0].indices, report.warnings[0].indices) == ([10_399], [5, 10_100])


def test_same_text_under_another_id_is_in_both():
    rows = [{"idx": i, "text": f"the film number {i} was rather too long"} for i in range(40)]
    report = tc.audit(rows[:30], against=[*rows[30:], {**rows[4], "idx": 99}])
    assert report.findings[0].indices == [4] and "is sample 10 of" in report.findings[0]


def test_short_rows_are_in_both_only_where_chance_does_not_explain_it():
    from sklearn.datasets import load_iris

    X, y = load_iris(return_X_y=True)
    assert (X[101] == X[142]).all() and tc.audit((X[:120], y[:120]), against=(X[120:], y[120:])).ok
    assert tc.audit((X, y), against=(X[::5], y[::5])).findings[0].sample_count == 30
    rows = IMAGES[:, 0, 0, :4]
    assert tc.audit(rows[:70], against=rows[67:]).findings[0].indices == [67, 68, 69]
    report = tc.audit(list(range(100)), against=list(range(20)))
    assert report.ok and "120 samples could not be compared" in str(report)


def test_parts_of_one_dataset_are_compared_by_index_however_it_augments():
    data = Augmented()
    for part in (Subset, lambda data, part: DataLoader(data, 8, sampler=SubsetRandomSampler(part))):
        train = part(data, range(10, 70))
        assert tc.audit(train, against=part(data, range(70, 100))).ok
        assert tc.audit(train, against=part(data, range(68, 100))).findings[0].indices == [68, 69]


def test_split_that_is_drawn_anew_for_each_pass_is_a_finding():
    def part(where):
        chance = random.Random(0)
        return Stream(lambda: chance.sample(SAMPLES, 100)[where])

    report = tc.audit(part(slice(70)), against=part(slice(70, None)))
    assert kinds(report.findings) == ["split"] and "changes with each pass" in report.findings[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [(x + np.float32(random.random()), y) for x, y in CLEAN],
        lambda: [(x[..., :: random.choice([1, -1])], y) for x, y in CLEAN],
        lambda: random.sample(CLEAN, 10),
    ],
)
def test_validation_that_is_augmented_or_subsampled_is_no_split_that_changes(make):
    assert tc.audit(TRAIN, against=Stream(make)).ok


@pytest.mark.parametrize("augments", [False, True])
def test_pipeline_that_is_split_after_a_reshuffle(augments):
    import tensorflow as tf

    def audit(everything):
        noise = (lambda x, y: (x + tf.random.uniform(()), y)) if augments else lambda x, y: (x, y)
        train = everything.skip(30).shuffle(70).map(noise).batch(10)
        return tc.audit(train, against=everything.take(30).shuffle(30).batch(7))

    data = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))
    assert "reshuffle_each_iteration=False" in audit(data.shuffle(100, seed=0)).findings[0]
    for sound in (data, data.shuffle(100, seed=0, reshuffle_each_iteration=False)):
        assert audit(sound).ok and not audit(sound).warnings
    train, validation = (data.shuffle(100, seed=0) for _ in range(2))
    report = tc.audit(train.skip(30).batch(10), against=validation.take(30).batch(10))
    assert "split" in kinds(report.findings)


def test_padding_of_a_batch_does_not_hide_a_sample():
    import tensorflow as tf

    rows = tf.data.Dataset.range(10, 50).map(lambda n: tf.range(n, 3 * n))
    for batched in (rows.skip(29).padded_batch(4), rows.skip(29).ragged_batch(4)):
        assert tc.audit(rows.take(30).padded_batch(8), against=batched).findings[0].indices == [29]


@pytest.mark.parametrize(
    ("change", "kind", "says"),
    [
        (lambda x: x.astype("float64"), "dtype", "float32 here, but float64"),
        (lambda x: x[:, :6], "size", "[3 8 8] here, but [3 6 8]"),
        (lambda x: x * 255, "scale", " to 255"),
        (lambda x: x * 2 - 1, "scale", "but -"),
    ],
)
@pytest.mark.parametrize("spec", [None, ("float32[3 8 8] in [0, 1]", "int64[]")])
def test_another_dtype_size_or_scale_is_a_warning(change, kind, says, spec):
    report = tc.audit(TRAIN, spec, against=[(change(x), y) for x, y in CLEAN])
    assert report.ok and kinds(report.warnings) == [kind] and says in report.warnings[0]


def test_other_source_is_checked_before_anything_is_read_and_its_errors_are_told():
    with pytest.raises(TypeError, match="against takes a dataset or a loader, not a str"):
        tc.audit(map(pytest.fail, "x"), against="data/validation")
    with pytest.raises(ValueError, match="nothing to audit against"):
        tc.audit(TRAIN, against=[])
    assert kinds(tc.audit([1, 2], against=map(int, "1x")).warnings) == ["unread"]
    assert kinds(tc.audit(TRAIN, against=map(int, "x")).warnings) == ["unread"]


def test_ctrl_c_in_the_other_source_is_not_ok():
    def interrupted():
        yield from CLEAN
        raise KeyboardInterrupt

    assert "interrupted while it read" in tc.audit(TRAIN, against=interrupted).findings[0]


def test_command_line(capsys):
    assert main(["audit", f"{__name__}:TRAIN", "--against", f"{__name__}:CLEAN"]) == 0
    assert main(["audit", f"{__name__}:TRAIN", "--against", f"{__name__}:LEAKY"]) == 1
    assert "2 samples (68, 69): They are in both" in capsys.readouterr().out
    main(["audit", f"{__name__}:TRAIN", "--against", f"{__name__}:LEAKY", "--json"])
    assert json.loads(capsys.readouterr().out)["in_both"] == [68, 69]


STREAMS = {
    "images": lambda: SAMPLES[:6],
    "numbers": lambda: range(40),
    "shuffled": lambda: shuffled(SAMPLES),
    "labels": lambda: LABELS,
}


@pytest.mark.parametrize(
    ("name", "batch_size"), [*((name, 4) for name in STREAMS), ("shuffled", None)]
)
def test_stream_that_each_worker_repeats_is_a_finding(name, batch_size):
    def audit(shards):
        make = STREAMS["images" if shards and name == "shuffled" else name]
        return tc.audit(DataLoader(Stream(make, shards), batch_size, num_workers=2))

    report, sound = audit(False), audit(True)
    assert "Each of the 2 workers repeats" in report.findings[0] and not report.warnings
    assert sound.ok and not sound.warnings


@pytest.mark.parametrize(
    "make",
    [
        lambda: [(torch.randn(4), i) for i in range(64)],
        lambda: [(torch.zeros(2), i % 10) for i in range(64)],
        lambda: [random.randrange(20) for _ in range(300)],
    ],
)
def test_workers_that_make_their_own_samples_repeat_nothing(make):
    report = tc.audit(DataLoader(Stream(make), 8, num_workers=2))
    assert report.ok and not report.warnings


@pytest.mark.parametrize("shards", [False, True])
def test_short_stream_that_each_worker_repeats_is_a_warning(shards):
    report = tc.audit(DataLoader(Stream(lambda: range(3, 7), shards), num_workers=2))
    assert report.ok and kinds(report.warnings) == ["same order"] * (not shards)


def test_repeated_stream_that_is_augmented_is_a_warning():
    stream = Stream(lambda: map(Augmented().__getitem__, range(100)))
    (warning,) = tc.audit(DataLoader(stream, 8, num_workers=2)).warnings
    assert "same sample[1] in the same order" in warning


def seed_alike(worker):
    np.random.seed(0)


@pytest.mark.parametrize(
    ("draw", "start", "warns"),
    [
        (np.random.default_rng(0).random, None, True),
        (lambda chance=random.Random(0): chance.random() < 0.5, None, True),  # noqa: B008
        (np.random.random, seed_alike, True),
        (np.random.random, None, False),
        (lambda: random.random() < 0.5, None, False),
        (lambda: 0, seed_alike, False),
    ],
)
def test_workers_that_draw_the_same_augmentations(draw, start, warns):
    loader = DataLoader(Augmented(draw), 8, num_workers=2, worker_init_fn=start, drop_last=True)
    report = tc.audit(loader)
    assert report.ok and kinds(report.warnings) == ["augmentations"] * warns


RANK = """
import json, pathlib, sys
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
import tensor_contracts as tc
from tests.data.test_audit_splits import CLEAN, LEAKY, SAMPLES, TRAIN, Stream

dist.init_process_group("gloo")
rank = dist.get_rank()
reports = [
    tc.audit(Stream(lambda: SAMPLES)),
    tc.audit(DataLoader(Stream(lambda: SAMPLES), 8)),
    tc.audit(DataLoader(Stream(lambda: SAMPLES[rank::2]), 8)),
    tc.audit(DataLoader(TRAIN, 8, sampler=DistributedSampler(TRAIN)), against=LEAKY),
    tc.audit(TRAIN + TRAIN[:1], against=Stream(lambda: CLEAN[rank::2])),
    tc.audit([f"the line with the number {i % 9990} in it" for i in range(9991)]),
]
said = [[[one.kind, one.indices] for one in (*x.findings, *x.warnings)] for x in reports]
pathlib.Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(said))
dist.destroy_process_group()
"""


def test_ranks_compare_their_samples(tmp_path):
    (tmp_path / "job.py").write_text(RANK)
    done = torchrun(tmp_path / "job.py", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    for rank in (0, 1):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [
            [["repeated", []]],
            [["repeated", []]],
            [],
            [["overlap", [68, 69]]],
            [["duplicates", [0, 70]]],
            [["duplicates", [0, 9990]]],
        ]
