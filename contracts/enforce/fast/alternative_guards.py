"""Planning the guards that rule out the earlier alternatives of a spec.

The matcher takes the first alternative that fits. In `int32[a] | int[b]`, an int64 example takes
the second, and the fast path must not send an int32 tensor that way: it would bind the wrong name.
"""

from __future__ import annotations

import abc
from typing import Any

from tensor_contracts.backends.containers import kind_of_type
from tensor_contracts.backends.protocols.tensors import Facts, FastAccess
from tensor_contracts.backends.registry import describe
from tensor_contracts.enforce.fast.constants import Constants
from tensor_contracts.enforce.fast.plan import (
    Expression,
    Name,
    NoFastPath,
    Not,
    Operation,
    either,
    equal,
    length,
)
from tensor_contracts.enforce.fast.plan_builder import along
from tensor_contracts.enforce.match import container_access
from tensor_contracts.enforce.match.matcher import FITS, closeness
from tensor_contracts.spec import nodes
from tensor_contracts.spec.annotations import plain_types
from tensor_contracts.spec.nodes import Node, TensorSpec

_TESTS_OF_THE_CLASS = (
    type.__instancecheck__,
    abc.ABCMeta.__instancecheck__,
    type(plain_types.INT).__instancecheck__,
)


def type_decides(cls: type, example: Any) -> bool:
    """Whether `isinstance(value, cls)` is the same for every value of the example's type."""
    is_proxy = example.__class__ is not type(example)
    plain_test = type(cls).__instancecheck__ in _TESTS_OF_THE_CLASS
    return type(example) is cls or (plain_test and not is_proxy)


class Exclusion:
    """Rules out alternatives for a `variable` of the example's type that passes `chosen`."""

    def __init__(
        self, chosen: Node, variable: Name, example: Any, constants: Constants, sample: bool
    ) -> None:
        self._chosen, self._variable, self._example = chosen, variable, example
        self._constants, self._sample = constants, sample

    def tests(self, option: Node) -> list[Expression]:
        """What must be true for `option`, which the example does not fit, to stay ruled out."""
        example = self._example
        if isinstance(option, (nodes.Own, nodes.Either, nodes.Branch)):
            return [test for child in nodes.children(option) for test in self.tests(child)]
        if isinstance(option, nodes.Both):
            return self.tests(next(part for part in option.parts if not self._fits(part)))
        if isinstance(option, nodes.Instance):
            return [] if type_decides(option.of, example) else self._ask_the_matcher(option)
        cls: type = type(example)
        facts = describe(example)
        access = facts.backend.fast_access(example) if facts else None
        if isinstance(option, TensorSpec):
            if facts is None and (example is None or isinstance(example, (list, tuple, dict, str))):
                return []
            if facts is None:  # another object of its class may have a shape and a dtype
                has_shape = self._constants.call(
                    hasattr, self._variable, self._constants.literal("shape")
                )
                return [either(Not(has_shape), *self._ask_the_matcher(option))]
            if option.framework not in (None, facts.framework) or facts.framework == "python":
                return []
            if access is not None:
                return self._other_rank_or_dtype(option, facts, access)
        elif kind_of_type(cls) is not None:
            if isinstance(option, nodes.Items) and container_access.is_collection(example):
                is_implied = isinstance(self._chosen, nodes.Items)
                other_length = Operation("!=", (length(self._variable), len(option.items)))
                return [] if is_implied else [other_length]
            return []
        elif facts is not None and access is not None and not container_access.is_table(example):
            # A NumPy array is a container if it holds objects or has fields.
            return [] if self._excludes(frozenset({"object"})) else self._same_dtype(access)
        return self._ask_the_matcher(option)

    def _fits(self, option: Node) -> bool:
        return closeness(option, self._example, self._sample) == FITS

    def _other_rank_or_dtype(
        self, option: TensorSpec, facts: Facts, access: FastAccess
    ) -> list[Expression]:
        assert facts.shape is not None
        if option.dtypes and not option.dtypes.like and self._excludes(option.dtypes.names):
            return []
        if option.takes_rank(len(facts.shape)):
            return self._same_dtype(access)
        chosen = self._chosen
        if isinstance(chosen, TensorSpec):
            # Only `...` lets the fast path pass a rank other than the example's.
            if chosen.many_at is None or chosen.axes[chosen.many_at].size is not None:
                return []
            if option.many_at is None and len(option.axes) < chosen.least_rank:
                return []
        return [equal(length(along(access.shape, self._variable)), len(facts.shape))]

    def _excludes(self, names: frozenset[str]) -> bool:
        """Whether the chosen alternative takes none of these dtypes."""
        dtypes = self._chosen.dtypes if isinstance(self._chosen, TensorSpec) else None
        return dtypes is not None and not dtypes.like and not dtypes.names & names

    def _same_dtype(self, access: FastAccess) -> list[Expression]:
        if access.dtype is None:
            raise NoFastPath
        dtype = self._constants.literal(access.dtype.read(self._example))
        return [equal(along(access.dtype, self._variable), dtype)]

    def _ask_the_matcher(self, option: Node) -> list[Expression]:
        asked = (self._constants.add(option), self._variable, self._sample)
        return [Operation("<", (self._constants.call(closeness, *asked), FITS))]
