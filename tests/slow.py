"""Which tests `make quick` leaves out: those that compile, start a process or use big models."""

import inspect
import re

from tests import modes

_FILES = (
    "backends/test_torch_compile.py",
    "data/test_audit_loaders.py",
    "data/test_problems.py",
    "data/test_two_ranks.py",
    "test_cases.py",
    "test_demo.py",
    "test_notebooks.py",
    "test_package.py",
    "training/test_architectures.py",
    "training/test_distributed.py",
    "training/test_watch_checks_keras.py",
    "training/test_watch_jax",
    "training/test_watch_keras",
    "training/test_watch_silent.py",
    "transparency/",
)
_STARTS_A_PROCESS = r"\b(python|torchrun)\(|subprocess|pytester|workers"
_COMPILES = r"torch\.(compile|export)|jit_compile|(?i:xla)"


def is_slow(test):
    """Judged by the test's file, its mode, and the words in its name and source."""
    if test.nodeid.removeprefix("tests/").startswith(_FILES):
        return True
    mode = getattr(getattr(test, "callspec", None), "params", {}).get("mode")
    if isinstance(mode, str) and mode in modes.MODES and mode not in modes.EAGER:
        return True
    text = test.name + inspect.getsource(test.function)
    return re.search(f"{_STARTS_A_PROCESS}|{_COMPILES}", text) is not None
