"""JAX on four CPU devices. `test_sharded_jax.py` runs these tests in a process that has them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensor_contracts as tc
from tests.expect import violation

DEVICES = jax.devices()
MESH = Mesh(np.array(DEVICES), "d")
GRID = Mesh(np.array(DEVICES).reshape(2, 2)[::-1], ("d", "m"))
GOOD, BAD = np.ones(8, "f4"), np.array([*[1] * 7, np.nan], "f4")


def sharded(values, mesh=MESH):
    return jax.device_put(values, NamedSharding(mesh, P("d")))


def double():
    return tc.contract(x="float[b] finite")(lambda x: 2 * x)


def mean_over_devices(function, mesh=MESH, **options):
    def body(x):
        return jax.lax.pmean(function(x).mean(), "d")

    return jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P(), **options)


def in_scan(function):
    return lambda x: jax.lax.scan(lambda x, _: (function(x) / 2, None), x, length=2)[0] * 2


def explicit(function, values):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        return jax.jit(lambda x: function(x).mean())(sharded(values, mesh))


def under_a_mesh(function, values):
    with jax.set_mesh(GRID):
        return jax.jit(lambda x: function(x).mean())(sharded(values, GRID))


PROGRAMS = {
    "jit": lambda f, x: jax.jit(lambda x: f(x).mean())(sharded(x)),
    "jit on a grid": lambda f, x: jax.jit(lambda x: f(x).mean())(sharded(x, GRID)),
    "jit under a mesh": under_a_mesh,
    "explicit": explicit,
    "shard_map": lambda f, x: jax.jit(mean_over_devices(f))(sharded(x)),
    "eager shard_map": lambda f, x: mean_over_devices(f)(sharded(x)),
    "unchecked vma": lambda f, x: jax.jit(mean_over_devices(f, check_vma=False))(sharded(x)),
    "jit inside": lambda f, x: jax.jit(mean_over_devices(jax.jit(f)))(sharded(x)),
    "scan inside": lambda f, x: jax.jit(mean_over_devices(in_scan(f)))(sharded(x)),
    "grid": lambda f, x: jax.jit(mean_over_devices(f, GRID))(sharded(x, GRID)),
    "partly manual": lambda f, x: jax.jit(mean_over_devices(f, GRID, axis_names={"d"}))(
        sharded(x, GRID)
    ),
    "grad": lambda f, x: jax.jit(jax.grad(mean_over_devices(f)))(sharded(x)).sum(),
    "pmap": lambda f, x: jax.pmap(lambda x: jax.lax.pmean(f(x).mean(), "d"), "d")(x.reshape(4, 2)),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_bad_value_on_one_shard_is_an_error_that_can_be_caught(program):
    assert (np.asarray(program(double(), GOOD)) == 2).all()
    with violation("x", says="finite"):
        jax.block_until_ready(program(double(), BAD))
        jax.effects_barrier()
    assert (np.asarray(program(double(), GOOD)) == 2).all()


@pytest.mark.parametrize("name", ["jit", "explicit", "shard_map"])
def test_clauses_that_compare_elements_hold_across_shards(name):
    function = tc.contract("float[b] sorted unique not all -1")(lambda x: 2 * x)
    assert PROGRAMS[name](function, np.arange(8, dtype="f4")) == 7
    with violation("x", says="not all"):
        jax.block_until_ready(PROGRAMS[name](tc.contract("[b] not all 1")(lambda x: x), GOOD))
        jax.effects_barrier()


@pytest.mark.parametrize("flow", ["cond", "while_loop"])
def test_check_that_only_some_devices_reach_does_not_wait_for_the_others(flow):
    checked = jax.jit(double())

    def uneven(x):
        x, device = checked(x), jax.lax.axis_index("d")
        if flow == "cond":
            return jax.lax.cond(device == 1, checked, lambda x: x, x)
        start = (device == 1, x)
        return jax.lax.while_loop(lambda s: s[0], lambda s: (~s[0], checked(s[1])), start)[1]

    assert jax.jit(mean_over_devices(uneven))(sharded(GOOD)) == 2.5


def add():
    return tc.contract("float[b]", "float[b]", "float[b]", device="same")(lambda x, y, z: x + y + z)


def test_uncommitted_array_is_beside_any_other():
    function, free, second = add(), jnp.ones(8), jax.device_put(GOOD, DEVICES[1])
    for _ in range(2):
        for arguments in [(sharded(GOOD), free, free), (free, second, free), (free, free, free)]:
            assert function(*arguments).sum() == 24


def test_committed_arrays_on_other_devices_are_refused_by_their_numbers():
    first, second = (jax.device_put(GOOD, device) for device in DEVICES[:2])
    with violation("z", "device", says="z is on cpu:1, but y is on cpu."):
        add()(jnp.ones(8), first, second)
    with violation("y", "device", says="y is on cpu:1, but x is on cpu:0,1,2,3"):
        add()(sharded(GOOD), second, jnp.ones(8))
    halves = [sharded(GOOD, Mesh(np.array(half), "d")) for half in (DEVICES[:2], DEVICES[2:])]
    with violation("y", "device", says="y is on cpu:2,3, but x is on cpu:0,1"):
        add()(*halves, jnp.ones(8))


def test_device_object_as_an_argument():
    function = tc.contract(x="float[b] @device")(lambda x, device: x)
    function(jax.device_put(GOOD, DEVICES[1]), DEVICES[1])
    with violation("x", "device"):
        function(jax.device_put(GOOD, DEVICES[1]), DEVICES[2])
