"""The `Node` of each value of a step's forward passes, in the words that the checks know."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensor_contracts.backends.jax.watch.gradients import Gradients
from tensor_contracts.backends.jax.watch.graph import CASTS, ENTER, LEAVE, Call, Operation, Value
from tensor_contracts.backends.protocols.flow import Kind, Node, Site
from tensor_contracts.backends.protocols.layers import Layer

_PRIMITIVES: dict[Kind, Sequence[str]] = {
    "copy": [*CASTS],
    "detach": ["stop_gradient"],
    "reshape": ["reshape", "squeeze"],
    "transpose": ["transpose"],
    "select": ["slice", "dynamic_slice", "gather", "rev", "split", ENTER],
    "join": ["concatenate", "stack"],
    "add": ["add"],
    "subtract": ["sub"],
    "multiply": ["mul"],
    "divide": ["div"],
    "square": ["square"],
    "root": ["sqrt"],
    "abs": ["abs"],
    "log": ["log", "log1p"],
    "exp": ["exp"],
    "clip": ["max", "min"],
    "compare": ["eq", "ne"],
    "sigmoid": ["logistic"],
    "activation": ["tanh", "erf"],
    "where": ["select_n"],
    "sum": ["reduce_sum"],
    "max": ["reduce_max", "reduce_min", "reduce_window_max"],
    "matmul": ["dot_general"],
    "convolution": ["conv_general_dilated"],
    "unknown": [LEAVE],
}
_KINDS = {name: kind for kind, names in _PRIMITIVES.items() for name in names}
_FUNCTIONS: dict[str, Kind] = {
    "log_sigmoid": "log sigmoid",
    "log_softmax": "log softmax",
    "clip": "clip",
    **dict.fromkeys(("relu", "silu", "elu", "leaky_relu", "softplus"), "activation"),
}
_TAKE_A_NUMBER = ("add", "subtract", "multiply", "divide", "clip")


def site_of(operation: Operation, describe: Callable[[], Layer]) -> Site:
    return Site(describe, operation.origin.file, operation.origin.number)


def as_written(value: Value, user: Operation) -> Value:
    """`value` without the leading axes that JAX has given it, to broadcast it for `user`."""
    maker = value.maker
    if maker is None or maker.name != "broadcast_in_dim" or maker.origin.call != user.origin.call:
        return value
    source = maker.inputs[0]
    added = len(value.shape) - len(source.shape)
    is_padded = value.shape == (1,) * added + source.shape
    return source if is_padded and not user.origin.is_mapped else value


def _summed_axis(total: Value, terms: Callable[[Value], bool]) -> int | None:
    """The one axis over which `total` is a sum of values for which `terms` is true."""
    maker = total.before().maker
    if maker is None or maker.name != "reduce_sum" or not terms(maker.inputs[0].before(CASTS)):
        return None
    axes = maker.params["axes"]
    return int(axes[0]) if len(axes) == 1 else None


def _unshifted(value: Value) -> Value:
    """The scores, if `value` is those less their maximum."""
    if value.made_by == "sub":
        shift = value.inputs[1].before(("stop_gradient", "broadcast_in_dim"))
        if shift.made_by in ("max", "reduce_max"):
            return value.inputs[0]
    return value


class Nodes:
    def __init__(self, gradients: Gradients, describe: Callable[[], Layer]) -> None:
        self._gradients, self._describe = gradients, describe
        self._nodes: dict[Value, Node] = {}
        for operation in gradients.graph.operations:
            if not operation.origin.is_transposed:
                for value in operation.outputs:
                    self._nodes[value] = self._translate(value, operation)

    def of(self, value: Value) -> Node:
        if value not in self._nodes:
            is_weight = value in self._gradients.weights
            kind: Kind = "weight" if is_weight else "unknown"
            self._nodes[value] = Node(kind, value.shape, (), None, value.is_float, is_weight)
        return self._nodes[value]

    def _translate(self, value: Value, maker: Operation) -> Node:
        site, is_learned = site_of(maker, self._describe), value in self._gradients.learned
        node = Node(_KINDS.get(maker.name, "other"), value.shape, (), site, value.is_float)
        call = value.result_of
        if call is not None and call.name in _FUNCTIONS:
            inputs = self._fill_in_call(node, call)
        else:
            inputs = self._fill_in(node, maker, [as_written(one, maker) for one in maker.inputs])
        node.inputs = tuple(map(self.of, inputs))
        node.is_learned = is_learned or (
            node.kind != "detach" and node.is_float and any(x.is_learned for x in node.inputs)
        )
        return node

    def _fill_in_call(self, node: Node, call: Call) -> Sequence[Value]:
        node.kind = _FUNCTIONS[call.name]
        for one in call.operations:
            if one.name == "reduce_sum" and one.inputs[0].before(CASTS).made_by == "exp":
                node.axis = _summed_axis(one.outputs[0], lambda _: True)
        return call.inputs[:1]

    def _fill_in(self, node: Node, maker: Operation, inputs: list[Value]) -> Sequence[Value]:
        """Complete what the primitive's name has told of `node`. Gives its inputs."""
        name = maker.name
        if name == "div" and inputs[0].made_by == "exp":
            node.axis = _summed_axis(inputs[1], lambda terms: terms is inputs[0])
            if node.axis is not None:
                node.kind = "softmax"
                return [_unshifted(inputs[0].inputs[0])]
        if name == "broadcast_in_dim":
            node.kind = "new axis" if inputs[0].size == maker.outputs[0].size else "other"
        elif (name == "integer_pow" and maker.params["y"] == 2) or (
            name == "mul" and inputs[0] is inputs[1]
        ):
            node.kind = "square"
            return inputs[:1]
        elif name == "neg":
            node.kind, node.number = "multiply", -1.0
        elif name == "reduce_sum" and maker.origin.function.endswith("mean"):
            node.kind = "mean"
        elif name == "select_n":
            return inputs[::-1]
        elif name == "dot_general" and any(self._is_matrix_of_weights(one) for one in inputs):
            node.kind = "linear"
            node.axis = None if maker.origin.is_mapped else len(node.shape) - 1
        elif name == "add" and self._is_bias(inputs[1], self.of(inputs[0])):
            node.kind, node.axis = "linear", self.of(inputs[0]).axis
        elif node.kind in _TAKE_A_NUMBER:
            first, second = inputs
            if second.number is not None:
                node.number = second.number
                return [first]
            if first.number is not None and name != "div":
                node.number = first.number
                return [second]
        return inputs

    def _is_matrix_of_weights(self, value: Value) -> bool:
        source = value.before()
        return source in self._gradients.weights and len(source.shape) == 2

    def _is_bias(self, value: Value, product: Node) -> bool:
        return product.kind == "linear" and value.before() in self._gradients.weights
