"""Hints for what `watch` finds, from what a layer was given and what it was built for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensor_contracts.backends.findings import Channels, Cut, Failure, Layer, NonFinite
from tensor_contracts.backends.lookup import describe
from tensor_contracts.backends.protocol import Facts, Unchecked
from tensor_contracts.enforce.places import show_value
from tensor_contracts.spec import dtypes

_CALLS = {  # for PyTorch, then for Keras
    "permute": ("{x}.permute({arg})", "keras.ops.transpose({x}, ({arg}))"),
    "unsqueeze": ("{x}.unsqueeze({arg})", "keras.ops.expand_dims({x}, {arg})"),
    "cast": ("{x}.to(torch.{arg})", 'keras.ops.cast({x}, "{arg}")'),
}
_CAUSES = {
    r"log(2|10|1p)?": "A logarithm needs a positive input. Clamp it, or use log_softmax.",
    r"r?sqrt|pow|std|norm|vectornorm": (
        "A root is NaN below 0 and has no finite gradient at 0. Add a small epsilon inside it."
    ),
    r"div|reciprocal": "A divisor may be 0. Add a small epsilon to it.",
    r"exp|expm1": "exp overflows. Subtract the maximum first, or use logsumexp.",
    r"acos|asin|atanh": "The input must lie strictly between -1 and 1. Clamp it.",
}


class Clue(NamedTuple):
    name: str  # of the tensor at fault
    kind: str
    expected: str
    actual: str
    hint: str


def facts_of(value: Any) -> Facts | None:
    try:
        return describe(value)
    except (Unchecked, RuntimeError):  # a lazy layer's parameter has no shape yet
        return None


def shown(value: Any) -> str:
    facts = facts_of(value)
    return show_value(value, facts) + " (NumPy)" * bool(facts and facts.framework == "numpy")


def sizes(shape: Sequence[int | None]) -> str:
    return f"[{' '.join('?' if size is None else str(size) for size in shape)}]"


def _call(verb: str, name: str, facts: Facts, argument: object) -> str:
    return _CALLS[verb][facts.framework != "torch"].format(x=name, arg=argument)


def for_failure(failure: Failure) -> list[Clue]:
    layer = failure.layer
    clues = [
        Clue(
            name,
            "device",
            "the model's device",
            shown(tensor),
            f"{name} is a plain tensor attribute, which .to() leaves behind. Did you mean "
            f'self.register_buffer("{name.partition("[")[0].rpartition(".")[2]}", ...)?',
        )
        for name, tensor in list(failure.left_behind.items())[:2]
    ]
    cut = failure.cut
    if cut is not None:
        where = f" at {cut.line.partition(': ')[0]}" if cut.line else ""
        hint = f"{what_was_cut(cut)}{where}. {for_cut(cut)}"
        clues.append(
            Clue("", "shape", sizes((cut.before[0], per_sample(cut))), sizes(cut.after), hint)
        )
    weight = next(filter(None, map(facts_of, layer.weights.values())), None)
    for position, (name, value) in enumerate(layer.inputs.items()):
        facts = facts_of(value)
        if facts is None or facts.framework == "python":
            continue
        if facts.framework == "numpy" and (weight is None or weight.framework == "torch"):
            hint = f"{name} is a NumPy array. Did you mean torch.from_numpy({name})?"
            clues.append(Clue(name, "type", "a tensor", "a NumPy array", hint))
            facts = facts._replace(framework="torch")
        if weight is not None:
            clues += _device(name, facts, weight)
            if position == 0:
                clues += _dtype(name, facts, weight, layer, failure.reason)
        if position == 0 and layer.channels and facts.shape:
            clues += _layout(name, facts, layer, layer.channels)
        if position == 0 and layer.table_rows is not None:
            clues += _indices(name, facts, layer.table_rows)
    return clues


def _device(name: str, facts: Facts, weight: Facts) -> Iterator[Clue]:
    here, there = facts.device, weight.device
    if weight.framework == "torch" and here and there and here != there and facts.shape:
        hint = f'{name} is on {here}, the layer on {there}. Did you mean {name}.to("{there}")?'
        yield Clue(name, "device", str(there), str(here), hint)


def _dtype(name: str, facts: Facts, weight: Facts, layer: Layer, reason: str) -> Iterator[Clue]:
    got, wanted = facts.dtype, weight.dtype
    if layer.table_rows is not None:
        if got not in ("int32", "int64") and facts.framework == "torch":
            hint = f"An embedding takes indices. Did you mean {name}.long()?"
            yield Clue(name, "dtype", "int64", got, hint)
        return
    # Under mixed precision, half and single precision meet in code that is right.
    mixed = {got, wanted} <= {"float16", "bfloat16", "float32"} or layer.channels is None
    if got == wanted or wanted not in dtypes.GROUPS["float"]:
        return
    if mixed and not re.search(r"type", reason, re.IGNORECASE):
        return
    cast = _call("cast", name, facts, wanted).replace(".to(torch.float32)", ".float()")
    hint = (
        f"{name} is {got}, the weights {wanted}. Did you mean {cast}{' / 255' * (got == 'uint8')}?"
    )
    if got == "float64":
        hint += " NumPy makes float64 by default."
    yield Clue(name, "dtype", wanted, got, hint)


def _layout(name: str, facts: Facts, layer: Layer, wanted: Channels) -> Iterator[Clue]:
    shape = facts.shape or ()
    rank, size = len(shape), wanted.size
    unbatched = wanted.rank == rank + 1
    axis = (wanted.axis - (unbatched and wanted.axis > 0)) % rank
    other = rank - 1 if axis < rank - 1 else 1 - unbatched

    def clue(kind: str, hint: str) -> Clue:
        return Clue(name, kind, f"{size} on axis {wanted.axis}", shown(facts.value), hint)

    if shape[axis] == size:
        if unbatched:
            cure = _call("unsqueeze", name, facts, 0)
            yield clue("rank", f"{name} has no batch axis. Did you mean {cure}?")
    elif rank > 2 and shape[other] == size and wanted.rank in (None, rank, rank + 1):
        order = [i for i in range(rank) if i != other]
        order.insert(axis, other)
        cure = _call("permute", name, facts, ", ".join(map(str, order)))
        has, wants = ("last", "first") if other > axis else ("first", "last")
        yield clue("shape", f"{name} has its channels {has}, not {wants}. Did you mean {cure}?")
    elif unbatched and size == 1:
        cure = _call("unsqueeze", name, facts, wanted.axis)
        yield clue("rank", f"{name} has no axis for its one channel. Did you mean {cure}?")
    elif (
        wanted.rank is None
        and all(type(n) is int for n in shape[1:])
        and (math.prod(shape[1:]) == size)
    ):
        yield clue("rank", f"A whole sample of {name} has the {size} values wanted. Flatten it.")
    elif type(shape[axis]) is int and wanted.rank in (None, rank):
        unit = "features" if wanted.rank is None and wanted.axis == -1 else "channels"
        built = f"{layer.name or layer.kind} was built for {size}"
        yield clue("shape", f"{name} has {shape[axis]} {unit}, but {built}.")


def _indices(name: str, facts: Facts, rows: int) -> Iterator[Clue]:
    try:
        if facts.dtype not in dtypes.INTEGERS or facts.backend.values_are(facts) != "here":
            return
        array = facts.backend.to_numpy(facts.value)
        least, greatest = int(array.min()), int(array.max())
    except Exception:  # a hint is never worth an error
        return
    if least < 0 or greatest >= rows:
        worst = least if least < 0 else greatest
        hint = f"{name} holds the index {worst}, but the table has {rows} rows."
        yield Clue(name, "value", f"in [0, {rows})", str(worst), hint)


def per_sample(cut: Cut) -> int:
    return math.prod(size or 1 for size in cut.before[1:])


def what_was_cut(cut: Cut) -> str:
    samples, rows = cut.before[0], cut.after[0]
    change = f"{sizes(cut.before)} to {sizes(cut.after)}"
    if samples is None or rows is None:
        factor = per_sample(cut) / math.prod(size or 1 for size in cut.after[1:])
        return f"A reshape from {change} turned each sample into {factor:g} rows"
    return f"A reshape from {change} turned {samples} row{'s' * (samples != 1)} into {rows}"


def for_cut(cut: Cut) -> str:
    size, row = per_sample(cut), math.prod(size or 1 for size in cut.after[1:])
    hint = f"A sample has {size} values there, not {row}. Keep the batch axis, by flattening"
    consumer = cut.consumer
    if consumer and consumer.channels and consumer.channels.size == row and len(cut.after) == 2:
        return (
            f"{hint}; {consumer.name or consumer.kind} should then have {size} input features. "
            "Or is the input not of the size that the model was built for?"
        )
    return f"{hint}."


def for_non_finite(found: NonFinite) -> list[str]:
    if found.source == "loss":
        maker = "The loss made it" + ", or other code after this layer" * bool(found.layer.name)
        return [f"{maker}. Look at its targets, and for a log, a root or a division."]
    if found.source == "between":
        return ["Code outside the watched calls computed it. Look at the lines before this call."]
    if found.source == "input":
        return ['The data is at fault. A dataset contract with "finite" names the sample.']
    if found.source == "weight":
        return ["An earlier step, a checkpoint or the initialisation put it there."]
    if found.from_mask:
        return ["It came of an infinite mask. Is a whole row masked, or the mask multiplied by 0?"]
    operation = re.sub(r"backward\d*$|^linalg_?|_", "", (found.what or "").lower())
    hints = [hint for names, hint in _CAUSES.items() if re.fullmatch(names, operation)]
    if found.value == "inf" and operation in (
        "maskedfill",
        "where",
        "full",
        "fill",
        "scalartensor",
    ):
        hints.append("If the output is meant to hold it, pass finite=False.")
    if found.source == "forward" and found.seen_in == "gradient":
        hints.append("A where or a mask hides a value from the output, but not from the gradient.")
    return hints
