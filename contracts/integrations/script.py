"""Running a script or a module in this process as `python` does.

`runpy` would not do: it takes `__main__` away when the code returns, which threads and `atexit`
still need, and it gives `__file__` and `sys.argv[0]` the same text.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType, TracebackType
from typing import Any

from tensor_contracts.backends.user_frames import is_ours
from tensor_contracts.integrations.cli_arguments import Misuse


def _compile(source: bytes, path: str) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True)


class Script:
    """`name` is a path, or with `is_module` a name to import."""

    def __init__(self, name: str, arguments: Sequence[str], is_module: bool) -> None:
        self.name, self._arguments, self._is_module = name, arguments, is_module
        self._path = os.path.abspath(name)
        if not is_module and not os.path.exists(name):
            advice = "" if name.endswith(".py") else f" For a module, write -m {name}."
            if name.rstrip("0123456789.") in ("python", "torchrun", "accelerate"):
                advice = " Leave it out: watch takes the place of python, as in watch train.py."
            raise Misuse(f"there is no file {self._path}.{advice}")
        if is_module and not all(name.split(".")) or is_module and name.endswith(".py"):
            raise Misuse(f"-m takes the name of a module, such as pkg.train, not {name!r}.")

    def run(self, compile_script: Callable[[bytes, str], CodeType] = _compile) -> None:
        """Raises what the script raises, or `Misuse` if there is none to run."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
        sys.argv = ["-m" if self._is_module else self.name, *self._arguments]
        if spec := self._spec():
            main.__spec__, main.__package__, main.__loader__ = spec, spec.parent, spec.loader
            main.__file__ = spec.origin
            sys.argv[0] = str(spec.origin) if self._is_module else self.name
            loader: Any = spec.loader
            code = loader.get_code(spec.name)
        elif self._path.endswith(".pyc"):
            main.__file__, main.__loader__ = (
                self._path,
                SourcelessFileLoader("__main__", self._path),
            )
            code = main.__loader__.get_code("__main__")
        else:
            main.__file__, main.__loader__ = self._path, SourceFileLoader("__main__", self._path)
            try:
                source = main.__loader__.get_data(self._path)
            except OSError as error:
                raise Misuse(f"{self.name} cannot be read: {error.strerror}.") from None
            code = compile_script(source, self._path)
        exec(code, vars(main))

    def _spec(self) -> ModuleSpec | None:
        """Set `sys.path`, and find the module, or the `__main__` of a folder or a zip file."""
        if self._is_module:
            _search_first(os.getcwd())
            return _module_to_run(self.name)
        if (archive := pkgutil.get_importer(self._path)) is None:
            _search_first(os.path.dirname(os.path.realpath(self._path)))
            return None
        _search_first(self._path)
        if (spec := archive.find_spec("__main__")) is None:
            raise Misuse(f"{self.name} has no __main__.py. Name the script in it.")
        return spec


def _search_first(folder: str) -> None:
    """Python has put this command's folder where the script's belongs, unless told not to."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[:1] = [folder]


def _module_to_run(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)  # which imports the packages around it
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise Misuse(f"there is no module {name!r} here or among those installed.")
    return spec if spec.submodule_search_locations is None else _module_to_run(f"{name}.__main__")


@contextlib.contextmanager
def interpreter_restored() -> Iterator[None]:
    """Undo what `Script.run` sets, for a process that has more to do afterwards."""
    main, arguments, path = sys.modules["__main__"], sys.argv, sys.path[:]
    try:
        yield
    finally:
        sys.modules["__main__"], sys.argv, sys.path[:] = main, arguments, path


def show_end(error: BaseException | None) -> int:
    """Print what `python` prints of a script that has ended by `error`, and give its status."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return int(error.code or 0)
        print(error.code, file=sys.stderr)
        return 1
    if error is None:
        return 0
    seen, waiting = set(), [error]
    while waiting:
        if id(one := waiting.pop()) not in seen:
            seen.add(id(one))
            one.__traceback__ = _without_our_frames(one.__traceback__)
            waiting += [x for x in (one.__cause__, one.__context__) if x is not None]
    sys.excepthook(type(error), error, error.__traceback__)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry is not None:
        kept += [] if is_ours(entry.tb_frame) else [entry]
        entry = entry.tb_next
    for one in reversed(kept):
        entry = TracebackType(entry, one.tb_frame, one.tb_lasti, one.tb_lineno)
    return entry
