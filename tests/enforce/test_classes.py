"""A contract on a class: its entry method, or a dataclass's fields."""

import copy
import dataclasses
import inspect
import pickle
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jaxtyping import Array, Float, Int

import tensor_contracts as tc
from tests import modes
from tests.expect import last_frame, violation

Vector = Float[np.ndarray, "n"]
GOOD, BAD = np.ones(2), np.ones(3)


@tc.contract
@dataclasses.dataclass
class Batch:
    x: Vector
    y: Vector
    mask: Vector = None
    name: str = ""
    shared: ClassVar[Vector]


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}, {"kw_only": True}])
def test_fields_share_their_names(options):
    @tc.contract(z="[n] finite")
    @dataclasses.dataclass(**options)
    class Point:
        x: Vector
        y: Vector
        z: np.ndarray

    point = Point(x=GOOD, y=GOOD, z=GOOD)
    Point(x=BAD, y=BAD, z=BAD)
    with violation("y", "shape", says="Point"):
        Point(x=GOOD, y=BAD, z=GOOD)
    with violation("z", "value"):
        dataclasses.replace(point, z=GOOD * np.nan)


def test_dataclass_stays_what_it_was():
    batch = Batch(GOOD, GOOD)
    assert list(inspect.signature(Batch).parameters) == ["x", "y", "mask", "name"]
    for twin in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)):
        assert type(twin) is Batch and vars(twin).keys() == {"x", "y", "mask", "name"}


def test_traceback_ends_where_the_instance_is_made():
    with violation("mask") as caught:
        Batch(GOOD, GOOD, BAD)
    assert last_frame(caught) == "test_traceback_ends_where_the_instance_is_made"


def test_fields_are_checked_as_post_init_leaves_them():
    @tc.contract
    @dataclasses.dataclass
    class Scaled:
        x: Vector
        repeats: dataclasses.InitVar[int]
        total: Vector = dataclasses.field(init=False)

        def __post_init__(self, repeats):
            self.x = np.asarray(self.x)
            self.total = np.tile(self.x, repeats)

    Scaled([1.0, 2.0], 1)
    with violation("total", "shape"):
        Scaled([1.0, 2.0], 2)


def test_subclass_keeps_the_contract_or_has_its_own():
    class Plain(Batch):
        pass

    @tc.contract
    @dataclasses.dataclass
    class Wider(Batch):
        extra: int = 0

    @tc.contract
    @dataclasses.dataclass
    class Own(Batch):
        y: Int[np.ndarray, ""]

    for cls in (Plain, Wider):
        cls(GOOD, GOOD)
        with violation("y", "shape"):
            cls(GOOD, BAD)
    Own(GOOD, np.array(1))
    with violation("mask", "shape"):
        Own(GOOD, np.array(1), BAD)


def test_subclass_may_give_a_field_another_meaning():
    @dataclasses.dataclass
    class Named(Batch):
        y: str

    assert Named(GOOD, "cat").y == "cat"


def test_contract_beneath_dataclass_says_where_it_goes():
    with pytest.raises(tc.SpecError, match="above @dataclass"):

        @dataclasses.dataclass
        @tc.contract
        class Wrong:
            x: Vector


def test_annotations_of_forward_are_read():
    @tc.contract
    class Net(torch.nn.Module):
        def forward(self, x: Float[torch.Tensor, "b 3"]) -> Float[torch.Tensor, "b"]:
            return x.sum(-1)

    Net()(torch.ones(2, 3))
    with violation("x", "shape"):
        Net()(torch.ones(2, 4))


@tc.contract
@dataclasses.dataclass
class Output:
    logits: Float[torch.Tensor, "b c"]
    labels: Float[torch.Tensor, "b"]


@pytest.mark.parametrize("name", ["torch-compile", "torch-dynamic", "torch-export"])
def test_dataclass_is_made_in_compiled_code(name):
    def function(x, y):
        return Output(x * 2, y).logits

    run = modes.MODES[name].run
    assert run(function, torch.ones(2, 3), torch.ones(2)).sum() == 12
    with violation("labels", "shape"):
        run(function, torch.ones(2, 3), torch.ones(4))


def test_class_with_a_contract_on_its_init_is_made_in_compiled_code():
    class Cache:
        @tc.contract
        def __init__(self, keys: Float[torch.Tensor, "b"]):
            self.keys = keys

    run = modes.MODES["torch-compile"].run
    assert run(lambda x: Cache(x).keys * 2, torch.ones(2)).sum() == 4
    with violation("keys", "rank"):
        run(lambda x: Cache(x).keys * 2, torch.ones(2, 2))


def test_module_that_is_a_dataclass_has_both_checked():
    @tc.contract
    class Linear(eqx.Module):
        weight: Float[Array, "o i"]
        bias: Float[Array, " o"] = eqx.field(converter=jnp.asarray)

        def __call__(self, x: Float[Array, " i"]) -> Float[Array, " o"]:
            return self.weight @ x + self.bias

    layer = Linear(jnp.ones((2, 3)), [1.0, 2.0])
    eqx.filter_grad(lambda layer: layer(jnp.ones(3)).sum())(layer)
    with violation("x", "rank"):
        layer(jnp.ones((3, 1)))
    with violation("weight", "rank"):
        Linear(jnp.ones(3), [1.0])
    with violation("bias", "shape"):
        Linear(jnp.ones((2, 3)), [1.0])


def test_pytree_is_rebuilt_around_any_leaves():
    @jax.tree_util.register_dataclass
    @tc.contract
    @dataclasses.dataclass
    class State:
        x: Float[Array, "2"]

    state = State(jnp.ones(2))
    assert jax.tree.map(jnp.shape, state).x == (2,)
    stack = jax.jit(jax.vmap(State))
    for _ in range(3):  # from the second call on, no frame of JAX's is on the stack
        assert stack(jnp.ones((5, 2))).x.shape == (5, 2)
    for make in (State, lambda x: State(x=x), lambda x: dataclasses.replace(state, x=x)):
        with violation("x", "rank"):
            make(jnp.ones((5, 2, 2)))
