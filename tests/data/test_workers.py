"""A failure reads the same in the main process and in a loader's workers."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import tensor_contracts as tc
from tests.data.sources import PHOTO, CheckedPhotos, CheckedStream, Keypoints, Photos, grey

METHODS = [one for one in ("fork", "spawn") if one in multiprocessing.get_all_start_methods()]
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")

IMAGE = torch.zeros(3, 8, 8)
FRAMES = tc.Each("float32[64]", "frames")
FAULTS = {
    "class": lambda: (CheckedPhotos({6: grey()}), None),
    "instance": lambda: (Subset(tc.dataset(PHOTO)(Photos({6: None})), range(2, 10)), None),
    "length": lambda: (Subset(Keypoints(frames={181: 27}), range(176, 188)), tc.collate(FRAMES)),
    "frame": lambda: (Keypoints(corrupt={6: 3}), tc.collate(FRAMES, pad="frames")),
    "size": lambda: (Photos({6: grey()}), tc.collate()),
    "float64": lambda: (Photos({6: (IMAGE.double(), 0)}), tc.collate()),
    "no cast": lambda: ([IMAGE.long()] * 3 + [IMAGE], tc.collate()),
}
# A spawned worker takes seconds to start. These are the faults that differ in what is pickled.
SPAWNED = ("class", "instance", "length")


def text_of_failure(dataset, **options):
    with pytest.raises(tc.ContractError) as caught:
        list(DataLoader(dataset, batch_size=4, **options))
    # A loader puts the worker's traceback before the text.
    return str(caught.value).rpartition("ContractError: ")[2].strip()


@pytest.mark.parametrize(
    ("method", "fault"),
    [(m, fault) for m in METHODS for fault in (SPAWNED if m == "spawn" else FAULTS)],
)
def test_same_text_with_and_without_workers(method, fault):
    def text(**workers):
        (dataset, collate), seeds = FAULTS[fault](), torch.Generator().manual_seed(0)
        return text_of_failure(
            dataset, collate_fn=collate, shuffle=True, generator=seeds, **workers
        )

    alone = text()
    assert {"length": "sample 181", "no cast": "sample 3"}.get(fault, "sample 6") in alone
    assert text(num_workers=2, multiprocessing_context=method) == alone


def test_same_text_for_a_stream():
    stream = CheckedStream([(IMAGE, 0)] * 5 + [grey()])
    in_workers = text_of_failure(stream, num_workers=2, multiprocessing_context=METHODS[0])
    assert in_workers == text_of_failure(stream)


@pytest.mark.parametrize("method", METHODS)
def test_workers_follow_the_mode_and_make_the_same_batches(method):
    dataset, collate = CheckedPhotos({6: grey()}), tc.collate(("[c h w]", ...), pad="c")
    with tc.configure(mode="off"):
        options = {"batch_size": 4, "collate_fn": collate}
        workers = DataLoader(dataset, num_workers=1, multiprocessing_context=method, **options)
        torch.testing.assert_close(list(workers), list(DataLoader(dataset, **options)))
