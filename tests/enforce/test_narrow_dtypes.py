"""A dtype that cannot hold its declared range draws one warning. Any other draws none."""

import contextlib
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensor_contracts as tc


@contextlib.contextmanager
def one_warning(says):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tc.ContractWarning)
        yield
    (text,) = [str(one.message) for one in caught if one.category is tc.ContractWarning]
    assert says in text


@pytest.mark.parametrize(
    "mode", ["numpy", "torch-dynamic", "tf-unknown-rank", "jax-jit"], indirect=True
)
def test_warning_comes_once_also_in_a_graph(mode):
    function = tc.contract("integer[n] in [0, 120000)")(lambda x: x)
    with one_warning("int16 holds only -32,768 to 32,767, so 119,999 wraps around"):
        for _ in range(2):
            mode.run(function, mode.tensor(3, dtype="int16"))


def test_ids_that_wrap_as_they_are_packed_are_named():
    def pack(dtype):
        function = tc.contract(returns="uint[n] in [0, 120000)")(lambda ids: ids.astype(dtype))
        return [function(np.array([5, 70_000])) for _ in range(3)]

    pack("uint32")
    with one_warning("return is declared 'in [0, 120000)', but uint16 holds only 0 to 65,535"):
        pack("uint16")


@pytest.mark.parametrize(
    ("spec", "dtype", "says"),
    [
        ("uint8[n] in [0, 256]", "uint8", "256"),
        ("[n] in [-1, 1]", "uint8", "-1"),
        ("[n] in [0, 100*n)", "uint8", "with 100*n = 300"),
        ("uint8[n] in [0, 10) or -100", "uint8", "-100"),
        ("integer[n] in [0, 200) or -100", "uint8", "-100"),
        ("float[n] whole in [0, 50000)", "float16", "only up to 2,048"),
        ("float16[n] in [0, 1e6]", "float16", "overflows"),
    ],
)
def test_narrow_dtype_is_warned_of(spec, dtype, says):
    with one_warning(says):
        tc.contract(spec)(lambda x: x)(np.ones(3, dtype))


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        ("uint8[n] in [0, 256)", "uint8"),
        ("uint8[n] in (-1, 255.5] within 3", "uint8"),
        ("uint8[n] in [0, inf)", "uint8"),
        ("int8[n] in [-inf, 127]", "int8"),
        ("integer[n] in [0, 21) or -100", "uint8"),
        ("[n] in [0, 255]", "bool"),
        ("float[n] in [0, 1e6]", "float16"),
        ("float32[n] whole in [0, 120000)", "float32"),
        ("uint8[n] in [300, 400) | uint8[n] in [0, 9]", "uint8"),
    ],
)
def test_wide_enough_dtype_draws_no_warning(spec, dtype):
    function, ones = tc.contract(spec)(lambda x: x), np.ones(3, dtype)
    assert function(ones) is function(ones) is ones


def test_warning_comes_when_a_warm_contract_meets_a_larger_bound_or_a_narrower_dtype():
    function = tc.contract(ids="integer[n] in [0, {config.vocab})")(lambda ids, config: ids)
    small, large = SimpleNamespace(vocab=256), SimpleNamespace(vocab=50_000)
    for dtype, config in [(torch.uint8, small), (torch.int32, large)] * 3:
        function(torch.ones(2, dtype=dtype), config)
    for dtype in (torch.uint8, torch.int16):
        with one_warning("{config.vocab} = 50000"):
            for _ in range(3):
                function(torch.ones(2, dtype=dtype), large)


@pytest.mark.parametrize("read", [lambda data, spec: list(tc.dataset(spec)(data)), tc.audit])
def test_samples_are_warned_of_once(read):
    with one_warning("sample is declared"):
        read([np.ones(n, "uint16") for n in range(1, 5)], "uint16[t] in [0, 120000)")


def test_mode_off_is_silent():
    with tc.configure(mode="off"):
        assert tc.check(np.ones(2, "uint8"), "[n] in [0, 999)").size == 2
