"""`watch` as a callback of the `Trainer` of Hugging Face Transformers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from tensor_contracts.integrations.torch_callback import TorchCallback

__all__ = ["Watch"]


class Watch(TorchCallback, TrainerCallback):
    """`tc.watch` as a callback of the `Trainer`, for `train`, `evaluate` or `predict`.

    Its `findings` lists what was found, each with `check`, `layer` and `step`.

    Args:
        finite: Whether to look for NaNs and infinities in outputs and gradients.
        batch: Whether to look for a reshape that cuts samples into several rows.
        devices: Whether to look for a layer whose weights lie on several devices.
        ignore: The names of the checks to leave out, such as "logits" or "mode".
        strict: Whether to raise a `ContractError` in the place of each warning.
        defer: Whether to read the value clauses of contracts once a step.

    Example:
        >>> callbacks = [Watch(ignore="mode")]  # for Trainer(model, args, callbacks=callbacks)
        >>> callbacks[0].findings
        []
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end(_Restarted())  # as after running out of memory, with a smaller batch
        self._start(kwargs["model"], kwargs["optimizer"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()


class _Restarted(BaseException):
    """Stands for an error that the `Trainer` has caught."""


def _watching(method: Callable[..., Any], opens: bool) -> Callable[..., Any]:
    """`method`, with the watch of a trainer that has one closed at its end, however it ends."""

    @functools.wraps(method)
    def watched(trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        callbacks = trainer.callback_handler.callbacks
        callback = next((one for one in callbacks if isinstance(one, Watch)), None)
        if callback is None or callback._open is not None:  # training is evaluating
            return method(trainer, *args, **kwargs)
        if opens:
            callback._start(trainer.model, None, 0)
        try:
            result = method(trainer, *args, **kwargs)
        except BaseException as error:
            callback._end(error)
            raise
        callback._end()
        return result

    return watched


# No callback is told of an error, nor that an evaluation begins. Other trainers run as before.
for _name, _opens in {"train": False, "evaluation_loop": True}.items():
    setattr(Trainer, _name, _watching(getattr(Trainer, _name), _opens))
