"""Whether some elements of a value are later masked out, so that they may be wrong on purpose."""

from __future__ import annotations

from tensor_contracts.backends.jax.watch.gradients import Gradients
from tensor_contracts.backends.jax.watch.graph import ENTER, LEAVE, REARRANGING, Operation, Value

_KEEP_SAMPLES_APART = REARRANGING | {"add", "sub", "neg", "mul", "div", "reduce_sum", "select_n"}
_KEEP_SAMPLES_APART |= {"exp", "log", "abs", "square", "integer_pow", "max", "min", "stop_gradient"}
_KEEP_SAMPLES_APART |= {"concatenate", "stack", ENTER, LEAVE}
_SCALES = ("rsqrt", "sqrt", "exp", "logistic", "tanh", "sin", "cos", "dot_general")
_PICKING = ("gather", "slice", "dynamic_slice")


class Masks:
    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._results = set(gradients.graph.results)
        self._random = gradients.graph.downstream(lambda one: one.name == "random_bits")

    def hide_part_of(self, start: Value, is_loss: bool = False) -> bool:
        """The elements of a loss may also be picked from, weighed, or left for the caller."""
        seen, waiting = {start}, [start]
        while waiting:
            value = waiting.pop()
            if is_loss and value in self._results and value.shape:
                return True
            for user in value.users:
                if user.origin.is_transposed:
                    continue
                is_in_loss = bool(user.origin.loss)
                if self._masks(user, value) or (is_loss and not is_in_loss and _weighs(user)):
                    return True
                if user.name in _KEEP_SAMPLES_APART or (is_loss and is_in_loss):
                    new = {one for one in user.outputs if one.shape or not start.shape} - seen
                    seen |= new
                    waiting += new
        return False

    def _masks(self, user: Operation, value: Value) -> bool:
        if user.name == "select_n":
            return user.inputs[0] not in self._random  # dropout is no mask
        others = [one for one in user.inputs if one is not value] if user.name == "mul" else []
        return any(one.number is None and self._may_be_a_mask(one, value) for one in others)

    def _may_be_a_mask(self, factor: Value, value: Value) -> bool:
        source, gradients = factor.before(), self._gradients
        is_learned = source in gradients.learned or source in gradients.weights
        is_scale = source.made_by in _SCALES or (value.shape and not source.shape)
        if is_learned or is_scale or source in self._random:
            return False
        return source.made_by != "mul" or all(self._may_be_a_mask(x, value) for x in source.inputs)


def _weighs(user: Operation) -> bool:
    if user.name == "mul":
        return all(one.before().shape for one in user.inputs)
    return user.name in (*_PICKING, "dot_general", "scatter-add", "sort", "top_k")
