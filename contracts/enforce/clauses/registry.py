"""The value clauses that a spec may use."""

from __future__ import annotations

from tensor_contracts.backends.value_tests import RULES
from tensor_contracts.enforce.clauses.clause import ValueClause
from tensor_contracts.enforce.clauses.finite import Finite
from tensor_contracts.enforce.clauses.norm import Norm
from tensor_contracts.enforce.clauses.not_all import NotAll
from tensor_contracts.enforce.clauses.sorted import Sorted
from tensor_contracts.enforce.clauses.sums import ExpSums, Sums
from tensor_contracts.enforce.clauses.unique import Unique
from tensor_contracts.enforce.clauses.whole import Whole
from tensor_contracts.enforce.clauses.within import Within
from tensor_contracts.spec.value_clauses import CLAUSES, Clause


def register(clause: type[ValueClause]) -> None:
    """Make `clause` known to the parser and to every backend."""
    words = (clause.word, *clause.other_spellings)
    if clause.__abstractmethods__:
        raise TypeError(f"{clause.__name__} lacks {', '.join(sorted(clause.__abstractmethods__))}.")
    if taken := CLAUSES.keys() & words:
        raise ValueError(f"There is already a clause that opens with {min(taken)!r}.")
    RULES[clause.word] = clause
    CLAUSES.update(dict.fromkeys(words, clause))


def as_value_clause(clause: Clause) -> ValueClause:
    """A parsed clause as its whole class, of which `spec` knows only how it is written."""
    assert isinstance(clause, ValueClause)  # `register` takes no other
    return clause


register(Finite)
register(Within)
register(Sums)
register(ExpSums)
register(Norm)
register(Sorted)
register(Unique)
register(Whole)
register(NotAll)
