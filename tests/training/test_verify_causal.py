"""`verify(causal=...)`, and the `Input` of a Keras model as its contract."""

import functools

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

import tensor_contracts as tc

STEPS = tc.contract("float32[b t d]", returns="float32[b t d]")


class Decoder(nn.Module):
    def __init__(self, diagonal):
        super().__init__()
        self.table, self.diagonal = nn.Embedding(50, 8), diagonal
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    @tc.contract("int64[b t] in [0, 50)", returns="float32[b t 8]")
    def forward(self, ids):
        return self.block(self.table(ids), torch.ones(2 * ids.shape[1:]).triu(self.diagonal).bool())


def test_mask_that_is_off_by_one_is_found():
    assert "No output depends on a later position of t" in str(tc.verify(Decoder(1), causal="t"))
    with pytest.raises(
        tc.ContractError, match="not causal along t: return at position 0"
    ) as caught:
        tc.verify(Decoder(2), causal=" t")
    assert caught.value.violations[0].kind == "causal"


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_causality_on_each_backend(backend):
    tc.verify(STEPS(lambda x: x.cumsum(1)), backend=backend, causal="t")
    with pytest.raises(tc.ContractError, match="not causal"):
        tc.verify(STEPS(lambda x: x - x.mean(1)[:, None]), backend=backend, causal="t")


@pytest.mark.parametrize("t", [8, 100])
def test_leak_into_one_late_position_is_found(t):
    def leak(x):
        return np.concatenate([x[:, :-2], x[:, -1:], x[:, -1:]], 1)

    with pytest.raises(tc.ContractError, match=f"up to position {t - 2}"):
        tc.verify(STEPS(leak), backend="numpy", causal="t", sizes={"t": t})


@pytest.mark.parametrize(
    ("specs", "sound", "leaky"),
    [
        (["float32[b t] sorted"], lambda x: x.cumsum(1), lambda x: x.flip(1)),
        (["int64[t] in [0, t) unique"], lambda x: x.cumsum(0), lambda x: x.flip(0)),
        (["float32[t] sums to 1 over t"], lambda x: x.cumsum(0), lambda x: x.flip(0)),
        ([tc.Each("float32[d]", "t")], lambda x: torch.stack(x), lambda x: torch.stack(x[::-1])),
        # The summary has a width that the first length happens to equal.
        (["float32[t]"], lambda x: (x, x.sum().expand(8)), lambda x: (x.flip(0), x.sum())),
        (["float32[t]"], lambda x: x[:, None] * x, lambda x: (x[:, None] * x).softmax(1)),
    ],
)
@pytest.mark.filterwarnings("ignore:(?s).*no part of it change alone")
def test_inputs_and_outputs_of_other_kinds(specs, sound, leaky):
    tc.verify(tc.contract(*specs)(sound), backend="torch", causal="t")
    with pytest.raises(tc.ContractError, match="not causal"):
        tc.verify(tc.contract(*specs)(leaky), backend="torch", causal="t")


def test_leak_beyond_a_window_is_found_and_the_lengths_are_said():
    def windowed(x):
        ahead = torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]
        return ((ahead <= 0) | (ahead > 128)).float() @ x

    with pytest.raises(tc.ContractError, match="(?s)not causal.*t = 320"):
        tc.verify(STEPS(windowed), backend="torch", causal="t")
    limited = tc.contract("float32[b t d]", returns="[b t d]", require="t <= 100")(windowed)
    assert "at t = 8 and t = 100." in str(tc.verify(limited, backend="torch", causal="t"))
    fixed = tc.verify(STEPS(windowed), backend="torch", causal="t", sizes={"t": 9})
    assert "as compared at t = 9." in str(fixed)


def test_length_that_the_model_refuses_is_no_fault():
    table = torch.ones(40, 1)
    placed = STEPS(lambda x: x.cumsum(1) + table[: x.shape[1]])
    assert "at t = 8 and t = 32." in str(tc.verify(placed, backend="torch", causal="t"))


def torch_stack(norm):
    last = nn.BatchNorm1d(4) if norm else nn.Dropout()
    stack = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 3), last).eval()
    return tc.contract("float32[b 4 t]", returns="float32[b 4 t]")(stack)


def keras_stack(norm):
    last = layers.BatchNormalization() if norm else layers.Dropout(0.5)
    return keras.Sequential([keras.Input((None, 4)), layers.Conv1D(4, 3, padding="causal"), last])


@pytest.mark.parametrize("stack", [torch_stack, keras_stack])
def test_leak_in_training_alone_is_doubted(stack):
    assert "and at t = 8 in training mode." in str(tc.verify(stack(False), causal="t"))
    model = stack(True)
    with pytest.warns(tc.ContractWarning, match="In training mode, return at position 0"):
        assert "t = 320 in evaluation mode." in str(tc.verify(model, causal="t"))
    assert not getattr(model, "training", False)


@pytest.mark.parametrize("spec", [None, "int32[b t] in [0, 9)"])
def test_keras_model_that_masks_zeros_is_causal_if_its_attention_is(spec):
    def model(causal):
        ids = keras.Input((8,), dtype="int32")
        x = layers.Embedding(9, 4, mask_zero=True)(ids)
        made = keras.Model(ids, x + layers.MultiHeadAttention(1, 4)(x, x, use_causal_mask=causal))
        return made if spec is None else tc.contract(spec)(made)

    assert "No output depends" in str(tc.verify(model(True), causal="t"))
    with pytest.raises(tc.ContractError, match="not causal"):
        tc.verify(model(False), causal="t")
    with pytest.warns(tc.UncheckedWarning, match="Declare the range"):
        tc.verify(tc.contract("int32[b t]", replace=True)(model(True)), causal="t")


@pytest.mark.parametrize("marks_padding", [False, True])
@pytest.mark.parametrize("mask", ["bool[b t]", "int64[b t] in [0, 1]", "float32[b t] in 0 or 1"])
def test_row_that_a_mask_leaves_nothing_to_attend_to_is_no_leak(mask, marks_padding):
    def attend(x, mask, diagonal=0, scaled=False):
        real = mask.bool() ^ marks_padding
        allowed = (real[:, None] & real[..., None]).tril(diagonal)
        mixed = (x @ x.mT).masked_fill(~allowed, -1e9).softmax(-1) @ x
        mixed = mixed * real[..., None] if diagonal else mixed
        return x + mixed / (1 + scaled * real.sum(1)[:, None, None])

    checked = tc.contract("float32[b t 4]", mask, returns="[b t 4]")(attend)
    assert "seem to be padding" in str(tc.verify(checked, backend="torch", causal="t"))
    for fault in ({"diagonal": 1}, {"scaled": True}):
        with pytest.raises(tc.ContractError, match="not causal"):
            tc.verify(functools.partial(checked, **fault), backend="torch", causal="t")


def test_what_cannot_be_told_is_not_passed_over():
    with pytest.warns(tc.UncheckedWarning, match="stayed the same"):
        tc.verify(STEPS(lambda x: 0 * x.flip(1)), backend="torch", causal="t")
    faint = tc.contract("bfloat16[b t d]")(lambda x: x + 0.005 * x.flip(1))
    with pytest.warns(tc.UncheckedWarning, match="in float32"):
        tc.verify(faint, backend="torch", causal="t")
    padded = tc.contract("float[t]", returns=("[t]", "[t+1]"))(lambda x: (x, F.pad(x, (0, 1))))
    with pytest.warns(tc.UncheckedWarning, match=r"return\[1\]: its positions are not those of t"):
        tc.verify(padded, backend="torch", causal="t")


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"causal": True}, TypeError, "as in causal='t'"),
        ({"causal": "time"}, ValueError, "It has: b, t"),
        ({"causal": "t", "sizes": {"t": 1}}, ValueError, "two positions"),
        ({"causal": "t"}, ValueError, "nothing that .* returns has the axis t"),
    ],
)
def test_misuse_is_refused(options, error, says):
    total = tc.contract("np.float32[b t]", returns="[b]")(lambda x: x.sum(1))
    with pytest.raises(error, match=says):
        tc.verify(total, **options)


@pytest.mark.parametrize("length", [None, 6])
def test_input_of_a_keras_model_is_its_contract(length):
    def model(padding):
        stack = [layers.Embedding(20, 4), layers.Conv1D(5, 3, padding=padding)]
        return keras.Sequential([keras.Input((length,)), *stack], name="tagger")

    sound = model("causal")
    attributes = set(vars(sound))
    verified = str(tc.verify(sound, causal="t", independent="b", backward=True))
    assert "the model tagger" in verified and "No output depends" in verified
    assert set(vars(sound)) == attributes
    with pytest.raises(tc.ContractError, match="not causal"):
        tc.verify(model("same"), causal="t")


@pytest.mark.parametrize("nest", [list, lambda pair: dict(zip("xy", pair, strict=True))])
def test_keras_model_with_several_inputs(nest, recwarn):
    image, extra = keras.Input((None, None, 3)), keras.Input((2,), dtype="int32")
    pooled = layers.GlobalAvgPool2D()(layers.Conv2D(2, 3)(image))
    model = keras.Model(nest([image, extra]), pooled + keras.ops.cast(extra, "float32"))
    assert tc.verify(model, sizes={"h": 9}).tried[0] == "b = 5, h = 9, w = 32"
    assert not [one for one in recwarn if "structure" in str(one.message)]


def test_keras_model_that_loses_a_batch_of_one_is_found():
    squeeze = layers.Lambda(lambda x: keras.ops.squeeze(x)[:, None], output_shape=(1,))
    with pytest.raises(tc.ContractError, match="verify tried b = 1"):
        tc.verify(keras.Sequential([keras.Input((4,)), layers.Dense(1), squeeze]))


def test_keras_model_without_an_input_still_needs_a_contract():
    with pytest.raises(TypeError, match="has no contract"):
        tc.verify(keras.Sequential([layers.Dense(1)]))
