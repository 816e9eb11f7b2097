"""`torch.compile` and `torch.export`."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensor_contracts as tc
from tensor_contracts.backends.torch import private
from tests.backends.test_torch import Head
from tests.expect import python, violation

DROPS_ASSERTS = private.inductor_drops_asserts()
needs_asserts = pytest.mark.skipif(DROPS_ASSERTS, reason="this release's inductor drops asserts")


class Graphs(list):
    """A backend that keeps what it was given to compile."""

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph.forward

    def operations(self):
        return [[n.target for n in g.graph.nodes if n.op.startswith("call")] for g in self]


def compile_counting(function, **options):
    torch.compiler.reset()
    graphs = Graphs()
    return torch.compile(function, backend=graphs.__call__, **options), graphs


def plain_loss(pred, target):
    return ((pred - target) ** 2).sum()


def box_loss(target="float[b 4]"):
    return tc.contract("float[b 4]", target, returns="pred.dtype[]", device="same")(plain_loss)


@pytest.mark.parametrize("dynamic", [False, None, True])
def test_graphs_are_those_of_the_undecorated_function(dynamic):
    def operations(function):
        compiled, graphs = compile_counting(function, fullgraph=True, dynamic=dynamic)
        for rows in (8, 8, 6, 5, 8):
            assert compiled(torch.ones(rows, 4), torch.zeros(rows, 4)) == rows * 4
            function(torch.ones(rows, 4), torch.zeros(rows, 4))  # nor does an eager call recompile
        return compiled, graphs.operations()

    compiled, with_contract = operations(box_loss())
    assert with_contract == operations(plain_loss)[1]
    with violation("target", kind="shape", says="size 1 on axis 0, but b = 8"):
        compiled(torch.ones(8, 4), torch.zeros(1, 4))


def test_value_clause_under_inductor_fails_or_is_told_of():
    torch.compiler.reset()
    compiled = torch.compile(tc.contract("[n] finite")(lambda x: x + 1), fullgraph=True)
    with pytest.warns(tc.UncheckedWarning, match="inductor") if DROPS_ASSERTS else violation("x"):
        compiled(torch.full((3,), torch.nan))
    with violation("x", "rank"):
        compiled(torch.ones(2, 2))


@needs_asserts
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(box_loss("[b 4] in [0, 1]"), fullgraph=True, dynamic=dynamic)
    assert compiled(torch.ones(80_000, 4), torch.zeros(80_000, 4)) == 320_000
    with violation("target", says="in [0, 1]"):
        compiled(torch.ones(80_000, 4), torch.full((80_000, 4), 2.0))
    with violation("target", says=("8", "1")):
        compiled(torch.ones(8, 4), torch.zeros(1, 4))


@needs_asserts
def test_failed_value_does_not_abort_a_threaded_kernel():
    done = python(
        """
        import torch, tensor_contracts as tc
        declare = tc.contract("[n] finite", returns="[n] finite")
        f = torch.compile(declare(lambda x: x.exp() + x.sum()))
        try:
            f(torch.full((1_000_000,), torch.nan))
        except RuntimeError as error:
            print(error)
        """,
        OMP_NUM_THREADS="2",
    )
    assert "Contract violated" in done.stdout


def test_twenty_functions_each_compile_once():
    torch.compiler.reset()
    graphs = Graphs()
    for i in range(20):
        scope = {}
        exec(f"def f(x): return x + {i}", scope)
        compiled = torch.compile(
            tc.contract("[n]")(scope["f"]), backend=graphs.__call__, fullgraph=True
        )
        assert compiled(torch.zeros(2))[0] == compiled(torch.zeros(2))[0] == i
    assert len(graphs) == 20


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=needs_asserts)])
def test_data_dependent_sizes_are_checked_in_the_graph(backend):
    total = tc.contract("[n]", "[n]")(lambda x, y: x.sum() + y.sum())
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, error_on_recompile=True):
        compiled = torch.compile(
            lambda a, b: total(a[a > 0], b[b > 0]), fullgraph=True, backend=backend
        )
        assert compiled(torch.tensor([1.0, -1, 1]), torch.tensor([-1.0, 2, 2])) == 6
        assert compiled(torch.tensor([1.0, -1, -1]), torch.tensor([-1.0, -2, 2])) == 3
        with violation("y"):
            compiled(torch.tensor([1.0, 1, 1]), torch.tensor([-1.0, -2, 2]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_graph_break_in_the_body_adds_no_graph(dynamic):
    def plain(x):
        x = x * 2
        torch._dynamo.graph_break()
        return x[: int(x[0])] + 1

    def operations(function):
        compiled, graphs = compile_counting(lambda x: function(x.sin().ceil()), dynamic=dynamic)
        for _ in range(3):
            assert compiled(torch.ones(2)).tolist() == [3, 3]
        return compiled, graphs.operations()

    compiled, with_contract = operations(tc.contract("[n] finite", returns="[n] finite")(plain))
    with violation("return", kind="shape"):
        compiled(torch.ones(3))
    assert with_contract == operations(plain)[1]


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict):
    class Loss(nn.Module):
        @tc.contract("float[b 4]", "float[b 4] in [0, b]", returns="[]")
        def forward(self, pred, target):
            return plain_loss(pred, target)

    rows = {0: torch.export.Dim("rows")}
    example = (torch.ones(8, 4), torch.zeros(8, 4))
    program = torch.export.export(
        Loss(), example, dynamic_shapes=(rows, rows), strict=strict
    ).module()
    assert program(torch.ones(3, 4), torch.full((3, 4), 3.0)) == 48
    with violation("target"):
        program(torch.ones(3, 4), torch.full((3, 4), 4.0))
    with violation("target", kind="shape", says=("8", "1")):
        torch.export.export(Loss(), (torch.ones(8, 4), torch.ones(1, 4)), strict=strict)


@pytest.mark.parametrize(
    "make", [Head, lambda: tc.contract("self.dtype[b 4] @self")(nn.Linear(4, 2))]
)
def test_module_compiles_and_exports(make):
    module, x = make(), torch.rand(3, 4)
    compiled, graphs = compile_counting(module, fullgraph=True)
    assert torch.equal(compiled(x), module(x))
    assert len(graphs) == 1
    exports_strictly = torch.__version__ >= "2.9" or "forward" not in vars(module)
    for strict in {False, exports_strictly}:
        assert torch.equal(torch.export.export(module, (x,), strict=strict).module()(x), module(x))
    with torch.autocast("cpu", torch.bfloat16):
        compiled(x.bfloat16())
    for wrong in (x.double(), x.to("meta")):
        with pytest.raises(tc.ContractError):
            compiled(wrong)


def test_blocks_of_one_class_share_their_graph():
    class Block(nn.Module):
        def forward(self, x):
            return x + 1

    torch.compiler.reset()
    graphs = Graphs()
    for _ in range(12):
        torch.compile(tc.contract("[n]")(Block()), backend=graphs.__call__)(torch.ones(2))
    assert len(graphs) == 1


def test_checkpoint_and_vmap_inside_a_compiled_function():
    loss = box_loss("[b 4] finite")
    step = lambda a, b: checkpoint(loss, a, b, use_reentrant=False)  # noqa: E731
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    pred = torch.ones(8, 4, requires_grad=True)
    compiled(pred, torch.zeros(8, 4)).backward()
    assert pred.grad.eq(2).all()
    with violation("target"):
        compiled(pred, torch.full((8, 4), torch.nan))
    mapped = torch.compile(torch.vmap(loss), fullgraph=True, backend="aot_eager")
    with pytest.warns(tc.UncheckedWarning, match="vmap"):
        assert mapped(torch.ones(2, 8, 4), torch.zeros(2, 8, 4)).tolist() == [32, 32]
    with violation("target", kind="shape"):
        mapped(torch.ones(2, 8, 4), torch.zeros(2, 1, 4))


def test_undeclared_parts_cause_no_recompile():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        name: str

    counts = []
    for declare in (lambda f: f, tc.contract({"x": "[n]"}, ("[n]", ...))):
        function = declare(lambda batch, pair, step: batch.x + pair[0])
        compiled, graphs = compile_counting(function, fullgraph=True)
        for name in "abc":
            compiled(Batch(torch.ones(2), name), (torch.ones(2), name), ord(name))
        counts.append(len(graphs))
    assert counts[0] == counts[1]
    with violation("batch.x", kind="rank"):
        compiled(Batch(torch.ones(2, 2), "d"), (torch.ones(2), "d"), 0)


def test_sizes_are_read_before_the_body_changes_them():
    @tc.contract(x="[t d]", returns="[{len(cache)}+1 t d]")
    def grow(x, cache):
        cache.append(x.clone())
        return torch.stack(cache)

    for function in (grow, grow, compile_counting(grow, fullgraph=True)[0]):
        assert function(torch.ones(2, 3), [torch.ones(2, 3)]).shape == (2, 2, 3)


def test_numpy_and_python_values_in_compiled_code():
    function = tc.contract("np.float64[n] finite", "int[] in [0, n)", "float[]")(
        lambda x, i, by: x[0] * by
    )
    compiled, _ = compile_counting(function, fullgraph=True, dynamic=True)
    assert compiled(np.ones(3), 2, 2.0) == 2
    with violation("i"):
        compiled(np.ones(3), 3, 2.0)


def test_generator_and_stacked_decorator_in_compiled_code():
    @tc.contract("[b d]", returns="[d]")
    def rows(x):
        yield from (x[0], x[1])

    @tc.contract(x="[b 3]")
    @torch.no_grad()
    def total(x):
        return sum(row for row in rows(x))

    compiled, _ = compile_counting(total, fullgraph=True)
    assert compiled(x=torch.ones(2, 3)).tolist() == [2, 2, 2]
    with violation("x"):
        compiled(x=torch.ones(2, 4))


def test_contract_above_a_compiled_function_is_kept():
    function = tc.contract("[2]")(torch.compile(lambda x: x + 1, backend="eager"))
    with violation("x"):
        torch.compile(function, backend="eager")(torch.ones(3))


def test_modes_in_compiled_code():
    compiled, graphs = compile_counting(box_loss("[b 4] finite"), fullgraph=True)
    bad = torch.ones(8, 4), torch.zeros(1, 4)
    with tc.configure(mode="off"):
        assert compiled(*bad) == 32
    with tc.configure(mode="warn", values_every=0), pytest.warns(tc.ContractWarning):
        assert compiled(*bad) == 32
    with tc.configure(mode="warn"), pytest.warns(tc.UncheckedWarning, match="cannot log"):
        compiled(torch.ones(8, 4), torch.zeros(8, 4))
    with violation("target"):
        compiled(*bad)
    graphs.clear()
    for every in (1, 3, 3, 3):
        with tc.configure(values_every=every), violation("target"):
            compiled(torch.ones(8, 4), torch.full((8, 4), torch.nan))
    assert len(graphs) == 1


def test_first_use_of_the_package_may_be_inside_a_trace():
    done = python("""
        import torch, tensor_contracts as tc
        @torch.compile(fullgraph=True, backend="eager")
        def first(xs):
            return tc.check(xs, tc.Each("float[n]", 2))[0] + 1
        print(first([torch.ones(1), torch.ones(1)]).item())
    """)
    assert done.stdout == "2.0\n"


@pytest.mark.parametrize(
    ("spec", "values", "bad"),
    [
        ("float[] in (0, 1)", [i / 20 for i in range(1, 14)], 1.5),
        ("int[] in [2, 20)", range(2, 15), 25),
    ],
)
def test_value_clause_on_a_python_number_adds_no_compile(spec, values, bad):
    x, counts = torch.ones(2), []
    for declare in (lambda f: f, tc.contract(scale=spec)):
        torch.compiler.reset()
        counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
        run = torch.compile(declare(lambda x, scale: x * scale), fullgraph=True, backend=counter)
        assert all(torch.equal(run(x, value), x * value) for value in values)
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]
    with violation("scale"):
        run(x, bad)


def test_hints_go_by_the_real_sizes_behind_symbolic_ones():
    run, _ = compile_counting(tc.contract("[b c]", "[b c]")(lambda x, y: x), dynamic=True)
    for shape, hinted in (((6, 3), False), ((3, 5), True)):
        with violation("y") as caught:
            run(torch.ones(5, 3), torch.ones(shape))
        assert ("look swapped" in str(caught.value)) == hinted


def test_contract_on_a_compiled_module_has_the_parameters_of_the_module():
    model = tc.contract("[b 3]", "[b 4]")(torch.compile(nn.Bilinear(3, 4, 1), backend="eager"))
    for one in (model, copy.deepcopy(model)):
        assert one(torch.ones(2, 3), torch.ones(2, 4)).shape == (2, 1)
        with violation("input2", "shape"):
            one(torch.ones(2, 3), input2=torch.ones(1, 4))


def test_module_that_hides_its_parameters_is_refused_positional_specs():
    class Relay(nn.Module):
        def forward(self, *args, **kwargs):
            return args[0]

    with pytest.raises(tc.SpecError, match="cannot be told apart"):
        tc.contract("[b 3]", "[b 4]")(Relay())
    assert tc.contract("[b 3]")(Relay())(torch.ones(2, 3)).shape == (2, 3)


@needs_asserts
@pytest.mark.parametrize("given_as", ["setting", "option"])
def test_inductor_without_asserts_in_gpu_kernels_is_announced(given_as):
    torch.compiler.reset()
    off = {"assert_indirect_indexing": False}
    compiled = torch.compile(
        box_loss("[b 4] finite"), options=off if given_as == "option" else None
    )
    with torch._inductor.config.patch(off if given_as == "setting" else {}):
        with pytest.warns(tc.UncheckedWarning, match="assert_indirect_indexing=False"):
            assert compiled(torch.ones(2, 4), torch.zeros(2, 4)) == 8


def test_deque_fits_a_tuple_of_specs_as_it_does_eagerly():
    checked = tc.contract(pair=("[b]", "[b]"))(lambda pair: pair[0] + pair[1])
    compiled, _ = compile_counting(checked, fullgraph=True)
    assert compiled(collections.deque([torch.ones(2), torch.ones(2)])).tolist() == [2, 2]
    with violation("pair[1]", "shape"):
        compiled(collections.deque([torch.ones(2), torch.ones(1)]))


SCALE = {"by": 2}


def test_our_own_code_leaves_no_guards_and_the_users_keeps_its_own(monkeypatch):
    names = []

    def note(guards):
        names.extend(guard.name for guard in guards)
        return [True] * len(guards)

    function = tc.contract("float[b]", returns="float[b]")(lambda x: torch.relu(x) * SCALE["by"])
    compiled = torch.compile(function, backend="eager", options={"guard_filter_fn": note})
    assert compiled(-torch.ones(2)).tolist() == [0, 0]
    assert [name for name in names if "traced_call" in name and ".settings" not in name] == []
    assert any(name.endswith(".settings.for_graphs") for name in names)
    monkeypatch.setattr(torch, "relu", torch.abs)
    monkeypatch.setitem(SCALE, "by", 3)
    assert compiled(-torch.ones(2)).tolist() == [3, 3]
