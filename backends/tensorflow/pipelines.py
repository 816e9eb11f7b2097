"""Checking inside a `tf.data` pipeline, and finding the samples beneath its batches.

A pipeline's steps are reached through the undocumented `_inputs` and `_functions`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.protocols.data import Unbatched
from tensor_contracts.backends.tensorflow.adapter import backend
from tensor_contracts.backends.tracing import machinery
from tensor_contracts.backends.unknown import Unknown

_BATCHES = ("Batch", "ParallelBatch", "PaddedBatch", "GroupByWindow")
_CHOOSES = (
    *("AssertCardinality", "Cache", "Filter", "Options", "Prefetch"),
    *("Repeat", "Shard", "Shuffle", "Skip", "Take"),
)
_IN_MEMORY = ("Range", "Tensor", "TensorSlice")
_REARRANGES = ("Batch", "ParallelBatch", "PaddedBatch", "Unbatch", "Concatenate", "Zip")
_MAPS = ("FlatMap", "Map", "ParallelMap")
_COUNTABLE = frozenset({*_IN_MEMORY, *_REARRANGES, *_MAPS, *_CHOOSES})
_CUTS = ("Shard", "Skip", "Take")
_ONE_FOR_ONE = (
    *("AssertCardinality", "Batch", "Cache", "Map", "Options", "PaddedBatch"),
    *("ParallelBatch", "ParallelMap", "Prefetch", "Unbatch", "Zip"),
)
_OPS = "tensorflow.python.data.ops.dataset_ops"
_rewrite = optional(f"{_OPS}:apply_rewrite") or optional(f"{_OPS}:_apply_rewrite")


def map_elements(dataset: Any, function: Callable[[Any, Unknown | None], Any]) -> Any:
    """`dataset` with `function` of each element and of its position, where that can be counted."""
    if _rewrite is None or not _can_be_counted(dataset):
        unpacked = type(dataset.element_spec) is tuple

        @machinery
        def step(*parts: Any) -> Any:
            return function(parts if unpacked else parts[0], None)

        return dataset.map(step)

    @machinery
    def counted_step(position: Any, element: Any) -> Any:
        return function(element, Unknown(backend, "size", position))

    # This is `enumerate`, but its endless range would rule out random access to a finite dataset.
    endless = tf.equal(dataset.cardinality(), tf.data.INFINITE_CARDINALITY)
    stop = tf.int64.max - tf.cast(tf.logical_not(endless), tf.int64) * 2**62
    positions = _rewrite(tf.data.Dataset.range(stop), "replicate_on_split")
    return tf.data.Dataset.zip((positions, dataset)).map(counted_step)


def _can_be_counted(dataset: Any) -> bool:
    """Whether zipping `dataset` with a range leaves it to be sharded as before.

    Sharding by file does not get past such a zip, so the dataset must surely read no files.
    """
    for step in _steps(dataset):
        makes = {kind for kind in _operations(step) if "Dataset" in kind}
        if kind_of(step) not in _COUNTABLE or makes - {"GeneratorDataset"}:
            return False
    return True


def runs_python(dataset: Any) -> bool:
    """Whether a step calls a `py_function`, after which a static shape may be a mere claim."""
    return any("PyFunc" in kind for step in _steps(dataset) for kind in _operations(step))


def _steps(dataset: Any) -> Iterator[Any]:
    yield dataset
    for earlier in dataset._inputs():
        yield from _steps(earlier)


def _operations(step: Any) -> Iterator[str]:
    """The types of the operations in the functions that this step calls."""
    for wrapper in step._functions():
        graph = wrapper.function.graph
        yield from (operation.type for operation in graph.get_operations())
        for inner in graph._functions.values():
            yield from (node.op for node in inner.cached_definition.node_def)


def doubting_shapes(element: Any, function: Callable[[Any], Any]) -> Any:
    """`function` of `element` with its static shapes hidden, and given back afterwards."""

    def hide(part: Any) -> Any:
        plain = isinstance(part, tf.Tensor)
        return tf.raw_ops.PlaceholderWithDefault(input=part, shape=None) if plain else part

    def restore(checked: Any, original: Any) -> Any:
        if isinstance(original, tf.Tensor):
            checked = tf.identity(checked)
            checked.set_shape(original.shape)
        return checked

    return tf.nest.map_structure(restore, function(tf.nest.map_structure(hide, element)), element)


def kind_of(step: Any) -> str:
    """What a step of a pipeline does, such as "Batch" or "ParallelMap"."""
    return type(step).__name__.strip("_").removesuffix("Dataset")


def beneath_batches(step: Any) -> Unbatched | None:
    """The samples that a pipeline makes its batches of; `None` if it has no batches."""
    batched, same_sizes, kept = False, True, None
    while len(inputs := step._inputs()) == 1:
        kind = kind_of(step)
        if kind in _BATCHES:
            if kind == "GroupByWindow" and _ranks(step) == _ranks(inputs[0]):
                break
            batched, same_sizes = True, same_sizes and kind != "PaddedBatch"
        elif kind in ("Map", "ParallelMap") and not batched:
            same_sizes = False
        elif kind not in _CHOOSES:
            break
        elif kind == "Filter" and batched and kept is None:
            kept = step
        step = inputs[0]
    return Unbatched(step, step if kept is None else kept, same_sizes) if batched else None


def changes_batches(step: Any) -> bool:
    """Whether a function is applied after the samples were batched."""
    while kind_of(step) in _CHOOSES:
        (step,) = step._inputs()
    return kind_of(step) not in _BATCHES


def repeats(step: Any) -> bool:
    """Whether the pipeline gives its data more than once, on purpose."""
    return any(kind_of(one) == "Repeat" for one in _steps(step))


def files(step: Any) -> Sequence[Any]:
    """The file of each sample, where Keras has listed them and no step changes their order."""
    steps = list(_steps(step))
    if any(kind_of(one) not in (*_IN_MEMORY, *_ONE_FOR_ONE) for one in steps):
        return ()
    return next((one.file_paths for one in steps if hasattr(one, "file_paths")), ())


def cut_from_one_reshuffle(first: Any, second: Any) -> bool:
    """Whether both take their part from one shuffle, which has a new order for each pass."""
    return not _cut_reshuffles(first, False).isdisjoint(_cut_reshuffles(second, False))


def _cut_reshuffles(step: Any, is_cut: bool) -> set[int]:
    """A cache would freeze the order, and a filter may choose by content, so each ends the look."""
    kind, found = kind_of(step), set()
    if kind == "Shuffle" and is_cut and getattr(step, "_reshuffle_each_iteration", False):
        if int(getattr(step, "_buffer_size", 1)) != 1:
            found.add(id(step))
    if kind != "Cache" and kind in (*_ONE_FOR_ONE, *_CUTS, "Repeat", "Shuffle"):
        for earlier in step._inputs():
            found |= _cut_reshuffles(earlier, is_cut or kind in _CUTS)
    return found


def _ranks(step: Any) -> list[Any]:
    return [getattr(one, "shape", tf.TensorShape(None)).rank for one in _flat(step.element_spec)]


def _flat(structure: Any) -> list[Any]:
    return list(tf.nest.flatten(structure))


def first_row(batch: Any) -> tuple[Any, int]:
    """The first sample of `batch`, and how many it holds."""
    dense = [part for part in _flat(batch) if isinstance(part, tf.Tensor) and part.shape.rank]
    if len(dense) < len(_flat(batch)) or not len(dense[0]):
        rows = [part.nrows() for part in _flat(batch) if isinstance(part, tf.RaggedTensor)]
        return None, len(dense[0]) if dense else int(rows[0]) if rows else 0
    return tf.nest.map_structure(lambda part: part[0], batch), len(dense[0])


def is_miscount(error: Exception) -> bool:
    """Whether `assert_cardinality` raised `error`. It would again, at every further step."""
    failed = isinstance(error, tf.errors.FailedPreconditionError)
    return failed and "was expected to contain" in str(error)
