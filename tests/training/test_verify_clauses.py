"""`verify` makes inputs that satisfy the value clauses, alone and together, or says it cannot."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensor_contracts as tc
from tests.enforce import oracle


def inputs_made_for(spec, *others, backend="numpy"):
    made = []
    record = tc.contract(spec, *others)(lambda x, y=None: made.append(x))
    assert "Not tried" not in str(tc.verify(record, backend=backend))
    return made


@pytest.mark.parametrize(
    "spec",
    [
        "float32[b d] in [-1, 1] norm 1 over d",
        "bfloat16[b d] norm 2 over b sorted over d",
        "int32[b d] norm 3 over d",
        "float16[b c] in [-inf, 0] exp sums to 1 over c",
        "float32[... c] sorted exp sums to 1 over c unique over c",
        "float32[b c] sorted sums to 1 over c unique",
        "int32[n] in [0, n) unique",
        "int32[b n] in [0, 5) unique over n sorted",
        "int32[n n] in [1, n] unique over 0 unique over 1",
        "int32[5000] in [0, inf) unique",
        "bfloat16[b n] unique",
        "float32[b h w] whole in [0, 21) or 255",
        "float32[b c] whole sums to 1 over c",
        "int32[b t] in [0, 50) or -100 not all -100 over t",
        "bool[b t] not all 1 over t",
        "float32[] whole not all 0 sorted unique",
        "float32[n] in [0, 1] within 1e-6",
    ],
)
def test_clauses_are_met_together(spec):
    for x in inputs_made_for(spec, backend="torch"):
        tc.check(x, spec)


def test_sizes_leave_room_for_unique_indices():
    assert len(inputs_made_for("int64[k] in [0, n) unique", "float[n k]")[0]) > 1


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ("bool[3] unique", "3 bool values cannot all be unique"),
        ("float32[n] whole in (0, 1)", "no whole float32 value"),
        ("float32[4] in [2, 3] norm 1 over 0", "breaks"),
        ("int32[n] in 5 not all 5", "breaks"),
    ],
)
def test_clauses_that_cannot_be_met_are_said(spec, says):
    with pytest.raises(ValueError, match=f"cannot make inputs.*{says}"):
        inputs_made_for(spec)


@given(
    st.sampled_from(["float64", "int32"]),
    st.lists(st.sampled_from(oracle.OTHER_CLAUSES), min_size=1, max_size=2),
)
def test_whatever_is_made_satisfies_the_oracle(dtype, clauses):
    option = oracle.Option(dtype, ("a", "b"), False, (), others=tuple(clauses))
    made = []
    try:
        tc.verify(tc.contract(str(option))(lambda x: made.append(x)), backend="numpy")
    except ValueError as error:
        assert "cannot make inputs" in str(error) and (len(clauses) > 1 or "exp" in clauses[0])
    assert all(oracle.rows_fit(option, x, len(x)) for x in made)
