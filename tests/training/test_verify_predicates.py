"""`verify` makes inputs that satisfy the functions in `require`, or says that it cannot."""

from typing import Annotated

import numpy as np
import pytest

import tensor_contracts as tc
from tests import modes
from tests.enforce.test_predicates import BOXES, corners, same
from tests.expect import violation


def nothing_left_out(verified):
    return verified.tried and not any("Not tried" in x or "not let" in x for x in verified.notes)


@pytest.mark.parametrize("backend", modes.EAGER)
def test_each_function_gets_what_it_needs(backend):
    @tc.contract(
        boxes="float[n 4] in [0, 64]",
        ids="int[b t] in [0, 50)",
        labels="int[b t] in [0, 50)",
        require=[corners, lambda ids, labels: ids == labels],
    )
    def step(boxes, ids, labels):
        return boxes

    assert nothing_left_out(tc.verify(step, backend=backend))


@pytest.mark.parametrize(
    "require",
    [
        lambda a, b: a < b,
        lambda a, b: a > b,
        lambda a, b: (a < 0) & (b > 0),
        lambda a: np.allclose(a, a.T) and np.linalg.eigvalsh(a) > 0,
        lambda a: a == np.tril(a),
        lambda a: np.isclose(a.sum(1), 1),
    ],
)
def test_common_conditions_are_met(require):
    checked = tc.contract("float[n n]", "float[n n]", require=require)(lambda a, b: a)
    assert nothing_left_out(tc.verify(checked, backend="numpy"))


def test_a_spec_has_its_function_and_its_text_met_inside_a_structure():
    counts = []
    boxes = tc.Spec("float[n 4]", require=["n % 4 == 0", "n <= 12", corners])

    @tc.contract(tc.Each({"boxes": boxes, "labels": "int[n] in [1, 5)"}), "float[n 4] finite")
    def step(targets, anchors: Annotated[np.ndarray, BOXES]):
        counts.append(len(targets[0]["boxes"]))

    tc.verify(step, backend="numpy")
    assert max(counts) == 12


def test_it_says_where_it_cannot():
    checked = tc.contract("float[n]", require=lambda boxes: boxes == 42)(same)
    with pytest.raises(ValueError, match=r"cannot make inputs.*<lambda>\(boxes\)"):
        tc.verify(checked, backend="numpy")


def test_a_result_that_breaks_a_function_is_a_failure():
    flip = tc.contract(BOXES, require=lambda returns: corners(returns))(lambda x: x[:, ::-1])
    with violation("return", "require", "verify tried"):
        tc.verify(flip, backend="numpy")


def test_samples_are_compared_on_inputs_that_satisfy_it():
    declare = tc.contract(BOXES, returns="[n 4]")
    assert "are independent" in str(tc.verify(declare(same), backend="numpy", independent="n"))
    with violation("return", "independent"):
        tc.verify(declare(lambda x: x - x.mean(0)), backend="numpy", independent="n")
    constant = tc.contract("[n 4]", returns="[n 4]", require=lambda x: x == 1)(lambda x: x - x[0])
    with pytest.warns(tc.UncheckedWarning, match="independent"):
        tc.verify(constant, backend="numpy", independent="n")
