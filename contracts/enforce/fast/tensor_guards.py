"""Planning the guards of one tensor: its shape, device and dtype."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensor_contracts.backends.protocols.tensors import CPU, Facts, FastAccess
from tensor_contracts.backends.registry import backend_of, describe
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.fast import guard_functions
from tensor_contracts.enforce.fast.plan import (
    Call,
    Expression,
    Name,
    NoFastPath,
    Not,
    Operation,
    RequireDtype,
    either,
    equal,
)
from tensor_contracts.enforce.fast.plan_builder import PlanBuilder, along
from tensor_contracts.enforce.fast.size_guards import SizePlanner
from tensor_contracts.enforce.match.places import Place
from tensor_contracts.enforce.match.tensor_matcher import device_asked
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.nodes import TensorSpec
from tensor_contracts.spec.sizes import Read


class Reference(NamedTuple):
    """A value whose dtype or device a tensor must share, and what it was in the example."""

    name: Name
    example: Any


class _Tensor(NamedTuple):
    """The name that will hold a tensor, the facts of its example, and how it is read."""

    name: Name
    facts: Facts
    access: FastAccess


class TensorPlanner:
    """Plans each tensor. It remembers what it has read of references, so as to read that once."""

    def __init__(self, declaration: Declaration, builder: PlanBuilder, sizes: SizePlanner) -> None:
        self._declaration, self._builder, self._sizes = declaration, builder, sizes
        self._constants = builder.constants
        self.references: dict[Read, Reference] = {}
        self.first_on_a_device: Reference | None = None  # under device="same"
        self._on_cpu: set[Name] = set()
        self._devices: dict[Expression, Name] = {}
        self._weights: dict[Expression, Name] = {}

    def for_result(self, builder: PlanBuilder, sizes: SizePlanner) -> TensorPlanner:
        """A planner for the result. It reads weights anew, as the body may have moved a module."""
        planner = TensorPlanner(self._declaration, builder, sizes)
        planner.references, planner.first_on_a_device = self.references, self.first_on_a_device
        planner._on_cpu, planner._devices = set(self._on_cpu), dict(self._devices)
        return planner

    @contextlib.contextmanager
    def in_loop(self) -> Iterator[None]:
        """Forget afterwards what is read inside this block, since a loop may not run at all."""
        before = set(self._on_cpu), dict(self._devices), dict(self._weights)
        yield
        self._on_cpu, self._devices, self._weights = before

    def add(self, spec: TensorSpec, name: Name, example: Any, place: Place) -> None:
        """Plan `spec` for the tensor in `name`, which has the type of `example`."""
        access, facts = backend_of(example).fast_access(example), describe(example)
        if access is None or facts is None or facts.shape is None:
            raise NoFastPath
        if access.recording is not None:
            self._builder.require_not_recording(access.recording)
        tensor = _Tensor(name, facts, access)
        if facts.framework != "python":
            self._sizes.add_shape(spec, along(access.shape, name), len(facts.shape), place)
            self._device(spec, tensor)
        elif spec.axes:
            self._sizes.add_axes(spec, (), place)
        if spec.dtypes is not None:
            if not spec.dtypes.like or facts.dtype in spec.dtypes.names:
                self._named_dtype(spec, tensor)
            else:
                self._same_dtype(tensor, self.references[spec.dtypes.like[0]])
        for word in spec.properties:
            self._property(word, tensor)
        self._sizes.add_clauses(self._declaration, spec, name, facts, place)

    def _property(self, word: str, tensor: _Tensor) -> None:
        name, facts, access = tensor
        if not facts.backend.has_property(facts.value, word):
            raise NoFastPath
        path = access.contiguous if word == "contiguous" else access.requires_grad
        if path is None:
            return
        test = along(path, name)
        if word == "requires_grad" and access.records_gradients is not None:
            test = either(test, Not(Call(self._constants.add(access.records_gradients))))
        if word == "detached" and access.hides_gradients is not None:
            test = either(test, Call(self._constants.add(access.hides_gradients), (name,)))
        self._builder.require(Not(test) if word == "detached" else test)

    def _named_dtype(self, spec: TensorSpec, tensor: _Tensor) -> None:
        """Accept the dtypes that the matcher has passed for this spec and this type of tensor."""
        name, facts, access = tensor
        if access.dtype is None:
            return
        dtype, key = access.dtype.read(facts.value), (spec.dtypes, type(facts.value))
        passed = self._constants.add(set(), ("passed", key))
        self._constants.value_of(passed).add(dtype)
        first = self._constants.add(dtype, key)
        self._builder.add(RequireDtype(along(access.dtype, name), first, passed))

    def _same_dtype(self, tensor: _Tensor, reference: Reference) -> None:
        if reference.example is None:
            return
        name, facts, access = tensor
        thorough = self._constants.call(guard_functions.has_dtype_of, name, reference.name)
        peer = self._peer(reference, facts, "dtype")
        if peer is None or access.dtype is None:
            self._builder.require(False if self._declaration.sample else thorough)
        else:
            quick = Operation("is", (along(access.dtype, name), along(access.dtype, peer)))
            self._builder.require(either(quick, thorough))

    def _device(self, spec: TensorSpec, tensor: _Tensor) -> None:
        wanted = device_asked(self._declaration, spec, tensor.facts)
        if isinstance(wanted, NamedDevice):
            self._named_device(tensor, wanted)
        elif isinstance(wanted, Read):
            self._same_device(tensor, self.references[wanted])
        elif wanted is not None:
            if self.first_on_a_device is None:
                if self._builder.in_loop:
                    raise NoFastPath
                self.first_on_a_device = Reference(tensor.name, tensor.facts.value)
            self._same_device(tensor, self.first_on_a_device)
        elif self._declaration.device is not None:
            self._cpu_scalar(spec, tensor)

    def _cpu_scalar(self, spec: TensorSpec, tensor: _Tensor) -> None:
        """The example is a scalar on the CPU, to which the contract's device does not apply."""
        name, _, access = tensor
        if not spec.axes and access.device is None:
            return
        if not spec.axes and access.on_cpu is not None:
            self._builder.require(along(access.on_cpu, name))
        else:
            self._builder.require(self._constants.call(guard_functions.is_cpu_scalar, name))

    def _named_device(self, tensor: _Tensor, wanted: NamedDevice) -> None:
        name, facts, access = tensor
        if not guard_functions.is_on(facts.value, wanted):
            raise NoFastPath
        if access.device is None:
            if facts.device != CPU:
                raise NoFastPath
        elif facts.device == CPU and access.on_cpu is not None:
            self._builder.require(along(access.on_cpu, name))
        else:
            literal = self._constants.literal
            quick = equal(along(access.device, name), literal(access.device.read(facts.value)))
            thorough = self._constants.call(guard_functions.is_on, name, literal(wanted))
            self._builder.require(either(quick, thorough))

    def _same_device(self, tensor: _Tensor, reference: Reference) -> None:
        name, facts, access = tensor
        if reference.example is None or reference.name == name:
            return
        require, peer = self._builder.require, self._peer(reference, facts, "device")
        if peer is None:
            require(self._constants.call(guard_functions.is_beside, name, reference.name))
        elif facts.device == CPU and access.on_cpu is not None:
            if peer not in self._on_cpu:
                self._on_cpu.add(peer)
                require(along(access.on_cpu, peer))
            require(along(access.on_cpu, name))
        elif access.device is not None:
            device = self._assign_once(along(access.device, peer), self._devices)
            require(equal(along(access.device, name), device))

    def _peer(self, reference: Reference, facts: Facts, use: str) -> Name | None:
        """A tensor of the same framework as `facts` that stands for `reference`, if there is one.

        That is the reference itself, or a weight of it if it is a module.
        """
        backend, example = facts.backend, reference.example
        if backend_of(example) is not backend:
            return None
        if backend.fast_access(example) is not None:
            return reference.name
        reader = backend.anchor_reader(example, use)
        if reader is None:
            return None
        return self._assign_once(self._constants.call(reader, reference.name), self._weights)

    def _assign_once(self, value: Expression, assigned: dict[Expression, Name]) -> Name:
        if value not in assigned:
            assigned[value] = self._builder.assign(value)
        return assigned[value]
