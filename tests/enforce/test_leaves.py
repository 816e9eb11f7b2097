"""`Each(spec, deep=True)`: every leaf of a nested structure."""

import collections
import dataclasses
import pickle
import types

import flax.struct
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from tensordict import TensorDict

import tensor_contracts as tc
from tests import modes
from tests.expect import python, violation

FLOATS = tc.Each("float[...] finite", deep=True)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Cache:
    keys: object
    values: object


def z(*shape):
    return np.zeros(shape, "float32")


def test_every_leaf_shares_the_names(run, tensor):
    function = tc.contract(tc.Each("float[b ...]", deep=True))(lambda batch: batch["x"])
    nest = {"x": tensor(2, 3), "more": [tensor(2), {"y": (tensor(2, 1),)}]}
    assert tuple(run(function, nest).shape) == (2, 3)
    nest["more"][1]["y"] = (tensor(3, 1),)
    with violation("", "shape", "batch['more'][1]['y'][0]"):
        run(function, nest)


NESTS = {
    "a leaf": (lambda leaf: leaf, "value"),
    "a dataclass": (lambda leaf: [Cache(None, [leaf])], "value[0].values[0]"),
    "a named tuple": (lambda leaf: Pair(1.0, {"w": leaf}), "value[1]['w']"),
    "an object": (lambda leaf: types.SimpleNamespace(w=leaf, none=None), "value.w"),
    "a deque": (lambda leaf: collections.deque([(), leaf]), "value[1]"),
    "a TensorDict": (lambda leaf: TensorDict({"a": {"w": leaf}}, []), "value['a']['w']"),
    "a ParameterList": (lambda leaf: torch.nn.ParameterList([leaf]), "value[0]"),
}


@pytest.mark.parametrize(("nest", "path"), NESTS.values(), ids=NESTS)
def test_kinds_of_nest(nest, path):
    for _ in range(2):
        tc.check(nest(torch.ones(2)), FLOATS)
        with violation(path, "value"):
            tc.check(nest(torch.ones(2) / 0), FLOATS)


def test_torch_compile_enters_dataclasses_and_objects():
    @tc.contract(tc.Each("float[b ...]", deep=True))
    def first(cache):
        return cache.keys[0] + 1

    run, extra = modes.torch_compile(False), types.SimpleNamespace(v=torch.ones(2), none=None)
    run(first, Cache([torch.ones(2, 3)], extra))
    with violation("cache.values.v", "shape"):
        run(first, Cache([torch.ones(3, 3)], extra))
    with violation("cache.values", "type", "is a str"):
        run(first, Cache([torch.ones(3, 3)], "text"))


def test_pytree_has_no_leaves_in_its_static_fields():
    @flax.struct.dataclass
    class State:
        weights: dict
        name: str = flax.struct.field(pytree_node=False, default="adam")

    step = tc.contract(FLOATS, returns=FLOATS)(lambda state: jax.tree.map(lambda w: 1 / w, state))
    layer = nnx.Linear(2, 3, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    for run in (modes.call_again, modes.jax_jit):
        run(step, State({"w": jax.numpy.ones(2)})), run(step, nnx.state(layer))
        with violation("return.weights['w']", "value"):
            run(step, State({"w": jax.numpy.zeros(2)}))


def test_sizes_with_a_question_mark_agree_leaf_by_leaf():
    like = tc.Each("[*?shape]", deep=True)
    update = tc.contract(like, like)(lambda weights, gradients: weights)
    weights = {"a": z(2, 3), "b": [z(4, 1), z(5, 5)]}
    for _ in range(3):
        update(weights, {"b": [z(4, 1), z(5, 5)], "a": z(2, 3)})
    with violation("gradients['b'][1]", "shape", "from weights['b'][1]"):
        update(weights, {"a": z(2, 3), "b": [z(4, 1), z(4, 1)]})


def test_it_agrees_with_a_plain_each_and_counts_its_leaves():
    function = tc.contract(tc.Each("[?n]", "k"), tc.Each("[?n]", "k", deep=True))(lambda x, y: x)
    for _ in range(3):
        function([z(1), z(2)], [z(1), z(2)])
    with violation("y[1]", "shape"):
        function([z(1), z(2)], [z(1), z(3)])
    with violation("y", "structure", "has length 3"):
        function([z(1), z(2)], [z(1), [z(2), z(2)]])


def test_leaf_may_be_a_structure():
    layers = tc.Each({"w": "[?i ?o]", "b": "[?o]"}, deep=True)
    tc.check({"net": [{"w": z(2, 3), "b": z(3)}, {"w": z(3, 1), "b": z(1)}]}, layers)
    with violation("value['net'][0]['b']", "shape"):
        tc.check({"net": [{"w": z(2, 3), "b": z(2)}]}, layers)
    pairs = tc.Each(("[n]", "[n]"), deep=True)
    with violation("value[1][1]", "shape"):
        tc.check([(z(2), z(2)), (z(2), z(3))], pairs)


def test_leaf_may_have_a_requirement():
    pairs = tc.Each(tc.Spec(("[n]", "[n]"), require=lambda pair: pair[0] <= pair[1]), deep=True)
    tc.check({"a": [(z(2), z(2))]}, pairs)
    with violation("value['a'][0]", "require"):
        tc.check({"a": [(z(2) + 1, z(2))]}, pairs)


def test_what_is_no_tensor_fails_and_an_iterator_is_left_unread():
    stream = iter([z(2)])
    for _ in range(2):
        tc.check({"a": z(2), "empty": {}}, FLOATS), tc.check({}, FLOATS)
        for other in ("text", stream, object(), torch.nn.ReLU(), jax.nn.relu):
            with violation("value['b']", "type", "not a tensor"):
                tc.check({"a": z(2), "b": other}, FLOATS)
    assert len(list(stream)) == 1


def test_cycle_is_followed_once_and_depth_has_a_limit():
    nest = [z(2)]
    nest.append(nest)
    assert tc.check(nest, FLOATS) is nest
    for _ in range(60):
        nest = [nest]
    with pytest.warns(tc.UncheckedWarning, match="more than 48 deep"):
        tc.check(nest, FLOATS)


def test_datasets_collate_and_audit():
    spec = tc.Each("float32[t ...]", deep=True)
    samples = [{"x": z(t, 2), "more": (z(t), Cache(z(t), None))} for t in (2, 3)]
    batch = tc.collate(spec, pad="t")(list(tc.dataset(spec)(samples)))
    assert (batch["x"].shape, batch["more"][1].keys.shape) == ((2, 3, 2), (2, 3))
    assert tc.audit(samples, spec).sizes["t"] == {2: 1, 3: 1}
    samples[1]["more"][1].keys = z(4)
    assert not tc.audit(samples, spec).ok
    with violation("sample['more'][1].keys"):
        tc.collate(spec, pad="t")(samples)


def test_repr_pickle_and_misuse():
    spec = tc.Each("[n]", "k", deep=True)
    assert repr(spec) == "tc.Each('[n]', length='k', deep=True)"
    assert spec == pickle.loads(pickle.dumps(spec)) != tc.Each("[n]", "k")
    with pytest.raises(tc.SpecError, match="deep is True or False"):
        tc.Each("[n]", deep="yes")


def test_it_needs_no_jax():
    python("""
        import sys, types, numpy as np, tensor_contracts as tc
        tc.check([types.SimpleNamespace(w=np.ones(2))], tc.Each("[2]", deep=True))
        assert "jax" not in sys.modules
    """)
