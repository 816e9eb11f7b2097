"""The TensorFlow adapter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from tensor_contracts.backends import numpy, tracing
from tensor_contracts.backends.protocols.rows import Rows
from tensor_contracts.backends.protocols.tensors import (
    RAGGED,
    AttributePath,
    Backend,
    Device,
    Facts,
    FastAccess,
    Unchecked,
)
from tensor_contracts.backends.tensorflow import gradients, graph, private, rows
from tensor_contracts.backends.unknown import Deferred, Unknown
from tensor_contracts.backends.value_tests import ValueTest

_COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)
_FAST = FastAccess(
    AttributePath("_shape_tuple", is_method=True),
    AttributePath("_datatype_enum", is_method=True),
    recording=tracing.machinery(private.in_graph),
)


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, tf.Variable):
        return private.in_graph()
    if isinstance(value, _COMPOSITES):
        return any(map(tf.is_symbolic_tensor, tf.nest.flatten(value, expand_composites=True)))
    return bool(tf.is_symbolic_tensor(value))


def _device(value: Any) -> Device | None:
    """In a graph a tensor's device is at most a request. Variables and constants tell the truth."""
    if isinstance(value, _COMPOSITES):
        return _device(value.values)
    if tf.is_symbolic_tensor(value) or not value.device:
        return None
    kind, _, number = value.device.rpartition("/")[2].removeprefix("device:").lower().partition(":")
    return Device("cuda" if kind == "gpu" else kind, int(number or 0))


class TensorFlow(Backend):
    name = "tensorflow"
    hides_unknown_sizes = True
    screens_ragged_rows = True

    def describe(self, value: Any) -> Facts | None:
        if not isinstance(value, (tf.Tensor, tf.Variable, *_COMPOSITES)):
            if isinstance(value, tf.distribute.DistributedValues):
                raise Unchecked("it holds one value for each replica. Check it in strategy.run")
            return None
        dtype = value.dtype.base_dtype.name
        return Facts(value, self, self.name, dtype, self._shape(value), _device(value))

    def _shape(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, tf.IndexedSlices):
            if value.dense_shape is None:
                raise Unchecked("these IndexedSlices have no dense_shape")
            return self._sizes(value, tf.get_static_value(value.dense_shape, partial=True))
        if isinstance(value, tf.Variable) and not private.in_graph():
            known = value.shape.is_fully_defined()
            return tuple(value.shape if known else tf.convert_to_tensor(value).shape)
        if value.shape.rank is None:
            return None
        if tf.is_symbolic_tensor(value) and private.shape_is_a_claim(value):
            return None
        return self._sizes(value, value.shape.as_list())

    def _sizes(self, value: Any, static: Any) -> tuple[Any, ...] | None:
        if static is None:
            return None
        ragged, level = set(), value
        for axis in range(1, getattr(value, "ragged_rank", 0) + 1):
            if level.uniform_row_length is None:
                ragged.add(axis)
            level = level.values
        kind = None if isinstance(value, tf.IndexedSlices) else "ranked"
        return tuple(
            RAGGED
            if axis in ragged
            else Unknown(self, "axis", value, axis, symbol=kind)
            if size is None
            else int(size)
            for axis, size in enumerate(static)
        )

    def fast_access(self, value: Any) -> FastAccess | None:
        return _FAST if isinstance(value, tf.Tensor) and not _is_symbolic(value) else None

    def _weights(self, value: Any) -> Any:
        try:
            return value.variables if isinstance(value, tf.Module) else ()
        except ValueError:  # as a model of tf_keras raises until it is built
            return ()

    def dtype_of(self, value: Any) -> str | None:
        if not isinstance(value, tf.DType):
            value = next((w.dtype for w in self._weights(value) if w.dtype.is_floating), None)
        return None if value is None else str(value.base_dtype.name)

    def device_of(self, value: Any) -> Device | None:
        return next(map(_device, self._weights(value)), None)

    def size_of(self, value: Any) -> Any:
        if tf.is_symbolic_tensor(value) and value.shape.rank in (0, None):
            known = tf.get_static_value(value)
            return Unknown(self, "size", value) if known is None else known.item()
        return super().size_of(value)

    def values_are(self, facts: Facts) -> str:
        return "later" if _is_symbolic(facts.value) else "here"

    def rows_of(self, value: Any, axis: int) -> Rows:
        return rows.rows_of(self, value, axis)

    def screen(self, tests: Sequence[tuple[Any, ValueTest]]) -> bool:
        flags = []
        for value, test in tests:
            if isinstance(value, tf.Tensor) and "CPU" in value.backing_device:
                if not numpy.passes(self.to_numpy(value), test):
                    return False
            else:
                with tf.init_scope():
                    flags.append(graph.holds(value, test))
        if not flags:
            return True
        with tf.init_scope():
            return bool(tf.reduce_all(flags))

    def to_numpy(self, value: Any, dense: bool = False) -> Any:
        if not isinstance(value, tf.Tensor):
            with tf.init_scope():
                value = graph.elements(value, dense)
                while isinstance(value, tf.RaggedTensor):
                    last = value.values.shape.rank == 1 or RAGGED not in (self._shape(value) or ())
                    value = value.to_tensor() if last else value.values
        return numpy.native(np.asarray(private.view(value)))

    def gaps(self, value: Any) -> Any:
        if not isinstance(value, tf.RaggedTensor):
            return None
        with tf.init_scope():
            return ~self.to_numpy(tf.ones_like(value, tf.bool), True)

    def is_in_reach(self, size: Unknown) -> bool:
        graphs, current = [], tf.compat.v1.get_default_graph() if private.in_graph() else None
        while current is not None:
            graphs.append(current)
            current = getattr(current, "outer_graph", None)
        tensors = (leaf.args[0] for leaf in size.leaves())
        return all(one.graph in graphs for one in tensors if tf.is_symbolic_tensor(one))

    def native_size(self, size: Unknown) -> Any:
        return graph.size_in_graph(size)

    def defer(self, checks: Sequence[Deferred], unchecked: Callable[[Deferred, str], None]) -> Any:
        return graph.defer(checks, unchecked) or None

    def behind(self, gate: Any) -> AbstractContextManager[Any] | None:
        context: AbstractContextManager[Any] = tf.control_dependencies(gate)
        return context

    def takes_static_shapes(self, facts: Facts) -> bool:
        return bool(tf.is_symbolic_tensor(facts.value))

    def refine(
        self, facts: Facts, shape: tuple[int | None, ...] | None, gate: Any, others: Sequence[Any]
    ) -> Any:
        tensor = facts.value
        gains = (
            shape is not None
            and tensor.shape.is_compatible_with(shape)
            and tensor.shape.merge_with(shape) != tensor.shape
        )
        if not gains and (gate is None or private.runs_every_assert()):
            return tensor
        if gradients.feeds(tensor, others):
            return tensor
        # Not ensure_shape, which TFLite cannot convert; and never set_shape on the caller's tensor.
        with tf.control_dependencies(gate or []), gradients.on_paused_tapes():
            stand_in = tf.identity(tensor)
        if gains:
            stand_in.set_shape(shape)
            stand_in._contract_checked = None not in (shape or ())
        private.copy_keras_marks(tensor, stand_in)
        return stand_in

    def rewrap(self, target: Any, wrap: Callable[[Any], Any]) -> Any:
        if not isinstance(target, tf.types.experimental.PolymorphicFunction):
            return None
        return private.rewrap(target, wrap)


backend = TensorFlow()
