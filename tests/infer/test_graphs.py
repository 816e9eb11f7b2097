"""Inferring from code that is traced."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.infer.inferring import Inferred


def traced(tmp_path, body, *shapes, names="x, y"):
    """The contract of a function that is traced for these shapes."""
    start = "import tensorflow as tf\nunseen = lambda f: f()\n"
    source = f"{start}@tf.function\ndef f({names}):\n  {body}\n"
    specs = [tf.TensorSpec(shape) for shape in shapes]
    return Inferred(tmp_path, source, lambda module: module.f.get_concrete_function(*specs))


def test_unknown_sizes_that_the_graph_needs_to_agree_are_tied(tmp_path):
    inferred = traced(tmp_path, "return unseen(lambda: x + y)", [None, 8], [None, 8])
    assert inferred["f"] == 'x="float[b d]", y="float[b d]", returns="float[b d]"'
    graph = inferred.module.f.get_concrete_function(*[tf.TensorSpec([None, 8])] * 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="y has size"):
        graph(tf.ones((4, 8)), tf.ones((1, 8)))


def test_unknown_sizes_that_are_independent_are_not_tied(tmp_path):
    inferred = traced(tmp_path, "return unseen(lambda: x @ tf.transpose(y))", [None, 8], [None, 8])
    assert inferred["f"] == 'x="float[b d]", y="float[n d]", returns="float[b n]"'


@pytest.mark.parametrize(
    "result, spec",
    [
        ("x * 2", "float[b t d]"),
        ("x[:, 1:]", "float[b t-1 d]"),
        ("tf.transpose(x, [1, 0, 2])", "float[t b d]"),
        ("tf.reshape(x, [-1, 8])", "float[b*t d]"),
        ("tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], 2, 4])", "float[b t w c]"),
        ("tf.nn.conv1d(x, tf.ones((5, 8, 8)), 1, 'VALID')", "float[b t_out d]"),
        ("tf.boolean_mask(x, x[:, 0, 0] > 0)", "float[n t d]"),
    ],
)
def test_unknown_size_of_a_result_is_followed_through_the_graph(tmp_path, result, spec):
    inferred = traced(tmp_path, f"return unseen(lambda: {result})", [None, None, 8], names="x")
    assert inferred["f"] == f'x="float[b t d]", returns="{spec}"'
    graph = inferred.module.f.get_concrete_function(tf.TensorSpec([None, None, 8]))
    graph(tf.random.stateless_normal((6, 9, 8), (1, 2)))


def test_unknown_rank_and_ragged_axes(tmp_path):
    source = "import tensorflow as tf\n@tf.function\ndef f(x, rows): ...\n"
    specs = tf.TensorSpec(None), tf.RaggedTensorSpec([2, None], tf.int32)
    inferred = Inferred(tmp_path, source, lambda module: module.f.get_concrete_function(*specs))
    assert inferred["f"] == 'x="float[...]", rows="int[b _]"'


KERAS = """
    import keras
    from keras import layers, ops

    class Block(layers.Layer):
        def __init__(self, width, heads):
            super().__init__()
            self.width = width
            self.attention = layers.MultiHeadAttention(heads, width // heads)
            self.norm = layers.LayerNormalization()

        def call(self, x):
            return self.norm(x + self.attention(x, x))

    class Classifier(keras.Model):
        def __init__(self, width, heads, classes):
            super().__init__()
            self.table, self.block = layers.Embedding(20, width), Block(width, heads)
            self.reader, self.head = layers.GRU(width), layers.Dense(classes)

        def call(self, tokens):
            return self.head(self.reader(self.block(self.table(tokens))))

    def squared_error(y_true, y_pred):
        return ops.mean((y_true - y_pred) ** 2, axis=-1)

    def main(batch, length, width, heads, classes):
        import numpy as np

        model = Classifier(width, heads, classes)
        model.compile("sgd", squared_error)
        x, y = np.ones((2 * batch + 1, length), "int32"), np.ones((2 * batch + 1, classes))
        model.fit(x, y, batch_size=batch, verbose=0)
"""


def test_keras_fit_under_xla_or_not(tmp_path):
    inferred = Inferred(tmp_path, KERAS, lambda module: module.main(8, 8, 8, 2, 8))
    assert inferred.decorators == {
        "Block.call": 'x="float[b t {self.width}]", returns="float[b t {self.width}]"',
        "Classifier.call": 'tokens="int[b t]", returns="float[b d]"',
        "squared_error": 'y_true="float[b d]", y_pred="float[b d]", returns="float[b]"',
    }
    inferred.module.main(3, 5, 12, 3, 2)
    with pytest.raises(Exception, match="Contract violated"):
        inferred.module.Block(12, 3)(np.ones((2, 12, 5), "float32"))


def test_function_on_the_placeholders_of_a_functional_model(tmp_path):
    source = "import keras\ndef f(x, filters): return keras.layers.Conv2D(filters, 3, 2)(x)"
    inferred = Inferred(tmp_path, source, lambda module: module.f(keras.Input((None, None, 3)), 16))
    assert inferred["f"].startswith('x="float[b h w c]", returns="float[b ')
    inferred.module.f(keras.Input((9, 7, 5)), 4)


FLAX = """
    import jax
    from flax import nnx

    class Mlp(nnx.Module):
        def __init__(self, d_in, d_out):
            self.d_in = d_in
            self.linear = nnx.Linear(d_in, d_out, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return jax.nn.relu(self.linear(x))

    @nnx.jit
    def step(model, x, key):
        def loss(model):
            return model(x).mean()

        return nnx.value_and_grad(loss)(model)[0]
"""


def test_jax_under_jit_and_grad(tmp_path):
    def run(module, b=8, d_in=8, d_out=8):
        module.step(module.Mlp(d_in, d_out), jnp.ones((b, d_in)), jax.random.key(0))

    inferred = Inferred(tmp_path, FLAX, run)
    assert inferred.decorators == {
        "Mlp.__call__": 'x="float[b {self.d_in}]", returns="float[b d]"',
        "step": 'x="float[b d]", returns="float[]"',
    }
    run(inferred.module, 3, 5, 2)


def test_torch_compile_records_with_no_graph_break_and_no_more_compiles(tmp_path):
    source = """
        from torch import nn

        class Net(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.width, self.linear = width, nn.Linear(width, 3)

            def forward(self, batch, step):
                x = batch['x']
                return {"logits": shifted(self.linear(x))}

        def shifted(x):
            return x[:, 1:]
    """
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    def run(module):
        torch._dynamo.reset()
        model = torch.compile(module.Net(6), fullgraph=True, backend=backend)
        for step, length in enumerate((4, 4, 5, 7, 9)):
            model({"x": torch.ones(2, length, 6), "files": [f"{step}.txt"]}, step)

    inferred = Inferred(tmp_path, source, run)
    assert inferred["Net.forward"] == (
        'batch={"x": "float[b t {self.width}]"}, returns={"logits": "float[b t-1 classes]"}'
    )
    recorded, graphs[:] = graphs[:], []
    run(inferred.module)
    assert len(recorded) == 2 and recorded == graphs


def test_call_that_torch_fx_traces_is_no_evidence(tmp_path):
    def run(module):
        return module.f(torch.ones(2, 3)), torch.fx.symbolic_trace(lambda x: module.f(x))

    inferred = Inferred(tmp_path, "def f(x): return x * 2", run)
    assert inferred["f"] == 'x="float[b d]", returns="float[b d]"'
