"""Standing between layers and their callers, for frameworks that have no hooks.

The patch is on the class, so that a layer saves and copies as it is.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensor_contracts.backends import tracing
from tensor_contracts.backends.protocols.recording import Around

_Listener = tuple[Callable[[Any], str | None], Around]
_listeners: dict[tuple[type, str], list[_Listener]] = {}


@contextlib.contextmanager
def patched(
    classes: Iterable[type], method: str, name_of: Callable[[Any], str | None], around: Around
) -> Iterator[None]:
    """Send the calls of `method` through `around`, for each instance that `name_of` knows."""
    owners = {_owner(cls, method) for cls in classes if callable(getattr(cls, method, None))}
    listener = (name_of, around)
    for owner in owners:
        if not _listeners.setdefault((owner, method), []):
            _patch(owner, method)
        _listeners[owner, method].append(listener)
    try:
        yield
    finally:
        for owner in owners:
            _listeners[owner, method].remove(listener)
            current = vars(owner)[method]
            if not _listeners[owner, method] and _is_patch(current):
                setattr(owner, method, current.__wrapped__)


def _owner(cls: type, method: str) -> type:
    return next((base for base in cls.__mro__ if method in vars(base)), cls)


def _first_patched(cls: type, method: str) -> type | None:
    return next((base for base in cls.__mro__ if _listeners.get((base, method))), None)


def _is_patch(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _patch(owner: type, method: str) -> None:
    original = vars(owner)[method]

    @functools.wraps(original)
    def patch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = original.__get__(self, type(self))
        # A subclass that has a patch too has reported this call, and has come here by super().
        if not tracing.compiling() and _first_patched(type(self), method) is owner:
            for name_of, around in _listeners[owner, method]:
                if (name := name_of(self)) is not None:
                    run = functools.partial(_go_around, around, name, self, run)
        return run(*args, **kwargs)

    setattr(owner, method, patch)


def _go_around(
    around: Around, name: str, layer: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return around(name, layer, run, args, kwargs)
