"""Datasets with faults. They live in a module of their own, so that spawned workers find them."""

import torch
from torch.utils.data import Dataset, IterableDataset

import tensor_contracts as tc

PHOTO = ("float32[3 h w]", "int64[]")


class Photos(Dataset):
    """Colour images and labels, but for the samples that `odd` gives by index."""

    classes = ("cat", "dog")

    def __init__(self, odd=None, count=12):
        self.odd, self.count = odd or {}, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        index = range(self.count)[index]
        return self.odd.get(index, (torch.full((3, 8, 8), float(index)), index % 2))


@tc.dataset(PHOTO)
class CheckedPhotos(Photos):
    pass


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


@tc.dataset(PHOTO)
class CheckedStream(Stream):
    pass


def grey():
    return torch.zeros(1, 8, 8), 0


class Keypoints(Dataset):
    """Clips of 16 frames, each of 64 floats. `frames` and `corrupt` give the exceptions."""

    def __init__(self, frames=None, corrupt=None):
        self.frames, self.corrupt = frames or {}, corrupt or {}

    def __len__(self):
        return 256

    def __getitem__(self, index):
        index = range(len(self))[index]
        clip = [torch.full((64,), index + 1.0) for _ in range(self.frames.get(index, 16))]
        if index in self.corrupt:
            clip[self.corrupt[index]] = torch.zeros(62)
        return clip
