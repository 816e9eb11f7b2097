"""What an annotation costs beside the same spec as a string, and what `types=True` adds."""

import timeit
from collections.abc import Callable
from typing import Annotated, Any

import torch
from beartype import beartype
from jaxtyping import Bool, Float, jaxtyped
from torch import Tensor

import tensor_contracts as tc
from benchmarks.timing import duration, interleaved, row

SAME = 1.1  # the noise between two copies of one function
STRINGS = {"x": "float[b t d]", "mask": "bool[b t] | None", "returns": "float[b t d]"}


def plain() -> Callable[..., Any]:
    def layer(x: Tensor, mask: Tensor | None, heads: int, how: str) -> Tensor:
        return x

    return layer


def with_jaxtyping() -> Callable[..., Any]:
    def layer(
        x: Float[Tensor, "b t d"], mask: Bool[Tensor, "b t"] | None, heads: int, how: str
    ) -> Float[Tensor, "b t d"]:
        return x

    return layer


def with_annotated() -> Callable[..., Any]:
    def layer(
        x: Annotated[Tensor, "float[b t d]"],
        mask: Annotated[Tensor, "bool[b t]"] | None,
        heads: int,
        how: str,
    ) -> Annotated[Tensor, "float[b t d]"]:
        return x

    return layer


def main() -> None:
    functions = {
        "strings": tc.contract(**STRINGS)(plain()),
        "jaxtyping annotations": tc.contract(with_jaxtyping()),
        "Annotated": tc.contract(with_annotated()),
        "types": tc.contract(types=True)(with_jaxtyping()),
        "jaxtyped": jaxtyped(typechecker=beartype)(with_jaxtyping()),
    }
    values = {"x": torch.ones(2, 3, 4), "mask": torch.ones(2, 3, dtype=torch.bool)}
    times = interleaved(
        {
            name: timeit.Timer("f(x, mask, 2, 'sum')", globals={"f": function, **values})
            for name, function in functions.items()
        }
    )
    for name in ("jaxtyping annotations", "Annotated"):
        ratio = times[name].over(times["strings"])
        figure = f"{duration(times[name].best)}, {ratio:.2f}x the same as strings"
        row(f"a call with 3 tensors, by {name}", figure, f"at most {SAME}x", ratio <= SAME)
    typed = times["types"]
    added = typed.best - times["jaxtyping annotations"].best
    row(
        "the same with types=True, and 2 other hints",
        f"{duration(typed.best)}, {duration(added)} more",
    )
    theirs = times["jaxtyped"]
    figure = f"{duration(theirs.best)}, {theirs.over(typed):.0f}x that of types=True"
    row("the same under jaxtyped(typechecker=beartype)", figure)


if __name__ == "__main__":
    main()
