"""Modes, and how often values are checked."""

import numpy as np
import pytest

import tensor_contracts as tc
from tests.expect import python, violation

GOOD, BAD = np.ones(2), np.full(2, np.nan)


def fails(call):
    try:
        call()
    except tc.ContractError:
        return True
    return False


def test_configure_applies_at_once_and_restores(eager):
    function = tc.contract("[2]", returns="[2]")(lambda x: x)
    function(eager(2))
    restore = tc.configure(mode=" OFF ")
    assert function(eager(3)).shape == tc.check(eager(3), "[2]").shape == (3,)
    with restore:
        assert function("text") == "text"
    with violation("x"):
        function(eager(3))


def test_dims_still_bind_when_off():
    with tc.configure(mode="off"):
        dims = tc.Dims()
        dims.check(np.ones((4, 3)), "[b 5]")
        assert dims["b"] == 4


def test_warn_once_for_each_place(recwarn):
    function = tc.contract("[2]", "[2]")(lambda x, y: "ran")
    with tc.configure(mode="warn"):
        for size in (3, 4, 5):
            assert function(np.ones(size), GOOD) == function(GOOD, np.ones(size)) == "ran"
            tc.check(np.ones(size), "[2]")
            tc.check(np.ones(size), "[2]")
    assert [w.category for w in recwarn] == [tc.ContractWarning] * 4
    assert {w.filename for w in recwarn} == {__file__}


@pytest.mark.parametrize(("every", "due"), [(1, "1111111"), (3, "1001001"), (0, "0000000")])
@pytest.mark.parametrize("where", ["x", "returns"])
def test_values_every(every, due, where):
    function = tc.contract(**{where: "[n] finite"})(lambda x: x)
    with tc.configure(values_every=every):
        assert "".join(str(int(fails(lambda: function(BAD)))) for _ in due) == due
        assert fails(lambda: function(np.ones((2, 2))))


def test_two_checks_of_one_spec_each_get_their_turn():
    def first():
        tc.check(BAD, "[k] finite")

    def second():
        tc.check(BAD, "[k] finite")

    with tc.configure(values_every=2):
        turns = [(fails(first), fails(second)) for _ in range(3)]
    assert turns == [(True, True), (False, False), (True, True)]


@pytest.mark.parametrize("options", [{"mode": "loud"}, {"values_every": -1}, {"values_every": 0.5}])
def test_bad_setting_is_refused(options):
    with pytest.raises(ValueError, match="must be"):
        tc.configure(**options)


def test_variable_sets_the_mode_at_start():
    program = "import tensor_contracts as tc; print(tc.check(1, '[2]'))"
    assert python(program, TENSOR_CONTRACTS=" Off").stdout == "1\n"
    assert "ContractWarning" in python(program, TENSOR_CONTRACTS="warn").stderr
    assert "TENSOR_CONTRACTS must be" in python(program, check=False, TENSOR_CONTRACTS="0").stderr


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}], ids=["bare", "in a dict"])
def test_off_learns_to_pass_eager_calls_on_and_still_gives_a_graph_its_shapes(eager, wrap):
    import tensorflow as tf

    @tc.contract(wrap("[b 4]"))
    def rank(batch):
        return len(tf.nest.flatten(batch)[0].shape)

    with tc.configure(mode="off"):
        assert [rank(wrap(eager(3))) for _ in range(3)] == [1, 1, 1]
        traced = tf.function(lambda x: rank(wrap(x)), [tf.TensorSpec(None)], autograph=False)
        assert traced(tf.ones((3, 4))) == 2
    with pytest.raises(tc.ContractError):
        rank(wrap(eager(3)))
