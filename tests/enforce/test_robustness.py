"""Threads, memory, and arguments that are hard to report on."""

import asyncio
import gc
import linecache
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensor_contracts as tc
from tests.expect import violation


def test_eight_threads_share_no_bindings_even_on_a_first_call_that_races():
    def work(function, start, size):
        dtype = ("float32", "float64")[size % 2]
        start.wait()
        for _ in range(20):
            assert len(function(np.ones(size, dtype), size)) == size
            tc.check(np.ones(size), "[n] in [0, n]", n=size)
            with violation("return", says=f"n = {size}"):
                function(np.ones(size, dtype), size + 1)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(5):
            function = tc.contract("float[n] in [0, n]", returns="[n]")(
                lambda x, rows: np.ones(rows)
            )
            start = threading.Barrier(8)
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(work, [function] * 8, [start] * 8, range(1, 9)))
    finally:
        sys.setswitchinterval(interval)


def test_recursion_shares_no_bindings():
    @tc.contract("[n]", returns="[n]")
    def reverse(x):
        return np.append(reverse(x[1:]), x[0]) if len(x) else x

    for _ in range(2):
        assert reverse(np.arange(5)).tolist() == [4, 3, 2, 1, 0]


def test_async_calls_share_no_bindings():
    @tc.contract("[n]", returns="[n]")
    async def echo(x):
        await asyncio.sleep(0)
        return x

    async def together():
        return await asyncio.gather(*(echo(np.ones(size)) for size in range(8)))

    for _ in range(2):
        assert [len(x) for x in asyncio.run(together())] == list(range(8))


def test_a_million_calls_with_changing_shapes_grow_no_cache():
    function = tc.contract("float[n]", returns="[n]")(lambda x: x)
    with_values = tc.contract("[n] in [0, n]", "[*s]")(lambda x, y: tc.check(x, "[n]", n=len(x)))
    data = np.zeros(10**6 + 1000)

    def call(sizes):
        for size in sizes:
            function(data[:size])
            if size % 2000 == 0:
                with_values(data[: size // 2000], np.ones([1] * (size // 2000 % 30)))
        gc.collect()
        return sys.getallocatedblocks(), len(linecache.cache)

    blocks, sources = call(range(0, 200_000, 1000))
    after = call(range(10**6))
    assert after[0] - blocks < 200 and after[1] == sources


@pytest.mark.parametrize("mode", ["raise", "warn"])
def test_no_tensor_outlives_its_call(eager, mode):
    function = tc.contract({"x": "float[n] @y finite"}, "[n]", returns="y.dtype[n]")(
        lambda batch, y: y
    )
    gc.disable()
    try:
        for size in (2, 2, 3):
            x, y = eager(2), eager(size)
            alive = weakref.ref(x), weakref.ref(y)
            with tc.configure(mode=mode):
                try:
                    tc.check(x, "[n] finite")
                    function({"x": x}, y)
                except (tc.ContractError, tc.ContractWarning):
                    assert size == 3
            del x, y
            assert all(ref() is None for ref in alive)
    finally:
        gc.enable()


def test_no_tensor_outlives_a_warning_that_is_kept():
    x = np.ones(3)
    alive = weakref.ref(x)
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning) as kept:
        tc.contract("[2]")(lambda x: None)(x)
    del x
    assert alive() is None and len(kept) == 1


class Broken:
    dtype = "float32"

    @property
    def shape(self):
        raise RuntimeError("the file is closed" + "!" * 10**4)

    def __repr__(self):
        raise RuntimeError


def containing_itself():
    items = [np.ones(2)]
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("spec", "make", "says"),
    [
        (tc.Each("[2]"), containing_itself, "x[1] is a list of 2, not a tensor"),
        (tc.Each(tc.Each("[2]")), lambda: [[None] * 1000] * 1000, "at least 994 more"),
        (tc.Each("[2]"), lambda: [np.ones(3)] * 10**6, "at least 994 more"),
        (tc.Each("[n]"), lambda: [np.ones(2)] + [np.ones(3)] * 10**6, "at least 994 more"),
        (("[2]",), lambda: [0] * 10**6, "list of 1000000"),
        (tc.Each("[2]"), lambda: {"k" * 10**6: None}, "is None"),
        ("[2]", Broken, "the file is closed"),
        ("[2] | [3 3] | None", Broken, "the file is closed"),
        (
            {"shape": "[2]"},
            lambda: type("Record", (), {"shape": Broken.shape})(),
            "the file is closed",
        ),
    ],
    ids=range(9),
)
def test_awkward_argument_gives_a_short_failure(spec, make, says):
    with pytest.raises(tc.ContractError) as caught:
        tc.contract(spec)(lambda x: x)(make())
    text = str(caught.value)
    assert says in text
    assert text.count("\n") < 24 and len(text) < 2000
