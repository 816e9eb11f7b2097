"""Finding a greater length that the target runs on, at a small cost and with no risk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensor_contracts.backends.protocols.tensors import Facts
from tensor_contracts.observe.walk import walk
from tensor_contracts.training.verify.elements import Infeasible
from tensor_contracts.training.verify.inputs import Plan
from tensor_contracts.training.verify.sizes import Sizes
from tensor_contracts.training.verify.trials import Runner, Trial

_LENGTHS = (320, 96, 32)  # past the usual windows, and divisible by the usual chunks
_MAX_INPUT, _MAX_RESULT = 2**20, 2**25  # elements


def longer_trial(
    runner: Runner, first: Trial, name: str, passed: Sequence[Sizes], pinned: set[str]
) -> Trial | None:
    """A trial that passes with `name` greater than in the `first`; `None` if there is none.

    `passed` are the sizes that are known to work.
    """
    names, count = runner.names, first.plan.sizes[name]
    if name in pinned or name in names.many:
        return None
    given, returned = _tensors_in(runner.inputs(first.plan).arguments), _tensors_in(first.result)
    longest = int(count * min(_MAX_INPUT / _elements(given), _MAX_RESULT / _elements(returned)))
    # An index past the end of a table of positions would end all work on an accelerator.
    if any(facts.device and facts.device.kind != "cpu" for facts in (*given, *returned)):
        longest = min(longest, max(sizes[name] for sizes in passed))
    batches = names.batches - names.many - {name}
    smallest = min(passed, key=lambda sizes: sum(sizes[one] for one in batches))
    tried = set()
    for length in _LENGTHS:
        sizes = names.nearest(smallest | {name: min(length, longest)}, pinned)
        if sizes is None or not count < sizes[name] <= longest or sizes[name] in tried:
            continue
        tried.add(sizes[name])
        try:
            trial = runner.attempt(Plan(sizes))
        except Infeasible:
            continue
        if trial.error is None:
            return trial
    return None


def _tensors_in(value: Any) -> list[Facts]:
    return [facts for _, facts in walk(value).tensors]


def _elements(tensors: list[Facts]) -> int:
    shapes = ([size for size in one.shape or () if isinstance(size, int)] for one in tensors)
    return max(sum(map(math.prod, shapes)), 1)
