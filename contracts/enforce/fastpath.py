"""Straight-line source that says "surely fine" of values laid out like an example that passed.

The example fixes the types, the ranks and the alternatives; the source tests that they are so,
and raises at the first doubt. Its comparisons of sizes are the matcher's own: `Bindings` runs on
variables in place of numbers. No text of a spec enters the source, other than checked names of
attributes. Everything else is reached as a constant.
"""

from __future__ import annotations

import builtins
import copy
import keyword
from collections.abc import Hashable, Mapping
from typing import Any

from tensor_contracts.backends.lookup import backend_of, describe
from tensor_contracts.backends.protocol import CPU, Backend, Facts, FastAccess
from tensor_contracts.backends.unknown import OPERATORS, Unknown, evaluate
from tensor_contracts.enforce import containers, screening
from tensor_contracts.enforce.bindings import Binding, Bindings, Claim
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.matcher import FITS, closeness
from tensor_contracts.enforce.places import Place, Seen
from tensor_contracts.enforce.reads import follow
from tensor_contracts.enforce.tensors import claims_on, device_asked
from tensor_contracts.spec import nodes
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.nodes import Axis, Node, TensorSpec
from tensor_contracts.spec.sizes import Read
from tensor_contracts.spec.values import Clause

_SOURCE = Backend()
_AS_SOURCE = {
    **{op: f"({{}} {op} {{}})".format for op in OPERATORS},
    "quotient": "({} // {})".format,
    "min": "_tc.min({}, {})".format,
    "max": "_tc.max({}, {})".format,
    "where": "({1} if {0} else {2})".format,
}
MISS = "raise _tc.Miss"


class NoFastPath(Exception):
    """Values laid out like this example are left to the matcher."""


class Constants:
    """What generated source reaches as `_tc.name`. It lives as attributes of `holder`."""

    def __init__(self, holder: Any) -> None:
        self._holder, self._names = holder, dict[Hashable, str]()
        # A parameter or a global of the user's may hide any of these.
        for name in ("type", "len", "min", "max", "enumerate", "getattr", "Exception"):
            setattr(holder, name, getattr(builtins, name))
        holder.Miss = NoFastPath

    def name(self, value: Any, key: Hashable = None) -> str:
        """The source for `value`; or for the value first given under `key`."""
        key = id(value) if key is None else key
        if key not in self._names:
            self._names[key] = f"k{len(self._names)}"
            setattr(self._holder, self._names[key], value)
        return f"_tc.{self._names[key]}"

    def kept(self, value: Any, key: Hashable) -> Any:
        return getattr(self._holder, self.name(value, key).removeprefix("_tc."))


class Emitter:
    """Writes the checks of one phase into `gate`, which cannot raise, and `lines`, which may."""

    def __init__(self, declaration: Declaration, constants: Constants) -> None:
        self.declaration, self.constants = declaration, constants
        self.bindings = Bindings({})
        self.gate: list[str] = []
        self.lines: list[str] = []
        self.recording: dict[str, None] = {}
        self.has_tests = self.has_items = False
        self._requirements = declaration.requirements[:]
        self._clauses: list[tuple[str, Facts, Place, Clause]] = []
        self._sources: dict[Read, tuple[str, Any]] = {}
        self._types: dict[str, type] = {}
        self._same_device: tuple[str, Any] | None = None
        self._devices: dict[str, str] = {}
        self._count, self._indent = 0, ""

    def next_phase(self) -> Emitter:
        """An emitter for the result, which knows the variables of this one."""
        other = copy.copy(self)
        other.bindings = Bindings(self.bindings.reads)
        other.bindings.sizes, other.bindings.pending = (
            dict(self.bindings.sizes),
            self.bindings.pending[:],
        )
        other._requirements, other._types, other._devices = (
            self._requirements[:],
            dict(self._types),
            dict(self._devices),
        )
        other.gate, other.lines, other.has_tests = [], [], False
        other.recording = dict(self.recording)
        return other

    def emit(self, values: list[tuple[str, Node, str, Any]], last: bool) -> None:
        """Check each name, node, variable and example. Loops come last, when names are bound."""
        looping = lambda value: any(isinstance(n, nodes.Every) for n in nodes.descendants(value[1]))  # noqa: E731
        for name, node, variable, example in sorted(values, key=looping):
            self._walk(node, variable, example, Place(name))
        self._settle()
        unsure = self.bindings.uncertain and (self._requirements or self._unsolved())
        if self._clauses or (last and unsure):
            raise NoFastPath

    def _unsolved(self) -> bool:
        return any(not isinstance(claim.axis.size, str) for claim in self.bindings.pending)

    def read(self, read: Read, variable: str, example: Any) -> None:
        """Read from the argument in `variable`, before anything else."""
        for kind, key in read.steps:
            if example is None:
                break
            example = follow(example, (kind, key))
            if kind == "attribute":
                variable = self._attribute(variable, str(key))
            else:
                variable = (
                    f"_tc.len({variable})" if kind == "len" else f"{variable}[{self._literal(key)}]"
                )
        variable = self.assign(variable)
        if example is None or read.use in ("dtype", "device"):
            self._pin(variable, example)
            self._sources[read] = variable, example
            self.bindings.reads[read] = None
        else:
            self.bindings.reads[read] = self._number(variable, example, read.use == "sizes")

    def give(self, name: str, source: str, example: Any) -> None:
        """Bind `name` to a size that the caller passes."""
        size = self._number(self.assign(source), example, isinstance(example, (tuple, list)))
        self.bindings.sizes[name] = Binding(size, "")

    def _number(self, variable: str, example: Any, many: bool) -> Any:
        if many and isinstance(example, (tuple, list)):
            parts = [self._variable() for _ in example]
            self._line(f"[{', '.join(parts)}] = {variable}")
            return tuple(
                self._number(part, x, False) for part, x in zip(parts, example, strict=True)
            )
        if many or type(example) not in (int, float):
            raise NoFastPath
        self._pin(variable, example)
        return Unknown(_SOURCE, "size", variable)

    def source(self, size: Any) -> str:
        """The source of a size, a condition or a tuple of sizes."""
        if isinstance(size, tuple):
            return f"({''.join(self.source(one) + ', ' for one in size)})"
        if not isinstance(size, Unknown):
            return self._literal(size)
        operators = {
            op: lambda *args, write=write: write(
                *(x if isinstance(x, str) else self._literal(x) for x in args)
            )
            for op, write in _AS_SOURCE.items()
        }
        return str(evaluate(size, lambda leaf: leaf.args[0], operators))

    def sizes_source(self, only_new: bool = False) -> str:
        """A dict of the sizes bound so far."""
        entries = [
            f"{self._literal(key)}: {self.source(size)}"
            for key, (size, origin) in self.bindings.sizes.items()
            if not only_new or (isinstance(key, str) and origin != "")
        ]
        return "{" + ", ".join(entries + ["**_tc_items"] * (self.has_items and not only_new)) + "}"

    def reads_source(self) -> str:
        """A dict of the sizes read from the arguments."""
        sizes = {r: size for r, size in self.bindings.reads.items() if r.use in ("size", "sizes")}
        return (
            "{" + ", ".join(f"{self._literal(r)}: {self.source(x)}" for r, x in sizes.items()) + "}"
        )

    def _literal(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        return self.constants.name(value, (type(value), value))

    def _attribute(self, variable: str, name: str) -> str:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{variable}.{name}"
        return f"_tc.getattr({variable}, {self._literal(name)})"

    def _variable(self) -> str:
        self._count += 1
        return f"_tc{self._count}"

    def assign(self, source: str) -> str:
        if source.isidentifier():
            return source
        variable = self._variable()
        self._line(f"{variable} = {source}")
        return variable

    def _line(self, line: str) -> None:
        self.lines.append(self._indent + line)

    def _need(self, condition: str) -> None:
        self._line(f"if not {condition}: {MISS}")

    def _pin(self, variable: str, example: Any) -> None:
        """`variable` is of the example's very type."""
        if self._types.get(variable) is not type(example):
            self._types[variable] = type(example)
            test = f"_tc_type({variable}) is {self.constants.name(type(example))}"
            test = f"{variable} is None" if example is None else test
            if variable.startswith("_tc") and variable[3:].isdigit():
                self._need(test)
            else:
                self.gate.append(test)

    def _walk(self, node: Node, source: str, example: Any, place: Place) -> None:
        if node == nodes.ANYTHING:
            return
        if closeness(node, example, self.declaration.sample) < FITS:
            raise NoFastPath
        variable = self.assign(source)
        self._pin(variable, example)
        if isinstance(node, TensorSpec):
            self._tensor(node, variable, example, place)
        elif isinstance(node, nodes.Either):
            self._either(node, variable, example, place)
        elif isinstance(node, nodes.Own):
            self._walk(node.inner, variable, example, place._replace(owner=str(place)))
        elif isinstance(node, nodes.Both):
            for part in node.parts:
                self._walk(part, variable, example, place)
        elif isinstance(node, nodes.Items):
            parts = [self._variable() for _ in node.items]
            self._line(f"[{', '.join(parts)}] = {variable}")
            for i, (item, part) in enumerate(zip(node.items, parts, strict=True)):
                self._walk(item, part, example[i], place.at("item", i))
        elif isinstance(node, nodes.Fields):
            for key, field in node.fields:
                kind, item = containers.field_of(example, key)
                self._walk(
                    field, self._field(variable, example, key, item), item, place.at(kind, key)
                )
        elif isinstance(node, nodes.Every):
            self._every(node, variable, example, place)
        elif not isinstance(node, nodes.Instance):
            raise NoFastPath

    def _field(self, variable: str, record: Any, key: Hashable, item: Any) -> str:
        if isinstance(record, Mapping):
            present = type(record) is dict and item is not None
            return (
                f"{variable}[{self._literal(key)}]"
                if present
                else f"{variable}.get({self._literal(key)})"
            )
        if item is None:
            return f"_tc.getattr({variable}, {self._literal(key)}, None)"
        return self._attribute(variable, str(key))

    def _either(self, node: nodes.Either, variable: str, example: Any, place: Place) -> None:
        if example is None and nodes.NOTHING in node.options:
            return
        fitting = [
            o for o in node.options if closeness(o, example, self.declaration.sample) == FITS
        ]
        # Where several may fit, the matcher takes the first that does. So may we, or else miss.
        if len(fitting) > 1 and fitting[0] != node.options[0]:
            raise NoFastPath
        self._walk(fitting[0], variable, example, place)

    def _every(self, node: nodes.Every, variable: str, example: Any, place: Place) -> None:
        if node.length is not None:
            length = Unknown(_SOURCE, "size", self.assign(f"_tc.len({variable})"))
            self.bindings.claim(Claim(Axis(node.length), length, _seen(place, node), None))
        if not len(example):
            return self._need(f"_tc.len({variable}) == 0")
        entries = (
            f"{variable}.items()" if isinstance(example, Mapping) else f"_tc.enumerate({variable})"
        )
        rest, key, item = (self._variable() for _ in range(3))
        first = next(iter(containers.entries(example)))[1]
        # The first item binds the names, and a loop holds the others to them.
        self._line(f"{rest} = {entries}.__iter__()")
        self._line(f"{key}, {item} = {rest}.__next__()")
        self._item(node.item, key, item, first, place)
        key, item = self._variable(), self._variable()
        self._line(f"for {key}, {item} in {rest}:")
        self._indent += "    "
        self._line("pass")
        devices = dict(self._devices)
        self._item(node.item, key, item, first, place)
        self._indent, self._devices = self._indent[:-4], devices

    def _item(self, node: Node, key: str, item: str, example: Any, place: Place) -> None:
        self._settle()
        before, waiting = set(self.bindings.sizes), (len(self.bindings.pending), len(self._clauses))
        inner = place.at("item", key, in_each=True)
        self._walk(node, item, example, inner)
        self._settle()
        if (len(self.bindings.pending), len(self._clauses)) > waiting or len(
            self._clauses
        ) > waiting[1]:
            raise NoFastPath
        for name in [name for name in self.bindings.sizes if name not in before]:
            if isinstance(name, tuple) and (name[2] == inner.position or name[1] != place.owner):
                size = self.source(self.bindings.sizes.pop(name).size)
                if name[1] is None:  # a ?n, which another Each may share
                    self.has_items = True
                    where = f"({self._literal(name[0])}, None, ({', '.join(name[2])},))"
                    self._need(f"_tc_items.setdefault({where}, {size}) == {size}")
                elif name[0][0] == "?":
                    raise NoFastPath

    def _tensor(self, spec: TensorSpec, variable: str, example: Any, place: Place) -> None:
        backend, facts = backend_of(example), describe(example)
        access = backend.fast_access(example)
        if access is None or facts is None or facts.shape is None:
            raise NoFastPath
        if access.recording is not None:
            self.recording[self.constants.name(access.recording)] = None
        if facts.framework != "python":
            self._shape(spec, access.shape.format(variable), len(facts.shape), place)
            self._device(spec, variable, facts, access)
        elif spec.axes:
            for claim in claims_on(spec, (), _seen(place, spec)):
                self.bindings.claim(claim)
        self._dtype(spec, variable, facts, access)
        self._clauses += [(variable, facts, place, clause) for clause in spec.clauses]

    def _shape(self, spec: TensorSpec, shape: str, rank: int, place: Place) -> None:
        at = spec.many_at
        anonymous = at is not None and spec.axes[at].size is None
        if anonymous and len(spec.axes) == 1:
            return
        parts = [self._variable() for _ in range(len(spec.axes) if anonymous else rank)]
        targets = [f"*{part}" if anonymous and i == at else part for i, part in enumerate(parts)]
        self._line(f"[{', '.join(targets)}] = {shape}")
        sizes = tuple(Unknown(_SOURCE, "size", part) for part in parts)
        for claim in claims_on(spec, sizes, _seen(place, spec)):
            self.bindings.claim(claim)

    def _dtype(self, spec: TensorSpec, variable: str, facts: Facts, access: FastAccess) -> None:
        if spec.dtypes is None:
            return
        if not spec.dtypes.like or facts.dtype in spec.dtypes.names:
            if access.dtype:
                # The dtypes known to pass are those that the matcher has passed.
                native = eval(access.dtype.format("example"), {"example": facts.value})
                key = (spec.dtypes, type(facts.value))
                self.constants.kept(set(), ("passed", key)).add(native)
                first, passed = (
                    self.constants.name(native, key),
                    self.constants.name(None, ("passed", key)),
                )
                dtype = access.dtype.format(variable)
                self._line(f"if {dtype} is not {first} and {dtype} not in {passed}: {MISS}")
            return
        other, example = self._sources[spec.dtypes.like[0]]
        if example is not None:
            slow = f"{self.constants.name(screening.has_dtype_of)}({variable}, {other})"
            peer = self._peer(other, example, facts, "dtype")
            if peer is None or not access.dtype:
                self._need(f"({slow})" if not self.declaration.sample else "False")
            else:
                self._need(
                    f"({access.dtype.format(variable)} is {access.dtype.format(peer)} or {slow})"
                )

    def _peer(self, other: str, example: Any, facts: Facts, use: str) -> str | None:
        """Source for a tensor that can be read as this one is, and that stands for `other`."""
        if backend_of(example) is not facts.backend:
            return None
        if facts.backend.fast_access(example) is not None:
            return other
        reader = facts.backend.anchor_reader(example, use)
        if reader is None:
            return None
        source = f"{self.constants.name(reader)}({other})"
        if source not in self._devices:
            self._devices[source] = self.assign(source)
        return self._devices[source]

    def _device(self, spec: TensorSpec, variable: str, facts: Facts, access: FastAccess) -> None:
        wanted = device_asked(self.declaration, spec, facts)
        if wanted is None and self.declaration.device is None:
            return
        if wanted is None:  # a CPU scalar, which the contract's device leaves aside
            return self._need(
                f"{self.constants.name(screening.is_cpu_scalar)}({variable})"
                if spec.axes
                else self._on_cpu(variable, access)
            )
        if isinstance(wanted, NamedDevice):
            if not screening.is_on(facts.value, wanted):
                raise NoFastPath
            if facts.device == CPU and (access.on_cpu or access.device is None):
                return self._need(self._on_cpu(variable, access))
            slow = f"{self.constants.name(screening.is_on)}({variable}, {self._literal(wanted)})"
            device = (access.device or "").format(variable)
            native = eval((access.device or "").format("example"), {"example": facts.value})
            return self._need(f"({device} == {self._literal(native)} or {slow})")
        if isinstance(wanted, Read):
            other, example = self._sources[wanted]
        else:
            if self._same_device is None and self._indent:
                raise NoFastPath
            other, example = self._same_device = self._same_device or (variable, facts.value)
        if example is None or other == variable:
            return
        peer = self._peer(other, example, facts, "device")
        if peer is None:
            self._need(f"{self.constants.name(screening.is_beside)}({variable}, {other})")
        elif facts.device == CPU and access.on_cpu:
            if peer not in self._devices:
                self._devices[peer] = ""
                self._need(access.on_cpu.format(peer))
            self._need(access.on_cpu.format(variable))
        elif access.device is not None:
            source = access.device.format(peer)
            if source not in self._devices:
                self._devices[source] = self.assign(source)
            self._need(f"{access.device.format(variable)} == {self._devices[source]}")

    def _on_cpu(self, variable: str, access: FastAccess) -> str:
        if access.device is None:
            return "True"
        generic = f"{self.constants.name(screening.is_cpu_scalar)}({variable})"
        return access.on_cpu.format(variable) if access.on_cpu else generic

    def _settle(self) -> None:
        conditions = [comparison.condition for comparison in self.bindings.settle()]
        waiting, self._requirements = self._requirements, []
        for text, comparison in waiting:
            condition = self.bindings.value_of(comparison, Place(""))
            if condition is None:
                self._requirements.append((text, comparison))
            else:
                conditions.append(condition)
        if conditions:
            self._need(f"({' and '.join(map(self.source, conditions))})")
        clauses, self._clauses = self._clauses, []
        for variable, facts, place, clause in clauses:
            bounds = tuple(self.bindings.value_of(bound, place) for bound in clause.bounds)
            if any(bound is None for bound in bounds):
                self._clauses.append((variable, facts, place, clause))
                continue
            site = self.constants.name(
                screening.Site(clause, facts), (clause, type(facts.value), place)
            )
            self._line(f"_tc_tests.append(({site}, {variable}, {self.source(bounds)}))")
            self.has_tests = True

    def preamble(self) -> list[str]:
        return ["_tc_tests = []"] * self.has_tests


def _seen(place: Place, node: Node) -> Seen:
    return Seen(place, node, node, None, None)
