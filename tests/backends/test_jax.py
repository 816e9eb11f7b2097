"""JAX's transforms and export."""

import traceback

import jax
import jax.numpy as jnp
import pytest
from jax import export
from jax.experimental import sparse

import tensor_contracts as tc
from tests.expect import violation


def plain_loss(pred, target):
    return ((pred - target) ** 2).sum()


def box_loss(pred="float[b 4] finite"):
    return tc.contract(pred, "float[b 4]", returns="float[]")(plain_loss)


def in_scan(loss):
    return lambda a, b: jax.lax.scan(lambda total, _: (total + loss(a, b), None), 0.0, length=2)[0]


def mapped(loss):
    return lambda a, b: jax.vmap(loss)(a[None], b[None])


TRANSFORMS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "jit of grad": lambda loss: jax.jit(jax.grad(loss)),
    "vmap": mapped,
    "jit of vmap": lambda loss: jax.jit(mapped(loss)),
    "remat": lambda loss: jax.jit(jax.grad(jax.checkpoint(loss))),
    "scan": in_scan,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transform(transform):
    function, pred, target = transform(box_loss()), jnp.ones((8, 4)), jnp.zeros((8, 4))
    with violation("target", kind="shape", says=("8", "1")):
        function(pred, target[:1])
    with violation("pred", kind="value"):
        jax.block_until_ready(function(pred * jnp.nan, target))
    assert (function(pred, target) == transform(plain_loss)(pred, target)).all()


def exported(function, *shapes):
    scope = export.SymbolicScope()
    specs = (jax.ShapeDtypeStruct(export.symbolic_shape(s, scope=scope), "float32") for s in shapes)
    return export.deserialize(export.export(jax.jit(function))(*specs).serialize())


def test_symbolic_sizes_that_cannot_agree_fail_while_tracing():
    assert (
        exported(box_loss("[b 4]"), "n, 4", "n, 4").call(jnp.ones((3, 4)), jnp.zeros((3, 4))) == 12
    )
    with violation("target", kind="shape"):
        exported(box_loss("[b 4]"), "n, 4", "n + 1, 4")


def test_symbolic_sizes_that_may_agree_are_checked_in_the_call():
    total = tc.contract("[b 4]", "[b 4]")(lambda pred, target: pred.sum() + target.sum())
    program = exported(total, "n, 4", "m, 4")
    assert program.call(jnp.ones((8, 4)), jnp.ones((8, 4))) == 64
    with pytest.raises(ValueError) as caught:
        program.call(jnp.ones((8, 4)), jnp.ones((1, 4)))
    shown = "".join(traceback.format_exception(caught.value))
    assert "target has size 1 on axis 0, but b = 8" in shown


def test_export_says_that_it_drops_value_clauses():
    with pytest.warns(tc.UncheckedWarning, match="jax.export"):
        program = exported(box_loss(), "3, 4", "3, 4")
    assert program.call(jnp.ones((3, 4)), jnp.zeros((3, 4))) == 12


def test_warn_calls_back():
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="pred"):
        jax.jit(box_loss())(jnp.full((8, 4), jnp.nan), jnp.zeros((8, 4))).block_until_ready()
        jax.effects_barrier()


def test_device_is_known_of_concrete_arrays_only():
    function = tc.contract("[n] @cpu")(lambda x: x)
    function(jnp.ones(2))
    with violation("value", kind="device"):
        tc.check(jnp.ones(2), "[n] @gpu")
    with pytest.warns(tc.UncheckedWarning, match="device of x"):
        jax.jit(function)(jnp.ones(2))


def test_keys_sparse_arrays_and_narrow_floats():
    tc.check(jax.random.key(0), "jax.key[]")
    tc.check(sparse.BCOO.fromdense(jnp.eye(2)), "float32[n n] in 0 or 1")
    tc.check(jnp.ones(2, jnp.bfloat16), "jnp.bfloat16[2] in [0, 1]")
    with violation("value", kind="value"):
        tc.check(jnp.full(2, jnp.nan, jnp.bfloat16), "[2] finite")


def test_contract_above_jit_keeps_its_methods():
    function = tc.contract("[b 4]", "[b 4]")(jax.jit(plain_loss))
    assert function.lower(jnp.ones((2, 4)), jnp.ones((2, 4))).as_text()
    with violation("target"):
        function(jnp.ones((2, 4)), target=jnp.ones((1, 4)))


def test_donated_argument_still_lends_its_dtype_and_device():
    declare = tc.contract("[b]", returns="x.dtype[b] @x")
    step = declare(jax.jit(lambda x: x + 1, donate_argnums=0))
    assert step(step(step(jnp.zeros(2)))).tolist() == [3, 3]


def test_traced_scalars_pass_for_numbers_inside_containers():
    @tc.contract(types=True)
    def scaled(rates: dict[str, float], counts: tuple[int, ...]):
        return rates["a"] * counts[0]

    assert jax.jit(scaled)({"a": 0.5}, (4,)) == 2
    with violation("counts", "type"):
        jax.jit(scaled)({"a": 0.5}, (0.5,))
