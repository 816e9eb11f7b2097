"""The clauses for norms, log-probabilities, order, repeats, fractions and tolerances."""

import pickle

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import tensor_contracts as tc
from tests import modes
from tests.expect import violation

NAN, INF = float("nan"), float("inf")
HALF = np.log(0.5)

# The spec; values that pass; values that fail; the end of the eager sentence.
CLAUSES = {
    "norm": (
        "[b d] norm 1 over d",
        [[0.6, -0.8], [0, 1]],
        [[0.6, -0.8], [0, 2]],
        "a norm of 2 at [1] (1 of 2 norms; they span 1 to 2)",
    ),
    "exp sums": (
        "[b c] exp sums to 1 over c",
        [[HALF, HALF], [0, -INF]],
        [[0, -INF], [0, 0]],
        "exponentials with a sum of 2 at [1] (1 of 2 sums; they span 1 to 2)",
    ),
    "sorted": (
        "[b t] sorted",
        [[1, 1, 4], [-2, 0, 3]],
        [[1, 1, 4], [0, 3, 2]],
        "2 after 3 at [1, 2] (1 of 6 elements)",
    ),
    "sorted over": (
        "[t b] sorted over t",
        [[-INF, 5], [INF, 5], [INF, 6]],
        [[0, 5], [1, 4.5], [2, 6]],
        "4.5 after 5 at [1, 1] (1 of 6 elements)",
    ),
    "unique": ("[b n] unique", [[3, 1], [2, 0]], [[3, 1], [2, 3]], "3 at both [0, 0] and [1, 1]"),
    "unique over": (
        "[n b] unique over n",
        [[NAN, 7], [7, INF], [NAN, NAN]],
        [[7, 7], [2, NAN], [3, 7]],
        "7 at both [0, 1] and [2, 1]",
    ),
    "whole": ("[n] whole", [-3.0, 0, 1e30], [1, 2.5, 3], "2.5 at [1] (1 of 3 elements)"),
    "not all": (
        "[b t] not all -100",
        [[-100, -100], [-100, 4]],
        [[-100, -100], [-100, -100]],
        "nothing but -100",
    ),
    "not all over": (
        "[b t] not all t over t",
        [[2, 0], [1, 2]],
        [[2, 0], [2, 2]],
        "nothing but 2 in the row at [1] (1 of 2 rows)",
    ),
    "within": (
        "[n] in [0, n] within 1e-3",
        [-0.0005, 2.0005],
        [0, 2.002],
        "2.002 at [1] (1 of 2 elements; they span 0 to 2.002)",
    ),
}
each_clause = pytest.mark.parametrize(
    ("spec", "good", "bad", "sentence"), CLAUSES.values(), ids=CLAUSES
)


def passes(function, *args):
    try:
        function(*args)
    except Exception as error:
        assert "Contract violated" in str(error)
        return False
    return True


def contracted(spec):
    return tc.contract(spec)(lambda x: x)


@each_clause
@pytest.mark.parametrize("mode", ["torch-dynamic", "tf-unknown-sizes", "jax-jit"], indirect=True)
def test_clause_holds_in_a_graph(mode, spec, good, bad, sentence):
    function, good = contracted(spec), mode.tensor(of=good)
    np.testing.assert_array_equal(np.asarray(mode.run(function, good)), np.asarray(good))
    with violation("x", kind="value"):
        mode.run(function, mode.tensor(of=bad))


@each_clause
def test_failure_says_what_was_found_cold_and_warm(eager, spec, good, bad, sentence):
    function = contracted(spec)
    for _ in ("cold", "warm"):
        with pytest.raises(tc.ContractError) as caught:
            function(eager(of=bad))
        assert f"it has {sentence}." in str(caught.value)
        assert all(passes(function, eager(of=good)) for _ in range(2))


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("norm", "a norm of 2 at [1]"),
        ("sorted", "2 after a greater one at [1, 2]"),
        ("unique", "3 more than once"),
        ("not all", "not all -100"),
    ],
)
@pytest.mark.parametrize("graph", ["jax", "torch", "torch.compile", "xla"])
def test_deferred_failure_is_explained(graph, name, says):
    spec, good, bad, sentence = CLAUSES[name]
    function = tc.contract(spec)(lambda x: x * 2)
    if graph == "jax":
        make, around = modes.MODES["jax"].tensor, None
        step = tc.watch(jax.jit(function), finite=False, defer=True)
    elif graph.startswith("torch"):
        torch.compiler.reset()
        make, around = modes.MODES["torch"].tensor, torch.nn.Linear(1, 1)
        step = torch.compile(function, backend="eager", disable=graph == "torch")
    else:
        make, step = modes.MODES["tensorflow"].tensor, tf.function(function, jit_compile=True)
        around = keras.layers.Identity()

    def run(values):
        if around is None:
            return jax.block_until_ready(step(make(of=values)))
        with tc.watch(around, defer=True):
            step(make(of=values))

    run(good)
    with violation("x", says=sentence if graph == "torch" else says):  # which keeps the tensor
        run(bad)


# The spec; the dtype; the values; whether they pass.
CORNERS = [
    ("[b d] norm 1 over d", "float32", np.zeros((0, 3)), True),
    ("[b d] norm 1 over d", "float32", np.zeros((2, 0)), False),
    ("[d] norm 1 over d", "float32", [NAN, 1], False),
    ("[d] norm 1 over d", "complex64", [0.6j, 0.8], True),
    ("[d] norm 1 over d", "complex64", [1j, 1], False),
    ("[d] norm 500 over d", "float16", [300, 400], True),
    ("[d] norm 125 over d", "int8", [-100, 75], True),
    ("[d] norm 1 over d", "bool", [True, False], True),
    ("[d] norm d over d", "uint8", [2, 0], True),
    ("[d] norm 1 over d within 0.1", "float32", [1.05, 0], True),
    ("[d] sums to 1 over d within 0", "float32", [1.00001, 0], False),
    ("[c] exp sums to 1 over c", "float32", [-INF, -INF], False),
    ("[c] exp sums to 1 over c", "float32", [NAN, 0], False),
    ("[c] exp sums to c over c", "int32", [0, 0], True),
    ("[...] sorted unique whole not all 0", "float32", 2, True),
    ("[...] sorted", "float32", NAN, False),
    ("[...] not all 2", "float32", 2, False),
    ("[...] sorted unique whole", "float32", np.zeros((2, 0)), True),
    ("[...] sorted over 0 unique over 0 unique over -1", "int32", np.zeros((0, 2)), True),
    ("[n] sorted", "float32", [0, NAN], False),
    ("[n] sorted unique", "bool", [False, True], True),
    ("[n] sorted", "uint8", [200, 1], False),
    ("[n] unique", "uint8", [0, 255, 0], False),
    ("[n] unique", "float32", [0.0, -0.0], False),
    ("[n] unique", "float16", [INF, NAN, 1, NAN, INF], False),
    ("[n] sorted unique", "int32", [-(2**31), 2**31 - 2, 2**31 - 1], True),
    ("[n] whole", "float32", [1, -1e-20], False),
    ("[n] whole", "float16", [INF], False),
    ("[n] whole", "float32", [NAN], False),
    ("[n] not all -100", "int32", [], False),
    ("[n] not all -100", "uint8", [156], True),
    ("[n] not all 0.1", "float32", [0.1], False),
    ("[n] not all 0", "float32", [0, NAN], True),
    ("[n] not all False", "bool", [False, False], False),
    ("[n] in 0 or 1 within 0.01", "float32", [-0.005, 0.995], True),
    ("[n] in [0, 1] within 1.5", "int32", [-1, 2], True),
    ("[n] in [0, 1] within 1", "float32", [NAN], False),
]


@pytest.mark.parametrize("name", ["numpy", "torch", "tf-unknown-rank", "jax-jit"])
def test_corners(name):
    mode = modes.MODES[name]
    for spec, dtype, values, verdict in CORNERS:
        tensor = mode.convert(np.asarray(values).astype(dtype))
        assert passes(mode.run, contracted(spec), tensor) == verdict, (spec, values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_what_the_framework_normalises_passes(dtype):
    noise = torch.randn(8, 50_000, generator=torch.Generator().manual_seed(0))
    for x in (noise.to(dtype), (30 * noise).to(dtype), torch.ones(2, 50_000, dtype=dtype)):
        tc.check(x.log_softmax(1), "[b c] exp sums to 1 over c")
        tc.check(torch.nn.functional.normalize(x), "[b d] norm 1 over d")
        tc.check(x.sort()[0], "[b d] sorted")


def test_python_numbers_have_these_values_too():
    function = contracted("[] whole sorted unique not all 0")
    assert [passes(function, x) for x in (1.0, 2.0, 2.5, 0.0, 3, 0)] == [1, 1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("vmap", "make"), [(torch.vmap, torch.tensor), (jax.vmap, jnp.array)], ids=["torch", "jax"]
)
def test_each_sample_of_a_vmap_is_judged_alone(vmap, make):
    def verdict(spec, rows):
        return passes(lambda x: np.asarray(vmap(contracted(spec))(x)), make(rows))

    assert verdict("[n] sorted unique", [[1, 2], [1, 2]])
    assert verdict("[] sorted unique", [2, 2, 1])
    assert not verdict("[n] unique", [[1, 2], [3, 3]])
    assert not verdict("[n] not all 0", [[1, 2], [0, 0]])


def test_gradient_is_the_same_with_clauses():
    function = tc.contract("[d] norm 1 over d sorted unique")(lambda x: (x**2).sum())
    np.testing.assert_allclose(jax.grad(function)(jnp.array([0.6, 0.8])), [1.2, 1.6])
    np.testing.assert_allclose(torch.func.grad(function)(torch.tensor([0.6, 0.8])), [1.2, 1.6])
    with violation("x"):
        jax.block_until_ready(jax.grad(function)(jnp.array([0.8, 0.6])))


def test_one_exported_graph_serves_every_length():
    class Model(torch.nn.Module):
        @tc.contract("[n] sorted unique not all 0")
        def forward(self, x):
            return x + 1

    shapes = ({0: torch.export.Dim("n")},)
    graph = torch.export.export(Model(), (torch.arange(5),), dynamic_shapes=shapes).module()
    assert all(passes(graph, torch.arange(n)) for n in (2, 3, 9))
    assert not passes(graph, torch.tensor([0, 1, 1]))


def masked(rows):
    padded = [[NAN] * (3 - len(row)) + row for row in rows]
    return np.ma.array(padded, mask=[[True] * (3 - len(row)) + [False] * len(row) for row in rows])


def jagged(rows):
    return torch.nested.nested_tensor(list(map(torch.tensor, rows)), layout=torch.jagged)


def in_a_graph(function, ragged):
    signature = tf.RaggedTensorSpec([None, *ragged.shape[1:]], ragged.dtype, ragged.ragged_rank)
    return tf.function(function, [signature])(ragged)


@pytest.mark.parametrize(
    ("make", "run"),
    [
        (masked, modes.call_again),
        (jagged, modes.call_again),
        (tf.ragged.constant, modes.call_again),
        (tf.ragged.constant, in_a_graph),
    ],
    ids=["masked", "jagged", "ragged", "ragged graph"],
)
@pytest.mark.parametrize(
    ("clause", "good", "bad"),
    [
        ("sorted", [[1.0, 2, 3], [1.0]], [[1.0, 2, 3], [2.0, 1]]),
        ("unique", [[0.0, 2, 3], [1.0]], [[1.0, 2, 3], [1.0]]),
        ("unique over -1", [[0.0, 2, 3], [0.0]], [[1.0], [2.0, NAN, 2]]),
        ("not all 5", [[5.0, 5, 5], [0.0]], [[5.0, 5, 5], [5.0]]),
        ("not all 5 over -1", [[5.0, 5, 1], [0.0]], [[5.0, 5, 1], [5.0]]),
        ("exp sums to 1 over -1", [[HALF, HALF], [0.0]], [[HALF, HALF], [HALF]]),
        ("norm 1 over -1", [[0.6, 0.8], [1.0]], [[0.6, 0.8], [0.6]]),
    ],
)
def test_gaps_are_no_elements(make, run, clause, good, bad):
    function = tc.contract(f"[b _] {clause}")(lambda x: 1)
    assert passes(run, function, make([list(map(float, row)) for row in good]))
    assert not passes(run, function, make([list(map(float, row)) for row in bad]))


def test_order_reaches_across_a_masked_element():
    with violation("value", says="1 after 3 at [2]"):
        tc.check(np.ma.array([3, 0, 1], mask=[0, 1, 0]), "[n] sorted")


@pytest.mark.parametrize("make", [jagged, lambda rows: tf.ragged.constant(rows, ragged_rank=1)])
def test_ragged_tensor_of_vectors(make):
    vectors = make([[[0.6, 0.8], [0.0, 1.0]], [[-0.8, 0.6]]])
    tc.check(vectors, "[b _ d] norm 1 over d sorted unique over d")
    with violation("value", says="0.6"):
        tc.check(vectors, "[b _ d] unique")
    with pytest.warns(tc.UncheckedWarning, match="ragged"):
        tc.contract("[b _ d] sorted over 1")(lambda x: 1)(vectors)


@pytest.mark.parametrize(
    "make", [lambda x: torch.tensor(x).to_sparse(), tf.sparse.from_dense], ids=["torch", "tf"]
)
def test_zeros_of_a_sparse_tensor_are_elements(make):
    tc.check(make([0.0, 0, 1]), "[n] sorted whole norm 1 over n not all 1")
    with violation("value", says="0 at both [0] and [1]"):
        tc.check(make([0.0, 0, 1]), "[n] unique")


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("[b d] NORM 1 Over d", "[b d] norm 1 over 1"),
        ("[c] Exp Sum to 1 over c", "[c] exp sums to 1 over 0"),
        ("[n] sorted, unique and whole", "[n] sorted unique whole"),
        ("[n] Not All −100", "[n] not all -100"),
        ("[n] in [0,1]within 1E-6", "[n] in [0, 1] within 0.000001"),
    ],
)
def test_spelling_does_not_matter(typed, clean):
    assert tc.Spec(typed) == tc.Spec(clean) == pickle.loads(pickle.dumps(tc.Spec(typed)))


def test_new_words_are_still_names():
    function = tc.contract("[norm whole] in [0, within] sorted over whole", "[within sorted]")
    function(lambda unique, exp: 1)(np.ones((2, 3)), np.ones((4, 5)))


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ("[d] norm over d", "Expected a number as in: norm 1 over -1"),
        ("[d] norm 1", "Expected over"),
        ("[c] exp 1 over c", "as in: exp sums to 1 over -1"),
        ("[n] not -100", "as in: not all -100"),
        ("[n] sorted over t", "No single axis"),
        ("[n] in [0, 1] within", "Expected a tolerance"),
        ("[n] in [0, 1] within -1", "0 or more"),
        ("[n] in [0, 1] within 1e-6 or 5", "within comes last"),
    ],
)
def test_mistake_in_a_clause_is_named(spec, says):
    with pytest.raises(tc.SpecError, match=says):
        tc.Spec(spec)


def hint_for(values, spec, dtype="float32"):
    with pytest.raises(tc.ContractError) as caught:
        tc.check(np.array(values, dtype), spec)
    return str(caught.value).partition("Hint: ")[2]


@pytest.mark.parametrize(
    ("values", "dtype"), [([0.5, 1.0000001], "float32"), ([-1e-9], "float64"), ([1.001], "float16")]
)
def test_tolerance_that_is_hinted_at_cures_a_miss_by_rounding(values, dtype):
    cure = hint_for(values, "[n] in [0, 1]", dtype).split("'")[1]
    tc.check(np.array(values, dtype), f"[n] in [0, 1] {cure}")


@pytest.mark.parametrize(
    ("values", "spec"),
    [
        ([1.01], "[n] in [0, 1]"),
        ([1.0000001, NAN], "[n] in [0, 1]"),
        ([1.0], "[n] in [0, 1)"),
        ([-1.0], "[n] in [0, 1e6]"),
        ([2e-7], "[n] in [0, 1e-7]"),
        ([1.000002], "[n] in [0, 1] within 1e-6"),
        ([[1.0, 2.0]], "[b c] exp sums to 1 over c"),
        ([[0.5] * 3] * 3, "[h w] whole"),
    ],
)
def test_no_hint_without_evidence(values, spec):
    assert hint_for(values, spec) == ""


def test_probabilities_in_place_of_their_logarithms_are_named():
    assert "log_softmax" in hint_for([[0.25, 0.75]], "[b c] exp sums to 1 over c")


def test_mask_that_was_resized_with_blending_is_named():
    mask = np.zeros((1, 20, 20, 1), "float32")
    mask[:, 4:15, 3:11] = 2

    def resized(method):
        masks = tf.data.Dataset.from_tensor_slices(mask)
        return tc.dataset("[h w 1] whole")(
            masks.map(lambda x: tf.image.resize(x, (12, 12), method))
        )

    assert len(list(resized("nearest"))) == 1
    with violation("sample", says="whole"):
        list(resized("bilinear"))
    assert "nearest" in hint_for(tf.image.resize(mask[0], (12, 12)), "[h w 1] whole")


def test_audit_finds_the_sample_that_breaks_a_clause():
    samples = [np.array([1, -100]), np.array([-100, -100]), np.array([2, 2])]
    report = tc.audit(samples, "int[t] not all -100")
    assert [one.index for one in report.violations] == [1]
