"""Whether the output for one sample depends on the other samples of its batch."""

from __future__ import annotations

from tensor_contracts.enforce.errors import Violation
from tensor_contracts.enforce.report.record import Report, heading_for
from tensor_contracts.training.verify.partial_change import NotComparable, PartialChange
from tensor_contracts.training.verify.trials import Runner, Trial


def check_independence(runner: Runner, passed: Trial, name: str) -> str:
    """Keep one sample, change all the others, and compare. Gives what was shown, in words."""
    change = PartialChange(runner, passed, "independent", name, every_axis=False)
    try:
        change.begin("samples")
        for index in (0, change.count - 1):
            if (leak := change.leak_into(range(index, index + 1))) is not None:
                raise _report(change.title, passed, name, index, *leak).error()
    except NotComparable as why:
        return change.give_up(why)
    return change.conclude(f"The samples along {name} are independent.")


def _report(title: str, passed: Trial, name: str, index: int, path: str, by: float) -> Report:
    actual = f"changed by up to {by:.3g}"
    sentence = (
        f"The samples along {name} are not independent: {path} for sample {index} "
        f"{actual} when only the other samples changed."
    )
    remarks = [
        f"verify tried {passed.plan}, with dropout and batch statistics off.",
        f"Hint: Something mixes along {name}. Is an attention or recurrent layer missing "
        "batch_first=True, or is a softmax, mean or reshape on the wrong axis?",
    ]
    violation = Violation(path, "independent", f"independent along {name}", actual)
    return Report(heading_for(title), [sentence], [violation], remarks=remarks)
