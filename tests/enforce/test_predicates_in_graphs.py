"""Predicates under each framework's transformations, gradients and watch."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensor_contracts as tc
from tensor_contracts.backends.torch import compiled_clauses
from tensor_contracts.integrations.keras import Watch
from tests import modes
from tests.enforce.test_predicates import BAD, BOXES, GOOD, corners, counting, same
from tests.expect import violation


@pytest.mark.parametrize("name", ["jax-jit", "tf-unknown-sizes", "torch-export"])
def test_a_graph_has_it_though_no_eager_call_is_due(name):
    mode = modes.MODES[name]
    checked = tc.contract(require=lambda batch: corners(batch["boxes"]))(lambda batch: batch)
    with tc.configure(values_every=100):
        checked({"boxes": mode.convert(GOOD)})
        with violation("batch", "require"):
            mode.run(lambda boxes: checked({"boxes": boxes}), mode.convert(BAD))


@pytest.mark.parametrize("name", ["jax-jit", "tf-unknown-sizes", "torch-export"])
@pytest.mark.parametrize("read", [np.asarray, lambda truth: bool(truth[0, 0]) and truth])
def test_one_that_needs_the_elements_is_said_to_be_unchecked(name, read):
    mode = modes.MODES[name]
    checked = tc.contract("[n 4]", require=lambda boxes: read(corners(boxes)))(same)
    with pytest.warns(tc.UncheckedWarning, match="needs the elements"):
        mode.run(checked, mode.convert(GOOD))


@pytest.mark.parametrize("name", ["jax-jit", "tf-unknown-rank"])
def test_a_graph_gives_the_first_position(name):
    mode = modes.MODES[name]
    with violation("boxes", says="at [2 1]"):
        mode.run(tc.contract("float[n 4]", require=corners)(same), mode.convert(BAD))


def test_rivals_that_only_a_graph_could_tell_apart_are_said_to_be_unchecked():
    mode, other = modes.MODES["torch-compile"], tc.Spec("[n 4]", require=lambda x: x < 9)
    with pytest.warns(tc.UncheckedWarning, match="which alternative"):
        mode.run(tc.contract(BOXES | other)(same), mode.convert(BAD))
    with violation("boxes", "require"):
        mode.run(tc.contract(BOXES | "[n 5]")(same), mode.convert(BAD))
    modes.jax_jit(tc.contract(BOXES | other)(same), BAD)
    with violation("boxes"):
        modes.jax_jit(tc.contract(BOXES | other)(same), BAD * 9)


def test_torch_compile_follows_self_and_dynamic_sizes_in_one_graph():
    class Head(nn.Module):
        top = 9.0

        @tc.contract(require=[lambda self, x: x < self.top, lambda returns: len(returns) % 2 == 1])
        def forward(self, x):
            return x * 2

    graphs = []
    torch.compiler.reset()
    head = Head()
    compiled = torch.compile(
        head, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    compiled(torch.ones(3)), compiled(torch.ones(5))
    assert len(graphs) == 1
    with violation("return", "require"):
        compiled(torch.ones(4))
    head.top = 1.0
    with violation("", says="lambda>(self, x)"):
        compiled(torch.ones(3))


def test_torch_compile_runs_one_that_breaks_the_graph_eagerly():
    torch.compiler.reset()
    checked = tc.contract(require=lambda boxes: np.all(corners(boxes).tolist()))(same)
    compiled = torch.compile(lambda boxes: checked(boxes) * 2, backend="eager")
    compiled(torch.tensor(GOOD))
    with violation("boxes", "require"):
        compiled(torch.tensor(BAD))


def test_torch_compile_tells_the_specs_of_two_functions_apart():
    torch.compiler.reset()
    compiled = torch.compile(lambda x, spec: tc.check(x, spec) * 2, fullgraph=True, backend="eager")
    compiled(torch.tensor(BAD), tc.Spec("float[n 4]", require=lambda boxes: boxes < 9))
    with violation("value", says="corners"):
        compiled(torch.tensor(BAD), BOXES)


def test_a_spec_with_a_function_can_be_made_in_compiled_code():
    def body(x):
        tc.check([x], tc.Each(tc.Spec("[n 4]", require=lambda boxes: boxes < 9) | None))
        return tc.check(x, tc.Spec("[n 4]", require=["n > 0", corners])) * 2

    mode = modes.MODES["torch-compile"]
    mode.run(body, torch.tensor(GOOD))
    for boxes, name in ((BAD, "corners"), (GOOD * 9, "lambda")):
        with violation("value", says=name):
            mode.run(body, torch.tensor(boxes))


def test_a_warm_contract_says_that_a_jit_trace_drops_it():
    checked = tc.contract(require=corners)(same)
    checked(torch.tensor(GOOD))
    with pytest.warns(tc.UncheckedWarning, match="torch.jit.trace"):
        torch.jit.trace(lambda boxes: checked(boxes) * 2, torch.tensor(GOOD), check_trace=False)


def test_autograd_records_nothing_of_it_so_a_checkpoint_still_agrees():
    calls = []
    checked = tc.contract(require=counting(calls, lambda x: (x * x).exp() > 0))(same)
    x = torch.ones(2, requires_grad=True)
    with tc.configure(values_every=2):
        checkpoint(lambda x: checked(x).sin(), x, use_reentrant=False).sum().backward()
    assert len(calls) == 1 and torch.equal(x.grad, x.detach().cos())


@pytest.mark.parametrize("vmap", [torch.vmap, jax.vmap], ids=["torch", "jax"])
def test_vmap_holds_each_sample_to_it(vmap):
    convert = torch.tensor if vmap is torch.vmap else jnp.asarray
    checked = vmap(tc.contract("float[n 4]", require=corners)(same))
    checked(convert(np.stack([GOOD, GOOD])))
    with violation("boxes"):
        jax.block_until_ready(checked(convert(np.stack([GOOD, BAD]))))


def test_jax_differentiates_the_body_alone():
    checked = tc.contract(require=lambda x: jnp.linalg.norm(x) < 1)(lambda x: (x * 3).sum())
    for gradient in (jax.grad(checked), jax.jit(jax.grad(checked))):
        assert gradient(jnp.zeros(2)).tolist() == [3, 3]
        with violation("x"):
            gradient(jnp.ones(2)).block_until_ready()


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_a_tape_watches_no_variable_that_only_it_reads(wrap):
    weight, top = tf.Variable(2.0), tf.Variable(9.0)
    checked = tc.contract("[n]", require=lambda x: x < top)(lambda x: x * weight)

    @wrap
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = checked(x)
        return tape.gradient(loss, tape.watched_variables())

    for _ in range(2):
        assert list(map(float, gradients(tf.ones(3)))) == [3]


def test_a_session_runs_it_for_a_result_that_has_no_spec():
    checked = tc.contract(require=lambda returns: corners(returns["boxes"]))(lambda x: {"boxes": x})
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        boxes = tf.compat.v1.placeholder(tf.float32)
        result = checked(boxes)
        session.run(result, {boxes: GOOD})
        with violation("return"):
            session.run(result, {boxes: BAD})


def test_its_error_names_the_contract_though_keras_makes_it_anew():
    layer = tc.contract(require=lambda inputs: 1 / 0)(keras.layers.Identity())
    with pytest.raises(ZeroDivisionError, match="of the contract in Identity.call"):
        layer(GOOD)


def test_autograph_converts_one_that_branches_on_a_tensor():
    def ordered(low, high):
        return low < high and high < 9

    checked = tf.function(tc.contract(require=ordered)(lambda low, high: low))
    checked(tf.constant(1), tf.constant(2))
    with violation("", says="ordered"):
        checked(tf.constant(1), tf.constant(9))


@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_keras_fit_stops_at_the_step_under_watch(xla):
    def fit(boxes):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        loss = tc.contract("[b 4]", require=lambda y_true: corners(y_true))(keras.losses.Huber())
        model.compile("sgd", loss, jit_compile=xla)
        model.fit(boxes, boxes, 1, shuffle=False, verbose=0, callbacks=[Watch()])

    fit(GOOD)
    with violation("y_true", "require", ["False at [0, 1]", "at step 3"]) as caught:
        fit(BAD)
    assert caught.type is tc.ContractError


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "torch.compile"])
def test_a_watch_of_pytorch_defers_it_to_the_end_of_the_step(compiled):
    if compiled and not compiled_clauses.is_available():
        pytest.skip("an older PyTorch asserts in the graph")
    torch.compiler.reset()
    model = nn.Sequential(tc.contract(require=lambda input: corners(input))(nn.Linear(4, 1)))
    run = torch.compile(model, backend="aot_eager") if compiled else model
    optimizer, reached = torch.optim.SGD(model.parameters(), 0.01), []
    run(torch.tensor(GOOD))
    torch.compiler.reset()
    with violation("input", "require", ["False at [2, 1]", "at step 2"]):
        with tc.watch(run, optimizer, defer=True):
            for boxes in (GOOD, BAD):
                optimizer.zero_grad()
                reached.append(run(torch.tensor(boxes)).mean())
                reached[-1].backward()
                optimizer.step()
    assert len(reached) == 2


def test_a_watch_of_jax_defers_it():
    step = tc.watch(jax.jit(tc.contract("[n 4]", require=corners)(same)), defer=True)
    step(GOOD)
    with violation("boxes", "require", "False at [2, 1]") as caught:
        step(BAD)
    assert caught.type is tc.ContractError
