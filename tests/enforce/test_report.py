"""The text of failures, and the hints in it."""

import pickle
import re

import numpy as np
import pytest
import torch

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
