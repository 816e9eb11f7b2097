"""`watch(..., defer=True)` on PyTorch: no value clause waits, and a step has one read."""

import contextlib
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tensor_contracts as tc
from tensor_contracts.backends.torch import compiled_clauses

ROWS = torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 0])
COMPILERS = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
keeps_the_operator = pytest.mark.skipif(
    not compiled_clauses.is_available(), reason="an older PyTorch asserts in the graph"
)


@tc.contract("float[b 4] in [0, 1]", returns="float[b 3] finite")
class Head(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)


@tc.contract(scores="float[b c] finite", labels="int[b] in [0, c)")
def hinge(scores, labels):
    return (scores * (labels[:, None] - torch.arange(3))).square().mean()


def made():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), Head())
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def step(model, optimizer, rows=ROWS, labels=LABELS, loss_of=hinge):
    optimizer.zero_grad()
    loss = loss_of(model(rows), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


class Reads(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__")
        return function(*args, **(kwargs or {}))


def failure_in_step(number, defer, compile_=lambda model: model, **batch):
    """The error, and whether the weights are as they were before that step."""
    model, optimizer = made()
    run = compile_(model)
    with pytest.raises(tc.ContractError) as caught, tc.watch(run, optimizer, defer=defer):
        for _ in range(number - 1):
            step(run, optimizer)
        before = model[1].weight.clone()
        step(run, optimizer, **batch)
    return caught.value, torch.equal(before, model[1].weight)


def without_the_table(error):
    return [line for line in str(error).split("\n") if not line.startswith("  ")]


@pytest.mark.parametrize("number", [1, 4])
@pytest.mark.parametrize(
    "batch",
    [{"rows": ROWS * 255}, {"labels": LABELS + 1}, {"rows": ROWS.where(ROWS < 0.8, torch.nan)}],
    ids=["bytes", "labels", "nan"],
)
def test_a_failure_has_the_eager_report_and_comes_before_the_update(number, batch):
    (eager, _), (deferred, is_unchanged) = (failure_in_step(number, x, **batch) for x in (0, 1))
    assert without_the_table(deferred) == without_the_table(eager)
    assert deferred.violations == eager.violations and is_unchanged
    assert f"at step {number}" in str(deferred)


@pytest.mark.parametrize("finite", [True, False])
def test_a_step_has_one_read_and_the_same_losses(finite):
    model, optimizer = made()
    plain = [step(model, optimizer) for _ in range(7)]
    model, optimizer = made()
    with tc.watch(model, optimizer, defer=True, finite=finite):
        losses = [step(model, optimizer) for _ in range(6)]
        with Reads() as reads:
            losses.append(step(model, optimizer))
    assert reads.count == 1 and all(map(torch.equal, losses, plain))


def test_what_is_unread_is_read_when_the_block_ends():
    has_run = False
    with pytest.raises(tc.ContractError, match="labels breaks"), tc.watch(made()[0], defer=True):
        hinge(ROWS[:, :3], LABELS + 1)
        has_run = True
    assert has_run
    with pytest.raises(tc.ContractError):  # and nothing waits afterwards
        hinge(ROWS[:, :3], LABELS + 1)


def test_a_clause_speaks_for_the_error_that_its_body_ran_into():
    loss = tc.contract(input="float[b c]", target="int[b] in [0, c)")(functional.cross_entropy)
    error, _ = failure_in_step(2, True, labels=LABELS + 1, loss_of=loss)
    assert "target breaks 'in [0, c) with c = 3'" in str(error)
    assert isinstance(error.__cause__, IndexError)


def test_of_a_tensor_that_was_changed_afterwards_the_extremes_are_left():
    model, _ = made()
    with pytest.raises(tc.ContractError) as caught, tc.watch(model, defer=True):
        tc.check(x := torch.tensor([0.5, 7.5, 0.0]), "float[n] in [0, 1]", name="share").zero_()
    assert "share breaks 'in [0, 1]': it has 7.5 (some of 3 elements" in str(caught.value)
    assert "test_watch_deferred.py" in str(caught.value) and not x.any()


def test_a_large_activation_is_not_kept_and_is_tested_again_after_a_change():
    with pytest.raises(tc.ContractError) as caught, tc.watch(made()[0], defer=True):
        x = torch.ones(200, 200, requires_grad=True) * 2
        tc.check(x, "float[n n] finite")
        tc.check(x.div_(0), "float[n n] finite")
        storage, x = weakref.ref(x.untyped_storage()), None
        assert storage() is None
    assert "it has inf (some of 40,000 elements)" in str(caught.value)


def test_a_tensor_that_is_spoiled_only_after_its_check_passes():
    with tc.watch(made()[0], defer=True):
        assert tc.check(torch.zeros(3), "float[n] finite").div_(0).isnan().all()


def test_an_item_of_a_list_is_named_by_its_own_index():
    total = tc.contract(tc.Each("float[] in [0, 1]"))(lambda parts: sum(parts))
    parts = [torch.tensor(0.5)] * 3
    total(parts)
    with pytest.raises(tc.ContractError, match=r"parts\[2\]"), tc.watch(made()[0], defer=True):
        total(parts)
        total([*parts[:2], torch.tensor(2.0)])


def test_values_that_choose_between_specs_are_read_at_once():
    either = tc.contract("float[b] in [0, 1] | float[b] in [5, 6]")(lambda x: x)
    with tc.watch(made()[0], defer=True):
        for value in (0.5, 0.5, 5.5):
            either(torch.tensor([value]))
        with pytest.raises(tc.ContractError):
            either(torch.tensor([3.0]))


def test_sums_under_autocast_keep_their_tolerance():
    shares = tc.contract("float[b c] sums to 1 over c")(lambda x: x)
    shares(ROWS.softmax(1))
    with tc.watch(made()[0], defer=True), torch.autocast("cpu", torch.bfloat16):
        assert shares(ROWS.bfloat16().softmax(1).float()).sum(1).ne(1).any()


def test_a_sample_is_named_as_it_is_read():
    data = tc.dataset("float[4] in [0, 1]")(list(ROWS * torch.tensor([[1], [1], [9], [1]])))
    with tc.watch(made()[0], defer=True):
        data[0], data[1]
        with pytest.raises(tc.ContractError, match="2"):
            data[2]


def test_a_function_in_a_loaders_workers_does_not_wait_for_the_watch():
    def collate(batch):
        return hinge(torch.stack(batch)[:, :3], LABELS + 1)

    loader = torch.utils.data.DataLoader(ROWS, 4, collate_fn=collate, num_workers=1)
    with tc.watch(made()[0], defer=True), pytest.raises(tc.ContractError):
        next(iter(loader))


def test_a_clause_of_another_thread_is_read_too():
    with pytest.raises(tc.ContractError), tc.watch(made()[0], defer=True):
        thread = threading.Thread(target=hinge, args=(ROWS[:, :3], LABELS + 1))
        thread.start()
        thread.join()


def test_a_long_loop_with_no_step_is_read_on_the_way():
    calls = 0
    with pytest.raises(tc.ContractError), tc.watch(made()[0], defer=True):
        for calls in range(5000):  # noqa: B007
            hinge(ROWS[:, :3], LABELS + 1)
    assert calls < 4999


def test_the_mode_warn_tells_once_and_goes_on():
    model, optimizer = made()
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning) as seen:
        with tc.watch(model, optimizer, defer=True):
            loss = tc.contract(y="int[b] in [0, 3)")(lambda x, y: x.square().mean())
            for _ in range(3):
                step(model, optimizer, labels=LABELS + 1, loss_of=loss)
    assert len(seen) == 1 and "at step 1" in str(seen[0].message)


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@keeps_the_operator
@COMPILERS
def test_a_compiled_model_fails_with_the_eager_report(backend, fresh_dynamo):
    def compile_(model):
        return torch.compile(model, backend=backend, fullgraph=True)

    eager, _ = failure_in_step(3, False, rows=ROWS * 255)
    error, is_unchanged = failure_in_step(3, True, compile_, rows=ROWS * 255)
    assert str(error) == str(eager).replace("in 1 (Head), ", "") and is_unchanged


@keeps_the_operator
def test_a_compiled_model_compiles_once_and_is_checked_after_the_watch(fresh_dynamo):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    runs = []
    for watch in (tc.watch, lambda *_, **__: contextlib.nullcontext()):
        torch.compiler.reset()
        model, optimizer = made()
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
        with watch(compiled, optimizer, defer=True):
            runs.append([step(compiled, optimizer, ROWS[:n], LABELS[:n]) for n in (3, 2, 3)])
        if watch is tc.watch:
            with pytest.raises(tc.ContractError, match=r"it has 2 at \[0, 0\] \(8 of 8"):
                compiled(torch.full((2, 4), 2.0))
    assert len(graphs) == 2 and all(map(torch.equal, *runs))
    assert "assert_async" not in graphs[0].code and "assert_async" in graphs[1].code


@keeps_the_operator
def test_a_compiled_clause_with_an_open_bound_holds_under_checkpointing(fresh_dynamo):
    def loss(scores, labels):
        return checkpoint(hinge, scores, labels, use_reentrant=False)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    error, is_unchanged = failure_in_step(1, True, labels=LABELS + 1, loss_of=compiled)
    assert "labels breaks 'in [0, c) with c = 3': it has 3 at [2]" in str(error) and is_unchanged


def test_an_export_inside_the_watch_keeps_its_asserts():
    model, _ = made()
    with tc.watch(model, defer=True):
        exported = torch.export.export(model, (ROWS,), strict=True)
    with pytest.raises(RuntimeError, match="Contract violated"):
        exported.module()(ROWS + 1)
