"""One call of a contracted function, by way of the matcher."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from tensor_contracts.backends.tracing import machinery
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.call.passed_keywords import doubts_about
from tensor_contracts.enforce.call.verdict import Verdict
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.fast.handover import Progress, resume
from tensor_contracts.enforce.fast.layout_cache import LayoutCache
from tensor_contracts.enforce.match import reads
from tensor_contracts.enforce.report.unchecked import warn_unchecked
from tensor_contracts.enforce.settings import settings


class Passage:
    """A call that goes straight through to `body`. The wrapper uses any call like this:

    with contract.enter(args, kwargs) as call:
        return call.leave(call.body(*call.args, **call.kwargs))
    """

    def __init__(
        self, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.body, self.args, self.kwargs = body, args, kwargs

    def __enter__(self) -> Passage:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        return None

    @machinery
    def leave(self, result: Any) -> Any:
        return result

    @machinery
    def item(self, item: Any) -> Any:
        return item

    def start(self, items: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
        """The first step of `items`, which the wrapper alone is to close.

        The event loop must not hear of it, or at shutdown it would close both at once.
        """
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        try:
            return items.asend(None)
        finally:
            sys.set_asyncgen_hooks(*hooks)

    def each(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """`yield from generator`, with each item checked."""
        try:
            item = next(generator)
            while True:
                item = self.item(item)
                try:
                    sent = yield item
                except GeneratorExit:
                    raise
                except BaseException as error:
                    item = generator.throw(error)
                else:
                    item = generator.send(sent)
        except StopIteration as stop:
            return stop.value
        finally:
            generator.close()


class Misfit(Passage):
    """A call that the signature refuses. The body says so, unless a decorator has changed it."""

    def __init__(
        self, declared: DeclaredFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._declaration = declared.declaration
        super().__init__(declared.body, args, kwargs)

    @machinery
    def leave(self, result: Any) -> Any:
        why = "the call: it does not fit the signature. Put the contract beneath other decorators"
        warn_unchecked(self._declaration, self._declaration.title, [(why, why)])
        return result

    @machinery
    def item(self, item: Any) -> Any:
        return self.leave(item)


class Call(Passage):
    """A call that the matcher checks. Making one checks the arguments, and `leave` the result."""

    def __init__(
        self,
        declared: DeclaredFunction,
        layouts: LayoutCache,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        declaration = declared.declaration
        super().__init__(declared.body, args, kwargs)
        arguments = declared.needed_arguments(args, kwargs)
        found = reads.read_all(declaration.reads, arguments)
        self._verdict = Verdict(declaration, found, declared.schedule.due())
        self._verdict.arguments = arguments
        if declared.parameters.passed_on and not (declared.arguments.overridden or settings.off):
            spelled_out = {*declaration.nodes, *dict(declared.arguments.named)}
            doubts = doubts_about(declared.parameters, spelled_out, args, kwargs)
            warn_unchecked(declaration, declaration.title, [(why, why) for why in doubts])
        self._undo: list[Callable[[], None]] = []
        self._cleanup = contextlib.ExitStack()
        declared.schedule.advance()
        values = [(name, node, arguments[name]) for name, node in declaration.nodes.items()]
        stand_ins = self._verdict.judge(values, self._undo, False, declaration.before_the_body)
        if stand_ins:
            self.args, self.kwargs = declared.parameters.replace(stand_ins, args, kwargs)
        self._suspends, self._layouts = declared.suspends, layouts
        # Before the body, which may change its arguments.
        self._planner = layouts.plan_arguments(arguments) if self._verdict.clean else None

    @machinery
    def __enter__(self) -> Call:
        for undo in self._undo:
            self._cleanup.callback(undo)
        if not self._suspends:  # or the gate would hold the caller's operations too
            for backend, gate in self._verdict.gates.items():
                self._cleanup.enter_context(backend.behind(gate) or contextlib.nullcontext())
        return self

    @machinery
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._cleanup.close()

    @machinery
    def leave(self, result: Any) -> Any:
        result = judge_result(self._verdict, result)
        if self._planner is not None and self._verdict.clean:
            self._layouts.learn(self._planner, result)
        return result

    @machinery
    def item(self, item: Any) -> Any:
        return judge_item(self._verdict, item)


def judge_result(verdict: Verdict, result: Any) -> Any:
    declaration = verdict.declaration
    values = [("return", declaration.returns, result)]
    stand_ins = verdict.judge(values, calls=declaration.after_the_body)
    verdict.announce()
    return stand_ins.get("return", result)


def judge_item(verdict: Verdict, item: Any) -> Any:
    """A name that only the yielded items use is bound anew for each."""
    mark = verdict.matcher.mark()
    item = judge_result(verdict, item)
    verdict.matcher.roll_back(mark)
    return item


def judge_late(
    declaration: Declaration,
    layouts: LayoutCache,
    arguments: dict[str, Any],
    result: Any,
    progress: Progress,
    values_due: bool,
) -> Any:
    """Check the result of a call whose arguments passed the fast path."""
    verdict = Verdict(declaration, progress.reads, values_due)
    verdict.arguments = arguments
    resume(verdict.matcher, arguments, progress)
    result = judge_result(verdict, result)
    planner = layouts.plan_arguments(arguments) if verdict.clean else None
    if planner is not None:
        layouts.learn(planner, result)
    return result
