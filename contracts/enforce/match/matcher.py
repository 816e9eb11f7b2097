"""The one matcher: it walks structures, chooses among alternatives, and decides."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tensor_contracts.backends.containers import kind_of
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.tensors import Facts, Unchecked
from tensor_contracts.backends.registry import describe, trees
from tensor_contracts.backends.unknown import Unknown, apply, fold
from tensor_contracts.enforce.match import (
    branches,
    container_access,
    dtypes_and_devices,
    nests,
    rows,
    runs,
)
from tensor_contracts.enforce.match.bindings import Binding, Claim
from tensor_contracts.enforce.match.match_state import MAX_VIOLATIONS, Mark, Open, Skipped
from tensor_contracts.enforce.match.places import Place, Seen, show_value
from tensor_contracts.enforce.match.predicate_matcher import PredicateMatcher
from tensor_contracts.enforce.match.reads import Undecided, Unreadable
from tensor_contracts.spec import nodes
from tensor_contracts.spec.conditions import show_condition
from tensor_contracts.spec.errors import did_you_mean
from tensor_contracts.spec.nodes import Axis, Node, TensorSpec
from tensor_contracts.spec.sizes import Size

_MAX_LOOKAHEAD = 8  # choices; past that, each takes the first alternative that fits so far
_MAX_TRIALS = 2000
FITS = 3


class Choice(NamedTuple):
    """A value that more than one alternative may fit."""

    options: tuple[Node, ...]
    declared: Node
    value: Any
    place: Place


class _Trial(NamedTuple):
    option: Node
    open: list[Open]
    bound: dict[Hashable, Binding]
    skipped: list[Skipped]


def closeness(node: Node, value: Any, sample: bool = False) -> int:
    """How well `value` fits `node`, judged without a full match.

    The score runs from 0, for another kind of thing, to `FITS`, where only a full match can tell.
    """
    if isinstance(node, TensorSpec):
        try:
            facts = describe(value)
        except Exception as error:
            if is_device_error(error):
                raise
            return FITS  # the walk says what is wrong
        return 0 if facts is None else _tensor_closeness(node, facts, sample)
    if isinstance(node, nodes.Instance):
        return FITS * isinstance(value, node.of)
    if isinstance(node, nodes.Items):
        if not _has_positions(value):
            return 0
        return FITS if len(value) == len(node.items) else 1
    if isinstance(node, nodes.Fields):
        return FITS if container_access.is_record(value) else 0
    if isinstance(node, nodes.Each):
        has_items = container_access.is_collection(value) or container_access.is_table(value)
        return FITS if has_items else 0
    if isinstance(node, (nodes.Tree, nodes.Leaves, nodes.Unread, nodes.Required)):
        return FITS
    scores = [closeness(child, value, sample) for child in nodes.children(node)]
    return max(scores) if isinstance(node, nodes.Either) else min(scores)


def _has_positions(value: Any) -> bool:
    """Whether a tuple of specs can apply to `value`. A set has no order, so it cannot."""
    if isinstance(value, (tuple, list)):
        return True
    return kind_of(value) == "sequence" and (
        isinstance(value, Sequence) or container_access.is_table(value)
    )


def length_of(collection: Any) -> int:
    """How many items `Each` goes through. The `len` of a TensorDict or a frame counts its rows."""
    if isinstance(collection, (list, tuple, dict)) or kind_of(collection) != "mapping":
        return len(collection)
    return sum(1 for _ in container_access.entries(collection))


def _facts_if_readable(value: Any) -> Facts | None:
    try:
        return describe(value)
    except Exception as error:
        if is_device_error(error):
            raise
        return None


def _tensor_closeness(spec: TensorSpec, facts: Facts, sample: bool) -> int:
    dtypes = spec.dtypes
    right_dtype = (
        dtypes is None or dtypes.like or dtypes_and_devices.dtypes_of(facts, sample) & dtypes.names
    )
    right_rank = facts.shape is None or spec.takes_rank(len(facts.shape))
    return 1 + bool(right_dtype and spec.framework in (None, facts.framework)) + right_rank


class Matcher(PredicateMatcher):
    """Matches the values of one call. `run` is called with the arguments, then with the result."""

    _trials = 0

    def run(self, values: Iterable[tuple[str, Node, Any]]) -> None:
        self._choices: list[Choice] = []
        self._structures: list[tuple[Seen, list[str], Any]] = []
        reads, bound, named_rows = self.bindings.reads, len(self.bindings.sizes), len(self.rows)
        lists = len(self.lists)
        has_flags = bool(reads) and branches.has_flags(reads)
        for name, node, value in values:
            self._walk(branches.choose(node, reads) if has_flags else node, value, Place(name))
        self._finish()
        if self.rows and not self.building:
            rows.compare_rows(self, bound, named_rows, lists)
            if not self.violations:
                self.settle()
        if self.waiting or self._outcomes:
            self.settle_predicates()

    def _finish(self) -> None:
        choices, self._choices = self._choices, []
        if self._structures:
            self._compare_structures()
        self.settle()
        if self.uncut:
            runs.refuse_what_no_cut_fits(self)
        self._resolve(choices)

    def _walk(self, node: Node, value: Any, place: Place, declared: Node | None = None) -> None:
        declared = declared or node
        if isinstance(node, TensorSpec):
            self._tensor(node, Seen(place, node, declared, value, None))
        elif isinstance(node, nodes.Either):
            self._either(node, value, place, declared)
        elif isinstance(node, nodes.Own):
            self._walk(node.inner, value, place._replace(owner=str(place)))
        elif isinstance(node, nodes.Both):
            before = len(self.violations)
            for part in node.parts:
                if len(self.violations) == before:
                    self._walk(part, value, place)
        elif isinstance(node, nodes.Required):
            self.require_of_value(node, value, place)
        elif isinstance(node, nodes.Unread):
            seen = Seen(place, node, declared, value, None)
            self.skipped.append(Skipped("the annotation of", seen, node.why))
        elif isinstance(node, nodes.Tree):
            self._tree(node, Seen(place, node, declared, value, None))
        elif isinstance(node, nodes.Leaves):
            self._leaves(node, Seen(place, node, declared, value, None))
        elif isinstance(node, nodes.Branch):
            self._branch(node, Seen(place, node, node, value, None))
        elif closeness(node, value) < FITS:
            self._wrong_kind(node, declared, value, place)
        elif isinstance(node, nodes.Items):
            for index, (item, part) in enumerate(zip(node.items, value, strict=False)):
                self._walk(item, part, place.at("item", index))
        elif isinstance(node, nodes.Fields):
            for key, field in node.fields:
                self._field(field, value, key, place)
        elif isinstance(node, nodes.Each):
            self._each(node, Seen(place, node, declared, value, None))

    def _tensor(self, spec: TensorSpec, seen: Seen) -> None:
        self.seen.append(seen)
        try:
            seen.facts = describe(seen.value)
        except Unchecked as why:
            return self.skipped.append(Skipped("the spec of", seen, str(why)))
        except Exception as error:
            return self._unreadable(seen, error)
        if seen.facts is None:
            got = _with_article(show_value(seen.value, None))
            return self.add_violation("type", seen, f"{seen.place} is {got}, not a tensor.")
        self.match_tensor(spec, seen.facts, seen)

    def _field(self, node: Node, record: Any, key: Hashable, place: Place) -> None:
        if node == nodes.ANYTHING:
            return
        try:
            kind, item = container_access.field_of(record, key)
        except Exception as error:
            kind = "item" if isinstance(record, Mapping) else "attribute"
            return self._unreadable(Seen(place.at(kind, key), node, node, record, None), error)
        violations = len(self.violations)
        self._walk(node, item, place.at(kind, key))
        if item is None and self.violations[violations:] and (lack := _lack_of(record, kind, key)):
            self.violations[violations].sentence = f"{place} has {lack}"

    def _unreadable(self, seen: Seen, error: Exception) -> None:
        if is_device_error(error):
            raise error
        raised = f"{type(error).__name__}: {str(error)[:100]}"
        self.add_violation("type", seen, f"{seen.place} cannot be read ({raised}).")

    def _branch(self, node: nodes.Branch, seen: Seen) -> None:
        guard, condition = node.guard, show_condition(node.condition)
        if isinstance(guard, Unreadable):
            sentence = f"The spec of {seen.place} depends on {condition}, which cannot be read"
            seen.declared = nodes.ANYTHING
            return self.add_violation("type", seen, f"{sentence} ({guard.reason}).", condition)
        if isinstance(guard, Undecided) and not self.building:
            why = f"{guard.reason}. Any branch passes"
            self.skipped.append(Skipped("the condition in the spec of", seen, why))
        elif isinstance(guard, Unknown) and not self.building:
            seen.declared = node.inner
            wanted = f"{nodes.show(node.inner)}, the branch for {condition}"
            message = (f"{seen.place} fits only {wanted}, and that condition is false.",)
            self.demand(guard, "shape", seen, message)
        self._walk(node.inner, seen.value, seen.place, node)

    def _each(self, node: nodes.Each, seen: Seen) -> None:
        if node.length is not None:
            self._length(node.length, length_of(seen.value), seen)
        if node.item != nodes.ANYTHING:
            if _has_positions(seen.value):
                self.lists.append((seen, len(seen.value)))
            at, entries = seen.place.at, container_access.entries(seen.value)
            self._items(node.item, ((at("item", key, True), item) for key, item in entries))

    def _leaves(self, node: nodes.Leaves, seen: Seen) -> None:
        try:
            leaves = nests.leaves_of(seen.value, node.item)
        except Unchecked as why:
            return self.skipped.append(Skipped("the spec of", seen, str(why)))
        except Exception as error:
            return self._unreadable(seen, error)
        if node.length is not None:
            self._length(node.length, len(leaves), seen)
        if _has_positions(seen.value) and all(len(trail) == 1 for trail, _ in leaves):
            self.lists.append((seen, len(seen.value)))
        root, above, position, owner = seen.place
        places = (
            (Place(root, above + trail, position + nests.position_of(trail), owner), leaf)
            for trail, leaf in leaves
        )
        self._items(node.item, places)

    def _length(self, size: Size, length: int, seen: Seen) -> None:
        self.seen.append(seen)
        self.bindings.claim(Claim(Axis(size), length, seen, None))

    def _items(self, node: Node, items: Iterable[tuple[Place, Any]]) -> None:
        patience = len(self.bindings.pending) + MAX_VIOLATIONS
        for place, item in items:
            if len(self.violations) >= MAX_VIOLATIONS:
                break
            self._walk(node, item, place)
            if len(self.bindings.pending) > patience:  # so that a million bad items fail early
                self.settle_sizes()
                patience = 2 * len(self.bindings.pending) + MAX_VIOLATIONS

    def _tree(self, node: nodes.Tree, seen: Seen) -> None:
        leaves, structure = trees().flatten(seen.value, lambda part: _is_leaf(node.inner, part))
        place = seen.place
        for index, (trail, leaf) in enumerate(leaves):
            position = (*place.position, (node.structure, index))
            self._walk(
                node.inner, leaf, Place(place.root, place.trail + trail, position, place.owner)
            )
        if node.structure is not None:
            self.seen.append(seen)
            words = node.structure.split()
            if len(words) == 1:
                key = place.key(f"the structure {words[0]}")
                self.bindings.sizes.setdefault(key, Binding(structure, f"from {place}"))
            self._structures.append((seen, words, structure))

    def _compare_structures(self) -> None:
        waiting, self._structures = self._structures, []
        for seen, words, structure in waiting:
            keys = [seen.place.key(f"the structure {word}") for word in words if word != "..."]
            parts = [self.bindings.sizes[key].size for key in keys if key in self.bindings.sizes]
            open_end = "top" if words[0] == "..." else "bottom" if words[-1] == "..." else ""
            if len(parts) == len(keys) and not trees().has_structure(structure, parts, open_end):
                wanted = f"{' '.join(words)}, where that is {' '.join(map(str, parts))}"
                self.add_violation("structure", seen, f"{seen.place} is {structure}, not {wanted}.")

    def _wrong_kind(self, node: Node, declared: Node, value: Any, place: Place) -> None:
        # A record or a table may have a shape and a dtype too, and is no tensor for that.
        facts = _facts_if_readable(value) if kind_of(value) == "tensor" else None
        seen = Seen(place, node, declared, value, facts)
        self.seen.append(seen)
        got = "a tensor" if seen.facts and seen.facts.framework != "python" else None
        got = got or _with_article(show_value(value, seen.facts))
        kind, wanted = "structure", nodes.show(node)
        if isinstance(node, nodes.Items):
            wanted = f"a tuple or list of {len(node.items)}"
        elif isinstance(node, nodes.Fields):
            wanted = "a mapping or an object with those fields"
        elif isinstance(node, nodes.Each):
            wanted = "a sequence or mapping"
        else:
            kind = "type"
        self.add_violation(kind, seen, f"{place} is {got}, not {wanted}.")

    def _either(self, node: nodes.Either, value: Any, place: Place, declared: Node) -> None:
        if value is None and nodes.NOTHING in node.options:
            return
        scores = [closeness(option, value, self.declaration.sample) for option in node.options]
        best = tuple(
            o for o, score in zip(node.options, scores, strict=True) if score == max(scores)
        )
        others = [option for option in node.options if option != nodes.NOTHING]
        if max(scores) == FITS and len(best) > 1:
            self._choices.append(Choice(best, declared, value, place))
        elif max(scores) or len(others) == 1:
            self._walk(best[0] if max(scores) else others[0], value, place, declared)
        else:
            self._wrong_kind(node, declared, value, place)

    def _resolve(self, choices: list[Choice]) -> None:
        for index, choice in enumerate(choices):
            if len(self.violations) >= MAX_VIOLATIONS:
                return
            rest = choices[index + 1 :] if len(choices) - index <= _MAX_LOOKAHEAD else []
            if self._choose(choice, rest):
                return

    def _take(self, choice: Choice, option: Node) -> None:
        self._walk(option, choice.value, choice.place, choice.declared)
        self._finish()

    def _choose(self, choice: Choice, rest: list[Choice]) -> bool:
        """Take an alternative that fits and lets `rest` fit. Says whether `rest` is matched."""
        mark, violations = self.mark(), len(self.violations)
        closest: list[tuple[int, Node]] = []
        undecided: list[_Trial] = []
        for option in choice.options:
            self._take(choice, option)
            if self.waiting:
                self.settle_predicates(mark)
            closest.append((len(self.violations), option))
            if len(self.violations) == violations:
                trial = self._trial(option, mark)
                if trial.open or undecided or self.waiting_since(mark):
                    undecided.append(trial)
                elif not (rest and (trial.bound or self.uncut)) or self._trials > _MAX_TRIALS:
                    return False
                else:
                    self._trials += 1
                    self._resolve(rest)
                    if len(self.violations) == violations:
                        return True
            self.roll_back(mark)
        if len(undecided) > 1:
            self._leave_to_graph(choice, undecided)
        else:
            self._take(choice, min(closest, key=lambda pair: pair[0])[1])
        return False

    def _trial(self, option: Node, mark: Mark) -> _Trial:
        sizes = self.bindings.sizes
        bound = dict(islice(reversed(sizes.items()), len(sizes) - mark.sizes))
        why = "only the running graph knows which alternative applies"
        dropped = [
            *(("the rows of", claim.seen) for claim in self.rows[mark.lengths[4] :]),
            *(("the shape of", one.seen) for one in self.uncut if one not in mark.waiting[3]),
        ]
        skipped = [*self.skipped[mark.lengths[3] :], *(Skipped(*one, why) for one in dropped)]
        skipped += [one.skipped(why) for one in self.waiting_since(mark)]
        return _Trial(option, self.open[mark.lengths[2] :], bound, skipped)

    def _leave_to_graph(self, choice: Choice, trials: list[_Trial]) -> None:
        """Have the running graph check that one of the alternatives fits."""
        seen = Seen(choice.place, choice.declared, choice.declared, choice.value, None)
        conditions = [fold("and", [one.condition for one in trial.open]) for trial in trials]
        shape: tuple[Any, ...] = ()
        facts = seen.facts = _facts_if_readable(choice.value)
        if facts is not None and facts.backend.takes_static_shapes(facts):
            shape = (" Its shape is ", Unknown(facts.backend, "axes", facts.value, 0, None), ".")
        self.seen.append(seen)
        self.skipped += [skipped for trial in trials for skipped in trial.skipped]
        message = (f"{choice.place} matches none of {nodes.show(choice.declared)}.", *shape)
        self.demand(fold("or", conditions), "shape", seen, message)
        for key in dict.fromkeys(key for trial in trials for key in trial.bound):
            found = [trial.bound.get(key) for trial in trials]
            sizes = [one.size for one in found if one and not isinstance(one.size, tuple)]
            if len(sizes) < len(trials):
                self.bindings.uncertain.add(key)
                why = "only the running graph knows which alternative binds it"
                self.skipped.append(Skipped(f"the size {_name(key)} of", seen, why))
                continue
            size = sizes[-1]
            for condition, earlier in zip(conditions[-2::-1], sizes[-2::-1], strict=True):
                size = size if _same(earlier, size) else apply("where", condition, earlier, size)
            self.bindings.sizes[key] = Binding(size, f"from {choice.place}")
        self.settle()


def _lack_of(record: Any, kind: str, key: Hashable) -> str | None:
    """For a field that was read as `None`, the words that say it is missing, if it is."""
    if kind == "attribute":
        if isinstance(key, str) and hasattr(record, key):
            return None
        names = [name for name in dir(record) if not name.startswith("_")]
        return f"no attribute {key!r}.{did_you_mean(str(key), names[:100])}"
    keys = list(
        record.keys() if isinstance(record, Mapping) else dict(container_access.entries(record))
    )
    if key in keys:
        return None
    names = [name for name in keys[:100] if isinstance(name, str)]
    return f"no key {key!r}.{did_you_mean(str(key), names)}"


def _is_leaf(node: Node, value: Any) -> bool:
    if isinstance(node, nodes.Either):
        return any(_is_leaf(option, value) for option in node.options)
    if node == nodes.ANYTHING or closeness(node, value) < FITS:
        return False
    if isinstance(node, nodes.Each):
        return all(_is_leaf(node.item, item) for _, item in container_access.entries(value))
    if isinstance(node, (nodes.Both, nodes.Own)):
        return all(_is_leaf(part, value) for part in nodes.children(node))
    return not isinstance(node, nodes.Items) or all(map(_is_leaf, node.items, value))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Unknown) and isinstance(b, Unknown):
        return a.op == b.op == "axis" and a.args[0] is b.args[0] and a.args[1] == b.args[1]
    return bool(a == b)


def _name(key: Hashable) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def _with_article(noun: str) -> str:
    return noun if noun == "None" else f"{'an' if noun[:1].lower() in 'aeio' else 'a'} {noun}"
