"""jaxtyping's language, form by form, and in compiled code."""

import dataclasses
import re
import types
from typing import Annotated, Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxtyping as jt
import keras
import numpy as np
import numpy.typing as npt
import pytest
import tensorflow as tf
import torch
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, Shaped
from torch import Tensor

import tensor_contracts as tc
from tests import modes
from tests.expect import violation

ARRAY_TYPES = {"numpy": np.ndarray, "torch": Tensor, "tensorflow": tf.Tensor, "jax": Array}


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def taking(*hints):
    def function(x, y=None, z=None, size=3, config=types.SimpleNamespace(heads=2, dims=[4, 5])):  # noqa: B008
        return x

    function.__annotations__ = dict(zip("xyz", hints, strict=False))
    return tc.contract(function)


def test_annotated_loss_holds_in_every_mode(mode, run, tensor):
    array = ARRAY_TYPES[mode.framework]

    @tc.contract
    def loss(pred: Float[array, "b c"], target: Float[array, "b #c"]) -> Float[array, "b c"]:
        return pred - target

    assert tuple(run(loss, tensor(4, 3), tensor(4, 1)).shape) == (4, 3)
    with violation("target", "shape"):
        run(loss, tensor(4, 3), tensor(1, 3))


class Attention(torch.nn.Module):
    def __init__(self, dim=8, heads=2):
        super().__init__()
        self.dim, self.heads, self.qkv = dim, heads, torch.nn.Linear(dim, 3 * dim)

    @tc.contract
    def split(self, x: Float[Tensor, "b t d"]) -> Float[Tensor, "b {self.heads} t d//{self.heads}"]:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    @tc.contract(device="self")
    def forward(
        self,
        x: Float[Tensor, "b t {self.dim}"],
        mask: Bool[Tensor, "#b 1 t past+t"] | None,
        cache: tuple[Float[Tensor, "b h past e"], Float[Tensor, "b h past e"]],
    ) -> Float[Tensor, "b t {self.dim}"]:
        q, k, v = (self.split(part) for part in self.qkv(x).chunk(3, -1))
        k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return mixed.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_block_compiles_whole(dynamic):
    def inputs(b, t, past, keys):
        cache = torch.randn(b, 2, past, 4), torch.randn(b, 2, past, 4)
        return torch.randn(b, t, 8), torch.ones(1, 1, t, keys, dtype=torch.bool), cache

    torch.compiler.reset()
    block, graphs = Attention(), []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=backend)
    for good in (inputs(3, 5, 6, 11), inputs(7, 9, 3, 12) if dynamic else inputs(3, 5, 6, 11)):
        assert torch.equal(compiled(*good), block(*good))
    assert len(graphs) == 1
    with violation("mask", "shape"):
        compiled(*inputs(3, 5, 6, 5))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_tensorflow_loss_fails_on_a_batch_that_only_the_running_graph_sees(jit_compile):
    @tf.function(input_signature=[tf.TensorSpec([None, 3])] * 2, jit_compile=jit_compile)
    @tc.contract
    def loss(true: Float[tf.Tensor, "b c"], pred: Float[tf.Tensor, "b c"]) -> Float[tf.Tensor, ""]:
        return tf.reduce_mean((true - pred) ** 2)

    assert loss(tf.ones((4, 3)), tf.zeros((4, 3))) == 1
    with violation("pred") as caught:
        loss(tf.ones((4, 3)), tf.zeros((1, 3)))
    assert isinstance(caught.value, tf.errors.OpError)
    assert loss.experimental_get_tracing_count() == 1


def test_keras_builds_a_model_through_an_annotated_function():
    @tc.contract
    def halve(x: Float[tf.Tensor, "b 4"]) -> Float[tf.Tensor, "b 4"]:
        return x / 2

    inputs = keras.Input((4,))
    assert keras.Model(inputs, halve(inputs))(tf.ones((2, 4)))[0, 0] == 0.5
    with violation("x", "shape"):
        halve(keras.Input((5,)))


@dataclasses.dataclass
class Output:
    logits: Float[Tensor, "b c"]
    states: list[Float[Tensor, "b ?d"]]


@pytest.mark.parametrize("name", ["torch-compile", "torch-dynamic", "torch-export"])
def test_structures_and_unions_compile(name):
    @tc.contract
    def inner(
        x: Annotated[Float[Tensor, "b c"], "[...] finite"],
        state: PyTree[Float[Tensor, "b"], "T"],
        scale: Float[Tensor, ""] | float,
        reduce: Float[Tensor, "c"] | str,
        bias: Float[Tensor, "c"] = object(),  # noqa: B008
    ) -> Output:
        return Output(x * scale, [x, state["a"][0][:, None]])

    def function(x, y):
        return inner(x, {"a": [y]}, x.shape[0] / 2, "mean").logits

    run = modes.MODES[name].run
    assert run(function, torch.ones(2, 3), torch.ones(2)).sum() == 6
    with violation("state['a'][0]", "shape"):
        run(function, torch.ones(2, 3), torch.ones(4))


EVERY_DTYPE = [
    cls
    for cls in vars(jt).values()
    if isinstance(cls, type) and issubclass(cls, jt.AbstractDtype) and cls is not jt.AbstractDtype
]


@pytest.mark.parametrize("group", EVERY_DTYPE, ids=lambda cls: cls.__name__)
def test_dtype_group_takes_what_jaxtyping_takes(group):
    names = ["bool", "uint4", "int4", "float8_e5m2", "float8_e4m3fn", "bfloat16", "complex64"]
    names += [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (16, 32, 64)]
    arrays = [np.zeros(1, jnp.dtype(name)) for name in [*names, "int8", "uint8", "complex128"]]
    function = taking(group[Any, "..."])
    for array in [*arrays, jax.random.key(0)]:
        if isinstance(array, group[Any, "..."]):
            assert function(array) is array
        else:
            with violation("x", "dtype"):
                function(array)


def custom(dtypes):
    return type("Custom", (jt.AbstractDtype,), {"dtypes": dtypes})


class Duck:
    def __init__(self, dtype, *shape):
        self.dtype, self.shape = dtype, shape


RECORD = np.dtype([("label", "u1"), ("score", "f4")])
ANY_ARRAY = TypeVar("ANY_ARRAY", np.ndarray, Tensor)
FORMS = {
    "custom group": (
        custom(["uint8", "uint16"])[np.ndarray, "n"],
        [ones(2, dtype="u2")],
        [ones(2)],
    ),
    "pattern": (custom(re.compile("u?int8"))[np.ndarray, "n"], [ones(2, dtype="i1")], [ones(2)]),
    "a library's own dtype": (
        custom("posit8")[Duck, "2"],
        [Duck("posit8", 2)],
        [Duck("int8", 2), Duck("posit8", 3), ones(2)],
    ),
    "structured dtype": (
        jt.make_numpy_struct_dtype(RECORD, "Record")[np.ndarray, "n"],
        [np.zeros(2, RECORD)],
        [ones(2), np.zeros(2, [("label", "u1")])],
    ),
    "any array": (Float[Any, "2"], [ones(2), torch.ones(2), Duck("float32", 2)], [ones(3), [1, 2]]),
    "NDArray": (Float[npt.NDArray, "2"], [ones(2)], [torch.ones(2)]),
    "typed tensor": (Int[torch.LongTensor, "2"], [torch.arange(2)], [torch.ones(2), ones(2)]),
    "variable": (Float[tf.Variable, "2"], [tf.Variable([1.0, 2.0])], [ones(2)]),
    "type variable": (Float[ANY_ARRAY, "2"], [ones(2), torch.ones(2)], [jnp.ones(2), ones(3)]),
    "nested": (
        jt.Float32[Shaped[Float[np.ndarray, "c 2"], "b"], "1"],
        [ones(1, 4, 3, 2)],
        [ones(4, 3, 2), ones(1, 4, 3, 2, dtype="f8")],
    ),
    "ArrayLike": (
        Float[ArrayLike, "..."],
        [1.0, np.float32(1), ones(2), jnp.ones(2)],
        ["1", [1.0], ones(2, dtype="i4"), 1j],
    ),
    "ArrayLike of rank 1": (Float[ArrayLike, "n"], [ones(2), jnp.ones(2)], [1.0, np.float32(1)]),
    "Scalar": (jt.Scalar, [jnp.int32(1)], [1, jnp.ones(1)]),
    "ScalarLike": (jt.ScalarLike, [1, True, 1j, np.int8(1), jnp.ones(())], [ones(1), None]),
    "key": (
        jt.PRNGKeyArray,
        [jax.random.key(0), jax.random.PRNGKey(0)],
        [0, jnp.ones(2), jax.random.split(jax.random.key(0))],
    ),
    "leading space": (Float[np.ndarray, " n  n "], [ones(2, 2)], [ones(2, 3)]),
    "names that are our words": (
        Float[np.ndarray, "None in min finite None"],
        [ones(1, 2, 3, 4, 1)],
        [ones(1, 2, 3, 4, 5)],
    ),
    "name of any script": (Float[np.ndarray, "θ θ"], [ones(2, 2)], [ones(2, 3)]),
    "one name for an axis and a run": (Float[np.ndarray, "*b b b"], [ones(3, 2, 2)], [ones(2, 3)]),
    "attribute": (Float[np.ndarray, "{config.heads} {config.dims[0]}"], [ones(2, 4)], [ones(2, 5)]),
    "arithmetic in braces": (
        Float[np.ndarray, "{2*size} {size+config.heads} {len(config.dims)-1}"],
        [ones(6, 5, 1)],
        [ones(6, 4, 1), ones(3, 5, 1), ones(6, 5, 2)],
    ),
    "product as in einops": (Float[np.ndarray, "h w (h w)"], [ones(2, 3, 6)], [ones(2, 3, 5)]),
    "spaced sum": (Float[np.ndarray, "n n + 1"], [ones(2, 3)], [ones(2, 2)]),
    "tree": (
        PyTree[Float[np.ndarray, "n"]],
        [None, {}, ones(2), {"a": [ones(2), None], "b": ones(2)}],
        [[ones(2), ones(3)], [1.0], "a"],
    ),
    "tree of plain leaves": (PyTree[int], [[1, (2, {"a": 3})]], [[1, "a"], [ones()]]),
    "tree of pairs": (
        PyTree[tuple[int, Float[np.ndarray, "2"]]],
        [[(1, ones(2))], (1, ones(2))],
        [[(1, ones(3))], [ones(2)]],
    ),
    "tree of a union": (PyTree[str | Float[np.ndarray, "2"]], [["a", ones(2)]], [[ones(3)], [1]]),
}


@pytest.mark.parametrize(("hint", "good", "bad"), FORMS.values(), ids=FORMS)
def test_form(hint, good, bad):
    function = taking(hint)
    for value in good * 2:
        assert function(value) is value
    for value in bad:
        with pytest.raises(tc.ContractError):
            function(value)


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        ("S", (3, 4), [3, 4]),
        ("S T", ({"k": 1}, {"k": 2}), {"k": (1, 2)}),
        ("... T", [{"k": 1}, [{"k": 2}]], [{"k": 1}, 2]),
        ("S ...", ([1], {"k": 2}), (1, 2, 3)),
    ],
)
def test_structure_names(structure, good, bad):
    function = taking(PyTree[int, "S"], PyTree[int, "T"], PyTree[int, structure])
    function((1, 2), {"k": 1}, good)
    with violation("z", "structure"):
        function((1, 2), {"k": 1}, bad)


@pytest.mark.parametrize("axes", ["?n", "*?shape", "?*shape"])
def test_question_mark_axes_agree_leaf_by_leaf(axes):
    function = taking(*[PyTree[Float[np.ndarray, axes], "T"]] * 2)
    function({"a": ones(2), "b": ones(3)}, {"a": ones(2), "b": ones(3)})
    with violation("y['b']", "shape"):
        function({"a": ones(2), "b": ones(3)}, {"a": ones(2), "b": ones(2)})


@pytest.mark.parametrize("container", [list, PyTree])
def test_ragged_items_under_one_name_get_the_hint(container):
    with violation("x[1]", "shape", says="If each may have its own, write ?n"):
        taking(container[Float[np.ndarray, "n 4"]])([ones(2, 4), ones(3, 4)])
    taking(container[Float[np.ndarray, "?n 4"]])([ones(2, 4), ones(3, 4)])


@pytest.mark.parametrize("axis", ["abs(n-5)", "{size.bit_length()}", "{elsewhere}", "n<<1"])
def test_axis_that_cannot_be_translated_warns_and_costs_no_other(axis):
    function = taking(Float[np.ndarray, f"n {axis} 2"])
    with pytest.warns(tc.UncheckedWarning, match=re.escape(axis)):
        function(ones(1, 7, 2))
    with violation("x", "shape"):
        function(ones(1, 7, 3))


def test_axis_is_never_run_as_python(tmp_path):
    function = taking(Float[np.ndarray, f"open({str(tmp_path / 'made')!r},'w')"])
    with pytest.warns(tc.UncheckedWarning):
        function(ones(1))
    assert not list(tmp_path.iterdir())


def test_jaxtyping_is_never_asked(monkeypatch):
    asked = []
    monkeypatch.setattr(type(jt.AbstractArray), "__instancecheck__", asked.append)
    function = taking(list[Float[np.ndarray, "2"]] | None)
    function([ones(2)])
    with violation("x[0]"):
        function([ones(3)])
    assert not asked


class Linear(eqx.Module):
    weight: Float[Array, "o i"]
    bias: Float[Array, " o"]


def test_module_that_jax_has_stacked_filtered_or_fetched_is_still_that_module():
    function = taking(Linear)
    make = lambda bias: Linear(jnp.ones((2, 3)), bias)  # noqa: E731
    layer = make(jnp.ones(2))
    for same in (layer, jax.vmap(make)(jnp.ones((5, 2))), eqx.filter(layer, False)):
        function(same)
        function(jax.device_get(same))
    with violation("x.bias", "shape"):
        function(make(jnp.ones(3)))
