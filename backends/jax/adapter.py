"""The JAX adapter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from tensor_contracts.backends import numpy, placeholders
from tensor_contracts.backends.call_context import building_symbolically
from tensor_contracts.backends.digest import Pending
from tensor_contracts.backends.jax import digests, modules, private, shards
from tensor_contracts.backends.jax.operations import OPERATIONS
from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.protocols.tensors import (
    CPU,
    AttributePath,
    Backend,
    Device,
    Facts,
    FastAccess,
    Unchecked,
)
from tensor_contracts.backends.unknown import OPERATORS, Deferred, Unknown, evaluate
from tensor_contracts.backends.value_tests import RULES, ValueTest

_ARRAY_OPERATORS = {
    **OPERATORS,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "where": jnp.where,
    "quotient": lambda a, b: a // jnp.maximum(b, 1),
}
_SYMBOL_OPERATORS = {**OPERATORS, "min": jax.core.min_dim, "max": jax.core.max_dim}
_Inconclusive: Any = optional("jax.errors:InconclusiveDimensionOperation") or optional(
    "jax.core:InconclusiveDimensionOperation"  # its home in older releases
)
_FAST = FastAccess(AttributePath("aval.shape"), AttributePath("aval.dtype"))


def _is_sparse(value: Any) -> bool:
    return hasattr(value, "todense") and hasattr(value, "nse")


def _stored(value: Any) -> Any:
    return value.data if _is_sparse(value) else value


def _dtype_name(dtype: Any) -> str:
    return numpy.dtype_name(np.dtype(dtype))


def _operands(value: Any, test: ValueTest) -> tuple[Any, Any]:
    """The array and the numbers that a clause's rule is given."""
    x = jax.lax.stop_gradient(value.todense() if _is_sparse(value) else value)
    return x, jax.tree_util.tree_map(_compute, test.numbers)


def _holds(value: Any, test: ValueTest) -> Any:
    x, numbers = _operands(value, test)
    return RULES[test.word].passing(OPERATIONS, digests.widened(x, test.word), numbers).all()


def _evidence(check: Deferred) -> digests.Evidence:
    """What a digest of the check's tensor is made from. A choice of several specs has none."""
    if check.condition.op != "holds":
        return digests.NONE
    value, test = check.condition.args
    bounds = [_compute(bound) for bound in check.open_bounds]
    return digests.evidence(test.word, *_operands(value, test), bounds)


def _compute(size: Any) -> Any:
    def leaf(one: Unknown) -> Any:
        if one.op == "holds":
            return _holds(*one.args)
        return jnp.asarray(one.args[0] if one.symbol is None else one.symbol)

    return evaluate(size, leaf, _ARRAY_OPERATORS)


def _fail(report: Callable[[str], None], text: str, pending: Pending, digest: Any) -> None:
    is_known = digest is not None and digest.failed
    report(text + pending.details(jax.device_get(digest)) if is_known else text)


class Jax(Backend):
    name = "jax"
    rules_out_a_graph = True

    def describe(self, value: Any) -> Facts | None:
        value = modules.array_of(value)
        if not (isinstance(value, jax.Array) or _is_sparse(value)):
            return None
        shape = tuple(
            Unknown(self, "axis", value, axis, symbol=size)
            if jax.export.is_symbolic_dim(size)
            else size
            for axis, size in enumerate(value.shape)
        )
        if building_symbolically() and any(map(placeholders.is_filled, shape)):
            made_up = placeholders.made_up(shape)
            shape = tuple(Unknown(self, "axis") if made_up[i] else n for i, n in enumerate(shape))
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        dtype = "key" if is_key else numpy.dtype_name(value.dtype)
        return Facts(value, self, self.name, dtype, shape, shards.device(_stored(value)))

    def fast_access(self, value: Any) -> FastAccess | None:
        concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        return _FAST if concrete else None

    def dtype_of(self, value: Any) -> str | None:
        return next(map(_dtype_name, modules.dtypes(value)), None)

    def also_computes_in(self, module: Any, dtype: str) -> bool:
        return dtype in map(_dtype_name, modules.dtypes(module))

    def device_of(self, value: Any) -> Device | None:
        if isinstance(value, jax.Device):
            return shards.named(value)
        weights = modules.weights(value)
        if weights and isinstance(weights[0], jax.core.Tracer):
            raise Unchecked("the device of the module's weights is not known in a trace")
        return shards.device(weights[0]) if weights else None

    def size_of(self, value: Any) -> Any:
        if jax.export.is_symbolic_dim(value):
            return Unknown(self, "size", value, symbol=value)
        return super().size_of(value)

    def values_are(self, facts: Facts) -> str:
        return "later" if isinstance(_stored(facts.value), jax.core.Tracer) else "here"

    def split_axes(self, value: Any) -> Sequence[int]:
        is_split = isinstance(value, jax.Array) and shards.is_on_several_hosts(value)
        return shards.split_axes(value) if is_split else ()

    def screen(self, tests: Sequence[tuple[Any, ValueTest]]) -> bool:
        flags = []
        for value, test in tests:
            stored = _stored(value)
            if shards.device(stored) == CPU or shards.is_on_several_hosts(stored):
                if not numpy.passes(self.to_numpy(value), test):
                    return False
            else:
                with jax.ensure_compile_time_eval():
                    flags.append(_holds(value, test))
        return not flags or all(jax.device_get(flags))

    def to_numpy(self, value: Any, dense: bool = False) -> Any:
        if _is_sparse(value):
            with jax.ensure_compile_time_eval():
                value = value.todense()
        if shards.is_on_several_hosts(value):
            value = shards.local_part(value)
        return numpy.native(np.asarray(value))

    def decide(self, condition: Unknown) -> bool | None:
        if building_symbolically():
            return True  # Keras gives every open size the same symbol
        if condition.op in ("and", "or", "where") or any(
            leaf.symbol is None for leaf in condition.leaves()
        ):
            return None
        try:
            a, b = (evaluate(x, lambda one: one.symbol, _SYMBOL_OPERATORS) for x in condition.args)
            if condition.op not in ("==", "!="):
                return bool(OPERATORS[condition.op](a, b))
            # On symbols, a == b is false when it is merely unproven.
            return (condition.op == "==") == bool(a == b or (a >= b and a <= b))
        except _Inconclusive:
            return None

    def show_size(self, size: Unknown) -> str:
        return "?" if size.symbol is None else str(size.symbol)

    def native_size(self, size: Unknown) -> Any:
        if any(leaf.symbol is None for leaf in size.leaves()):
            return _compute(size)
        return evaluate(size, lambda leaf: leaf.symbol, _SYMBOL_OPERATORS)

    def defer(self, checks: Sequence[Deferred], unchecked: Callable[[Deferred, str], None]) -> Any:
        for check in checks:
            truth = jnp.asarray(_compute(check.condition))
            if any(leaf.symbol is None for leaf in check.condition.leaves()):
                text = "".join(self._text(part) for part in check.message)
                dropped = functools.partial(unchecked, check, "jax.export cannot keep a callback")
                pending = check.prepare()
                fail = functools.partial(_fail, check.report, text, pending)
                private.assert_values(truth, _evidence(check), pending, fail, dropped)
            elif check.fatal:
                sizes = [part for part in check.message if isinstance(part, Unknown)]
                template = "".join(
                    f"{{{sizes.index(part)}}}"
                    if isinstance(part, Unknown)
                    else str(part).replace("{", "(").replace("}", ")")
                    for part in check.message
                )
                private.assert_sizes(truth, template, [_compute(size) for size in sizes])
            else:
                unchecked(check, "an exported function cannot log, and the mode is 'warn'")

    def _text(self, part: Any) -> str:
        return self.show_size(part) if isinstance(part, Unknown) else str(part)


backend = Jax()
