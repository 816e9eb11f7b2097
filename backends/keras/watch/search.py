"""On TensorFlow, the eager replay that finds the layer behind a NaN or an infinity."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tensor_contracts.backends import symptoms
from tensor_contracts.backends.findings import NonFinite
from tensor_contracts.backends.keras.watch.layers import Layers

_MAX_SAMPLES = 8


class Call(NamedTuple):
    """An outermost call: enough to run it again, and the greatest element of each output."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seeds: list[tuple[Any, Any]]  # each random generator's variable, and its state before
    peaks: list[Any]
    graph: Any = None


class Visit(NamedTuple):
    """A layer's call within a replay."""

    order: int  # of starting
    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def floating(value: Any) -> list[Any]:
    """The floating tensors in `value`; of a sparse or ragged one, its elements."""
    found = []
    for _, tensor in symptoms.tensors_in(value, tf.is_tensor):
        while isinstance(tensor, (tf.IndexedSlices, tf.SparseTensor, tf.RaggedTensor)):
            tensor = tensor.values
        if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating:
            found.append(tensor)
    return found


def peak_of(tensor: Any) -> Any:
    """A float32, finite unless `tensor` holds a NaN or +inf. A GPU's maximum can drop NaN."""
    return tf.where(tf.reduce_all(tensor < np.inf), 0.0, np.nan)


def worst(value: Any) -> str | None:
    arrays = [tf.cast(tensor, tf.float64).numpy() for tensor in floating(value)]
    tests = (("NaN", np.isnan), ("inf", np.isposinf), ("-inf", np.isneginf))
    return next((name for name, test in tests if any(test(one).any() for one in arrays)), None)


def _spoiled(value: Any) -> bool:
    return worst(value) in ("NaN", "inf")


class Search:
    """`record(call)` runs a call again, and gives a visit for each layer as it returns."""

    def __init__(self, layers: Layers, record: Any) -> None:
        self._layers, self._record = layers, record

    def _replay(self, call: Call) -> list[Visit]:
        with keras.StatelessScope(state_mapping=call.seeds):
            visits: list[Visit] = self._record(call)
        return visits

    def in_the_output(self, call: Call) -> NonFinite:
        layer = self._layers.describe(call.layer, call.args, call.kwargs)
        visits = self._replay(call)
        if not (visits and _spoiled(visits[-1].output)):
            return NonFinite(layer, "unknown", "NaN or inf", "output")
        for name, tensor in layer.inputs.items():
            tensor = tf.convert_to_tensor(tensor) if isinstance(tensor, np.ndarray) else tensor
            if _spoiled(tensor):
                rows = enumerate(tensor) if tensor.shape.rank > 1 else ()
                samples = tuple(i for i, row in rows if _spoiled(row))[:_MAX_SAMPLES]
                return NonFinite(layer, "input", worst(tensor) or "", "output", name, None, samples)
        return self._blame(self._first_spoiled(visits), visits)

    def _first_spoiled(self, visits: list[Visit]) -> Visit:
        """The first to return a NaN; or its caller, if that had made the NaN and passed it in."""
        at = next(i for i, visit in enumerate(visits) if _spoiled(visit.output))
        visit = visits[at]
        while _spoiled((visit.args, visit.kwargs)):
            caller = next((one for one in visits[at:] if one.order < visit.order), None)
            if caller is None:
                break
            visit = caller
        return visit

    def _blame(self, visit: Visit, visits: list[Visit]) -> NonFinite:
        layer = self._layers.describe(visit.layer, visit.args, visit.kwargs)
        for name, weight in layer.weights.items():
            if value := worst(tf.convert_to_tensor(weight.value)):
                return NonFinite(layer, "weight", value, "output", name)
        # A -inf that the next layer turns into NaN was no mask.
        if worst((visit.args, visit.kwargs)):
            for maker in reversed([one for one in visits if one.order < visit.order]):
                if worst(maker.output) == "-inf" and not worst((maker.args, maker.kwargs)):
                    return self._blame(maker, visits)
        return NonFinite(layer, "forward", worst(visit.output) or "NaN", "output")

    def in_the_gradients(self, calls: Sequence[Call], bad: Sequence[Any], last: bool) -> NonFinite:
        """`bad` are the variables with spoiled gradients, `last` if the model's last is one."""
        for call in reversed(calls):
            found = self._in_the_backward(call)
            if found is not None:
                return dataclasses.replace(found, seen_in="gradient")
        if last and calls:
            layer = self._layers.describe(calls[-1].layer)
            return NonFinite(layer, "loss", "NaN or inf", "gradient")
        layer = self._layers.describe(self._layers.owner_of(bad[-1]))
        return NonFinite(layer, "unknown", "NaN or inf", "gradient")

    def _in_the_backward(self, call: Call) -> NonFinite | None:
        with tf.GradientTape(persistent=True) as tape:
            visits = self._replay(call)
        ends = floating(visits[-1].output) if visits else []
        if not ends:
            return None
        generator = np.random.default_rng(0)
        seeds = [tf.cast(generator.random(end.shape), end.dtype) for end in ends]
        arriving = tape.gradient(ends, [floating(one.output) for one in visits], seeds)
        # Inner layers start after their callers, and later layers run backward first.
        for visit, gradients in sorted(
            zip(visits, arriving, strict=True), key=lambda x: -x[0].order
        ):
            pairs = zip(floating(visit.output), gradients, strict=True)
            used = [(end, tf.convert_to_tensor(g)) for end, g in pairs if g is not None]
            if not used or worst([gradient for _, gradient in used]):
                continue
            # This layer's share alone: its input's whole gradient sums those of other layers too.
            weights = [one.value for one in visit.layer.trainable_weights]
            sources = [*floating((visit.args, visit.kwargs)), *weights]
            outputs, incoming = map(list, zip(*used, strict=True))
            if sources and (value := worst(tape.gradient(outputs, sources, incoming))):
                layer = self._layers.describe(visit.layer, visit.args, visit.kwargs)
                return NonFinite(layer, "backward", value, "gradient")
        return None
