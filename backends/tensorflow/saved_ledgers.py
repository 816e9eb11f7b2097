"""Letting a function be saved although it writes to a variable of a watch.

A SavedModel refuses a function with a variable that no saved object owns, and restores none that
only a function owns. So the variable is saved as a resource, which starts from zeros when loaded.
"""

from __future__ import annotations

import uuid
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.tensorflow import private


class _Zeros(tf.saved_model.experimental.TrackableResource):  # type: ignore[misc]
    def __init__(self, variable: Any) -> None:
        super().__init__()
        self._shape, self._dtype = variable.shape, variable.dtype
        self._resource_handle = variable.handle

    def _create_resource(self) -> Any:
        name = f"watch_{uuid.uuid4().hex}"
        return tf.raw_ops.VarHandleOp(dtype=self._dtype, shape=self._shape, shared_name=name)

    def _initialize(self) -> None:
        zeros = tf.zeros(self._shape, self._dtype)
        tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=zeros)


def let_be_saved(function: Any, variable: Any) -> None:
    """Have a traced `function`, if it uses `variable`, bring that along into a SavedModel."""
    if any(one is variable.handle for one in function.captured_inputs):
        if "_watch_resource" not in vars(variable):  # the functions of one SavedModel must share it
            vars(variable)["_watch_resource"] = _Zeros(variable)
        private.adopt(function, vars(variable)["_watch_resource"])
