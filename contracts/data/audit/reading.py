"""What one pass over a source has shown."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensor_contracts.backends import datasets
from tensor_contracts.data.audit.profile import Profile
from tensor_contracts.data.audit.remarks import Sign
from tensor_contracts.data.audit.tally import Tally


@dataclass
class Epoch:
    """What one pass over a source yielded, and the length that the source claimed."""

    claimed: int | None
    noun: str
    yielded: int = 0
    ended: bool = False
    ended_on_error: bool = False
    miscount: str = ""  # the error of a pipeline whose asserted cardinality is false
    failed: int = 0  # batches that could not be made
    first_failure: str = ""
    indices: array[int] = field(default_factory=lambda: array("I"))  # those drawn, if known
    rows: int = 0  # or else how many samples were

    @property
    def whole(self) -> bool:
        return self.ended or (self.claimed is not None and self.yielded >= self.claimed)

    def fail(self, why: str) -> None:
        self.failed += 1
        self.first_failure = self.first_failure or f"batch {self.yielded}: {why}"


@dataclass
class Reading:
    """All that one process learnt of a source."""

    samples: Tally
    batches: Tally | None = None  # where the spec is one of batches
    data: Tally | None = None  # the samples before a filter
    drawn: Tally | None = None  # one sample of each batch, where indices are unknown
    epoch: Epoch | None = None
    total: int | None = None  # samples in the data
    chosen: Any = None  # for each of them, whether a sampler was given it, if it was given a part
    indexed: bool = False  # positions are indices, and each rank has read its own
    batched: bool = False  # the "samples" are batches
    interrupted: bool = False
    reason: str = ""  # for that, unless it was Ctrl-C
    yielded: Profile | None = None  # the rows of a pipeline's batches
    batches_differ: bool = False  # from the samples, since a later step maps them
    collated: Profile = field(default_factory=Profile)  # what a collate function made of labels
    is_stream: bool = False  # so each worker and each rank has to take its own share
    repeats: bool = False  # it may give a sample several times on purpose
    in_workers: bool = False
    signs: list[Sign] = field(default_factory=list)  # what comparing the workers has shown

    @property
    def given(self) -> Profile:
        """The profile of what a training loop would get."""
        return self.samples.profile if self.yielded is None else self.yielded

    @property
    def inspected(self) -> Profile:
        """The profile that the warnings are about. Beneath a shuffle, positions mean more."""
        return self.given if self.batches_differ else self.samples.profile

    def forget_contents(self) -> None:
        """Let go of the hashes, which take more memory than all else."""
        self.samples.profile, self.collated, self.yielded = Profile(), Profile(), None


class Pass(NamedTuple):
    """One pass over a source, by all ranks."""

    source: Any  # a table as a dataset of its rows
    reading: Reading
    epochs: list[Epoch]
    title: str

    @property
    def dataset(self) -> Any:
        """The dataset whose indices the positions of samples are, if they are."""
        if not self.reading.indexed or self.reading.batched:
            return None
        return self.source.dataset if self.reading.epoch else self.source

    def index_of(self) -> Callable[[int], int]:
        """From the position of a sample to its index beneath any `Subset`."""
        dataset, total = self.dataset, self.reading.total or 0
        if not datasets.is_subset(dataset.__class__):
            return int
        return lambda at: int(datasets.beneath_subsets(dataset, at)[1]) if at < total else at
