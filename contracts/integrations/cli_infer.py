"""`tensor-contracts infer`: run a program, and write contracts for what it called."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensor_contracts.infer.recording.journal import Journal
from tensor_contracts.infer.writing.files import shown
from tensor_contracts.integrations import recorded_process, startup
from tensor_contracts.integrations.cli_arguments import Misuse
from tensor_contracts.integrations.recorded_process import Choice

if TYPE_CHECKING:
    from tensor_contracts.infer.project import Plan

DONE, NOT_DONE = 0, 1
_EXAMPLE = "tensor-contracts infer my_package -- train.py"
_MAX_LISTED = 10  # of the functions that were never called, or had no tensors


def infer_contracts(options: argparse.Namespace) -> int:
    """Run the command, and give its exit status."""
    if importlib.util.find_spec("libcst") is None:
        raise Misuse('infer needs LibCST. Install it, or this package with the extra "infer".')
    from tensor_contracts.infer import project

    command = _command(options.program)
    with tempfile.TemporaryDirectory(prefix="tensor-contracts-") as folder:
        choice = _choice(options.packages, folder)
        status = _run(command, choice)
        journal = Journal.read(folder)
    if status:
        return _stop(f"The program ended with status {status}, so nothing was inferred or written.")
    if not journal.digests:
        return _stop(f"The program loaded no source file of {', '.join(options.packages)}.")
    try:
        plan = project.plan_from(journal, options.style)
        if options.write:
            project.unchanged_sources(journal)  # planning takes a while
    except project.Changed as changed:
        return _stop(
            f"Nothing was written: {', '.join(changed.args)} changed while the program ran."
        )
    sys.stdout.flush()
    sys.stdout.buffer.write(b"".join(change.diff() for change in plan.changes))
    sys.stdout.flush()
    _list_skipped(plan, [project.NEVER_CALLED, project.NO_TENSORS])
    for name in _never_loaded(options.packages, journal):
        _say(f"The program loaded no source file of {name}.")
    return _finish(plan, options.write)


def _command(words: Sequence[str]) -> list[str]:
    """The command line that runs the program."""
    if words and re.fullmatch(r"python[\d.]*", words[0]):
        words = words[1:]
    if not words or list(words) == ["-m"]:
        raise Misuse(f"infer needs a program to run, after --, as in: {_EXAMPLE}")
    first = words[0]
    if first.startswith("-"):
        return [sys.executable, *words]
    if os.path.exists(first) and (
        first.endswith(".py") or not os.access(first, os.X_OK) or os.path.isdir(first)
    ):
        return [sys.executable, *recorded_process.LAUNCHER, *words]
    search = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    program = shutil.which(first, path=search)  # such as pytest or torchrun
    if program is None:
        advice = "" if first.endswith(".py") else f" For a module, write -m {first}."
        raise Misuse(f"there is no file {os.path.abspath(first)}.{advice}")
    return [program, *words[1:]]


def _names(packages: Sequence[str]) -> list[str]:
    return [
        x
        for one in packages
        for x in ([one] if os.path.exists(one) else one.replace(",", " ").split())
    ]


def _paths(name: str) -> list[str]:
    as_module = name.replace(".", os.sep)
    found = [x for x in (name, as_module, f"{as_module}.py") if os.path.exists(x)]
    return [os.path.realpath(x) for x in found[:1]]


def _is_importable(name: str) -> bool:
    return all(part.isidentifier() for part in name.split(".")) and not name.endswith(".py")


def _choice(packages: Sequence[str], folder: str) -> Choice:
    names = _names(packages)
    for name in names:
        if not _paths(name) and not _is_importable(name):
            raise Misuse(f"{name!r} is neither a file or folder that exists, nor a package's name.")
    paths = [path for name in names for path in _paths(name)]
    return Choice(list(filter(_is_importable, names)), paths, folder)


def _never_loaded(packages: Sequence[str], journal: Journal) -> list[str]:
    def was_loaded(name: str) -> bool:
        alone = Choice([name], _paths(name), "")
        return any(alone.covers(path, module) for path, module in journal.modules)

    return [name for name in _names(packages) if not was_loaded(name)]


def _run(command: list[str], choice: Choice) -> int:
    search = [os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, search)),
        recorded_process.VARIABLE: json.dumps(choice),
    }
    with subprocess.Popen(command, env=environment) as program:
        # Ctrl-C reaches the program too, which may catch it and end well.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return program.wait()
        finally:
            signal.signal(signal.SIGINT, handler)


def _list_skipped(plan: Plan, common: list[str]) -> None:
    for why in sorted(plan.skipped, key=lambda why: why not in common):
        skipped = plan.skipped[why]
        listed = skipped[:_MAX_LISTED] if why in common else skipped
        more = [f"... and {len(skipped) - len(listed)} more"] if len(listed) < len(skipped) else []
        _say("\n  ".join([f"Skipped, since {why}:", *listed, *more]))


def _finish(plan: Plan, write: bool) -> int:
    if not plan.changes:
        _say("tensor-contracts infer: No contract to add.")
        return DONE
    what = f"{_some(plan.count, 'contract')} in {_some(len(plan.changes), 'file')}"
    if not write:
        _say(f"tensor-contracts infer: {what}. Add --write to apply the diff.")
        return DONE
    failed = 0
    for change in plan.changes:
        try:
            change.write()
        except OSError as error:
            failed += 1
            _say(f"{shown(change.path)} was left as it is: {error.strerror}.")
    if failed:
        return _stop(f"{failed} of {_some(len(plan.changes), 'file')} could not be written.")
    _say(f"tensor-contracts infer: Wrote {what}.")
    return DONE


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _stop(why: str) -> int:
    _say(f"tensor-contracts infer: {why}")
    return NOT_DONE
