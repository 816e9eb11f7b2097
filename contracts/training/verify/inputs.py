"""Making the arguments of one trial."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.protocols.verify import DryRun
from tensor_contracts.backends.registry import backend_of, describe, dry_run_named, dry_run_of
from tensor_contracts.enforce.call.parameters import MANY_KEYWORDS, MANY_POSITIONS
from tensor_contracts.enforce.match import branches, dtypes_and_devices, reads
from tensor_contracts.enforce.match.bindings import Undefined
from tensor_contracts.enforce.match.places import Place, show_sizes
from tensor_contracts.spec import name_checks as uses
from tensor_contracts.spec import nodes
from tensor_contracts.spec.annotations import records
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.item_names import item_names
from tensor_contracts.spec.sizes import Read, Size, leaves
from tensor_contracts.training.verify.arrangements import Arrangement
from tensor_contracts.training.verify.elements import Infeasible, elements, partly_changed
from tensor_contracts.training.verify.flags import Choice, flags_under
from tensor_contracts.training.verify.ragged import RaggedAxes
from tensor_contracts.training.verify.sizes import Names, Sizes, axis_name, value_of

MAX_ELEMENTS = 2**26
_ITEMS = 2  # in an Each that has no length
_PREFERRED = ("float32", "int64", "int32", "uint8", "bfloat16", "float16", "float64", "complex64")
_SCALARS = {bool: "bool", int: "int64", float: "float64"}

Choices = tuple[Choice, ...]
"""Where an alternative other than the first is taken, or a flag is other than it usually is."""


class Plan(NamedTuple):
    """What the inputs of one trial are to be: their sizes, and which of their variants."""

    sizes: Sizes
    choices: Choices = ()
    broadcast: bool = False  # every `#` axis is 1
    training: bool = False  # whether the model is told that it is training, or is set to
    fill: str = "mixed"
    kept: tuple[str, range] | None = None  # other values, except at these positions of this size
    unpadded: str | None = None  # a fill, for usual values among which none looks like padding

    def __str__(self) -> str:
        parts = [f"{name} = {show_sizes(size)}" for name, size in self.sizes.items()]
        for path, option in self.choices:
            if isinstance(option, bool):
                parts.append(f"{path}={option}")
                continue
            shown = nodes.show(option or nodes.NOTHING)
            parts.append(f"without {path}" if shown == "None" else f"{path} as {shown}")
        parts += ["the # axes at 1"] if self.broadcast else []
        parts += ["training=True"] if self.training else []
        return ", ".join(parts) or "no free size"


def alternatives(names: Names) -> Iterator[Choices]:
    """The choices to try: each optional argument left out, then all, and each alternative."""
    target = names.target
    optional = [
        name
        for name in target.nodes
        if target.parameters.defaults[name] is not target.parameters.signature.empty
        and name not in names.given
    ]
    yield from (((name, None),) for name in optional)
    if len(optional) > 1:
        yield tuple((name, None) for name in optional)
    for name, declared in target.nodes.items():
        node = branches.choose(declared, flags_under(names, ()))
        if isinstance(node, nodes.Either) and target.parameters.slots[name].kind == MANY_POSITIONS:
            node = _options(node)[0]  # these are two readings of one `Each`, and not alternatives
        for choices in _alternatives(node, Place(name), ()):
            if not (name in optional and choices == ((name, nodes.NOTHING),)):
                yield choices


def _alternatives(node: nodes.Node, place: Place, above: Choices) -> Iterator[Choices]:
    if isinstance(node, nodes.Either):
        first, *others = _options(node)
        yield from _alternatives(first, place, above)
        for option in others:
            yield (taken := (*above, (str(place), option)))
            yield from _alternatives(option, place, taken)
    elif isinstance(node, (nodes.Items, nodes.Fields)):
        for key, child in enumerate(node.items) if isinstance(node, nodes.Items) else node.fields:
            yield from _alternatives(child, place.at("item", key), above)
    else:
        inner = place.at("item", 0) if isinstance(node, (nodes.Each, nodes.Leaves)) else place
        for child in nodes.children(node):
            yield from _alternatives(child, inner, above)


def _options(node: nodes.Either) -> list[nodes.Node]:
    """The alternatives for which a value can be made, with `None` last."""
    made = [one for one in node.options if not any(map(_is_opaque, nodes.descendants(one)))]
    return sorted(made or node.options, key=lambda option: option == nodes.NOTHING)


def _tensor_spec(node: nodes.Node) -> nodes.TensorSpec | None:
    while isinstance(node, (nodes.Either, nodes.Branch)):
        node = node.inner if isinstance(node, nodes.Branch) else _options(node)[0]
    return node if isinstance(node, nodes.TensorSpec) else None


def _parts_to_make(node: nodes.Node) -> list[nodes.Node]:
    """The specs that a `Both` is made of, without what they require."""
    if isinstance(node, nodes.Both):
        return [one for part in node.parts for one in _parts_to_make(part)]
    return [] if isinstance(node, nodes.Required) else [node]


def _has_dtype(node: nodes.Node, name: str) -> bool:
    """Whether `node` is a tensor of that dtype and no other."""
    dtypes = node.dtypes if isinstance(node, nodes.TensorSpec) else None
    return dtypes is not None and set(dtypes.names) == {name}


def _is_opaque(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Instance):
        return node.of not in (object, type(None), str, *_SCALARS)
    return isinstance(node, nodes.Unread)


class Record(dict[Any, Any]):
    """The value made for a dict of specs. The body may read it by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Inputs:
    """The arguments that are made for a plan.

    `axes` has, by the `id` of each tensor, the names that each of its axes depends on.
    Where several `arrangements` cover a tensor, the last has its way.
    """

    def __init__(
        self, names: Names, dry_run: DryRun, plan: Plan, arrangements: tuple[Arrangement, ...] = ()
    ) -> None:
        self.names, self.target, self.dry_run, self.plan = names, names.target, dry_run, plan
        self.arrangements = arrangements
        self._arranged: list[Arrangement | None] = []  # for each tensor that one has covered so far
        self.axes: dict[int, list[set[str]]] = {}
        self.has_flags = False  # whether the plan's `fill` matters
        self.unchanged: list[Place] = []  # of which the plan's `kept` could change no part
        self._choices, self._reads = dict(plan.choices), names.reads_with(plan.sizes)
        slots, fixed = self.target.parameters.slots, self.target.fixed
        self.arguments: dict[str, Any] = {
            name: size
            for name, size in plan.sizes.items()
            if name in names.arguments or (name in slots and name not in (*names.all, *fixed))
        }
        mode = self.target.training_keywords if plan.training else {}
        self._choices |= {name: mode[name] for name in names.flags if name in mode}
        self.arguments |= {
            name: self._choices.get(name, usual)
            for name, usual in names.flags.items()
            if name in self._choices or self.target.is_required(name)
        }
        self._reads |= flags_under(names, tuple(self._choices.items()))
        self._ragged = RaggedAxes(self.target.nodes.values(), dry_run)
        for name in self._in_order():
            if self._choices.get(name, True) is None:
                self.arguments.pop(name, None)
            elif name not in self.arguments and slots[name].kind != MANY_KEYWORDS:
                node = branches.choose(self.target.nodes[name], self._reads)
                self.arguments[name] = self._make(node, Place(name))
            value = self.arguments.get(name, self.target.parameters.defaults[name])
            about = [read for read in self.target.declaration.reads if read.root == name]
            self._reads |= reads.read_all(about, {name: value})

    def _in_order(self) -> list[str]:
        """The arguments in the order to make them: each after those that its spec reads."""
        needs = {
            name: {
                leaf.root
                for use in uses.uses_in(node)
                if not isinstance(use.what, NamedDevice)
                for leaf in leaves(use.what)
                if isinstance(leaf, Read) and leaf.root != name
            }
            for name, node in self.target.nodes.items()
        }
        order = []
        while needs:
            order.append(min(needs, key=lambda name: len(needs[name] & needs.keys())))
            del needs[order[-1]]
        return order

    def _make(self, node: nodes.Node, place: Place, usual: bool = False) -> Any:
        """`usual` is for what lies inside the item that the plan keeps."""
        if isinstance(node, nodes.Either):
            first = place._replace(trail=_at_first_items(place))
            chosen = self._choices.get(str(first))
            option = next((one for one in node.options if one == chosen), _options(node)[0])
            self._refuse_a_foreign_key(option, node)
            return self._make(option, place, usual)
        if isinstance(node, nodes.TensorSpec):
            return self._tensor([node], place, usual)
        if isinstance(node, nodes.Both):
            parts = _parts_to_make(node)
            specs = [_tensor_spec(part) for part in parts]
            if all(specs) and len(specs) > 1:
                return self._tensor([spec for spec in specs if spec], place, usual)
            richest = max(parts, key=lambda part: len(list(nodes.descendants(part))))
            return self._make(richest, place, usual)
        if isinstance(node, (nodes.Own, nodes.Tree, nodes.Branch)):
            return self._make(node.inner, place, usual)
        if isinstance(node, nodes.Items):
            items = [self._make(x, place.at("item", i), usual) for i, x in enumerate(node.items)]
            classes = self._records(place, "named tuple")
            return next((c(*items) for c in classes if len(c._fields) == len(items)), tuple(items))
        if isinstance(node, nodes.Fields):
            fields = {k: self._make(x, place.at("item", k), usual) for k, x in node.fields}
            return self._record(fields, place)
        if isinstance(node, (nodes.Each, nodes.Leaves)):
            rows = (self.names.row_counts.get(name) for name in item_names(node))
            count = next(filter(None, rows), None) if node.length is None else node.length
            length = _ITEMS if count is None else self._size(count, place)
            if length > 2**12:
                raise Infeasible(f"{place} would have {length:,} items")
            items = [
                self._make(
                    node.item,
                    place.at("item", i, True),
                    usual or self._is_kept(count, i),
                )
                for i in range(length)
            ]
            is_dict = dict in self.target.hints.get(place.root, ()) and not place.trail
            return {str(i): item for i, item in enumerate(items)} if is_dict else items
        if isinstance(node, nodes.Instance) and not _is_opaque(node):
            return None if node in (nodes.ANYTHING, nodes.NOTHING) else node.of(1)
        raise Infeasible(f"its contract does not say how to make {place}")

    def _refuse_a_foreign_key(self, option: nodes.Node, either: nodes.Either) -> None:
        """`PRNGKeyArray` admits the raw keys of every generator, and JAX takes those of one."""
        if not (isinstance(option, nodes.TensorSpec) and _has_dtype(option, "uint32")):
            return
        if len(option.axes) == 1 and any(_has_dtype(one, "key") for one in either.options):
            dry_run = dry_run_named(option.framework) if option.framework else self.dry_run
            size, taken = option.axes[0].size, dry_run.raw_key_size()
            if taken is not None and isinstance(size, int) and size != taken:
                raise Infeasible(f"the random generator in use takes raw keys of uint32[{taken}]")

    def _records(self, place: Place, kind: str) -> list[Any]:
        return [
            cls for cls in self.target.hints.get(place.root, ()) if records.kind_of(cls) == kind
        ]

    def _record(self, fields: dict[Any, Any], place: Place) -> Any:
        for cls in self._records(place, "dataclass"):
            own = [field for field in dataclasses.fields(cls) if field.init]
            if fields.keys() <= {field.name for field in own}:
                needed = (
                    f.name for f in own if f.default is f.default_factory is dataclasses.MISSING
                )
                return cls(**{**dict.fromkeys(needed), **fields})
        takers = (self.dry_run, dry_run_of(self.target.callable) or self.dry_run)
        return Record(fields) if all(one.takes_dict_subclasses for one in takers) else fields

    def _value(self, size: Size, place: Place) -> Any:
        sizes = self.plan.sizes
        if place.position:  # each item has its own `?n`, unless the trial is of ones
            step = int(str(place.position[-1]))
            own = [k for k, n in sizes.items() if k[0] == "?" and type(n) is int and n > 1]
            sizes = sizes | {name: sizes[name] + step for name in set(own) - self._ragged.even}
        try:
            return value_of(size, sizes, self._reads)
        except Undefined as problem:
            raise Infeasible(f"in {place}, {problem}") from None

    def _size(self, size: Size, place: Place) -> Any:
        value = self._value(size, place)
        return _ITEMS if value is None else value  # it reads an argument that is absent

    def _shape(self, spec: nodes.TensorSpec, place: Place) -> list[tuple[int, Size]]:
        """Each axis with its size, and what that was written as."""
        shape: list[tuple[int, Size]] = []
        for index, axis in enumerate(spec.axes):
            written = axis_name(axis, index) or axis.size or 0
            size = self._size(written, place)
            for one in size if isinstance(size, tuple) else (size,):
                one = _ITEMS if one is None else int(one)
                shape.append((1 if axis.broadcast and self.plan.broadcast else one, written))
        if any(size < 0 for size, _ in shape) or math.prod(n for n, _ in shape) > MAX_ELEMENTS:
            sizes = show_sizes(tuple(size for size, _ in shape))
            raise Infeasible(
                f"{place} would be {sizes}, and the limit is {MAX_ELEMENTS:,} elements"
            )
        return shape

    def _tensor(self, specs: list[nodes.TensorSpec], place: Place, usual: bool) -> Any:
        axes = self._shape(max(specs, key=lambda one: (one.many_at is None, len(one.axes))), place)
        lengths = self._ragged.lengths(specs, axes, place)
        axes = [axes[0], (max(lengths), axes[1][1]), *axes[2:]] if lengths else axes
        shape = tuple(size for size, _ in axes)
        framework = next((spec.framework for spec in specs if spec.framework), None)
        dry_run = dry_run_named(framework) if framework else self.dry_run
        dtype = self._dtype(specs, dry_run)
        clauses = [
            (clause, [self._value(bound, place) for bound in clause.bounds])
            for spec in specs
            for clause in spec.clauses
        ]
        self.has_flags |= not clauses and ("int" in dtype or dtype == "bool")

        arranged = next((one for one in self.arrangements[::-1] if one.covers(place)), None)
        number, seed = self._arranged.count(arranged), zlib.crc32(str(place).encode())
        if arranged is not None:
            self._arranged.append(arranged)
            seed = seed if arranged.way.seed is None else arranged.way.seed

        def draw(other: bool) -> Any:
            random = np.random.default_rng([seed, other])
            unpadded = None if other else self.plan.unpadded
            fill = unpadded or self.plan.fill
            drawn = elements(shape, dtype, clauses, random, fill, other, bool(unpadded))
            return drawn if arranged is None else arranged.apply(drawn, number)

        array = draw(False)
        if self.plan.kept is not None and not usual:
            name, kept = self.plan.kept
            along = [
                i for i, (size, written) in enumerate(axes) if written == name and size > kept[-1]
            ]
            if along and shape[along[0]] > 1:
                changed = partly_changed(array, draw(True), along[0], kept, dtype, clauses)
                is_same = changed is None or (arranged is not None and (changed == array).all())
                self.unchanged += [place] if is_same else []
                array = array if changed is None else changed
            elif self._in_each_of(name, place):
                array = draw(True)
        if not shape and not framework and self._is_number(place):
            return bool(array) if dtype == "bool" else array.item()
        try:
            tensor = dry_run.tensor(array, dtype, self._device(specs))
            tensor = self._ragged.cut(tensor, lengths) if lengths else tensor
            if any("requires_grad" in spec.properties for spec in specs):
                tensor = dry_run.requiring_grad(tensor)
        except Exception as error:  # a missing device raises something else in each framework
            if is_device_error(error):
                raise
            wanted = " & ".join(map(nodes.show, specs))
            why = str(error).partition("\n")[0]
            raise Infeasible(
                f"{dry_run.name} cannot make {place}, {wanted}, here ({why})"
            ) from None
        self.axes[id(tensor)] = [{n for n in leaves(w) if isinstance(n, str)} for _, w in axes]
        return tensor

    def _is_kept(self, length: Size | None, index: int) -> bool:
        name, kept = self.plan.kept or ("", ())
        return length == name and index in kept

    def _in_each_of(self, name: str, place: Place) -> bool:
        inside = nodes.descendants(self.target.nodes[place.root])
        return bool(place.position) and any(getattr(n, "length", None) == name for n in inside)

    def _is_number(self, place: Place) -> bool:
        """Whether the parameter is written as a Python number."""
        hints, default = (
            self.target.hints.get(place.root),
            self.target.parameters.defaults[place.root],
        )
        return not place.trail and (
            type(default) in _SCALARS or bool(hints and hints[0] in _SCALARS)
        )

    def _dtype(self, specs: list[nodes.TensorSpec], dry_run: DryRun) -> str:
        allowed: set[str] | None = None
        for dtypes in (spec.dtypes for spec in specs if spec.dtypes is not None):
            named = set(dtypes.names)
            for read in dtypes.like:
                try:
                    named.add(dtypes_and_devices.dtype_referred_to(self._reads.get(read))[0])
                except Unchecked:
                    named.add("float32")
            allowed = named if allowed is None else allowed & named or allowed
        models = (backend_of(holder).dtype_of(holder) for _, holder in self.target.holders)
        wishes = [*filter(None, models), _PREFERRED[0], dry_run.integer, *_PREFERRED]
        return next(
            (one for one in wishes if allowed is None or one in allowed), min(allowed or "?")
        )

    def _device(self, specs: list[nodes.TensorSpec]) -> Any:
        """The device that is asked for, if the model's is not such a one; else the model's."""
        asked = next((spec.device for spec in specs if spec.device), self.target.declaration.device)
        sources = [self._reads.get(asked)] if isinstance(asked, Read) else []
        for source in [*sources, *(holder for _, holder in self.target.holders)]:
            try:
                facts = describe(source)
                device = facts.device if facts else backend_of(source).device_of(source)
            except Unchecked:
                continue
            if device and not (isinstance(asked, NamedDevice) and not asked.admits(*device)):
                return device
        return asked if isinstance(asked, NamedDevice) else None


def _at_first_items(place: Place) -> tuple[Any, ...]:
    """The trail of `place`, as it is within the first item of each `Each`."""
    trail, waiting = [], list(place.position)
    for kind, key in reversed(place.trail):
        is_item = bool(waiting) and waiting[-1] == key
        trail.append((kind, 0 if is_item else key))
        waiting = waiting[:-1] if is_item else waiting
    return tuple(reversed(trail))
