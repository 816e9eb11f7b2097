"""Checking one value against one spec, many times: behind `tc.check`, `Dims` and datasets."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from tensor_contracts.backends.tracing import machinery
from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.enforce.call import wrapper_source
from tensor_contracts.enforce.call.value_schedule import EverySample, Schedule
from tensor_contracts.enforce.call.verdict import Verdict
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.fast import printer
from tensor_contracts.enforce.fast.constants import Constants
from tensor_contracts.enforce.fast.layout_cache import MAX_ATTEMPTS, MAX_LAYOUTS, learning
from tensor_contracts.enforce.fast.plan import Item, Layout, Variable
from tensor_contracts.enforce.fast.planner import Planner
from tensor_contracts.enforce.match import reads
from tensor_contracts.enforce.match.bindings import Binding
from tensor_contracts.enforce.report.unchecked import warn_unchecked
from tensor_contracts.spec import name_checks
from tensor_contracts.spec.errors import SpecError, did_you_mean
from tensor_contracts.spec.structures import Written, node_of

Sizes = dict[str, Any]


class Checker:
    """Checks values against the spec `form`. `given` names the sizes that each call passes.

    Those of them that a condition in the spec reads are its `flags`, and may be any value.

    In a `sample`, Python numbers are 64-bit, and values are checked whatever `values_every` says.

    Call `fast(value, sizes, schedule)` first. It gives the sizes that the value binds if the value
    surely passes. If it gives `None`, call `judge`, which decides and adds the layout to `fast`.
    """

    tells_sizes = True  # if false, `fast` gives back the `sizes` it got, which saves making a dict

    def __init__(self, form: Written, given: tuple[str, ...] = (), sample: bool = False) -> None:
        self.form, self.given = form, given
        self.flags = name_checks.flags_of(node_of(form)) & set(given) if given else set()
        self.declaration = Declaration(
            "", {"value": form}, parameters=self.flags, given=given, sample=sample
        )
        self.node = self.declaration.nodes["value"]
        self.has_values = self.declaration.has_value_clauses()
        self.schedule = EverySample() if sample else Schedule()
        self.fast: Callable[[Any, Mapping[str, Any], Schedule], Sizes | None] = _never
        self._holder = types.SimpleNamespace()
        self._constants = Constants(self._holder)
        self._layouts: dict[Layout, None] = {}
        self._attempts = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Checker, (self.form, self.given, self.declaration.sample)

    def judge(
        self,
        value: Any,
        sizes: Mapping[str, Any],
        name: str,
        title: Callable[[], str],
        *,
        schedule: Schedule | None = None,
        origins: Mapping[str, str] | None = None,
        index: int | None = None,
        context: tuple[Any, ...] = (),
        learn: bool = True,
        verdict: Verdict | None = None,
    ) -> tuple[Any, Sizes]:
        """Hold `value` to the spec. Gives it, or its stand-in, and the sizes that it bound.

        Traced code passes a `verdict` of its own, since it has read the flags and has more to do.
        """
        schedule = schedule or self.schedule
        if verdict is None:
            found = reads.read_all(self.declaration.reads, sizes)
            verdict = Verdict(self.declaration, found, schedule.due(), title, index, context)
        schedule.advance()
        bound, unusable = verdict.matcher.bindings.sizes, set()
        for key, given in sizes.items():
            if not self.is_a_size(key):
                continue
            size = self._as_given(key, given)
            parts = size if isinstance(size, tuple) else (size,)
            if not all(x.backend.is_in_reach(x) for x in parts if isinstance(x, Unknown)):
                why = f"the size {key}: it was bound in another branch, loop or graph"
                unusable.add(key)
                if verdict.mode != "off" and any(key in use.names for use in self._uses):
                    warn_unchecked(self.declaration, title(), [((title(), why), why)])
            elif size is not None:
                bound[key] = Binding(size, (origins or {}).get(key, "as given"))
            elif verdict.mode != "off" and not verdict.matcher.building:
                why = f"the size {key}: it was given as None. In a graph, pass tf.shape(x)[0]"
                warn_unchecked(self.declaration, title(), [((title(), why), why)])
        stand_in = verdict.judge([(name, self.node, value)]).get(name, value)
        verdict.announce()
        if verdict.clean and learn:
            self.learn(value, sizes)
        new = {
            key: one.size
            for key, one in bound.items()
            if isinstance(key, str) and (sizes.get(key) is None or key in unusable)
        }
        return stand_in, new

    def is_a_size(self, key: str) -> bool:
        """Whether what is given as `key` is a size, and not only a flag."""
        return key not in self.flags or any(key in use.names for use in self._uses)

    def _as_given(self, key: str, given: Any) -> Any:
        many = isinstance(given, (tuple, list)) or type(given).__name__ == "TensorShape"
        size = reads.as_sizes(given) if many else reads.as_size(given)
        if isinstance(size, reads.Unreadable):
            raise SpecError(f"{key} must be given a size, but {size.reason}.")
        is_run = many or (isinstance(size, Unknown) and size.op == "axes")
        for use in self._uses if size is not None else ():
            if key in use.names and use.many != is_run:
                wanted = "a shape, such as (2, 3)" if use.many else "one size, not a shape"
                raise SpecError(f"{key} must be given {wanted}.")
            if use.binds and use.what == key and type(size) is int and size < 0:
                raise SpecError(f"{key} is given as {size}, but no size is negative.")
        return size

    @functools.cached_property
    def _uses(self) -> list[name_checks.Use]:
        return list(name_checks.uses_in(self.node))

    def learn(self, value: Any, sizes: Mapping[str, Any]) -> None:
        """Add the layout of `value`, which has passed, to the fast path."""
        with learning:
            if self._attempts >= MAX_ATTEMPTS or len(self._layouts) >= MAX_LAYOUTS:
                return
            self._attempts += 1
            try:
                self._layouts[self._layout_of(value, sizes)] = None
            except Exception:  # the matcher goes on checking such values
                return
            lines = printer.checker_lines(self._layouts, self.has_values)
            code = wrapper_source.compile_function(
                lines, wrapper_source.register("tc.check", lines)
            )
            self.fast = machinery(
                types.FunctionType(code, {}, closure=(types.CellType(self._holder),))
            )

    def _layout_of(self, value: Any, sizes: Mapping[str, Any]) -> Layout:
        planner, given = Planner(self.declaration, self._constants), Variable("sizes")
        for read in self.declaration.reads:
            flag = Item(given, self._constants.literal(read.root))
            planner.add_read(read, flag, sizes[read.root])
        for key in filter(self.is_a_size, self.given):
            planner.sizes.bind_given(key, Item(given, self._constants.literal(key)), sizes[key])
        planner.add_values([("value", self.node, Variable("value"), value)])
        bound = planner.sizes.bound_sizes(only_new=True) if self.tells_sizes else given
        return Layout(planner.plan(), bound)


def _never(value: Any, sizes: Mapping[str, Any], schedule: Schedule) -> None:
    return None


@functools.lru_cache(maxsize=1024)
def checker_for(form: Written, given: tuple[str, ...], shared: bool) -> Checker:
    """The checker of `tc.check`; or of `Dims`, whose sizes are `shared` and so may go unused."""
    checker = Checker(form, given)
    checker.tells_sizes = shared
    used = [name for use in checker._uses for name in use.names] + list(checker.flags)
    for key in () if shared else given:
        if key not in used:
            raise SpecError(f"The spec has no size named {key}.{did_you_mean(key, used)}")
    return checker


def native(size: Any) -> Any:
    """A bound size as user code can compute with it."""
    if isinstance(size, tuple):
        return tuple(map(native, size))
    return size.backend.native_size(size) if isinstance(size, Unknown) else size
