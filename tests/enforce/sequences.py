"""Random contracts, each with a sequence of calls that mostly pass and differ only a little.

A warm contract can go wrong only on a call that is laid out like an earlier one that passed.
"""

import functools
import operator
import random
from typing import NamedTuple

import numpy as np

import tensor_contracts as tc
from tensor_contracts.enforce.value_checker import Checker
from tensor_contracts.spec.structures import written
from tests.enforce import oracle
from tests.enforce.oracle import Context, Each, If, OneOf, Option, Tensor

DTYPES = ["float32", "float16", "int32", "int8"]
AXES = ["a", "b", "#a", "#a", "#b", "_", "2", "2*a", "b+1"]
# The oracle does not know `?n`, nor that a condition on an unbound name is passed over.
BEYOND_THE_ORACLE = ["a+b", "a//2", "a*b"]
CONDITIONS = ["p", "not p", "p and q", "p or q is None", "not (p or q)", "q is not None"]
CALLS = 8


class Case(NamedTuple):
    specs: tuple  # of x, y and the result
    device: object
    require: list
    calls: list  # of the values of x, y, the result and `like`, and a Context
    oracle_applies: bool


class Maker:
    def __init__(self, seed, devices, traits=(), has_like=True):
        self.has_like = has_like  # and the arguments of a Context
        self.random, self.devices = random.Random(seed), devices
        self.pick = self.random.choice
        self.oracle_applies = self.chance(0.6)
        self.has_devices = len(devices) > 1 and self.chance(0.6)
        self.traits = traits if self.chance(0.4) else ()
        self.depth = self.pick([0, 0, 1, 1, 2])

    def chance(self, probability):
        return self.random.random() < probability

    def option(self, in_each):
        words = AXES if self.oracle_applies else AXES + BEYOND_THE_ORACLE + ["?n"] * 3 * in_each
        axes = [self.pick(words) for _ in range(self.pick([0, 1, 1, 1, 2]))]
        if self.chance(0.25):
            axes.insert(self.random.randint(0, len(axes)), self.pick(oracle.RUNS))
        if self.has_like and self.chance(0.15):
            axes.insert(self.random.randint(0, len(axes)), "*t")
        dtype = self.pick(
            ["", "", "", "float", "int", "int32", "float32", *["like.dtype"] * self.has_like]
        )
        high = "1" if self.oracle_applies else self.pick(["1", "a"])
        intervals = (("[", "0", high, "]"),) if self.chance(0.15) else ()
        named = [*["like"] * 2 * self.has_like, "cpu", self.devices[-1]]
        device = self.pick(named) if self.has_devices and self.chance(0.3) else ""
        trait = self.pick(self.traits) if self.traits and self.chance(0.4) else ""
        dtype = "float" if trait == "requires_grad" else dtype
        return Option(dtype, tuple(axes), False, intervals, device, trait=trait)

    def conditional(self, in_each):
        """A tensor's spec, which may depend on the flags."""
        if not (self.has_like and self.chance(0.2)):
            return self.option(in_each)
        then, otherwise = self.conditional(in_each), self.conditional(in_each)
        return If(self.pick(CONDITIONS), then, None if self.chance(0.2) else otherwise)

    def spec(self, depth, in_each=False):
        if self.chance(0.3):
            options = [self.plain_spec(self.pick([0, depth]), in_each) for _ in range(2)]
            return OneOf((*options, None) if self.chance(0.3) else tuple(options))
        return self.plain_spec(depth, in_each)

    def plain_spec(self, depth, in_each):
        kind = self.pick(["tensor", "each", "each", "tuple", "dict"]) if depth else "tensor"
        if kind == "tensor":
            return self.conditional(in_each)
        if kind == "each" and self.chance(0.25):
            return Each(self.conditional(True), self.pick([None, None, "a"]), deep=True)
        if kind == "each":
            return Each(self.spec(depth - 1, True), self.pick([None, None, "a", 2]))
        parts = [self.spec(depth - 1, in_each) for _ in range(self.pick([1, 2]))]
        return tuple(parts) if kind == "tuple" else dict(zip("pq", parts, strict=False))

    def value(self, spec, world, layout):
        """A value that fits, but for a slip now and then. `layout` chooses its structure."""
        if isinstance(spec, OneOf):
            return self.value(layout.choice(spec.options), world, layout)
        if isinstance(spec, If):
            flags = {"p": self.chance(0.5), "q": None} if self.slip() else world.context._asdict()
            return self.value(spec.taken(flags), world, layout)
        if isinstance(spec, Option):
            return self.tensor(spec, world, layout)
        if isinstance(spec, Each):
            length = world.names.get(spec.length, spec.length)
            length = self.pick([0, 1, 2, 2, 3]) if length is None or self.slip() else length
            seed = layout.random()
            items = [self.value(spec.item, world, random.Random(seed)) for _ in range(length)]
            if spec.deep and self.chance(0.6):
                items = [{"p": items[:1]}, None, *items[1:]]
            return items if layout.random() < 0.7 else dict(zip("pqr", items, strict=False))
        if isinstance(spec, dict):
            fields = {key: self.value(part, world, layout) for key, part in spec.items()}
            return {key: item for key, item in fields.items() if not self.slip()}
        return spec and [self.value(part, world, layout) for part in spec] + [None] * self.slip()

    def slip(self):
        return self.chance(0.04)

    def tensor(self, option, world, layout):
        shape = []
        for axis in option.axes:
            if axis == "...":
                shape += [2] * self.pick([0, 1, 1, 2])
            elif axis == "*t":
                shape += world.context.t[self.slip() :]
            elif axis in oracle.RUNS:
                shape += [1 if "#" in axis and self.chance(0.4) else n for n in world.run]
            elif axis == "_" or self.slip() or self.slip():
                shape.append(self.pick([1, 2, 3]))
            elif axis[0] == "#" and self.chance(0.4):
                shape.append(1)
            else:
                shape.append(eval(axis.lstrip("#?"), {**world.names, "n": 2}))
        if option.dtype == "like.dtype":
            option = option._replace(dtype=world.like.dtype)
        fitting = [dtype for dtype in DTYPES if self.slip() or oracle.dtype_fits(option, dtype)]
        usual = layout.choice(DTYPES)
        dtype = usual if usual in fitting and self.chance(0.7) else self.pick(fitting)
        device = self.pick(self.devices) if self.has_devices and self.chance(0.15) else None
        value = self.pick([0, 1, 1, 1, 1, 2])
        is_long = bool(self.traits and shape) and shape[-1] > 1 and 0 not in shape
        has_gaps = is_long and self.chance(0.15)
        can_be_tracked = "requires_grad" in self.traits and "float" in dtype
        is_tracked = can_be_tracked and self.chance(
            0.85 if option.trait == "requires_grad" else 0.15
        )
        return Tensor(tuple(shape), dtype, device or world.like.device, value, has_gaps, is_tracked)

    def case(self):
        specs = tuple(self.spec(self.depth) for _ in range(3))
        device = "same" if self.has_devices and self.chance(0.6) else None
        require = (
            [] if self.oracle_applies or self.chance(0.6) else [self.pick(["a > 1", "a >= b"])]
        )
        layouts, rank, calls = [self.random.random() for _ in range(2)], self.pick([0, 1, 2]), []
        for _ in range(CALLS):
            names = {name: self.pick([0, 1, 1, 2, 2, 2, 3, 3]) for name in "ab"}
            run = tuple(self.pick([1, 2, 3]) for _ in range(rank))
            at = self.pick(self.devices[:1] * 2 + self.devices) if self.has_devices else "cpu:0"
            like = Tensor((1,), self.pick(DTYPES[:1] * 4 + DTYPES), at, 0)
            t = tuple(self.pick([1, 2]) for _ in range(self.pick([rank, rank, 1]) % 2))
            context = Context(self.chance(0.7), self.pick([None, 0, 1, 1]), t)
            world = oracle.World(names, run, None, like, context)
            layout = random.Random(layouts[self.chance(0.25)])
            calls.append((*(self.value(spec, world, layout) for spec in specs), like, context))
        return Case(specs, device, require, calls, self.oracle_applies)


def as_spec(spec):
    if isinstance(spec, OneOf):
        return functools.reduce(operator.or_, (tc.Spec(as_spec(one)) for one in spec.options))
    if isinstance(spec, Each):
        return tc.Each(as_spec(spec.item), spec.length, deep=spec.deep)
    if isinstance(spec, (Option, If)):
        return str(spec)
    if isinstance(spec, dict):
        return {key: as_spec(part) for key, part in spec.items()}
    return spec and tuple(map(as_spec, spec))


def build(value, place):
    """The real value. `place(array, device)` makes a framework's tensor."""
    if isinstance(value, Tensor):
        shape = (*value.shape[:-1], 2 * value.shape[-1]) if value.has_gaps else value.shape
        tensor = place(np.full(shape, value.value, value.dtype), value.device)
        tensor = tensor[..., ::2] if value.has_gaps else tensor
        return tensor.requires_grad_() if value.is_tracked else tensor
    if isinstance(value, dict):
        return {key: build(item, place) for key, item in value.items()}
    return None if value is None else [build(item, place) for item in value]


def contracted(case, ran):
    def body(x, y, result, like, p, q, t):
        ran.append(True)
        for argument in (x, y):  # what was checked before the body still counts after it
            if isinstance(argument, (list, dict)):
                argument.clear()
        return result

    x, y, returns = map(as_spec, case.specs)
    t = "[*t] @cpu"
    return tc.contract(x, y, t=t, returns=returns, device=case.device, require=case.require)(body)


def outcome(function, ran, call, place):
    """Whether the call passed, and whether the body ran."""
    ran.clear()
    try:
        function(*(build(value, place) for value in call[:4]), *call[4][:2], np.ones(call[4].t))
    except tc.ContractError:
        return False, bool(ran)
    return True, bool(ran)


def check_calls(seed, devices, place, traits=()):
    """A contract that has seen earlier calls, a new one and the oracle give one verdict."""
    case, ran = Maker(seed, devices, traits).case(), []
    try:
        warm = contracted(case, ran)
    except tc.SpecError:  # such as a name that nothing binds
        return
    # The matcher keeps the first alternative that fits the arguments, whatever the result is.
    may_choose_badly = "OneOf" in repr(case.specs[:2])
    shared = devices if case.device else [None]
    colds = [outcome(contracted(case, ran), ran, call, place) for call in case.calls]
    for call, cold in zip(case.calls * 2, colds * 2, strict=True):
        assert outcome(warm, ran, call, place) == cold, f"seed {seed}: {call} under {case[:3]}"
    for call, (passed, body_ran) in zip(case.calls[:3], colds, strict=False):
        where = f"seed {seed}: {call} under {case[:3]}"
        if case.oracle_applies:
            arguments_pass = oracle.structures_pass(case.specs[:2], call[:2], *call[3:], shared)
            assert body_ran == arguments_pass, where
            if body_ran and (passed or not may_choose_badly):
                whole_passes = oracle.structures_pass(case.specs, call[:3], *call[3:], shared)
                assert passed == whole_passes, where


def check_sizes(seed, devices, place):
    """What `Dims` and an audit are told of sizes is the same from the fast path and the matcher."""
    case = Maker(seed, devices, has_like=False).case()
    try:
        checker = Checker(written(as_spec(case.specs)))
    except tc.SpecError:
        return
    for call in case.calls * 2:
        value = build(list(call[:3]), place)
        fast = checker.fast(value, {}, checker.schedule)
        try:
            _, bound = checker.judge(value, {}, "value", str)
        except tc.ContractError:
            bound = None
        assert fast in (None, bound), f"seed {seed}: {call} under {case.specs}"


def on_numpy(array, device):
    return array


def on_torch(array, device):
    import torch

    return torch.as_tensor(array).to(device.removesuffix(":0"))


def on_jax(array, device):
    import jax

    return jax.device_put(array, jax.devices("cpu")[int(device[-1])])
