"""Checks that go into a TensorFlow graph.

An `Assert` reports in a plain graph, but XLA drops it. XLA must know every shape, though, so
each `Assert` on sizes waits for a probe: an empty tensor whose shape is wrong if the sizes are.
Outside XLA the probe is optimised away.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.tensorflow import digests, private, watch_clauses
from tensor_contracts.backends.tensorflow.operations import OPERATIONS
from tensor_contracts.backends.unknown import ABSENT, LEAVES, VECTOR_LENGTH, Deferred, Unknown
from tensor_contracts.backends.value_tests import RULES, ValueTest

_ARITHMETIC = {
    "+": tf.add,
    "-": tf.subtract,
    "*": tf.multiply,
    "min": tf.minimum,
    "max": tf.maximum,
    "and": tf.minimum,
    "or": tf.maximum,
    "all": tf.reduce_min,
}
_DIVISIONS = ("//", "quotient", "%")
_INT32_MAX = 2**31 - 1
_ADD_A_WATCH = (
    "Add tc.watch, which for fit is the callback tensor_contracts.integrations.keras.Watch"
)


def defer(checks: Sequence[Deferred], unchecked: Callable[[Deferred, str], None]) -> list[Any]:
    """Add the checks to the graph: ranks, then sizes, then values. Gives the ops to wait for."""
    in_xla = private.in_xla()
    ledger = watch_clauses.ledger_in_use() if in_xla else None
    stages: tuple[list[Deferred], ...] = ([], [], [])
    noted = []
    for check in checks:
        leaves = list(check.condition.leaves())
        if ledger is not None and not (check.fatal and _known_to_xla(check.condition)):
            noted.append(check)
        elif in_xla and not check.fatal:
            unchecked(check, f"XLA cannot log, and the mode is 'warn'. {_ADD_A_WATCH}")
        elif in_xla and not _known_to_xla(check.condition):
            above = "or put the contract above the tf.function"
            unchecked(check, f"XLA drops checks on values. {_ADD_A_WATCH}, {above}")
        else:
            only_ranks = all(leaf.op == "rank" for leaf in leaves)
            stages[0 if only_ranks else 2 if check.condition.reads_values() else 1].append(check)
    gate: list[Any] = []
    with tf.name_scope("contract"):
        builder = _Builder()
        for stage in filter(None, stages):
            with tf.control_dependencies(gate):
                gate = builder.gates(stage)
        for check in noted:
            with tf.control_dependencies(gate):
                builder.note(check, ledger)
    return gate


def holds(tensor: Any, test: ValueTest) -> Any:
    """Whether every element passes, as a tensor."""
    return _Builder().holds(tensor, test)


def size_in_graph(size: Unknown) -> Any:
    """A size, or a run of sizes, as a tensor."""
    return _Builder().shown(size)


def _known_to_xla(condition: Unknown) -> bool:
    """Whether the condition rests on shapes alone, so that XLA can tell it as it compiles."""
    return all(_is_shape(leaf) for leaf in condition.leaves()) and not _needs_floats(condition)


def _is_shape(leaf: Unknown) -> bool:
    if leaf.op == "size":
        return _computed_from_shapes(leaf.args[0])
    return leaf.op != "holds" and isinstance(leaf.args[0], (tf.Tensor, tf.Variable))


def _computed_from_shapes(tensor: Any, depth: int = 6) -> bool:
    if not tf.is_symbolic_tensor(tensor) or depth == 0:
        return False
    op = tensor.op
    if op.type in ("Shape", "Size", "Rank", "Const"):
        return True
    simple = ("StridedSlice", "Unpack", "Cast", "AddV2", "Sub", "Mul", "FloorDiv", "Identity")
    return op.type in simple and all(_computed_from_shapes(x, depth - 1) for x in op.inputs)


def _may_be_negative(size: Any) -> bool:
    if not isinstance(size, Unknown):
        return bool(size < 0)
    if size.op in LEAVES:
        return size.op == "size"
    return size.op == "-" or any(map(_may_be_negative, size.args))


def _needs_floats(size: Any) -> bool:
    if not isinstance(size, Unknown):
        return isinstance(size, float) or abs(size) > _INT32_MAX
    if size.op in LEAVES:
        return size.op == "size" and bool(size.args[0].dtype.is_floating)
    return any(map(_needs_floats, size.args))


class _Builder:
    """Turns `Unknown`s into ops, reading each shape once.

    A condition becomes its slack: a number that is 0 or more when it holds. XLA takes a
    data-dependent size at its upper bound, and only this form then errs on the side of passing.
    """

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Any] = {}
        self._measured: dict[int, digests.Measured | None] = {}  # by the id of a condition

    def gates(self, checks: list[Deferred]) -> list[Any]:
        on_shapes = [check for check in checks if _known_to_xla(check.condition) and check.fatal]
        gates = [
            self._gate(check, self._truth(check.condition))
            for check in checks
            if not (_known_to_xla(check.condition) and check.fatal)
        ]
        if not on_shapes:
            return gates
        pairs = [self._as_equality(check.condition) for check in on_shapes]
        a, b = (tf.stack(side) for side in zip(*pairs, strict=True))
        flags = tf.maximum(tf.minimum(tf.minimum(a - b, b - a), 0) + 1, 0)  # 1 where they agree
        for check, flag, truth in zip(
            on_shapes, tf.unstack(flags), tf.unstack(tf.equal(a, b)), strict=True
        ):
            with tf.control_dependencies([self._probe(check, flag)]):
                gates.append(self._gate(check, truth))
        return gates

    def _as_equality(self, condition: Unknown) -> tuple[Any, Any]:
        if condition.op == "==":
            return self._size(condition.args[0]), self._size(condition.args[1])
        return tf.minimum(self._size(condition), 0), self._size(0)

    def _probe(self, check: Deferred, flag: Any) -> Any:
        words, shown = [], []
        for part in check.message:
            if isinstance(part, Unknown) and _is_scalar(part) and _known_to_xla(part):
                size = self._size(part)
                shown.append(size if part.op in ("axis", "rank") else tf.maximum(size, 0))
                words.append(f"N{len(shown)}")
            elif isinstance(part, (str, int)):
                words.append(str(part))
        words.append(
            f" The shape that follows is 0 {' '.join(f'N{i + 1}' for i in range(len(shown)))} 0"
        )
        label = re.sub(r"[^A-Za-z0-9.]+", "_", "".join(words))  # all that an op's name may hold
        empty = tf.fill(tf.stack([self._size(0), *shown, flag]), self._size(0), name=label)
        return tf.ensure_shape(empty, [0, *[None] * len(shown), 1])

    def _gate(self, check: Deferred, truth: Any) -> Any:
        measured = self._measured.get(id(check.condition))
        if not check.fatal:

            def log() -> Any:
                quotes = measured.quotes(digests.digest_of(measured)) if measured else []
                return tf.group(tf.print(*_printed(parts, quotes), summarize=-1))

            parts = self._parts(check)
            # Compiled later, a Case on shapes leaves out the branch that XLA could not compile.
            return tf.switch_case(tf.cast(truth, tf.int32), [log, tf.no_op])
        quotes = measured.quotes(digests.digest_unless(truth, measured)) if measured else []
        data = _printed(self._parts(check), quotes)
        gate = tf.raw_ops.Assert(condition=truth, data=data, summarize=-1)
        if check.condition.reads_values() and not (pending := check.prepare()).is_of_a_sample:
            digests.remember(data, pending, measured)
            watch_clauses.note_assert(gate)
        return gate

    def _parts(self, check: Deferred) -> list[Any]:
        return [self.shown(x) if isinstance(x, Unknown) else str(x) for x in check.message]

    def note(self, check: Deferred, ledger: Any) -> None:
        """Have XLA leave the check's failure in a watch's ledger."""
        truth, measured = self._truth(check.condition), self._measured.get(id(check.condition))
        bounds = tuple(map(self.shown, check.open_bounds))
        digest = None
        if measured is not None:
            is_free = ledger.branches_are_free
            digest = (
                digests.digest_unless(truth, measured) if is_free else digests.digest_of(measured)
            )
        ledger.note(check.prepare(), truth, digest and digest._replace(bounds=bounds))

    def shown(self, size: Unknown) -> Any:
        if size.op == "axes":
            return self._run(*size.args)
        return self._size(size, tf.float64 if _needs_floats(size) else tf.int32)

    def _truth(self, condition: Unknown) -> Any:
        if condition.op == "holds":
            truth, self._measured[id(condition)] = self._measure(*condition.args)
            return truth
        return self._size(condition, tf.float64 if _needs_floats(condition) else tf.int32) >= 0

    def _once(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _size(self, size: Any, dtype: Any = tf.int32) -> Any:
        if not isinstance(size, Unknown):
            number = int(size) - 1 if isinstance(size, bool) else size
            return self._once((number, dtype), lambda: tf.constant(number, dtype))
        if size.op in LEAVES:
            return self._once((size, dtype), lambda: tf.cast(self._leaf(size), dtype))
        return self._once((size, dtype), lambda: self._operation(size, dtype))

    def _operation(self, size: Unknown, dtype: Any) -> Any:
        op, args = size.op, [self._size(arg, dtype) for arg in size.args]
        if op in _ARITHMETIC:
            return _ARITHMETIC[op](*args)
        if op == "vector":
            return tf.stack([self._size(ABSENT, dtype)] * (VECTOR_LENGTH - len(args)) + args)
        if op == "where":
            return tf.where(args[0] >= 0, args[1], args[2])
        a, b = reversed(args) if op in (">", ">=") else args
        if op in _DIVISIONS:
            b = tf.maximum(b, self._size(1, dtype)) if isinstance(size.args[1], Unknown) else b
            # XLA can bound a truncated quotient, and not a floored one or a remainder.
            same = dtype.is_integer and (op == "quotient" or not _may_be_negative(size))
            quotient = (tf.truncatediv if same else tf.math.floordiv)(a, b)
            return a - quotient * b if op == "%" else quotient
        if op == "==":
            return tf.minimum(a - b, b - a)
        step = self._size(1 if dtype.is_integer else 1e-12, dtype)
        if op == "!=":
            return tf.maximum(a - b, b - a) - step
        return b - a if op in ("<=", ">=") else b - a - step

    def _leaf(self, leaf: Unknown) -> Any:
        op, (tensor, *where) = leaf.op, leaf.args
        if op == "holds":
            return tf.cast(self.holds(tensor, where[0]), tf.int32) - 1
        if op == "size":
            return tf.convert_to_tensor(tensor)
        if isinstance(tensor, tf.RaggedTensor):
            return tensor.bounding_shape(where[0]) if where[0] else tensor.nrows()
        shape = self._shape(tensor)
        if op == "rank":
            return tf.raw_ops.Size(input=shape)
        if op == "axes":
            run = self._run(*leaf.args)
            return tf.concat([tf.fill([VECTOR_LENGTH], ABSENT), run], 0)[-VECTOR_LENGTH:]
        if isinstance(where[0], Unknown):  # between two runs. Under a wrong rank it may lie outside
            index = tf.clip_by_value(self._size(where[0]), 0, tf.size(shape))
            return tf.concat([shape, [1]], 0)[index]
        if leaf.symbol == "ranked":
            rank = tensor.shape.rank
            return self._once(("sizes", id(tensor)), lambda: tf.unstack(shape, rank))[where[0]]
        # Padded, so that a wrong rank reaches its own Assert and no index fails before it.
        padding = [1] * (abs(where[0]) + 1)
        return tf.concat([shape, padding] if where[0] >= 0 else [padding, shape], 0)[where[0]]

    def _run(self, tensor: Any, *ends: Any) -> Any:
        start, stop = (self._size(end) if isinstance(end, Unknown) else end for end in ends)
        return self._shape(tensor)[start:stop]

    def _shape(self, tensor: Any) -> Any:
        if isinstance(tensor, (tf.SparseTensor, tf.IndexedSlices)):
            return tf.cast(tensor.dense_shape, tf.int32)
        # tf.shape would repeat a static shape, true or not.
        return self._once(("shape", id(tensor)), lambda: tf.raw_ops.Shape(input=tensor))

    def holds(self, tensor: Any, test: ValueTest) -> Any:
        x, numbers = self._operands(tensor, test)
        return tf.reduce_all(RULES[test.word].passing(OPERATIONS, x, numbers))

    def _measure(self, tensor: Any, test: ValueTest) -> tuple[Any, digests.Measured | None]:
        """As `holds`, with what a digest is made from."""
        rule, (x, numbers) = RULES[test.word], self._operands(tensor, test)
        passing, values = (
            rule.passing(OPERATIONS, x, numbers),
            rule.measured(OPERATIONS, x, numbers),
        )
        has_digest = isinstance(values, tf.Tensor) and not values.dtype.is_complex
        is_dense = not isinstance(tensor, (tf.RaggedTensor, tf.SparseTensor))
        has_positions = is_dense and rule.keeps_positions
        measured = digests.Measured(values, passing, has_positions, rule.judges_truths)
        return tf.reduce_all(passing), measured if has_digest else None

    def _operands(self, tensor: Any, test: ValueTest) -> tuple[Any, Any]:
        numbers = test.numbers
        x = elements(tensor, dense=not RULES[test.word].elementwise)
        x = tf.nest.map_structure(tf.stop_gradient, x, expand_composites=True)
        if any(isinstance(number, Unknown) for number in tf.nest.flatten(numbers)):
            x = x if x.dtype.is_complex else tf.cast(x, tf.float64)
            numbers = tf.nest.map_structure(self._bound, numbers)
        return _wide(x), numbers

    def _bound(self, number: Any) -> Any:
        return self._size(number, tf.float64) if isinstance(number, Unknown) else number


def _printed(parts: Sequence[Any], quotes: Sequence[Any]) -> list[Any]:
    """Text and tensors in turn, with no two texts in a row."""
    data: list[Any] = [""]
    for part in (*parts, *quotes):
        if isinstance(part, str):
            data[-1] += part
        else:
            data += [part, ""]
    data = [p.strip() if isinstance(p, str) else p for p in data]
    return [p for p in data if not isinstance(p, str) or p not in ("", ".")]


def _is_scalar(size: Unknown) -> bool:
    return size.op not in ("axes", "vector") and not any(x.op == "axes" for x in size.leaves())


def _wide(x: Any) -> Any:
    """`x` in a dtype that every comparison has a kernel for."""
    if (
        x.dtype in (tf.float32, tf.float64, tf.int32, tf.int64, tf.uint8, tf.uint64)
        or x.dtype.is_complex
    ):
        return x
    return tf.cast(x, tf.float32 if x.dtype.is_floating else tf.int64)


def elements(tensor: Any, dense: bool) -> Any:
    """A tensor of the same elements. If `dense`, it keeps its axes, and may be ragged."""
    if isinstance(tensor, tf.RaggedTensor):
        return tensor if dense else tensor.flat_values
    if not isinstance(tensor, tf.SparseTensor):
        return tf.convert_to_tensor(tensor)
    if dense:
        return tf.sparse.to_dense(tf.sparse.reorder(tensor))
    gaps = tf.size(tensor.values, tf.int64) < tf.reduce_prod(tensor.dense_shape)
    return tf.concat([tensor.values, tf.zeros([tf.cast(gaps, tf.int32)], tensor.dtype)], 0)
