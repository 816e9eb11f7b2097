"""`contiguous`, `requires_grad` and `detached`."""

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.checkpoint import checkpoint

import tensor_contracts as tc
from tests.expect import violation


def tracked(*shape):
    return torch.ones(shape, requires_grad=True)


CASES = {
    "contiguous": (lambda: torch.ones(3, 2), lambda: torch.ones(2, 3).T),
    "requires_grad": (lambda: tracked(3, 2), lambda: torch.ones(3, 2)),
    "detached": (lambda: torch.ones(3, 2), lambda: tracked(3, 2)),
}


@pytest.mark.parametrize("mode", ["torch", "torch-compile"], indirect=True)
@pytest.mark.parametrize("word", CASES)
def test_property_holds_or_fails(run, word):
    good, bad = CASES[word]
    function = tc.contract(f"float[b 2] {word}")(lambda x: x + 1)
    assert run(function, good()).shape == (3, 2)
    with violation("x", "property", f"breaks '{word}'"):
        run(function, bad())


@pytest.mark.parametrize("mode", ["torch", "torch-dynamic", "torch-export"], indirect=True)
def test_result_that_was_cut_from_its_graph(run):
    declare = tc.contract("[b]", returns="[] requires_grad")
    assert run(declare(lambda x: x.sum()), tracked(2)) == 2
    with violation("return", "property"):
        run(declare(lambda x: x.sum().detach()), tracked(2))


def test_torch_compile_sees_a_change_after_a_call_that_passed():
    torch.compiler.reset()
    function = tc.contract("[3 2] contiguous requires_grad")(lambda x: x + 1)
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    compiled(tracked(3, 2))
    with torch.no_grad():
        compiled(torch.ones(3, 2))
    for bad in (torch.ones(3, 2), torch.ones(2, 3).T.requires_grad_()):
        with violation("x", "property"):
            compiled(bad)


def test_no_gradient_is_required_where_none_is_recorded():
    layer = tc.contract(returns="[b 2] requires_grad")(torch.nn.Linear(2, 2))
    for _ in range(2):
        for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
            with context:
                assert layer(torch.ones(3, 2)).shape == (3, 2)
        checkpoint(layer, tracked(3, 2), use_reentrant=True).sum().backward()
    with violation("return", "property", "frozen weights"):
        layer.requires_grad_(False)(torch.ones(3, 2))


def test_no_grad_inside_the_body_is_no_excuse():
    function = tc.contract(returns="[b] requires_grad")(torch.no_grad()(lambda x: x + 1))
    with violation("return", "property"):
        function(tracked(2))


def test_transforms():
    function = tc.contract("[n] contiguous requires_grad")(lambda x: x.sum())
    for _ in range(2):
        assert torch.vmap(function)(tracked(2, 3)).shape == (2,)
        assert torch.func.grad(function)(torch.ones(3)).shape == (3,)
    with violation("x", "property"):
        torch.vmap(function)(torch.ones(2, 3))


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_does_not_hide_that_a_tensor_is_attached(compiled):
    torch.compiler.reset()
    function = tc.contract("[n] detached")(lambda x: x.sum())
    mapped = torch.vmap(function)
    mapped = torch.compile(mapped, backend="eager") if compiled else mapped
    for _ in range(2):
        function(torch.ones(3)), mapped(torch.ones(2, 3))
        with violation("x", "property", "attached"):
            mapped(tracked(2, 3))


def test_what_is_detached_inside_a_transform_passes():
    function = tc.contract("[n] detached")(lambda x: x.sum())

    def loss(x):
        with torch.no_grad():
            doubled = 2 * x
        return x.sum() * function(x.detach()) * function(doubled)

    for transform in (loss, torch.func.grad(loss)):
        torch.vmap(transform)(tracked(2, 3))


def test_it_is_checked_when_values_are_not():
    with tc.configure(values_every=0), violation("value", "property"):
        tc.check(tracked(2), "[n] finite detached")


@pytest.mark.filterwarnings("ignore:.*(beta|invariant)")
def test_sparse_tensor_is_not_contiguous():
    tc.check(torch.eye(2), "[2 2] contiguous")
    for sparse in (torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()):
        with violation("value", "property"):
            tc.check(sparse, "[2 2] contiguous")


def test_numpy_has_strides_and_no_gradients():
    for _ in range(2):
        tc.check(np.ones((2, 3)), "[a b] contiguous detached"), tc.check(1.5, "[] detached")
    with violation("value", "property"):
        tc.check(np.ones((2, 3)).T, "[a b] contiguous detached")
    with violation("value", "property", "NumPy"):
        tc.check(np.ones(2), "[a] requires_grad")


@pytest.mark.parametrize("ones", [tf.ones, jnp.ones])
@pytest.mark.parametrize("word", CASES)
def test_other_frameworks_are_warned_of(ones, word):
    with pytest.warns(tc.UncheckedWarning, match=f"'{word}' on x: it is a property of PyTorch"):
        tc.contract(f"[n] {word}")(lambda x: x)(ones(2))


def test_collate_looks_at_every_sample():
    collate = tc.collate("[2] detached")
    for _ in range(2):
        collate([torch.ones(2)] * 2)
    with violation("sample", "property"):
        collate([torch.ones(2), tracked(2)])


def test_spelling_and_mistakes():
    assert tc.Spec("[b] detached contiguous") == tc.Spec("[b] Contiguous, DETACHED")
    for spec, says in [
        ("[b] requires_grad detached", "both"),
        ("int[b] requires_grad", "Only a float"),
        ("[b] require_grad", "Did you mean requires_grad?"),
    ]:
        with pytest.raises(tc.SpecError, match=says):
            tc.Spec(spec)
