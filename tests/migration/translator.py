"""From the strings of one `@check_shapes` to the keywords of a `tc.contract` that says the same."""

import collections
import itertools

from check_shapes import argument_ref as refs
from check_shapes import bool_specs
from check_shapes.error_contexts import ArgumentContext
from check_shapes.parser import parse_function_spec

import tensor_contracts as tc

EVERY = "every item"


def parse(texts):
    """The specs of check_shapes's own parser, without the notes."""
    return parse_function_spec(texts, ArgumentContext("specs")).arguments


def translate(specs):
    """The keywords for `tc.contract`. A value that is `None` passes, as with check_shapes."""
    uses = collections.Counter(d.variable_name for spec in specs for d in spec.tensor.shape.dims)
    tree = {}
    for spec in specs:
        level = tree
        *above, last = steps_of(spec.argument_ref)
        for step in above:
            level = level.setdefault(step, {})
        level.setdefault(last, []).append((_shape(spec.tensor.shape.dims, uses), spec.condition))
    return {"returns" if name == "return" else name: _spec(part) for name, part in tree.items()}


def steps_of(ref):
    """The argument's name, and then an attribute, an index or `EVERY` for each step into it."""
    if isinstance(ref, refs.RootArgumentRef):
        return [ref.argument_name]
    if isinstance(ref, refs.AttributeArgumentRef):
        return [*steps_of(ref.source), ref.attribute_name]
    if isinstance(ref, refs.IndexArgumentRef):
        return [*steps_of(ref.source), ref.index]
    if isinstance(ref, (refs.AllElementsRef, refs.ValuesRef)):
        return [*steps_of(ref.source), EVERY]
    raise tc.SpecError(f"A contract cannot reach {ref!r}.")


def flags_of(condition):
    """The argument and the test of each flag in a condition."""
    if isinstance(condition, bool_specs.ParsedArgumentRefBoolSpec):
        is_truth = condition.bool_test is bool_specs.BoolTest.BOOL
        return [(repr(condition.argument_ref), "truth" if is_truth else "absence")]
    parts = [getattr(condition, side, None) for side in ("left", "right")]
    return [flag for part in parts if part is not None for flag in flags_of(part)]


def holds(condition, flags):
    """Whether a condition is true, where `flags` has the answer to each test of `flags_of`."""
    if condition is None:
        return True
    if isinstance(condition, bool_specs.ParsedArgumentRefBoolSpec):
        is_turned = condition.bool_test is bool_specs.BoolTest.IS_NOT_NONE
        return flags[flags_of(condition)[0]] != is_turned
    if isinstance(condition, bool_specs.ParsedNotBoolSpec):
        return not holds(condition.right, flags)
    join = all if isinstance(condition, bool_specs.ParsedAndBoolSpec) else any
    return join(holds(side, flags) for side in (condition.left, condition.right))


def _spec(part):
    if isinstance(part, list):
        return tc.Spec(_chain(part)) | None
    if EVERY in part:
        return tc.Each(_spec(part[EVERY])) | None
    if all(
        isinstance(key, int) for key in part
    ):  # the last index that is named is taken for the end
        return tc.Spec([_spec(part[i]) if i in part else ... for i in range(max(part) + 1)]) | None
    return tc.Spec({key: _spec(inner) for key, inner in part.items()}) | None


def _chain(cases):
    """`a if x else b`, from all the shapes that one value is given, each with its condition."""
    flags = list(dict.fromkeys(flag for _, condition in cases for flag in flags_of(condition)))
    applying = [
        sum(holds(condition, dict(zip(flags, truths, strict=True))) for _, condition in cases)
        for truths in itertools.product([False, True], repeat=len(flags))
    ]
    if max(applying) > 1:
        raise tc.SpecError("Several shapes apply to one value at once.")
    *others, (last, _) = cases if min(applying) else [*cases, ("...", None)]
    return "".join(f"{shape} if {condition!r} else " for shape, condition in others) + last


def _shape(dims, uses):
    """Leading axes that broadcast may be missing too, so each shorter shape is an alternative."""
    axes = [_axis(dim, uses) for dim in dims]
    leading = list(itertools.takewhile(lambda dim: dim.broadcastable, dims))
    starts = [0, *(i + 1 for i, dim in enumerate(leading) if not dim.variable_rank)]
    return " | ".join(f"[{', '.join(_without_repeats(axes[start:]))}]" for start in starts)


def _axis(dim, uses):
    if dim.variable_rank and (dim.variable_name is None or uses[dim.variable_name] == 1):
        return "..."  # a name that is used once says nothing
    size = dim.variable_name if dim.constant is None else dim.constant
    return "_" if size is None else f"{'*' * dim.variable_rank}{'#' * dim.broadcastable}{size}"


def _without_repeats(axes):
    return [b for a, b in itertools.pairwise(["", *axes]) if not a == b == "..."]
