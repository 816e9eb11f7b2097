"""Hints: the usual mistake behind a violation, named only where the evidence fits it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from tensor_contracts.backends.protocol import RAGGED, Facts
from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.backends.values import spans
from tensor_contracts.enforce.bindings import Bindings, Claim, Comparison
from tensor_contracts.enforce.matcher import Matcher
from tensor_contracts.enforce.places import Fault, Seen, show_sizes
from tensor_contracts.enforce.tensors import claims_on
from tensor_contracts.spec import dtypes
from tensor_contracts.spec.nodes import TensorSpec

_MAX_FAULTS_TRIED = 4
_MAX_ROWS_TRIED = 64
_CHANNELS = (1, 3, 4)
_CALLS = {
    "squeeze": ("{x}.squeeze({arg})", "tf.squeeze({x}, {arg})", "{x}.squeeze({arg})"),
    "unsqueeze": (
        "{x}.unsqueeze({arg})",
        "tf.expand_dims({x}, {arg})",
        "{np}.expand_dims({x}, {arg})",
    ),
    "permute": ("{x}.permute({arg})", "tf.transpose({x}, [{arg}])", "{x}.transpose({arg})"),
    "argmax": ("{x}.argmax({arg})", "tf.argmax({x}, {arg})", "{x}.argmax({arg})"),
}


def hints_for(matcher: Matcher) -> list[str]:
    """At most one hint for each of the first few values at fault."""
    swapped = _swapped_arguments(matcher)
    if swapped:
        return [swapped]
    hints: dict[tuple[Seen, bool], str] = {}
    for fault in matcher.faults[:_MAX_FAULTS_TRIED]:
        spec, facts = fault.seen.node, fault.seen.facts
        key = fault.seen, fault.kind in ("rank", "shape")
        if isinstance(spec, TensorSpec) and facts is not None and key not in hints:
            case = _Case(matcher, fault, spec, facts)
            found = (rule(case) for rule in _RULES.get(fault.kind, ()))
            hints[key] = next(filter(None, found), "")
    return [hint for hint in dict.fromkeys(hints.values()) if hint]


def _examples(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """`shape`, with the sizes of the inputs that are being traced in place of symbolic ones."""
    shown = (size.backend.show_size(size) if isinstance(size, Unknown) else "" for size in shape)
    return tuple(int(x) if x.isdecimal() else size for x, size in zip(shown, shape, strict=True))


class _Case:
    """One fault on one tensor, and the means to ask what else would have passed."""

    def __init__(self, matcher: Matcher, fault: Fault, spec: TensorSpec, facts: Facts) -> None:
        self.matcher, self.fault, self.spec, self.facts = matcher, fault, spec, facts
        self.path, self.shape = str(fault.seen.place), _examples(facts.shape or ())
        self.is_result = fault.seen.place.root == "return"

    def others(self) -> Iterator[tuple[Seen, TensorSpec, tuple[Any, ...]]]:
        for seen in self.matcher.seen[:_MAX_ROWS_TRIED]:
            shape = seen.facts.shape if seen.facts else None
            if (
                seen is not self.fault.seen
                and isinstance(seen.node, TensorSpec)
                and shape is not None
            ):
                if seen.node.takes_rank(len(shape)) and RAGGED not in shape:
                    yield seen, seen.node, _examples(shape)

    def fits(self, shape: tuple[Any, ...]) -> bool:
        """Whether the tensor would pass with `shape`, the others being as they are."""
        if not self.spec.takes_rank(len(shape)) or RAGGED in shape:
            return False
        bindings = Bindings(self.matcher.bindings.reads)
        sizes = self.matcher.bindings.sizes.items()
        bindings.sizes = {key: one for key, one in sizes if isinstance(one.origin, str)}
        for seen, spec, other in [*self.others(), (self.fault.seen, self.spec, shape)]:
            for claim in claims_on(spec, other, seen):
                bindings.claim(claim)
        mine = (one for one in bindings.settle() if one.claim.seen is self.fault.seen)
        return not any(one.condition is False for one in mine)

    def call(self, verb: str, argument: object) -> str:
        column = {"torch": 0, "tensorflow": 1}.get(self.facts.framework, 2)
        name = "result" + self.path.removeprefix("return") if self.is_result else self.path
        np = "jnp" if self.facts.framework == "jax" else "np"
        return _CALLS[verb][column].format(x=name, arg=argument, np=np)


def _stray_axis(case: _Case) -> str | None:
    shape = case.shape
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1 and case.fits(rest := shape[:axis] + shape[axis + 1 :]):
            cure = f"Did you mean {case.call('squeeze', -1 if axis == len(rest) else axis)}?"
            twin = next((seen for seen, _, other in case.others() if other == rest), None)
            if twin and len(rest) == axis == 1 and rest[0] != 1 and not case.is_result:
                wide = show_sizes(rest * 2)
                return f"{case.path} and {twin.place} would broadcast to {wide}. {cure}"
            return f"{case.path} has a stray axis of size 1. {cure}"
    return None


def _stray_axis_in_a_run(case: _Case) -> str | None:
    """Under `*batch` any rank is taken, so a stray axis shows as a wrong shape."""
    evidence = case.fault.evidence
    in_a_run = isinstance(evidence, Comparison) and evidence.claim.axis.many
    return _stray_axis(case) if in_a_run else None


def _missing_axis(case: _Case) -> str | None:
    shape = case.shape
    fitting = [i for i in range(len(shape) + 1) if case.fits((*shape[:i], 1, *shape[i:]))]
    if not fitting or case.spec.many_at is not None:
        return None
    # A free name takes a 1 anywhere, so there must be a reason to think that a 1 belongs there.
    axes, known = case.spec.axes, case.matcher.bindings.value_of
    sure = [i for i in fitting if isinstance(axes[i].size, (int, str))]
    sure = [i for i in sure if known(axes[i].size or 0, case.fault.seen.place) == 1]
    pinned = fitting == [0] and any(isinstance(axis.size, int) for axis in axes)
    if not (sure or pinned):
        return None
    axis = sure[0] if sure else 0
    cure = case.call("unsqueeze", -1 if axis == len(shape) and axis else axis)
    return f"{case.path} lacks an axis of size 1. Did you mean {cure}?"


def _one_hot(case: _Case) -> str | None:
    wants_indices = (
        case.spec.dtypes and case.spec.dtypes.names and case.spec.dtypes.names <= dtypes.INTEGERS
    )
    if not (wants_indices and case.shape and case.shape[-1] != 1 and case.fits(case.shape[:-1])):
        return None
    array = _array(case)
    if array is None:
        evident = any(other == case.shape for _, _, other in case.others())
    else:
        evident = array.size and ((array == 0) | (array == 1)).all() and (array.sum(-1) == 1).all()
    cure = case.call("argmax", -1)
    return (
        f"{case.path} looks one-hot, where indices are wanted. Did you mean {cure}?"
        if evident
        else None
    )


def _channels(case: _Case) -> str | None:
    shape, rank = case.shape, len(case.shape)
    if rank not in (3, 4, 5):
        return None
    at = 0 if rank == 3 else 1
    to_first = (*range(at), rank - 1, *range(at, rank - 1))
    to_last = (*range(at), *range(at + 1, rank), at)
    for order, axis, has, wants in (
        (to_first, -1, "last", "first"),
        (to_last, at, "first", "last"),
    ):
        if shape[axis] in _CHANNELS and case.fits(tuple(shape[i] for i in order)):
            target = (
                case.spec.axes[at if axis == -1 else -1].size if case.spec.many_at is None else 0
            )
            if isinstance(target, int) or str(target).lower() in ("c", "ch", "channels"):
                cure = case.call("permute", ", ".join(map(str, order)))
                return f"{case.path} has its channels {has}, not {wants}. Did you mean {cure}?"
    return None


def _swapped_axes(case: _Case) -> str | None:
    for i, j in combinations(range(len(case.shape)), 2):
        order = [j if k == i else i if k == j else k for k in range(len(case.shape))]
        if isinstance(case.shape[i], Unknown) or isinstance(case.shape[j], Unknown):
            continue  # an open size would fit anywhere
        if case.shape[i] != case.shape[j] and case.fits(tuple(case.shape[k] for k in order)):
            cure = case.call("permute", ", ".join(map(str, order)))
            return f"Axes {i} and {j} of {case.path} look swapped. Did you mean {cure}?"
    return None


def _grown_batch(case: _Case) -> str | None:
    if not (isinstance(case.fault.evidence, Comparison) and case.is_result):
        return None
    _, claim, expected, _ = case.fault.evidence
    if claim.index == 0 and isinstance(claim.axis.size, str) and type(expected) is int:
        got = claim.actual
        if type(got) is int and 0 < expected < got and got % expected == 0:
            return (
                f"The batch grew {got // expected} times, from {expected} to {got}. A view or "
                "reshape with -1 may have cut each sample into several rows."
            )
    return None


def _ragged_list(case: _Case) -> str | None:
    if not isinstance(case.fault.evidence, Comparison):
        return None
    name, place = case.fault.evidence.claim.axis.size, case.fault.seen.place
    binding = case.matcher.bindings.sizes.get(place.key(name)) if isinstance(name, str) else None
    if binding is None or not isinstance(binding.origin, Claim) or str(name)[0] == "?":
        return None
    first = binding.origin.seen
    if first.node is case.spec and first.place.position != place.position:
        return f"{name} is one size for all the items. If each may have its own, write ?{name}."
    return None


def _numpy_float64(case: _Case) -> str | None:
    wanted = case.fault.expected
    narrower = "float32" in wanted or "float32" in (
        case.spec.dtypes.names if case.spec.dtypes else ()
    )
    if case.facts.dtype != "float64" or case.facts.framework == "python" or not narrower:
        return None
    return (
        "NumPy makes float64 by default, also of Python floats, and it spreads to what it meets. "
        "Cast to float32 where the array is made."
    )


def _array(case: _Case) -> Any:
    readable = case.facts.dtype == "bool" or case.facts.dtype in dtypes.GROUPS["real"]
    try:
        if readable and case.facts.backend.values_are(case.facts) == "here":
            return case.facts.backend.to_numpy(case.facts.value, True)
    except Exception:  # a hint is never worth an error
        pass
    return None


def _extremes(case: _Case) -> tuple[Any, Any, Any] | None:
    found = case.fault.evidence
    if found is None or found.test.kind != "in" or found.array.dtype.kind not in "fiu":
        return None
    return found.array.min().item(), found.array.max().item(), found


def _byte_range(case: _Case) -> str | None:
    extremes = _extremes(case)
    clauses = [str(clause) for clause in case.spec.clauses]
    if extremes and {"in [0, 1]", "in [0.0, 1.0]", "in 0 or 1"} & set(clauses):
        least, greatest, _ = extremes
        if least >= 0 and 32 < greatest <= 255:
            return f"The values of {case.path} look like 0..255. Did you mean to divide by 255?"
    return None


def _counted_from_one(case: _Case) -> str | None:
    extremes = _extremes(case)
    if extremes is None:
        return None
    _, _, found = extremes
    labels = found.array[found.array >= 0]  # an ignore label is no evidence either way
    from_zero = tuple(one for one in found.test.ranges if one[0] in (0, None) and one[2])
    if case.facts.dtype in dtypes.INTEGERS and from_zero and labels.size and labels.min() >= 1:
        least, greatest = labels.min().item(), labels.max().item()
        if spans(least - 1, greatest - 1, from_zero) and not spans(least, greatest, from_zero):
            return f"{case.path} has no 0 and ends one too high. Are the labels counted from 1?"
    return None


def _coarse_sums(case: _Case) -> str | None:
    found = case.fault.evidence
    if found is None or found.test.kind != "sums" or case.facts.dtype != "float32":
        return None
    if not (abs(found.array.sum(found.test.axis) - found.test.total) < 1e-2).all():
        return None
    return "The sums are nearly right. If they were made in half precision, check before the cast."


def _swapped_arguments(matcher: Matcher) -> str | None:
    arguments = [seen for seen in matcher.seen if not seen.place.trail and seen.facts]
    at_fault = {fault.seen for fault in matcher.faults}
    if len(matcher.seen) > _MAX_ROWS_TRIED or len(at_fault) < 2:
        return None
    for a, b in combinations(arguments, 2):
        if {a, b} <= at_fault and "return" not in (a.place.root, b.place.root):
            trial = Matcher(matcher.declaration, matcher.bindings.reads, False, False)
            swap = {a: b, b: a}
            trial.run((x.place.root, x.declared, swap.get(x, x).value) for x in arguments)
            if not trial.faults and any(fault.kind != "value" for fault in matcher.faults):
                return f"{a.place} and {b.place} each fit the other's spec. Are they swapped?"
    return None


_RULES: dict[str, tuple[Callable[[_Case], str | None], ...]] = {
    "rank": (_stray_axis, _one_hot, _missing_axis),
    "shape": (_stray_axis_in_a_run, _channels, _swapped_axes, _ragged_list, _grown_batch),
    "dtype": (_numpy_float64,),
    "value": (_byte_range, _counted_from_one, _coarse_sums),
}
