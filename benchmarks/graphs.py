"""What a contract leaves in a TensorFlow graph, under XLA, and under torch.compile."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import torch

import tensor_contracts as tc
from benchmarks.timing import duration, interleaved, row

Function = Callable[..., Any]


def total(v: Any, w: Any, x: Any, y: Any, z: Any) -> Any:
    return v + w + x + y + z


def with_assert_shapes(v: Any, w: Any, x: Any, y: Any, z: Any) -> Any:
    tf.debugging.assert_shapes([(one, ("b", "c")) for one in (v, w, x, y, z)])
    return v + w + x + y + z


# Five tensors of [b c] make 8 equalities between sizes.
contracted = tc.contract(*["float32[b c]"] * 5)(total)
RIVALS: dict[str, Function] = {"plain": total, "ours": contracted, "theirs": with_assert_shapes}


def trace(function: Function, shape: list[int | None], **options: Any) -> Any:
    signature = [tf.TensorSpec(shape)] * len(inspect.signature(function).parameters)
    return tf.function(function, signature, **options).get_concrete_function()


def nodes(concrete: Any) -> int:
    graph = concrete.graph.as_graph_def()
    return len(graph.node) + sum(len(f.node_def) for f in graph.library.function)


def tensorflow_graph() -> None:
    static = nodes(trace(contracted, [8, 4])) - nodes(trace(total, [8, 4]))
    row("TensorFlow, all sizes static", f"{static} nodes", "none", static == 0)

    traced = {name: trace(function, [None, None]) for name, function in RIVALS.items()}
    good = [tf.ones((8, 4))] * 5
    for name in ("ours", "theirs"):
        try:
            traced[name](*good[:4], tf.ones((1, 4)))
        except tf.errors.InvalidArgumentError:
            continue
        raise SystemExit(f"{name}: a wrong batch passed")
    ours, theirs = (nodes(traced[name]) - nodes(traced["plain"]) for name in ("ours", "theirs"))
    figure = f"{ours} nodes; assert_shapes has {theirs}"
    row("TensorFlow, 8 unknown sizes", figure, "under half", 2 * ours < theirs)

    timings = interleaved({n: functools.partial(f, *good) for n, f in traced.items()}, 201)
    ratio = timings["ours"].over(timings["theirs"])
    row(
        "  running it",
        f"{duration(timings['ours'].best)}, {ratio:.2f}x assert_shapes",
        "1x",
        ratio <= 1,
    )

    timings = interleaved(
        {n: functools.partial(trace, f, [None, None]) for n, f in RIVALS.items()}, 21
    )
    ratio = timings["ours"].over(timings["theirs"])
    row(
        "  tracing it",
        f"{duration(timings['ours'].best)}, {ratio:.2f}x assert_shapes",
        "1.5x",
        ratio < 1.5,
    )


def layer(x: Any, w: Any) -> Any:
    return (x @ w) * x + x


def same_layer(x: Any, w: Any) -> Any:
    """Compiled on its own, so that it shows the noise between two compiles too."""
    return (x @ w) * x + x


checked_layer = tc.contract("float32[b d]", "float32[d d]", returns="float32[b d]")(layer)


def step_time(work: str, extra: int, rivals: dict[str, Callable[[], Any]]) -> None:
    """`rivals` has the plain step twice, which shows the noise."""
    timings = interleaved(rivals, 201)
    ratio, noise = (timings[name].over(timings["plain"]) for name in ("ours", "again"))
    step = duration(timings["plain"].best)
    figure = f"{extra} more ops, {ratio:.3f}x {step} (noise {noise:.3f}x)"
    row(work, figure, "none, within noise", extra == 0 and ratio < 1.01 + abs(noise - 1))


def xla() -> None:
    x, w = tf.ones((512, 512)), tf.ones((512, 512))
    signature = [tf.TensorSpec([None, None])] * 2
    functions = {"plain": layer, "again": same_layer, "ours": checked_layer}
    compiled = {n: tf.function(f, signature, jit_compile=True) for n, f in functions.items()}
    hlo = {n: f.experimental_get_compiler_ir(x, w)("optimized_hlo") for n, f in compiled.items()}
    ops = {name: len(re.findall(r"^\s+(ROOT )?%\S+ = ", text, re.M)) for name, text in hlo.items()}
    step_time(
        "XLA",
        ops["ours"] - ops["plain"],
        {n: functools.partial(f, x, w) for n, f in compiled.items()},
    )


def torch_compile() -> None:
    x, w = torch.ones(512, 512), torch.ones(512, 512)
    ops: list[int] = []

    def counting(graph: Any, inputs: Any) -> Any:
        ops.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return graph

    for function in (layer, checked_layer):
        torch.compile(function, fullgraph=True, dynamic=True, backend=counting)(x, w)
    functions = {"plain": layer, "again": same_layer, "ours": checked_layer}
    compiled = {n: torch.compile(f, fullgraph=True, dynamic=True) for n, f in functions.items()}
    step_time(
        "torch.compile",
        ops[1] - ops[0],
        {n: functools.partial(f, x, w) for n, f in compiled.items()},
    )
    tiny = torch.ones(2, 4), torch.ones(4, 4)
    timings = interleaved({n: functools.partial(f, *tiny) for n, f in compiled.items()}, 201)
    guards = timings["ours"].best - timings["plain"].best
    row(
        "  its guards, for each call of compiled code",
        duration(guards),
        "under 4 µs",
        guards < 4e-6,
    )


def main() -> None:
    tensorflow_graph()
    xla()
    torch_compile()


if __name__ == "__main__":
    main()
