"""Passing eager calls of other forms, each beside hand-written asserts of the same things."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch
from torch import Tensor, float32, int64

import tensor_contracts as tc
from benchmarks.timing import Timing, duration, interleaved, row

Function = Callable[..., Any]
SPECS = ("float32[b c]", "int32[b]", "float32[b c]")
FRAMEWORKS: dict[str, tuple[Function, type, Any, Any]] = {
    "PyTorch": (torch.as_tensor, Tensor, torch.float32, torch.int32),
    "NumPy": (np.asarray, np.ndarray, np.dtype("float32"), np.dtype("int32")),
    "eager TensorFlow": (tf.constant, tf.Tensor, tf.float32, tf.int32),
    "JAX": (jnp.asarray, jax.Array, np.dtype("float32"), np.dtype("int32")),
}


def last(x: Any, y: Any, z: Any) -> Any:
    return z


def contracted(*specs: Any, **options: Any) -> Function:
    return tc.contract(*specs, **options)(last)


def asserts(kind: type, real: Any, whole: Any) -> Function:
    def by_hand(x: Any, y: Any, z: Any) -> Any:
        assert isinstance(x, kind) and x.dtype == real
        b, c = x.shape
        assert isinstance(y, kind) and y.dtype == whole and y.shape == (b,)
        assert isinstance(z, kind) and z.dtype == real and z.shape == (b, c)
        result = z
        assert isinstance(result, kind) and result.dtype == real and result.shape == (b, c)
        return result

    return by_hand


def arguments(framework: str, *batch: int) -> list[Any]:
    convert = FRAMEWORKS[framework][0]
    arrays = (
        np.ones((*batch, 4), "float32"),
        np.ones(batch, "int32"),
        np.ones((*batch, 4), "float32"),
    )
    return list(map(convert, arrays))


def race(statement: str, rivals: dict[str, Function], **scope: Any) -> dict[str, Timing]:
    timers = {k: timeit.Timer(statement, globals={**scope, "f": f}) for k, f in rivals.items()}
    return interleaved(timers, rounds=601, span=0.002)


def against_asserts(
    work: str, statement: str, ours: Function, by_hand: Function, **scope: Any
) -> None:
    """`y` in `scope` is a tensor of the batch. Both must refuse it when it is cut short."""
    for function in (ours, by_hand):
        try:
            exec(statement, {**scope, "f": function, "y": scope["y"][:1]})
        except AssertionError:
            continue
        raise SystemExit(f"{work}: a wrong batch passed")
    timings = race(statement, {"ours": ours, "by hand": by_hand}, **scope)
    ratio = timings["ours"].over(timings["by hand"])
    row(work, f"{duration(timings['ours'].best)}, {ratio:.2f}x the asserts", "1.5x", ratio <= 1.5)


def frameworks() -> None:
    hand = {name: asserts(*facts[1:]) for name, facts in FRAMEWORKS.items()}
    for name in FRAMEWORKS:
        x, y, z = arguments(name, 8)
        ours = contracted(*SPECS, returns=SPECS[0])
        against_asserts(name, "f(x, y, z)", ours, hand[name], x=x, y=y, z=z)

    (x, y, z), (p, q, r) = arguments("PyTorch", 8), arguments("NumPy", 8)
    ours = contracted(*SPECS, returns=SPECS[0])
    against_asserts("keyword arguments", "f(x=x, y=y, z=z)", ours, hand["PyTorch"], x=x, y=y, z=z)
    against_asserts(
        "PyTorch and NumPy in turn",
        "f[0](x, y, z); f[1](p, q, r)",
        *([ours, ours], [hand["PyTorch"], hand["NumPy"]]),  # type: ignore[arg-type]
        **{"x": x, "y": y, "z": z, "p": p, "q": q, "r": r},
    )


def structures() -> None:
    def batched(x: Any, y: Any, z: Any) -> Any:
        assert isinstance(x, Tensor) and x.dtype == float32
        shape = x.shape
        assert isinstance(y, Tensor) and y.dtype == int64 and y.shape == shape[:-1]
        assert isinstance(z, Tensor) and z.dtype == float32 and z.shape == shape
        result = z
        assert isinstance(result, Tensor) and result.dtype == float32 and result.shape == shape
        return result

    def nested(kind: type, keys: tuple[Any, ...]) -> Function:
        first, second, third = keys

        def by_hand(batch: Any) -> Any:
            assert isinstance(batch, kind)
            x, y, z = batch[first], batch[second], batch[third]
            assert isinstance(x, Tensor) and x.dtype == float32
            b, c = x.shape
            assert isinstance(y, Tensor) and y.dtype == int64 and y.shape == (b,)
            assert isinstance(z, Tensor) and z.dtype == float32 and z.shape == (b, c)
            result = batch[third]
            assert isinstance(result, Tensor) and result.dtype == float32 and result.shape == (b, c)
            return result

        return by_hand

    x, y, z = arguments("PyTorch", 8, 2)
    wide = "float32[*batch c]"
    ours = contracted(wide, "int64[*batch]", wide, returns=wide)
    against_asserts("*batch", "f(x, y, z)", ours, batched, x=x, y=y.long(), z=z)

    x, y, z = arguments("PyTorch", 8)
    specs, scope = ("float32[b c]", "int64[b]", "float32[b c]"), {"x": x, "y": y.long(), "z": z}
    ours = tc.contract(specs, returns=specs[0])(lambda batch: batch[2])
    against_asserts("a tuple", "f((x, y, z))", ours, nested(tuple, (0, 1, 2)), **scope)
    ours = tc.contract(dict(zip("xyz", specs, strict=True)), returns=specs[0])(
        lambda batch: batch["z"]
    )
    by_hand = nested(dict, ("x", "y", "z"))
    against_asserts("a dict", "f({'x': x, 'y': y, 'z': z})", ours, by_hand, **scope)


def own_device() -> None:
    def model(**options: Any) -> Function:
        class Net(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

            @tc.contract(*SPECS, returns=SPECS[0], **options)
            def forward(self, x: Any, y: Any, z: Any) -> Any:
                return z

        return Net().forward

    x, y, z = arguments("PyTorch", 8)
    timings = race("f(x, y, z)", {"with": model(device="self"), "without": model()}, x=x, y=y, z=z)
    more = timings["with"].best - timings["without"].best
    row('device="self"', f"{duration(more)} more", "under 1 µs more", more < 1e-6)


def checks() -> None:
    x = torch.ones(8, 4)
    for work, statement in {
        "tc.check": "f(x, 'float32[b 4]')",
        "tc.check with a given size": "f(x, 'float32[b 4]', b=8)",
    }.items():
        seconds = race(statement, {"ours": tc.check}, x=x)["ours"].best
        row(work, duration(seconds), "under 1.5 µs", seconds < 1.5e-6)


def each() -> None:
    function = tc.contract(tc.Each("float32[_ c]"))(lambda xs: None)
    lists = {n: [torch.ones(i % 5, 4) for i in range(n)] for n in (100, 1000, 10_000, 100_000)}
    timings = interleaved({str(n): functools.partial(function, xs) for n, xs in lists.items()}, 21)
    per_item = [timings[str(n)].best / n for n in lists]
    figure = ", ".join(map(duration, per_item)) + " an item"
    work = "Each over 100, 1,000, 10,000 and 100,000"
    row(work, figure, "linear", per_item[-1] < 2 * per_item[0])


def switched_off() -> None:
    @functools.wraps(last)
    def bare(*args: Any, **kwargs: Any) -> Any:
        return last(*args, **kwargs)

    x, y, z = arguments("PyTorch", 8)
    with tc.configure(mode="off"):
        rivals = {"ours": contracted(*SPECS, returns=SPECS[0]), "bare": bare}
        timings = race("f(x, y, z)", rivals, x=x, y=y, z=z)
    ratio = timings["ours"].over(timings["bare"])
    figure = f"{duration(timings['ours'].best)}, {ratio:.2f}x a bare wrapper"
    row('mode="off"', figure, "1x", ratio <= 1)


def main() -> None:
    for benchmark in (frameworks, structures, own_device, checks, each, switched_off):
        benchmark()


if __name__ == "__main__":
    main()
