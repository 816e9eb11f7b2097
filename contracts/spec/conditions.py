"""The condition in `[n n] if full_cov else [n]`: how it is written, read and shown."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tensor_contracts.spec.expressions import ExpressionParser
from tensor_contracts.spec.sizes import Read

TRUTH, ABSENCE = FLAG_USES = ("truth", "absence")
"""The uses of a `Read` that is a flag: whether its value is true, and whether it is `None`."""

_WHAT_IT_MAY_BE = (
    "A condition is an argument or an attribute, with not, and, or, is None and is not None."
)
_KEYWORDS = frozenset({"if", "else", "and", "or", "is"})
_CLOSING = {"(": ")", "{": "}"}


class Logic(NamedTuple):
    """The "not" of one condition, or the "and" or the "or" of several."""

    operator: str
    operands: tuple[Condition, ...]


Condition: TypeAlias = Read | Logic


def negated(condition: Condition) -> Condition:
    if isinstance(condition, Logic) and condition.operator == "not":
        return condition.operands[0]
    return Logic("not", (condition,))


def joined(operator: str, conditions: list[Condition]) -> Condition:
    return conditions[0] if len(conditions) == 1 else Logic(operator, tuple(conditions))


def flags_in(condition: Condition) -> Iterator[Read]:
    """What `condition` reads, repeats included."""
    if isinstance(condition, Read):
        yield condition
    else:
        for operand in condition.operands:
            yield from flags_in(operand)


def show_condition(condition: Condition, within: str = "or") -> str:
    """`condition` as it would be written, as an operand of `within`."""
    if isinstance(condition, Read):
        return f"{condition} is None" if condition.use == ABSENCE else str(condition)
    operator, operands = condition
    if operator == "not":
        if isinstance(operands[0], Read) and operands[0].use == ABSENCE:
            return f"{operands[0]} is not None"
        return f"not {show_condition(operands[0], operator)}"
    text = f" {operator} ".join(show_condition(one, operator) for one in operands)
    return text if within in ("or", operator) else f"({text})"


class ConditionParser(ExpressionParser):
    """Parses one condition, from the current token. The precedence is Python's."""

    def condition(self) -> Condition:
        alternatives = [self._conjunction()]
        while self.accept("or"):
            alternatives.append(self._conjunction())
        return joined("or", alternatives)

    def _conjunction(self) -> Condition:
        parts = [self._negation()]
        while self.accept("and"):
            parts.append(self._negation())
        return joined("and", parts)

    def _negation(self) -> Condition:
        is_negated = False
        while self.accept("not"):
            is_negated = not is_negated
        condition = self._flag()
        return negated(condition) if is_negated else condition

    def _flag(self) -> Condition:
        if self.token in _CLOSING:
            self._descend()
            opening = self.take()
            condition = self.condition()
            self.expect(_CLOSING[opening], f"to close {opening}")
            self._depth -= 1
            return condition
        if not self.token.isidentifier() or self.token.lower() in _KEYWORDS:
            raise self.error(_WHAT_IT_MAY_BE)
        flag = self.path(TRUTH, items=True)
        if self.token.lower() not in ("", *_KEYWORDS, *_CLOSING.values(), "|"):
            raise self.error(f"Unexpected {self.token[:30]!r}. {_WHAT_IT_MAY_BE}")
        if not self.accept("is"):
            return flag
        is_negated = self.accept("not")
        if not self.accept("none"):
            raise self.error(f"Expected None. {_WHAT_IT_MAY_BE}")
        flag = flag._replace(use=ABSENCE)
        return negated(flag) if is_negated else flag
