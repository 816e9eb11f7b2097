"""The widths of a model's inner layers, and what its `__init__` says that they equal.

After `self.width = width` and `self.fc = Linear(width, 4)`, the input of `self.fc` has the size
`{self.width}`, however many other attributes happen to hold the same number.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from tensor_contracts.backends.size_attributes import WIDTHS
from tensor_contracts.infer.code import resizing
from tensor_contracts.infer.code.definitions import FunctionNode, dotted_name, last_name
from tensor_contracts.infer.code.symbols import Evidence, Shaped, combine, substituted
from tensor_contracts.spec.sizes import Size, names_in

ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}

_STOCK = re.compile(r"(Linear|Dense|Norm|Embedding|LSTM|GRU|RNN|Conv\w*)(\d[dD])?$")
_KEEPS_SHAPE = re.compile(
    r"(?i)drop|norm|(^|_|\.)(ln|bn)(_|\d|$)|act(ivation)?(_fn|\d)?$|[rgs]elu|silu|tanh|sigmoid|softmax"
    r"|identity"
)
_GIVEN_WIDTH = re.compile(
    r"(?i)(?<!drop)(?<!drop_)(?<!lay)out(?!put_(?:att|hid))|class|vocab|label|action|target"
)
_CHANGES_EXTENT = re.compile(r"(?i)stride|scale_factor|(up|down)_?(sampl|scal)|^(up|down|pool)$")
_TOLD_ONLY_ITS_OUTPUT = re.compile(r"(Dense|Conv\w*)$")  # in Flax's linen and in Keras
_RECURRENT = ("RNN", "GRU", "LSTM")


class _Made(NamedTuple):
    """How `__init__` makes a layer."""

    kind: str
    args: list[Size]
    keywords: dict[str, Size]
    is_always: bool  # false if it may be another layer, or none, with other settings


class Layers:
    """The layers of `self`. `paths` are the attributes whose numbers were recorded."""

    def __init__(self, owner: ast.ClassDef | None, paths: Collection[str], found: Evidence) -> None:
        self._paths, self._found = paths, found
        self._values: dict[str, Size] = {}  # of locals and attributes; "$dim" is a parameter
        self._made: dict[str, _Made] = {}
        settings: list[str] = []
        for member in owner.body if owner else ():
            if isinstance(member, FunctionNode) and member.name in ("__init__", "setup", "build"):
                self._read(member.body, True)
                settings += [one.arg for one in (*member.args.args, *member.args.kwonlyargs)]
            elif isinstance(member, ast.AnnAssign):  # a dataclass's field
                settings.append(dotted_name(member.target))
        # Whether a setting seems to be the width of its result, or to decide the other sizes.
        self.is_told_its_output = any(map(_GIVEN_WIDTH.search, settings))
        self._is_told_a_stride = any(map(_CHANGES_EXTENT.search, settings))

    def _read(self, statements: list[ast.stmt], is_always: bool) -> None:
        for statement in statements:
            targets = getattr(statement, "targets", [getattr(statement, "target", None)])
            value = getattr(statement, "value", None)
            for target in filter(None, targets):
                is_plain = isinstance(statement, (ast.Assign, ast.AnnAssign))
                self._assign(target, value if is_plain else None, is_always)
            for block in ("body", "orelse") if not isinstance(statement, FunctionNode) else ():
                self._read(getattr(statement, block, []), False)

    def _assign(self, target: ast.expr, value: ast.expr | None, is_always: bool) -> None:
        if isinstance(target, ast.Tuple):
            parts = getattr(value, "elts", [])
            for at, part in enumerate(target.elts):
                self._assign(part, parts[at] if len(parts) == len(target.elts) else None, is_always)
            return
        name = dotted_name(target)
        if isinstance(value, ast.IfExp):
            self._note_layer(name, value.body, False)
        elif value is not None:
            self._note_layer(name, value, is_always)
        known = value is not None and is_always
        self._values[name] = self._size(value) if value and known else f"${name}:{target.lineno}"

    def _note_layer(self, path: str, call: ast.expr, is_always: bool) -> None:
        if not isinstance(call, ast.Call):
            return
        keywords = {one.arg: self._size(one.value) for one in call.keywords if one.arg}
        args = [self._size(one) for one in call.args]
        self._made[path] = _Made(last_name(call), args, keywords, is_always)
        if last_name(call) == "Sequential":
            inner = getattr(call.args[0], "elts", call.args) if call.args else []
            for at, part in enumerate(inner):
                if isinstance(part, ast.Starred):
                    break
                self._note_layer(f"{path}[{at}]", part, is_always)

    def _size(self, node: ast.expr) -> Size:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return node.value
        if isinstance(node, ast.BinOp) and type(node.op) in ARITHMETIC:
            return combine(ARITHMETIC[type(node.op)], self._size(node.left), self._size(node.right))
        text = ast.unparse(node)
        return self._values.get(text, f"${text}")

    def note_stock(self, kind: str) -> None:
        """`self` is a framework's layer of that class, made with arguments that are not known."""
        self._made["self"] = _Made(kind, [], {"batch_first": "$"}, True)

    def apply_new(self, making: ast.Call, x: Any) -> Any:
        """What a layer gives that is made where it is called, as in `nn.Dense(8)(x)`."""
        path = f"layer at {making.lineno}:{making.col_offset}"
        self._note_layer(path, making, True)
        return self.apply(path, x)

    def apply(self, path: str, x: Any, state: Any = None) -> Any:
        """What the layer at `path` gives for `x`. What it needs of `x` goes into the evidence."""
        inner = [f"{path}[{at}]" for at in range(16)]
        known = [one for one in inner if one in self._made or self._widths(one)]
        if known:
            for one in inner[: inner.index(known[-1]) + 1]:
                x = self.apply(one, x)
            return x
        widths, made = self._widths(path), self._made.get(path)
        if not isinstance(x, Shaped) or not x.axes:
            x = Shaped((self._found.unknown(),), sure=False, has_rank=False) if widths else None
        if x is None:
            return None
        if not widths:
            return self._through_unknown(path, made, x)
        for attribute, read in widths.items():
            x = self._through_width(path, attribute, read, x)
        return self._through_recurrent(made, x, state) if "input_size" in widths else x

    def _widths(self, path: str) -> dict[str, str]:
        reads = {x: f"{path}.{x}" + ("[0]" if x == "normalized_shape" else "") for x in WIDTHS}
        if f"{path}.normalized_shape[1]" in self._paths:
            del reads["normalized_shape"]
        return {attribute: read for attribute, read in reads.items() if read in self._paths}

    def _through_width(self, path: str, attribute: str, read: str, x: Shaped) -> Shaped:
        width, made = WIDTHS[attribute], self._made.get(path)
        size = self._simplest(read, self._argument(made, attribute))
        is_always = made is None or made.is_always
        if width.axis == "new" and (x.is_whole or not x.has_rank):
            return replace(
                x, axes=(*x.axes, size if is_always else self._found.decided()), is_whole=False
            )
        is_last = width.axis != "channels" or x.channels_last or (x.has_rank and len(x.axes) < 2)
        if attribute == "embedding_dim" or not (is_last or x.has_rank):
            return replace(x, sure=False)
        at = len(x.axes) - 1 if is_last else 1
        if width.is_taken:
            if x.sure and is_always:
                self._found.equate(x.axes[at], size)
            return x
        axes = list(x.axes)
        axes[at] = size if is_always else self._found.decided()
        self._found.given_widths.add(size)
        x = replace(x, axes=tuple(axes), is_whole=False)
        if width.axis == "channels" and self._is_told_a_stride:  # another stride gives other sizes
            return resizing.with_free_axes(self._found, x, (0, at))
        return x

    def _through_recurrent(self, made: _Made | None, x: Shaped, state: Any) -> Any:
        """The output and the state, whose axes are the layers, the batch and the width."""
        if made is None or made.kind not in _RECURRENT or len(x.axes) != 3:
            return None
        found = self._found
        batch = {"$True": x.axes[0], "$False": x.axes[1]}.get(
            str(made.keywords.get("batch_first", "$False")), found.decided()
        )
        for given in state if isinstance(state, list) else [state]:
            if isinstance(given, Shaped) and len(given.axes) == 3:
                found.equate(given.axes[1], batch)
                found.keep_apart([*x.axes, *given.axes])
        last = Shaped((found.decided(), batch, found.decided()))
        output = x.with_axes([*x.axes[:2], found.decided()])
        return [output, [last, last] if made.kind == "LSTM" else last]

    def _through_unknown(self, path: str, made: _Made | None, x: Shaped) -> Shaped:
        if _KEEPS_SHAPE.search(made.kind if made else path):
            return x
        if resizing.resizes(made.kind if made else path):
            return resizing.with_free_extent(self._found, x)
        sizes = [*made.args, *made.keywords.values()] if made else []
        if self._is_told_a_stride and len(x.axes) > 2:
            x = resizing.with_free_extent(self._found, x)
        if made and sizes and x.channels_last and _TOLD_ONLY_ITS_OUTPUT.match(made.kind):
            own = sizes[0] if type(sizes[0]) is int else self._attribute_holding(sizes[0])
            width = own if own and made.is_always else self._found.decided()
            self._found.given_widths.add(width)
            return replace(x, axes=(*x.axes[:-1], width), sure=x.sure and made.kind == "Dense")
        given = [one for one in sizes if isinstance(one, str) and _GIVEN_WIDTH.search(one)]
        if given and not x.is_whole and len(x.axes) < 4:
            return replace(x, axes=(*x.axes[:-1], self._found.decided()), sure=False)
        return replace(x, sure=False)

    def _argument(self, made: _Made | None, attribute: str) -> Size | None:
        if made is None:
            return None
        position = WIDTHS[attribute].position
        by_position = _STOCK.search(made.kind) and position < len(made.args)
        return made.keywords.get(attribute, made.args[position] if by_position else None)

    def _simplest(self, read: str, made_from: Size | None) -> Size:
        """The width at `read`, as an attribute of `self` if `__init__` shows one to equal it."""
        if made_from is None:
            return f"{{{read}}}"
        if type(made_from) is not int:
            if (own := self._attribute_holding(made_from)) is not None:
                return own
            parts = {name: self._attribute_holding(name) for name in names_in(made_from)}
            if all(parts.values()):
                return substituted(made_from, lambda name: str(parts[name]))
        for path, made in self._made.items():
            for attribute, other in self._widths(path).items():
                is_first = made.is_always and WIDTHS[attribute].is_taken
                if is_first and self._argument(made, attribute) == made_from:
                    return f"{{{other}}}"
        return f"{{{read}}}"

    def _attribute_holding(self, size: Size) -> str | None:
        paths = [path for path, value in self._values.items() if value == size]
        if isinstance(size, str):  # a base class may have kept the settings
            name = size[1:]
            paths += [
                x for x in (name, f"self.{name}", f"self.hparams.{name}") if x not in self._values
            ]
        return next((f"{{{x}}}" for x in paths if x in self._paths and x.startswith("self")), None)
