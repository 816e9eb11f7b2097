"""`verify`: the inputs that it makes, the faults that it finds, and what it leaves alone."""

import copy
import dataclasses
import functools
import random
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from jaxtyping import Float
from torch import nn

import tensor_contracts as tc

BACKENDS = ["numpy", "torch", "tensorflow", "jax"]


def calls_of(contract, function=None, backend="numpy", **options):
    """The arguments of each trial of a function of `x` and an optional `y`."""
    calls = []

    def record(x, y=None):
        calls.append((x, y))

    tc.verify(contract(function or record), backend=backend, **options)
    return calls


@pytest.mark.parametrize("backend", BACKENDS)
def test_squeeze_that_drops_a_batch_of_one_is_found(backend):
    def squeeze(x, *axis):
        if backend == "tensorflow":
            import tensorflow as tf

            return tf.squeeze(x, *axis)
        return x.squeeze(*axis)

    contract = tc.contract("float[b 1]", returns="float[b]")
    with pytest.raises(tc.ContractError, match=r"(?s)rank 0.*tried b = 1\..*squeeze\(\)") as caught:
        tc.verify(contract(lambda x: squeeze(x)), backend=backend)
    assert [(one.path, one.kind) for one in caught.value.violations] == [("return", "rank")]
    assert tc.verify(contract(lambda x: squeeze(x, -1)), backend=backend).tried[1] == "b = 1"


@pytest.mark.parametrize("backend", BACKENDS)
def test_inputs_satisfy_dtypes_and_values_in_every_backend(backend):
    @tc.contract(
        "float[b c] sums to 1 over c in [0, 1]",
        "int[b t] in [0, c) or -100",
        {"mask": "bool[b #t]", "pair": ("uint8[3 2*t] in [5, 7]", "float16[] in (-inf, 0)")},
        returns="float[b c]",
    )
    def loss(chances, labels, extra):
        return chances

    verified = tc.verify(loss, backend=backend)
    assert verified.backend == backend and len(verified.tried) >= 5 and not verified.notes


def test_transposed_height_and_width_are_found():
    contract = tc.contract("float[b c h w]", returns="float[b h w c]")
    with pytest.raises(tc.ContractError, match=r"(?s)return.*tried b = 3, c = 8, h = 32, w = 64"):
        tc.verify(contract(lambda x: x.permute(0, 3, 2, 1)), backend="torch")
    tc.verify(contract(lambda x: x.permute(0, 2, 3, 1)), backend="torch")

    @tc.contract("float[b 3 h w]")
    def shade(images):
        *_, w, h = images.shape
        return images * torch.ones(h, w)

    with pytest.raises(tc.ContractError, match="It runs with h = w = 32") as caught:
        tc.verify(shade)
    assert "RuntimeError at test_verify.py:" in str(caught.value)
    assert isinstance(caught.value.__cause__, RuntimeError)


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=batch_first)
        self.norms = nn.Sequential(nn.BatchNorm1d(8), nn.BatchNorm1d(8, track_running_stats=False))

    @tc.contract("float[b t 8]", returns="float[b 8]")
    def forward(self, tokens):
        return self.norms(self.layer(tokens).mean(1))


def test_attention_across_the_batch_is_found():
    tc.verify(Encoder(batch_first=False))
    with pytest.raises(
        tc.ContractError, match=r"(?s)not independent.*b = 3.*batch_first"
    ) as caught:
        tc.verify(Encoder(batch_first=False), independent="b")
    assert caught.value.violations[0].kind == "independent"
    assert "are independent" in str(tc.verify(Encoder(batch_first=True), independent="b"))


@pytest.mark.parametrize(
    ("specs", "sound", "leaky"),
    [
        (("[b d]", "[b d]"), lambda x: x.softmax(1), lambda x: x.softmax(0)),
        (("[t b]", "[t b]"), lambda x: x.cumsum(0), lambda x: x.cumsum(1)),
        (("[b d]", ...), lambda x: {"y": x * 2}, lambda x: {"y": x - x.mean()}),
        (("[b d]", "[b d]"), lambda x: F.dropout(x), lambda x: F.dropout(x.flip(0))),
        (("[b d]", "[b d]"), lambda x: (x - x.max()).softmax(1), lambda x: x / x.max()),
        (("int[b t] in [0, 9)", "[b t]"), lambda x: x + 1, lambda x: x.roll(1, 0)),
        (
            (tc.Each("[?n]", "b"), tc.Each("[]", "b")),
            lambda x: [one.sum() for one in x],
            lambda x: [one.sum() + x[0][0] for one in x],
        ),
    ],
)
def test_independence(specs, sound, leaky):
    contract = tc.contract(specs[0], returns=specs[1])
    tc.verify(contract(sound), backend="torch", independent="b")
    with pytest.raises(tc.ContractError, match="not independent"):
        tc.verify(contract(leaky), backend="torch", independent="b")


def test_independence_that_cannot_be_told_is_not_passed_over():
    noisy = tc.contract("np.float32[b]")(lambda x: x + np.random.default_rng().random())
    with pytest.warns(tc.UncheckedWarning, match="differs between runs"):
        tc.verify(noisy, independent="b")
    with pytest.raises(ValueError, match="nothing that .* returns has the axis b"):
        tc.verify(tc.contract("np.float32[b]", returns="[]")(lambda x: x.sum()), independent="b")


def cnn(pools, kernel=3, head=None):
    blocks = [
        layer
        for i in range(pools)
        for layer in (nn.Conv2d(4 if i else 3, 4, kernel), nn.BatchNorm2d(4), nn.MaxPool2d(2))
    ]
    head = head or [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 6), nn.BatchNorm1d(6)]
    return nn.Sequential(*blocks, nn.Dropout(), *head)


@pytest.mark.parametrize("spec", ["float[b 3 h w]", "float[n c y x]", "float[...]"])
@pytest.mark.parametrize(("pools", "kernel"), [(1, 1), (2, 3), (5, 3)])
def test_pooling_cnn_needs_no_sizes(spec, pools, kernel):
    model = tc.contract(spec, returns="float[_ 6] finite")(cnn(pools, kernel))
    if spec == "float[...]":  # which says nothing of its four axes
        assert tc.verify(model, sizes={"...": (2, 3, 128, 128)}).tried == ["... = [2 3 128 128]"]
    else:
        assert "= 1, " in tc.verify(model).tried[1]


def test_model_for_one_size_asks_for_it():
    head = [nn.Flatten(), nn.Linear(4 * 23 * 23, 6)]
    model = tc.contract("float[b 3 h w]", returns="float[b 6]")(cnn(1, head=head))
    with pytest.raises(tc.ContractError, match=r"(?s)No size .* h = 32, w = 64.*sizes=\{'h': "):
        tc.verify(model)
    verified = tc.verify(model, sizes={"h": 48, "w": 48})
    assert verified.tried == ["b = 5, h = 48, w = 48", "b = 1, h = 48, w = 48"]


def test_view_that_changes_the_batch_is_found():
    @tc.contract("torch.float32[b 6 h w]", returns="[b 6]")
    def pool(maps):
        return F.avg_pool2d(maps, 8).view(-1, 6)

    with pytest.raises(tc.ContractError, match="return has size"):
        tc.verify(pool)


@pytest.mark.parametrize(
    ("make", "spec", "note"),
    [
        (lambda: nn.Linear(37, 2), "float[b t d]", "d was 37"),
        (lambda: nn.LayerNorm(10).double(), "float[*batch d]", "d was 10"),
        (lambda: nn.GRU(6, 4, batch_first=True), "self.dtype[b t d]", "d was 6"),
        (lambda: nn.Conv2d(1, 2, 3), "float[b c h w]", "c was 1"),
        (lambda: nn.Conv1d(1, 2, 400, 160), "float[b 1 t]", "fails with t = 1"),
        (lambda: nn.Conv1d(2, 2, 2), "float[b 2 t]", "fails with t = 1"),
    ],
)
def test_sizes_that_the_weights_fix_are_found_and_told(make, spec, note):
    assert note in str(tc.verify(tc.contract(spec)(make())))


def test_body_that_fails_only_at_one_or_on_the_last_label_is_found():
    with pytest.raises(tc.ContractError, match=r"(?s)IndexError.*tried b = 3, t = 1\."):
        tc.verify(tc.contract("[b t]")(lambda x: x[:, 1]), backend="np")
    table = nn.Embedding(10, 2)
    with pytest.raises(tc.ContractError, match="IndexError"):
        tc.verify(tc.contract("int64[b] in [0, 10]")(lambda ids: table(ids)))


def test_each_name_has_its_own_size_and_then_is_one():
    shapes = [x.shape for x, _ in calls_of(tc.contract("[b 8 t d]"))]
    b, _, t, d = shapes[0]
    assert len({1, 8, b, t, d}) == 5
    assert shapes[1:] == [(1, 8, t, d), (b, 8, 1, d), (b, 8, t, 1)]


def test_optional_arguments_and_alternatives_are_each_tried():
    contract = tc.contract("int64[2] | float[2 3]", {"a": tc.Each("[1] | None")})
    seen = {(x.shape, y and y["a"][1] is None) for x, y in calls_of(contract)}
    assert seen == {((2,), False), ((2,), None), ((2,), True), ((2, 3), False)}

    @tc.contract("[b t]", "bool[b t]")
    def masked(x, mask=None):
        return x * mask

    with pytest.raises(tc.ContractError, match="tried b = 3, t = 8, without mask"):
        tc.verify(masked, backend="torch")


def test_many_axes_broadcasts_and_ragged_lists_are_tried():
    calls = calls_of(tc.contract("[*batch 4]", "[*#batch 4]"))
    assert {x.ndim for x, _ in calls} == {2, 3}
    assert any(y is not None and len(y) == 1 < len(x) for x, y in calls)
    x, y = calls_of(tc.contract(tc.Each("[?n 4]", "b"), tc.Each("[?n]", "b")))[0]
    assert [len(one) for one in x] == [len(one) for one in y] == [8, 9, 10]


@pytest.mark.parametrize(
    "require",
    [
        "d % h == 0",
        "d == h * t",
        "h == t",
        "t > 1000",
        "t % 7 == 3",
        ["d % 64 == 0", "2 < t <= 4", "h < t"],
        "d == 768",
    ],
)
def test_require_is_met(require):
    assert calls_of(tc.contract("[d]", "[h t]", require=require))


@pytest.mark.parametrize(
    ("require", "ends"),
    [
        ("t <= 1024", (1, 1024)),
        ("5 < t < 100", (6, 99)),
        (["t <= 100", "t % 8 == 0", "t >= 10"], (16, 96)),
        ("b * t <= 600", (1, 600)),
        (["t <= s", "s <= 512"], (1, 512)),
        (["s == 2 * t", "s <= 64"], (1, 32)),
    ],
)
def test_limits_that_require_declares_are_tried(require, ends):
    lengths = [x.shape[1] for x, _ in calls_of(tc.contract("[b t]", "[s]", require=require))]
    assert (min(lengths), max(lengths)) == ends


def test_limit_that_the_model_cannot_take_is_found():
    positions = nn.Embedding(16, 4)

    def embed(x):
        return x + positions(torch.arange(x.shape[1]))

    assert "t = 16" in str(tc.verify(tc.contract("[b t 4]", require="t <= 16")(embed)))
    with pytest.raises(tc.ContractError, match="t = 17 is the greatest size that require allows"):
        tc.verify(tc.contract("[b t 4]", require="t <= 17")(embed))
    huge = tc.contract("[b t 4]", require="t <= 1000000000")(embed)
    assert "Not tried: b = 1, t = 1000000000" in str(tc.verify(huge))


@given(
    st.sampled_from(["float32", "float16", "float64", "int64", "int8", "uint8"]),
    st.sampled_from(["", "a", "a b", "a-1 2*b b", "*a 3", "(a b) a", "_ ... #a"]),
    st.integers(0, 100),
    st.integers(2, 10**6),
    st.sampled_from(["[]", "()", "[)", "(]"]),
)
@pytest.mark.filterwarnings("ignore:A dtype is too narrow")
def test_any_satisfiable_spec_gets_inputs(dtype, shape, low, width, ends):
    spec = f"{dtype}[{shape}] finite in {ends[0]}{low}, {low + min(width, 60_000)}{ends[1]}"
    assert calls_of(tc.contract(spec))


def test_arguments_that_the_contract_reads_are_made():
    class Heads(nn.Module):
        dim, longest = 12, 5

        @tc.contract(
            x="[b t {self.dim}]",
            like="x.dtype[{x.shape[0]}] @x",
            returns="[b t {heads} {self.dim}//{heads}]",
            require=["{self.dim} % {heads} == 0", "t <= {self.longest}"],
        )
        def forward(self, like, x, heads, *, scale: Annotated[float, tc.Spec("float[]")] = 1.0):
            assert type(heads) is int and type(scale) is float
            return x.unflatten(-1, (heads, -1))

    assert "heads = 1" in str(tc.verify(Heads()))
    assert all("heads = 4" in one for one in tc.verify(Heads(), sizes={"heads": 4}).tried)


@dataclasses.dataclass
class Batch:
    images: Float[torch.Tensor, "b 3 h w"]
    name: str = "a"


class State(NamedTuple):
    hidden: Annotated[Any, "float[n 4]"]
    cell: Annotated[Any, "float[n 4]"]


def test_annotations_give_structures_and_the_backend():
    @tc.contract
    def step(batch: Batch, state: State, *rest: Annotated[Any, "float[n]"]):
        assert isinstance(batch, Batch) and state.cell.shape[0] == len(rest[1])

    assert tc.verify(step).backend == "torch"
    by_attribute = tc.contract({"ids": "int[b]"})(lambda batch: batch.ids + batch["ids"])
    tc.verify(by_attribute, backend=" PyTorch ")


def test_unbounded_integers_and_masks_raise_no_false_alarm():
    @tc.contract("float[b c]", "int64[b]", returns="float[] finite")
    def loss(logits, labels):
        return F.cross_entropy(logits, labels)

    @tc.contract("float[b t]", "bool[b t]", returns="float[b t] finite")
    def attend(scores, padding):
        return scores.masked_fill(padding, -torch.inf).softmax(-1)

    assert len(tc.verify(loss).tried) == len(tc.verify(attend).tried) == 3


def test_other_kinds_of_target():
    wrong = tc.contract("np.float32[n]", returns="[n]")

    async def later(x):
        return x[1:]

    def items(x):
        yield x
        yield x[1:]

    class Tool:
        @wrong
        def cut(self, x, start):
            return x[start:]

    model = tc.contract("[b 4]", returns="[b 3]")(nn.Linear(4, 2))
    compiled = torch.compile(model, backend="eager")
    cut = functools.partial(Tool().cut, start=1)
    for target in (
        wrong(later),
        wrong(items),
        cut,
        compiled,
        nn.DataParallel(model),
        model.forward,
    ):
        with pytest.raises(tc.ContractError, match="return has size"):
            tc.verify(target)
    tc.verify(functools.partial(Tool().cut, start=0))


@pytest.mark.parametrize("settings", [{"mode": "off"}, {"mode": "warn"}, {"values_every": 0}])
def test_it_checks_whatever_the_settings(settings):
    double = tc.contract("np.float32[b] in [0, 1]", returns="[b] in [0, 1]")(lambda x: 2 + x)
    with tc.configure(**settings):
        with pytest.raises(tc.ContractError, match="return breaks"):
            tc.verify(double)
        assert settings == {"mode": "warn"} or double(np.ones(1, "float32")) == 3


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, max_norm=0.1)
        self.norm, self.drop = nn.BatchNorm1d(4), nn.Dropout().eval()
        self.register_buffer("last", torch.zeros(1))
        self.calls, self.history = 0, []

    @tc.contract("int64[b] in [0, 5)", returns="[b 4]")
    def forward(self, ids):
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        self.cache = self.last = torch.rand(len(ids))
        return self.drop(self.norm(self.table(ids)))


def state_of(model):
    weights = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    modes = [module.training for module in model.modules()]
    grads = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
    chance = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return weights, modes, grads, chance, model.calls, model.history[:], sorted(vars(model))


def test_weights_statistics_modes_and_random_state_are_left_as_they_were():
    model = Stateful()
    optimizer = torch.optim.Adam(model.parameters())
    model.norm.bias.grad = torch.ones(4)

    @tc.contract("int64[b] in [0, 5)", returns="[2]")
    def failing_step(ids):
        model(ids).sum().backward()
        optimizer.step()
        return ids

    before = state_of(model)
    tc.verify(model, independent="b")
    with pytest.raises(tc.ContractError):
        tc.verify(failing_step)
    assert state_of(model) == before and not optimizer.state


def test_lazy_module_stays_lazy():
    model = tc.contract("[b d]", returns="[b 2]")(
        nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    )
    assert len(tc.verify(model, independent="b").tried) == 3
    assert model(torch.ones(2, 99)).shape == (2, 2)


def test_inputs_go_to_the_device_of_the_model():
    model = tc.contract("self.dtype[b 4] @self")(nn.Linear(4, 2))
    assert tc.verify(copy.deepcopy(model).to("meta", torch.bfloat16)).tried == ["b = 3", "b = 1"]


def test_model_that_we_did_not_write():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    model = tc.contract(
        input_ids="int64[b t] in [0, {self.config.vocab_size})",
        attention_mask="int64[b t] in 0 or 1",
        returns={"last_hidden_state": "float[b t 16] finite"},
    )(BertModel(BertConfig(vocab_size=50, num_attention_heads=2, **sizes)))
    with pytest.raises(tc.ContractError, match=r"(?s)without input_ids.*with no default"):
        tc.verify(model)
    only_ids = tc.contract(input_ids="int64[b t] in [0, 50)")(BertModel(model.config))
    assert "without input_ids, since no declared input" in str(tc.verify(only_ids))

    @tc.contract("int64[b t] in [0, 50)", "int64[b t] in 0 or 1", returns="float[b t 16] finite")
    def encode(ids, mask=None):
        return model(ids, attention_mask=mask).last_hidden_state

    assert "are independent" in str(tc.verify(encode, independent="b"))


@tc.contract("float[b d]", require="d % 2 == 0")
def halves(x):
    return x


@pytest.mark.parametrize(
    ("target", "options", "error", "says"),
    [
        (nn.Linear(2, 2), {}, TypeError, "Linear has no contract"),
        (Stateful, {}, TypeError, r"Did you mean Stateful\(\)"),
        (3, {}, TypeError, "has no contract"),
        (tc.contract("[b]")(lambda x, rate: x), {}, TypeError, "cannot make the argument rate"),
        (halves, {"backend": None}, ValueError, "which framework"),
        (halves, {"backend": "torhc"}, ValueError, "Did you mean torch"),
        (halves, {"sizes": {"B": 2}}, ValueError, "no size B. Did you mean b"),
        (halves, {"sizes": {"b": -1}}, ValueError, "whole number"),
        (halves, {"sizes": [2, 2]}, TypeError, "maps names"),
        (halves, {"sizes": {"d": 3}}, ValueError, "with d = 3: .*require"),
        (halves, {"sizes": {"b": 10**9}}, ValueError, "the limit is"),
        (halves, {"independent": "n"}, ValueError, "It has: b, d"),
        (halves, {"independent": "b", "sizes": {"b": 1}}, ValueError, "two samples"),
        (tc.contract("uint8[b] in [300, 400]")(lambda x: x), {}, ValueError, "no uint8 value"),
        (tc.contract("[b] @hpu")(lambda x: x), {"backend": "torch"}, ValueError, "cannot make x"),
    ],
)
def test_bad_input_is_refused(target, options, error, says):
    with pytest.raises(error, match=says) as caught:
        tc.verify(target, **{"backend": "numpy", **options})
    assert not isinstance(caught.value, tc.ContractError)


def test_model_that_needs_even_sides_passes_with_a_note():
    declare = tc.contract("float32[b 3 h w]", returns="float32[b 3 h w]")
    halving = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 3, 2, 2))
    assert "It fails on odd sides" in str(tc.verify(declare(halving)))
    assert "odd" not in str(tc.verify(declare(nn.Conv2d(3, 3, 3, padding=1))))


def test_batch_that_is_written_into_the_body_is_asked_for():
    @tc.contract("float32[b t 8]")
    def run(x):
        return nn.GRU(8, 8, batch_first=True)(x, torch.zeros(1, 32, 8))

    with pytest.raises(tc.ContractError, match="'b': ..."):
        tc.verify(run, backend="torch")
