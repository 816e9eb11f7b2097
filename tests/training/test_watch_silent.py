"""Each fault in `silent/` is named by its check, and the valid programs there are left alone."""

import contextlib
import importlib
import inspect
import pkgutil
import re
import warnings

import pytest

import tensor_contracts as tc
from tests.training import silent


def programs(*prefixes):
    names = [one.name for one in pkgutil.iter_modules(silent.__path__)]
    return [
        pytest.param(program, id=f"{name}.{program.__name__}")
        for name in names
        if name.startswith(prefixes)
        for _, program in inspect.getmembers(importlib.import_module(f"{silent.__name__}.{name}"))
        if inspect.isfunction(program) and "around" in inspect.signature(program).parameters
        if not program.__name__.startswith("_")
    ]


def unwatched(model, optimizer):
    return contextlib.nullcontext()


class Around:
    def __init__(self):
        self.watches = []

    def __call__(self, model, optimizer):
        self.watches.append(tc.watch(model, optimizer))
        return self.watches[-1]

    @property
    def checks(self):
        return {finding.check for watch in self.watches for finding in watch.findings}


@pytest.mark.parametrize("program", programs("reported", "invented"))
def test_a_fault_is_named_by_its_check(program):
    check, around = re.match(r"check: (\w+)", program.__doc__)[1], Around()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        if "raises:" in program.__doc__:
            with pytest.raises(Exception) as caught:
                program(True, around)
            assert not isinstance(caught.value, Warning)
        else:
            result = program(True, around)
            assert any(one.category is tc.ContractWarning for one in seen)
            assert repr(result) == repr(program(True, unwatched))
    assert check in around.checks


@pytest.mark.parametrize("program", programs("reported", "invented"))
def test_its_corrected_twin_draws_nothing(program):
    around = Around()
    assert program(False, around) == program(False, unwatched)
    assert around.watches and not around.checks


@pytest.mark.parametrize("program", programs("blind", "lookalikes"))
def test_a_lookalike_draws_nothing_but_its_known_false_alarm(program):
    around, known = Around(), set(re.findall(r"draws: (\w+)", program.__doc__ or ""))
    with pytest.warns(tc.ContractWarning) if known else contextlib.nullcontext():
        assert program(around) == program(unwatched)
    assert around.watches and around.checks == known
