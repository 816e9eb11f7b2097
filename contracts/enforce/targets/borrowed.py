"""A contract on a method that a class has from a base, without changing which method runs.

A checked copy of that method on the class would hide an override that comes between the two in the
method resolution order of some subclass. Once there is such a subclass, the copy is used only where
Python would have found the method that it was made from.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable
from typing import Any

DISPATCH_MARK = "__tensor_dispatch__"


class Borrowed:
    """Stands for the method `name` of a base. `checked` is that `source` under contracts."""

    def __init__(self, name: str, source: Any, checked: Any) -> None:
        self.name, self.source, self.checked = name, source, checked

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        owner = owner if instance is None else type(instance)
        method = self.method_for(owner)
        if isinstance(method, types.FunctionType):  # which Dynamo can bind only this way
            return method if instance is None else method.__get__(instance)
        bind = getattr(type(method), "__get__", None)
        return method if bind is None else bind(method, instance, owner)

    def method_for(self, owner: type) -> Any:
        """What instances of `owner` get here: `checked`, or else what comes next for them."""
        later: list[Any] = []
        for base in owner.__mro__:
            if self.name in base.__dict__:
                entry = base.__dict__[self.name]
                later = [] if beneath_dispatcher(entry) is self else [*later, entry]
        return self.checked if not later or written_among(later) is self.source else later[0]


class _BorrowedProperty(Borrowed):
    def __set__(self, instance: Any, value: Any) -> None:
        method = self.method_for(type(instance))
        if hasattr(type(method), "__set__"):
            method.__set__(instance, value)
        else:
            vars(instance)[self.name] = value

    def __delete__(self, instance: Any) -> None:
        self.method_for(type(instance)).__delete__(instance)


def borrow(name: str, source: Any, checked: Any) -> Borrowed:
    """A `Borrowed` that can be assigned to if `source` can."""
    kind = _BorrowedProperty if inspect.isdatadescriptor(source) else Borrowed
    return kind(name, source, checked)


def beneath_dispatcher(method: Any) -> Any:
    """`method`, as it would be if no instance had a contract."""
    # functools.wraps copies the mark to other functions, so it names the one that it is for.
    mark = getattr(method, DISPATCH_MARK, None)
    return mark[1] if mark is not None and mark[0] is method else method


def written_among(entries: Iterable[Any]) -> Any:
    """Of what classes hold under one name, the first that is not borrowed; else `None`."""
    for entry in entries:
        if not isinstance(beneath_dispatcher(entry), Borrowed):
            return beneath_dispatcher(entry)
    return None


def written_for(classes: Iterable[type], name: str) -> Any:
    """The method `name` that the first of these classes to have one of its own has."""
    return written_among(vars(one)[name] for one in classes if name in vars(one))


def definer_of(cls: type, name: str) -> type | None:
    """The class whose method `name`, or whose checked copy of it, instances of `cls` get."""
    written = written_for(cls.__mro__, name)
    for base in (one for one in cls.__mro__ if name in vars(one)):
        entry = beneath_dispatcher(vars(base)[name])
        if not isinstance(entry, Borrowed) or entry.source is written:
            return base
    return None
