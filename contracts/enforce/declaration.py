"""Everything that one contract declares, parsed and checked against itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from tensor_contracts.enforce.predicate_calls import PredicateCall
from tensor_contracts.spec import name_checks
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.expressions import parse_requirement
from tensor_contracts.spec.nodes import NOTHING, Either, Node, Required, TensorSpec, descendants
from tensor_contracts.spec.parser import parse_device
from tensor_contracts.spec.predicates import Predicate, predicates_in
from tensor_contracts.spec.sizes import Read
from tensor_contracts.spec.structures import Written, node_of

SAME = "same"


class Declaration:
    """`forms` are the specs of the arguments; `parameters` are all that a spec may read.

    `require` has the comparisons of sizes, and `calls` the predicates. `admit` is offered each
    name that a spec reads, and may add it to `parameters`.
    """

    def __init__(
        self,
        title: str,
        forms: Mapping[str, Written],
        returns: Written = "...",
        *,
        device: str | None = None,
        require: Sequence[str] = (),
        calls: Sequence[PredicateCall] = (),
        parameters: Collection[str] = (),
        admit: Callable[[str], object] | None = None,
        given: Collection[str] | None = (),
        sample: bool = False,
    ) -> None:
        self.title = title
        self.forms, self.returns_form, self.sample = dict(forms), returns, sample
        self.nodes = {name: node_of(form) for name, form in forms.items()}
        self.returns = node_of(returns)
        self.requirements = [(text, one) for text in require for one in parse_requirement(text)]
        self.before_the_body = tuple(one for one in calls if not one.takes_the_result)
        self.after_the_body = tuple(one for one in calls if one.takes_the_result)
        self.device: NamedDevice | Read | str | None = None
        uses = [use for form in (*forms.values(), returns) for use in _uses_in(form)]
        uses += [name_checks.Use(comparison, text) for text, comparison in self.requirements]
        if device is not None and device.strip().lstrip("@").lower() == SAME:
            self.device = SAME
        elif device is not None:
            self.device = parse_device(device)
            uses.append(name_checks.Use(self.device, device))
        if admit is not None:
            for read in name_checks.reads_in(uses):
                if read.use != "device":  # or @cdua would be a keyword
                    admit(read.root)
        self.reads = name_checks.validate(uses, parameters, given)
        self.warned: set[Hashable] = set()
        self.unchecked: list[str] = []  # every sentence that an UncheckedWarning has given

    def has_value_clauses(self) -> bool:
        return bool(self.predicates) or any(map(_has_clauses, self._all_nodes()))

    @functools.cached_property
    def predicates(self) -> tuple[Predicate, ...]:
        """Those of the contract, and those of its specs."""
        found = [call.predicate for call in (*self.before_the_body, *self.after_the_body)]
        return (*found, *predicates_in((*self.forms.values(), self.returns_form)))

    @functools.cached_property
    def can_be_deferred(self) -> bool:
        """False for a sample, which is named as it is read, and where values choose a spec."""
        choices = (node for node in self._all_nodes() if isinstance(node, Either))
        rivals = (one for one in choices if sum(x != NOTHING for x in one.options) > 1)
        return not self.sample and not any(
            _has_clauses(x) for one in rivals for x in descendants(one)
        )

    def _all_nodes(self) -> Iterator[Node]:
        return (n for root in (*self.nodes.values(), self.returns) for n in descendants(root))


def _uses_in(form: Written) -> Iterable[name_checks.Use]:
    node = node_of(form)
    return _uses_in_tensor(form) if isinstance(node, TensorSpec) else name_checks.uses_in(node)


@functools.lru_cache(maxsize=4096)
def _uses_in_tensor(form: Written) -> tuple[name_checks.Use, ...]:
    """Only these can be shared: the uses in alternatives say which choice they belong to."""
    return tuple(name_checks.uses_in(node_of(form)))


def _has_clauses(node: Node) -> bool:
    if isinstance(node, Required):
        return bool(node.predicates)
    return isinstance(node, TensorSpec) and bool(node.clauses)
