"""Inferring the contracts of one file in this process, as the command does for a program."""

import ast
import itertools
import linecache
import sys
import tempfile
import textwrap
import types
from pathlib import Path

from tensor_contracts.infer import project
from tensor_contracts.infer.recording.instrumenting import instrumented
from tensor_contracts.infer.recording.journal import Journal

_numbers = itertools.count()


def _loaded(path, tree):
    module = types.ModuleType(f"inferred_{next(_numbers)}")
    module.__file__ = str(path)
    linecache.checkcache(str(path))
    sys.modules[module.__name__] = module  # dataclasses and Dynamo look it up
    exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    return module


class Inferred:
    """The file `source` is loaded so that it records, and given to `run`.

    `text` is the file with its contracts, `module` is that loaded, and `inferred[name]` is the
    decorator of a function or class, on one line and without its `tc.contract( )`.
    """

    def __init__(self, folder, source, run, style="contract"):
        path = Path(tempfile.mkdtemp(dir=folder)).resolve() / "model.py"
        if isinstance(source, str):
            source = textwrap.dedent(source).lstrip().encode()
        path.write_bytes(source)
        tree = instrumented(source, str(path), str(path), str(path.parent), "model")
        run(_loaded(path, tree))
        self.plan = project.plan_from(Journal.read(str(path.parent)), style)
        self.bytes = self.plan.changes[0].new if self.plan.changes else source
        self.path = path.with_name("with_contracts.py")
        self.path.write_bytes(self.bytes)
        self.module = _loaded(self.path, ast.parse(self.bytes))
        self.decorators = dict(_decorators(ast.parse(self.bytes), ""))

    @property
    def text(self):
        return self.bytes.decode()

    def __getitem__(self, name):
        return self.decorators[name]

    def why_skipped(self, name):
        reasons = self.plan.skipped.items()
        return next(
            why for why, listed in reasons if any(x.startswith(f"{name} (") for x in listed)
        )


def _decorators(node, prefix):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            for text in map(ast.unparse, child.decorator_list):
                if text.startswith("tc."):
                    text = text.replace("'", '"')
                    is_call = text.startswith("tc.contract(")
                    yield prefix + child.name, text[len("tc.contract(") : -1] if is_call else text
            yield from _decorators(child, f"{prefix}{child.name}.")
        else:
            yield from _decorators(child, prefix)
