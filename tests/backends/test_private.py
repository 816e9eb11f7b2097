"""The undocumented behaviour that the adapters rest on, and what happens without it."""

import re
from pathlib import Path

import pytest
import tensorflow as tf
import torch

from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.tensorflow import private as tf_private
from tensor_contracts.backends.torch import private as torch_private
from tests.expect import python

SOURCE = "".join(
    f.read_text("utf-8") for f in (Path(__file__).parents[2] / "backends").rglob("*.py")
)
NAMES = sorted(set(re.findall(r"""\b(?:optional|required)\(\s*"([\w.]+:[\w.]+)\"""", SOURCE)))
NOT_IN_EVERY_RELEASE = {
    "torch.fx.experimental.symbolic_shapes:guard_or_false",
    "jax.errors:InconclusiveDimensionOperation",
    "jax.core:InconclusiveDimensionOperation",
}


def test_every_private_name_is_still_there():
    assert len(NAMES) > 10
    assert {name for name in NAMES if optional(name) is None} <= NOT_IN_EVERY_RELEASE


@pytest.mark.parametrize(
    "first",
    [
        torch.nn.Linear(2, 2),
        torch.nn.ReLU(),
        torch.nn.Sequential(),
        torch.nn.BatchNorm1d(2, affine=False),
    ],
    ids=["weights", "none", "empty", "None for weights"],
)
def test_first_parameter_is_the_one_that_pytorch_lists_first(first):
    model = torch.nn.Sequential(torch.nn.Sequential(first), torch.nn.Linear(2, 2))
    expected = next(model.parameters())
    assert torch_private.first_parameter(model) is expected
    assert torch_private.leftmost_parameter(model) is (
        expected if hasattr(first, "in_features") else None
    )


def test_tensor_beneath_a_vmap_has_the_mapped_axis_first():
    def look(row):
        beneath, mapped = torch_private.beneath_transforms(row)
        assert mapped and beneath.shape == (3, 2)
        return row

    assert torch.vmap(look, in_dims=1)(torch.ones(2, 3)).shape == (3, 2)


def test_tensorflow_tells_when_it_traces_and_for_what():
    def state():
        return tf_private.in_graph(), tf_private.in_xla(), tf_private.runs_every_assert()

    def traced(**options):
        return tuple(map(bool, tf.function(state, autograph=False, **options)()))

    assert not tf_private.in_graph()
    assert traced() == (True, False, True)
    assert traced(jit_compile=True) == (True, True, True)
    with tf.Graph().as_default():
        assert state() == (True, False, False)


def test_eager_tensor_has_cheap_readers():
    x = tf.ones((2, 3))
    assert (x._shape_tuple(), x._datatype_enum()) == ((2, 3), tf.float32.as_datatype_enum)


WITHOUT = """
    import warnings
    import pytest
    import tensor_contracts as tc
    from tensor_contracts.backends import private_names

    # The framework itself needs the name, so it is hidden only from our look-up.
    found = private_names.optional
    private_names.optional = lambda name, x=None: x if {gone!r} in name else found(name, x)
    {imports}
    f = tc.contract("float[b] finite", "[b]")(lambda x, y: x + y)
    for _ in range(2):
        f(ones(2), ones(2))
        for wrong in (ones(1), ones(2) / 0):
            with pytest.raises(tc.ContractError):
                f(wrong, ones(2))
    with pytest.warns(tc.UncheckedWarning, match={gone!r}):
        assert list({compiled}(ones(2), ones(2))) == [2, 2]
"""


@pytest.mark.parametrize(
    ("gone", "imports", "compiled"),
    [
        (
            "comptime",
            "import torch; ones = torch.ones",
            "torch.compile(f, backend='eager', fullgraph=True)",
        ),
        (
            "_assert_async",
            "import torch; ones = torch.ones",
            "torch.compile(f, backend='eager', fullgraph=True)",
        ),
        ("get_enclosing_xla_context", "import tensorflow as tf; ones = tf.ones", "tf.function(f)"),
        ("FfiEffect", "import jax; ones = jax.numpy.ones", "jax.jit(f)"),
    ],
    ids=lambda text: text.split("(")[0].split(";")[0],
)
def test_without_a_private_name_eager_checks_work_and_a_warning_says_what_is_lost(
    gone, imports, compiled
):
    assert python(WITHOUT.format(gone=gone, imports=imports, compiled=compiled)).returncode == 0
