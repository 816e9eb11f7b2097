"""Annotations that are kept as text. One that does not resolve costs no other, and is told of."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypedDict

import numpy as np
import pytest
from jaxtyping import Float

import tensor_contracts as tc
from tests.expect import violation

if TYPE_CHECKING:
    from pathlib import Path

    from jaxtyping import Int
    from somewhere import Image
    from torch import Tensor

GOOD, BAD = np.ones(2), np.ones(3)


@tc.contract
def early(x: Float[np.ndarray, "n"], y: Later) -> Annotated[np.ndarray, "[n] finite"]:
    return x + y


class Model:
    Row = Float[np.ndarray, "2"]

    @tc.contract
    @functools.cache  # noqa: B019
    def row(self, n: int) -> Row:
        return np.ones(n)

    @tc.contract
    def same(self, x: Row) -> Model:
        return self


Later = Float[np.ndarray, "n"]


@dataclasses.dataclass
class Data:
    value: Float[np.ndarray, "2"]
    mask: Int[np.ndarray, "2"] = None


class Row(NamedTuple):
    value: Later


class Entry(TypedDict):
    value: Later


def test_name_defined_further_down_resolves_at_the_first_call():
    early(GOOD, GOOD)
    with violation("y", "shape"):
        early(GOOD, BAD)
    with violation("return", "value"):
        early(GOOD, GOOD * np.inf)


def test_names_of_the_class_resolve_also_through_a_decorator():
    Model().same(Model().row(2))
    with violation("return", "shape"):
        Model().row(3)
    with violation("x", "shape"):
        Model().same(BAD)


def test_fields_of_records_resolve():
    @tc.contract
    def function(row: Row, entry: Entry): ...

    function(Row(GOOD), {"value": GOOD})
    with violation("entry['value']", "shape"):
        function(Row(GOOD), {"value": BAD})


def unresolved():
    Local = Float[np.ndarray, "n"]

    def alias(x: Later, y: Local): ...
    def library(x: Later, y: Int[np.ndarray, "n"]): ...
    def array_type(x: Later, y: Float[Tensor, "n"]): ...
    def imported(x: Later, y: list[Image]): ...
    def attribute(x: Later, y: np.nothing): ...
    def malformed(x: Later, y: Float[np.ndarray, "a, b"]): ...

    return {
        "Local": alias,
        "'Int'": library,
        "'Tensor'": array_type,
        "'Image'": imported,
        "nothing": attribute,
        "commas": malformed,
    }


@pytest.mark.parametrize("specs", [{}, {"returns": "None"}], ids=["bare", "with specs"])
@pytest.mark.parametrize(("cause", "function"), unresolved().items())
def test_unresolved_name_costs_one_annotation_and_one_warning(cause, function, specs):
    checked = tc.contract(**specs)(function)
    with pytest.warns(tc.UncheckedWarning, match=f"the annotation of y: .*{cause}") as caught:
        checked(GOOD, None)
    assert [warning.filename for warning in caught] == [__file__]
    checked(GOOD, None)
    with violation("x", "rank"):
        checked(np.ones((2, 2)), None)


def test_unresolved_field_costs_no_other_field():
    @tc.contract
    def function(data: Data): ...

    with pytest.warns(tc.UncheckedWarning, match="'Int'"):
        function(Data(GOOD))
    with violation("data.value", "shape"):
        function(Data(BAD))


def test_size_that_only_the_unresolved_annotation_binds_is_passed_over():
    @tc.contract
    def function(x: Int[np.ndarray, "n"]) -> Float[np.ndarray, "n*n"]:
        return BAD

    with pytest.warns(tc.UncheckedWarning):
        assert function(GOOD) is BAD


def test_beside_given_specs_a_name_that_holds_none_is_no_cause_for_a_warning():
    class Settings:
        pass

    def function(x: Tensor, log: Path | None = None, settings: Settings = None) -> Tensor:
        return x

    assert tc.contract(x="[2]")(function)(GOOD) is GOOD
    with pytest.warns(tc.UncheckedWarning, match="'Tensor'"):
        tc.contract(function)(GOOD)
