"""The `Loss` events of Keras's cross-entropies and of its KL divergence.

However a cross-entropy is reached, it ends in one function of the backend. That still has the
labels as they were given, before it casts them to integers.
"""

from __future__ import annotations

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from tensor_contracts.backends import user_frames
from tensor_contracts.backends.keras.watch.layers import is_built_in
from tensor_contracts.backends.keras.watch.recording import Recording, quiet
from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.protocols.watch import Loss


class _Entropy(NamedTuple):
    takes: Any
    parameters: tuple[str, ...]  # the target, the scores, and then the options


_OF_KERAS = ("target", "output", "from_logits", "axis")
_OF_TENSORFLOW = ("labels", "logits", "axis")
KERAS_ENTROPIES = {
    "binary_crossentropy": _Entropy("binary", _OF_KERAS),
    "categorical_crossentropy": _Entropy("distribution", _OF_KERAS),
    "sparse_categorical_crossentropy": _Entropy("classes", _OF_KERAS),
}
TENSORFLOW_ENTROPIES = {
    "sigmoid_cross_entropy_with_logits": _Entropy("binary", _OF_TENSORFLOW[:2]),
    "weighted_cross_entropy_with_logits": _Entropy("binary", _OF_TENSORFLOW[:2]),
    "softmax_cross_entropy_with_logits": _Entropy("distribution", _OF_TENSORFLOW),
    "sparse_softmax_cross_entropy_with_logits": _Entropy("classes", _OF_TENSORFLOW[:2]),
}


def patch_points() -> list[tuple[Any, str, str]]:
    backend = optional("keras.src:backend")
    functions = getattr(getattr(backend, "ops", backend), "nn", None)
    points = [
        (keras.losses.Loss, "__call__", "around_loss"),
        (optional("keras.src:ops"), "clip", "around_clip"),
        *((functions, name, f"around_{name}") for name in KERAS_ENTROPIES),
    ]
    return [point for point in points if hasattr(point[0], point[1])]


def _is_in_a_metric() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    owners = (one.f_locals.get("self") for one in frames if one.f_code.co_name == "update_state")
    return any(isinstance(one, keras.metrics.Metric) for one in owners)


class _Thread(threading.local):
    counts_all = False  # one of Keras's own losses is running, and will reduce every element alike


class Losses:
    """`recording()` gives the recorder, if the caller is being inspected."""

    def __init__(self, recording: Callable[[], Recording | None]) -> None:
        self._recording, self._thread = recording, _Thread()

    def handlers(self) -> dict[str, Callable[..., Any]]:
        entropies = (KERAS_ENTROPIES | TENSORFLOW_ENTROPIES).items()
        return {
            "around_loss": self._around_loss,
            "around_clip": self._around_clip,
            **{f"around_{x}": functools.partial(self._around_entropy, x, y) for x, y in entropies},
        }

    def _around_loss(self, run: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._recording() is None:
            return run(loss, *args, **kwargs)
        given = dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)) | kwargs
        mask = getattr(given.get("y_pred"), "_keras_mask", None)
        is_weighted = mask is not None or given.get("sample_weight") is not None
        is_reduced = getattr(loss, "reduction", None) not in (None, "none")
        is_own = is_built_in(loss) and is_built_in(getattr(loss, "fn", loss))
        thread = self._thread
        outer, thread.counts_all = thread.counts_all, is_own and is_reduced and not is_weighted
        try:
            return run(loss, *args, **kwargs)
        finally:
            thread.counts_all = outer

    def _around_entropy(
        self, name: str, entropy: _Entropy, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        recording = self._recording()
        if recording is None:
            return run(*args, **kwargs)
        given = dict(zip(entropy.parameters, args, strict=False)) | kwargs
        target, scores = map(given.get, entropy.parameters[:2])
        with quiet(recording):
            result = run(*args, **kwargs)
            if isinstance(target, np.ndarray):
                target = keras.ops.convert_to_tensor(target)
        if not all(map(recording.is_tensor, (target, scores, result))):
            return result
        site = recording.site_here()
        node = recording.stand_for(result, "loss", (scores, target), site)
        if _is_in_a_metric():
            return result
        scores_node, target_node = node.inputs
        if entropy.takes == "classes" and scores_node.kind == target_node.kind == "where":
            # `ignore_class` has put zeros in the place of some of both.
            floats = (x for x in scores_node.inputs if x.is_float and x.shape == scores_node.shape)
            scores_node = next(floats, scores_node)
        wants_logits = given.get("from_logits", "from_logits" not in entropy.parameters)
        rank, axis = len(scores_node.shape), given.get("axis")
        axis = (-1 if axis is None else axis) % rank if rank and entropy.takes != "binary" else None
        loss = Loss(
            name,
            "logits" if wants_logits else "probabilities",
            entropy.takes,
            scores,
            target,
            scores_node,
            target_node,
            site,
            axis=axis,
            is_mean=False,  # over no labels it is 0, and not NaN
            is_masked=not self._thread.counts_all,
        )
        recording.emit_loss(loss, node)
        return result

    def _around_clip(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The KL divergence cannot be stood in front of, but it begins by clipping its target."""
        recording = self._recording()
        if recording is not None:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            caller = next(frame for frame in frames if not user_frames.is_ours(frame))
            if caller.f_code is keras.losses.kl_divergence.__code__ and not _is_in_a_metric():
                target, scores = map(caller.f_locals.get, ("y_true", "y_pred"))
                if args and args[0] is target and all(map(recording.is_tensor, (target, scores))):
                    self._emit_divergence(recording, scores, target)
        return run(*args, **kwargs)

    def _emit_divergence(self, recording: Recording, scores: Any, target: Any) -> None:
        nodes = recording.node_of(scores), recording.node_of(target)
        site, is_masked = recording.site_here(), not self._thread.counts_all
        roles: tuple[Any, Any] = "probabilities", "distribution"
        recording.emit(
            Loss("kl_divergence", *roles, scores, target, *nodes, site, is_masked=is_masked)
        )
