"""`watch` under `torch.compile`, whichever of the model and its compiled form it is given."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import tensor_contracts as tc
from tests.expect import violation
from tests.training.networks import Apply, Around, Signs, log_of_negative, root_of_zero, sgd, train


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["watch the compiled", "watch the original", "in place"])
def compile_(request):
    """Gives the model to watch and the one to call."""

    def compile_(model, backend="aot_eager"):
        if request.param == "in place":
            model.compile(backend=backend, fullgraph=True)
            return model, model
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        return (compiled if request.param == "watch the compiled" else model), compiled

    return compile_


@pytest.mark.parametrize(
    ("function", "says"), [(log_of_negative, "forward"), (root_of_zero, "backward")]
)
def test_a_nan_is_traced(compile_, function, says):
    watched, called = compile_(Around(function))
    with violation("body.middle", "value", says), tc.watch(watched, optimizer := sgd(watched)):
        train(called, optimizer, [torch.randn(5, 4)])


@pytest.mark.parametrize(
    ("images", "path", "says"),
    [
        (torch.zeros(4, 3, 32, 32, dtype=torch.uint8), "conv1", "input.float()"),
        (torch.zeros(4, 32, 32, 3), "conv1", "input.permute(0, 3, 1, 2)"),
        (torch.zeros(4, 3, 52, 52), "Signs", "fc1 should then have 9600"),
    ],
)
def test_the_classifiers_faults(compile_, images, path, says):
    watched, called = compile_(Signs(), "eager")
    with tc.watch(watched), violation(path, says=says):
        called(images)


def test_a_stock_container_that_was_compiled_before_the_watch():
    model = nn.Sequential(nn.Linear(4, 4), Apply(torch.log))
    compiled = torch.compile(model, backend="eager")
    compiled(torch.randn(5, 4))
    with tc.watch(model), violation("1", "value"):
        compiled(torch.randn(5, 4))


def test_no_graph_is_added_and_the_losses_are_the_same(compile_):
    model, batches = Around(), [torch.randn(5, 4) for _ in range(3)]
    twin = torch.compile(copy.deepcopy(model), backend="aot_eager")
    expected = train(twin, sgd(twin), batches)
    torch.compiler.reset()
    watched, called = compile_(model, counter := CompileCounterWithBackend("aot_eager"))
    optimizer = sgd(model)
    losses = train(called, optimizer, batches[:1])
    with tc.watch(watched, optimizer):
        losses += train(called, optimizer, batches[1:2])
    losses += train(called, optimizer, batches[2:])
    assert losses == expected and counter.frame_count == 1


def test_compiling_inside_the_watch_outlasts_it():
    model, counter = Around(), CompileCounterWithBackend("eager")
    with tc.watch(model):
        model.compile(backend=counter)
        with violation("first"):
            model(torch.zeros(2, 5))
    model(torch.zeros(2, 4))
    assert counter.frame_count == 1


def test_a_graph_break_and_a_compiled_block():
    def broken(x):
        torch._dynamo.graph_break()
        return root_of_zero(x)

    whole, part = torch.compile(Around(broken), backend="aot_eager"), Around(root_of_zero)
    part.body["middle"] = torch.compile(part.body["middle"], backend="aot_eager")
    for model in (whole, part):
        with violation("body.middle", "value"), tc.watch(model, optimizer := sgd(model)):
            train(model, optimizer, [torch.randn(5, 4)])


def test_the_compilers_own_errors_pass_untouched():
    model = torch.compile(
        Around(lambda x: x if x.sum() > 0 else -x), backend="eager", fullgraph=True
    )
    with pytest.raises(torch._dynamo.exc.TorchDynamoException), tc.watch(model):
        model(torch.randn(5, 4))


def test_inside_a_compiled_step_only_gradients_are_checked_and_it_says_so():
    model = Around(root_of_zero)
    loss = torch.compile(lambda x: model(x).sum(), backend="aot_eager", fullgraph=True)
    with pytest.warns(tc.UncheckedWarning, match="Only the gradients"), violation("first", "value"):
        with tc.watch(model, optimizer := sgd(model)):
            loss(torch.randn(5, 4)).backward()
            optimizer.step()


def test_a_compiled_optimizer_step():
    model = Around(root_of_zero)
    optimizer = sgd(model)
    with violation("body.middle", "value"), tc.watch(model, optimizer):
        model(torch.randn(5, 4)).sum().backward()
        torch.compile(lambda: optimizer.step(), backend="eager")()
        pytest.fail("the step went ahead")
