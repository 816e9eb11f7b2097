"""What datasets and the audit ask of a framework. Each protocol is met by a module."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from tensor_contracts.backends.unknown import Unknown


class Loaders(Protocol):
    """Loaders that read a dataset in worker processes, as PyTorch's `DataLoader` does."""

    def is_plain(self, loader: Any) -> bool:
        """Whether its batches can be made again from its dataset, sampler and collate."""

    def chooses_samples(self, loader: Any) -> bool:
        """Whether its sampler leaves samples out on purpose."""

    def load(
        self,
        dataset: Any,
        draws: Iterable[Any] | None,
        finish: Callable[[Any], Any],
        workers: int,
        like: Any = None,
    ) -> Generator[Any, None, None]:
        """`finish` of the samples of each draw, with workers started as the loader `like` does."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in order of rank."""


class Unbatched(NamedTuple):
    """The steps of a pipeline that come before its batching."""

    data: Any  # the last step that makes samples
    kept: Any  # the same, or the last filter on it
    same_sizes: bool  # no later step pads or maps them


class Pipelines(Protocol):
    """Datasets that are a graph of steps, as those of `tf.data` are."""

    def map_elements(self, dataset: Any, function: Callable[[Any, Unknown | None], Any]) -> Any:
        """`dataset` with `function` applied to each element and its position, if that is known."""

    def runs_python(self, dataset: Any) -> bool:
        """Whether a step calls Python code, so that its static shapes may be wrong."""

    def doubting_shapes(self, element: Any, function: Callable[[Any], Any]) -> Any:
        """`function(element)`, with the static shapes of `element` taken as unknown."""

    def beneath_batches(self, step: Any) -> Unbatched | None:
        """The samples that a pipeline makes its batches of, if they can be found."""

    def changes_batches(self, step: Any) -> bool:
        """Whether a function is applied after the samples were batched."""

    def repeats(self, step: Any) -> bool:
        """Whether the pipeline gives its data more than once, on purpose."""

    def files(self, step: Any) -> Sequence[Any]:
        """The file of each sample, where they are listed and no step changes their order."""

    def cut_from_one_reshuffle(self, first: Any, second: Any) -> bool:
        """Whether both take their part from one shuffle, which has a new order for each pass."""

    def first_row(self, batch: Any) -> tuple[Any, int]:
        """The first sample of a batch, and the number of its samples."""

    def is_miscount(self, error: Exception) -> bool:
        """Whether `error` says that a pipeline does not have the length that it claims."""
