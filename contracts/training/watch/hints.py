"""Hints for what `watch` finds, from what a layer was given and what it was built for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensor_contracts.backends import fault_signs, registry
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.layers import Channels, Layer
from tensor_contracts.backends.protocols.tensors import Facts, Unchecked
from tensor_contracts.backends.protocols.watch import BadUpdate, Cause, Cut, Failure, NonFinite
from tensor_contracts.backends.registry import describe
from tensor_contracts.enforce.match.places import show_value
from tensor_contracts.spec import dtypes

_CAUSES: dict[Cause, str] = {
    "logarithm": "A logarithm needs a positive input. Clamp it, or use log_softmax.",
    "negative root": "The root of a negative number is NaN. Clamp the input at 0.",
    "zero divisor": "A divisor is 0. If it may be, add a small epsilon to it.",
    "zero over zero": "0 was divided by 0. Is it a mean over no elements, or a vector of length 0?",
    "beyond one": "The input must lie strictly between -1 and 1. Clamp it.",
    "exponential": "exp overflows. Subtract the maximum first, or use logsumexp.",
    "overflow": "The operands are finite, and the result is too large for its dtype.",
    "ignored labels": (
        "Every label is {detail}, which the loss ignores, so it is a mean over nothing. "
        "Were the labels masked or truncated away?"
    ),
    "masked row": "A softmax met a row of -inf. Is a whole row masked?",
    "mask times zero": "An infinite mask was multiplied by 0. Use masked_fill or where.",
    "literal": "If the output is meant to hold it, pass finite=False.",
}
# What a division by 0 means in the gradient of an operation, by the name of its autograd node.
_AT_ZERO = {
    r"R?[sS]qrt|Pow|Std|(LinalgVector)?Norm": (
        "A root has no finite gradient at 0. Add a small epsilon inside it."
    ),
    r"Log(2|10)?": _CAUSES["logarithm"],
    r"Acos|Asin|Atanh": _CAUSES["beyond one"],
    r"Div|Reciprocal": _CAUSES["zero divisor"],
}
_NAMES_IN_ERRORS = {  # how PyTorch's kernels also spell a dtype
    "float64": "double",
    "float32": "float",
    "float16": "half",
    "int64": "long",
    "int32": "int",
    "uint8": "byte|unsigned char",
}


class Evidence(NamedTuple):
    name: str  # of the tensor at fault
    kind: str
    expected: str
    actual: str
    hint: str


def facts_of(value: Any) -> Facts | None:
    try:
        return describe(value)
    except (Unchecked, RuntimeError) as error:  # a lazy layer's parameter has no shape yet
        if is_device_error(error):
            raise
        return None


def shown(value: Any) -> str:
    facts = facts_of(value)
    text = show_value(value, facts)
    return f"{text} (NumPy)" if facts and facts.framework == registry.NUMPY.name else text


def sizes(shape: Sequence[int | None]) -> str:
    return f"[{' '.join('?' if size is None else str(size) for size in shape)}]"


def _call(verb: str, name: str, facts: Facts, argument: object) -> str:
    return registry.framework_of_layers(facts).cure(verb, name, argument)


def _is_converted(facts: Facts) -> bool:
    """Whether a layer casts and moves such a tensor by itself."""
    return registry.framework_of_layers(facts).converts_inputs


def _framework_that_refuses_numpy(weight: Facts | None) -> registry.Framework | None:
    """The framework of a layer with that weight, if its layers take no NumPy array."""
    for framework in registry.frameworks_with("probe"):
        if not framework.converts_inputs and (weight is None or weight.framework == framework.name):
            return framework
    return None


def for_failure(failure: Failure) -> list[Evidence]:
    layer = failure.layer
    evidence = [
        Evidence(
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
        evidence.append(
            Evidence("", "shape", sizes((cut.before[0], per_sample(cut))), sizes(cut.after), hint)
        )
    weight = next(filter(None, map(facts_of, layer.weights.values())), None)
    for position, (name, value) in enumerate(layer.inputs.items()):
        facts = facts_of(value)
        if facts is None or facts.framework == "python":
            continue
        refused = facts.framework == registry.NUMPY.name and "ndarray" in failure.reason
        if refused and (framework := _framework_that_refuses_numpy(weight)):
            hint = f"{name} is a NumPy array. Did you mean {framework.cure('from_numpy', name)}?"
            evidence.append(Evidence(name, "type", "a tensor", "a NumPy array", hint))
            facts = facts._replace(framework=framework.name)
        if weight is not None:
            if fault_signs.mentions_devices(failure.reason):
                evidence += _device(name, facts, weight)
            if position == 0:
                evidence += _dtype(name, facts, weight, layer, failure.reason)
        if position == 0 and layer.channels and facts.shape:
            evidence += _layout(name, facts, layer, layer.channels, failure.reason)
        if position == 0 and layer.table_rows is not None:
            evidence += _indices(name, facts, layer.table_rows)
    return evidence


def _device(name: str, facts: Facts, weight: Facts) -> Iterator[Evidence]:
    here, there = facts.device, weight.device
    if not _is_converted(weight) and here and there and here != there and facts.shape:
        hint = f'{name} is on {here}, the layer on {there}. Did you mean {name}.to("{there}")?'
        yield Evidence(name, "device", str(there), str(here), hint)


def _dtype(name: str, facts: Facts, weight: Facts, layer: Layer, reason: str) -> Iterator[Evidence]:
    got, wanted = facts.dtype, weight.dtype
    if layer.table_rows is not None:
        if got not in ("int32", "int64") and not _is_converted(facts):
            hint = f"An embedding takes indices. Did you mean {name}.long()?"
            yield Evidence(name, "dtype", "int64", got, hint)
        return
    if got == wanted or wanted not in dtypes.GROUPS["float"]:
        return
    # Keras casts its inputs, half and single precision meet under autocast, and a layer of the
    # user's own may take any dtype. There, only the error can show that the dtype is at fault.
    mixed = {got, wanted} <= {"float16", "bfloat16", "float32"}
    if mixed or layer.channels is None or _is_converted(facts):
        spellings = f"{got}|{_NAMES_IN_ERRORS.get(got, got)}"
        if "type" not in reason.lower() or not re.search(rf"\b({spellings})", reason, re.I):
            return
    cast = _call("cast", name, facts, wanted)
    if got == "uint8" and len(facts.shape or ()) > 2:  # an image
        cast += " / 255"
    hint = f"{name} is {got}, the weights {wanted}. Did you mean {cast}?"
    if got == "float64":
        hint += " NumPy makes float64 by default."
    yield Evidence(name, "dtype", wanted, got, hint)


def _layout(
    name: str, facts: Facts, layer: Layer, wanted: Channels, reason: str
) -> Iterator[Evidence]:
    shape = facts.shape or ()
    rank, size = len(shape), wanted.size
    unbatched = wanted.rank == rank + 1
    axis = (wanted.axis - (unbatched and wanted.axis > 0)) % rank
    other = rank - 1 if axis < rank - 1 else 1 - unbatched

    def evidence(kind: str, hint: str) -> Evidence:
        return Evidence(name, kind, f"{size} on axis {wanted.axis}", shown(facts.value), hint)

    if shape[axis] == size:
        # Many of PyTorch's layers take a single sample, and may have failed for another reason.
        if unbatched and (_is_converted(facts) or re.search(r"\dD input", reason)):
            cure = _call("unsqueeze", name, facts, 0)
            yield evidence("rank", f"{name} has no batch axis. Did you mean {cure}?")
    elif (
        wanted.rank is None
        and all(type(n) is int for n in shape[1:])
        and (math.prod(shape[1:]) == size)
    ):
        yield evidence(
            "rank", f"A whole sample of {name} has the {size} values wanted. Flatten it."
        )
    elif rank > 2 and shape[other] == size and wanted.rank in (None, rank, rank + 1):
        order = [i for i in range(rank) if i != other]
        order.insert(axis, other)
        cure = _call("permute", name, facts, ", ".join(map(str, order)))
        has, wants = ("last", "first") if other > axis else ("first", "last")
        yield evidence("shape", f"{name} has its channels {has}, not {wants}. Did you mean {cure}?")
    elif unbatched and size == 1:
        cure = _call("unsqueeze", name, facts, wanted.axis)
        yield evidence("rank", f"{name} has no axis for its one channel. Did you mean {cure}?")
    elif type(shape[axis]) is int and wanted.rank in (None, rank):
        unit = "features" if wanted.rank is None and wanted.axis == -1 else "channels"
        built = f"{layer.name or layer.kind} was built for {size}"
        yield evidence("shape", f"{name} has {shape[axis]} {unit}, but {built}.")


def range_of(tensor: Any, ignored: int | None = None) -> tuple[float, float] | None:
    """The least and the greatest element that is not `ignored`, if the elements can be read."""
    try:
        facts = None if tensor is None else describe(tensor)
        if facts is None or facts.backend.values_are(facts) != "here":
            return None
        array = facts.backend.to_numpy(facts.value)
        array = array if ignored is None else array[array != ignored]
        return float(array.min()), float(array.max())
    except Exception as error:  # a hint is never worth an error
        if is_device_error(error):
            raise
        return None


def _indices(name: str, facts: Facts, rows: int) -> Iterator[Evidence]:
    seen = range_of(facts.value) if facts.dtype in dtypes.INTEGERS else None
    if seen is not None and (seen[0] < 0 or seen[1] >= rows):
        worst = int(seen[0] if seen[0] < 0 else seen[1])
        hint = f"{name} holds the index {worst}, but the table has {rows} rows."
        yield Evidence(name, "value", f"in [0, {rows})", str(worst), hint)


def per_sample(cut: Cut) -> int:
    return math.prod(size or 1 for size in cut.before[1:])


def what_was_cut(cut: Cut) -> str:
    samples, rows = cut.before[0], cut.after[0]
    change = f"{sizes(cut.before)} to {sizes(cut.after)}"
    if samples is None or rows is None:
        factor = per_sample(cut) / math.prod(size or 1 for size in cut.after[1:])
        return f"A reshape from {change} turned each sample into {factor:g} rows"
    unit = "row" if samples == 1 else "rows"
    return f"A reshape from {change} turned {samples} {unit} into {rows}"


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
        maker = "The loss made it"
        if found.layer.name:
            maker += ", or other code after this layer"
        return [f"{maker}. Look at its targets, and for a log, a root or a division."]
    if found.source == "between":
        return ["Code outside the watched calls computed it. Look at the lines before this call."]
    if found.source == "input":
        return ['If it comes from the data, a dataset contract with "finite" names the sample.']
    if found.update is not None:
        return [_for_update(found.update)]
    if found.source == "weight":
        named = found.what is not None
        return (
            ["An earlier step, a checkpoint or the initialisation put it there."] if named else []
        )
    if found.source == "unknown" and not found.replayed:
        maker = "operation" if found.is_of_a_step else "layer"
        return [f'To name the {maker}, the call must be run again. The mode "raise" does that.']
    hints = _for_cause(found)
    if found.overflow is not None and found.overflow.magnitudes:
        magnitudes, dtype, limit = found.overflow
        subject = (
            "The operands have magnitudes" if magnitudes[1:] else "The operand has a magnitude"
        )
        hints.append(
            f"{subject} of {' and '.join(f'{one:.5g}' for one in magnitudes)}, and {dtype} ends at "
            f"{limit:.5g}."
        )
    if found.hidden:
        hints.append("A where or a mask hides a value from the output, but not from the gradient.")
    return hints


def _for_update(update: BadUpdate) -> str:
    blame = f"The update by {update.optimizer} at step {update.step} put it there."
    if update.lost_epsilon == 0:
        return f"{blame} With an eps of 0, it divides by 0 where a gradient is 0."
    if update.lost_epsilon is not None:
        return (
            f"{blame} Its eps of {update.lost_epsilon:g} is 0 in {update.dtype}, so it divides by "
            "0. Keep the weights in float32 and use autocast, or raise eps to 1e-4."
        )
    rate = "" if update.rate is None else f" of {update.rate:g}"
    return f"{blame} The weight was finite until then. Look at the learning rate{rate}."


def _for_cause(found: NonFinite) -> list[str]:
    if found.cause is None or (found.cause == "literal" and found.seen_in == "gradient"):
        return []
    if found.source == "backward" and found.cause != "overflow":
        # The cause is that of a step in the gradient's formula, which the user has not written.
        operation = re.sub(r"Backward\d*$", "", found.what or "")
        at_zero = found.cause in ("zero divisor", "zero over zero")
        fitting = [h for names, h in _AT_ZERO.items() if re.fullmatch(names, operation, re.I)]
        return fitting if at_zero else []
    return [_CAUSES[found.cause].format(detail=found.detail)]
