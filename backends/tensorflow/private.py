"""TensorFlow's undocumented behaviour. `tests/backends/test_private.py` pins it."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.private_names import optional, required

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_MAX_STEPS_FROM_A_CLAIM = 32
_context = optional("tensorflow.python.eager.context:context")


def in_graph() -> bool:
    """`not tf.executing_eagerly()`, at a fraction of its cost where that can be had."""
    return not tf.executing_eagerly()


if _context is not None and hasattr(getattr(_context(), "_thread_local_data", None), "is_eager"):
    _thread = _context()._thread_local_data

    def in_graph() -> bool:
        return not _thread.is_eager


def view(tensor: Any) -> Any:
    """An eager tensor as a NumPy array, without the copy that `.numpy()` makes."""
    return getattr(tensor, "_numpy", tensor.numpy)()


def in_xla() -> bool:
    """Whether the graph being traced is meant for XLA."""
    return required("tensorflow:__internal__.get_enclosing_xla_context")() is not None


def runs_every_assert() -> bool:
    """Whether the current graph runs an `Assert` that nothing depends on, as a function does."""
    return bool(getattr(tf.compat.v1.get_default_graph(), "_add_control_dependencies", False))


def is_older(op: Any, than: Any) -> bool:
    """Whether `op` was surely made before the other operation of its graph."""
    return bool(getattr(op, "_id", 0) < getattr(than, "_id", 0))


def is_paused(tape: Any) -> bool:
    """Whether a gradient tape holds a recording, and is not adding to it."""
    return getattr(tape, "_tape", None) is not None and not getattr(tape, "_recording", True)


def adopt(function: Any, child: Any) -> None:
    """Have a traced `function` own `child` when it is saved."""
    children = getattr(type(function), "_trackable_children", None)
    if children is None:
        return
    reference, adopted = weakref.ref(function), vars(function).setdefault("_watch_children", [])
    adopted.append(child)

    def with_the_adopted(*args: Any, **kwargs: Any) -> Any:
        ours = {f"watch_{position}": one for position, one in enumerate(adopted)}
        return {**children(reference(), *args, **kwargs), **ours}

    function._trackable_children = with_the_adopted


def around_calls(function: Any, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Have each call of this one traced `function` go through `around`."""
    reference, earlier = weakref.ref(function), vars(function).get("_call_flat")

    def call(*args: Any, **kwargs: Any) -> Any:
        own: Any = reference()
        run = earlier or functools.partial(type(own)._call_flat, own)
        return around(functools.partial(run, *args, **kwargs))

    function._call_flat = call


def shape_is_a_claim(tensor: Any) -> bool:
    """Whether the static shape goes back, unchanged, to the output of a `py_function`."""
    for _ in range(_MAX_STEPS_FROM_A_CLAIM):
        op = tensor.op
        if op.type in _PYTHON_OPS:
            return True
        if op.type in ("EnsureShape", "Reshape") or not len(op.inputs):
            return False
        source = op.inputs[0]
        if source.shape != tensor.shape or getattr(tensor, "_contract_checked", False):
            return False
        tensor = source
    return False


def copy_keras_marks(original: Any, stand_in: Any) -> None:
    """Give a stand-in the mask and the logits that Keras knows for the original tensor.

    Keras finds both on the tensor object, and logits also by the op that made it.
    """
    if original.op.type in ("Sigmoid", "Softmax"):
        stand_in._keras_logits = original.op.inputs[0]
    for name in ("_keras_logits", "_keras_mask"):
        if hasattr(original, name):
            setattr(stand_in, name, getattr(original, name))


def rewrap(target: Any, wrap: Any) -> Any:
    """A `tf.function` like `target`, with `wrap` applied outside its XLA cluster."""
    if not target._jit_compile:
        return target._clone(wrap(target.python_function))
    is_method = next(iter(inspect.signature(target.python_function).parameters), "") == "self"

    @functools.wraps(target.python_function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_method:
            return target.__get__(args[0], type(args[0]))(*args[1:], **kwargs)
        return target(*args, **kwargs)

    return tf.function(
        wrap(compiled),
        input_signature=target.input_signature,
        autograph=False,
        reduce_retracing=target._reduce_retracing,
    )
