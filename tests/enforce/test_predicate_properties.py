"""With predicates, the fast path, the matcher and a graph give the verdict of the naive oracle."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_contracts as tc
from tests import modes
from tests.enforce import oracle
from tests.enforce.test_properties import passes

# Each is written for every framework, and as the oracle reads it: on a flat list of numbers.
CONDITIONS = [
    (None, lambda numbers: True),
    (lambda x: x == x, lambda numbers: all(n == n for n in numbers)),
    (lambda x: x != x * 0 + 1, lambda numbers: 1 not in numbers),
    (lambda x: [x == x, x == x * x], lambda numbers: set(numbers) <= {0, 1}),
]
VALUES = st.lists(st.sampled_from([0, 0, 1, 1, 2, np.nan]), min_size=1, max_size=2)


@st.composite
def cases(draw):
    """Two arguments and a result, each with alternatives that have a condition, and some calls."""
    shapes = [("a",), ("b",), ("a", "b")]
    option = st.sampled_from([oracle.Option("", axes, False, ()) for axes in shapes])
    choice = st.tuples(option, st.sampled_from(CONDITIONS))
    specs = [draw(st.lists(choice, min_size=1, max_size=most)) for most in (2, 1, 1)]
    calls = []
    for _ in range(3):
        sizes = {name: draw(st.integers(0, 3)) for name in "ab"}
        shapes = [[sizes[axis] for axis in draw(st.sampled_from(one))[0].axes] for one in specs]
        shapes[1][0] += draw(st.integers(0, 7)) == 0
        arrays = [np.resize(np.array(draw(VALUES), "float32"), shape) for shape in shapes]
        calls.append((*arrays, np.zeros(tuple(sizes.values()), "float32")))
    return specs, draw(st.sampled_from(CONDITIONS)), draw(st.booleans()), calls


def contracted(specs, condition, of_the_result):
    x, y, result = ([tc.Spec(str(one), require=test) for one, (test, _) in spec] for spec in specs)
    test = condition[0]
    require = test and ((lambda returns: test(returns)) if of_the_result else (lambda y: test(y)))
    declare = tc.contract(x[0] | x[-1], y=y[0], sizes="[a b]", returns=result[0], require=require)
    return declare(lambda x, out, sizes, **kwargs: out)


def expected(specs, condition, of_the_result, call):
    numbers = [array.ravel().tolist() for array in call]
    left = [
        [option for option, (_, holds) in spec if holds(own)]
        for spec, own in zip(specs, numbers, strict=False)
    ]
    return condition[1](numbers[1 + of_the_result]) and oracle.passes(
        [*left, [oracle.ANCHOR]], call
    )


def with_y_by_keyword(function):
    return lambda x, y, out, sizes: function(x, out, sizes, y=y)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@settings(max_examples=settings.default.max_examples // 3)
@given(cases())
def test_fast_path_and_matcher_agree_with_the_oracle(framework, case):
    *contract, calls = case
    learning = with_y_by_keyword(contracted(*contract))
    for call in calls * 2:
        args, verdict = list(map(modes.MODES[framework].convert, call)), expected(*contract, call)
        assert passes(with_y_by_keyword(contracted(*contract)), args) == verdict
        assert passes(learning, args) == verdict


@settings(max_examples=settings.default.max_examples // 12)
@given(cases(), st.booleans())
def test_graph_with_sizes_hidden_agrees_with_the_oracle(case, hide_ranks):
    (x, *others), *rest, calls = case
    contract = [[x[:1], *others], *rest]
    for call in calls[:2]:
        signature = [tf.TensorSpec(None if hide_ranks else [None] * one.ndim) for one in call]
        traced = tf.function(with_y_by_keyword(contracted(*contract)), signature, autograph=False)
        assert passes(traced, call) == expected(*contract, call)
