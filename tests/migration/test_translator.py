"""The translator that `make gpflow` uses, on specs of our own."""

import random
import zipfile

import pytest

import tensor_contracts as tc
from tests.migration import comparison, gpflow, translator

SPECS = {
    "plain": ["image: [h, w, 3]  # in RGB", "return: [None, .]", "# A note."],
    "runs": ["left: [a..., k]", "right: [k, *b]", "return: [a..., b...]"],
    "unused runs": ["image: [any..., *, c]", "return: [c]"],
    "broadcast": [
        "image: [broadcast b..., broadcast h, w]",
        "left: [b..., h]",
        "right: [broadcast w]",
    ],
    "paths": ["left.rows: [n]", "right[all][1]: [n]", "image.values(): [n, 2]", "return[1]: [n]"],
    "conditions": [
        "left: [n]",
        "right: [m] if not flag",
        "return: [n, m] if right is not None and not flag",
        "return: [n, n] if (right is None) or flag",
    ],
}
PARAMETERS = ["image", "left", "right", "flag"]


@pytest.mark.parametrize("texts", SPECS.values(), ids=SPECS)
def test_translation_gives_the_verdicts_of_check_shapes(texts):
    found = comparison.verdicts(texts, PARAMETERS, random.Random(0), 60)
    assert {(theirs, ours) for _, theirs, ours in found} == {(True, True), (False, False)}


def test_conditions_become_one_chain():
    assert translator.translate(translator.parse(["x: [n] if not wide", "x: [n, 2] if wide"])) == {
        "x": tc.Spec("[n] if not wide else [n 2]") | None
    }
    assert translator.translate(translator.parse(["return: [n] if wide"])) == {
        "returns": tc.Spec("[n] if wide else ...") | None
    }


@pytest.mark.parametrize("texts", [["x.keys(): []"], ["x: [n] if wide", "x: [2]"]])
def test_what_has_no_translation_is_refused(texts):
    with pytest.raises(tc.SpecError):
        translator.translate(translator.parse(texts))


def test_wheel_is_read_as_source(tmp_path, capsys):
    source = """
raise RuntimeError("imported")

@check_shapes("x: [n]", "return: [n]")
def double(x): ...

@check_shapes("x: [a..., b...]", "return: [b..., a...]")
def rotate(x): ...
"""
    with zipfile.ZipFile(tmp_path / "gpflow-0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("gpflow/ops.py", source)
    assert gpflow.main(tmp_path) == 1
    printed = capsys.readouterr().out
    assert "Not translated: gpflow/ops.py:8 rotate" in printed and "2 of 4 specs" in printed
