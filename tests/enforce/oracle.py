"""A deliberately naive judge: it tries every value of every name. It shares no code with ours."""

import functools
import itertools
import math
import re
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

SIZES = range(5)
GROUPS = {"": "fiub", "float": "f", "integer": "iu", "int": "i", "bool": "b"}
DTYPES = ["float32", "float16", "int32", "int8", "uint8", "bool"]
AXES = [
    "a",
    "b",
    "a",
    "b",
    "_",
    "0",
    "1",
    "2",
    "#a",
    "#b",
    "2*a",
    "a+1",
    "a+b",
    "a*b",
    "b-1",
    "a//2",
]
RUNS = ["...", "*s", "*#s"]
BOUNDS = [
    "-inf",
    "-129",
    "-128",
    "-1",
    "0",
    "0.5",
    "1",
    "a",
    "127",
    "128",
    "255",
    "256",
    "2147483647",
    "inf",
]


def is_near(total, wanted):
    """No total of the oracle's values is near enough to a whole number for rounding to matter."""
    return abs(total - wanted) < 1e-9


# Each judges one row of Python numbers.
ROW_TESTS = {
    "sorted": lambda row, a: all(x <= y for i, x in enumerate(row) for y in row[i:]),
    "unique": lambda row, a: not any(x == y for x, y in itertools.combinations(row, 2)),
    "whole": lambda row, a: all(math.isfinite(x) and x == int(x) for x in row),
    "not all 0": lambda row, a: any(x != 0 for x in row),
    "not all a": lambda row, a: any(x != a for x in row),
    "norm 1": lambda row, a: is_near(math.hypot(*row), 1),
    "norm a": lambda row, a: is_near(math.hypot(*row), a),
    "exp sums to 1": lambda row, a: is_near(sum(math.exp(min(x, 9)) for x in row), 1),
}
OTHER_CLAUSES = [
    *("whole", "sorted", "unique", "not all 0", "not all a"),
    *(f"{test} over {axis}" for test in ROW_TESTS if test != "whole" for axis in (0, -1)),
]


def rows_fit(option, array, a):
    for clause in option.others:
        test, _, axis = clause.partition(" over ")
        if axis and not array.ndim:
            return False
        if array.ndim and (axis or test == "sorted"):
            moved = np.moveaxis(array, int(axis or -1), -1)
            rows = [moved[index].tolist() for index in np.ndindex(moved.shape[:-1])]
        else:
            rows = [array.ravel().tolist()]
        if not all(ROW_TESTS[test](row, a) for row in rows):
            return False
    return True


class Option(NamedTuple):
    dtype: str
    axes: tuple
    finite: bool
    intervals: tuple
    device: str = ""
    tolerance: str = ""
    others: tuple = ()  # from OTHER_CLAUSES
    trait: str = ""  # contiguous, requires_grad or detached

    def __str__(self):
        within = " or ".join(f"{a}{low}, {high}{b}" for a, low, high, b in self.intervals)
        clauses = " finite" * self.finite + " in " * bool(within) + within
        clauses += f" within {self.tolerance}" * bool(within and self.tolerance)
        clauses += "".join(f" {clause}" for clause in self.others)
        clauses += f" {self.trait}".rstrip()
        device = f" @{self.device}" if self.device else ""
        return f"{self.dtype}[{', '.join(self.axes)}]{device}{clauses}"


@st.composite
def intervals(draw):
    low, high = sorted(
        draw(st.lists(st.sampled_from(range(len(BOUNDS))), min_size=2, max_size=2, unique=True))
    )
    return draw(st.sampled_from("[(")), BOUNDS[low], BOUNDS[high], draw(st.sampled_from("])"))


@st.composite
def options(draw):
    axes = draw(st.lists(st.sampled_from(AXES), max_size=2))
    if draw(st.integers(0, 3)) == 0:
        axes.insert(draw(st.integers(0, len(axes))), draw(st.sampled_from(RUNS)))
    dtype = draw(st.sampled_from(["", "", *GROUPS, *DTYPES]))
    clauses = draw(st.lists(intervals(), max_size=2)) if draw(st.integers(0, 2)) == 0 else ()
    finite, tolerance = draw(st.integers(0, 4)) == 0, draw(st.sampled_from(["", "", "0.5", "a"]))
    has_an_axis = any(axis not in RUNS for axis in axes)
    usable = [clause for clause in OTHER_CLAUSES if has_an_axis or "over" not in clause]
    others = [draw(st.sampled_from(usable))] if draw(st.integers(0, 2)) == 0 else []
    return Option(dtype, tuple(axes), finite, tuple(clauses), "", tolerance, tuple(others))


@st.composite
def arrays(draw, option, a, b, run):
    """An array that fits `option`, but for a slip now and then."""
    slip = lambda: draw(st.integers(0, 11)) == 0  # noqa: E731
    shape = []
    for axis in option.axes:
        if axis in RUNS:
            shape += [1 if "#" in axis and draw(st.booleans()) else size for size in run][slip() :]
        elif axis == "_" or slip():
            shape.append(draw(st.sampled_from(SIZES)))
        else:
            shape.append(max(0, eval(axis.lstrip("#"), {"a": a, "b": b})))
    shape += [1] * slip()
    dtype = draw(
        st.sampled_from([d for d in DTYPES if dtype_fits(option, d)] if not slip() else DTYPES)
    )
    kind = np.dtype(dtype).kind
    if kind == "f":
        pool = [0, 0.5, 1, -1, 2, 127, 256, math.nan, math.inf, -math.inf]
    else:
        pool = [0, 1] if kind == "b" else [0, 1, 2, np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = draw(st.lists(st.sampled_from(pool), min_size=1, max_size=2))
    return np.resize(np.array(values, dtype), shape)


@st.composite
def cases(draw):
    """Specs for two arguments and a result, and some calls. `a` and `b` come in a last argument."""
    specs = [draw(st.lists(options(), min_size=1, max_size=most)) for most in (2, 2, 1)]
    calls = []
    for _ in range(3):
        a, b = draw(st.sampled_from(SIZES)), draw(st.sampled_from(SIZES))
        run = draw(st.lists(st.sampled_from(SIZES), max_size=2))
        values = [draw(arrays(draw(st.sampled_from(spec)), a, b, run)) for spec in specs]
        calls.append((*values, np.zeros((a, b, *run), "float32")))
    return specs, calls


ANCHOR = Option("", ("a", "b", "*s"), False, ())


def dtype_fits(option, dtype):
    if option.dtype in GROUPS:
        return np.dtype(dtype).kind in GROUPS[option.dtype]
    return dtype == option.dtype


@functools.cache
def size_of(axis, a, b):
    return eval(axis.lstrip("#"), {"a": a, "b": b})


def shape_fits(option, shape, names, run, t=()):
    """`run` is what `*s` stands for, and `t` what `*t` does."""
    spelled = (map(str, t) if axis == "*t" else [axis] for axis in option.axes)
    option = option._replace(axes=tuple(itertools.chain(*spelled)))
    at = next((i for i, axis in enumerate(option.axes) if axis in RUNS), None)
    axes, shape = list(option.axes), list(shape)
    if at is not None:
        stop = len(shape) - (len(axes) - at - 1)
        if stop < at:
            return False
        mine, kind = tuple(shape[at:stop]), axes.pop(at)
        del shape[at:stop]
        stretches = len(mine) <= len(run) and all(
            m in (1, r) for m, r in zip(mine[::-1], run[::-1], strict=False)
        )
        if not {"...": True, "*s": mine == run, "*#s": stretches}[kind]:
            return False
    return len(axes) == len(shape) and all(
        axis == "_" or size == size_of(axis, **names) or (axis[0] == "#" and size == 1)
        for axis, size in zip(axes, shape, strict=True)
    )


def value_fits(option, value, names):
    if option.finite and not math.isfinite(value):
        return False

    def inside(opening, low, high, closing):
        low, high = (eval(bound, {"inf": math.inf, **names}) for bound in (low, high))
        slack = eval(option.tolerance or "0", dict(names))
        low, high = low - slack, high + slack
        exact = Fraction(value) if math.isfinite(value) else value
        return (low < exact or (low == exact and opening == "[")) and (
            exact < high or (exact == high and closing == "]")
        )

    return not option.intervals or any(inside(*interval) for interval in option.intervals)


def passes(specs, arrays):
    """Whether some value of `a`, `b` and `*s` makes every array fit one of its options."""
    runs = [run for rank in range(3) for run in itertools.product(SIZES, repeat=rank)]
    for a, b, run in itertools.product(SIZES, SIZES, runs):
        names = {"a": a, "b": b}
        if all(
            any(
                shape_fits(option, array.shape, names, run)
                and dtype_fits(option, array.dtype.name)
                and all(value_fits(option, value, names) for value in set(array.ravel().tolist()))
                and rows_fit(option, array, a)
                for option in spec
            )
            for spec, array in zip(specs[::-1], arrays[::-1], strict=True)
        ):
            return True
    return False


# Structures. A spec is an Option, None, a tuple or dict of specs, an Each, a OneOf or an If.


class Each(NamedTuple):
    item: object
    length: object = None
    deep: bool = False


class If(NamedTuple):
    condition: str  # Python, on the flags `p` and `q`
    then: object
    otherwise: object

    def taken(self, flags):
        return self.then if eval(self.condition, dict(flags)) else self.otherwise

    def __str__(self):
        return f"({self.then}) if {self.condition} else {self.otherwise}"


class OneOf(NamedTuple):
    options: tuple


class Tensor(NamedTuple):
    """A tensor of any framework, in which every element is `value`."""

    shape: tuple
    dtype: str
    device: str
    value: int
    has_gaps: bool = False  # between its elements in memory
    is_tracked: bool = False  # by autograd


class Context(NamedTuple):
    """The arguments that flags are read from, and the shape of the one that binds `*t`."""

    p: object = None
    q: object = None
    t: tuple = ()


class World(NamedTuple):
    """One guess at what the names mean, with what the argument `like` is."""

    names: dict
    run: tuple
    shared_device: object  # under device="same"
    like: Tensor
    context: Context


def device_fits(option, tensor, world):
    if option.device == "like":
        return tensor.device == world.like.device
    if option.device:
        return tensor.device == "meta" or tensor.device.startswith(option.device)
    is_cpu_scalar = tensor.shape == () and tensor.device == "cpu:0"
    return is_cpu_scalar or world.shared_device in (None, tensor.device)


def tensor_fits(option, tensor, world):
    if option.dtype == "like.dtype":
        option = option._replace(dtype=world.like.dtype)
    has_values = tensor.device != "meta" and 0 not in tensor.shape
    traits = {"": True, "contiguous": not tensor.has_gaps, "requires_grad": tensor.is_tracked}
    traits["detached"] = not tensor.is_tracked
    return (
        dtype_fits(option, tensor.dtype)
        and device_fits(option, tensor, world)
        and shape_fits(option, tensor.shape, world.names, world.run, world.context.t)
        and traits[option.trait]
        and (not has_values or value_fits(option, tensor.value, world.names))
    )


def leaves_in(value):
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value or ()
    return [leaf for part in parts for leaf in leaves_in(part)]


def fits(spec, value, world):
    if isinstance(spec, If):
        return fits(spec.taken(world.context._asdict()), value, world)
    if isinstance(spec, Each) and spec.deep:
        return fits(spec._replace(deep=False), leaves_in(value), world)
    if isinstance(spec, OneOf):
        return any(fits(option, value, world) for option in spec.options)
    if isinstance(spec, Option):
        return isinstance(value, Tensor) and tensor_fits(spec, value, world)
    if spec is None or value is None or isinstance(value, Tensor):
        return spec is None and value is None
    if isinstance(spec, Each):
        items = list(value.values() if isinstance(value, dict) else value)
        right_length = spec.length is None or len(items) == world.names.get(
            spec.length, spec.length
        )
        return right_length and all(fits(spec.item, item, world) for item in items)
    if isinstance(spec, dict):
        return isinstance(value, dict) and all(fits(spec[k], value.get(k), world) for k in spec)
    return (
        isinstance(value, list)
        and len(value) == len(spec)
        and all(fits(part, item, world) for part, item in zip(spec, value, strict=True))
    )


def structures_pass(specs, values, like, context, shared_devices):
    """Whether some meaning of the names, and one of `shared_devices`, makes every value fit."""
    text, shapes = repr(specs), [leaf.shape for leaf in leaves_in(values)]
    met = {1, *(size for shape in shapes for size in shape)}
    sizes = range(max(3, *met) + 1)
    a_sizes, b_sizes = (sizes if re.search(rf"\b{name}\b", text) else [0] for name in "ab")
    ranks = range(max(map(len, shapes), default=0) + 1 if re.search(r"\bs\b", text) else 1)
    runs = [run for rank in ranks for run in itertools.product(met, repeat=rank)]
    return any(
        all(fits(spec, value, world) for spec, value in zip(specs, values, strict=True))
        for a, b, run, device in itertools.product(a_sizes, b_sizes, runs, shared_devices)
        for world in [World({"a": a, "b": b}, run, device, like, context)]
    )


def rows_agree(values):
    """Whether one length for each row suits all: each value is its kind and its rows' lengths."""
    counts = {len(lengths) for kind, lengths in values if kind == "ragged"}
    counts |= {len(lengths) for kind, lengths in values if kind == "list" and counts}
    sizes = {lengths[0] for kind, lengths in values if kind == "dense"}
    by_row = itertools.zip_longest(*(lengths for kind, lengths in values if kind != "dense"))
    is_uneven = any(len({*row, *sizes} - {None}) > 1 for row in by_row)
    return len(counts) < 2 and len(sizes) < 2 and not is_uneven
