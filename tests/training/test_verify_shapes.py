"""`verify` on conditions, several runs, rows, deep structures and PyTorch's properties."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import tensor_contracts as tc


def test_each_branch_is_tried():
    calls = set()

    @tc.contract("[n]", "[m]", returns="[n] if not full else [n n] if y is None else [n m]")
    def kernel(x, y=None, full=False):
        calls.add((y is None, full))
        return np.outer(x, x if y is None else y) if full else x

    verified = tc.verify(kernel)
    assert calls >= {(False, False), (False, True), (True, True)} and not verified.notes
    assert any("full=True" in line and "without y" in line for line in verified.tried)


def test_fault_in_the_branch_that_is_not_the_default_is_found():
    function = tc.contract("[n]", returns="[n n] if full else [n]")(lambda x, full=False: x)
    with pytest.raises(tc.ContractError, match=r"(?s)branch for full\..*verify tried.*full=True"):
        tc.verify(function, backend="numpy")
    assert (
        "Not tried: return as [n n]"
        in tc.verify(function, sizes={"full": False}, backend="numpy").notes[0]
    )


def test_input_follows_a_flag_that_has_no_default():
    ranks = set()

    @tc.contract("int[b] in [0, 3) if sparse else float[b 3]")
    def loss(labels, sparse):
        ranks.add((labels.ndim, sparse))

    tc.verify(loss, backend="numpy")
    assert ranks == {(1, True), (2, False)}


def test_branch_that_an_attribute_rules_out_is_noted():
    class Head(torch.nn.Module):
        causal = True

        @tc.contract("[t t] if self.causal else [t]")
        def forward(self, mask):
            return mask.tril()

    assert tc.verify(Head()).notes == [
        "Not tried: mask as [t], since verify cannot set what chooses it."
    ]


@pytest.mark.parametrize("backend", ["numpy", "tensorflow"])
def test_several_runs(backend):
    declare = tc.contract("float[*a d]", "float[*b d]", returns="[*a *b]")
    dot = (np if backend == "numpy" else tf).tensordot
    assert tc.verify(declare(lambda x, y: dot(x, y, [[-1], [-1]])), backend=backend).tried
    with pytest.raises(tc.ContractError, match="return has"):
        tc.verify(declare(lambda x, y: dot(y, x, [[-1], [-1]])), backend=backend)


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_rows_are_ragged_and_agree(backend):
    lengths = []

    @tc.contract("float[b ?n 4]", "float[b ?n 4]", tc.Each("[?n]", "b"), returns="[b ?n 4]")
    def add(x, y, items):
        lengths.append([item.shape[0] for item in items])
        assert x.is_nested if backend == "torch" else isinstance(x, tf.RaggedTensor)
        return x + y

    assert "independent" in tc.verify(add, backend=backend, independent="b").notes[-1]
    assert len(set(lengths[0])) > 1


def test_framework_without_ragged_tensors_gets_rows_of_one_length():
    function = tc.contract("[b ?n]", tc.Each("[?n]", "b"))(lambda x, items: x + np.stack(items))
    assert tc.verify(function, backend="numpy").tried


def test_deep_each_gets_its_leaves():
    spec = tc.Each("float[?n] in [0, 1]", deep=True)
    assert tc.verify(tc.contract(spec, returns=spec)(lambda tree: tree), backend="jax").tried
    with pytest.raises(tc.ContractError, match="breaks 'in"):
        tc.verify(tc.contract(spec, returns=spec)(lambda xs: [x + 1 for x in xs]), backend="jax")


def test_properties():
    declare = tc.contract(
        "[b d] contiguous requires_grad", "[d] detached", returns="[b] requires_grad"
    )
    assert tc.verify(declare(lambda x, w: x.relu_() @ w), backend="torch").tried
    with pytest.raises(tc.ContractError, match="return breaks 'requires_grad'"):
        tc.verify(declare(lambda x, w: x.detach() @ w), backend="torch")
    with pytest.raises(ValueError, match="cannot make inputs.*x breaks 'requires_grad'"):
        tc.verify(declare(lambda x, w: x @ w), backend="numpy")


def test_flag_of_a_function_with_no_declared_input_is_tried():
    function = tc.contract(returns="[2 2] if full else [2]")(lambda full=False: np.ones(2))
    with pytest.raises(tc.ContractError, match="full=True"):
        tc.verify(function, backend="numpy")


def test_input_of_a_keras_layer_follows_its_mode():
    class Head(keras.layers.Layer):
        @tc.contract("[b 2] if training else [b 3]")
        def call(self, x, training=None):
            return x

    verified = tc.verify(Head())
    assert any("training=True" in line for line in verified.tried) and not verified.notes
