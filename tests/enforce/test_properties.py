"""The fast path, the matcher, a naive oracle and a TensorFlow graph give one verdict."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_contracts as tc
from tests import modes
from tests.enforce import oracle, sequences
from tests.expect import python

pytestmark = pytest.mark.filterwarnings("ignore:A dtype is too narrow")


def contracted(specs):
    x, y, result = (" | ".join(map(str, spec)) for spec in specs)
    return tc.contract(x, y, ..., str(oracle.ANCHOR), returns=result)(lambda x, y, out, sizes: out)


def passes(function, args):
    try:
        function(*args)
    except (tc.ContractError, tf.errors.InvalidArgumentError) as error:
        assert "Contract violated" in str(error)
        return False
    return True


def expected(specs, call):
    return oracle.passes([*specs, [oracle.ANCHOR]], call)


@pytest.mark.parametrize("framework", modes.EAGER)
@given(oracle.cases())
def test_fast_path_and_matcher_agree_with_the_oracle(framework, case):
    specs, calls = case
    learning = contracted(specs)
    verdicts = [expected(specs, call) for call in calls]
    for call, verdict in zip(calls * 2, verdicts * 2, strict=True):
        args = [modes.MODES[framework].convert(array) for array in call]
        assert passes(contracted(specs), args) == verdict  # a first call asks the matcher
        assert passes(learning, args) == verdict


@settings(max_examples=settings.default.max_examples // 2)
@given(oracle.cases(), st.lists(st.sampled_from(["rank", "sizes", "some"]), min_size=4, max_size=4))
def test_graph_with_sizes_hidden_agrees_with_the_oracle(case, hidden):
    specs, calls = case

    def signature(array, what):
        shape = [None if what == "sizes" or i % 2 else size for i, size in enumerate(array.shape)]
        return tf.TensorSpec(None if what == "rank" else shape, array.dtype)

    for call in calls[:2]:
        traced = tf.function(contracted(specs), list(map(signature, call, hidden)), autograph=False)
        assert passes(traced, call) == expected(specs, call)


SOLVABLE = ["a", "b", "#a", "#b", "_", "2", "2*a", "a+1", "4-b"]


@given(
    st.lists(
        st.tuples(st.sampled_from(SOLVABLE), st.sampled_from(oracle.SIZES)), min_size=4, max_size=4
    )
)
def test_names_are_solved_for_in_any_order(pairs):
    specs = [[oracle.Option("", (axis,), False, ())] for axis, _ in pairs]
    arrays = [np.ones(size) for _, size in pairs]
    function = tc.contract(*(str(spec[0]) for spec in specs))(lambda p, q, r, s: None)
    if passes(function, [np.ones(2)] * 4):
        assert oracle.passes(specs, [np.ones(2)] * 4)
    assert passes(function, arrays) == passes(function, arrays) == oracle.passes(specs, arrays)


@pytest.mark.parametrize(
    ("devices", "place", "traits"),
    [
        (["cpu:0"], sequences.on_numpy, ["contiguous"]),
        (["cpu:0", "meta"], sequences.on_torch, ["contiguous", "requires_grad", "detached"]),
    ],
    ids=["numpy", "torch"],
)
@settings(max_examples=settings.default.max_examples // 2)
@given(seed=st.integers(0, 2**32))
def test_verdict_does_not_depend_on_earlier_calls(devices, place, traits, seed):
    sequences.check_calls(seed, devices, place, traits)
    sequences.check_sizes(seed, devices, place)


def test_verdict_on_several_jax_devices_does_not_depend_on_earlier_calls():
    program = """
    import sys
    from tests.enforce import sequences

    for seed in range(int(sys.argv[1])):
        sequences.check_calls(seed, ["cpu:0", "cpu:1"], sequences.on_jax)
    """
    root = Path(__file__).parents[2]
    python(program, settings.default.max_examples // 10, cwd=root, JAX_NUM_CPU_DEVICES="2")


SHAPES = st.lists(st.sampled_from([1, 2, 3]), max_size=2).map(tuple)


@settings(max_examples=settings.default.max_examples // 8)
@given(
    st.permutations(["*t", "a", "2"]),
    st.sampled_from(oracle.RUNS),
    st.integers(0, 3),
    st.tuples(SHAPES, SHAPES, SHAPES),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_several_runs_in_a_graph_agree_with_the_oracle(axes, run, at, drawn, hidden):
    (s, t, other), axes = drawn, (*axes[:at], run, *axes[at:])
    option, sizes = oracle.Option("", axes, False, ()), {"*t": t, "a": [3], "2": [2], run: s}
    function = tc.contract(str(option), "[*t a]", "[*s]")(lambda x, y, z: z)
    ranks = [
        None if is_hidden else [None] * n
        for is_hidden, n in zip(hidden[1:], (len(t) + 1, len(s)), strict=True)
    ]
    for slip in ({}, {"*t": other}, {run: other}):
        shape = [size for axis in axes for size in (sizes | slip)[axis]]
        signature = map(tf.TensorSpec, [None if hidden[0] else [None] * len(shape), *ranks])
        traced = tf.function(function, list(signature), autograph=False)
        arrays = [np.ones(one, "float32") for one in (shape, (*t, 3), s)]
        assert passes(traced, arrays) == oracle.shape_fits(option, shape, {"a": 3, "b": 0}, s, t)


ROWS = st.tuples(
    st.sampled_from(["ragged", "ragged", "list", "dense"]),
    st.sampled_from([[2, 2], [2, 2], [2, 0], [2, 0], [1, 1], [2], [2, 2, 1]]),
)


@settings(max_examples=settings.default.max_examples // 3)
@given(st.tuples(ROWS, ROWS, ROWS), st.booleans())
def test_rows_agree_with_the_oracle(values, in_graph):
    makers = {
        "ragged": lambda rows: tf.RaggedTensor.from_row_lengths(tf.ones(sum(rows)), rows),
        "list": lambda rows: [tf.ones(n) for n in rows],
        "dense": lambda rows: tf.ones((len(rows), rows[0])),
    }
    x, y, result = (tc.Each("[?n]") if kind == "list" else "[_ ?n]" for kind, _ in values)
    function = tc.contract(x, y, returns=result)(lambda x, y, out: out)
    arguments = [makers[kind](rows) for kind, rows in values]
    function = tf.function(function, autograph=False) if in_graph else function
    assert passes(function, arguments) == passes(function, arguments) == oracle.rows_agree(values)
