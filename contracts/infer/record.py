"""`tc.record`: the shapes that flow through a model's layers, and a contract for each."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import sys
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends import registry
from tensor_contracts.backends.tracing import machinery
from tensor_contracts.enforce.call import parameters
from tensor_contracts.infer import table
from tensor_contracts.infer.code.definitions import Definition, definitions_in
from tensor_contracts.infer.proposal import Proposal, Subject, propose
from tensor_contracts.infer.recording.calls import TOO_MANY_LAYOUTS
from tensor_contracts.infer.recording.recorder import Recorder
from tensor_contracts.infer.recording.wrapper import RecordedCall
from tensor_contracts.infer.writing.printing import contract_code


def record(model: Any) -> Record:
    """Record the shapes that flow through a model's layers, and infer a contract for each.

    The block ends by printing a table of the layers, or in a notebook by drawing it.

    Args:
        model: A model of PyTorch, Keras or Flax NNX.

    Returns:
        A context manager. Its `contracts` map the dotted name of each layer that ran to the source
        of its contract. The model itself has the name "".

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(3, 2)
        >>> with tc.record(model) as record:
        ...     _ = model(torch.ones(5, 3))
        layer ...
        >>> record.contracts[""]
        'tc.contract(input="float[b {self.in_features}]", returns="float[b {self.out_features}]")'
    """
    return Record(model)


class Record:
    """What `tc.record` gives. It keeps sizes, and no tensors."""

    def __init__(self, model: Any) -> None:
        layers = registry.layers_of(model)
        if layers is None:
            given = (
                f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
            )
            raise TypeError(f"record takes a model of PyTorch, Keras 3 or Flax NNX, not {given}.")
        self._model, self._layers = model, layers
        self._recorded: dict[str, _Layer] = {}
        self._open = contextlib.ExitStack()

    def __enter__(self) -> Record:
        self._open.enter_context(self._layers.intercepted(self._model, self._around))
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._open.close()
        if error is None:
            _show(self)

    @machinery
    def _around(
        self, name: str, layer: Any, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name not in self._recorded:
            self._recorded[name] = _Layer(type(layer), self._layers.entry_of(layer))
        recorder = self._recorded[name].recorder
        if recorder.has_given_up:
            return run(*args, **kwargs)
        with RecordedCall(recorder, run, (layer, *args), kwargs) as call:
            return call.leave(run(*args, **kwargs))

    @property
    def contracts(self) -> dict[str, str]:
        """By dotted name, the source of the contract of each layer that has tensors to declare."""
        return {name: text for name, layer in self._recorded.items() if (text := layer.source())}

    def _rows(self) -> list[table.Row]:
        return [
            table.Row(name, one.cls.__name__, one.recorder.count, one.proposal())
            for name, one in self._recorded.items()
        ]

    def __repr__(self) -> str:
        return table.as_text(self._rows())

    def _repr_html_(self) -> str:
        return table.as_html(self._rows())


def _show(record: Record) -> None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        sys.modules["IPython.display"].display(record)
    else:
        print(record)


class _Layer:
    """The calls of one layer. `entry` is the method of its class that does the work."""

    def __init__(self, cls: type, entry: Callable[..., Any]) -> None:
        self.cls, self._entry = cls, entry
        self.recorder = Recorder(parameters.Parameters(entry))
        self._proposed: tuple[int, Proposal] | None = None

    def proposal(self) -> Proposal:
        log = self.recorder.log
        if log.is_incomplete:
            return Proposal({}, notes=[("", TOO_MANY_LAYOUTS)])
        if self._proposed is None or self._proposed[0] != len(log.calls):
            self._proposed = len(log.calls), propose(self._subject(), log.calls)
        return self._proposed[1]

    def _subject(self) -> Subject:
        found, function = self.recorder.parameters, inspect.unwrap(self._entry)
        many = (parameters.MANY_POSITIONS, parameters.MANY_KEYWORDS)
        package = str(function.__module__).partition(".")[0]
        is_stock = any(package in one.packages for one in registry.FRAMEWORKS.values())
        return Subject(
            None if is_stock else _definition_of(function),
            [name for name, default in found.defaults.items() if default is None],
            [slot.name for slot in found.slots.values() if slot.kind in many],
            self.cls.__name__ if is_stock else "",
        )

    def source(self) -> str:
        proposal, slots = self.proposal(), self.recorder.parameters.slots.values()
        positional = [slot.name for slot in slots if slot.kind <= parameters.EITHER][1:]
        code = contract_code(proposal.forms, proposal.returns, positional)
        return "" if proposal.is_empty else code.flat()


def _definition_of(function: Any) -> Definition | None:
    """Where `function` is written, if its source can be found."""
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definitions_by_line(source).get((code.co_firstlineno, code.co_name))


@functools.lru_cache(maxsize=8)
def _definitions_by_line(source: str) -> dict[tuple[int, str], Definition]:
    try:
        found = definitions_in(ast.parse(source))
    except SyntaxError:  # the file has been edited since
        return {}
    return {(x.first_line(), x.node.name): x for x in found}
