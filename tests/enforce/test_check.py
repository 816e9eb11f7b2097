"""`tc.check` and `Dims`."""

import numpy as np
import pytest

import tensor_contracts as tc
from tests.expect import violation


def test_check_gives_the_value_back(eager):
    maps = eager(4, 2400)
    for _ in range(2):
        assert tc.check(maps, "[b 2400]", b=4) is maps
    with violation("maps", kind="shape", says=("b = 1 (as given)", "test_check.py")):
        tc.check(maps, "[b 2400]", name="maps", b=1)


def test_given_sizes_may_be_shapes_and_numpy_numbers(eager):
    x = eager(2, 3, 4)
    for _ in range(2):
        tc.check(x, "[*batch d]", batch=x.shape[:2], d=np.int64(4))
    with violation("value", kind="shape"):
        tc.check(x, "[*batch d]", batch=(2,), d=4)


@pytest.mark.parametrize(
    ("spec", "sizes", "says"),
    [
        ("[b]", {"B": 2}, "Did you mean b"),
        ("[b]", {"b": "2"}, "not a number"),
        ("[b]", {"b": (2,)}, "one size"),
        ("[*b]", {"b": 2}, "a shape"),
        ("[b]", {"b": -2}, "negative"),
        ("[{n}]", {}, "no argument n"),
        ("[b] in [0, c)", {}, "Nothing gives the size c"),
    ],
)
def test_misuse_is_refused(spec, sizes, says):
    with pytest.raises(tc.SpecError, match=says):
        tc.check(np.ones(2), spec, **sizes)


def test_dims_share_sizes(eager):
    for _ in range(2):
        dims = tc.Dims(c=28)
        dims.check(eager(4, 28), "float[b c]", name="logits")
        dims.check(eager(of=[0, 1, 2, 27]), "int[b] in [0, c)")
        assert (dims["b"], "b" in dims, "t" in dims, repr(dims)) == (
            4,
            True,
            False,
            "Dims(c=28, b=4)",
        )
        with violation("value", says="b = 4 (from logits)"):
            dims.check(eager(5, 7), "[b t]")
        with pytest.raises(KeyError, match="No check has bound t"):
            dims["t"]


def test_body_has_no_hidden_scope():
    assert tc.contract("[b]")(lambda x: tc.check(np.ones(3), "[b]"))(np.ones(2)).shape == (3,)
