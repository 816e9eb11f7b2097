"""Compiling a source file so that each of its functions records its calls."""

from __future__ import annotations

import ast
import collections
import functools
import hashlib
import types
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends import datasets, tracing
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.infer.code.definitions import GIVES_SAMPLES, definitions_in
from tensor_contracts.infer.recording import journal
from tensor_contracts.infer.recording.calls import TOO_MANY_LAYOUTS, Call
from tensor_contracts.infer.recording.recorder import Begun, Recorder
from tensor_contracts.infer.recording.wrapper import recording
from tensor_contracts.spec.annotations.signatures import has_checks
from tensor_contracts.spec.errors import SpecError

HAS_A_CONTRACT = "it has a contract already"
DEFINED_OFTEN = "it is defined again and again, and so would its contract be"
_DECORATOR = "__tensor_contracts_recorded__"
_MAX_DEFINITIONS = 3  # of one nested function

_times_defined: collections.Counter[journal.Site] = collections.Counter()


def instrumented(source: bytes, filename: str, path: str, folder: str, module: str) -> ast.Module:
    """The tree of a file whose real `path` is that. Its functions report to `folder`."""
    tree = ast.parse(source, filename)
    journal.note(folder, "loaded", path, (module, hashlib.sha256(source).digest()))
    chosen = [
        one.node
        for one in definitions_in(tree)
        if one.may_be_recorded() and not one.has_contract() and not one.why_not_wrapped()
    ]
    for node in chosen:
        arguments: list[ast.expr] = [ast.Constant(x) for x in (folder, path, node.lineno)]
        call = ast.Call(ast.Name(_DECORATOR, ast.Load()), arguments, [])
        for part in (call, call.func, *arguments):
            part.lineno = part.end_lineno = node.lineno
            part.col_offset = part.end_col_offset = node.col_offset
        node.decorator_list.append(call)
    if chosen:
        futures = [x for x in tree.body if getattr(x, "module", None) == "__future__"]
        at = len(futures) + (ast.get_docstring(tree) is not None)
        tree.body.insert(at, ast.ImportFrom(__name__, [ast.alias("recorded", _DECORATOR)], 0))
    return ast.fix_missing_locations(tree)


@tracing.machinery
def recorded(folder: str, path: str, line: int) -> Callable[[Any], Any]:
    """The decorator for one definition."""
    if tracing.compiling():
        _skip(folder, path, line, "it is defined inside compiled code, where no contract can be")
        return _unchanged
    _times_defined[path, line] += 1
    if _times_defined[path, line] > _MAX_DEFINITIONS:
        if _times_defined[path, line] == _MAX_DEFINITIONS + 1:
            _skip(folder, path, line, DEFINED_OFTEN)
        return _unchanged
    return functools.partial(_wrap, folder, (path, line))


@tracing.machinery
def _unchanged(function: Any) -> Any:
    return function


def _skip(folder: str, path: str, line: int, why: str) -> bool:
    journal.note(folder, "skipped", (path, line), why)
    return True


_skip._dynamo_marked_constant = True  # type: ignore[attr-defined]


@tracing.machinery
def _wrap(folder: str, site: journal.Site, function: types.FunctionType) -> Any:
    try:
        if has_checks(function):
            _skip(folder, *site, HAS_A_CONTRACT)
            return function
        declared = DeclaredFunction(function, ContractArguments(implicit=True), False)
    except SpecError:  # an annotation holds a spec, though a faulty one
        _skip(folder, *site, HAS_A_CONTRACT)
        return function
    return recording(declared, _Reporting(declared, folder, site))


class _Reporting(Recorder):
    """Writes each call that it keeps to the journal."""

    def __init__(self, declared: DeclaredFunction, folder: str, site: journal.Site) -> None:
        self._may_give_samples = declared.function.__name__ in GIVES_SAMPLES
        super().__init__(declared.parameters, numbers_count=self._may_give_samples)
        self._folder, self._site = folder, site

    def begin(self, arguments: dict[str, Any]) -> Begun:
        if self._may_give_samples and arguments:
            self._may_give_samples = False
            owner, *keys = arguments.values()
            if _is_a_dataset(owner, keys):
                journal.note(
                    self._folder, "dataset", self._site, datasets.is_of_batches(type(owner))
                )
        return super().begin(arguments)

    def kept(self, call: Call) -> None:
        journal.note(self._folder, "call", self._site, call)

    def overflowed(self) -> None:
        _skip(self._folder, *self._site, TOO_MANY_LAYOUTS)


def _is_a_dataset(owner: Any, keys: list[Any]) -> bool:
    """Whether `owner`, which has been indexed with `keys` or else iterated, gives samples."""
    cls = type(owner)
    if callable(owner) or datasets.is_keyed(cls) or datasets.is_map_style(cls) != bool(keys):
        return False
    is_named_so = any("dataset" in base.__name__.lower() for base in cls.__mro__)
    by_number = all(hasattr(key, "__index__") for key in keys) and hasattr(cls, "__len__")
    return is_named_so or (by_number and bool(keys))
