"""Has each Python process of a program that `tensor-contracts infer` runs record its calls.

The command puts this folder first on `PYTHONPATH`, and Python imports the file as it starts.
"""

import contextlib
import importlib
import os
import sys

with contextlib.suppress(ValueError):
    sys.path.remove(os.path.dirname(__file__))

# Another environment's Python may not have the package.
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("tensor_contracts.integrations.recorded_process").start()

# The environment may have a module of this name too.
_ours = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
    sys.modules[__name__] = _ours
