"""Checks that go into a compiled or exported graph.

Dynamo traces `assert_all`, so it takes conditions as plain nested tuples, here called recipes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.torch import compiled_clauses, rows
from tensor_contracts.backends.unknown import OPERATORS, Deferred, Unknown
from tensor_contracts.backends.value_tests import RULES, Numbers

SYMBOLIC_OPERATORS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "quotient": lambda a, b: a // torch.sym_max(b, 1),
    "where": lambda condition, a, b: torch.sym_ite(condition, a, b),
}
_FLOAT4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_assert_async = optional("torch:_assert_async")


def recipes(checks: Sequence[Deferred]) -> tuple[tuple[Any, Any], ...]:
    """A recipe and a message for each check. Sizes in a message would recompile for every size."""
    texts = ("".join(p if isinstance(p, str) else _known(p) for p in c.message) for c in checks)
    # Inductor pastes the message into C++ and Triton source.
    safe = (re.sub(r"[^A-Za-z0-9_ .,:;()\[\]<>=+*#@|-]", "", text) for text in texts)
    return tuple(zip((recipe(check.condition) for check in checks), safe, strict=True))


def recipes_to_defer(checks: Sequence[Deferred]) -> tuple[tuple[Any, Any], ...]:
    """As `recipes`. In the place of a message, each has its number and those of its open bounds."""
    made = []
    for check in checks:
        tensor = check.condition.args[0] if check.condition.op == "holds" else None
        is_float = not isinstance(tensor, torch.Tensor) or tensor.is_floating_point()
        dtype = getattr(tensor, "dtype", torch.float64) if is_float else torch.int64
        number = compiled_clauses.number_for(check.prepare(), dtype)
        made.append((recipe(check.condition), (number, *map(recipe, check.open_bounds))))
    return tuple(made)


def _known(size: Any) -> str:
    return "its size in this call" if isinstance(size, Unknown) else str(size)


def recipe(size: Any) -> Any:
    """An `Unknown` as nested tuples."""
    if not isinstance(size, Unknown):
        return size
    if size.op == "holds":
        tensor, test = size.args
        return ("holds", tensor, test.word, _numbers_recipe(test.numbers))
    return (size.op, *map(recipe, size.args))


def _numbers_recipe(numbers: Any) -> Any:
    """The numbers of a value test. Their own tuples are marked, to tell them from recipes."""
    if isinstance(numbers, tuple):
        return ("tuple", *map(_numbers_recipe, numbers))
    return recipe(numbers)


def compute(made: Any) -> Any:
    """The value of a recipe, from operations that the graph records."""
    if not isinstance(made, tuple):
        return made
    op = made[0]
    if op == "axis":
        return made[1].shape[made[2]]
    if op == "size":  # Dynamo traces a NumPy scalar too
        return made[1] if isinstance(made[1], _NUMBERS) else torch.as_tensor(made[1])
    if op == "holds":
        return holds(_as_tensor(made[1]), made[2], compute(made[3]))
    args = [compute(arg) for arg in made[1:]]
    if op in ("row", "first unlike"):
        return (rows.length_in_graph if op == "row" else rows.first_unlike_in_graph)(*args)
    if op == "tuple":
        return tuple(args)
    if any(isinstance(arg, torch.Tensor) for arg in args) and op in ("and", "or", "where"):
        args = [a if isinstance(a, torch.Tensor) else torch.scalar_tensor(a).long() for a in args]
        if op == "where":
            return torch.where(args[0].bool(), args[1], args[2])
        return args[0].bool() & args[1].bool() if op == "and" else args[0].bool() | args[1].bool()
    return SYMBOLIC_OPERATORS[op](*args)


def _as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.as_tensor(value).detach()
    # torch.as_tensor would fix a symbolic number at its value, and so compile again for each.
    whole = isinstance(value, (int, torch.SymInt))
    one = torch.ones((), dtype=torch.int64 if whole else torch.float64, device="cpu")
    return one * value  # type: ignore[operator, return-value]


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with narrow floats as float32, since most kernels and NumPy lack them."""
    if tensor.dtype == torch.float4_e2m1fn_x2:  # two numbers in a byte, and no kernel to cast them
        packed = torch.atleast_1d(tensor.view(torch.uint8)).long()
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        return torch.tensor(_FLOAT4_VALUES, dtype=torch.float32, device=tensor.device)[codes]
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


class _Operations:
    """The `value_tests.Operations` of PyTorch. Dynamo traces them."""

    def is_finite(self, x: Any) -> Any:
        return x.isfinite()

    def like(self, x: Any, number: Any) -> Any:
        return number

    def as_float(self, x: Any) -> Any:
        return x if x.is_floating_point() else x.float()

    def floor(self, x: Any) -> Any:
        return x.floor()

    def exp(self, x: Any) -> Any:
        return x.exp()

    def squares(self, x: Any) -> Any:
        return self.as_float(x.abs() if x.is_complex() else x).square()

    def sum(self, x: Any, axis: int) -> Any:
        return x.sum(axis)

    def any(self, mask: Any, axis: int) -> Any:
        return mask.any(axis)

    def sort(self, x: Any, axis: int) -> Any:
        return x.sort(axis)[0]

    def flatten(self, x: Any, rank: int | None = None) -> Any:
        return x[..., None] if rank == 0 else x.flatten(0 if rank is None else -rank)

    def neighbours(self, x: Any, axis: int) -> tuple[Any, Any]:
        before = (slice(None),) * (axis % x.ndim)
        return x[(*before, slice(None, -1))], x[(*before, slice(1, None))]

    def previous(self, x: Any, axis: int) -> Any:
        index = torch.arange(-1, x.shape[axis] - 1, device=x.device)
        return x.index_select(axis, index.clamp(min=0))

    def is_first(self, x: Any, axis: int) -> Any:
        after = (None,) * (x.ndim - axis % x.ndim - 1)
        return torch.arange(x.shape[axis], device=x.device)[(..., *after)] == 0


OPERATIONS = _Operations()


def holds(tensor: torch.Tensor, word: str, numbers: Numbers) -> torch.Tensor:
    """Whether `tensor` passes the `ValueTest` of this word and these numbers, as a tensor."""
    if tensor.dtype != torch.float32:  # the usual dtype needs no cast
        tensor = _comparable(tensor)
    return torch.all(RULES[word].passing(OPERATIONS, tensor, numbers))


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = widened(tensor)
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor
    return tensor.double() if tensor.dtype == torch.uint64 else tensor.long()


def assert_all(checks: Sequence[tuple[Any, Any]]) -> None:
    for made, message in checks:
        if isinstance(message, str):
            _assert_async(_truth(made), message)
        else:
            _leave_a_digest(made, message[0], [_as_tensor(compute(one)) for one in message[1:]])


def _truth(made: Any) -> torch.Tensor:
    condition = compute(made)
    # torch._check would keep no message, and would let the compiler assume the sizes.
    return condition if isinstance(condition, torch.Tensor) else torch.scalar_tensor(condition)


def _leave_a_digest(made: Any, number: int, bounds: list[torch.Tensor]) -> None:
    if made[0] == "holds":
        x, rule, numbers = _comparable(_as_tensor(made[1])), RULES[made[2]], compute(made[3])
        passing, values = (
            rule.passing(OPERATIONS, x, numbers),
            rule.measured(OPERATIONS, x, numbers),
        )
    else:
        passing, values = _truth(made).bool(), None
    digest = compiled_clauses.packed(passing, values, bounds)
    torch.ops.tensor_contracts.note(digest, list(passing.shape), number)
