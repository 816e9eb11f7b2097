"""`Spec` and `Each`, and the plain form that every spec is kept in.

A spec's written form is a string, or a tuple that opens with a tag:

    ("items", a, b)   ("fields", (key, a), ...)   ("each", a, length)   ("either", a, b)
    ("both", a, b)    ("own", a)                  ("instance", cls)     ("tree", a, structure)
    ("unchecked", why)                      ("leaves", a, length)
    ("require", text or predicate, ...), which is the second part of a "both"

It is hashable, it pickles, and `torch.compile` takes it as a constant.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from tensor_contracts.spec import nodes
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.expressions import MAX_NESTING, parse_requirement, parse_size
from tensor_contracts.spec.nodes import Node
from tensor_contracts.spec.parser import parse
from tensor_contracts.spec.predicates import (
    Predicate,
    RequireLike,
    Requirements,
    predicates_in,
    requirements_of_a_value,
    with_predicates,
)

Written: TypeAlias = str | tuple[Any, ...]
SpecLike: TypeAlias = "str | Spec | Sequence[Any] | Mapping[Any, Any] | EllipsisType | None"


class Spec:
    """A spec that is parsed once, to be used in several places or as an annotation.

    `|` joins specs into one that takes any of them.

    Args:
        spec: Text such as "float[b d]", or a tuple, list or dict of specs.
        require: A comparison of the spec's sizes, or a function of the value, or a list of them.
            A function gives a truth value, or a tensor of them that must all hold.

    Example:
        >>> LABELS = tc.Spec("int[b]") | "float[b c]" | None
        >>> tc.check(np.zeros((2, 5)), LABELS).shape
        (2, 5)
        >>> BOXES = tc.Spec("float[n 4]", require=lambda boxes: boxes[:, 2:] > boxes[:, :2])
        >>> tc.check(np.array([[5.0, 5, 2, 2]]), BOXES)
        Traceback (most recent call last):
        tensor_contracts.ContractError: ...it gives False at [0, 0]...
    """

    __module__ = "tensor_contracts"

    def __init__(self, spec: SpecLike, *, require: RequireLike = None) -> None:
        self._written = requiring(written(spec), requirements_of_a_value(require))
        _validate(self._written)

    def __or__(self, other: SpecLike) -> Spec:
        return spec_of(any_of(self._written, written(other)))

    def __ror__(self, other: SpecLike) -> Spec:
        return spec_of(any_of(written(other), self._written))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and node_of(self._written) == node_of(other._written)

    def __hash__(self) -> int:
        return hash(node_of(self._written))

    def __repr__(self) -> str:
        return _as_spec(self._written)


class Each(Spec):
    """A spec for every element of a sequence, or every value of a mapping.

    Args:
        spec: What each element must be. A name with `?` may have another size in each.
        length: The number of elements: a number, or a size such as "n".
        deep: Whether the elements are the leaves of any nest of containers, or of a pytree.

    Example:
        >>> boxes = [np.zeros((2, 4)), np.zeros((5, 4))]
        >>> len(tc.check(boxes, tc.Each("float[?n 4]", length=2)))
        2
        >>> weights = {"dense": {"kernel": np.ones((3, 2)), "bias": np.ones(2)}}
        >>> tc.check(weights, tc.Each("float[...] finite", deep=True)) is weights
        True
    """

    __module__ = "tensor_contracts"

    def __init__(
        self, spec: SpecLike, length: str | int | None = None, *, deep: bool = False
    ) -> None:
        if type(deep) is not bool:
            raise SpecError(f"deep is True or False, not {deep!r}.")
        if length is not None and type(length) not in (str, int):
            raise SpecError(f"The length of an Each is a size, such as 3 or 'n', not {length!r}.")
        self._written = ("leaves" if deep else "each", written(spec, 1), length)
        _validate(self._written)


def written(spec: object, depth: int = 0) -> Written:
    """The written form of anything that stands for a spec. `torch.compile` traces this."""
    if isinstance(spec, str):
        return spec
    if isinstance(spec, Spec):
        return spec._written
    if spec is None:
        return "None"
    if spec is ...:
        return "..."
    if depth >= MAX_NESTING:
        raise _too_deep()
    if isinstance(spec, (tuple, list)):
        return ("items", *[written(item, depth + 1) for item in spec])
    if isinstance(spec, Mapping):
        return ("fields", *[(key, written(item, depth + 1)) for key, item in spec.items()])
    raise SpecError(
        "A spec is a string such as 'float[b c]', a tuple, list or dict of specs, tc.Each, "
        f"tc.Spec, None or ..., not {type(spec).__name__}."
    )


def spec_of(form: Written) -> Spec:
    """The `Spec` with that written form."""
    spec = Spec("...")
    spec._written = form
    _validate(form)
    return spec


def any_of(*forms: Written) -> Written:
    """The written form that takes any one of `forms`."""
    options: list[Written] = []
    for form in forms:
        options += form[1:] if not isinstance(form, str) and form[0] == "either" else [form]
    return options[0] if len(options) == 1 else ("either", *options)


def requiring(form: Written, requirements: Requirements) -> Written:
    """The written form of what fits `form` and meets `requirements`."""
    return ("both", form, ("require", *requirements)) if requirements else form


def without_requirements(form: Written) -> Written:
    """`form`, without what `requiring` has added to it."""
    return without_requirements(form[1]) if _is_requiring(form) else form


def _is_requiring(form: Written) -> bool:
    return not isinstance(form, str) and form[0] == "both" and form[-1][0] == "require"


def node_of(form: Written) -> Node:
    """The parsed tree of a written form."""
    return parse(form) if isinstance(form, str) else _structure(form, 0)


def _validate(form: Written) -> None:
    # Dynamo cannot take a predicate for a constant, and there is nothing in one to parse.
    comparisons = ["0 == 0" for _ in predicates_in(form)]
    _parses(with_predicates(form, comparisons) if comparisons else form)


def _parses(form: Written) -> bool:
    return node_of(form) is not None


# A Spec made in compiled code is then parsed as ordinary Python, not traced.
_parses._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _too_deep() -> SpecError:
    return SpecError(f"A spec is nested at most {MAX_NESTING} deep.")


@functools.lru_cache(maxsize=1024)
def _structure(form: Written, depth: int) -> Node:
    if isinstance(form, str):
        return parse(form)
    tag, *parts = form
    if tag in ("items", "fields", "each", "leaves"):
        depth += 1
    if depth > MAX_NESTING:
        raise _too_deep()
    if tag == "instance":
        return nodes.Instance(parts[0])
    if tag == "require":
        texts = (one for one in parts if isinstance(one, str))
        comparisons = tuple((text, one) for text in texts for one in parse_requirement(text))
        return nodes.Required(comparisons, tuple(x for x in parts if isinstance(x, Predicate)))
    if tag == "unchecked":
        return nodes.Unread(parts[0])
    if tag == "tree":
        return nodes.Tree(_structure(parts[0], depth), parts[1])
    if tag == "fields":
        return nodes.Fields(tuple((key, _structure(part, depth)) for key, part in parts))
    if tag in ("each", "leaves"):
        free = str(parts[1]).strip().lower() in ("none", "_", "-1")
        kind = nodes.Each if tag == "each" else nodes.Leaves
        return kind(_structure(parts[0], depth), None if free else parse_size(str(parts[1])))
    inner = tuple(_structure(part, depth) for part in parts)
    if tag == "either":
        return nodes.either(*inner)
    if tag == "own":
        return nodes.Own(inner[0])
    return nodes.Items(inner) if tag == "items" else nodes.Both(inner)


def _as_spec(form: Written) -> str:
    is_spec = not isinstance(form, str) and form[0] in ("each", "leaves", "either")
    return as_code(form) if is_spec or _is_requiring(form) else f"tc.Spec({as_code(form)})"


def as_code(form: Written) -> str:
    """A written form as the user would write it in a contract."""
    if isinstance(form, str):
        return form if form in ("None", "...") else repr(form)
    tag, *parts = form
    if tag == "items":
        comma = "," if len(parts) == 1 else ""
        return f"({', '.join(map(as_code, parts))}{comma})"
    if tag == "fields":
        return "{" + ", ".join(f"{key!r}: {as_code(part)}" for key, part in parts) + "}"
    if tag in ("each", "leaves"):
        length = "" if parts[1] is None else f", length={parts[1]!r}"
        return f"tc.Each({as_code(parts[0])}{length}{', deep=True' * (tag == 'leaves')})"
    if tag == "either":
        return " | ".join([_as_spec(parts[0]), *map(as_code, parts[1:])])
    if _is_requiring(form) and len(parts) == 2:
        asked = [repr(one) if isinstance(one, str) else one.name for one in parts[1][1:]]
        require = asked[0] if len(asked) == 1 else f"[{', '.join(asked)}]"
        return f"tc.Spec({as_code(parts[0])}, require={require})"
    return repr(nodes.show(node_of(form)))  # only annotations make the other forms
