"""PyTorch, eagerly: kinds of tensor, devices, transforms, and modules."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensor_contracts as tc
from tensor_contracts.backends.torch import elements
from tensor_contracts.backends.value_tests import ValueTest
from tests.expect import violation


@tc.contract("float[b 4] finite", "float[b 4]", returns="float[]")
def box_loss(pred, target):
    return ((pred - target) ** 2).sum()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.act, self.linear = 2, nn.ReLU(), nn.Linear(4, 2)

    @tc.contract(x="self.dtype[b 4]", returns="x.dtype[b {self.classes}]", device="self")
    def forward(self, x):
        return self.linear(self.act(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    pred = torch.ones(8, 4, requires_grad=True)
    checkpoint(box_loss, pred, torch.zeros(8, 4), use_reentrant=reentrant).backward()
    assert pred.grad.eq(2).all()
    with violation("target", says=("8", "1")):
        checkpoint(box_loss, pred, torch.zeros(1, 4), use_reentrant=reentrant)
    gc.collect()  # after any error, older PyTorch keeps the checkpoint's hooks until then


@pytest.mark.parametrize("transform", [lambda f: f, torch.func.grad])
def test_vmap_sees_one_sample(transform):
    mapped = torch.vmap(transform(box_loss))
    for _ in range(2):
        assert mapped(torch.ones(3, 8, 4), torch.zeros(3, 8, 4)).flatten()[0] in (32, 2)
    with violation("target", says=("8", "1")):
        mapped(torch.ones(3, 8, 4), torch.zeros(3, 1, 4))
    with violation("pred", kind="value"):
        mapped(torch.full((3, 8, 4), torch.nan), torch.zeros(3, 8, 4))


def test_sum_under_vmap_is_over_the_samples_own_axis():
    mapped = torch.vmap(tc.contract("[t] sums to 1 over t")(lambda p: p), in_dims=1)
    for _ in range(2):
        mapped(torch.rand(5, 3).softmax(0))
    with violation("p", kind="value"):
        mapped(torch.rand(5, 3).softmax(1))


def test_autocast_lets_float32_and_its_dtype_pass_for_each_other():
    head = Head()
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            assert head(torch.ones(8, 4)).dtype == head(torch.ones(8, 4).bfloat16()).dtype
        with violation("x", kind="dtype"):
            head(torch.ones(8, 4).half())
        with violation("target", says=("8", "1")):
            box_loss(torch.ones(8, 4), torch.ones(1, 4))
    with violation("x", kind="dtype"):
        head(torch.ones(8, 4).bfloat16())


def test_module_is_followed_as_it_moves():
    head = Head()
    for _ in range(2):
        head(torch.ones(1, 4))
    with violation("x", kind="device", says="x is on meta, but self is on cpu"):
        head(torch.ones(1, 4, device="meta"))
    head.to("meta", torch.float64)
    head(torch.ones(1, 4, device="meta", dtype=torch.float64))
    with violation("x", kind="device"):
        head(torch.ones(1, 4, dtype=torch.float64))
    head.linear = nn.Linear(4, 2)
    head(torch.ones(1, 4))
    with violation("x", kind="dtype"):
        head(torch.ones(1, 4, dtype=torch.float64))


@pytest.mark.parametrize("device", ["same", "x"])
def test_contracts_device_leaves_cpu_scalars_aside(device):
    scale = tc.contract("[n]", "[...]", device=device)(lambda x, by: x)
    on_meta = torch.ones(2, device="meta")
    for _ in range(2):
        scale(on_meta, torch.tensor(2.0)), scale(on_meta, 2.0), scale(on_meta, on_meta)
    with violation("by", kind="device"):
        scale(on_meta, torch.ones(2))


def test_named_device():
    assert tc.check(torch.ones(2, device="meta"), "[2] @cuda:1 in [5, 6]").is_meta
    tc.check(torch.ones(2), "[2] @CPU")
    with violation("value", kind="device"):
        tc.check(torch.ones(2), "[2] @gpu")


def test_device_can_be_read_from_a_device_argument():
    move = tc.contract(returns="[...] @device")(lambda x, device: x)
    move(torch.ones(2), torch.device("cpu")), move(torch.ones(2), "cpu")
    with violation("return", kind="device"):
        move(torch.ones(2), "meta")


def test_module_with_no_weights_cannot_give_a_device():
    with pytest.warns(tc.UncheckedWarning, match="no device"):
        tc.contract("[n]", device="self")(nn.ReLU())(torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_ragged_axis_matches_only_the_wildcard(layout):
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(5, 3)], layout=layout)
    tc.check(nested, "float32[2 _ 3] finite in 1 sums to 3 over -1")
    for spec in ("[2 t 3]", "[*batch 3]", "[2 _ 4]", "[2 _ 3] in 0"):
        with violation("value"):
            tc.check(nested, spec)


@pytest.mark.filterwarnings("ignore:.*(beta|invariant)")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensor_has_its_zeros(sparse):
    eye = sparse(torch.eye(3))
    for _ in range(2):
        tc.check(eye, "float32[n n] in [0, 1] sums to 1 over 0")
    with violation("value", kind="value"):
        tc.check(eye, "[n n] in (0, 1]")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool])
def test_values_of_unusual_dtypes(dtype):
    for _ in range(2):
        tc.check(torch.ones(2).to(dtype), "[2] finite in [1, 2]")
    with violation("value", kind="value"):
        tc.check(torch.zeros(2).to(dtype), "[2] finite in [1, 2]")


def test_parameter_is_a_tensor():
    tc.check(nn.Parameter(torch.ones(2)), "torch.float[2] finite")
    with violation("value", kind="type"):
        tc.check(nn.Parameter(torch.ones(2)), "np.float32[2]")


def test_flags_for_one_read_from_a_device():
    within = ValueTest("in", ((0.0, False, 1.0, True),))
    good = [
        elements.flag(torch.zeros(3), within),
        elements.flag(torch.ones(0), ValueTest("finite")),
    ]
    assert elements.read_flags(good)
    assert not elements.read_flags([*good, elements.flag(torch.ones(3), within)])
    assert not elements.read_flags(
        [elements.flag(torch.tensor([0, torch.nan]), ValueTest("finite"))]
    )


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replicated(module):
    replica = module._replicate_for_data_parallel()
    replica._former_parameters = {}
    for name, parameter in module._parameters.items():
        setattr(replica, name, parameter.detach().clone())
        replica._former_parameters[name] = getattr(replica, name)
    return replica


COPIES = [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]


@pytest.mark.parametrize("duplicate", [*COPIES, replicated])
def test_instance_stays_itself_and_its_copy_uses_its_own_weights(duplicate):
    linear = nn.Linear(4, 2)
    assert tc.contract("self.dtype[b 4]", returns="[b 2]", device="self")(linear) is linear
    assert list(linear.state_dict()) == ["weight", "bias"]
    twin = duplicate(linear)
    assert type(twin) is nn.Linear
    with torch.no_grad():
        twin.weight.zero_(), twin.bias.zero_()
    assert not twin(torch.ones(3, 4)).any()
    assert linear(torch.ones(3, 4)).any()
    with violation("input", kind="rank"):
        twin(torch.ones(4))
    assert nn.Linear(4, 2)(torch.ones(4)).shape == (2,)


@pytest.mark.parametrize("duplicate", COPIES)
def test_module_with_a_contracted_method_copies(duplicate):
    with violation("x", kind="shape"):
        duplicate(Head())(torch.ones(1, 5))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("make", [Head, lambda: tc.contract("[b 4]", returns="[b _]")(Plain())])
@pytest.mark.parametrize("tool", ["trace", "fx"])
def test_tracers_keep_working_and_say_that_checks_are_lost(tool, make, warm, recwarn):
    module, x = make(), torch.rand(3, 4)
    if warm:
        module(x)
    traced = torch.jit.trace(module, x) if tool == "trace" else torch.fx.symbolic_trace(module)
    assert torch.equal(traced(x[:2]), module(x[:2]))
    assert not [w for w in recwarn if w.category is torch.jit.TracerWarning]


class Plain(nn.Module):
    def forward(self, x):
        return x * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_lost_checks_are_announced():
    def double(x):
        return x * 2

    for tool in (
        lambda f: torch.jit.trace(f, torch.ones(2)),
        torch.fx.symbolic_trace,
        torch.jit.script,
    ):
        with pytest.warns(tc.UncheckedWarning, match="double"):
            assert tool(tc.contract("[n]")(double))(torch.ones(2))[0] == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules_can_be_scripted():
    head, x = Head(), torch.rand(3, 4)
    assert torch.equal(torch.jit.script(head)(x), head(x))
    linear = tc.contract("[b 4] finite")(nn.Linear(4, 2))
    with pytest.warns(tc.UncheckedWarning, match="jit.script"):
        assert torch.equal(torch.jit.script(linear)(x), linear(x))


def test_random_state_and_gradients_are_untouched():
    def run(loss):
        torch.manual_seed(0)
        pred = torch.rand(8, 4, requires_grad=True)
        loss(pred, torch.rand(8, 4)).backward()
        return pred.grad, torch.rand(1)

    assert all(map(torch.equal, run(box_loss), run(box_loss.__wrapped__)))


def test_sums_that_were_made_in_half_precision():
    logits = torch.randn(64, 100, generator=torch.Generator().manual_seed(0))
    upcast = logits.bfloat16().softmax(-1).float()
    with torch.autocast("cpu", torch.bfloat16):
        assert tc.check(upcast, "[b c] sums to 1 over c") is upcast
    with violation("value", "value", "half precision"):
        tc.check(upcast, "[b c] sums to 1 over c")
    with violation("value", "value") as caught:
        tc.check(logits.softmax(0), "[b c] sums to 1 over c")
    assert "Hint" not in str(caught.value)


@pytest.mark.parametrize(
    ("clause", "make"),
    [
        ("norm 1 over c", lambda x: torch.nn.functional.normalize(x).float()),
        ("norm 1 over c", lambda x: x.float() / x.norm(dim=1, keepdim=True)),
        ("sums to 1 over c", lambda x: x.softmax(1).float()),
        ("exp sums to 1 over c", lambda x: x.log_softmax(1).float()),
        ("in [-1, 1]", lambda x: (x.tanh() * 1.01).float()),
    ],
)
def test_miss_by_half_precision_gets_a_tolerance_that_serves(clause, make):
    upcast = make(torch.randn(64, 100, generator=torch.Generator().manual_seed(0)).bfloat16())
    with violation("value", "value", "add 'within") as caught:
        tc.check(upcast, f"[b c] {clause}")
    cure = str(caught.value).split("add '")[1].split("'")[0]
    tc.check(upcast, f"[b c] {clause} {cure}")
    for wrong, spec in ((upcast * 1.5, clause), (upcast, f"{clause} within 1e-6")):
        with violation("value", "value") as caught:
            tc.check(wrong, f"[b c] {spec}")
        assert "add 'within" not in str(caught.value)
