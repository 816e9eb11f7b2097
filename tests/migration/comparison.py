"""Calls that mostly fit some specs of check_shapes, and the verdicts of both libraries on them."""

import types

import numpy as np
from check_shapes import check_shapes
from check_shapes.exceptions import ShapeMismatchError

import tensor_contracts as tc
from tests.migration import translator


def stub(parameters):
    """A function with these parameters and one more, `_result`, which it returns."""
    scope = {}
    assert all(map(str.isidentifier, parameters))
    exec(f"def stub({', '.join([*parameters, '_result'])}): return _result", scope)
    return scope["stub"]


def verdicts(texts, parameters, random, count):
    """For each of `count` calls: its arguments, and whether it passes theirs and ours."""
    specs, function = translator.parse(texts), stub(parameters)
    theirs = check_shapes(*texts)(function)
    ours = tc.contract(**translator.translate(specs))(function)
    for _ in range(count):
        call = dict.fromkeys(parameters) | _call(specs, random)
        call["_result"] = call.pop("return", None)
        # A shape that is too short for its broadcast axes can trip an assert in check_shapes.
        refusals = (ShapeMismatchError, AssertionError)
        yield call, _passes(theirs, call, refusals), _passes(ours, call, tc.ContractError)


def _passes(function, call, failure):
    try:
        function(**call)
    except failure:
        return False
    return True


def _call(specs, random):
    names = {}
    flags = {f: random.random() < 0.5 for s in specs for f in translator.flags_of(s.condition)}
    slipping = random.choice([None, None, *range(3)]) is not None and random.choice(specs)
    tree = {}
    for spec in specs:
        *above, last = translator.steps_of(spec.argument_ref)
        level = tree
        for step in above:
            level = level.setdefault(step, {})
        if last not in level or translator.holds(spec.condition, flags):
            shape = _shape(spec.tensor.shape.dims, names, random)
            is_at_fault = slipping and spec.argument_ref == slipping.argument_ref
            level[last] = np.zeros(_slip(shape, random) if is_at_fault else shape)
    call = {name: _value(part, name, specs) for name, part in tree.items()}
    for (name, test), answer in flags.items():
        call[name] = answer if test == "truth" else None if answer else call.get(name, 1)
    return call


def _shape(dims, names, random):
    shape, may_be_missing = [], True
    for dim in dims:
        sizes = [
            random.randint(1, 4) for _ in range(random.randint(0, 2) if dim.variable_rank else 1)
        ]
        if dim.variable_name is not None:
            sizes = names.setdefault(dim.variable_name, sizes)
        sizes = sizes if dim.constant is None else [dim.constant]
        may_be_missing = may_be_missing and dim.broadcastable and not shape
        if dim.broadcastable:
            sizes = [1 if random.random() < 0.3 else size for size in sizes]
        shape += sizes[may_be_missing and random.random() < 0.3 :]
    return shape


def _slip(shape, random):
    """`shape` with one axis added, dropped or given another size."""
    at = random.randint(0, len(shape))
    new = [random.randint(1, 5)] * (random.random() < 0.75)
    return [*shape[:at], *new, *shape[at + (random.random() < 0.7) :]]


def _value(part, root, specs):
    if not isinstance(part, dict):
        return part
    parts = {key: _value(inner, root, specs) for key, inner in part.items()}
    if translator.EVERY in parts:
        items = [parts[translator.EVERY]] * 2
        is_mapping = any(repr(spec.argument_ref) == f"{root}.values()" for spec in specs)
        return dict(enumerate(items)) if is_mapping else items
    if all(isinstance(key, int) for key in parts):
        return tuple(map(parts.get, range(max(parts) + 1)))
    return types.SimpleNamespace(**parts)
