"""`require=` with a function, on a contract and on a spec, in every mode."""

import asyncio
import copy
import dataclasses
import functools
import pickle
import sys
import warnings
from typing import Annotated

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

import tensor_contracts as tc
from tensor_contracts.enforce.match.matcher import Matcher
from tests.expect import violation

GOOD = np.array([[0, 0, 2, 2], [1, 1, 3, 4], [2, 0, 5, 1]], "float32")
BAD = np.array([[0, 0, 2, 2], [1, 1, 3, 4], [2, 3, 5, 1]], "float32")


IN_EACH_KIND_OF_RUN = pytest.mark.parametrize(
    "mode", ["numpy", "torch-compile", "tf-unknown-rank", "jax-jit"], indirect=True
)


def corners(boxes):
    return boxes[:, 2:] > boxes[:, :2]


BOXES = tc.Spec("float[n 4]", require=corners)


def counting(calls, answer=corners):
    def counted(boxes):
        calls.append(boxes)
        return answer(boxes)

    return counted


def same(boxes):
    return boxes


def passes_and_fails(mode, function, path, says="corners"):
    if not mode.checks_values:
        with pytest.warns(tc.UncheckedWarning, match=says):
            return mode.run(function, mode.convert(GOOD))
    assert np.array_equal(mode.run(function, mode.convert(GOOD)), GOOD)
    with violation(path, "require", says):
        mode.run(function, mode.convert(BAD))


def test_a_function_of_the_arguments_holds(mode):
    passes_and_fails(mode, tc.contract("float[n 4]", require=["n > 0", corners])(same), "boxes")


@IN_EACH_KIND_OF_RUN
def test_a_function_of_the_result_holds(mode):
    def no_lower(boxes, returns):
        return returns[:, 3] > boxes[:, 1]

    checked = tc.contract("float[n 4]", require=no_lower)(same)
    passes_and_fails(mode, checked, "return", "no_lower")


@IN_EACH_KIND_OF_RUN
def test_the_function_of_a_spec_holds_inside_a_structure(mode):
    checked = tc.contract(tc.Each({"boxes": BOXES | None}))(lambda targets: targets[1]["boxes"])
    passes_and_fails(mode, lambda x: checked([{}, {"boxes": x}]), "targets[1]['boxes']")


@IN_EACH_KIND_OF_RUN
def test_the_function_of_a_spec_holds_in_check(mode):
    passes_and_fails(mode, lambda boxes: tc.check(boxes, BOXES, name="found"), "found")


def test_it_runs_only_once_the_shapes_have_passed(mode):
    def inside(boxes, sides):
        return boxes[:, 2] <= sides

    checked = tc.contract("float[n 4]", "float[n]", require=inside)(lambda boxes, sides: boxes)
    with warnings.catch_warnings(), violation("sides", "shape"):
        warnings.simplefilter("ignore", tc.UncheckedWarning)
        mode.run(checked, mode.convert(GOOD), mode.tensor(2))


@IN_EACH_KIND_OF_RUN
def test_the_text_of_a_spec_compares_sizes(run, tensor):
    wide = tc.contract(tc.Spec("float[h w]", require="h <= w"))(same)
    run(wide, tensor(2, 3))
    with violation("", "require", "h <= w"):
        run(wide, tensor(3, 2))


def test_a_failure_has_the_first_position(eager):
    checked = tc.contract("float[n 4]", require=corners)(same)
    for _ in range(2):
        with pytest.raises(tc.ContractError) as caught:
            checked(eager(of=BAD))
        checked(eager(of=GOOD))
        assert "boxes breaks the requirement corners: it gives False at [2, 1]" in str(caught.value)
        found = tc.Violation("boxes", "require", "corners", "False at [2, 1] (1 of 6 elements)")
        assert caught.value.violations == [found]


def test_a_lambda_is_named_by_its_line_and_each_that_fails_is_listed():
    checked = tc.contract(require=[lambda x, y: x < y, lambda y: y > 5])(lambda x, y: None)
    with pytest.raises(tc.ContractError, match=r"<lambda>\(x, y\) at test_predicates.py:") as error:
        checked(2, 1)
    assert [one.path for one in error.value.violations] == ["require", "y"]


def test_it_is_called_once_a_call_whether_that_passes_or_fails(eager):
    calls = []
    checked = tc.contract("float[n 4]", require=counting(calls))(same)
    for _ in range(3):
        checked(eager(of=GOOD))
    with violation("boxes"):
        checked(eager(of=BAD))
    assert len(calls) == 4


def test_a_warm_call_does_not_ask_the_matcher(eager, monkeypatch):
    checked = tc.contract(BOXES, require=lambda boxes, returns: returns == boxes)(same)
    checked(eager(of=GOOD))
    monkeypatch.setattr(Matcher, "run", None)
    checked(eager(of=GOOD[:2]))


def test_it_runs_before_the_body_unless_it_takes_the_result():
    order = []

    @tc.contract(require=[lambda returns: not order.append("after"), lambda: not order.append(1)])
    def body():
        order.append("body")

    body(), body()
    assert order == [1, "body", "after"] * 2


def test_an_array_that_was_changed_in_place_is_judged_anew():
    checked, boxes = tc.contract("float[n 4]", require=corners)(same), GOOD.copy()
    for _ in range(2):
        boxes[:] = GOOD
        checked(boxes), checked(boxes)
        boxes[:] = BAD
        with violation("boxes"):
            checked(boxes)


def test_it_obeys_values_every_and_the_modes():
    calls = []
    checked = tc.contract("float[n 4]", require=counting(calls))(same)
    with tc.configure(values_every=3):
        for _ in range(7):
            checked(GOOD)
    for options in ({"values_every": 0}, {"mode": "off"}):
        with tc.configure(**options):
            checked(BAD)
    assert len(calls) == 3
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="counted") as caught:
        assert checked(BAD) is checked(BAD) is BAD
    assert len(caught) == 1


def test_a_call_that_goes_on_with_a_wrong_shape_runs_no_function():
    checked = tc.contract("float[n 4]", require=[corners, lambda returns: corners(returns)])(same)
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="rank"):
        checked(np.ones(4))


def test_it_takes_self_defaults_and_none():
    class Head:
        limit = 3

        @tc.contract(
            require=[
                lambda self, n, tolerance=1: n <= self.limit + tolerance,
                lambda ids, embeds: (ids is None) != (embeds is None),
            ]
        )
        def forward(self, ids=None, embeds=None, n=4): ...

    for _ in range(2):
        Head().forward(ids=1)
        for arguments in ({"ids": 1, "n": 5}, {}):
            with violation("require", "require"):
                Head().forward(**arguments)


def test_a_parameter_called_returns_is_that_parameter():
    checked = tc.contract(require=lambda returns: returns > 0)(lambda returns: -1)
    assert checked(1) == -1
    with violation("returns"):
        checked(0)


def test_partials_methods_and_callable_objects_serve():
    class Below:
        __hash__ = None

        def __call__(self, x, n=3):
            return x < n

    for require in (functools.partial(Below(), n=3), Below().__call__, Below()):
        checked = tc.contract(require=require)(lambda x: x)
        checked(2)
        with violation("x", "require"):
            checked(3)


def test_each_item_of_a_generator_and_the_result_of_a_coroutine_are_held_to_it():
    @tc.contract(require=lambda returns, top: returns < top)
    def counted(top):
        yield from range(3)

    @tc.contract(require=lambda returns: returns)
    async def answer(value):
        return value

    assert list(counted(3)) == [0, 1, 2] and asyncio.run(answer(True))
    with violation("return"):
        list(counted(2))
    with violation("return"):
        asyncio.run(answer(False))


def test_it_takes_the_fields_of_a_dataclass():
    @tc.contract(require=lambda low, high: low <= high)
    @dataclasses.dataclass
    class Range:
        low: np.ndarray
        high: np.ndarray

    Range(np.zeros(2), np.ones(2))
    with violation("require", says="[1]"):
        Range(np.array([0, 2]), np.ones(2))


def test_a_list_of_answers_names_its_item():
    checked = tc.contract(require=lambda all_boxes: [corners(one) for one in all_boxes])(
        lambda all_boxes: None
    )
    checked([]), checked([GOOD])
    with violation("all_boxes", says="False in item [1] at [2, 1]"):
        checked([GOOD, BAD])


def test_its_own_error_has_the_contract_named():
    checked = tc.contract(require=corners)(same)
    for _ in range(2):
        with pytest.raises(IndexError, match="too many indices") as caught:
            checked(np.ones(4))
        assert "requirement corners of the contract in same (" in caught.value.__notes__[0]
        checked(GOOD)


def test_an_error_that_follows_from_an_earlier_failure_does_not_hide_it():
    checked = tc.contract(require=[lambda boxes: boxes is not None, corners])(same)
    with violation("boxes", "require"):
        checked(None)


def test_stop_iteration_does_not_end_the_callers_loop():
    checked = tc.contract(require=lambda boxes: next(iter(boxes)))(same)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map(checked, [[True], []]))


@pytest.mark.parametrize("answer", [None, 1.0, 1, "yes", np.ones(2), torch.ones(2), [None]])
def test_an_answer_that_is_no_truth_value_is_refused(answer):
    checked = tc.contract(require=lambda boxes: boxes)(same)
    checked(True)
    with pytest.raises(tc.SpecError, match=r"no truth value.*<lambda>"):
        checked(answer)


@pytest.mark.parametrize(
    ("require", "says"),
    [
        (lambda boxs: True, "no parameter of that name. Did you mean boxes?"),
        (lambda boxs=None: True, "Did you mean boxes?"),
        (lambda self: True, "takes 'self'"),
        (lambda *values: True, "names no parameters"),
        (torch.isfinite, "names no parameters"),
        (lambda boxes: (yield), "cannot yield"),
        ([corners, 3], "not int"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_where_it_is_declared(require, says):
    with pytest.raises(tc.SpecError, match=says):
        tc.contract(require=require)(same)


def test_the_function_of_a_spec_takes_one_value_and_may_be_a_built_in():
    with pytest.raises(tc.SpecError, match="one argument"):
        tc.Spec(("[n]", "[n]"), require=lambda a, b: a < b)
    with violation("value", says="isfinite"):
        tc.check(torch.tensor([1, torch.inf]), tc.Spec("[n]", require=torch.isfinite))


def test_the_text_of_a_spec_is_about_each_item_and_needs_its_names():
    spec = tc.Each(tc.Spec("[?n 4]", require="?n > 0"))
    for _ in range(2):
        tc.check([GOOD, GOOD[:1]], spec)
        with violation("value[1]", "require", "?n = 0"):
            tc.check([GOOD, GOOD[:0]], spec)
    with pytest.raises(tc.SpecError, match="Nothing gives the size m"):
        tc.check(GOOD, tc.Spec("[n 4]", require="m > 0"))


def test_a_function_chooses_among_alternatives():
    calls = []
    spec = tc.Spec("[n 4]", require=counting(calls)) | tc.Spec("[n 4]", require=lambda x: x < 9)
    for boxes in (GOOD, BAD, GOOD, BAD):
        tc.check(boxes, spec)
    with violation("value", "require"):
        tc.check(BAD * 9, spec)
    assert len(calls) == 5


def test_an_argument_that_the_body_spoils_is_judged_anew_as_the_result():
    spec = BOXES | tc.Spec("[n 4]", require=lambda x: x < 0)

    @tc.contract(spec, returns=spec)
    def spoil(boxes):
        boxes[:] = BAD
        return boxes

    with violation("return", "require"):
        spoil(GOOD.copy())


def test_a_spec_with_a_function_is_an_annotation_and_prints_as_code():
    @tc.contract
    def area(boxes: Annotated[np.ndarray, BOXES] = None): ...

    area(), area(GOOD)
    with violation("boxes", "require"):
        area(BAD)
    assert repr(BOXES) == "tc.Spec('float[n 4]', require=corners)"
    for spec in (BOXES | None, tc.Each(BOXES), tc.Spec({"a": "[n]"}, require=["n > 1", corners])):
        assert eval(repr(spec)) == spec != BOXES


def test_placeholders_are_passed_over():
    checked = tc.contract("float[n 4]", require=lambda boxes: corners(boxes).all().item())(same)
    checked(torch.tensor(GOOD))
    checked(torch.ones(3, 4, device="meta"))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["deepcopy", "pickle"],
)
@pytest.mark.parametrize("require", [corners, lambda boxes: corners(boxes)], ids=["def", "lambda"])
def test_it_is_copied_with_a_spec_and_with_a_module(duplicate, require):
    spec = duplicate(tc.Spec("float[n 4]", require=require))
    module = duplicate(tc.contract(require=lambda input: require(input))(nn.Identity()))
    for check in (module, lambda boxes: tc.check(boxes, spec)):
        check(GOOD)
        with violation("", "require"):
            check(BAD)


def test_a_function_that_is_copied_by_value_keeps_it():
    checked = tc.contract(require=lambda boxes: corners(boxes))(lambda boxes: boxes)
    checked(GOOD)
    with violation("boxes", "require"):
        cloudpickle.loads(cloudpickle.dumps(checked))(BAD)


def test_without_cloudpickle_a_lambda_says_how_to_be_pickled(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    assert pickle.loads(pickle.dumps(BOXES)) == BOXES
    with pytest.raises(pickle.PicklingError, match="Define it with def"):
        pickle.dumps(tc.Spec("[n]", require=lambda x: x > 0))
