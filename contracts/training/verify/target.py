"""Finding the contract of what `verify` is given, its framework, and the state within its reach."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import types
import typing
from collections.abc import Collection, Iterator
from typing import Any

from tensor_contracts.backends import module_attributes, registry
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.verify import DryRun
from tensor_contracts.backends.registry import dry_run_named, dry_run_of
from tensor_contracts.enforce import decorator
from tensor_contracts.enforce.call.parameters import MANY_KEYWORDS, MANY_POSITIONS, ONLY_POSITION
from tensor_contracts.enforce.targets.instances import entry_method, entry_of
from tensor_contracts.enforce.wrapper import Contract, contract_of
from tensor_contracts.spec import nodes
from tensor_contracts.spec.annotations import records
from tensor_contracts.spec.errors import did_you_mean
from tensor_contracts.training.verify.implied import implied_contract

_MAX_WRAPPERS = 16
_MAX_REACH = 3  # references from the target to a model
_MAX_ITEMS = 64


class Target:
    """The function or model to verify, with its contract and the state that it can reach.

    `fixed` has the arguments that it already has: `self`, and those of a partial. Where a model
    only implies its contract, `sizes` has those of the `wanted` names that it fixes.
    """

    def __init__(self, target: Any, wanted: Collection[str] = ()) -> None:
        if isinstance(target, type):
            raise TypeError(
                f"verify takes a model, not its class. Did you mean {target.__name__}()?"
            )
        args: tuple[Any, ...] = ()
        keywords: dict[str, Any] = {}
        while isinstance(target, functools.partial):
            args, keywords = (*target.args, *args), {**target.keywords, **keywords}
            target = target.func
        self.callable = target
        self.contract, self.owner, self.sizes = _contract_and_owner(target, wanted)
        self.declaration, self.parameters = self.contract.declaration, self.contract.parameters
        self._own = list(self.parameters.slots)[:1] if self.owner is not None else []
        owner = [self.owner] if self._own else []
        self.fixed = self.parameters.signature.bind_partial(*owner, *args, **keywords).arguments
        self.nodes = {k: v for k, v in self.declaration.nodes.items() if k not in self.fixed}
        self.reached = _reach([self.owner, self.contract.function, *self.fixed.values()])
        self.holders = [
            (s, one) for one in self.reached if (s := dry_run_of(one)) and s.holds_state(one)
        ]

    @property
    def state(self) -> list[Any]:
        """The objects that must be left as they were, with all that they hold."""
        dry_run = dry_run_of(self.callable)
        # A wrapper that distributes a model keeps part of its state outside Python.
        is_wrapper = dry_run is not None and dry_run.beneath(self.callable) is not None
        generators = [one for one in self.reached if isinstance(one, random.Random)]
        holders = [holder for _, holder in self.holders]
        outermost = [] if is_wrapper else [self.callable]
        return [*outermost, self.owner, *self.fixed.values(), *holders, *generators]

    @property
    def training_keywords(self) -> dict[str, Any]:
        """What makes a call of the target one of training, unless the caller has settled that."""
        dry_run = dry_run_of(self.callable)
        settled = "training" in (*self.fixed, *self.nodes)
        return {} if dry_run is None or settled else dry_run.training_keywords(self.callable)

    @property
    def has_a_training_mode(self) -> bool:
        """Whether `verify` can have the target run as it does in training."""
        return bool(self.training_keywords) or any(s.has_a_mode(one) for s, one in self.holders)

    @property
    def is_side_method(self) -> bool:
        """Whether the target is a method of a model, and not the one that does all of its work."""
        entry = entry_method(type(self.owner)) if self.owner is not None else None
        return entry is not None and getattr(self.callable, "__name__", entry) not in (
            entry,
            "__call__",
        )

    def is_required(self, name: str) -> bool:
        many = self.parameters.slots[name].kind in (MANY_POSITIONS, MANY_KEYWORDS)
        return not many and self.parameters.defaults[name] is inspect.Parameter.empty

    @functools.cached_property
    def hints(self) -> dict[str, list[Any]]:
        """By parameter, every class that its annotation mentions."""
        function = self.contract.function
        try:
            hints = typing.get_type_hints(function)
        except Exception:
            hints = {k: p.annotation for k, p in self.parameters.signature.parameters.items()}
        return {name: list(_classes_in(hint, set())) for name, hint in hints.items()}

    def dry_run(self, backend: str | None) -> DryRun:
        """The framework to make tensors in."""
        asked = None if backend is None else _framework_named(backend)
        specs = [node for root in self.nodes.values() for node in nodes.descendants(root)]
        specs += nodes.descendants(self.declaration.returns)
        by_type = (dry_run_of(one) for one in (self.owner, self.callable))
        annotated = [cls for classes in self.hints.values() for cls in classes]
        evidence = (
            [dry_run.name for dry_run in by_type if dry_run is not None],
            [asked] if asked else [],
            [one.framework for one in specs if isinstance(one, nodes.TensorSpec) and one.framework],
            _frameworks(getattr(cls, "array_type", cls).__module__ for cls in annotated),
            [dry_run.name for dry_run, _ in self.holders],
            _frameworks(map(_home, self.reached)),
        )
        for found in evidence:
            # Code for any framework may use NumPy on the side.
            names = {dry_run_named(name).name for name in found}
            names = names - {registry.NUMPY.name} or names
            if len(names) == 1:
                return dry_run_named(names.pop())
        raise ValueError(
            f"verify cannot tell which framework {self.declaration.title} is for. "
            "Give it backend='torch', 'tensorflow', 'jax' or 'numpy'."
        )

    def fresh(self) -> tuple[Any, Any]:
        """What to call, and its owner: a copy, if a call would fix the shapes of its weights."""
        dry_run = dry_run_of(self.owner)
        twin = None
        if (
            dry_run is not None
            and dry_run.holds_state(self.owner)
            and dry_run.is_unbuilt(self.owner)
        ):
            try:
                twin = dry_run.twin(self.owner)
            except Exception as error:  # the original is tried then, and put back afterwards
                if is_device_error(error):
                    raise
        if twin is None:
            return self.callable, self.owner
        if self.callable is not self.owner and hasattr(self.callable, "__self__"):
            return getattr(twin, self.callable.__name__), twin
        if contract_on(entry_of(twin)) is None:
            twin = decorator.apply(twin, self.contract.arguments)
        return twin, twin

    def spelled(self, made: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call as one would write it. Keras takes only tensors by position."""
        args: list[Any] = []
        given, kwargs = {**self.fixed, **made}, {}
        slots = [slot for slot in self.parameters.slots.values() if slot.name not in self._own]
        filled = [
            s.position
            for s in slots
            if s.kind in (ONLY_POSITION, MANY_POSITIONS) and s.name in given
        ]
        by_position = True
        for name, kind, position in slots:
            value = given.get(name, self.parameters.defaults[name])
            plain = name not in given or value is None or isinstance(value, (int, float, str))
            by_position = by_position and kind <= MANY_POSITIONS and not (plain and args)
            if kind == MANY_POSITIONS:
                args += given.get(name, ())
            elif kind == MANY_KEYWORDS:
                kwargs.update(given.get(name, {}))
            elif position <= max(filled, default=-1) or (by_position and name in given):
                args.append(value)
            elif name in given:
                kwargs[name] = value
            else:
                by_position = False
        return tuple(args), kwargs


def contract_on(function: Any) -> Contract | None:
    for _ in range(_MAX_WRAPPERS):
        if function is None or contract_of(function) is not None:
            break
        function = _inside(function)
    return contract_of(function)


def _inside(wrapper: Any) -> Any:
    """The function beneath a decorator, or beneath `tf.function`."""
    return getattr(wrapper, "python_function", None) or getattr(wrapper, "__wrapped__", None)


def _contract_and_owner(
    target: Any, wanted: Collection[str]
) -> tuple[Contract, Any, dict[str, int]]:
    layer = target
    for _ in range(_MAX_WRAPPERS):
        dry_run = dry_run_of(layer)
        is_model = not inspect.isroutine(layer) and _inside(layer) is None
        if is_model and (entry := entry_of(layer)) is not None:
            inner = dry_run.beneath(layer) if dry_run else None
            if inner is not None:
                layer = inner
                continue
            if (contract := contract_on(entry)) is not None:
                return contract, layer if _takes_self(entry, contract) else None, {}
        if (contract := contract_on(layer)) is not None:
            return contract, _bound_to(layer, contract), {}
        layer = _inside(layer)
        if layer is None:
            break
    if (implied := implied_contract(target, wanted)) is not None:
        return implied[0], target, implied[1]
    name = getattr(target, "__qualname__", type(target).__name__)
    raise TypeError(f"{name} has no contract to make inputs from. Put @tc.contract on it.")


def _takes_self(method: Any, contract: Contract) -> bool:
    return inspect.ismethod(method) or next(iter(contract.parameters.slots), "") == "self"


def _bound_to(function: Any, contract: Contract) -> Any:
    """The `self` of a method, which may lie beneath `tf.function` or `jax.jit`."""
    for _ in range(_MAX_WRAPPERS):
        if function is None or function is contract.wrapper:
            break
        if inspect.ismethod(function):
            return module_attributes.instance_of(function)
        function = _inside(function)
    return None


def _framework_named(backend: Any) -> str:
    frameworks = registry.frameworks_with("dry_run")
    names = {
        word: one.name
        for one in frameworks
        for word in (one.name, *one.prefixes, *one.other_names)
        if "." not in word
    }
    word = str(getattr(backend, "__name__", backend)).strip().lower()
    if word not in names:
        advice = did_you_mean(word, names)
        known = ", ".join(one.name for one in frameworks)
        raise ValueError(f"backend is one of {known}, not {backend!r}.{advice}")
    return names[word]


def _home(value: Any) -> str:
    """The module that `value` is, or comes from."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    own = inspect.isroutine(value) or isinstance(value, type)
    return str(getattr(value if own else type(value), "__module__", ""))


def _frameworks(modules: Any) -> list[str]:
    packages = (str(module).partition(".")[0].removesuffix("lib") for module in modules)
    known = {one.name for one in registry.frameworks_with("dry_run")}
    return [package for package in packages if package in known]


def _classes_in(hint: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(hint, type) and id(hint) not in seen:
        seen.add(id(hint))
        yield hint
        if records.kind_of(hint):
            with contextlib.suppress(Exception):
                for inner in typing.get_type_hints(hint).values():
                    yield from _classes_in(inner, seen)
    for inner in typing.get_args(hint):
        yield from _classes_in(inner, seen)


def _reach(roots: list[Any]) -> list[Any]:
    """What the target refers to, by attributes, closures and globals. A model hides its parts."""
    found: dict[int, Any] = {}
    for depth in range(_MAX_REACH + 1):
        new = {id(one): one for one in roots if id(one) not in found and one is not None}
        found |= new
        roots = [part for one in new.values() if depth < _MAX_REACH for part in _references(one)]
    return list(found.values())


def _references(value: Any) -> list[Any]:
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        value = inspect.unwrap(value)
        if not isinstance(value, types.FunctionType):
            return [value]
        if _frameworks([value.__module__]) or str(value.__module__).startswith("tensor_contracts"):
            return []
        found = [*(value.__defaults__ or ())]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # one that is not yet assigned
                found.append(cell.cell_contents)
        return found + [value.__globals__.get(name) for name in _names_in(value.__code__)]
    if type(value) in (list, tuple, dict):
        items = list(value.values() if isinstance(value, dict) else value)
        return items if len(items) <= _MAX_ITEMS else []
    if isinstance(value, (type, types.ModuleType)):
        return []
    dry_run = dry_run_of(value)
    own = list(getattr(value, "__dict__", {}).values())
    return [] if dry_run is not None and dry_run.holds_state(value) else own[:_MAX_ITEMS]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
