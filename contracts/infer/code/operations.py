"""The shapes that the common operations of all the frameworks give, by the operation's name.

Each function takes the evidence, the tensor, and the call's other arguments. It raises
`LookupError` where the call does not show enough. A wrong answer does little harm, since
nothing is proposed that the record does not confirm.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensor_contracts.infer.code.symbols import (
    EXACTLY,
    Evidence,
    Repeated,
    Shaped,
    combine,
    is_decided,
    is_size,
    product,
    quotient,
)
from tensor_contracts.spec.sizes import Size


class Arguments:
    """The arguments of a call that follow the tensor."""

    def __init__(self, args: list[Any], keywords: dict[str, Any]) -> None:
        self.args, self.keywords = args, keywords

    def get(self, position: int, *names: str, default: Any = None) -> Any:
        by_name = next((self.keywords[x] for x in names if x in self.keywords), default)
        return self.args[position] if position < len(self.args) else by_name

    def axis(self, position: int, default: Any = None) -> Any:
        return self.get(position, "dim", "axis", default=default)

    def sequence(self, *names: str) -> list[Any]:
        """Sizes or axes, which may be given one by one or in a tuple."""
        first = self.get(0, *names)
        return list(first if isinstance(first, list) else self.args)


def broadcast(found: Evidence, a: Any, b: Any) -> Shaped | None:
    """The shape of an elementwise operation on two values, of which one may be no tensor."""
    if not (isinstance(a, Shaped) and isinstance(b, Shaped)):
        return a if isinstance(a, Shaped) else b if isinstance(b, Shaped) else None
    ranked = sorted([a, b], key=lambda one: (not one.has_rank, not one.sure, -len(one.axes)))
    first, second = ranked
    if second.sure and len(second.axes) > len(first.axes):
        first, second = second, first
    axes = list(first.axes)
    for at in range(-min(len(axes), len(second.axes)), 0):
        ours, theirs = axes[at], second.axes[at]
        if (first.sure or is_decided(ours)) and (second.sure or is_decided(theirs)):
            if 1 not in (ours, theirs):
                found.equate(ours, theirs)
        axes[at] = theirs if ours == 1 else ours
    return replace(first, axes=tuple(axes), is_whole=a.is_whole and b.is_whole)


def matmul(found: Evidence, a: Any, b: Any) -> Shaped | None:
    if not isinstance(a, Shaped) or not a.axes:
        return None
    if not isinstance(b, Shaped) or not b.axes:  # a weight, which sets the width
        return a.with_axes([*a.axes[:-1], found.decided()])
    if a.sure and b.sure:
        found.equate(a.axes[-1], b.axes[-2:][0])
    if len(b.axes) == 1 or len(a.axes) == 1:
        return a.with_axes([*a.axes[:-1], *b.axes[:-2], *b.axes[1:][-1:]])
    batch = broadcast(found, a.with_axes(a.axes[:-2]), b.with_axes(b.axes[:-2]))
    assert batch is not None
    return replace(a, axes=(*batch.axes, a.axes[-2], b.axes[-1]), sure=a.sure and b.sure)


def made(found: Evidence, sizes: list[Any], like: Shaped | None = None) -> Shaped:
    """A tensor of the sizes that the code gives. A -1 takes up the rest of `like`."""
    if not sizes or any(isinstance(size, (list, Repeated)) for size in sizes):
        raise LookupError(sizes)
    axes: list[Size] = [size if is_size(size) else found.unknown() for size in sizes]
    if -1 in axes:
        at = axes.index(-1)
        others = axes[:at] + axes[at + 1 :]
        axes[at] = quotient(like.axes, others) if like and like.has_rank else found.unknown()
    like = like or Shaped(())
    is_sure = like.sure or -1 not in sizes
    return replace(like, axes=tuple(axes), has_rank=True, sure=is_sure, is_squeezed=False)


def _reshape(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    sizes = call.sequence("shape", "newshape")
    if sizes == [None]:  # a whole shape, which is not known
        raise LookupError(sizes)
    return made(found, sizes, x)


def _expand(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    sizes = call.sequence("shape")
    kept = [x.axes[at] if size == -1 else size for at, size in enumerate(sizes, -len(sizes))]
    return _reshape(found, x, Arguments(kept, {}))


def _transpose(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    """PyTorch's takes two axes to swap. The others' takes the new order, or reverses it."""
    if len(call.args) == 2:
        return _swap(found, x, call)
    if call.args or call.keywords:
        return _permute(found, x, call)
    return x.with_axes(x.axes[::-1])


def _swap(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    axes, (a, b) = list(x.axes), (x.index(call.get(at, default=at - 2)) for at in (0, 1))
    axes[a], axes[b] = axes[b], axes[a]
    return x.with_axes(axes)


def _permute(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    return x.with_axes([x.axes[x.index(axis)] for axis in call.sequence("perm", "axes", "dims")])


def _move(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    axes = list(x.axes)
    axes.insert(x.index(call.get(1)), axes.pop(x.index(call.get(0))))
    return x.with_axes(axes)


def _flatten(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    start = x.index(call.get(0, "start_dim", default=0))
    end = x.index(call.get(1, "end_dim", default=-1)) + 1
    return x.with_axes([*x.axes[:start], product(x.axes[start:end]), *x.axes[end:]])


def _unflatten(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    at = x.index(call.axis(0))
    parts = made(found, call.get(1, "sizes") or [], Shaped(x.axes[at : at + 1]))
    return x.with_axes([*x.axes[:at], *parts.axes, *x.axes[at + 1 :]])


def _unsqueeze(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    at = x.index(call.axis(0), extra=1)
    return x.with_axes([*x.axes[:at], 1, *x.axes[at:]])


def _reduce(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    axis = call.axis(0, default=list(range(len(x.axes))))
    gone = [x.index(one) for one in (axis if isinstance(axis, list) else [axis])]
    x = replace(x, is_squeezed=False)
    if "keepdim" in call.keywords or "keepdims" in call.keywords:
        return x.with_axes([1 if at in gone else size for at, size in enumerate(x.axes)])
    return x.with_axes([size for at, size in enumerate(x.axes) if at not in gone])


def _extreme(found: Evidence, x: Shaped, call: Arguments) -> Shaped | None:
    other = call.get(0)
    return broadcast(found, x, other) if isinstance(other, Shaped) else _reduce(found, x, call)


def _parts(x: Shaped, axis: Any, size: Callable[[Size], Size]) -> Shaped:
    at = x.index(axis)
    return x.with_axes([*x.axes[:at], size(x.axes[at]), *x.axes[at + 1 :]])


def _split(found: Evidence, x: Shaped, call: Arguments) -> Repeated:
    """A number that is written out counts the parts. Any other size is that of a part."""
    how = call.get(0, "chunks", "num_or_size_splits")
    if type(how) is int:
        return Repeated(_parts(x, call.axis(1, 0), lambda size: combine(EXACTLY, size, how)))
    return Repeated(_parts(x, call.axis(1, 0), lambda _: how if is_size(how) else found.unknown()))


def _gate(found: Evidence, x: Shaped, call: Arguments) -> Shaped:
    return _parts(x, call.axis(0, -1), lambda size: combine(EXACTLY, size, 2))


def _unbind(found: Evidence, x: Shaped, call: Arguments) -> Repeated:
    return Repeated(_reduce(found, x, Arguments([call.axis(0, 0)], {})))


def _linear(found: Evidence, x: Shaped, call: Arguments) -> Shaped | None:
    weight = call.get(0, "weight")
    turned = weight.with_axes(weight.axes[::-1]) if isinstance(weight, Shaped) else None
    return matmul(found, x, turned)


def _distances(found: Evidence, x: Shaped, call: Arguments) -> Shaped | None:
    other = call.get(0)
    return (
        matmul(found, x, _swap(found, other, Arguments([], {}))) if type(other) is Shaped else None
    )


def _elementwise(found: Evidence, x: Shaped, call: Arguments) -> Shaped | None:
    others = [one for one in call.args if isinstance(one, Shaped)]
    return functools.reduce(lambda a, b: broadcast(found, a, b) or a, others, x)


def _attend(found: Evidence, query: Shaped, call: Arguments) -> Shaped | None:
    key, value = call.get(0, "key"), call.get(1, "value")
    if not (isinstance(key, Shaped) and isinstance(value, Shaped)):
        return query
    return matmul(found, matmul(found, query, _swap(found, key, Arguments([], {}))), value)


def joined(found: Evidence, tensors: list[Any], axis: Any, stacks: bool) -> Shaped:
    """What `stack` or `cat` gives."""
    known = [one for one in tensors if isinstance(one, Shaped)]
    first = max(known or [Shaped((), has_rank=False)], key=lambda one: one.has_rank)
    at = first.index(axis, extra=stacks)
    alike = [one for one in known if one.has_rank and len(one.axes) == len(first.axes)]
    for other in alike[1:]:
        for i, pair in enumerate(zip(first.axes, other.axes, strict=True)):
            if first.sure and other.sure and (stacks or i != at):
                found.equate(*pair)
    if stacks:
        return first.with_axes([*first.axes[:at], len(tensors), *first.axes[at:]])
    sizes = [one.axes[at] for one in alike]
    found.keep_apart(sizes)
    if len(alike) < len(tensors):
        return _parts(first, axis, lambda _: found.decided())
    if len(set(sizes)) == 1:
        return _parts(first, axis, lambda size: product([len(sizes), size]))
    return _parts(first, axis, lambda _: functools.reduce(lambda a, b: combine("+", a, b), sizes))


def _named(function: Callable[..., Any], names: str) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), function)


OPERATIONS: dict[str, Callable[[Evidence, Shaped, Arguments], Any]] = {
    **_named(_reshape, "view reshape"),
    **_named(_expand, "expand broadcast_to"),
    **_named(_transpose, "transpose t T"),
    **_named(_swap, "swapaxes mT matrix_transpose"),
    **_named(_permute, "permute"),
    **_named(_move, "movedim moveaxis"),
    **_named(_flatten, "flatten ravel"),
    **_named(_unflatten, "unflatten"),
    **_named(_unsqueeze, "unsqueeze expand_dims"),
    **_named(_reduce, "sum mean prod std var amax amin argmax argmin all any logsumexp squeeze"),
    **_named(_reduce, "reduce_sum reduce_mean reduce_max reduce_min reduce_any reduce_all"),
    **_named(_extreme, "max min"),
    **_named(_split, "chunk split"),
    **_named(_gate, "glu"),
    **_named(_unbind, "unbind unstack"),
    **_named(_linear, "linear"),
    **_named(lambda found, x, call: matmul(found, x, call.get(0)), "matmul mm bmm dot"),
    **_named(_distances, "cdist"),
    **_named(_attend, "scaled_dot_product_attention"),
    **_named(_elementwise, "add sub mul div multiply subtract divide maximum minimum where pow"),
    **_named(_elementwise, "masked_fill masked_fill_ clamp clip eq ne add_ mul_ div_"),
    **_named(
        lambda found, x, call: x,
        """to float half double long int bool type type_as astype cast contiguous clone copy detach
        cpu cuda numpy asarray convert_to_tensor stop_gradient abs exp log sqrt rsqrt square sin cos
        neg relu gelu silu elu selu leaky_relu tanh sigmoid softplus softmax log_softmax dropout
        layer_norm rms_norm normalize cumsum flip roll tril triu zeros_like ones_like empty_like
        full_like rand_like randn_like""",
    ),
}
"""An operation that is not here is guessed to keep the shape of its first tensor."""

MAKERS = frozenset({"zeros", "ones", "empty", "full", "rand", "randn", "new_zeros", "new_ones"})
"""The functions that are given a shape."""
