"""Choosing the branch of each `a if flag else b` in a spec, from what one call's flags are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tensor_contracts.backends.unknown import Unknown, apply
from tensor_contracts.enforce.match.reads import Undecided, Unreadable
from tensor_contracts.spec import nodes
from tensor_contracts.spec.conditions import (
    FLAG_USES,
    Condition,
    joined,
    negated,
    show_condition,
)
from tensor_contracts.spec.nodes import Branch, Conditional, Node
from tensor_contracts.spec.sizes import Read


def has_flags(reads: Iterable[Read]) -> bool:
    """Whether any of a declaration's reads is for a condition."""
    return any(read.use in FLAG_USES for read in reads)


def choose(node: Node, reads: Mapping[Read, Any]) -> Node:
    """`node`, with a `Branch` in the place of each `Conditional`.

    Where a flag is a traced tensor, the branches that it leaves open become alternatives.
    """
    if not isinstance(node, Conditional):
        return nodes.with_children(node, lambda child: choose(child, reads))
    taken = [replace(one, inner=choose(one.inner, reads)) for one in open_branches(node, reads)]
    return taken[0] if len(taken) == 1 else nodes.Either(tuple(taken))


def open_branches(node: Conditional, reads: Mapping[Read, Any]) -> list[Branch]:
    """The branches that the flags do not rule out. That is one, unless a flag is traced."""
    taken: list[Branch] = []
    passed_over: list[Condition] = []
    for index, inner in enumerate(node.branches):
        own = list(node.conditions[index : index + 1])
        truth = _truth(own[0], reads) if own else True
        if isinstance(truth, Unreadable):
            return [Branch(nodes.ANYTHING, own[0], truth)]
        if truth is not False:
            guard = _truth(joined("and", passed_over + own), reads)
            # Its own condition tells a branch from the others, unless an earlier one is open.
            shown = own if own and not taken else passed_over + own
            taken.append(Branch(inner, joined("and", shown), guard))
        if truth is True:
            break
        passed_over.append(negated(own[0]))
    return taken


def _truth(condition: Condition, reads: Mapping[Read, Any]) -> Any:
    """A bool, an `Unknown`, `Undecided` or `Unreadable`. As in Python, it stops once it knows."""
    if isinstance(condition, Read):
        return reads[condition]
    operator, operands = condition
    if operator == "not":
        truth = _truth(operands[0], reads)
        if isinstance(truth, Unknown):
            return _opposite(truth)
        return not truth if isinstance(truth, bool) else truth
    decisive = operator == "or"
    so_far: Any = not decisive
    for operand in operands:
        truth = _truth(operand, reads)
        if truth is decisive or (isinstance(truth, Unreadable) and isinstance(so_far, bool)):
            return truth
        if isinstance(truth, (Undecided, Unreadable)):
            so_far = Undecided(truth.reason)
        elif not isinstance(so_far, Undecided):
            so_far = apply(operator, so_far, truth)
    return so_far


def _opposite(truth: Unknown) -> Any:
    if truth.op in ("and", "or"):
        return apply("or" if truth.op == "and" else "and", *map(_opposite, truth.args))
    return apply("!=" if truth.op == "==" else "==", *truth.args)


def remark_on(declared: Node) -> str:
    """A sentence, with a leading space, that says which branch applied; empty if there is none."""
    if not isinstance(declared, Branch):
        return ""
    return f" This is the branch for {show_condition(declared.condition)}."
