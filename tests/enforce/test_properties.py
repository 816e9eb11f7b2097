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
    ("devices", "place"),
    [(["cpu:0"], sequences.on_numpy), (["cpu:0", "meta"], sequences.on_torch)],
    ids=["numpy", "torch"],
)
@settings(max_examples=settings.default.max_examples // 2)
@given(seed=st.integers(0, 2**32))
def test_verdict_does_not_depend_on_earlier_calls(devices, place, seed):
    sequences.check_calls(seed, devices, place)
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
