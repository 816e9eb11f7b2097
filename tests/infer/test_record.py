"""`tc.record`."""

import gc
import weakref

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import tensor_contracts as tc


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.mix = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        N, L, _ = x.shape
        return x + self.mix(x)


def network(width=8, classes=8):
    return nn.Sequential(nn.Embedding(20, width), Block(width), nn.Linear(width, classes))


def tokens(*shape):
    return torch.ones(shape, dtype=torch.long)


def with_contracts(layers, record):
    for name, source in record.contracts.items():
        eval(source, {"tc": tc})(layers[name])


def test_block_prints_the_table(capsys):
    model = network(16, 3)
    with tc.record(model) as record:
        model(tokens(2, 5)), model(tokens(2, 7))
    table = """\
layer    class       takes           gives           calls
(model)  Sequential  int[b t]        float[b t d]    2
0        Embedding   int[b t]        float[b t d2]   2
1        Block       float[b t d2]   float[b t d2]   2
1.mix    Sequential  float[b t d2]   float[b t d2]   2
1.mix.0  Linear      float[b t d2]   float[b t d3]   2
1.mix.1  GELU        float[b t d3]   float[b t d3]   2
1.mix.2  Linear      float[b t d3]   float[b t d2]   2
2        Linear      float[b t d2]   float[b t d]    2

b = 2, t = 5 or 7, d = 3, d2 = 16, d3 = 32"""
    assert capsys.readouterr().out.split() == str(record).split() == table.split()


def test_contracts_of_a_run_of_eights_hold_for_other_sizes_and_catch_faults():
    model = network()
    with tc.record(model) as record:
        model(tokens(8, 8))
    assert record.contracts["1"] == (
        'tc.contract(x="float[N L {self.width}]", returns="float[N L {self.width}]")'
    )
    assert record.contracts["2"] == (
        'tc.contract(input="float[b t {self.in_features}]", '
        'returns="float[b t {self.out_features}]")'
    )
    other = network(6, 3).double()
    with_contracts(dict(other.named_modules()), record)
    other(tokens(3, 5))
    with pytest.raises(tc.ContractError, match="x has size 5 on axis 2"):
        other[1](torch.ones(3, 6, 5))


def test_stock_transformer_keeps_its_fused_path_and_its_contracts_hold():
    def made(width):
        return nn.TransformerEncoderLayer(width, 2, 8, batch_first=True)

    model, x = made(8).eval(), torch.randn(8, 8, 8)
    with torch.no_grad():
        plain = model(x)
        with tc.record(model) as record:
            assert torch.equal(model(x), plain)
    with record:
        model.train()(x)
    other = made(6)
    with_contracts(dict(other.named_modules()), record)
    other(torch.ones(2, 3, 6))
    assert {"", "self_attn", "norm1", "linear2"} <= record.contracts.keys()


def test_only_the_model_is_recorded_and_only_in_the_block():
    model, other = nn.Linear(3, 2), nn.Linear(3, 2)
    with tc.record(model) as record:
        other(torch.ones(1, 3))
    model(torch.ones(1, 3))
    assert not record.contracts and "No layer of the model ran" in str(record)


def test_error_passes_and_no_tensor_is_kept(capsys):
    model, x = nn.Linear(3, 2), torch.ones(4, 3)
    alive = weakref.ref(x)
    with pytest.raises(RuntimeError, match="shapes"), tc.record(model) as record:
        model(x)
        model(torch.ones(4, 5))
    del x
    gc.collect()
    assert alive() is None and not capsys.readouterr().out and "Linear" in str(record)


def test_keras_model_in_a_fit_that_was_traced_before():
    def made(width):
        layers = [keras.layers.Dense(width, name="hidden"), keras.layers.Dense(2, name="head")]
        model = keras.Sequential([keras.Input((width,)), *layers])
        model.compile("sgd", "mse")
        return model, lambda n: model.fit(np.ones((n, width)), np.ones((n, 2)), 4, verbose=0)

    call, (model, fit) = keras.Layer.__call__, made(4)
    fit(9)
    with tc.record(model) as record:
        fit(9)
    assert keras.Layer.__call__ is call
    assert record.contracts["head"] == (
        'tc.contract(inputs="float[b d]", returns="float[b {self.units}]")'
    )
    other, fit = made(5)
    with_contracts({"": other, **{one.name: one for one in other.layers}}, record)
    fit(7)


class Mlp(nnx.Module):
    def __init__(self, d_in, d_out):
        self.parts = nnx.List([nnx.Linear(d_in, d_out, rngs=nnx.Rngs(0))])

    def __call__(self, x):
        return self.parts[0](x)


@pytest.mark.parametrize("transform", [lambda function: function, nnx.jit, nnx.grad])
def test_nnx_model_also_where_a_copy_of_it_runs(transform):
    call, model = nnx.Linear.__call__, Mlp(8, 8)
    with tc.record(model) as record:
        transform(lambda model, x: model(x).sum())(model, jnp.ones((8, 8)))
        Mlp(2, 2)(jnp.ones((2, 2, 2)))
    assert nnx.Linear.__call__ is call and list(record.contracts) == ["", "parts.0"]
    other = Mlp(3, 5)
    with_contracts({"": other, "parts.0": other.parts[0]}, record)
    other(jnp.ones((2, 3)))
    with pytest.raises(tc.ContractError):
        other(jnp.ones((2, 2, 3)))


def test_notebook_form_keeps_names_as_text():
    model = nn.Sequential()
    model.add_module("<script>", nn.Tanh())
    with tc.record(model) as record:
        model(torch.ones(2, 3))
    page = record._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and "float[b d]" in page


@pytest.mark.parametrize("other", [nn.Linear, len, np.ones(2), jnp.ones(2)])
def test_what_is_no_model_is_refused(other):
    with pytest.raises(TypeError, match="record takes a model"):
        tc.record(other)


def test_long_cell_goes_on_in_the_next_line():
    model = nn.MultiheadAttention(6, 2, batch_first=True)
    with tc.record(model) as record:
        model(*[torch.ones(2, 5, 6)] * 3)
    lines = str(record).splitlines()
    assert lines[2].split() == ["key:", "float[b", "t", "d],"] and max(map(len, lines)) < 120


def test_stock_layers_whose_sizes_coincide():
    def made(width, hidden):
        return nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(width, hidden)), nn.Tanh()))

    with tc.record(model := made(8, 8)) as record:
        model(torch.ones(8, 8))
    assert record.contracts[""] == 'tc.contract(input="float[b d]", returns="float[b d_out]")'
    with tc.record(model := nn.GRU(8, 8, batch_first=True)) as record:
        model(torch.ones(8, 8, 8), torch.ones(1, 8, 8))
    with_contracts({"": (other := nn.GRU(4, 6, 2, batch_first=True))}, record)
    other(torch.ones(3, 5, 4), torch.ones(2, 3, 6))
