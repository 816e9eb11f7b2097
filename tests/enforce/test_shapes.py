"""Ranks and sizes, on every backend and in every mode."""

import numpy as np
import pytest

import tensor_contracts as tc
from tests.expect import violation


def pair(first, second, **options):
    return tc.contract(first, second, **options)(lambda x, y: x)


def test_column_against_flat_target_is_refused(run, tensor):
    squared_error = tc.contract("float[b]", "float[b]")(lambda pred, target: (pred - target) ** 2)
    assert tuple(run(squared_error, tensor(6), tensor(6)).shape) == (6,)
    with violation("pred", kind="rank"):
        run(squared_error, tensor(6, 1), tensor(6))


def test_batch_of_one_does_not_broadcast_in_silence(run, tensor):
    difference = tc.contract("[b 4]", "[b 4]")(lambda pred, target: pred - target)
    assert float(run(difference, tensor(8, 4) * 3, tensor(8, 4))[7, 3]) == 2
    with violation("target", kind="shape", says=("8", "1")):
        run(difference, tensor(8, 4), tensor(1, 4))


def test_result_shares_its_names_with_the_arguments(run, tensor):
    assert run(tc.contract("[b d]", returns="[d]")(lambda x: x[0]), tensor(2, 3)).shape[0] == 3
    with violation("return", kind="shape"):
        run(tc.contract("[b d]", returns="[b]")(lambda x: x[0]), tensor(2, 3))


# The two specs; shapes that pass; shapes that fail.
LANGUAGE = {
    "constant": ("[_ 3]", "[None, -1]", [(2, 3), (4, 5)], [(2, 4), (4, 5)]),
    "ellipsis": ("[... d]", "[d ...]", [(2, 4, 3), (3,)], [(2, 4, 3), (4, 3)]),
    "ellipsis rank": ("[a ... d]", "[...]", [(2, 3), ()], [(2,), ()]),
    "run": ("[*batch d]", "[*batch]", [(2, 4, 3), (2, 4)], [(2, 4, 3), (4, 2)]),
    "run length": ("[*batch d]", "[*batch]", [(3,), ()], [(2, 3), (2, 1)]),
    "broadcast": ("[#b 3]", "[b]", [(1, 3), (5,)], [(2, 3), (5,)]),
    "broadcast alone": ("[#b]", "[#b]", [(4,), (1,)], [(4,), (2,)]),
    "broadcast run": ("[*#s]", "[*s]", [(1, 3), (4, 2, 3)], [(4, 2, 3), (2, 3)]),
    "broadcast runs": ("[*#s]", "[*#s]", [(5, 1, 3), (2, 1)], [(5, 1, 3), (2, 2)]),
    "solved": ("[2*d]", "[d+1]", [(6,), (4,)], [(6,), (3,)]),
    "not whole": ("[2*d]", "[...]", [(6,), ()], [(7,), ()]),
    "not negative": ("[n+3]", "[...]", [(3,), ()], [(2,), ()]),
    "product": ("[(h d)]", "[h]", [(12,), (3,)], [(12,), (5,)]),
    "later argument": ("[h//2 t-1]", "[h t]", [(3, 4), (7, 5)], [(4, 4), (7, 5)]),
    "min": ("[min(a,b)]", "[a b]", [(2,), (5, 2)], [(5,), (5, 2)]),
    "square": ("[n n]", "[]", [(3, 3), ()], [(3, 2), ()]),
    "empty": ("[n 4]", "[n]", [(0, 4), (0,)], [(0, 4), (2,)]),
    "alternatives": ("[b 3] | [b 4]", "[b]", [(2, 4), (2,)], [(2, 5), (2,)]),
    "alternatives bind": ("[n 3] | [3 n]", "[n 7] | [n 8]", [(3, 5), (5, 8)], [(3, 5), (3, 8)]),
    "read": ("[{y.shape[0]} {len(y)}]", "[...]", [(2, 2), (2, 5)], [(2, 5), (2, 5)]),
}


@pytest.mark.parametrize(("first", "second", "good", "bad"), LANGUAGE.values(), ids=LANGUAGE)
def test_shape_language(run, tensor, first, second, good, bad):
    function = pair(first, second)
    assert tuple(run(function, *(tensor(*shape) for shape in good)).shape) == good[0]
    with pytest.raises(Exception, match="Contract.violated"):
        run(function, *(tensor(*shape) for shape in bad))


def test_require_compares_sizes(run, tensor):
    function = pair("[t d]", "[heads]", require=["d % heads == 0", "0 < t <= 4"])
    run(function, tensor(4, 6), tensor(3))
    with pytest.raises(Exception, match="heads"):
        run(function, tensor(4, 7), tensor(3))
    with pytest.raises(Exception, match="Contract.violated.*\n?.*t"):
        run(function, tensor(5, 6), tensor(3))


def test_structures_share_names(run, tensor):
    spec = {"boxes": tc.Each("[?n 4]", "k"), "rest": (tc.Each("[?n]", "k"), ...)}
    function = tc.contract(spec)(lambda target: target["boxes"][0])
    boxes = [tensor(2, 4), tensor(3, 4)]
    run(function, {"boxes": boxes, "rest": ([tensor(2), tensor(3)], tensor(9))})
    with violation("target['rest'][0][1]", kind="shape"):
        run(function, {"boxes": boxes, "rest": ([tensor(2), tensor(2)], tensor(9))})


def test_dtype_is_checked(run, tensor):
    function = pair("float16|float32[...]", "x.dtype[...]")
    run(function, tensor(2), tensor(2))
    with violation("x", kind="dtype"):
        run(function, tensor(2, dtype="int32"), tensor(2, dtype="int32"))
    with violation("y", kind="dtype"):
        run(function, tensor(2), tensor(2, dtype="float16"))


def test_checks_inside_a_body(run, tensor):
    def body(x, y):
        dims = tc.Dims(c=3)
        dims.check(x, "float[b c]")
        y = dims.check(y, tc.Spec("[b]"), name="y")
        return tc.check(y * 2, "[n]", n=dims["b"])

    assert float(run(body, tensor(5, 3), tensor(5))[0]) == 2
    with violation("y", kind="shape"):
        run(body, tensor(5, 3), tensor(4))


def test_product_with_a_size_of_zero_leaves_its_other_name_unbound():
    assert tc.check(np.ones((0, 0)), "[a a*b]").size == 0
    with violation("value", "shape", "where a = 0"):
        tc.check(np.ones((0, 1)), "[a a*b]")
