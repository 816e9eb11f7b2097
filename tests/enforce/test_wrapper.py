"""Code that looks at a contracted function, or at its frame, finds what it would have found."""

import asyncio
import contextlib
import gc
import inspect
import os

import numpy as np
import pytest

import tensor_contracts as tc
from tests.expect import violation

ROW = np.ones(2)
on_rows = tc.contract(x="float[n]")


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt, KeyError])
def test_async_generator_is_thrown_any_exception(error):
    seen = []

    @contextlib.asynccontextmanager
    @on_rows
    async def borrow(x):
        try:
            yield x
        except error as caught:
            seen.append(type(caught))

    async def use():
        async with borrow(ROW):
            raise error

    asyncio.run(use())
    assert seen == [error]


@pytest.mark.parametrize("is_kept", [False, True])
def test_abandoned_async_generator_is_closed_once(is_kept):
    events, kept = [], []

    @on_rows
    async def stream(x):
        try:
            yield x
        finally:
            await asyncio.sleep(0)
            events.append("closed")

    async def use():
        asyncio.get_running_loop().set_exception_handler(lambda _, about: events.append(about))
        cycle = [stream(ROW)]
        cycle.append(cycle)
        await anext(cycle[0])
        if is_kept:
            kept.append(cycle)
        del cycle
        gc.collect()
        for _ in range(5):
            await asyncio.sleep(0)

    asyncio.run(use())
    assert events == ["closed"]


@pytest.mark.parametrize(
    "decorate",
    [on_rows, lambda init: on_rows(on_rows(init)), tc.contract(x="float[n]", types=True)],
    ids=["once", "twice", "types"],
)
def test_lightning_saves_the_hyperparameters_of_a_subclass(decorate):
    import lightning

    class Parent(lightning.LightningModule):
        @decorate
        def __init__(self, x, rate: float | None = None):
            super().__init__()
            rate = rate or 0.1
            self.save_hyperparameters(ignore="x")

    class Child(Parent):
        def __init__(self, x, width=4):
            super().__init__(x)

    for _ in range(2):
        assert dict(Child(ROW, width=8).hparams) == {"rate": 0.1, "width": 8}
        assert dict(Parent(ROW).hparams) == {"rate": 0.1}
    with violation("x"):
        Child(np.ones((2, 2)))


def test_decorator_above_finds_the_folder_in_the_name_of_the_source_file():
    function = on_rows(lambda x: x)
    for _ in range(2):  # before and after the wrapper has a fast path
        assert inspect.getsourcefile(function).split(os.sep)[-3:-1] == ["tests", "enforce"]
        function(ROW)


class Halve:
    def __call__(self, x):
        return x / 2


@pytest.mark.parametrize("make", [lambda: lambda x: x / 2, Halve], ids=["function", "object"])
def test_fingerprint_of_datasets_follows_the_contract_and_not_its_calls(make):
    from datasets.fingerprint import Hasher

    def mapping(spec):
        checked = tc.contract(x=spec)(make())
        return lambda row: checked(row)

    function = mapping("float[...] finite")
    cold = Hasher.hash(function)
    for x in (ROW, ROW, np.ones((2, 2), "float32")):
        function(x)
        assert Hasher.hash(function) == cold
    assert cold == Hasher.hash(mapping("float[...] finite")) != Hasher.hash(mapping("float[...]"))
