"""Value clauses, on every backend and in every mode."""

import numpy as np
import pytest

import tensor_contracts as tc
from tests.expect import violation

NAN, INF = float("nan"), float("inf")

# The spec; its dtype; values that pass; values that fail.
CLAUSES = {
    "nan": ("[...] finite", "float32", [3e38, 3e38], [1, NAN]),
    "infinity": ("[...] finite", "float16", [6e4, 6e4], [1, -INF]),
    "closed": ("[n] in [0, 0.1]", "float32", [0, 0.1], [0, 0.1001]),
    "open": ("[n] in (0, 1)", "float32", [1e-9, 0.5], [0, 0.5]),
    "nan lies in none": ("[n] in [-inf, inf]", "float32", [-INF, INF], [0, NAN]),
    "size bound": ("[n] in [0, n)", "int32", [0, 2, 1], [0, 3, 1]),
    "ignore label": ("[n] in [0, n) or -100", "int32", [0, -100, 2], [0, -1, 2]),
    "flags": ("[n] in 0 or 1", "float32", [0, 1], [0, 0.5]),
    "past the dtype": ("[n] in [1, 300)", "uint8", [1, 255], [0, 255]),
    "past a narrow float": ("[n] in [0, 1e6]", "float16", [0, 65504], [0, INF]),
    "bool": ("[n] in 1", "bool", [True, True], [True, False]),
    "sums": (
        "[b t] sums to 1 over t",
        "float32",
        [[0.1, 0.9], [0.3, 0.7]],
        [[0.1, 0.3], [0.9, 0.7]],
    ),
    "either": ("[n] in [0, 1] | [n] in [5, 6]", "float32", [5, 6], [0, 6]),
}


@pytest.mark.filterwarnings("ignore:A dtype is too narrow")
@pytest.mark.parametrize(("spec", "dtype", "good", "bad"), CLAUSES.values(), ids=CLAUSES)
def test_value_clause(mode, spec, dtype, good, bad):
    function = tc.contract(spec)(lambda x: x)
    if not mode.checks_values:
        with pytest.warns(tc.UncheckedWarning, match="XLA"):
            mode.run(function, mode.tensor(of=good, dtype=dtype))
        return
    result = mode.run(function, mode.tensor(of=good, dtype=dtype))
    np.testing.assert_array_equal(np.asarray(result), np.asarray(good, dtype))
    with violation("x", kind="value"):
        mode.run(function, mode.tensor(of=bad, dtype=dtype))


def test_empty_tensor_has_no_bad_value(eager):
    function = tc.contract("[...] finite in [0, 1]")(lambda x: 1)
    assert function(eager(0, 3)) == function(eager(0, 3)) == 1


def test_result_is_checked_too(eager):
    divide = tc.contract(returns="[] finite")(lambda x, by: x * by)
    divide(eager(), 1.0)
    with violation("return", kind="value", says="NaN"):
        divide(eager(), NAN)


def test_bound_that_only_the_result_binds(eager):
    function = tc.contract("[b] in [0, c)", returns="[b c]")(lambda labels: eager(2, 3))
    for _ in range(2):
        function(eager(of=[0, 2]))
    with violation("labels", kind="value"):
        function(eager(of=[0, 3]))


def test_bounds_are_read_from_arguments(eager):
    function = tc.contract(x="[...] in [-{limit}, {limit}]")(lambda x, limit: x)
    function(eager(2), 1.5)
    function(eager(2), 1)
    with violation("x", kind="value", says="0.5"):
        function(eager(2), 0.5)


def test_integer_bounds_are_exact_at_the_ends_of_int64():
    top = 2**63 - 1
    tc.check(np.array([top - 1]), f"[1] in [0, {top})")
    with violation("value", kind="value"):
        tc.check(np.array([top]), f"[1] in [0, {top})")


@pytest.mark.parametrize("array", [np.array(["a"]), np.array([1j]), np.array([None])])
def test_values_with_no_order_get_a_verdict(array):
    with violation("value", kind="value"):
        tc.check(array, "[1] in [0, 1]")


def test_masked_elements_are_not_values():
    tc.check(np.ma.masked_invalid([1.0, NAN]), "[2] finite")
    with violation("value", kind="value"):
        tc.check(np.ma.array([1.0, NAN]), "[2] finite")


def test_python_numbers_have_values():
    function = tc.contract("float[] in [0, 1]")(lambda p: p)
    assert function(0.5) == function(0.5) == 0.5
    with violation("p", kind="value"):
        function(1.5)
