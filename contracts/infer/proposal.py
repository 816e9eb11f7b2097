"""From the recorded calls of a function to the contract that is offered for it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensor_contracts.infer.code import other_paths
from tensor_contracts.infer.code.definitions import Definition
from tensor_contracts.infer.code.reader import Reading, read_function
from tensor_contracts.infer.recording.calls import Call
from tensor_contracts.infer.recording.outlines import Outline
from tensor_contracts.infer.sizes import formulas, roles, ties
from tensor_contracts.infer.sizes.drafts import Draft, Seen, TensorDraft
from tensor_contracts.infer.sizes.groups import Groups
from tensor_contracts.infer.sizes.naming import name_axes
from tensor_contracts.infer.sizes.replay import refused_calls
from tensor_contracts.infer.sizes.structures import Context, Drafter
from tensor_contracts.spec.structures import Written, any_of

_OF_A_MODEL = re.compile(r"(?i)(^|_)(params|variables|grads|opt_state|state_dict|checkpoint)$")


class Subject(NamedTuple):
    """What is known of a function besides its calls."""

    definition: Definition | None = None  # if its source is at hand
    defaults_to_none: Collection[str] = ()
    left_out: Collection[str] = ()  # *args and **kwargs, which are mostly passed on
    is_stock: bool = False  # whether it is a layer of a framework
    is_dataset: bool = False  # whether its results are samples
    gives_batches: bool = False  # whether those are batches


class Proposal(NamedTuple):
    """The specs of the parameters and of the result.

    Each of the `notes` is what was left out, or "" for the whole contract, and why.
    """

    forms: dict[str, Written]
    returns: Written = "..."
    notes: Sequence[tuple[str, str]] = ()
    drafts: dict[str, Draft] = {}

    @property
    def is_empty(self) -> bool:
        return not self.forms and self.returns == "..."


def propose(subject: Subject, calls: Sequence[Call]) -> Proposal:
    """The contract, which has passed each of the calls when they were replayed."""
    if subject.is_dataset:  # the spec of a sample reads no attributes
        calls = [call._replace(paths=(), numbers=()) for call in calls]
    passed = [call for call in calls if not call.raised]
    if not passed:
        return _nothing("every call of it raised an error")
    drafts, reading, notes = _drafts(subject, passed)
    tensors = [tensor for draft in drafts.values() for tensor in draft.tensors()]
    if not subject.is_dataset and not any(
        one.axes or one.run for one in tensors if not one.is_length
    ):
        return Proposal({}, notes=notes) if notes else _nothing("its only tensors are scalars")
    _settle_sizes(subject, tensors, passed, reading)
    for attempt in ("as found", "with no relations"):
        for axis in (axis for one in tensors for axis in one.axes if attempt != "as found"):
            axis.text = "_"
        forms = {x: draft.form(x in subject.defaults_to_none) for x, draft in drafts.items()}
        returns = forms.pop("return", "...")
        forms = {name: form for name, form in forms.items() if form != "..."}
        implied = {
            x: any_of(f, "None") if x in subject.defaults_to_none else f for x, f in forms.items()
        }
        refused = refused_calls(implied, returns, calls, subject.is_dataset)
        if not refused:
            return Proposal(forms, returns, notes, drafts)
        if all(call.raised for call in refused):
            return _nothing(f"a contract would replace the {refused[0].raised} that it raised")
    return _nothing("no contract was found that holds for all of its calls")


def _nothing(why: str) -> Proposal:
    return Proposal({}, notes=[("", why)])


def _drafts(
    subject: Subject, calls: Sequence[Call]
) -> tuple[dict[str, Draft], Reading, list[tuple[str, str]]]:
    definition = None if subject.is_stock else subject.definition
    places: dict[str, Seen] = {}
    for number, call in enumerate(calls if not subject.is_dataset else ()):
        for name, outline in zip(call.names, call.arguments, strict=True):
            places.setdefault(name, []).append((number, outline))
    places = {x: seen for x, seen in places.items() if any(one.has_tensors() for _, one in seen)}
    notes = {x: "it is *args or **kwargs" for x in places if x in subject.left_out}
    notes |= {x: "its structure is that of a model" for x in places if _is_of_a_model(x, places[x])}
    context = Context(is_sample=subject.is_dataset)
    if definition is not None:
        none, unpacked = (
            other_paths.may_be_none(definition),
            other_paths.unpacked_parameters(definition),
        )
        context = Context(none, unpacked, subject.is_dataset)
        for name in other_paths.may_be_no_tensor(definition) & places.keys():
            if not any(one.kind == "number" for _, one in places[name]):
                notes[name] = "its default or annotation allows for more than was seen"
    drafter = Drafter(context)
    drafts = drafter.draft_all({x: seen for x, seen in places.items() if x not in notes})
    values = {name: draft.for_the_reader() for name, draft in drafts.items()}
    paths = {path for call in calls for path in call.paths}
    reading = read_function(definition, values, paths, subject.is_stock)
    places["return"] = [(number, call.result) for number, call in enumerate(calls)]
    kinds = {_kind_of(call.result) for call in calls if call.result.kind != "none"}
    if definition is not None and other_paths.may_give_more(definition, kinds):
        notes["return"] = "it has a return statement that was not seen to run"
    else:
        drafts |= drafter.draft_all({"return": places["return"]}, reading.result)
    for name, seen in places.items():
        if not any(one.has_tensors() for _, one in seen):
            notes.pop(name, None)
        elif name not in drafts:
            notes.setdefault(name, "it holds too many tensors to list")
        elif not drafts[name].tensors():
            notes[name] = "it has held values of different kinds"
    said = [("the result" if x == "return" else x, why) for x, why in notes.items()]
    return drafts, reading, said


def _is_of_a_model(name: str, seen: Seen) -> bool:
    return bool(_OF_A_MODEL.search(name)) and any(one.parts for _, one in seen)


def _kind_of(result: Outline) -> int | str:
    if result.kind == "items":
        return len(result.parts)
    is_scalar = result.kind in ("tensor", "number") and not result.sizes
    return "scalar" if is_scalar else "fields" if result.kind == "fields" else "other"


def _settle_sizes(
    subject: Subject, tensors: list[TensorDraft], calls: Sequence[Call], reading: Reading
) -> None:
    returned = other_paths.names_of_results(subject.definition) if subject.definition else {}
    labels = {one: returned.get(one.path) or one.label for one in tensors}
    is_sample = subject.is_dataset and not subject.gives_batches
    company = roles.company_of(labels, reading.words, is_sample)
    groups = Groups([axis for one in tensors for axis in one.axes], calls)
    for tensor, label in labels.items():
        for axis, role in zip(
            tensor.axes, roles.roles_of(tensor, label, is_sample, company), strict=True
        ):
            axis.role = role
            if reading.may_change_width and role in roles.WIDTHS and axis.is_guessed:
                axis.by_code = reading.evidence.decided()
        if roles.is_of_boxes(tensor, label) and (corners := groups.get(tensor.axes[-1].symbol)):
            corners.formula = 4
    ties.tie_by_code(groups, tensors, reading.evidence)
    ties.tie_by_variation(groups)
    ties.tie_by_place(groups, tensors, [x for x in tensors if roles.has_no_batch(x, labels[x])])
    ties.tie_by_broadcast(groups, tensors, reading.evidence)
    formulas.read_attributes(groups)
    formulas.find_arithmetic(groups, reading.words)
    formulas.make_readable(groups)
    name_axes(groups)
