"""In a process of the program that `infer` runs: loading the chosen files so that they record.

Until a chosen file is met, this imports next to nothing.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import NamedTuple

VARIABLE = "TENSOR_CONTRACTS_RECORDING"
"""The environment variable that holds the `Choice`, as JSON."""
LAUNCHER = ("-c", f"from {__name__} import run_script; run_script()")
"""What stands between `python` and a script, so that the script's own functions record too."""


class Choice(NamedTuple):
    """What is to be recorded, and the folder of the journal."""

    packages: list[str]
    paths: list[str]
    folder: str

    def covers(self, filename: str, module: str) -> bool:
        if module.partition(".")[0] == "tensor_contracts":
            return False
        if any(module == name or module.startswith(f"{name}.") for name in self.packages):
            return True
        path = os.path.realpath(filename)
        for root in self.paths:
            is_inside = path == root or path.startswith(os.path.join(root, ""))
            if is_inside and "-packages" + os.sep not in path[len(root) :]:  # not a venv in it
                return True
        return False

    def compile(self, source: bytes, filename: str, module: str = "__main__") -> CodeType:
        if not self.covers(filename, module):
            return compile(source, filename, "exec", dont_inherit=True)
        from tensor_contracts.infer.recording.instrumenting import instrumented

        tree = instrumented(source, filename, os.path.realpath(filename), self.folder, module)
        return compile(tree, filename, "exec", dont_inherit=True)


def _choice() -> Choice:
    return Choice(*json.loads(os.environ[VARIABLE]))


def start() -> None:
    """Called as Python starts."""
    if VARIABLE not in os.environ:
        return
    choice, get_code = _choice(), SourceFileLoader.get_code

    def get_recording_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        """The bytecode cache is not used for a chosen file: other runs share it."""
        if choice.covers(loader.path, name):
            return choice.compile(loader.get_data(loader.path), loader.path, name)
        return get_code(loader, name)

    SourceFileLoader.get_code = get_recording_code  # type: ignore[method-assign, assignment]
    # A worker that is spawned loads the main script by way of runpy.
    vars(runpy)["compile"] = lambda source, filename, mode: choice.compile(source, filename)
    script = sys.argv[0]
    if os.name == "posix" and os.path.isfile(script) and choice.covers(script, "__main__"):
        # Python compiles a script where nothing can step in, as for the ranks of torchrun.
        options = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv)]
        os.execv(sys.executable, [*options, *LAUNCHER, *sys.argv])


def run_script() -> None:
    """Run the script that the command line names, as `python` would."""
    from tensor_contracts.integrations.script import Script, show_end

    try:
        Script(sys.argv[1], sys.argv[2:], is_module=False).run(_choice().compile)
    except BaseException as error:
        sys.exit(show_end(error))
