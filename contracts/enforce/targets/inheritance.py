"""`inherit=True`: putting the contract of a method on its overrides, as subclasses are defined."""

from __future__ import annotations

import dis
import functools
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.enforce.report.unchecked import warn_not_checked
from tensor_contracts.enforce.targets import borrowed, class_dispatch
from tensor_contracts.enforce.targets.functions import DESCRIPTORS, on_function, without_contracts
from tensor_contracts.enforce.wrapper import own_contract, wrap
from tensor_contracts.spec.errors import SpecError

_WAITING = "__tensor_bequests__"
_EXEMPT = "__tensor_exempt__"


class Legacy(NamedTuple):
    """A contract that every override of the method `name` is put under."""

    name: str
    arguments: ContractArguments  # with the overridden function, unless that names no parameter


def on_method(target: Any, contract_arguments: ContractArguments, replace: bool) -> Any:
    """`target` under a contract that the subclasses of its class inherit."""
    function = _function_in(target)
    checked = on_function(target, contract_arguments, replace=replace)
    path, _, name = str(getattr(function, "__qualname__", "")).rpartition(".")
    legacy = Legacy(name, contract_arguments._replace(overridden=function))
    if (body := _class_body_that_is_running()) is not None:
        body.setdefault(_WAITING, _Bequests()).append((legacy, checked))
    elif isinstance(owner := _resolved(function, path), type) and not inspect.ismethod(target):
        _bequeath(owner, legacy)
    else:
        raise not_a_method(getattr(target, "__qualname__", f"this {type(target).__name__}"))
    return checked


def from_class(cls: type, name: str, contract_arguments: ContractArguments) -> None:
    """Have the subclasses of `cls` inherit the contract that its method `name` was just given."""
    method = class_dispatch.original_method(cls, name)
    function = None if is_a_placeholder(method) else _function_in(method)
    _bequeath(cls, Legacy(name, contract_arguments._replace(overridden=function)))


def note_copy(cls: type, name: str) -> None:
    """`cls` has been given a checked copy of the method `name` that it had from a base.

    That stays a plain function, which costs nothing more, until it stands in a subclass's way.
    """
    _listen(cls).copied[name] = _innermost(cls, name)
    for heir in _subclasses(cls):
        _uncover_overrides(heir)


def is_a_placeholder(method: Any) -> bool:
    """Whether `method` only raises and names no parameter, as the `forward` of `nn.Module`.

    A contract is then about the parameters of each override.
    """
    if not inspect.isfunction(method) or own_contract(method) is not None:
        return False
    code = inspect.unwrap(method).__code__
    takes_anything = code.co_argcount == 1 and code.co_flags & inspect.CO_VARARGS
    returns = any(step.opname.startswith("RETURN") for step in dis.get_instructions(code))
    return bool(takes_anything) and not returns


def revoke(cls: type, name: str) -> None:
    """Take the contracts that `cls` has passed on for its method `name` off its subclasses."""
    ours = [one for one in _held_by(cls) if one.name == name and _is_from(cls, one)]
    for heir in (cls, *_subclasses(cls)) if ours else ():
        held = _held_by(heir)
        if heir is not cls and any(one in held for one in ours):
            class_dispatch.change_method(heir, name, functools.partial(_without, legacies=ours))
        if held:
            _listen(heir).held = tuple(one for one in held if one not in ours)


def exempt(checked: Any) -> None:
    """Have a method whose contract has `replace=True` inherit none."""
    if own_contract(function := _beneath_descriptor(checked)) is not None:
        setattr(function, _EXEMPT, True)


def not_a_method(what: str) -> SpecError:
    return SpecError(
        f"inherit=True is for the overrides of a method, and {what} has none. Put the contract on "
        "a method in the body of its class, or on a class that has forward, call or __call__."
    )


def _class_body_that_is_running() -> dict[str, Any] | None:
    """The namespace of the class statement that has called `tc.contract`, perhaps by a decorator.

    Python tells a function nothing of its class, and an object with a `__set_name__` that stood in
    its place would be hidden by any decorator above it.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            is_a_class = frame.f_locals is not frame.f_globals and "__qualname__" in frame.f_locals
            return frame.f_locals if is_a_class else None
    return None


def _resolved(function: Any, path: str) -> Any:
    try:
        return pkgutil.resolve_name(f"{function.__module__}:{path}")
    except (ImportError, AttributeError, ValueError):
        return None


class _Bequests(list[tuple[Legacy, Any]]):
    """The inherited contracts of a class that is not yet made, each with what it decorated."""

    def __set_name__(self, cls: type, name: str) -> None:
        delattr(cls, name)
        for legacy, checked in self:
            names = [key for key, value in vars(cls).items() if value is checked]
            if not names and legacy.name not in vars(cls):  # a private name is mangled
                names = [key for key in vars(cls) if key.endswith(f"_{legacy.name}")]
            _bequeath(cls, legacy._replace(name=next(iter(names), legacy.name)))


def _bequeath(cls: type, legacy: Legacy) -> None:
    _listen(cls).held = (*_held_by(cls), legacy)
    for heir in _subclasses(cls):
        _take_on(heir)


def _subclasses(cls: type) -> Iterator[type]:
    """All of them, each after its bases."""
    found: dict[type, None] = {}
    waiting = [cls]
    while waiting:
        children: list[type] = type.__subclasses__(waiting.pop())
        new = [one for one in children if one not in found]
        found |= dict.fromkeys(new)
        waiting += new
    return iter(sorted(found, key=lambda one: len(one.__mro__)))


def _listen(cls: Any) -> _SubclassHook:
    if (hook := _hook_of(cls)) is None:
        hook = _SubclassHook(vars(cls).get("__init_subclass__"))
        cls.__init_subclass__ = classmethod(hook)
    return hook


def _held_by(cls: type) -> tuple[Legacy, ...]:
    hook = _hook_of(cls)
    return () if hook is None else hook.held


def _hook_of(cls: type) -> _SubclassHook | None:
    hook = getattr(vars(cls).get("__init_subclass__"), "__func__", None)
    return hook if isinstance(hook, _SubclassHook) else None


class _SubclassHook:
    """The `__init_subclass__` of a class, around its `own`. Pickles by value name this class.

    `held` has the contracts that the class has declared or taken on. As an attribute of the class
    they would be one more member of a `Protocol`. `copied` names the methods that the class has
    only as a checked copy of a base's.
    """

    def __init__(self, own: Any) -> None:
        self.own = own
        self.held: tuple[Legacy, ...] = ()
        self.copied: dict[str, Any] = {}  # by name, the function beneath the copy

    def __call__(self, cls: Any, /, **options: Any) -> None:
        if self.own is not None:
            self.own.__get__(None, cls)(**options)
        else:
            # The class is looked for, since dataclass(slots=True) makes it anew.
            owner: Any = next(one for one in cls.__mro__[1:] if _hook_of(one) is self)
            super(owner, cls).__init_subclass__(**options)
        _take_on(cls)


def _take_on(cls: type) -> None:
    """Put the methods of `cls` under each contract of its bases that they are not yet under."""
    if "__init_subclass__" in vars(cls):  # which may not call that of its base
        _listen(cls)
    _uncover_overrides(cls)
    legacies = [one for base in cls.__mro__[:0:-1] for one in _held_by(base)]
    for legacy in dict.fromkeys(legacies):
        definer = borrowed.definer_of(cls, legacy.name)
        if definer is None or legacy in _held_by(definer):
            continue
        method = class_dispatch.original_method(cls, legacy.name)
        if getattr(_beneath_descriptor(method), _EXEMPT, False) or is_a_placeholder(method):
            continue
        is_a_method = callable(method) and hasattr(type(method), "__get__")
        if not (is_a_method or isinstance(method, DESCRIPTORS)):
            why = f"the inherited contract: the override is a {type(method).__name__}."
            warn_not_checked(f"{cls.__name__}.{legacy.name}", [why])
            continue
        change = functools.partial(on_function, contract_arguments=legacy.arguments, is_method=True)
        class_dispatch.change_method(cls, legacy.name, change)
        if definer is not cls:
            note_copy(cls, legacy.name)
        # The method may be that of a mixin, and so be under the mixin's contracts too.
        taken = [one for one in _held_by(definer) if one.name == legacy.name]
        _listen(cls).held = tuple(dict.fromkeys([*_held_by(cls), *taken, legacy]))


def _uncover_overrides(cls: type) -> None:
    """Have the copies that would hide another method from `cls` become `Borrowed`."""
    hooks = filter(None, map(_hook_of, cls.__mro__))
    for name in {name for hook in hooks for name in hook.copied}:
        copies = [base for base in cls.__mro__ if _has_a_copy(base, name)]

        def after(base: type, owner: type, name: str = name) -> Any:
            later = owner.__mro__[owner.__mro__.index(base) + 1 :]
            return borrowed.written_for((x for x in later if not _has_a_copy(x, name)), name)

        if any(after(base, cls) is not after(base, base) for base in copies):
            for base in copies:
                class_dispatch.change_method(base, name, lambda method: method, after(base, base))


def _has_a_copy(cls: type, name: str) -> bool:
    hook = _hook_of(cls)
    if hook is None or name not in hook.copied or name not in vars(cls):
        return False
    return _innermost(cls, name) is hook.copied[name]  # unless it was assigned since


def _innermost(cls: type, name: str) -> Any:
    method = borrowed.beneath_dispatcher(vars(cls)[name])
    return inspect.unwrap(_function_in(getattr(method, "checked", method)))


def _is_from(cls: type, legacy: Legacy) -> bool:
    return not any(legacy in _held_by(base) for base in cls.__mro__[1:])


def _without(method: Any, legacies: list[Legacy]) -> Any:
    """`method` under its contracts, but for those of `legacies`."""
    contract = own_contract(method)
    if contract is None:
        return method
    inner = _without(contract.function, legacies)
    if any(contract.arguments == legacy.arguments for legacy in legacies):
        return inner
    return method if inner is contract.function else wrap(inner, contract.arguments, True)


def _beneath_descriptor(target: Any) -> Any:
    if isinstance(target, property):
        return target.fget
    if isinstance(target, functools.cached_property):
        return target.func
    return getattr(target, "__func__", target)


def _function_in(target: Any) -> Any:
    """The function whose signature and annotations a contract on `target` is about."""
    function = _beneath_descriptor(target)
    return without_contracts(getattr(function, "python_function", function))
