"""The twin of a jitted function: it is compiled in that one's place, and also gives readings.

It has the function's static arguments and shardings, and is itself under `jax.jit`, so it stays on
JAX's fast dispatch and in its persistent cache. The function's own trace is used, not repeated.
"""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tensor_contracts.backends.jax.watch.plan import Plan, Wishes
from tensor_contracts.backends.protocols.tensors import Unchecked

inspect_plan: contextvars.ContextVar[Callable[[Plan], None]] = contextvars.ContextVar("inspect")
"""What adds the checks' questions to a new plan. The watch that calls a twin sets it."""


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Outline:
    """What a twin knew as it was traced. JAX keeps it with the compiled code, and gives it back."""

    plan: Plan | None
    why_not: str = ""  # for want of a plan


def is_jitted(function: object) -> bool:
    return type(function).__name__ == "PjitFunction"


class Twin:
    """`call` takes the function's arguments, and gives its result, a vector and an `Outline`."""

    def __init__(self, jitted: Any, wishes: Wishes) -> None:
        self._jitted, self._wishes = weakref.ref(jitted), wishes
        self._info = info = getattr(jitted, "_jit_info", None)
        if info is None:
            raise Unchecked("this release of JAX does not tell how a function was jitted")
        if info.device or info.backend or any((*info.in_layouts_leaves, *info.out_layouts_leaves)):
            raise Unchecked("it is jitted with a device, a backend or a layout")
        options: dict[str, Any] = {
            "static_argnums": info.static_argnums,
            "static_argnames": info.static_argnames,
            "keep_unused": info.keep_unused,
            "compiler_options": dict(info.compiler_options_kvs) or None,
        }
        if info.user_specified_in_shardings:
            options["in_shardings"] = _tree(info.in_shardings_treedef, info.in_shardings_leaves)
        if any(map(_is_sharding, info.out_shardings_leaves)):
            declared = _tree(info.out_shardings_treedef, info.out_shardings_leaves)
            options["out_shardings"] = declared, None, None
        self._is_given_donations = bool(info.donate_argnums or info.donate_argnames)
        self.donates = self._is_given_donations and not wishes.keeps_arguments
        if self.donates:
            options.update(donate_argnums=info.donate_argnums, donate_argnames=info.donate_argnames)

        def step(*args: Any, **kwargs: Any) -> tuple[Any, Any, Outline]:
            return self._trace(args, kwargs)

        step.__name__ = step.__qualname__ = getattr(jitted, "__name__", "step")
        self.call = jax.jit(step, **options)

    def arrays_in(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments that are not static, in the order of the jaxpr's."""
        info: Any = self._info
        static = {position % len(args) for position in info.static_argnums if position < len(args)}
        by_position = [one for position, one in enumerate(args) if position not in static]
        by_name = {name: one for name, one in kwargs.items() if name not in info.static_argnames}
        return jax.tree.leaves((by_position, by_name))

    def _trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Outline]:
        jitted: Any = self._jitted()
        traced = jitted.trace(*args, **kwargs)  # an error in here is the user's
        try:
            jaxpr = traced.jaxpr.jaxpr
            if any(hasattr(var.aval, "inner_aval") for var in (*jaxpr.constvars, *jaxpr.invars)):
                raise Unchecked("it changes a reference in place")
            # Some pytrees refuse to be built around anything but arrays, as these two infos are.
            infos = jax.tree.leaves(traced.args_info) if self._is_given_donations else ()
            structure = getattr(traced, "out_tree", None) or jax.tree.structure(traced.out_info)
            donated = {position for position, one in enumerate(infos) if one.donated}
            plan = Plan(traced.jaxpr, self._wishes, donated)
            inspect_plan.get()(plan)
            outputs, vector = plan.trace(self.arrays_in(args, kwargs))
            if list(map(_type_of, map(jax.typeof, outputs))) != list(
                map(_type_of, traced.jaxpr.out_avals)
            ):
                raise Unchecked("its results would change their types")
            return jax.tree.unflatten(structure, outputs), vector, Outline(plan)
        except Exception as error:  # a step that cannot be watched must still run
            why = str(error) if isinstance(error, Unchecked) else _not_understood(error)
            return jitted(*args, **kwargs), None, Outline(None, why)


def _type_of(aval: Any) -> tuple[Any, ...]:
    return aval.shape, aval.dtype, aval.weak_type


def _not_understood(error: Exception) -> str:
    return f"its jaxpr is not understood ({type(error).__name__}: {str(error)[:200]})"


def _is_sharding(leaf: object) -> bool:
    return isinstance(leaf, (jax.sharding.Sharding, jax.sharding.PartitionSpec))


def _tree(structure: Any, leaves: Sequence[Any]) -> Any:
    """Shardings as they were given to `jax.jit`."""
    return structure.unflatten([leaf if _is_sharding(leaf) else None for leaf in leaves])


_twins: weakref.WeakKeyDictionary[Any, dict[Wishes, Twin]] = weakref.WeakKeyDictionary()


def twin_of(jitted: Any, wishes: Wishes) -> Twin:
    """A twin lives as long as its function, so that a later watch compiles nothing."""
    known = _twins.setdefault(jitted, {})
    if wishes not in known:
        known[wishes] = Twin(jitted, wishes)
    return known[wishes]


def forget(jitted: Any) -> None:
    _twins.pop(jitted, None)
