"""The few calls that are kept speak for all that were made."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_contracts.infer.recording.calls import Call, CallLog
from tensor_contracts.infer.recording.outlines import Outline
from tests.infer.inferring import Inferred


def call_with(*sizes):
    return Call(("x",), (Outline("tensor", "float", sizes),), (), ())


def test_log_stops_growing():
    log = CallLog()
    for b, t in itertools.product(range(1, 100), range(1, 100)):
        log.add(call_with(b, t, 2 * t, 8))
    assert len(log.calls) < 40


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=5))
@settings(max_examples=30)
def test_linear_relations_of_the_kept_calls_are_those_of_all(late):
    rows = [(n, n, 2 * n + 1) for n in range(4, 400, 2)] + [
        (4 + a, 4 + b, 9 + c) for a, b, c in late
    ]
    log = CallLog()
    for row in rows:
        log.add(call_with(*row))
    kept = [call.arguments[0].sizes for call in log.calls]
    assert len({np.linalg.matrix_rank([(1, *row) for row in some]) for some in (rows, kept)}) == 1


def test_one_late_call_undoes_a_tie(tmp_path):
    def run(module):
        for n in range(2, 3000):
            module.f(np.empty((n, 0)), np.empty((n + 2 * (n == 2900), 0)))

    assert Inferred(tmp_path, "def f(x, y): ...", run)["f"] == 'x="float[b d]", y="float[n d]"'


_arrays = st.builds(
    np.ones, st.lists(st.integers(0, 3), max_size=4), st.sampled_from([float, int, bool])
)
_values = st.recursive(
    _arrays | st.none() | st.integers(0, 3) | st.just("text"),
    lambda inner: (
        st.lists(inner, max_size=10)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["a", "mask", 1]), inner)
    ),
    max_leaves=12,
)
_BODIES = ["y", "x, y", "{'a': x}", "x.T if hasattr(x, 'T') else None"]


@given(st.lists(st.tuples(_values, _values), min_size=1, max_size=4), st.sampled_from(_BODIES))
def test_written_contract_passes_every_recorded_call(tmp_path, calls, body):
    def run(module):
        for call in calls:
            module.f(*call)

    run(Inferred(tmp_path, f"def f(x, y): return {body}", run).module)


_shapes = st.lists(st.integers(1, 3), min_size=2, max_size=4)
_OPERATIONS = [
    "x.reshape(len(x), -1)",
    "x[:, 1:] + y.sum()",
    "x[..., :2], y[0]",
    "np.concatenate([x, x]), y.mean(-1, keepdims=True)",
    "x.swapaxes(0, 1)[None], np.stack([y, y], -1)",
    "x[x.sum(-1) > 1]",
]


@given(st.lists(st.tuples(_shapes, _shapes), min_size=1, max_size=4), st.sampled_from(_OPERATIONS))
def test_contract_from_the_source_passes_every_recorded_call(tmp_path, shapes, body):
    def run(module):
        for x, y in shapes:
            module.f(np.ones(x), np.ones(y))

    inferred = Inferred(tmp_path, f"import numpy as np\ndef f(x, y): return {body}", run)
    assert "x=" in inferred["f"]
    run(inferred.module)
