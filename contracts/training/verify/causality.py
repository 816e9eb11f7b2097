"""Whether the output at one position depends on the inputs at later ones."""

from __future__ import annotations

from tensor_contracts.enforce.errors import Violation
from tensor_contracts.enforce.report.record import Report, heading_for
from tensor_contracts.training.verify.partial_change import NotComparable, PartialChange
from tensor_contracts.training.verify.trials import Runner, Trial

_MAX_CUTS = 16


def check_causality(runner: Runner, passed: Trial, name: str) -> str:
    """Keep the first positions, change the later ones, and compare. Gives what was shown."""
    change = PartialChange(runner, passed, "causal", name, every_axis=True)
    try:
        change.begin("positions")
        for cut in _cuts(change.count):
            if (leak := change.leak_into(range(cut))) is not None:
                raise _report(change.title, passed, name, cut, *leak).error()
        if not (
            change.changed_the_output or change.in_doubt
        ):  # as where the last layer starts at 0
            raise NotComparable(f"its output stayed the same at every position of {name}")
        if change.in_doubt:
            raise NotComparable(
                f"{change.in_doubt} changes with later positions, but by no more than half "
                "precision may round. Verify the model in float32"
            )
    except NotComparable as why:
        return change.give_up(why)
    return change.conclude(f"No output depends on a later position of {name}.")


def _cuts(count: int) -> list[int]:
    """How many positions to keep, in turn: each number, or those at the ends and in the middle."""
    few, middle = _MAX_CUTS // 4, count // 2
    some = {*range(1, few + 1), *range(middle - few, middle + few), *range(count - few, count)}
    return [cut for cut in range(1, count) if cut in some or count <= _MAX_CUTS]


def _report(title: str, passed: Trial, name: str, cut: int, path: str, by: float) -> Report:
    where = "at position 0" if cut == 1 else f"up to position {cut - 1}"
    actual = f"changed by up to {by:.3g}"
    sentence = (
        f"The output is not causal along {name}: {path} {where} {actual} when only later "
        "positions changed."
    )
    remarks = [
        f"verify tried {passed.plan}, with dropout and batch statistics off.",
        f"Hint: Something looks ahead along {name}. Is the causal mask missing, transposed or off "
        f"by one, is a convolution padded on both sides, or is a mean or a norm taken over {name}?",
    ]
    violation = Violation(path, "causal", f"causal along {name}", actual)
    return Report(heading_for(title), [sentence], [violation], remarks=remarks)
