"""`watch`: run-time checks on a model that declares nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from types import MethodType, TracebackType
from typing import Any, cast

from tensor_contracts.backends import registry, user_frames
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.protocols.watch import Abort, End, Probe, StepProbe
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.report.whereabouts import locators
from tensor_contracts.training.watch.dispatcher import Dispatcher
from tensor_contracts.training.watch.finding import WatchFinding
from tensor_contracts.training.watch.options import Options, options_of

before_opening: list[Callable[[Watch, Any, list[Any]], None]] = []
"""Each is called with a watch that is about to open, its model and its optimizers."""


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    finite: bool = True,
    batch: bool = True,
    devices: bool = True,
    ignore: str | Iterable[str] = (),
    strict: bool = False,
    defer: bool = False,
) -> Watch:
    """Watch a model in a `with` block, and report a fault by its layer and step.

    It takes a model of PyTorch, Keras or Flax NNX. For a pure step of JAX that is jitted, write
    `step = tc.watch(step)`.

    An operation that fails on its tensors is always explained. A fault that raises nothing, such as
    probabilities given to a loss that wants logits, is a `ContractWarning`.

    Args:
        model: The model, or the jitted step. It needs no contract.
        optimizer: Its optimizer, or a list of them. A fault is then raised before the update.
        finite: Whether to look for NaNs and infinities in outputs and gradients.
        batch: Whether to look for a reshape that cuts samples into several rows.
        devices: Whether to look for a layer whose weights lie on several devices.
        ignore: The names of the checks to leave out, such as "logits" or "mode".
        strict: Whether to raise a `ContractError` in the place of each such warning.
        defer: Whether to read the value clauses of contracts once a step, so that none waits for
            the device. A clause then fails only after the body of its function has run.

    Returns:
        A context manager, or for a step the function to call in its place. Its `findings` lists
        what was found, each with `check`, `layer` and `step`.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> with tc.watch(model):
        ...     model(torch.ones(8, 3))
        Traceback (most recent call last):
        tensor_contracts.ContractError: Contract violated in 0 (Linear) at step 1...
    """
    options = options_of(ignore, strict, defer, finite=finite, batch=batch, devices=devices)
    steps = registry.steps_for(model)
    if steps is None:
        return Watch(model, optimizer, options)
    kind = WatchedStep if steps.is_step(model) else Watch
    return kind(model, optimizer, options.with_only(steps.CHECKS))


class Watch:
    """What `watch` returns. Each time it is opened, it attaches a probe and starts the checks."""

    def __init__(self, model: Any, optimizer: Any, options: Options) -> None:
        self.findings: list[WatchFinding] = []
        several = isinstance(optimizer, (list, tuple))
        self._optimizers = list(optimizer) if several else [] if optimizer is None else [optimizer]
        self._model, self._options = model, options
        self._make_probe = registry.probe_for(model)
        self._make_dispatcher: Callable[..., Dispatcher] = Dispatcher
        self._warned: set[Hashable] = set()  # the places that have been told of
        self._open: Dispatcher | None = None

    @property
    def probe(self) -> Probe | None:
        """The probe, while the watch is open."""
        return None if self._open is None else self._open.probe

    def _go_on_from(self, findings: list[WatchFinding], warned: set[Hashable]) -> None:
        """Share a callback's record, so that a place is told of once in all of its loops."""
        self.findings, self._warned = findings, warned

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("The watch of a model is for a with block. Call the model itself in there.")

    def __enter__(self) -> Watch:
        if self.probe is not None:
            raise RuntimeError("This watch is already open.")
        for tell in before_opening:
            tell(self, self._model, self._optimizers)
        make_probe = functools.partial(self._make_probe, self._model, self._optimizers)
        name = type(self._model).__name__
        opened = self._make_dispatcher(make_probe, name, self._options, self.findings, self._warned)
        probe = opened.probe
        try:
            probe.attach()
        except Unchecked as why:
            probe.detach()
            opened.unchecked(f"anything: {why}")
        except BaseException:
            probe.detach()
            frames.trim_traceback()
            raise
        else:
            self._open = opened
            locators[opened.locate] = None
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        opened, self._open = self._open, None
        if opened is None:
            return
        try:
            if isinstance(error, ContractError):
                user_frames.end_at_the_user(traceback)
            elif opened.active and not (error is not None and is_device_error(error)):
                opened.is_failing = error is not None
                opened.probe.finish(error)
                if error is None:
                    opened.emit(End())
                    opened.probe.values.read()
                else:
                    opened.emit(Abort(error))
        except ContractError as found:
            found.__cause__ = found.__cause__ or error
            frames.trim_traceback()
            raise
        finally:
            self._let_go(opened)

    def _let_go(self, opened: Dispatcher) -> None:
        del locators[opened.locate]
        opened.probe.detach()


class WatchedStep(Watch):
    """What `watch` returns for a compiled step. It is called like that, and has its attributes."""

    def __init__(self, step: Any, optimizer: Any, options: Options) -> None:
        if optimizer is not None:
            raise TypeError("watch takes no optimizer with a step. Write step = tc.watch(step).")
        super().__init__(step, None, options)
        functools.update_wrapper(self, step, updated=())
        make_probe = functools.partial(self._make_probe, step, [])
        name = getattr(step, "__name__", type(step).__name__)
        self._dispatcher = Dispatcher(make_probe, name, options, self.findings, self._warned)
        self._probe = cast(StepProbe, self._dispatcher.probe)
        self._call = self._probe.call
        try:
            self._probe.attach()
        except Unchecked as why:
            self._dispatcher.unchecked(f"anything: {why}")
            self._call = lambda args, kwargs: step(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(args, kwargs)
        except ContractError:
            frames.trim_traceback()
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._probe.attribute(name)

    def __enter__(self) -> Watch:
        raise TypeError("A step is not watched in a with block. Write step = tc.watch(step).")
