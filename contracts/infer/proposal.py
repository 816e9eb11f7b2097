"""From the recorded calls of a function to the contract that is offered for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensor_contracts.infer.code import other_paths
from tensor_contracts.infer.code.definitions import Definition, words_in
from tensor_contracts.infer.code.other_paths import Path
from tensor_contracts.infer.code.reader import Reading, read_function, read_stock_layer
from tensor_contracts.infer.recording.calls import Call
from tensor_contracts.infer.recording.outlines import Outline
from tensor_contracts.infer.sizes import formulas, left_out, roles, ties
from tensor_contracts.infer.sizes.drafts import AxisDraft, Draft, Seen, TensorDraft
from tensor_contracts.infer.sizes.groups import Groups
from tensor_contracts.infer.sizes.naming import name_axes
from tensor_contracts.infer.sizes.replay import refused_calls
from tensor_contracts.infer.sizes.structures import Context, Drafter
from tensor_contracts.spec.structures import Written, any_of

_DIFFERENT_KINDS = "it has held values of different kinds, such as a tensor and then a list or text"


class Subject(NamedTuple):
    """What is known of a function besides its calls."""

    definition: Definition | None = None  # if its source is at hand
    defaults_to_none: Collection[str] = ()
    passed_on: Collection[str] = ()  # *args and **kwargs, which are mostly passed on
    stock_class: str = ""  # the name of its class, if it is a framework's own layer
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
    definition = subject.definition
    places: dict[str, Seen] = {}
    for number, call in enumerate(calls if not subject.is_dataset else ()):
        for name, outline in zip(call.names, call.arguments, strict=True):
            places.setdefault(name, []).append((number, outline))
    places = {x: seen for x, seen in places.items() if any(one.has_tensors() for _, one in seen)}
    notes = {x: "it is *args or **kwargs" for x in places if x in subject.passed_on}
    reasons = ((x, left_out.why_left_out(x, one)) for x in places for _, one in places[x])
    notes |= {name: why for name, why in reasons if why}
    models = {one for name in notes.keys() - subject.passed_on for _, one in places[name]}
    for name in places.keys() - notes.keys():
        places[name] = [(call, left_out.pruned(name, one, models)) for call, one in places[name]]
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
    if subject.stock_class:
        reading = read_stock_layer(subject.stock_class, values, paths)
    else:
        reading = read_function(definition, values, paths)
    names = other_paths.names_of_places(definition) if definition else {}
    results = (_without_models(call.result, names, models) for call in calls)
    places["return"] = list(enumerate(results))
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
            notes[name] = _DIFFERENT_KINDS
    said = [("the result" if x == "return" else x, why) for x, why in notes.items()]
    return drafts, reading, said


def _without_models(result: Outline, names: dict[Path, str], models: set[Outline]) -> Outline:
    """`names` are those of the variables that are returned."""
    if result.kind == "items":
        parts = enumerate(result.parts)
        named = [left_out.pruned(names.get(("return", at), ""), x, models) for at, x in parts]
        result = result._replace(parts=tuple(named))
    return left_out.pruned(names.get(("return",), ""), result, models)


def _kind_of(result: Outline) -> int | str:
    if result.kind == "items":
        return len(result.parts)
    is_scalar = result.kind in ("tensor", "number") and not result.sizes
    return "scalar" if is_scalar else "fields" if result.kind == "fields" else "other"


def _settle_sizes(
    subject: Subject, tensors: list[TensorDraft], calls: Sequence[Call], reading: Reading
) -> None:
    names = other_paths.names_of_places(subject.definition) if subject.definition else {}
    labels = {one: names.get(one.path) or one.label for one in tensors}
    is_sample = subject.is_dataset and not subject.gives_batches
    owner = subject.definition and subject.definition.owner
    of_class = {owner.name, *words_in(owner)} if owner else set()
    company = roles.company_of(labels, reading.words, of_class, is_sample)
    groups = Groups([axis for one in tensors for axis in one.axes], calls)
    for tensor, label in labels.items():
        for axis, role in zip(
            tensor.axes, roles.roles_of(tensor, label, is_sample, company), strict=True
        ):
            axis.role = role
            origin = reading.evidence.origins.get(axis.by_code or "", axis.by_code)
            if (source := groups.get(origin)) and origin != axis.by_code:
                axis.role = source.role
            if axis.is_guessed:
                _doubt(axis, source.role if source else role, reading)
        if roles.is_of_boxes(tensor, label) and (corners := groups.get(tensor.axes[-1].symbol)):
            corners.formula = 4
    ties.tie_by_code(groups, tensors, reading.evidence)
    ties.tie_by_variation(groups)
    unbatched = [one for one in tensors if roles.has_no_batch(one, labels[one])]
    ties.tie_by_place(groups, tensors, unbatched, reading.evidence)
    ties.tie_by_broadcast(groups, tensors, reading.evidence)
    formulas.read_attributes(groups, reading.evidence.given_widths)
    formulas.find_arithmetic(groups, reading.words | of_class)
    formulas.make_readable(groups)
    name_axes(groups)


def _doubt(axis: AxisDraft, role: str, reading: Reading) -> None:
    """An axis of the result came by way of unknown code. What else the function does may tell.

    `role` is that of the axis that it seems to come from.
    """
    found = reading.evidence
    if found.collects and not axis.is_first:
        axis.by_code = found.decided()
    if axis.role in roles.WIDTHS:
        axis.by_code = found.decided() if reading.may_change_width else axis.by_code
    elif found.selects or (found.resizes and role not in (roles.BATCH, roles.COUNT)):
        axis.by_code, axis.role = found.free(), role
