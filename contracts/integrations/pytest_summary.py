"""The import hook for the length of a pytest run, and the account of what it checked."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from tensor_contracts.enforce import wrapper
from tensor_contracts.enforce.contract_arguments import title_of
from tensor_contracts.integrations import hooked
from tensor_contracts.integrations.import_hook import install_import_hook
from tensor_contracts.spec.annotations.signatures import has_checks
from tensor_contracts.spec.annotations.translation import IN_CALLABLE
from tensor_contracts.spec.nodes import ANYTHING

_MAX_LISTED = 20
_KEY = "tensor_contracts"
_NO_CONTRACT = "No contract (tensor-contracts infer can write them):"


class Summary:
    def __init__(self, packages: list[str]) -> None:
        hooked.unchecked.clear()
        self._hook = install_import_hook(*packages)
        # By title, since a nested function gets a new contract each time that it is defined.
        self._contracts: dict[str, wrapper.Contract] = {}
        self._found: dict[str, set[str]] = {
            key: set() for key in ("ran", "declared", "unchecked", "imported", "entries", "held")
        }
        wrapper.observers.append(self._observe)

    def close(self) -> None:
        self._hook.uninstall()
        wrapper.observers.remove(self._observe)

    def _observe(self, contract: wrapper.Contract) -> None:
        module = getattr(contract.function, "__module__", None) or ""
        if self._hook.covers(module):
            title = f"{module}.{title_of(contract.function)}"
            if title in self._contracts:
                self._count(title)
            self._contracts[title] = contract

    def _count(self, title: str) -> None:
        contract = self._contracts[title]
        self._found["held"].add(_title_of_method(contract.function))
        surely_checks = contract.arguments.types or not contract.arguments.implicit
        if contract.called:
            declaration = contract.declaration
            self._found["unchecked"].update(f"{title}: {what}" for what in declaration.unchecked)
            if declaration.nodes or declaration.returns != ANYTHING or surely_checks:
                self._found["ran"].add(title)
        elif surely_checks or has_checks(contract.function):
            self._found["declared"].add(title)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for title in self._contracts:
            self._count(title)
        self._found["unchecked"].update(hooked.unchecked)
        self._found["imported"].update(name for name in self._hook.packages if name in sys.modules)
        modules = [module for name, module in list(sys.modules.items()) if self._hook.covers(name)]
        self._found["entries"].update(title for one in modules for title in _undeclared_in(one))
        output = getattr(session.config, "workeroutput", None)  # in a worker of pytest-xdist
        if output is not None:
            output[_KEY] = {key: list(found) for key, found in self._found.items()}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for key, found in getattr(node, "workeroutput", {}).get(_KEY, {}).items():
            self._found[key].update(found)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        write, ran = terminalreporter.write_line, self._found["ran"]
        never = self._found["declared"] - ran
        verbose = config.option.verbose > 0
        unchecked = self._found["unchecked"]
        terminalreporter.section("tensor contracts")
        write(f"{len(ran)} of {len(ran) + len(never)} contracts ran.")
        for heading, lines in (
            ("Never imported:", set(self._hook.packages) - self._found["imported"]),
            ("Never called:", never),
            ("Not checked:", unchecked if verbose else _with_one_note_on_callables(unchecked)),
            (_NO_CONTRACT, self._found["entries"] - self._found["held"]),
        ):
            shown = sorted(lines)[: None if verbose else _MAX_LISTED]
            if lines:
                write(heading)
            for line in shown:
                write(f"  {line}")
            if len(lines) > len(shown):
                write(f"  ... and {len(lines) - len(shown)} more (-v lists all)")


def _title_of_method(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}.{title_of(inspect.unwrap(function))}"


def _undeclared_in(module: Any) -> Iterator[str]:
    """The `forward` and `call` methods that the module's classes define with no contract."""
    waiting, seen = [module], set()
    while waiting:
        for member in list(getattr(waiting.pop(), "__dict__", {}).values()):
            is_own_class = issubclass(type(member), type) and member.__module__ == module.__name__
            if is_own_class and member not in seen:
                seen.add(member)
                waiting.append(member)
                for method in (vars(member).get(name) for name in ("forward", "call")):
                    is_abstract = getattr(method, "__isabstractmethod__", False)
                    if callable(method) and not is_abstract and not wrapper.contract_of(method):
                        yield _title_of_method(method)


def _with_one_note_on_callables(lines: set[str]) -> set[str]:
    """`lines`, with those about `Callable` joined into one, since there may be hundreds."""
    alike = sorted(line for line in lines if line.endswith(f": {IN_CALLABLE.why}"))
    if len(alike) < 2:
        return lines
    return lines.difference(alike) | {f"{alike[0]} (and {len(alike) - 1} more; -v lists all)"}
