"""The text of failures, and the hints in it."""

import pickle
import re
from decimal import Decimal

import numpy as np
import pytest
import torch
from PIL import Image

import tensor_contracts as tc


def failure(function, *args):
    with pytest.raises(tc.ContractError) as caught:
        function(*args)
    return caught.value


def text(function, *args):
    return re.sub(r"\.py:\d+", ".py:N", str(failure(function, *args)))


def test_column_against_flat_target():
    @tc.contract("float[b]", "float[b]")
    def regression_loss(pred, target): ...

    assert text(regression_loss, torch.ones(6, 1), torch.ones(6)) == (
        "Contract violated in regression_loss (test_report.py:N)\n"
        "pred has rank 2, but [b] has rank 1.\n"
        "\n"
        "            declared   got\n"
        "  > pred    float[b]   float32[6 1] @cpu\n"
        "    target  float[b]   float32[6] @cpu     b = 6\n"
        "\n"
        "Hint: pred and target would broadcast to [6 6]. Did you mean pred.squeeze(-1)?"
    )


def test_every_violation_of_the_call_is_reported():
    @tc.contract("float32[b c]", {"labels": "int[b] in [0, c)"}, require="c > 3")
    def loss(logits, target): ...

    args = np.ones((2, 3), "f2"), {"labels": np.array([0, 7, 9])}
    assert text(loss, *args) == (
        "Contract violated in loss (test_report.py:N)\n"
        "logits has dtype float16, not float32.\n"
        "target['labels'] has size 3 on axis 0, but b = 2 (from logits axis 0).\n"
        "The requirement c > 3 does not hold, where c = 3 (from logits axis 1).\n"
        "target['labels'] breaks 'in [0, c) with c = 3': "
        "it has 7 at [1] (2 of 3 elements; they span 0 to 9).\n"
        "\n"
        "                      declared           got\n"
        "  > logits            float32[b c]       float16[2 3] @cpu   b = 2, c = 3\n"
        "  > target['labels']  int[b] in [0, c)   int64[3] @cpu"
    )
    error = pickle.loads(pickle.dumps(failure(loss, *args)))
    assert isinstance(error, TypeError) and isinstance(error, AssertionError)
    assert [v.kind for v in error.violations] == ["dtype", "shape", "require", "value"]
    assert error.violations[1] == tc.Violation("target['labels']", "shape", "2", "3", None)


def z(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


# What the hint says; the specs of x and y; arguments with that mistake; others that merely fail.
HINTS = {
    "stray": ("x.squeeze(1)", "[b 3]", "[b]", (z(4, 1, 3), z(4)), (z(4, 1, 3), z(5))),
    "stray in a run": ("y.squeeze(-1)", "[*b]", "[*b]", (z(4), z(4, 1)), (z(4), z(5, 1))),
    "missing": ("np.expand_dims(x, -1)", "[b 1]", "[b]", (z(4), z(4)), (z(5), z(4))),
    "missing batch": ("np.expand_dims(x, 0)", "[n 3 h w]", "[]", (z(3, 8, 8), z()), (z(5, 8, 8), z())),
    "channels last": ("channels last, not first. Did you mean x.transpose(0, 3, 1, 2)", "[b 3 h w]", "[]", (z(2, 8, 8, 3), z()), (z(2, 8, 8, 4), z())),
    "channels first": ("channels first, not last. Did you mean x.transpose(1, 2, 0)", "[h w 3]", "[]", (z(3, 8, 8), z()), (z(4, 8, 8), z())),
    "swapped axes": ("Axes 0 and 1 of y", "[b t]", "[b t]", (z(2, 5), z(5, 2)), (z(2, 5), z(5, 3))),
    "swapped by luck": ("look swapped", "[b 4]", "[]", (z(4, 7), z()), (z(3, 7), z())),
    "swapped arguments": ("Are they swapped", "float[b c]", "int[b]", (z(2, dtype=int), z(2, 3)), (z(4, dtype=int), z(2, 3))),
    "bytes": ("divide by 255", "[n] in [0, 1]", "[]", (np.array([0, 255.0]), z()), (np.array([0, 1.5]), z())),
    "float64": ("NumPy makes float64", "float32[]", "[]", (z(dtype=float), z()), (z(dtype="f2"), z())),
    "one-hot": ("x.argmax(-1)", "int[b]", "[b c]", (np.eye(3, dtype=int), z(3, 3)), (z(3, 3, dtype=int), z(3, 3))),
    "from one": ("counted from 1", "int[b] in [0, c)", "[c]", (np.array([1, 3]), z(3)), (np.array([0, 3]), z(3))),
    "ragged": ("write ?n", tc.Each("[n]"), "[k]", ([z(2), z(3)], z(2)), ([z(2), z(3, 3)], z(2))),
}  # fmt: skip


@pytest.mark.parametrize(("says", "x", "y", "mistake", "other"), HINTS.values(), ids=HINTS)
def test_hint_fires_on_its_mistake_alone(says, x, y, mistake, other):
    function = tc.contract(x, y)(lambda x, y: None)
    assert says in text(function, *mistake).partition("Hint:")[2]
    assert "Hint" not in text(function, *other)


@pytest.mark.parametrize(
    ("shape", "over", "named"),
    [("[b t]", "1", "t"), ("[... t]", "t", "t"), ("[n n]", "1", "1"), ("[... t]", "0", "0")],
)
def test_sum_names_its_axis_where_that_is_certain(shape, over, named):
    function = tc.contract(f"{shape} sums to 1 over {over}")(lambda x: x)
    assert f"breaks 'sums to 1 over {named}'" in text(function, z(2, 2))


def test_batch_that_grew_by_a_whole_factor():
    function = tc.contract("[b d]", returns="[b 5]")(lambda x, rows: z(rows, 5))
    assert "grew 4 times, from 2 to 8" in text(function, z(2, 3), 8)
    assert "Hint" not in text(function, z(2, 3), 7)


def test_hint_speaks_the_frameworks_language():
    assert "x.permute(2, 0, 1)" in text(tc.contract("[3 h w]")(lambda x: x), torch.ones(8, 8, 3))


def test_missing_key_is_called_that():
    with pytest.raises(tc.ContractError, match=r"value has no key 'lable'\. Did you mean label\?"):
        tc.check({"label": 1}, {"lable": "int[]"})
    assert tc.check({"label": 1}, {"lable": "int[] | None"}) == {"label": 1}


def labels(*values):
    return np.array(values)


# The specs of x and y, and arguments that look a little like a usual mistake but are another.
NO_EVIDENCE = {
    "an added token": ("int[t] in [0, 50257)", "[]", labels(464, 3290, 13, 50257), z()),
    "an added token after id 1": ("int[t] in [0, 32000)", "[]", np.arange(1, 32001), z()),
    "a few labels of many": ("int[t] in [0, 100)", "[]", labels(1, 100), z()),
    "a negative label too": ("int[t] in [0, 3)", "[]", labels(-1, 1, 2, 3), z()),
    "an ignore label in a mask": ("[t] in 0 or 1", "[]", labels(0, 1, 255, 255), z()),
    "one outlier": ("[t] in [0, 1]", "[]", np.array([0.2, 0.7, 200.0]), z()),
    "percentages": ("[t] in [0, 1]", "[]", np.array([12.0, 99.0]), z()),
    "classes for a binary mask": ("[t] in 0 or 1", "[]", labels(0, 17, 150), z()),
    "sums off by more than rounding": ("[t] sums to 1 over t", "[]", np.float32([0.3, 0.72]), z()),
    "a cast to float64": ("float32[t]", "[]", torch.ones(2).double(), z()),
    "a batch of one image": ("[b h w]", "[]", z(1, 3, 8, 8), z()),
    "a batch of four sequences": ("[b t 4]", "[]", z(4, 7, 9), z()),
    "any batch of boxes": ("[... 4]", "[]", z(4, 2, 7), z()),
    "two swaps that fit": ("[b p q 6]", "[]", z(5, 6, 6, 7), z()),
    "a squeeze that breaks another": ("[d]", "[2*d]", z(3, 1), z(8)),
    "a squeeze against a length": ("[b]", tc.Each(..., "b"), z(3, 1), [0, 0]),
    "items that must agree": (tc.Each("[n]"), "[2*n]", [z(2), z(3)], z(4)),
    "two lists": (tc.Each("[n]"), tc.Each("[n]"), [z(2), z(2)], [z(2), z(3)]),
    "a swap that breaks values": ("float[] in [0, 1]", "int[]", labels(5)[0], np.float32(7)),
}  # fmt: skip


@pytest.mark.parametrize(("x", "y", "first", "second"), NO_EVIDENCE.values(), ids=NO_EVIDENCE)
def test_no_hint_without_its_evidence(x, y, first, second):
    assert "Hint" not in text(tc.contract(x, y)(lambda x, y: None), first, second)


def test_hint_on_labels_leaves_an_ignore_label_aside():
    function = tc.contract("int[t] in [0, 3) or 255")(lambda x: None)
    assert "counted from 1" in text(function, labels(1, 2, 3, 255))


def test_float64_is_traced_to_numpy_through_a_tensor():
    function = tc.contract("[t]", returns="float32[t]")(lambda x: x * 2)
    assert "NumPy makes float64" in text(function, torch.from_numpy(np.ones(2)))


@pytest.mark.parametrize(("spec", "batch"), [("[b d]", 1), ("[t d]", 2)])
def test_no_grown_batch_from_a_batch_of_one_or_another_axis(spec, batch):
    assert "Hint" not in text(tc.contract(spec, returns=spec)(lambda x: z(8, 3)), z(batch, 3))


def test_hint_for_an_image_converts_it_first():
    function = tc.contract("[3 h w]")(lambda x: x)
    assert "np.asarray(x).transpose(2, 0, 1)" in text(function, Image.new("RGB", (8, 8)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("bound", "towards"), [("1", 9), ("0.3", 9), ("0.3", 0), ("1000", 0)])
def test_number_is_printed_with_the_digits_that_decide(dtype, bound, towards):
    number = np.dtype(dtype).type
    value = np.nextafter(number(float(bound)), number(towards))
    interval = f"[0, {bound}]" if towards else f"[{bound}, 2000]"
    message = text(tc.check, np.array([value, value]), f"[2] in {interval}")
    for shown in re.search(r"it has (\S+) .* span (\S+) to (\S+)\)", message).groups():
        assert number(shown) == value or (Decimal(shown) > Decimal(bound)) == bool(towards)
        assert Decimal(shown) != Decimal(bound)


@pytest.mark.parametrize(
    ("value", "spec", "says"),
    [
        (np.array([0.5, 0.5000010004]), "[n] sums to 1 over n", "a sum of 1.000001"),
        (np.array([123456789, 2]), "[n] sums to 123456790 over n", "a sum of 123456791."),
        (np.float32(16777218), "[] in [0, 16777216]", "it has 16777218."),
        (torch.tensor(1.0078125).bfloat16(), "[] in [0, 1]", "it has 1.007812"),
        (0.1 + 0.2, "[] in [0, 0.3]", "it has 0.30000000000000004."),
        (np.float64(1 / 3), "[] in [1, 2]", "it has 0.3333333."),
    ],
)
def test_digits_of_sums_and_of_other_kinds_of_number(value, spec, says):
    assert says in text(tc.check, value, spec)


def test_spec_of_a_misnamed_parameter_is_shown_as_it_was_written():
    with pytest.raises(tc.SpecError) as caught:
        tc.contract(past={"layers": tc.Each({"keys": "[b t]"})})(lambda cache: None)
    assert "past={'layers': tc.Each({'keys': '[b t]'})}" in str(caught.value)
