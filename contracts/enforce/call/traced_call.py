"""A call, or a `tc.check`, while Dynamo traces it.

Traced code does no more than copy the declared parts of each value into nested tuples, which
puts the right guards on them. The matcher then runs on that copy as ordinary Python.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol

from tensor_contracts.backends import containers, registry
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.call import eager_call, traced_predicates
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.call.parameters import MISSING
from tensor_contracts.enforce.call.verdict import Verdict
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.errors import UncheckedWarning
from tensor_contracts.enforce.match import container_access, reads
from tensor_contracts.enforce.settings import settings
from tensor_contracts.enforce.value_checker import checker_for
from tensor_contracts.spec.conditions import ABSENCE, TRUTH
from tensor_contracts.spec.sizes import Read
from tensor_contracts.spec.structures import Written

# Looked up on import, which Dynamo runs as ordinary Python. It could not trace the lookup.
_tracer = registry.tracer()


class Traceable(Protocol):
    """What a traced call needs of the contract that Dynamo reaches through the wrapper."""

    declared: DeclaredFunction

    def freeze(self) -> None:
        """Stop swapping the wrapper's code."""


def enter(contract: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> eager_call.Passage:
    if not _tracer.AVAILABLE:
        _warn_unavailable()
        return _Untouched(contract.declared.body, args, kwargs)
    slots, forms, paths, returns, has_predicates = _tracer.at_trace_time(_plan, contract)
    if _is_off():
        return _Untouched(contract.declared.body, args, kwargs)
    arguments = {slot[0]: contract.declared.parameters.pick(slot, args, kwargs) for slot in slots}
    if any([value is MISSING for value in arguments.values()]):  # noqa: C419
        return _Untouched(contract.declared.body, args, kwargs)
    copies = [_copy(arguments[name], (form,)) for name, form in forms]
    found = [_read(arguments[root], use, steps) for use, root, steps in paths]
    verdict = _tracer.at_trace_time(_judge, contract, copies, found)
    call = _Traced(contract.declared.body, args, kwargs, verdict, returns)
    if has_predicates:
        call.functions, call.arguments = contract.declared.predicates, arguments
        traced_predicates.answer(verdict, call.functions, arguments, False)
    return call


def check(
    value: Any, form: Written, name: str, sizes: dict[str, Any], shared: bool
) -> dict[str, Any]:
    """Check `value`. If the sizes are `shared` with later checks, gives those newly bound."""
    if not _tracer.AVAILABLE:
        _warn_unavailable()
        return {}
    if _is_off() and not shared:
        return {}
    functions, form = traced_predicates.take_functions(form)
    paths, flags = _tracer.at_trace_time(_plan_check, form, list(sizes), shared)
    found = [_read(sizes[root], use, steps) for use, root, steps in paths]
    given = [(key, None if key in flags else size) for key, size in sizes.items()]
    copy = _copy(value, (form,))
    verdict, bound = _tracer.at_trace_time(_judge_check, form, copy, name, given, shared, found)
    if verdict is not None:
        traced_predicates.answer(verdict, functions, {name: value}, True)
    return {
        key: tuple([_tracer.compute_size(one) for one in made])
        if many
        else _tracer.compute_size(made)
        for key, many, made in bound
    }


class _Untouched(eager_call.Passage):
    def each(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        for item in generator:
            yield self.item(item)


class _Traced(_Untouched):
    def __init__(
        self, body: Any, args: Any, kwargs: Any, verdict: Verdict, returns: Written
    ) -> None:
        self.body, self.args, self.kwargs = body, args, kwargs
        self.verdict, self.returns = verdict, returns
        self.functions: tuple[Any, ...] = ()  # of the predicates
        self.arguments: dict[str, Any] = {}

    def leave(self, result: Any) -> Any:
        return self._judged(result, False)

    def item(self, item: Any) -> Any:
        return self._judged(item, True)

    def _judged(self, result: Any, is_item: bool) -> Any:
        _tracer.at_trace_time(_judge_result, self.verdict, _copy(result, (self.returns,)), is_item)
        if len(self.functions):
            values = {**self.arguments, "return": result}
            traced_predicates.answer(self.verdict, self.functions, values, True)
        return result


def _is_off() -> bool:
    """Also guards the graph on the settings that the matcher is about to read."""
    return settings.for_graphs.startswith("off")


def _copy(value: Any, forms: tuple[Written, ...]) -> Any:
    """As much of `value` as any of `forms` asks about. Touching more would guard on more."""
    forms = _flat(forms)
    if not forms:
        return None
    if _tracer.is_plain(value):
        return value
    tagged = [f for f in forms if not isinstance(f, str) and f[0] not in ("instance", "unchecked")]
    each = tuple([form[1] for form in tagged if form[0] == "each"])
    each += tuple([form for form in tagged if form[0] in ("tree", "leaves")])
    items = [form[1:] for form in tagged if form[0] == "items"]
    fields = [field for form in tagged if form[0] == "fields" for field in form[1:]]
    if isinstance(value, Mapping):
        keys = list(value.keys()) if each else [key for key, _ in fields if key in value]
        return ("mapping", [(key, _copy(value[key], each + _under(key, fields))) for key in keys])
    is_sequence = isinstance(value, (tuple, list, deque))
    if (each and container_access.is_collection(value)) or (items and is_sequence):
        listed = value if isinstance(value, (tuple, list)) else list(value)
        parts = []
        for i in range(len(listed)):
            asked = _flat(each + tuple([one[i] for one in items if i < len(one)]))
            # Older releases guard on an item that is so much as passed to a function.
            parts.append(_copy(listed[i], asked) if asked else None)
        return ("tuple" if isinstance(value, tuple) else "list", parts)
    is_sentinel = type(value) is object  # of which Dynamo cannot ask for an attribute
    deep = tuple([form for form in tagged if form[0] == "leaves"])
    if deep and (parts := _tracer.at_trace_time(_fields_of, type(value))) is not None:
        copies = [
            (name, _copy(getattr(value, name, None), deep + _under(name, fields)))
            for name in parts or list(value.__dict__)
        ]
        return ("object", type(value), copies)
    if (
        not (len(tagged) > len(deep) or is_sentinel)
        and hasattr(value, "shape")
        and hasattr(value, "dtype")
    ):
        return (
            "object",
            type(value),
            [("shape", ("tuple", tuple(value.shape))), ("dtype", str(value.dtype))],
        )
    if type(value) in (tuple, list):
        return ("tuple" if isinstance(value, tuple) else "list", [None] * len(value))
    names = [key for key, _ in fields if isinstance(key, str)]
    return (
        "object",
        type(value),
        [(n, _copy(getattr(value, n, None), _under(n, fields))) for n in names],
    )


def _flat(forms: tuple[Written, ...]) -> tuple[Written, ...]:
    flat: tuple[Written, ...] = ()
    for form in forms:
        if isinstance(form, str):
            flat += () if form == "..." else (form,)
        elif form[0] in ("tree", "leaves"):
            flat += (form, *_flat(form[1:2]))
        elif form[0] == "require":
            flat += (("instance",),)  # a predicate is not called on None, so that much is asked
        else:
            flat += _flat(form[1:]) if form[0] in ("either", "both", "own") else (form,)
    return flat


def _under(key: Any, fields: list[Any]) -> tuple[Written, ...]:
    return tuple([form for name, form in fields if name == key])


def _is_a_tensor(value: Any) -> bool:
    # Dynamo cannot ask a symbolic number for an attribute.
    is_a_number = isinstance(value, (int, float))
    return not is_a_number and _tracer.is_plain(value) and hasattr(value, "shape")


def _read(value: Any, use: str, steps: tuple[Any, ...]) -> Any:
    try:
        for step in steps:
            value = reads.follow(value, step)
    except (AttributeError, IndexError, KeyError, TypeError):
        return ("unreadable",)
    if use == ABSENCE:
        return None if value is None else True
    if use == TRUTH and not _is_a_tensor(value):
        return True if value else False  # noqa: SIM210 (Dynamo cannot call bool on all it can test)
    if use == "sizes" and isinstance(value, (tuple, list)):
        return ("tuple", tuple(value))
    anchor = _tracer.anchor(value, use) if use in ("dtype", "device") else None
    if anchor is not None:
        return ("module", value, anchor)
    return value if isinstance(value, str) else _copy(value, ("[...]",))


# The rest runs as ordinary Python.


class _Object(types.SimpleNamespace):
    """Stands for an object of the class `__stands_for__`, which is not among its attributes."""

    __slots__ = ("__stands_for__",)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__stands_for__


def _fields_of(cls: type) -> tuple[str, ...] | None:
    """The declared attributes of a class whose instances hold leaves; `None` for any other."""
    kind = containers.kind_of_type(cls)
    has_parts = kind == "record" or (kind == "object" and not issubclass(cls, Callable))  # type: ignore[arg-type]
    names = sum(containers.declared_attributes(cls), ())
    return tuple(dict.fromkeys(names)) if has_parts and (names or cls.__dictoffset__) else None


def _restore(copy: Any) -> Any:
    if not isinstance(copy, tuple):
        return copy
    tag = copy[0]
    if tag == "unreadable":
        return reads.Unreadable("the arguments have no such attribute or item")
    if tag == "module":
        return reads.TracedModule(*copy[1:])
    if tag == "mapping":
        return {key: _restore(item) for key, item in copy[1]}
    if tag == "object":
        made = _Object(**{key: _restore(item) for key, item in copy[2]})
        made.__stands_for__ = copy[1]
        return made
    return (tuple if tag == "tuple" else list)(map(_restore, copy[1]))


def _plan(contract: Traceable) -> tuple[Any, ...]:
    contract.freeze()
    declaration = contract.declared.declaration
    forms = list(declaration.forms.items())
    aliases = contract.declared.parameters.aliases
    paths = [(use, aliases.get(root, root), steps) for use, root, steps in declaration.reads]
    needed, has_predicates = contract.declared.needed, bool(declaration.predicates)
    return needed, forms, paths, declaration.returns_form, has_predicates


def _as_reads(declaration: Declaration, found: tuple[Any, ...]) -> dict[Read, Any]:
    pairs = zip(declaration.reads, found, strict=True)
    return {read: reads.as_read(read, _restore(copy)) for read, copy in pairs}


def _judge(contract: Traceable, copies: tuple[Any, ...], found: tuple[Any, ...]) -> Verdict:
    declaration = contract.declared.declaration
    verdict = Verdict(declaration, _as_reads(declaration, found), True)
    named = zip(declaration.nodes.items(), copies, strict=True)
    values = [(name, node, _restore(copy)) for (name, node), copy in named]
    verdict.judge(values, last=False, calls=declaration.before_the_body)
    return verdict


def _judge_result(verdict: Verdict, copy: Any, is_item: bool) -> None:
    (eager_call.judge_item if is_item else eager_call.judge_result)(verdict, _restore(copy))


def _plan_check(form: Written, given: tuple[str, ...], shared: bool) -> tuple[Any, ...]:
    checker = checker_for(form, given, shared)
    return checker.declaration.reads, [key for key in given if not checker.is_a_size(key)]


def _judge_check(
    form: Written,
    copy: Any,
    name: str,
    given: tuple[Any, ...],
    shared: bool,
    found: tuple[Any, ...],
) -> Any:
    sizes = dict(given)
    checker = checker_for(form, tuple(sizes), shared)
    read = _as_reads(checker.declaration, found)
    verdict = Verdict(checker.declaration, read, True, lambda: "tc.check, in compiled code")
    _, bound = checker.judge(
        _restore(copy), sizes, name, verdict.title, learn=False, verdict=verdict
    )
    return verdict if verdict.unanswered else None, [
        (key, True, list(map(_tracer.recipe_of_size, size)))
        if isinstance(size, tuple)
        else (key, False, _tracer.recipe_of_size(size))
        for key, size in bound.items()
        if shared
    ]


def _warn_unavailable() -> bool:
    why = "Not checked under torch.compile: torch._dynamo.comptime has changed in this release."
    frames.warn(UncheckedWarning(why))
    return True


_warn_unavailable._dynamo_marked_constant = True  # type: ignore[attr-defined]
