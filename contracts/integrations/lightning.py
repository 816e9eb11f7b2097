"""`watch` as a Lightning callback."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends.torch.watch import methods
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.integrations.torch_callback import TorchCallback

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Lightning is published under two names, and each wants callbacks of its own class.
    _names = [name for name in ("lightning", "pytorch_lightning") if name in sys.modules]
    _name = (
        _names or ["lightning" if importlib.util.find_spec("lightning") else "pytorch_lightning"]
    )[0]
    Callback = importlib.import_module(_name).Callback

__all__ = ["Watch"]

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class Watch(TorchCallback, Callback):
    """`tc.watch` as a Lightning callback, for `fit`, `validate`, `test` or `predict`.

    Its `findings` lists what was found, each with `check`, `layer` and `step`.

    Args:
        finite: Whether to look for NaNs and infinities in outputs and gradients.
        batch: Whether to look for a reshape that cuts samples into several rows.
        devices: Whether to look for a layer whose weights lie on several devices.
        ignore: The names of the checks to leave out, such as "logits" or "mode".
        strict: Whether to raise a `ContractError` in the place of each warning.
        defer: Whether to read the value clauses of contracts once a step.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(callbacks=[Watch()], logger=False)
    """

    _has_trained = False  # since the watch opened

    def _begin(self, trainer: Any, module: Any) -> None:
        if self._open is not None:
            return
        optimizers = trainer.optimizers if trainer.state.fn == "fit" else None
        self._start(module, optimizers, trainer.global_step // max(len(optimizers or ()), 1))
        self._has_trained = False
        if self._probe is not None:
            self._probe.passes_through = methods.is_redirected
            # On the strategy, since the module is pickled and copied with its attributes.
            for name in _STEPS:
                step = getattr(trainer.strategy, name)
                setattr(trainer.strategy, name, _Step(self._run_step, name, step))

    def _run_step(self, name: str, step: Callable[[], Any]) -> Any:
        """Run `training_step` or one of its like, with the code between the layers observed."""
        probe = self._probe
        if probe is None or not probe.listener.active:
            return step()
        if name == "training_step" and not self._has_trained:
            self._has_trained = True
            probe.inspector.begin()
        probe.inspector.resume()
        try:
            return step()
        except Exception as error:
            try:
                methods.explain(error, probe)
            except ContractError:
                frames.trim_traceback()
                raise
            raise

    def _close(self, trainer: Any, error: BaseException | None = None) -> None:
        for name in _STEPS:
            if isinstance(step := vars(trainer.strategy).get(name), _Step):
                step.remove_from(trainer.strategy)
        self._end(error)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer, pl_module)

    on_train_start = on_validation_start = on_test_start = on_predict_start = on_sanity_check_start

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._probe is not None:
            self._probe.note_loss(loss)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(trainer, exception)


class _Step:
    """Stands in front of one of a strategy's methods, and has `around` run it."""

    def __init__(self, around: Callable[..., Any], name: str, method: Callable[..., Any]) -> None:
        self._around, self._name, self._method = around, name, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._name, functools.partial(self._method, *args, **kwargs))

    def remove_from(self, strategy: Any) -> None:
        delattr(strategy, self._name)
        if getattr(strategy, self._name) != self._method:  # another's stood there before
            setattr(strategy, self._name, self._method)
