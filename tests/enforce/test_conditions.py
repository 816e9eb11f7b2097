"""`a if flag else b`: the branch follows an argument or an attribute."""

import pickle
import types
from typing import Annotated

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import tensor_contracts as tc
from tests.expect import violation


def z(*shape):
    return np.zeros(shape, "float32")


@tc.contract(x="[n]", cov="[n n] if full_cov else [n]")
def predict(x, cov, full_cov=False):
    return x


def test_branch_follows_the_flag(run, tensor):
    def full(x, cov):
        return predict(x, cov, True)

    assert tuple(run(full, tensor(3), tensor(3, 3)).shape) == (3,)
    assert tuple(run(lambda x, cov: predict(x, cov), tensor(3), tensor(3)).shape) == (3,)
    with violation("cov", "shape", "This is the branch for full_cov"):
        run(full, tensor(3), tensor(3, 2))
    with violation("cov", "rank", "This is the branch for not full_cov"):
        run(lambda x, cov: predict(x, cov), tensor(3), tensor(3, 3))


@pytest.mark.parametrize("mode", ["numpy", "torch-compile", "tf-unknown-sizes"], indirect=True)
def test_result_follows_an_attribute_and_an_absent_argument(run, tensor):
    class Kernel:
        def __init__(self, diagonal):
            self.diagonal = diagonal

        @tc.contract(
            "[n]", "[m]", returns="[n] if self.diagonal else [n n] if y is None else [n m]"
        )
        def __call__(self, x, y=None):
            return x[:, None] * (x if y is None else y)

    full, diagonal = Kernel(False), Kernel(True)
    assert tuple(run(lambda x: full(x), tensor(3)).shape) == (3, 3)
    assert tuple(run(lambda x, y: full(x, y), tensor(3), tensor(2)).shape) == (3, 2)
    with violation("return", "rank", "branch for self.diagonal"):
        run(lambda x: diagonal(x), tensor(3))


CONDITIONS = [
    "p",
    "not p",
    "not not p",
    "p and q",
    "p or q and not r",
    "(p or q) and not r",
    "not (p and (q or r))",
    "p is None",
    "p is not None and not q",
    "not p is None or r",
]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_condition_means_what_it_does_in_python(condition):
    function = tc.contract(f"[1] if {condition} else [2]")(lambda x, p, q, r: x)
    values = [True, False, None, 0, 2, "", "yes", [], [0], np.True_, 0.0]
    for p, q, r in [(p, q, r) for p in values for q in (True, None) for r in (1, 0)] * 2:
        size = 1 if eval(condition) else 2
        assert len(function(z(size), p, q, r)) == size
        with violation("x", "shape"):
            function(z(3 - size), p, q, r)


def test_message_names_the_branch():
    with pytest.raises(tc.ContractError) as caught:
        predict(z(3), z(3, 2), full_cov=True)
    lines = str(caught.value).splitlines()
    assert lines[1] == (
        "cov has size 2 on axis 1, but n = 3 (from x axis 0). This is the branch for full_cov."
    )
    assert any("> cov" in line and "[n n] if full_cov" in line for line in lines)


def test_branches_take_clauses_alternatives_and_none():
    spec = "int[b] in [0, 3) | float[b 3] if training else None"
    function = tc.contract(labels=spec)(lambda labels, training: labels)
    for _ in range(2):
        function(np.arange(3), True), function(z(2, 3), True), function(None, False)
        for labels, training in [(np.arange(4), True), (None, True), (z(2, 3), False)]:
            with violation("labels", says="the branch for"):
                function(labels, training)


def test_brackets_and_a_default_of_none_put_none_beside_every_branch():
    bracketed = tc.contract("([1] if wide else [2]) | None")(lambda x, wide: x)
    optional = tc.contract("[1] if wide else [2]")(lambda x=None, wide=True: x)
    for function in (bracketed, optional) * 2:
        assert function(None, True) is None and len(function(z(2), False)) == 2
        with violation("x", "shape", "branch for wide"):
            function(z(2), True)


def test_condition_in_a_structure_and_an_annotation():
    @tc.contract
    def split(
        xs: list[Annotated[np.ndarray, "[?n ?n] if square else [?n]"]],
        mask: Annotated[np.ndarray, "None if square else [2]"],
        square: bool,
    ): ...

    for _ in range(2):
        split([z(2, 2), z(3, 3)], None, True), split([z(2), z(3)], z(2), False)
        with violation("xs[1]", "shape"):
            split([z(2, 2), z(3, 2)], None, True)
        with violation("mask", "shape"):
            split([z(2)], z(3), False)


def test_flag_is_read_before_the_body():
    @tc.contract(returns="[2] if state.first else [3]")
    def step(state, size):
        state.first = False
        return z(size)

    for _ in range(3):
        step(types.SimpleNamespace(first=True), 2)
    with violation("return", "shape", "branch for state.first"):
        step(types.SimpleNamespace(first=True), 3)


def test_flag_that_cannot_be_read_fails_only_where_it_is_needed():
    function = tc.contract("[1] if plain or config.causal else [2]")(lambda x, plain, config: x)
    function(z(1), True, object())
    with violation("x", "type", "config.causal, which cannot be read (AttributeError"):
        function(z(1), False, object())
    with violation("x", "type", "truth value of an array"):
        function(z(1), z(2), None)


def test_flag_that_is_a_tensor_is_checked_in_the_graph(mode, run, tensor):
    function = tc.contract("[n]", "[n 2] if flag else [n 3]")(lambda x, y, flag: y + 1)
    if not mode.checks_values:
        with pytest.warns(tc.UncheckedWarning, match="XLA"):
            run(function, tensor(4), tensor(4, 2), tensor(of=True))
        return
    for flag, size in ((True, 2), (False, 3)):
        assert tuple(run(function, tensor(4), tensor(4, size), tensor(of=flag)).shape) == (4, size)
        with violation("y"):
            run(function, tensor(4), tensor(4, 5 - size), tensor(of=flag))


def test_traced_flag_chooses_the_size_that_a_name_gets():
    spec = "[n _] if not (p or q) else [_ n]"
    function = tc.contract(spec, returns="[n]")(lambda x, p, q: x[:, 0])
    flag = tf.TensorSpec([], tf.bool)
    traced = tf.function(function, input_signature=[tf.TensorSpec([None, None]), flag, flag])
    assert traced(z(2, 3), False, False).shape == (2,)
    with violation("return"):
        traced(z(2, 3), False, True)


def test_flag_that_no_graph_can_test_is_warned_of_and_any_branch_passes():
    function = tc.contract("[2] if flag else [3]")(lambda x, flag: x)
    flags = torch.tensor([True, False])
    with pytest.warns(tc.UncheckedWarning, match="the condition in the spec of x"):
        torch.vmap(function)(torch.ones(2, 3), flags)
    with violation("x"):
        torch.vmap(function)(torch.ones(2, 4), flags)
    function = tc.contract("[2] if flag else [3]")(lambda x, flag: x)
    with pytest.warns(tc.UncheckedWarning, match="no single number"):
        jax.jit(function)(z(2), np.ones(1))


def test_torch_compile_follows_an_attribute_that_changes():
    class Head(torch.nn.Module):
        @tc.contract("[b 2] if self.training else [b 3]")
        def forward(self, x):
            return x + 1

    torch.compiler.reset()
    head = Head()
    compiled = torch.compile(head, fullgraph=True, backend="eager")
    compiled(torch.ones(4, 2))
    head.eval()
    compiled(torch.ones(4, 3))
    with violation("x", "shape", "branch for not self.training"):
        compiled(torch.ones(4, 2))


@pytest.mark.parametrize("flag", [2, 0.0, np.True_, "", torch.nn.ReLU()], ids=repr)
def test_torch_compile_takes_any_kind_of_flag(flag):
    function = tc.contract("[2] if flag else [3]")(lambda x, flag: x + 1)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    compiled(torch.ones(2 if flag else 3), flag)
    with violation("x"):
        compiled(torch.ones(3 if flag else 2), flag)


def test_flag_may_come_through_kwargs():
    function = tc.contract("[1] if causal else [2]")(lambda x, **options: x)
    for _ in range(2):
        function(z(2)), function(z(1), causal=True)
        with violation("x", "shape", "branch for causal"):
            function(z(2), causal=True)


@pytest.mark.parametrize("mode", ["numpy", "torch-compile", "tf-unknown-rank"], indirect=True)
def test_check_takes_its_flags_as_keywords(run, tensor):
    def body(x, y):
        dims = tc.Dims(full=False)
        dims.check(x, "[n n] if full else [n]")
        return tc.check(
            y, "[n n] if full and mask is None else [n]", n=dims["n"], full=1, mask=None
        )

    assert tuple(run(body, tensor(3), tensor(3, 3)).shape) == (3, 3)
    with violation("value", "rank", "branch for full and mask is None"):
        run(body, tensor(3), tensor(3))


def test_spelling_repr_and_pickle():
    spec = tc.Spec("[n n] if a.b and c is not None else [n]")
    assert spec == tc.Spec("[n,n]IF ({a.b})AND(NOT c IS NONE)ELSE[n]")
    assert spec == pickle.loads(pickle.dumps(spec)) == eval(repr(spec))
    assert spec != tc.Spec("[n n] if a.b or c is not None else [n]")


def test_the_new_words_are_still_names():
    function = tc.contract("[if else contiguous] @detached in 0 or else")(lambda x, detached: x)
    assert function(z(1, 2, 3), z()).shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ("[n] if flag", "end with: else ..."),
        ("[n] if else [m]", "A condition is an argument"),
        ("[n] if flag == 2 else [m]", "Unexpected '=='"),
        ("[n] if flag is True else [m]", "Expected None"),
        ("[n] if (flag else [m]", "to close"),
        ("[n] if flga else [m]", "no argument flga to read. Did you mean flag?"),
        ("[n] if flag else", "Expected a dtype"),
        ("[n] if " + "(" * 40 + "flag" + ")" * 40 + " else [m]", "32 deep"),
    ],
)
def test_mistakes(spec, says):
    with pytest.raises(tc.SpecError, match=says):
        tc.contract(spec)(lambda x, flag: x)


def test_sample_has_no_flags():
    with pytest.raises(tc.SpecError, match="no argument train"):
        tc.dataset("[2] if train else [3]")([z(2)])
