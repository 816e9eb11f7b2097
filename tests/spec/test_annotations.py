"""Specs are found wherever an annotation can hold them."""

# ruff: noqa: UP006, UP007, UP045

import asyncio
import collections
import dataclasses
import pickle
import sys
import typing
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, Optional, TypedDict, Union

import numpy as np
import numpy.typing as npt
import pytest
from jaxtyping import Float, Int

import tensor_contracts as tc
from tests.expect import violation

Vector = Float[np.ndarray, "n"]
T = typing.TypeVar("T")


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def taking(hint, default=...):
    """A function of `x`, and of a vector that binds `n`."""

    def function(first: Vector, x):
        return x

    function.__annotations__["x"] = hint
    function.__defaults__ = None if default is ... else (default,)
    return tc.contract(function)


class Pair(NamedTuple):
    name: str
    value: Vector


class Sample(TypedDict):
    value: Vector


class Extra(Sample, total=False):
    weight: Vector


@dataclasses.dataclass
class Batch:
    images: Float[np.ndarray, "n d"]
    labels: Int[np.ndarray, "n"]
    weights: Vector = None


@dataclasses.dataclass
class Box(Generic[T]):
    held: T


@dataclasses.dataclass
class Node:
    value: Float[np.ndarray, "2"]
    children: "list[Node]"


Nest = Union[Vector, list["Nest"]]
GOOD, BAD = ones(2), ones(3)
INSIDE = {
    "string": (Annotated[np.ndarray, "float[n]"], GOOD, BAD, "x"),
    "string on Any": (Annotated[Any, "a note", " [n]"], GOOD, BAD, "x"),
    "string on NDArray": (Annotated[npt.NDArray[np.float32], "Float32 [n]"], GOOD, BAD, "x"),
    "string on Optional": (Annotated[np.ndarray | None, "[n]"], None, BAD, "x"),
    "Spec": (Annotated[list, tc.Each("[n]")], [GOOD], [GOOD, BAD], "x[1]"),
    "unhashable extra": (Annotated[np.ndarray, {"unit": "m"}, "[n]"], GOOD, BAD, "x"),
    "Optional": (Optional[Vector], None, BAD, "x"),
    "union with a class": (Vector | str, "mean", BAD, "x"),
    "union with a literal": (Union[Vector, Literal["mean"]], "mean", 3, "x"),
    "union with a list": (Vector | list[int], [1], BAD, "x"),
    "union with a callable": (Vector | Callable[[], int], int, BAD, "x"),
    "list": (typing.List[Vector], [GOOD, GOOD], [GOOD, BAD], "x[1]"),
    "Sequence": (Sequence[Vector], (GOOD,), (BAD,), "x[0]"),
    "Iterable": (Iterable[Vector], [GOOD], [BAD], "x[0]"),
    "deque": (collections.deque[Vector], collections.deque(), collections.deque([BAD]), "x[0]"),
    "tuple": (tuple[int, Vector], (0, GOOD), (0, BAD), "x[1]"),
    "tuple's length": (tuple[int, Vector], (0, GOOD), (GOOD,), "x"),
    "long tuple": (tuple[Vector, ...], (), (GOOD, BAD), "x[1]"),
    "Mapping": (Mapping[str, list[Vector]], {"a": [GOOD]}, {"a": [BAD]}, "x['a'][0]"),
    "named tuple": (Pair, Pair("a", GOOD), Pair("a", BAD), "x[1]"),
    "typed dict": (Sample, {"value": GOOD, "id": 1}, {"value": BAD}, "x['value']"),
    "missing key": (Extra, {"value": GOOD}, {"weight": GOOD}, "x['value']"),
    "optional key": (Extra, {"value": GOOD}, {"value": GOOD, "weight": BAD}, "x['weight']"),
    "generic dataclass": (Box[Vector], Box(GOOD), Box(ones(2, 2)), "x.held"),
    "recursive dataclass": (
        Node,
        Node(GOOD, [Node(GOOD, [])]),
        Node(GOOD, [Node(BAD, [])]),
        "x.children[0].value",
    ),
    "recursive alias": (Nest, [GOOD, [[GOOD]]], [GOOD, [[BAD]]], "x[1][0][0]"),
    "type variable": (typing.TypeVar("V", bound=Vector), GOOD, BAD, "x"),
    "NewType": (NewType("Logits", Vector), GOOD, BAD, "x"),
    "quoted": (list["Vector"], [GOOD], [BAD], "x[0]"),
}


@pytest.mark.parametrize(("hint", "good", "bad", "path"), INSIDE.values(), ids=INSIDE)
def test_spec_is_found(hint, good, bad, path):
    function = taking(hint)
    assert function(GOOD, good) is function(GOOD, good) is good
    with violation(path):
        function(GOOD, bad)


def test_names_of_a_dataclass_belong_to_each_instance():
    function = taking(list[Batch])
    function(GOOD, [Batch(ones(n, 4), ones(n, dtype="int64")) for n in (3, 5)])
    with violation("x[0].labels", "shape"):
        function(GOOD, [Batch(ones(3, 4), ones(5, dtype="int64"))])


@pytest.mark.parametrize("spec", ["[...] @cpu finite", " [ ... ]  finite", "float32[_] finite"])
@pytest.mark.parametrize("base", [Vector, Vector | None, Vector | Int[np.ndarray, "n"]])
def test_our_clauses_add_to_theirs(base, spec):
    function = taking(Annotated[base, tc.Spec(spec)])
    function(GOOD, GOOD)
    with violation("x", "shape"):
        function(GOOD, BAD)
    with violation("x", "value"):
        function(GOOD, GOOD * np.nan)


def test_clause_may_use_a_name_that_jaxtyping_binds():
    function = taking(Annotated[Int[np.ndarray, "b"], "[...] in [0, n)"])
    function(GOOD, np.array([0, 1, 1]))
    with violation("x", "value"):
        function(GOOD, np.array([2]))


def test_specs_given_to_the_decorator_share_names_with_annotations():
    @tc.contract(y="[n]", require="n % 2 == 0")
    def function(x: Vector, y, *rest: Vector, **named: Vector): ...

    function(GOOD, GOOD, GOOD, z=GOOD)
    for path, args, named in [
        ("y", (GOOD, BAD), {}),
        ("rest[0]", (GOOD, GOOD, BAD), {}),
        ("named['z']", (GOOD, GOOD), {"z": BAD}),
        ("require", (BAD, BAD), {}),
    ]:
        with pytest.raises(tc.ContractError) as caught:
            function(*args, **named)
        assert [one.path for one in caught.value.violations] == [path]


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[np.ndarray, "the weights"],
        Annotated[float, "[m/s]"],
        Annotated[np.ndarray, "velocity [m/s]"],
        "a free remark",
        Literal["float[n]"],
        Callable[[Batch], None],
        type[Batch],
    ],
    ids=str,
)
def test_other_annotations_are_left_alone(hint):
    assert taking(hint)(GOOD, "anything") == "anything"


def test_annotated_function_runs_the_very_code_of_one_declared_with_strings():
    def theirs(x: Vector, y: Vector | None = None) -> Float[np.ndarray, "2*n"]:
        return np.tile(x, 2)

    def strings(x, y=None):
        return np.tile(x, 2)

    twins = tc.contract(theirs), tc.contract("float[n]", "float[n]", returns="float[2*n]")(strings)
    at_first = twins[0].__code__.co_code
    for function in twins:
        function(GOOD, GOOD)
    assert twins[0].__code__.co_code == twins[1].__code__.co_code != at_first


class Rows:
    def __len__(self):
        return 2

    def __getitem__(self, index) -> tuple[Vector | float, Iterable[Vector]]:
        return [(1.0, [GOOD]), ("a", [])][index]


def test_dataset_with_a_spec_from_its_annotation_pickles():
    rows = pickle.loads(pickle.dumps(tc.dataset(Rows())))
    assert rows[0][0] == 1.0
    with pytest.raises(tc.ContractError, match="is a str"):
        rows[1]


def test_mistyped_spec_is_refused_when_declared():
    with pytest.raises(tc.SpecError, match="Did you mean float32"):
        taking(Annotated[np.ndarray, "flaot32[n]"])


def test_contract_with_no_spec_in_its_annotations_is_refused():
    with pytest.raises(tc.SpecError, match="declares nothing"):

        @tc.contract
        def function(x: np.ndarray, scale: float) -> np.ndarray: ...


@pytest.mark.parametrize(
    ("hint", "value", "why"),
    [
        (Callable[[Vector], int], len, "cannot reach what is inside Callable"),
        (Iterator[Vector], iter([]), "cannot reach what is inside Iterator"),
        (Iterable[Vector], iter([]), "not those of an iterator"),
        (Float, BAD, "Float lacks an array type and a shape"),
        (Union[Vector, Any], BAD, "any value fits"),
        (Annotated[list, "float[n]"], [], r"Write tc.Spec\('float\[n\]'\)"),
        (Nest, [[[[[[[[[[[[[[BAD]]]]]]]]]]]]]], "deeper in a recursive type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_form_that_cannot_be_checked_warns_once_and_costs_no_other(hint, value, why):
    function = taking(hint)
    with pytest.warns(tc.UncheckedWarning, match=why):
        function(GOOD, value)
    function(GOOD, value)
    with violation("first", "rank"):
        function(ones(2, 2), value)


def test_iterator_is_not_used_up():
    with pytest.warns(tc.UncheckedWarning):
        assert len(list(taking(Iterable[Vector])(GOOD, iter([GOOD, GOOD])))) == 2


@pytest.mark.parametrize("default", [object(), 0.0, False, (), "zeros", dataclasses.MISSING, ...])
def test_default_that_stands_for_no_tensor_passes(default):
    @tc.contract
    def function(first: Vector, x: Vector = default):
        return x

    assert function(GOOD) is function(GOOD) is default
    with violation("x", "shape"):
        function(GOOD, BAD)
    with violation("x"):
        function(GOOD, [1.0, 2.0])


def test_number_as_default_does_not_lift_a_value_clause():
    function = taking(Annotated[Any, "float[] in [0, 1]"], default=0.5)
    assert function(GOOD) == function(GOOD) == 0.5
    with violation("x", "value"):
        function(GOOD, 2.0)


def test_operator_may_decline():
    class Scale:
        @tc.contract
        def __mul__(self, other) -> Vector:
            return other if isinstance(other, np.ndarray) else NotImplemented

    assert Scale() * GOOD is GOOD
    assert Scale().__mul__("a") is NotImplemented
    with violation("return", "rank"):
        Scale() * ones(2, 2)


def test_each_yielded_item_is_checked():
    @tc.contract
    def rows(x: Vector, *items) -> Iterator[Vector]:
        yield from items

    @tc.contract
    async def later(x: Vector, item) -> AsyncIterator[Vector]:
        yield item

    async def collect(item):
        return [one async for one in later(GOOD, item)]

    assert len(list(rows(GOOD, GOOD, GOOD))) == 2
    assert len(asyncio.run(collect(GOOD))) == 1
    with violation("return", "shape"):
        list(rows(GOOD, GOOD, BAD))
    with violation("return", "shape"):
        asyncio.run(collect(BAD))


def test_type_alias_with_parameters():
    make = getattr(typing, "TypeAliasType", None)
    if sys.version_info < (3, 12):
        from typing_extensions import TypeAliasType as make
    function = taking(make("Two", tuple[T, T], type_params=(T,))[make("Row", Vector)])
    function(GOOD, (GOOD, GOOD))
    with violation("x[1]", "shape"):
        function(GOOD, (GOOD, BAD))


@pytest.mark.parametrize("types", [False, True])
def test_spec_may_be_the_whole_annotation(types):
    row = tc.Spec("float[3]")

    @tc.contract(types=types)
    def count(first: row, rest: list[row], more: tc.Each(row) = ()):
        return 1 + len(rest) + len(more)

    good, bad = np.ones(3), np.ones(4)
    assert count(good, [good], [good]) == 3
    for path, args in (
        ("first", (bad, [])),
        ("rest[0]", (good, [bad])),
        ("more[0]", (good, [], [bad])),
    ):
        with violation(path, "shape"):
            count(*args)
