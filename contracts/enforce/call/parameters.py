"""A function's parameters, and where each one's value is in a call."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from tensor_contracts.backends.tracing import Sourceless
from tensor_contracts.spec.errors import SpecError

MISSING: Any = inspect.Parameter.empty
ONLY_POSITION, EITHER, MANY_POSITIONS, ONLY_KEYWORD, MANY_KEYWORDS = range(5)


class Slot(NamedTuple):
    name: str
    kind: int
    position: int


class Parameters(Sourceless):  # type: ignore[misc]
    """`exact` is whether a wrapper can have this very signature, and pass every argument on.

    It cannot over another decorator, which may care how it is called, or what was left out.

    `written` are those of the signature. `slots` has also the names in `passed_on`, which a
    contract uses for values that arrive through `*args` or `**kwargs`. `aliases` has, for a name
    that an inherited contract reads, the parameter that the override has in its place.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self.signature = inspect.signature(function)
        except (TypeError, ValueError) as error:
            raise SpecError(f"{function!r} has no signature. Wrap it in a function.") from error
        self.function, found = function, self.signature.parameters
        self.slots = {name: Slot(name, int(p.kind), i) for i, (name, p) in enumerate(found.items())}
        self.written = tuple(self.slots.values())
        self.rest = next((s.name for s in self.written if s.kind == MANY_KEYWORDS), None)
        self.passed_on: tuple[str, ...] = ()
        self.aliases: dict[str, str] = {}
        self.defaults = {name: p.default for name, p in found.items()}
        self.keywords = tuple(
            s.name for s in self.slots.values() if s.kind in (EITHER, ONLY_KEYWORD)
        )
        self.exact = (
            isinstance(function, types.FunctionType)
            and not {"__wrapped__", "__signature__"} & function.__dict__.keys()
            and not any(name.startswith("_tc") for name in found)
        )

    def add_keyword(self, name: str, position: int | None = None, default: Any = None) -> None:
        """Take `name` for a parameter of `**kwargs`. With a `position`, also of `*args`."""
        kind, position = (ONLY_KEYWORD, len(self.slots)) if position is None else (EITHER, position)
        self.slots[name], self.defaults[name] = Slot(name, kind, position), default
        self.keywords, self.passed_on = (*self.keywords, name), (*self.passed_on, name)

    def pick(
        self, slot: tuple[str, int, int], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The value of one parameter, or `MISSING`. `torch.compile` traces this."""
        name, kind, position = slot
        if kind == MANY_POSITIONS:
            return args[position:]
        if kind == MANY_KEYWORDS:
            return {key: value for key, value in kwargs.items() if key not in self.keywords}
        if kind != ONLY_KEYWORD and position < len(args):
            return args[position]
        return kwargs[name] if kind != ONLY_POSITION and name in kwargs else self.defaults[name]

    def accepts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.exact:
            return True  # the wrapper's own signature took them
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def replace(
        self, values: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call with `values` in place of those parameters' own."""
        positional, named = list(args), dict(kwargs)
        for name, value in values.items():
            _, kind, position = self.slots[name]
            if kind == MANY_POSITIONS:
                positional[position:] = value
            elif kind == MANY_KEYWORDS:
                named.update(value)
            elif kind != ONLY_KEYWORD and position < len(args):
                positional[position] = value
            elif kind != ONLY_POSITION:
                named[name] = value
        return tuple(positional), named
