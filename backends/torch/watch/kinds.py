"""PyTorch's operations and losses, translated into the words that the checks know."""

from __future__ import annotations

import re
from typing import Any

import torch

from tensor_contracts.backends.protocols.flow import Kind, Node, Site
from tensor_contracts.backends.protocols.watch import Loss
from tensor_contracts.backends.torch.watch.operations import Operation

_NAMES: dict[Kind, str] = {
    "copy": "to type type_as float double half bfloat16 long int short byte contiguous clone cpu "
    "cuda pin_memory as_tensor requires_grad",
    "detach": "detach data tensor",
    "reshape": "view reshape view_as reshape_as flatten unflatten squeeze ravel",
    "new axis": "unsqueeze",
    "transpose": "transpose permute t T mT movedim moveaxis swapaxes swapdims",
    "select": "getitem select narrow index_select gather masked_select split chunk unbind",
    "join": "cat concat concatenate stack hstack vstack",
    "add": "add radd iadd",
    "subtract": "sub subtract rsub isub",
    "multiply": "mul multiply rmul imul neg",
    "divide": "div divide true_divide truediv idiv itruediv",
    "square": "square",
    "root": "sqrt",
    "abs": "abs",
    "log": "log",
    "exp": "exp",
    "clip": "clamp clip clamp_min clamp_max",
    "compare": "eq ne",
    "sigmoid": "sigmoid special_expit",
    "log sigmoid": "log_sigmoid logsigmoid",
    "activation": "relu relu6 leaky_relu prelu elu selu gelu silu mish tanh softplus hardswish "
    "hardtanh pow log1p cosh maximum minimum",
    "where": "where",
    "dropout": "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout",
    "softmax": "softmax special_softmax",
    "log softmax": "log_softmax special_log_softmax",
    "mean": "mean nanmean avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
    "adaptive_avg_pool2d adaptive_avg_pool3d",
    "sum": "sum nansum",
    "max": "max amax min amin max_pool1d max_pool2d max_pool3d adaptive_max_pool1d "
    "adaptive_max_pool2d adaptive_max_pool3d",
    "blend": "interpolate grid_sample",
    "linear": "linear embedding",
    "matmul": "matmul mm bmm einsum",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "batch norm": "batch_norm",
    "norm": "layer_norm rms_norm group_norm instance_norm",
    "recurrent": "lstm gru rnn_tanh rnn_relu",
    "attention": "scaled_dot_product_attention",
}
_LOSSES: dict[str, tuple[Any, Any]] = {  # what each wants as its scores, and takes as its target
    "cross_entropy": ("logits", "classes"),
    "nll_loss": ("log-probabilities", "classes"),
    "kl_div": ("log-probabilities", "distribution"),
    "ctc_loss": ("log-probabilities", "numbers"),
    "binary_cross_entropy": ("probabilities", "binary"),
    "binary_cross_entropy_with_logits": ("logits", "binary"),
    "multilabel_soft_margin_loss": ("logits", "binary"),
    **dict.fromkeys(
        ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
        ("numbers", "numbers"),
    ),
}
_KINDS: dict[str, Kind] = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_KINDS.update(dict.fromkeys(_LOSSES, "loss"))
# Their further operands only lend a shape or a dtype.
_TAKE_ONE = ("to", "type_as", "view_as", "reshape_as")


def node_for(
    operation: Operation, shape: tuple[int, ...], inputs: tuple[Node, ...], site: Site
) -> Node:
    """The node of a result of `operation` that has this shape."""
    name = operation.name.strip("_")
    kind = _KINDS.get(name, "other") if inputs else "other"
    node = Node(kind, shape, inputs[:1] if name in _TAKE_ONE else inputs, site)
    if kind in ("add", "subtract", "multiply", "divide"):
        _describe_arithmetic(node, name, operation)
    elif kind in ("softmax", "log softmax") and shape:
        axis = operation.argument(1, "dim")
        implicit = 0 if len(shape) in (1, 3) else 1
        node.axis = axis % len(shape) if isinstance(axis, int) else implicit
    elif kind in ("dropout", "batch norm", "attention"):
        _describe_mode(node, operation)
    elif kind == "convolution":
        node.axis = len(shape) - int(name[-2]) - 1
    elif kind == "matmul":
        _describe_product(node, name, operation)
    elif name in ("linear", "layer_norm", "rms_norm") or kind == "recurrent":
        node.axis = len(inputs[0].shape) - 1
    elif kind == "norm":
        node.axis = 1
    elif kind == "blend" and str(operation.kwargs.get("mode")).startswith("nearest"):
        node.kind = "select"
    elif name in ("max", "min") and len(inputs) == 2:  # element by element, as `maximum` is
        node.kind = "activation"
    elif name == "getitem" and _only_adds_axes(operation.args[1]):
        node.kind = "new axis"
    elif name == "pow" and isinstance(power := operation.argument(1, "exponent"), (int, float)):
        node.kind = "square" if power == 2 else "root" if power == 0.5 else kind
    return node


def _describe_arithmetic(node: Node, name: str, operation: Operation) -> None:
    other = -1 if name == "neg" else operation.argument(1, "other")
    if operation.kwargs.get("rounding_mode"):
        node.kind = "other"
    elif isinstance(other, (int, float)):
        node.number = other
    elif node.kind == "multiply" and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]:
        node.kind, node.inputs = "square", node.inputs[:1]


def _describe_mode(node: Node, operation: Operation) -> None:
    if node.kind == "attention":
        node.is_on = bool(operation.argument(4, "dropout_p", 0))
    elif node.kind == "dropout":
        node.is_on = bool(operation.argument(2, "training", operation.kwargs.get("train")))
        node.kind = "dropout" if operation.argument(1, "p") else "copy"
    elif operation.argument(1, "running_mean") is None:
        node.kind, node.axis = "norm", 1
    else:
        node.is_on, node.axis = bool(operation.argument(5, "training")), 1


def _describe_product(node: Node, name: str, operation: Operation) -> None:
    if len(node.inputs) != 2 or (name == "einsum" and not _is_matmul(operation.args[0])):
        node.kind = "other"
        return
    right = node.inputs[1]
    if (right.inputs[0] if right.kind == "transpose" else right).kind == "weight":
        node.kind, node.axis = "linear", len(node.inputs[0].shape) - 1


def _is_matmul(equation: object) -> bool:
    match = re.fullmatch(r"(.*)(\w)(\w),\1\3(\w)->\1\2\4", str(equation).replace(" ", ""))
    return match is not None


def _only_adds_axes(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    is_whole = (one is None or one is ... or _is_full_slice(one) for one in parts)
    return any(one is None for one in parts) and all(is_whole)


def _is_full_slice(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def loss_for(operation: Operation, node: Node, site: Site) -> Loss | None:
    """The event of a loss, whose result is `node`."""
    scores, target = operation.argument(0, "input"), operation.argument(1, "target")
    if not (isinstance(scores, torch.Tensor) and isinstance(target, torch.Tensor)):
        return None
    name, options = operation.name, operation.kwargs
    wants, takes = _LOSSES[name]
    if takes == "classes" and target.is_floating_point():
        takes = "distribution"
    elif options.get("log_target"):
        takes = "log-distribution"
    axis = min(1, scores.ndim - 1) if name in ("cross_entropy", "nll_loss") else None
    is_weighted = takes == "binary" and options.get("weight") is not None
    return Loss(
        name,
        wants,
        takes,
        scores,
        target,
        node.inputs[0],
        node.inputs[1],
        site=site,
        axis=axis,
        ignored=options.get("ignore_index"),
        is_mean=options.get("reduction") == "mean",
        is_masked=bool(node.shape) or is_weighted,
    )
