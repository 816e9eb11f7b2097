"""Grouping what is wrong with samples by its cause."""

from __future__ import annotations

import re
import traceback
from array import array
from collections.abc import Hashable
from typing import NamedTuple

from tensor_contracts.backends.locations import location
from tensor_contracts.data.samples import ROOT
from tensor_contracts.enforce.bindings import Comparison
from tensor_contracts.enforce.errors import ContractError, Violation
from tensor_contracts.enforce.hints import hints_for
from tensor_contracts.enforce.matcher import Matcher

MAX_VIOLATIONS = 1000
_MAX_CAUSES = 100
_MAX_TEXT = 240


class Complaint(NamedTuple):
    """A violation in words. Those of one cause have the same `key`."""

    key: Hashable
    violation: Violation
    sentence: str
    hint: str = ""


class Group:
    """The samples that share a cause: the place of each, and the first complaints in full."""

    def __init__(self) -> None:
        self.count = 0
        self.positions = array("I")
        self.first: list[tuple[int, Complaint]] = []


class Causes(dict[Hashable, Group]):
    """Past a limit, further causes share one group, whose key is `None`."""

    def add(self, position: int, complaints: list[Complaint]) -> None:
        for complaint in complaints:
            group = self._group(complaint.key)
            if len(group.first) < MAX_VIOLATIONS:
                group.first.append((position, complaint))
            if not group.positions or group.positions[-1] != position:
                group.positions.append(position)
            group.count += 1

    def absorb(self, other: Causes, offset: int) -> None:
        for key, theirs in other.items():
            group = self._group(key)
            room = MAX_VIOLATIONS - len(group.first)
            group.first += [(position + offset, one) for position, one in theirs.first[:room]]
            group.positions.extend(position + offset for position in theirs.positions)
            group.count += theirs.count

    def _group(self, key: Hashable) -> Group:
        if key not in self:
            return self.setdefault(key if len(self) < _MAX_CAUSES else None, Group())
        return self[key]


def complaints_of(matcher: Matcher, known: Causes) -> list[Complaint]:
    """One for each fault. Hints take time, so they are sought only for a cause not yet `known`."""
    found = []
    for fault in matcher.faults:
        path = str(fault.seen.place)
        detail: Hashable = (fault.expected, fault.actual)
        if isinstance(fault.evidence, Comparison):
            detail = (fault.evidence.claim.axis, fault.evidence.claim.index)
        elif fault.kind == "value":
            detail = fault.expected.partition(" with ")[0]
        elif fault.kind in ("type", "structure"):
            detail = (fault.expected, re.split(r"\[| of \d", fault.actual)[0])
        key = (_without_numbers(path) if fault.seen.place.position else path, fault.kind, detail)
        violation = Violation(path, fault.kind, fault.expected, fault.actual)
        found.append(Complaint(key, violation, one_line(fault.sentence)))
    if len(known) < _MAX_CAUSES and any(one.key not in known for one in found):
        found[0] = found[0]._replace(hint=one_line(" ".join(hints_for(matcher))))
    return found


def complaints_of_error(error: Exception) -> list[Complaint]:
    """For a sample that could not be read. It may have broken a contract beneath the dataset."""
    text = words_of(error)
    if isinstance(error, ContractError) and error.violations:
        keys = [(_without_numbers(v.path), v.kind, v.expected) for v in error.violations]
        return [Complaint(key, v, text) for key, v in zip(keys, error.violations, strict=True)]
    key, sentence = (type(error).__name__, _without_numbers(text)[:60]), f"It raised {text}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        ours = str(frame.f_globals.get("__name__")).startswith("tensor_contracts.")
        if not (ours or "site-packages" in file or file.startswith(_STANDARD_LIBRARY)):
            # The text often holds a file's name, so the user's line tells causes apart better.
            key = (type(error).__name__, location(file, line))
            sentence += f" ({key[1]})"
            break
    return [Complaint(key, Violation(ROOT, "error", "a sample", text), sentence)]


_STANDARD_LIBRARY = (traceback.__file__.removesuffix("traceback.py"), "<frozen")


def words_of(error: BaseException) -> str:
    """An exception in one line, without what TensorFlow and loader workers put around it."""
    name = type(error).__name__
    text = "".join(traceback.format_exception_only(type(error), error)).partition(": ")[2]
    if "Contract violated" in text:
        text = text[text.rindex("Contract violated") :].partition("\n\n")[0]
    elif text.startswith(f"Caught {name} in DataLoader worker"):
        text = text.rpartition(f"{name}: ")[2]
    text = re.sub(r"\{\{function_node .*?\}\} |\s*\[\[\{\{node .*|\s*\[Op:.*", "", text, flags=re.S)
    return one_line(f"{name}: {text}" if text.strip() else name)


def one_line(text: str) -> str:
    """Short, and with nothing that a terminal would act on."""
    text = " ".join(text[: 8 * _MAX_TEXT].split())
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "*", text)
