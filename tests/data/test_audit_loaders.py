"""The audit of loaders and pipelines, in workers and across ranks."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    get_worker_info,
)

import tensor_contracts as tc
from tests.data.test_audit import ODD, PHOTO, Photos, found

BUCKETS = dict(
    enumerate([19, 63, 30, 6192, 16564, 15115, 12195, 13303, 22578, 5103, 894, 155, 33, 2], 2)
)
CHOICE = ("float32[n 4 1]", "int64[] in [0, n)")


class Choices(Dataset):
    def __init__(self, buckets):
        self.keys = [n for n, count in buckets.items() for _ in range(count)]
        self.options = {n: torch.zeros(n, 4, 1) for n in buckets}

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        return self.options[self.keys[index]], index % self.keys[index]


class OneBucketAnEpoch:
    def __init__(self, keys, batches):
        self.keys, self.batches = keys, batches

    def __len__(self):
        return len(set(self.keys))

    def __iter__(self):
        chance = random.Random(0)
        key = chance.choice(self.keys)
        members = [i for i, n in enumerate(self.keys) if n == key]
        return (chance.choices(members, k=32) for _ in range(self.batches))


def test_sampler_stuck_in_one_bucket_is_found_and_ours_cures_it():
    data = tc.dataset(CHOICE)(Choices(BUCKETS))
    report = tc.audit(DataLoader(data, batch_sampler=OneBucketAnEpoch(data.keys, 1000)))
    wrong_len, stuck, missed = report.findings
    assert "len() is 14, but it yielded 1,000 batches" in wrong_len
    assert "All 1,000 batches have one size, n = " in stuck and "has 14 sizes" in stuck
    assert f"{report.never_drawn:,} of 92,246 samples" in missed and report.never_drawn > 69_000
    assert not report.violations and not report.ok
    assert report.sizes["n"] == BUCKETS and report.per_sample("n") == data.keys

    sampler = tc.BucketSampler(report.per_sample("n"), 32, weights=BUCKETS, num_batches=1000)
    cured = tc.audit(DataLoader(data, batch_sampler=sampler))
    assert cured.ok and cured.never_drawn < report.never_drawn
    assert "were never drawn" in str(cured)


@pytest.mark.parametrize("spec", [None, CHOICE, ("float32[b n 4 1]", "int64[b] in [0, n)")])
@pytest.mark.parametrize("limit", [None, 10])
def test_stuck_sampler_is_found_whatever_the_spec_describes(spec, limit):
    data = Choices({2: 50, 3: 50, 4: 50})
    loader = DataLoader(data, batch_sampler=OneBucketAnEpoch(data.keys, 20))
    report = tc.audit(loader, spec, limit=limit)
    assert not report.violations
    assert "len() is 3" in report.findings[0] and "one size, n = " in report.findings[1]


def test_spec_of_batches_names_the_batch():
    loader = DataLoader([torch.full((2,), float(i)) for i in range(10)], batch_size=4)
    report = tc.audit(loader, "float32[b 2] in [0, 8]")
    assert found(report) == [(2, "sample", "value")] and report.sizes["b"] == {4: 2, 2: 1}
    assert "Batch 2: " in str(report)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 7, "shuffle": True},
        {"batch_size": 7, "drop_last": True},
        {"batch_size": 7, "sampler": SubsetRandomSampler(range(20))},
        {"batch_size": None},
        {"batch_sampler": torch.arange(40).view(8, 5)},
    ],
)
def test_sound_loader_is_ok(options):
    report = tc.audit(DataLoader([(torch.zeros(2), i) for i in range(40)], **options))
    assert report.ok and report.checked == 40


def test_sampler_that_misses_a_stretch_or_overshoots_is_found():
    data = [torch.zeros(2)] * 100
    report = tc.audit(DataLoader(data, batch_size=10, sampler=range(50)))
    assert report.findings == [
        "50 of 100 samples (50.0%) were never drawn. They include all of 50 to 99."
    ]
    report = tc.audit(DataLoader(data, batch_size=10, sampler=range(101)))
    assert found(report) == [(100, "sample", "error")]


def test_shuffled_loader_names_dataset_indices_and_batches_that_fail():
    report = tc.audit(DataLoader(Photos(40, ODD), batch_size=8, shuffle=True), PHOTO)
    assert found(report) == found(tc.audit(Photos(40, ODD), PHOTO))
    assert "batches could not be made" in report.findings[0]


def test_loader_with_keys_or_its_own_iteration_is_read_as_batches():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    table = {str(i): torch.ones(3) for i in range(41)}
    for loader in (Doubling([*table.values()], 2), DataLoader(table, 2, sampler=list(table))):
        report = tc.audit(loader)
        assert report.ok and report.spec == tc.Spec("float32[b 3]") and report.checked == 21


class Opened(Photos):
    def __getitem__(self, index):
        return super().__getitem__(index + self.offset)


def open_files(worker):
    get_worker_info().dataset.offset = 0


@pytest.mark.parametrize("spec", [None, PHOTO])
def test_workers_give_the_same_report(spec):
    data = Photos(200, ODD) if spec is None else tc.dataset(spec)(Photos(200, ODD))
    alone, shared = tc.audit(data), tc.audit(data, workers=2)
    assert str(shared) == str(alone) and shared.violations == alone.violations != []
    assert shared.per_sample("h") == alone.per_sample("h")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_keeps_its_own_workers(start):
    options = {"batch_size": 8, "collate_fn": tc.collate()}
    alone = tc.audit(DataLoader(tc.dataset(PHOTO)(Photos(40, ODD)), **options))
    options |= {"num_workers": 2, "multiprocessing_context": start, "worker_init_fn": open_files}
    shared = tc.audit(DataLoader(tc.dataset(PHOTO)(Opened(40, ODD)), **options))
    assert str(shared) == str(alone).replace("Photos", "Opened")


class Unsplit(IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        return (torch.zeros(2, dtype=torch.int64 if i == 5 else None) for i in range(12))


def test_stream_that_every_worker_repeats_is_found():
    data = tc.dataset("float32[2]")(Unsplit())
    assert found(tc.audit(DataLoader(data, batch_size=4))) == [(5, "sample", "dtype")]
    report = tc.audit(DataLoader(data, batch_size=4, num_workers=2))
    assert "len() is 3, but it yielded 6 batches" in report.findings[0]
    assert tc.audit(data, workers=2).checked == 12


RANK = """
import json, pathlib, sys
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
import tensor_contracts as tc
from tests.data.test_audit import ODD, PHOTO, Photos
from tests.data.test_audit_loaders import summaries

dist.init_process_group("gloo")
rank, reads = dist.get_rank(), []

class Counted(Photos):
    def __getitem__(self, index):
        reads.append(index)
        return super().__getitem__(index)

tc.audit(Counted(41))
data = list(range(40))
split = tc.audit(DataLoader(data, 4, sampler=DistributedSampler(data)))
uneven = tc.audit(iter(data[: 5 + rank]))
result = [summaries(), reads, [split.ok, split.checked, split.never_drawn], uneven.findings]
pathlib.Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(result))
dist.destroy_process_group()
"""


def summaries():
    data = Photos(101, {**ODD, 70: ODD[6], 99: ODD[20]})
    reports = [
        tc.audit(data, PHOTO),
        tc.audit(data),
        tc.audit(DataLoader(data, batch_size=1), PHOTO),
        tc.audit((Photos(9, ODD)[i] for i in range(9)), PHOTO),
    ]
    return [[str(one), repr(one.violations), one.per_sample("h")] for one in reports]


def torchrun(*arguments, cwd=None):
    """Two ranks, which talk over the loopback interface only."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    root = str(Path(__file__).parents[2])
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONPATH": root},
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=300,
    )


def test_two_ranks_give_the_audit_that_one_process_gives(tmp_path):
    (tmp_path / "job.py").write_text(RANK)
    done = torchrun(tmp_path / "job.py", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for audits, _, split, uneven in results:
        assert audits == summaries()
        assert split == [True, 40, 0]
        assert "The ranks yield 5, 6 samples" in uneven[0]
    assert [result[1] for result in results] == [list(range(20)), list(range(20, 41))]


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def rows(tf, lengths):
    return tf.data.Dataset.from_tensor_slices(lengths).map(lambda n: tf.ones([n, 2]))


def test_pipeline_names_the_sample_that_breaks_a_batch(tf):
    files = [tf.io.encode_png(tf.zeros([6, 6, 4 if i == 5 else 3], tf.uint8)) for i in range(8)]
    images = tf.data.Dataset.from_tensor_slices(files).map(tf.io.decode_png)
    checked = images.apply(tc.dataset("uint8[6 6 3]"))
    for source in (images, checked, images.shuffle(8).batch(2), checked.batch(2).prefetch(1)):
        assert found(tc.audit(source)) == [(5, "sample", "shape")]
    assert (
        "1 of 4 batches could not be made. The first is batch 2: InvalidArgumentError: Cann"
        in (tc.audit(images.batch(2)).findings[0])
    )


def test_pipeline_goes_on_past_an_element_that_raises(tf):
    numbers = tf.data.Dataset.from_tensor_slices(["1", "x", "3"]).map(tf.strings.to_number)
    report = tc.audit(numbers)
    assert found(report) == [(1, "sample", "error")] and report.checked == 3


@pytest.mark.parametrize("spec", [None, "float32[n 2]", "float32[b n 2]"])
def test_pipeline_that_batches_one_size_is_found(tf, spec):
    data = rows(tf, [2, 3, 4] * 20)
    report = tc.audit(data.filter(lambda x: tf.shape(x)[0] == 3).batch(4), spec)
    stuck, missed = report.findings
    assert "All 5 batches have one size, n = 3, but the data has 3 sizes" in stuck
    assert "40 of 60 samples" in missed and not report.violations


def test_sound_pipelines_are_ok(tf):
    data = rows(tf, [2, 3, 4] * 20)
    by_size = data.group_by_window(
        lambda x: tf.shape(x, tf.int64)[0], lambda _, part: part.batch(4), 4
    )
    padded = data.padded_batch(6)
    for source in (by_size, padded, data.ragged_batch(6), padded.apply(tc.dataset("[b n 2]"))):
        assert tc.audit(source).ok
    assert tc.audit(data.filter(lambda x: tf.shape(x)[0] < 4).padded_batch(4), "[n 2]").ok
    assert tc.audit(data.repeat().map(tf.abs).padded_batch(4).take(3)).checked == 12
    assert tc.audit(rows(tf, [2] * 10).batch(4, drop_remainder=True)).never_drawn == 2


def test_pipeline_with_a_false_cardinality_is_found(tf):
    claim = tf.data.experimental.assert_cardinality(5)
    report = tc.audit(rows(tf, [2] * 6).batch(2).apply(claim))
    (finding,) = report.findings
    assert "len()" in finding and "contain 5 elements but contained only 3" in finding


def test_endless_pipeline_needs_a_limit(tf):
    endless = rows(tf, [2, 2]).repeat().batch(2)
    with pytest.raises(ValueError, match="never end"):
        tc.audit(endless)
    assert tc.audit(endless, limit=3).ok


def test_keras_dataset_may_end_in_a_short_batch():
    import keras

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            size = 3 if index == 29 else 8
            return np.zeros((size, 5 if index == 4 else 4), "float32"), np.zeros(size, "int32")

    report = tc.audit(Batches())
    assert report.spec == tc.Spec(("float32[b 4]", "int32[b]"))
    assert found(report) == [(4, "sample[0]", "shape")]
