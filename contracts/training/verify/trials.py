"""Running the target once, and what a failure shows."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.verify import DryRun
from tensor_contracts.backends.registry import dry_run_of
from tensor_contracts.backends.user_frames import where_raised
from tensor_contracts.enforce.errors import ContractError, Violation
from tensor_contracts.enforce.match import reads
from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.report import from_text
from tensor_contracts.enforce.report.record import Report, clip, heading_for
from tensor_contracts.training.verify import arrangements
from tensor_contracts.training.verify.arrangements import Arrangement
from tensor_contracts.training.verify.elements import FILLS, Infeasible
from tensor_contracts.training.verify.inputs import Inputs, Plan
from tensor_contracts.training.verify.sizes import Names
from tensor_contracts.training.verify.snapshot import Snapshot

_MAX_ITEMS = 8  # taken from a generator
_MAX_TEXT = 600
_OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|allocate memory|Resource.?Exhausted", re.I)
_TOO_SMALL = re.compile(
    r"too small|can't be greater than actual input|negative dimension size|would be negative"
    r"|padding size should be less|more than 1 spatial element",
    re.IGNORECASE,
)

Call = Callable[[dict[str, Any]], Any]
"""Calls the target with these arguments, by name, and gives its result."""


class Trial(NamedTuple):
    """The outcome of one call of the target. `plan` has the fill that worked, if any did."""

    plan: Plan
    result: Any = None
    error: Exception | None = None
    called: Any = None  # the target, or the copy that this trial built


class Runner:
    """Runs trials, and after each puts every model back as it was."""

    def __init__(self, names: Names, dry_run: DryRun) -> None:
        self.names, self.target, self.dry_run = names, names.target, dry_run
        self._snapshot = Snapshot(self.target.state)
        self._arranged: dict[str, tuple[Arrangement, ...]] = {}  # what has served each plan
        self._is_unbuilt = any(s.is_unbuilt(holder) for s, holder in self.target.holders)

    def inputs(self, plan: Plan) -> Inputs:
        """Make arguments for `plan`. Raises `Infeasible` unless they satisfy the contract."""
        # Trials of one plan are compared with each other, so they are arranged alike.
        key = f"{plan} {plan.fill}"
        inputs = Inputs(self.names, self.dry_run, plan, self._arranged.get(key, ()))
        matcher = self.match(inputs.arguments)
        while matcher.violations:
            mended = None if key in self._arranged else self._rearranged(inputs, matcher)
            if mended is None:
                raise Infeasible(matcher.violations[0].sentence.removesuffix("."))
            inputs, matcher = mended
        self._arranged[key] = inputs.arrangements
        return inputs

    def _rearranged(self, inputs: Inputs, matcher: Matcher) -> tuple[Inputs, Matcher] | None:
        """Inputs that fail fewer predicates than these do and nothing else, with their match."""
        for one in arrangements.to_try(matcher):
            other = Inputs(self.names, self.dry_run, inputs.plan, (*inputs.arrangements, one))
            found = self.match(other.arguments)
            kinds = [violation.kind for violation in found.violations]
            if len(kinds) < len(matcher.violations) and set(kinds) <= {"require"}:
                return other, found
        return None

    def match(self, made: dict[str, Any]) -> Matcher:
        declaration, parameters = self.target.declaration, self.target.parameters
        empty: dict[str, Any] = {
            name: () for name in parameters.slots if not self.target.is_required(name)
        }
        empty |= {parameters.rest: {}} if parameters.rest else {}
        defaults = {
            k: v for k, v in parameters.defaults.items() if v is not inspect.Parameter.empty
        }
        arguments = {**empty, **defaults, **self.target.fixed, **made}
        matcher = Matcher(declaration, reads.read_all(declaration.reads, arguments), True, True)
        matcher.require_of_call(declaration.before_the_body, arguments)
        matcher.run((name, node, arguments[name]) for name, node in declaration.nodes.items())
        return matcher

    def attempt(self, plan: Plan, built_by: Trial | None = None) -> Trial:
        """Run `plan` with each fill until one passes. May raise `Infeasible`."""
        trials = []
        for fill in FILLS:
            inputs = self.inputs(plan._replace(fill=fill))
            trials.append(self.run(inputs, built_by))
            if trials[-1].error is None or not inputs.has_flags:
                break
        return trials[-1] if trials[-1].error is None else trials[0]

    def run(
        self,
        inputs: Inputs,
        built_by: Trial | None = None,
        calm: bool = False,
        unknown: dict[int, set[int]] | None = None,
        through: Callable[[Any, Call], Any] | None = None,
    ) -> Trial:
        """Call the target once. An error of the device is raised, so that no trial follows it.

        A model that makes its weights in its first call gets those of the trial `built_by`.
        `calm` turns dropout and batch statistics off. With `unknown` axes, it runs as a graph.
        `through` is given the target and a `Call` of it, and gives the trial's result.
        """
        called, twin = self.target.fresh() if built_by is None else (built_by.called,) * 2
        mode = self.target.training_keywords if inputs.plan.training else {}
        trial = Trial(inputs.plan, called=called)

        def call(arguments: dict[str, Any]) -> Any:
            args, kwargs = self.target.spelled(arguments)
            if unknown is None:
                return _completed(called(*args, **kwargs | mode))
            return self.dry_run.traced(called, (args, kwargs | mode), unknown)

        try:
            self._snapshot.lend_iterators()
            self._set_modes(twin, inputs.plan, calm)
            if built_by is not None and self._is_unbuilt and called is self.target.callable:
                first_args, first_kwargs = self.target.spelled(self.inputs(built_by.plan).arguments)
                _completed(called(*first_args, **first_kwargs))
            result = call(inputs.arguments) if through is None else through(called, call)
            self.dry_run.finish(result)
            trial = trial._replace(result=result)
        except Exception as error:
            trial = trial._replace(error=error)
            if comes_from_a_device(error):
                raise self._after_a_device_error(trial) from error
        finally:
            self._snapshot.restore(tensors=not comes_from_a_device(trial.error))
        return trial

    def _set_modes(self, twin: Any, plan: Plan, calm: bool) -> None:
        # Batch norm refuses to train on one value, which is no fault of the model.
        has_ones = any(size in (1, (1,)) for size in plan.sizes.values())
        for holder in [twin, *(holder for _, holder in self.target.holders)]:
            dry_run = dry_run_of(holder) or self.dry_run
            if plan.training and not calm:
                if dry_run.has_a_mode(holder):
                    dry_run.train(holder)
            elif calm or has_ones:
                dry_run.calm(holder, calm)

    def _after_a_device_error(self, trial: Trial) -> ContractError:
        tried = f"verify tried {trial.plan}."
        if _OUT_OF_MEMORY.search(repr(trial.error)):
            with contextlib.suppress(Exception):  # if it fails, the remark below is true
                self._snapshot.restore()
                return self.failure(trial, tried, "Smaller sizes can be given with sizes={...}.")
        lost = "The device has failed, so tensors that the trial changed were not put back."
        return self.failure(trial, tried, lost)

    def breaks_result(self, error: Exception | None) -> bool:
        """Whether the body ran, and what it returned broke the target's own contract."""
        return from_text.is_about_the_result(str(error), self.target.declaration.title)

    def failure(self, trial: Trial, *remarks: str) -> ContractError:
        """The error to raise, which has that of the trial as its cause."""
        assert trial.error is not None
        error = self._report_of(trial.error)._replace(remarks=list(filter(None, remarks))).error()
        error.__cause__ = trial.error
        return error

    def _report_of(self, error: Exception) -> Report:
        """The report of the contract that the trial broke, or else one of what the body raised."""
        broken = next((e for e in _chain(error) if getattr(e, "violations", None)), None)
        if isinstance(broken, ContractError) and from_text.is_report(str(broken)):
            return from_text.report_from(str(broken), broken.violations)
        words = words_of(error)
        violations = [Violation("return", "error", "a result", words)]
        if line := from_text.quoted_from_a_graph(str(error)):
            return from_text.report_from(line, violations)
        sentence = f"On inputs that satisfy it, the body raised {words}"
        return Report(heading_for(self.target.declaration.title), [sentence], violations)


def _completed(result: Any) -> Any:
    """`result`, after running it if it is a generator or a coroutine."""
    if inspect.isgenerator(result):
        return list(itertools.islice(result, _MAX_ITEMS))
    if inspect.isasyncgen(result):
        result = _items_of(result)
    if not inspect.iscoroutine(result):
        return result
    # On a thread of its own, since a notebook's has an event loop already.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, result).result()


async def _items_of(generator: Any) -> list[Any]:
    items = []
    async for item in generator:
        items.append(item)
        if len(items) == _MAX_ITEMS:
            break
    return items


def _chain(error: BaseException | None) -> list[BaseException]:
    """`error` and those that led to it. Ours may be among them, since Keras raises a new one."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def comes_from_a_device(error: BaseException | None) -> bool:
    """Whether `error`, or one that led to it, says that a device failed or ran out of memory."""
    return any(map(is_device_error, _chain(error)))


def message_of(error: BaseException) -> str:
    """The text of `error`, without the frames and arguments that Keras and AutoGraph add."""
    text = str(error)
    bold = re.findall(r"\x1b\[1m(.*?)\x1b\[0m", text, re.S)
    text = bold[-1].removeprefix("\x1b[1m") if bold else text
    if "in user code:" in text:
        text = re.split(r"\n\n +\w+(?:Error|Exception): ", text)[-1]
    text = re.sub(r"\{\{function_node .*?\}\} |Exception encountered when calling .*", "", text)
    return text.strip()


def is_too_small(error: BaseException) -> bool:
    """Whether `error` is that of a convolution, a pool or a padding whose input is too small."""
    return _TOO_SMALL.search(message_of(error)) is not None


def words_of(error: BaseException) -> str:
    """The error with the user's line that raised it."""
    text = clip(" ".join(message_of(error).split()), _MAX_TEXT)
    # AutoGraph and Keras quote the user's frames in the text, and leave them out of the traceback.
    quoted = [(file, int(n)) for file, n in re.findall(r'File "(.*?)", line (\d+)', str(error))]
    where = f" at {line}" if (line := where_raised(error, quoted)) else ""
    return f"{type(error).__name__}{where}: {text}"


def mark_of(error: Exception | None) -> tuple[Any, ...]:
    """A key that is equal for two errors if they differ only in the sizes that they mention."""
    stack = [] if error is None else traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in stack]
    return (re.sub(r"\d+", "", message_of(error))[:200] if error else None, *places)
