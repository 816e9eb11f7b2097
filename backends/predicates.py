"""Calling a function that was given to `require=`, so that no framework takes it for the model's.

No framework is imported here.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends.call_context import building_graph
from tensor_contracts.backends.notes import add_note
from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.tracing import machinery

_KERAS_ERRORS = "keras.src.utils.traceback_utils"
# What each framework raises when Python or NumPy asks for the elements of a traced tensor.
_ERRORS_OF_A_TRACE = {
    "ConcretizationTypeError",
    "TracerArrayConversionError",
    "TracerIntegerConversionError",
    "NonConcreteBooleanIndexError",
    "InconclusiveDimensionOperation",
    "OperatorNotAllowedInGraphError",
    "GuardOnDataDependentSymNode",
    "DataDependentOutputException",
}
_WORDS_OF_A_TRACE = (
    "Cannot convert a symbolic tf.Tensor",
    "'SymbolicTensor' object has no attribute 'numpy'",
    "a real number, not 'SymbolicTensor'",
    "len is not well defined for a symbolic Tensor",
    "numpy() is only available when eager execution is enabled",
    "is not supported for tensor subclasses",
    "vmap: It looks like you're",
    "Cannot access data pointer of Tensor",
)


def call_unrecorded(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, of which autograd and gradient tapes record nothing.

    A checkpoint counts what autograd saves, and a tape lists each variable that was read.
    """
    modules = sys.modules
    is_recording = "torch" in modules and modules["torch"].is_grad_enabled()
    if is_recording:
        _grad_switch()(False)
    try:
        if "tensorflow" in modules:
            return _call_off_tapes(function, args, kwargs)
        return function(*args, **kwargs)
    finally:
        if is_recording:
            _grad_switch()(True)


def _call_off_tapes(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tapes = _tapes()
    if tapes is None or not tapes.could_possibly_record():
        return _call_converted(function, args, kwargs)
    with tapes.stop_recording():
        return _call_converted(function, args, kwargs)


def _call_converted(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """AutoGraph is asked only where it is needed, since it logs of each source that it lacks."""
    tensorflow = sys.modules["tensorflow"]
    try:
        return function(*args, **kwargs)
    except tensorflow.errors.OperatorNotAllowedInGraphError:
        convert = optional("tensorflow.python.autograph.impl.api:convert")
        if convert is None:
            raise
    return convert(recursive=True)(function)(*args, **kwargs)


@functools.cache
def _grad_switch() -> Any:
    return optional("torch._C:_set_grad_enabled", sys.modules["torch"].set_grad_enabled)


@functools.cache
def _tapes() -> Any:
    return optional("tensorflow.python.eager:record")


@functools.cache
def _jax_is_eager() -> Any:
    return optional("jax._src.core:trace_state_clean", lambda: False)


@functools.cache
def _torch_is_tracing() -> Callable[[], bool]:
    from tensor_contracts.backends.torch import private

    return lambda: private.jit_tracing() or private.recording_operations()


@machinery
def is_tracing() -> bool:
    """Whether the operations of this call may be going into a graph, Dynamo's aside."""
    modules = sys.modules
    return (
        ("torch" in modules and _torch_is_tracing()())
        or ("jax" in modules and not _jax_is_eager()())
        or building_graph()
    )


def add_origin(error: Exception, note: str) -> None:
    """Add `note` to `error`. Keras makes a layer's error anew, and keeps only its message."""
    add_note(error, note)
    frames = traceback.walk_stack(sys._getframe())
    if any(frame.f_globals.get("__name__") == _KERAS_ERRORS for frame, _ in frames):
        if error.args and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n{note}", *error.args[1:])


def needs_elements(error: Exception) -> bool:
    """Whether `error` says that code asked for elements which a trace does not have."""
    classes = {cls.__name__ for cls in type(error).__mro__}
    return bool(classes & _ERRORS_OF_A_TRACE) or any(one in str(error) for one in _WORDS_OF_A_TRACE)


def is_plainly_true(truth: Any) -> bool:
    """Whether `truth` is an ordinary array of bools on the host, all true. False proves nothing."""
    cls, numpy, torch = type(truth), sys.modules.get("numpy"), sys.modules.get("torch")
    if torch is not None and cls is torch.Tensor:
        if truth.dtype is not torch.bool or not truth.is_cpu:
            return False
        try:
            return bool(truth.all() if truth.ndim else truth)
        except RuntimeError:  # under vmap
            return False
    if numpy is not None and cls is numpy.ndarray:
        return truth.dtype.kind == "b" and bool(numpy.count_nonzero(truth) == truth.size)
    return numpy is not None and truth is numpy.True_
