"""Carrying what is declared of a method over to an override, whose parameters may differ."""

from __future__ import annotations

from tensor_contracts.enforce.call.parameters import (
    EITHER,
    MANY_KEYWORDS,
    MANY_POSITIONS,
    MISSING,
    Parameters,
    Slot,
)
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.predicate_calls import PASS, RESULT, SKIP, Take
from tensor_contracts.spec.structures import any_of


class Override:
    """Finds each parameter of an overridden method, `base`, among those of its override, `own`.

    That is the parameter of the same name, or else the one at the same position. Failing both, it
    is in `*args` or `**kwargs`, or the override does not take it, and it then has its old default.
    """

    def __init__(self, base: Parameters, own: Parameters) -> None:
        self.base, self._own = base, own
        self.unchecked: dict[str, str] = {}  # by the name of a parameter of `base`: why
        self._spare = next((slot for slot in own.written if slot.kind == MANY_POSITIONS), None)
        # The arguments of two constructors have nothing to do with each other but by name.
        self._by_position = getattr(base.function, "__name__", "") != "__init__"
        if self._spare is not None:
            own.exact = False  # so that the wrapper has the arguments by position

    def declaration(self, declared: Declaration, arguments: ContractArguments) -> Declaration:
        """What `declared`, which is about the parameters of `base`, says of the override."""
        own, forms = self._own, {}
        for name, form in declared.forms.items():
            if (found := self._find(name)) is not None:
                forms[found] = any_of(form, "None") if own.defaults[found] is None else form
        if self.base.rest in declared.forms:  # whose spec is not for those that `base` names
            for name in self.base.keywords:
                self._find(name)
        roots = {read.root: self._find(read.root) for read in declared.reads}
        own.aliases = {root: found for root, found in roots.items() if found and found != root}
        calls = [
            call._replace(takes=tuple(map(self._take, call.takes)))
            for call in (*declared.before_the_body, *declared.after_the_body)
        ]
        return Declaration(
            declared.title,
            forms,
            declared.returns_form,
            device=arguments.device,
            require=arguments.comparisons,
            calls=calls,
            parameters=roots,
            given=None,
        )

    def _take(self, take: Take) -> Take:
        if take.source == RESULT:
            return take
        found = self._find(take.source) or take.source
        may_be_absent = found in self._own.passed_on and self.base.defaults[take.source] is MISSING
        if_none = SKIP if may_be_absent and take.if_none == PASS else take.if_none
        return Take(found, take.keyword, if_none)

    def _find(self, name: str) -> str | None:
        """The override's name for the parameter `name`; `None` for `*args` that it spells out."""
        own, slot = self._own, self.base.slots[name]
        if slot.kind in (MANY_POSITIONS, MANY_KEYWORDS):
            return self._find_many(slot)
        if name in own.slots:
            return name
        position, default = slot.position, self.base.defaults[name]
        default = None if default is MISSING else default
        if slot.kind <= EITHER and (self._by_position or position == 0):
            if self._spare is not None and position >= self._spare.position:
                own.add_keyword(name, position, default)
                return name
            if (other := self._renamed(slot)) is not None:
                return other
        own.add_keyword(name, None, default)
        return name

    def _renamed(self, slot: Slot) -> str | None:
        own, base = self._own, self.base
        other = own.written[slot.position] if slot.position < len(own.written) else None
        if other is None or other.kind > EITHER or other.name in base.signature.parameters:
            return None
        default, theirs = base.defaults[slot.name], own.defaults[other.name]
        if default is MISSING or type(default) is type(theirs):
            return other.name
        if own.rest is None:
            self.unchecked[slot.name] = (
                f"the inherited spec of {slot.name}: {other.name} is in its place, but has another "
                "kind of default. Give them one name if they are one parameter"
            )
        return None

    def _find_many(self, slot: Slot) -> str | None:
        if slot.kind == MANY_KEYWORDS and self._own.rest is not None:
            return self._own.rest
        if slot.kind == MANY_POSITIONS and self._spare and self._spare.position == slot.position:
            return self._spare.name
        stars = "*" if slot.kind == MANY_POSITIONS else "**"
        self.unchecked[slot.name] = (
            f"the inherited spec of {stars}{slot.name}: the override takes other parameters"
        )
        return None
