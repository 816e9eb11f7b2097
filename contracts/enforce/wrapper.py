"""Putting a contract on a function, and the object that the wrapper's generated code calls."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends import tracing, user_frames
from tensor_contracts.backends.call_context import building_graph
from tensor_contracts.backends.data import fingerprints
from tensor_contracts.backends.tracing import machinery
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.call import eager_call, wrapper_source
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.call.wrapper_function import WrapperFunction
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.fast.handover import Progress
from tensor_contracts.enforce.fast.layout_cache import LayoutCache
from tensor_contracts.enforce.report.unchecked import warn_unchecked
from tensor_contracts.enforce.settings import settings
from tensor_contracts.spec.annotations import signatures

ATTRIBUTE = "__tensor_contract__"

observers: list[Callable[[Contract], None]] = []
"""Each is called with every new contract."""


def wrap(
    function: Callable[..., Any],
    contract_arguments: ContractArguments,
    is_method: bool = False,
    owner: str | None = None,
) -> Callable[..., Any]:
    """`function` under a contract. `owner` is the class that reports name, if not its own."""
    inner = own_contract(function)
    # An inherited contract does not read these annotations, so the hook's has to stay.
    if inner is not None and inner.arguments.implicit and contract_arguments.overridden is None:
        function, contract_arguments = (
            inner.function,
            contract_arguments._replace(types=contract_arguments.types or inner.arguments.types),
        )
    contract_arguments = contract_arguments._replace(
        types=contract_arguments.types or signatures.hook_checks_types(function)
    )
    contract = Contract(DeclaredFunction(function, contract_arguments, is_method, owner))
    for observer in observers:
        observer(contract)
    wrapper: Callable[..., Any] = contract.wrapper
    return wrapper


def contract_of(function: object) -> Contract | None:
    """The contract on a function or method, if it has one."""
    contract = getattr(function, ATTRIBUTE, None)
    return contract if isinstance(contract, Contract) else None


def own_contract(function: object) -> Contract | None:
    """The contract whose wrapper `function` is. A decorator around that wrapper has none."""
    is_wrapper = isinstance(function, types.FunctionType) and user_frames.is_generated(
        function.__code__
    )
    return contract_of(function) if is_wrapper else None


class Contract(tracing.Sourceless):  # type: ignore[misc]
    """The contract on one function. The wrapper's generated code knows it as `_tc`.

    The wrapper starts with code that hands every call to `enter`, and so to the matcher. The
    `LayoutCache` adds each layout that passes to a fast path, which the wrapper then tries first.

    A wrapper that cloudpickle copied keeps its code, so these names must stay: `enter`, `settings`,
    `compiling`, `type`, the class's attributes below, and `_for_torchscript`.
    """

    # Generated code runs in the user's globals, where any of these names may mean something else.
    ContractError, Exception, StopAsyncIteration = ContractError, Exception, StopAsyncIteration
    BaseException, NoParameters = BaseException, wrapper_source.NoParameters
    trim = staticmethod(frames.trim_traceback)

    def __init__(self, declared: DeclaredFunction, is_twin: bool = False) -> None:
        # CPython's inline caches always miss on a dict that shares its keys with other instances.
        self.__dict__ = dict(vars(self).items())
        self.declared = declared
        self.function, self.arguments = declared.function, declared.arguments
        self.parameters, self.schedule = declared.parameters, declared.schedule
        self.settings, self.compiling = settings, tracing.compiling
        self.called = False
        self._frozen, self._is_twin = False, is_twin
        self._twin: Contract | None = None
        self._wrapper = WrapperFunction(declared, self)
        self._layouts = LayoutCache(declared, self._wrapper.shape, self, self._install)
        self.wrapper = self._wrapper.function
        self.wrapper.__prepare_scriptable__ = self._for_torchscript
        self.wrapper.__dict__[ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        fingerprints.teach_hasher()
        arguments = (self.function, self.arguments, self.declared.is_method)
        return _Unpickled, (), {"arguments": arguments}

    @property
    def declaration(self) -> Declaration:
        return self.declared.declaration

    @machinery
    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> eager_call.Passage:
        """Check the arguments of a call that the fast path did not pass."""
        if tracing.compiling():
            from tensor_contracts.enforce.call import traced_call

            return traced_call.enter(self, args, kwargs)
        tracing.shield()
        declared = self.declared
        self.called = True
        if self._frozen and not declared.suspends:
            return eager_call.Passage(self._twin_wrapper(), args, kwargs)
        if not declared.parameters.accepts(args, kwargs):
            return eager_call.Misfit(declared, args, kwargs)
        if settings.off and not building_graph():
            self._layouts.let_through(args, kwargs)
            return eager_call.Passage(declared.body, args, kwargs)
        return eager_call.Call(declared, self._layouts, args, kwargs)

    @machinery
    def late(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        progress: Progress,
        values_due: bool,
    ) -> Any:
        """Check the result of a call, if the fast path passed only its arguments."""
        arguments = self.declared.needed_arguments(args, kwargs)
        return eager_call.judge_late(
            self.declaration, self._layouts, arguments, result, progress, values_due
        )

    def freeze(self) -> None:
        """Stop swapping the wrapper's code. Dynamo has seen it, and would compile it again."""
        self.called = True
        if not self._is_twin:
            self._frozen = self._layouts.closed = True

    def _twin_wrapper(self) -> Callable[..., Any]:
        """A second wrapper, which is free to learn, for the eager calls of a frozen one."""
        if self._twin is None:
            twin = Contract(self.declared, is_twin=True)
            tracing.run_uncompiled(twin.wrapper.__code__)
            self._twin = twin
        wrapper: Callable[..., Any] = self._twin.wrapper
        return wrapper

    def _install(self, fast_path: list[str]) -> None:
        self.body, self.compiling = self.declared.body, tracing.cheapest_compiling()
        self._wrapper.swap_code(fast_path)
        if self._is_twin:
            tracing.run_uncompiled(self.wrapper.__code__)

    def _for_torchscript(self) -> Callable[..., Any]:
        why = "the whole contract: torch.jit.script compiles the function without it"
        warn_unchecked(self.declaration, self.declaration.title, [(why, why)])
        return self.function


class _Unpickled(Contract):
    """The contract of a wrapper that cloudpickle or dill copied by value, with its fast path.

    The constants of that path are gone. So `settings` and `compiling` give the answers that make
    the wrapper skip it, and a twin takes the calls.
    """

    def __init__(self) -> None:
        pass

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._pickled = state["arguments"]
        self.settings = types.SimpleNamespace(off=False)  # type: ignore[assignment]
        self.compiling, self.type = lambda: True, type

    def __getattr__(self, name: str) -> Any:
        # The rest is set up at first use, since the function may be unpickled after its contract.
        if name.startswith("__") or "declared" in self.__dict__ or "_pickled" not in self.__dict__:
            raise AttributeError(name)
        skipping = self.settings, self.compiling
        Contract.__init__(self, DeclaredFunction(*self._pickled))
        self.settings, self.compiling = skipping
        self._frozen = self._layouts.closed = True
        return getattr(self, name)
