"""Making the function that stands in for the user's, and swapping its code as it learns.

The fast path is known only after a call has passed, and by then the user holds the wrapper. If
the wrapper called on to a second, generated function, every call would pay for one more frame,
which costs as much as the checks do. So the wrapper stays the same object and gets new code.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from typing import Any

from tensor_contracts.backends import tracing
from tensor_contracts.backends.data import fingerprints
from tensor_contracts.enforce.call import wrapper_source
from tensor_contracts.enforce.call.declared_function import DeclaredFunction


class WrapperFunction:
    """Holds `function`, which looks like the declared one. Its code knows `names` as `_tc`."""

    def __init__(self, declared: DeclaredFunction, names: object) -> None:
        self._declared = declared
        parameters, original = declared.parameters, declared.function
        self.shape = wrapper_source.Shape(
            parameters.written if parameters.exact else wrapper_source.PASS_THROUGH,
            declared.form,
            is_init=getattr(original, "__name__", None) == "__init__",
        )
        # A decorator above may look for the function's folder in the name of the wrapper's file, as
        # transformers' auto_docstring does.
        home = getattr(getattr(inspect.unwrap(original), "__code__", None), "co_filename", None)
        self._title = declared.title if home is None else f"{declared.title} in {home}"
        self._first_code = self._named(wrapper_source.first_code(self.shape, self._title))
        # In any globals but the function's own, Dynamo and TorchScript lose their way.
        scope = getattr(original, "__globals__", None) or globals()
        self.function: Any = types.FunctionType(
            self._first_code, scope, closure=(types.CellType(names),)
        )
        self._copy_attributes()

    def swap_code(self, fast_path: list[str]) -> None:
        """Have the wrapper run these lines before it asks the matcher."""
        code = self._named(wrapper_source.fast_code(self.shape, self._title, fast_path))
        fingerprints.hash_as(code, self._first_code)
        self.function.__code__ = code

    def _copy_attributes(self) -> None:
        wrapper, original = self.function, self._declared.function
        for name in functools.WRAPPER_ASSIGNMENTS:
            # An object may lack these, or hold a placeholder, as a rebuilt Equinox module does.
            with contextlib.suppress(AttributeError, TypeError):
                setattr(wrapper, name, getattr(original, name))
        if wrapper.__name__ == "<lambda>":
            wrapper.__name__ = "lambda"  # or AutoGraph looks for one in the wrapper's source
        # With Dynamo's marks on it, torch.compile would take the wrapper for its own and drop it.
        if not tracing.is_compiled(original):
            wrapper.__dict__.update(getattr(original, "__dict__", {}))
        wrapper.__wrapped__ = original
        if self._declared.parameters.exact:
            wrapper.__defaults__ = original.__defaults__
            wrapper.__kwdefaults__ = original.__kwdefaults__
        else:
            wrapper.__signature__ = self._declared.parameters.signature

    def _named(self, code: types.CodeType) -> types.CodeType:
        name = getattr(self._declared.function, "__name__", None)
        return code.replace(co_name=name) if isinstance(name, str) and name.isidentifier() else code
