"""The layers of a PyTorch model, for `tc.record`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tensor_contracts.backends.protocols.recording import Around
from tensor_contracts.backends.torch.watch import internals
from tensor_contracts.backends.tracing import machinery


def is_model(value: Any) -> bool:
    return isinstance(value, nn.Module)


def entry_of(layer: nn.Module) -> Callable[..., Any]:
    return type(layer).forward


@contextlib.contextmanager
def intercepted(model: nn.Module, around: Around) -> Iterator[None]:
    internals.names()  # which says so if this release cannot be intercepted
    # Where a wrapper and the module in it have one name, the inner one comes later and is kept.
    by_name = {internals.plain_name(name): module for name, module in model.named_modules()}
    names = {id(module): name for name, module in by_name.items()}

    @machinery
    def route(module: nn.Module) -> Callable[..., Any] | None:
        name = names.get(id(module))
        if name is None or internals.in_compiled_function():
            return None
        run = internals.diverted_after(route, module)
        return lambda *args, **kwargs: around(name, module, run, args, kwargs)

    internals.divert_calls(route)
    try:
        yield
    finally:
        internals.restore_calls(route)
