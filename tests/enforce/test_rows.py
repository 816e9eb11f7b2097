"""`?n` on a ragged axis: one size for each row."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import tensor_contracts as tc
from tests import modes
from tests.expect import violation

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta)")


def nested(layout):
    def make(lengths, *inner):
        return torch.nested.nested_tensor([torch.ones(n, *inner) for n in lengths], layout=layout)

    return make


def ragged(lengths, *inner):
    return tf.RaggedTensor.from_row_lengths(tf.ones((sum(lengths), *inner)), np.int64(lengths))


def in_graph(function, *args):
    def hidden(x):
        if isinstance(x, tf.RaggedTensor):
            return tf.RaggedTensorSpec([None] * x.shape.rank, x.dtype, x.ragged_rank)
        return tf.TensorSpec([None] * x.shape.rank, x.dtype)

    return tf.function(function).get_concrete_function(*tf.nest.map_structure(hidden, args))(*args)


WAYS = {
    "jagged": (nested(torch.jagged), torch.ones, modes.call_again),
    "strided": (nested(torch.strided), torch.ones, modes.call_again),
    "torch-compile": (nested(torch.jagged), torch.ones, modes.torch_compile(False)),
    "ragged": (ragged, tf.ones, modes.call_again),
    "tf-graph": (ragged, tf.ones, in_graph),
}
every_way = pytest.mark.parametrize(("rows", "ones", "run"), WAYS.values(), ids=WAYS)
quick_ways = pytest.mark.parametrize(
    ("rows", "ones", "run"), [WAYS[name] for name in WAYS if name != "torch-compile"]
)


@every_way
def test_rows_agree_with_those_of_another_tensor(rows, ones, run):
    function = tc.contract("float[b ?n 4]", "float[b ?n]")(lambda boxes, scores: boxes * 2)
    run(function, rows([2, 3, 1], 4), rows([2, 3, 1]))
    with violation("scores", "shape", "(from boxes axis 1)"):
        run(function, rows([2, 3, 1], 4), rows([2, 1, 3]))


@every_way
def test_rows_agree_with_the_items_of_a_list(rows, ones, run):
    function = tc.contract(tc.Each("[?n]", "b"), "[b ?n 4]")(lambda labels, boxes: boxes * 2)
    run(function, [ones(2), ones(3)], rows([2, 3], 4))
    with violation("labels[1]", "shape", "(from boxes axis 1, row 1)"):
        run(function, [ones(2), ones(4)], rows([2, 3], 4))


@quick_ways
def test_dense_tensor_has_rows_of_one_length(rows, ones, run):
    function = tc.contract("[b ?n]", "[b ?n]")(lambda x, y: y * 2)
    run(function, rows([3, 3]), ones((2, 3)))
    for lengths in ([3, 2], [2, 2]):
        with violation(""):
            run(function, rows(lengths), ones((2, 3)))


@quick_ways
def test_result_keeps_the_rows(rows, ones, run):
    run(tc.contract("[b ?n 4]", returns="[b ?n 4]")(lambda x: x * 2), rows([2, 3], 4))
    with violation("return", "shape"):
        run(tc.contract("[b ?n]", returns="[b ?n]")(lambda x, y: y * 2), rows([2, 3]), rows([3, 2]))


@pytest.mark.parametrize("run", [modes.call_again, in_graph])
def test_number_of_rows_and_no_rows(run):
    function = tc.contract("[_ ?n]", "[_ ?n]")(lambda x, y: x)
    run(function, ragged([]), ragged([]))
    with violation("y", "shape", "rows for ?n"):
        run(function, ragged([2, 0]), ragged([2, 0, 1]))


@pytest.mark.parametrize("run", [modes.call_again, in_graph])
def test_two_ragged_axes(run):
    function = tc.contract("[b ?s ?w]", "[b ?s ?w]", "[b ?s]")(lambda words, tags, kinds: words)
    words, kinds = tf.ragged.constant([[[1, 2], [3]], [[4]]]), ragged([2, 1])
    run(function, words, words + 1, kinds)
    with violation("tags", "shape", "on axis 2"):
        run(function, words, tf.ragged.constant([[[1], [2, 3]], [[4]]]), kinds)


@pytest.mark.parametrize("run", [modes.call_again, in_graph])
def test_item_computes_with_the_length_of_its_row(run):
    function = tc.contract("[b ?n]", tc.Each("[?n//2] in [0, ?n)"))(lambda x, picks: x)
    run(function, ragged([2, 5]), [tf.constant([1]), tf.constant([4, 0])])
    for second in ([4], [5, 0]):
        with violation("picks[1]"):
            run(function, ragged([2, 5]), [tf.constant([1]), tf.constant(second)])


def test_message_names_the_row():
    with pytest.raises(tc.ContractError) as caught:
        tc.check({"x": ragged([2, 3]), "y": ragged([2, 4])}, {"x": "[b ?n]", "y": "[b ?n]"})
    sentence = "value['y'] has size 4 on axis 1 in row 1, but ?n = 3 (from value['x'] axis 1)."
    assert str(caught.value).splitlines()[1] == sentence


def test_verdict_on_a_list_beside_a_dense_tensor_is_the_same_when_warm():
    function = tc.contract("[b ?n]", returns=tc.Each("[?n]"))(lambda x, out: out)
    for _ in range(3):
        function(np.ones((2, 3)), [np.ones(3)] * 2)
    with violation("return[1]", "shape"):
        function(np.ones((2, 3)), [np.ones(3), np.ones(2)])


def test_ragged_result_after_dense_arguments_have_taken_the_fast_path():
    function = tc.contract("[b ?n]", returns="[b ?n]")(lambda x, out: out)
    for _ in range(3):
        function(torch.ones(2, 3), torch.ones(2, 3))
    function(torch.ones(2, 3), nested(torch.jagged)([3, 3]))
    with violation("return", "shape", "in row 1"):
        function(torch.ones(2, 3), nested(torch.jagged)([3, 1]))


def test_tf_data_batches_are_checked():
    spec = {"x": "[b ?n]", "y": "[b ?n]"}
    pairs = tf.data.Dataset.range(1, 5).map(lambda n: {"x": tf.range(n), "y": tf.range(n % 4)})
    batches = iter(tc.dataset(spec)(pairs.ragged_batch(2)))
    next(batches)
    with violation("sample['y']"):
        next(batches)


def test_rows_that_cannot_be_compared_are_warned_of():
    function = tc.contract("[b ?n]", "[b ?n]")(lambda x, y: x.flat_values)
    with pytest.warns(tc.UncheckedWarning, match="XLA"):
        tf.function(function, jit_compile=True)(ragged([1, 2]), ragged([1, 2]))
    with pytest.warns(tc.UncheckedWarning, match="differs from row to row"):
        tc.check([ragged([1, 2])], tc.Each("[b ?n] in [0, ?n)"))
    deep = tf.ragged.constant([[[1, 2], [3]]])
    with pytest.warns(tc.UncheckedWarning, match="only with the rows of axis 1"):
        tc.check((deep, [[np.ones(2)]]), ("[_ _ ?w]", tc.Each(tc.Each("[?w]"))))


@pytest.mark.parametrize("spec", ["[?n 4]", "[b ?n+1]", "[b #?n]", "[b ?n] in [0, ?n)"])
def test_outside_an_each_it_is_a_plain_axis_after_the_first(spec):
    with pytest.raises(tc.SpecError, match="rows of a ragged tensor"):
        tc.check(np.ones((1, 4)), spec)


def of_rows(layout):
    return lambda rows: torch.nested.nested_tensor(list(map(torch.tensor, rows)), layout=layout)


def of_ragged_rank(rank):
    return lambda rows: tf.ragged.constant(rows, ragged_rank=rank)


@pytest.mark.parametrize(
    ("make", "run"),
    [
        (of_rows(torch.jagged), modes.call_again),
        (of_rows(torch.strided), modes.call_again),
        (of_ragged_rank(1), modes.call_again),
        (of_ragged_rank(1), in_graph),
    ],
    ids=["jagged", "strided", "ragged", "tf-graph"],
)
@pytest.mark.parametrize("second", [2, 4])
def test_sums_along_a_middle_axis_stay_within_each_row(make, run, second):
    function = tc.contract("[b _ d] sums to 1 over 1")(lambda x: x)
    run(function, make([[[0.5] * 3] * 2, [[1 / second] * 3] * second]))
    with violation("x", "value"):  # the two rows add up to 1
        run(function, make([[[0.25] * 3] * 2, [[0.5 / second] * 3] * second]))


@pytest.mark.parametrize("make", [of_rows(torch.strided), of_ragged_rank(2)])
def test_padding_of_an_inner_ragged_axis_is_not_judged(make):
    squares = [np.eye(2).tolist(), np.eye(3).tolist()]
    tc.check(make(squares), "[b _ _] sums to 1 over -1")
    tc.check(make([[np.eye(3)[:n].tolist()] * 2 for n in (2, 3)]), "[b _ _ 3] norm 1 over -1")
    squares[1][2][0] = 1.0
    with violation("value", "value", "its row [1] has a sum of 2"):
        tc.check(make(squares), "[b _ _] sums to 1 over -1")
    with violation("value", "value", "its row [1]"):
        tc.check(make(squares), "[b _ _] sums to 1 over 1")
    with pytest.warns(tc.UncheckedWarning, match="differ in length"):
        tc.contract("[b _ _] sums to 1 over 0")(lambda x: x)(make(squares))


def test_ragged_tensor_whose_rows_are_uniform_keeps_its_axes():
    halves = tf.RaggedTensor.from_uniform_row_length(tf.fill((6, 4), 0.5), 2)
    tc.check(halves, "[3 2 4] sums to 1 over 1")


@quick_ways
@pytest.mark.parametrize("deep", [False, True])
def test_list_has_an_item_for_each_row(rows, ones, run, deep):
    each = tc.Each({"ids": "[?n]"}, deep=deep)
    function = tc.contract("[_ ?n]", each)(lambda x, items: x)
    backwards = tc.contract(each, returns="[_ ?n]")(lambda items, x: x)
    run(function, rows([2, 3]), [{"ids": ones(2)}, {"ids": ones(3)}])
    for lengths in ([], [2], [2, 3, 0]):
        items = [{"ids": ones(n)} for n in lengths]
        with violation("items", "structure", "rows for ?n"):
            run(function, rows([2, 3]), items)
        with violation("items", "structure", "rows for ?n"):
            run(backwards, items, rows([2, 3]))


def test_list_that_does_not_use_the_name_may_have_any_length():
    others = (tc.Each("[?m]"), tc.Each(tc.Each("[?n]")), tc.Each("[?n]"))
    tc.check((ragged([2, 3]), [np.ones(1)], [[np.ones(1)]], {"a": np.ones(1)}), ("[b ?n]", *others))


@pytest.mark.parametrize("length", [None, "k"])
@pytest.mark.parametrize("first", ["b", "_"])
def test_verify_gives_a_list_an_item_for_each_row(first, length):
    function = tc.contract(tc.Each("[?n]", length), f"[{first} ?n]", "[c ?n]")(lambda a, x, y: x)
    assert tc.verify(function, backend="torch").tried
