"""Shapes with several runs of axes, such as `[*a n *b m]`."""

import numpy as np
import pytest
import tensorflow as tf

import tensor_contracts as tc
from tests.expect import violation


def z(*shape):
    return np.zeros(shape, "float32")


# The two specs; shapes that pass; shapes that fail.
LANGUAGE = {
    "bound later": ("[*a n *b m]", "[*a n]", [(2, 3, 4, 5, 6), (2, 3)], [(2, 4, 3, 5, 6), (2, 3)]),
    "the second bound": ("[*b 3]", "[... 2 *b]", [(4, 3), (5, 2, 4)], [(4, 3), (2, 5, 4)]),
    "too short": ("[*a]", "[*a n *b m]", [(2, 3), (2, 3, 1, 1)], [(2, 3), (2, 3, 1)]),
    "twice": ("[*a 2 *a]", "[*a]", [(3, 4, 2, 3, 4), (3, 4)], [(3, 4, 2, 3), (3,)]),
    "broadcast": ("[*a]", "[*a 2 *#a]", [(3, 4), (3, 4, 2, 1)], [(3, 4), (3, 4, 2, 3)]),
}


@pytest.mark.parametrize("mode", ["numpy", "tf-unknown-rank"], indirect=True)
@pytest.mark.parametrize(("first", "second", "good", "bad"), LANGUAGE.values(), ids=LANGUAGE)
def test_runs(run, tensor, first, second, good, bad):
    function = tc.contract(first, second)(lambda x, y: x)
    assert tuple(run(function, *(tensor(*shape) for shape in good)).shape) == good[0]
    with violation(""):
        run(function, *(tensor(*shape) for shape in bad))


def test_result_with_the_runs_of_two_arguments(run, tensor):
    function = tc.contract("[*a n d]", "[*b m d]", returns="[*a n *b m]")(lambda x, y, out: out)
    assert len(run(function, tensor(2, 3, 7), tensor(4, 5, 7), tensor(2, 3, 4, 5)).shape) == 4
    with violation("return", "shape"):
        run(function, tensor(2, 3, 7), tensor(4, 5, 7), tensor(2, 4, 3, 5))
    with violation("return", "rank"):
        run(function, tensor(2, 3, 7), tensor(4, 5, 7), tensor(2, 3, 5))


def test_messages():
    function = tc.contract("[*a n]", "[*b m]", "[*a n *b m]")(lambda x, y, k: k)
    with violation("k", "shape", "k has size 4 on axis 1, but n = 3 (from x axis 1)"):
        function(z(2, 3), z(4, 5), z(2, 4, 4, 5))
    rank = "k has rank 3, but [*a n *b m] has rank 4, where *a = [2] (from x) and *b = [4] (from y)"
    with violation("k", "rank", rank):
        function(z(2, 3), z(4, 5), z(2, 3, 5))


def test_warm_contract_cuts_each_call_anew():
    function = tc.contract("[*a *b]", "[*b *c]", "[*a]", returns="[*c]")(lambda x, y, a, c: c)
    for _ in range(2):
        function(z(2, 3, 4), z(3, 4, 5), z(2), z(5))
        function(z(2, 3, 4), z(4, 5, 6), z(2, 3), z(5, 6))
        with violation("y"):
            function(z(2, 3, 4), z(3, 4, 5), z(2, 3), z(5))
        with violation("return"):
            function(z(2, 3, 4), z(3, 4, 5), z(2), z(6))


def test_run_may_be_read_given_or_bound_by_the_result():
    read = tc.contract("[*{event} n *batch]", returns="[n]")(lambda x, event: z(3))
    late = tc.contract("[*a 7 *b]", returns="[*a]")(lambda x, out: out)
    for _ in range(2):
        read(z(2, 3, 4), (2,)), late(z(7, 7, 3), z(7)), tc.check(z(2, 3, 4), "[*a 3 ...]", a=(2,))
        with violation("return"):
            read(z(2, 3, 4), (2, 3))
        with violation("x"):
            late(z(7, 7, 3), z(7, 7))
    dims = tc.Dims()
    dims.check(z(2), "[*a]"), dims.check(z(2, 3, 4, 5), "[*a n *b]")
    assert (dims["n"], dims["b"]) == (3, (4, 5))


def test_without_its_binder_a_shape_must_fit_in_some_way():
    function = tc.contract("[*a 7 *b 2]", "[*a]")(lambda x, y=None: x)
    for _ in range(2):
        function(z(3, 7, 4, 2))
        with violation("x", "shape", "which is no [*a 7 *b 2]"):
            function(z(3, 4, 2))
        with violation("x", "shape", "axis 2"):
            function(z(3, 7, 4))


def test_alternatives_are_chosen_by_their_cut():
    function = tc.contract("[*a 2 *b] | [*a 3 *b]", "[*a 1] | [*a 4]")(lambda x, y: x)
    for _ in range(2):
        function(z(2, 3, 2), z(2, 4))
        with violation("x"):
            function(z(2, 5, 3), z(2, 4))


@pytest.mark.parametrize("hidden", [(None, [None] * 4), ([None], None)], ids=["binder", "cut"])
def test_graph_that_knows_only_one_rank(hidden):
    function = tc.contract("[*a]", "[*a 3 *b 5]", returns="[*b]")(lambda x, y: y[0, 0, ..., 0])
    traced = tf.function(function, input_signature=[tf.TensorSpec(shape) for shape in hidden])
    assert traced(z(2), z(2, 3, 4, 5)).shape == (4,)
    with violation("y", says="asks for 3"):
        traced(z(2), z(2, 4, 3, 5))


def test_clause_names_an_axis_at_either_end():
    spec = "[k *a n *b m] sums to 1 over m"
    tc.check(z(1, 2, 3, 4) + 0.25, spec, a=(2,))
    with violation("value", "value", "over m"):
        tc.check(z(1, 2, 3, 5) + 0.25, spec, a=(2,))


def test_samples_are_padded_between_runs():
    collate = tc.collate(("[*a]", "[*a t *b]"), pad="t")
    assert tuple(collate([(z(2), z(2, 3, 4)), (z(2), z(2, 5, 4))])[1].shape) == (2, 2, 5, 4)
    report = tc.audit([(z(2), z(2, 3, 4))] * 3 + [(z(2), z(3, 3, 4))], ("[*a]", "[*a t *b]"))
    assert not report.ok and report.sizes["b"] == {(4,): 4}


@pytest.mark.parametrize(
    ("x", "y", "says"),
    [
        ("[*a n *b]", "[n]", r"between \*a and \*b"),
        ("[*a *b]", "[*b *a]", "all but one must be bound elsewhere"),
        ("[*a ...]", "[*#a]", r"between \*a and \.\.\."),
        ("[*a *b] | [*a]", "[]", "all but one"),
        ("[*a *b] if y else [*a]", "[]", "all but one"),
        ("[... n ...]", "[n]", "could be cut anywhere"),
        ("[*a n *b] sums to 1 over n", "[*a]", "n has no fixed place"),
    ],
)
def test_shape_that_can_never_be_cut_is_refused(x, y, says):
    with pytest.raises(tc.SpecError, match=says):
        tc.contract(x, y)(lambda x, y: x)
