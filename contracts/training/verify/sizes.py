"""Choosing a size for each free name of a contract."""

from __future__ import annotations

import inspect
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from tensor_contracts.enforce.match import reads
from tensor_contracts.enforce.match.bindings import Binding, Bindings, Undefined
from tensor_contracts.enforce.match.places import Place
from tensor_contracts.spec import name_checks as uses
from tensor_contracts.spec import nodes
from tensor_contracts.spec.conditions import FLAG_USES, TRUTH
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.errors import did_you_mean
from tensor_contracts.spec.item_names import item_names, tensors_outside_each
from tensor_contracts.spec.sizes import Operation, Read, Size, leaves
from tensor_contracts.training.verify.elements import size_conditions
from tensor_contracts.training.verify.target import Target

Sizes = dict[str, Any]

# Each rung is tried if the body fails on the last. Models halve and patch their inputs, so the
# first sizes divide well; and a long signal or a full-sized image comes last.
_BATCHES = (3, 5, 7, 11, 13)
_LENGTHS = (
    (8, 12, 20, 28, 44, 52),
    (4, 6, 2, 5, 7, 9),
    (16, 32, 48, 80, 112, 176),
    (64, 128, 192, 320),
    (1024, 2048, 3072),
    (16000, 8000, 24000),
)
_SIDES = ((32, 64, 96), (8, 16, 24), (64, 128, 192), (224, 256, 288), (320, 384, 448), (28, 30, 26))
RUNGS = len(_LENGTHS)
_BATCH_NAMES = ("b", "bs", "bsz", "batch", "batch_size", "batchsize", "n_batch")
_SIDE_NAMES = ("h", "w", "height", "width")
_CHANNEL_NAMES = ("c", "ch", "channel", "channels", "c_in", "in_channels")
_MAX_STEPS = 20_000
_NOWHERE = Place("verify")


def axis_name(axis: nodes.Axis, index: int) -> str | None:
    """The name of a plain axis. Those without one get `...`, or `_` and their number."""
    if axis.size is None:
        return "..." if axis.many else f"_{index}"
    return axis.size if isinstance(axis.size, str) else None


def value_of(size: Size, sizes: Sizes, found: dict[Read, Any]) -> Any:
    """The value of `size`, or `None` if it needs a name or a read that is not given."""
    bindings = Bindings(found)
    for leaf in leaves(size):
        if isinstance(leaf, Read) and leaf not in found:
            return None
        if isinstance(leaf, str) and leaf in sizes:
            bindings.sizes[_NOWHERE.key(leaf)] = Binding(sizes[leaf], "")
    return bindings.value_of(size, _NOWHERE)


class Names:
    """The size names in a target's inputs, sorted by role, and the conditions on them."""

    def __init__(self, target: Target, given: Mapping[str, Any], independent: str | None) -> None:
        self.target = target
        self.all: dict[str, None] = {}
        self.many: set[str] = set()
        self.batches: set[str] = set()
        self.sides: set[str] = set()
        self.arguments: set[str] = set()  # parameters that the contract reads as sizes
        specs = [node for root in target.nodes.values() for node in nodes.descendants(root)]
        of_specs = [one for x in specs if isinstance(x, nodes.Required) for one in x.comparisons]
        self.requirements = [one for _, one in (*target.declaration.requirements, *of_specs)]
        self._conditions: list[Size] = [*self.requirements]
        self._constants: set[int] = set()
        self._known = {
            name: target.fixed.get(name, default)
            for name, default in target.parameters.defaults.items()
            if name in target.fixed or not (name in target.nodes or target.is_required(name))
        }
        for read in target.declaration.reads:
            if read.use in ("size", "sizes") and not read.steps and read.root not in self._known:
                self.arguments.add(read.root)
                self._add(read.root, read.use == "sizes")
        for node in specs:
            self._note(node)
        self.row_counts: dict[str, Size] = {}  # by a `?n`, the size that counts its rows
        self._tie_rows(specs)
        self.batches |= {name for name in self.all if name.lower() in _BATCH_NAMES}
        self.batches |= {independent} & set(self.all)  # type: ignore[arg-type]
        self.sides |= {name for name in self.all if name.lower() in _SIDE_NAMES}
        self.sides -= self.batches
        self.given = self._checked(given)
        self._known |= {k: v for k, v in self.given.items() if k in target.parameters.slots}
        readable = [read for read in target.declaration.reads if read.root in self._known]
        self._reads = reads.read_all(readable, self._known)
        self._constants |= {size for size in self._reads.values() if type(size) is int}
        self.flags = {  # parameters that a condition tests, with the truth that they usually have
            read.root: target.parameters.defaults[read.root] is True
            for read in target.declaration.reads
            if read.use == TRUTH and not read.steps and self._is_a_free_bool(read.root)
        }

    def _is_a_free_bool(self, name: str) -> bool:
        target = self.target
        if name in (*target.fixed, *target.nodes, *self.arguments, *self.given):
            return False
        hints = set(target.hints.get(name, ())) - {inspect.Parameter.empty}
        is_bool = type(target.parameters.defaults[name]) is bool or bool in hints
        is_bool |= name in target.training_keywords
        return is_bool or (target.is_required(name) and not hints)

    def _add(self, name: str, many: bool = False) -> None:
        self.all[name] = None
        self.many |= {name} if many else set()

    def _note(self, node: nodes.Node) -> None:
        sizes: list[Size] = []
        if isinstance(node, (nodes.Each, nodes.Leaves)) and node.length is not None:
            sizes.append(node.length)
        if isinstance(node, nodes.TensorSpec):
            named = [axis_name(axis, i) for i, axis in enumerate(node.axes)]
            for name, axis in zip(named, node.axes, strict=True):
                for one in [name] if name else leaves(axis.size or 0):
                    if isinstance(one, str):
                        self._add(one, axis.many)
            sizes += [axis.size for axis in node.axes if axis.size is not None and not axis.many]
            self._note_roles(node, named)
            self._conditions += size_conditions(node)
        for size in sizes:
            self.all |= {leaf: None for leaf in leaves(size) if isinstance(leaf, str)}
            self._constants |= {size} if isinstance(size, int) else set()
            self._conditions += [Operation(">=", size, 1)] if isinstance(size, Operation) else []

    def _tie_rows(self, specs: list[nodes.Node]) -> None:
        """All tensors that share a `?n` have one number of rows, and a list has as many items."""
        counts = [
            (str(spec.axes[1].size), axis_name(spec.axes[0], 0) or spec.axes[0].size or 0)
            for root in self.target.nodes.values()
            for spec in tensors_outside_each(root)
            if len(spec.axes) > 1 and spec.axes[1].is_per_item and not spec.axes[0].many
        ]
        self.row_counts.update(reversed(counts))
        for node in specs:
            if isinstance(node, (nodes.Each, nodes.Leaves)) and node.length is not None:
                counts += [(name, node.length) for name in item_names(node)]
        for name, count in counts:
            if self.row_counts.get(name, count) != count:
                self._conditions.append(Operation("==", count, self.row_counts[name]))

    def _note_roles(self, spec: nodes.TensorSpec, named: list[str | None]) -> None:
        if named and named[0] in ("n", "N", "_0") and len(named) > 1:
            self.batches.add(named[0])
        if spec.many_at == 0 and len(named) > 1 and named[0]:
            self.batches.add(named[0])
        if len(named) >= 4:
            first, last = (spec.axes[i].size for i in (1, -1))
            if _is_channels(first) or _is_channels(last):
                self.sides |= set(filter(None, named[2:] if _is_channels(first) else named[1:-1]))

    def _checked(self, given: Mapping[str, Any]) -> Sizes:
        if not isinstance(given, Mapping):
            raise TypeError(f"sizes maps names to sizes, as {{'h': 32}} does. It is {given!r}.")
        declaration, slots = self.target.declaration, self.target.parameters.slots
        of_result = [
            leaf
            for use in uses.uses_in(declaration.returns)
            if not isinstance(use.what, NamedDevice)
            for leaf in leaves(use.what)
        ]
        checked = {}
        for key, size in given.items():
            name = str(key).strip().strip("*#{}")
            if name not in (*self.all, *slots, *of_result):
                known = did_you_mean(name, self.all) or f" It has: {', '.join(self.all) or 'none'}."
                raise ValueError(f"The contract on {declaration.title} has no size {name}.{known}")
            run = tuple(size) if name in self.many and isinstance(size, (tuple, list)) else (size,)
            if name in self.all and not all(map(_is_size, run)):
                raise ValueError(f"The size {name} is a whole number of 0 or more, not {size!r}.")
            whole = name not in self.all or name not in self.many
            checked[name] = (int(size) if name in self.all else size) if whole else run
        return checked

    def reads_with(self, sizes: Sizes) -> dict[Read, Any]:
        """What the contract reads from all but the tensors that are yet to be made."""
        wanted = [read for read in self.target.declaration.reads if read.root in self.arguments]
        sized = {read: sizes.get(read.root) for read in wanted}
        flags = [read for read in wanted if read.use in FLAG_USES and read.root in sizes]
        return self._reads | sized | reads.read_all(flags, sizes)

    def on_rung(self, rung: int, pinned: Sizes, rank: int = 1) -> Sizes | None:
        """A different size for each name. A name of several axes gets `rank` of them."""
        pinned = self.given | pinned
        taken = self._constants | {size for size in pinned.values() if type(size) is int}

        def draw(name: str) -> int:
            pool: tuple[int, ...] = _BATCHES if name in self.batches else _LENGTHS[rung]
            pool = _SIDES[rung] if name in self.sides else pool
            pool = _LENGTHS[0] if name.lower() in _CHANNEL_NAMES else pool
            pool = _LENGTHS[1] if name in self.many and rank > 1 else pool
            more = itertools.count(max(pool) + pool[0], pool[0])
            taken.add(size := next(n for n in itertools.chain(pool, more) if n not in taken))
            return size

        wishes = dict(pinned)
        for name in sorted(
            self.all, key=lambda one: (one not in self.batches, one not in self.sides)
        ):
            if name not in pinned:
                many = name in self.many
                wishes[name] = tuple(draw(name) for _ in range(rank)) if many else draw(name)
        return self.nearest(wishes, set(pinned))

    def nearest(self, wishes: Sizes, pinned: set[str]) -> Sizes | None:
        """The sizes near `wishes` that meet every condition, all different if they can be."""
        sizes = {name: wishes[name] for name in self.all} | wishes
        groups: list[tuple[list[str], list[Size]]] = []
        for condition in self._conditions:
            free = [n for n in self.names_in(condition) if n not in pinned and n not in self.many]
            joined = [group for group in groups if set(group[0]) & set(free)]
            groups = [group for group in groups if group not in joined]
            members = dict.fromkeys([*(name for group in joined for name in group[0]), *free])
            groups.append((list(members), [*(c for group in joined for c in group[1]), condition]))
        for free, conditions in groups:
            for apart in (True, False):
                rest = {name: size for name, size in sizes.items() if name not in free}
                if self._assign(free, conditions, rest, wishes, apart, itertools.count()):
                    sizes |= rest
                    break
            else:
                return None
        return sizes

    def names_in(self, condition: Size) -> list[str]:
        found = (leaf if isinstance(leaf, str) else leaf.root for leaf in leaves(condition))
        return [name for name in found if name in self.all]

    def holds(self, condition: Size, sizes: Sizes) -> bool:
        try:
            return value_of(condition, sizes, self.reads_with(sizes)) is not False
        except Undefined:
            return False

    def _assign(
        self,
        free: list[str],
        conditions: list[Size],
        sizes: Sizes,
        wishes: Sizes,
        apart: bool,
        steps: Iterator[int],
    ) -> bool:
        if not all(self.holds(condition, sizes) for condition in conditions):
            return False
        if not free:
            return True
        taken = {1, *sizes.values()} if apart else set()
        # Every try for a later name is spent again on each for this one, so those stay few.
        for size in self._candidates(wishes[free[0]], conditions, sizes, len(free) == 1):
            if size not in taken and next(steps) < _MAX_STEPS:
                sizes[free[0]] = size
                if self._assign(free[1:], conditions, sizes, wishes, apart, steps):
                    return True
                del sizes[free[0]]
        return False

    def _candidates(self, wish: int, conditions: list[Size], sizes: Sizes, last: bool) -> list[int]:
        marks = {wish}
        for part in (part for condition in conditions for part in _parts(condition)):
            try:
                mark = value_of(part, sizes, self.reads_with(sizes))
            except Undefined:
                continue
            marks |= {int(mark)} if type(mark) in (int, float) and abs(mark) < 2**31 else set()
        near = {
            n for mark in marks for n in (mark - 1, mark, mark + 1, 2 * mark, 3 * mark, 4 * mark)
        }
        pool = {*range(1, 129 if last else 33), *(size for size in near if size > 0)}
        return sorted(pool, key=lambda size: (size == 1, abs(size - wish), size))


def _parts(size: Size) -> Iterator[Size]:
    yield size
    if isinstance(size, Operation):
        yield from _parts(size.left)
        yield from _parts(size.right)


def _is_channels(size: Size | None) -> bool:
    return size in (1, 2, 3, 4) or isinstance(size, Read) or str(size).lower() in _CHANNEL_NAMES


def _is_size(size: Any) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) >= 0
