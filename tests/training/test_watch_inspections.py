"""An inspection follows a whole step, and so meets the user's modes, profilers and workers."""

import contextlib
import cProfile
import gc
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils.data import DataLoader

import tensor_contracts as tc


def trained():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(6, 4)), torch.arange(6) % 3).backward()
        optimizer.step()

    return model, optimizer, step


def is_observed():
    return bool(sys.getprofile() or torch._C._len_torch_function_stack())


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__")
        return function(*args, **(kwargs or {}))


def test_steps_are_inspected_ever_more_rarely():
    model, optimizer, step = trained()
    observed = []
    model.register_forward_hook(lambda *_: observed.append(is_observed()))
    with tc.watch(model, optimizer):
        for _ in range(60):
            step()
    assert [n for n, is_so in enumerate(observed, 1) if is_so] == [1, 2, 3, 5, 8, 13, 21, 34, 55]


def test_every_step_has_one_read_whether_inspected_or_not():
    model, optimizer, step = trained()
    counts = []
    with tc.watch(model, optimizer):
        for _ in range(24):
            with Reads() as reads:
                step()
            counts.append(reads.count)
    assert counts == [1] * 24


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, ValueError])
def test_nothing_stays_when_the_watch_ends_in_an_inspection(error):
    model, optimizer, step = trained()
    engine = torch.autograd._engine_run_backward
    try:
        with tc.watch(model, optimizer):
            step()
            assert is_observed()
            if error is not None:
                raise error
    except (KeyboardInterrupt, ValueError):
        assert error is not None
    assert not is_observed() and torch.autograd._engine_run_backward is engine


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)


@pytest.mark.parametrize("context", [Reads, lambda: torch.device("cpu"), default_device])
def test_a_mode_of_the_users_may_begin_and_end_anywhere(context):
    model, optimizer, step = trained()
    with tc.watch(model, optimizer):
        for _ in range(6):
            with context():
                step()
            assert torch._C._len_torch_function_stack() == bool(sys.getprofile())
    assert not is_observed()


def test_two_watches_inspect_one_step():
    first, second = nn.Linear(4, 3), nn.Softmax(1)
    with pytest.warns(tc.ContractWarning), tc.watch(first) as one, tc.watch(second) as other:
        F.cross_entropy(second(first(torch.randn(6, 4))), torch.arange(6) % 3).backward()
    assert {found.check for found in one.findings + other.findings} == {"logits"}
    assert not is_observed()


def test_a_profiler_that_starts_in_an_inspection_keeps_its_hook():
    model, optimizer, step = trained()
    profiler = cProfile.Profile()
    with tc.watch(model, optimizer):
        step()
        with profiler:
            for _ in range(3):
                step()
    calls = {one.code: one.callcount for one in profiler.getstats()}
    assert calls[step.__code__] == 3 and not is_observed()


def test_long_work_without_tensors_is_not_slowed_for_long():
    model, optimizer, step = trained()
    with tc.watch(model, optimizer):
        step()
        for _ in range(300_000):
            len("")
        assert not is_observed()


class SeesModes:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return is_observed()


def test_forked_workers_are_not_observed():
    model, optimizer, step = trained()
    with tc.watch(model, optimizer):
        step()
        assert list(DataLoader(SeesModes(), None, num_workers=1)) == [False]


def test_a_thread_that_was_inspected_is_left_as_it_was():
    model, _, _ = trained()
    called, closed, after = threading.Event(), threading.Event(), []

    def serve():
        model(torch.randn(2, 4))
        called.set()
        closed.wait()
        after.append(is_observed())

    thread = threading.Thread(target=serve)
    with tc.watch(model):
        thread.start()
        called.wait()
    closed.set()
    thread.join()
    assert after == [False]


def test_code_between_the_calls_cannot_tell_that_it_is_observed():
    model, optimizer, step = trained()
    x, y = torch.zeros(2), torch.ones(2)
    with tc.watch(model, optimizer):
        step()
        assert not has_torch_function((x,))
        x, y = x + 1, y + 1
        torch.utils.swap_tensors(x, y)
    assert x.tolist() == [2, 2]


def test_finalizers_that_run_at_any_moment_do_not_break_an_inspection():
    class Garbage:
        def __init__(self):
            self.itself = self

        def __del__(self):
            if is_on:
                Garbage()

    model, is_on, thresholds = nn.Linear(4, 3), True, gc.get_threshold()
    Garbage()
    gc.set_threshold(1, 10**6, 10**6)
    try:
        for _ in range(5):
            with pytest.warns(tc.ContractWarning, match="wants logits"), tc.watch(model):
                scores = model(torch.ones(2, 4)).softmax(1)
                nn.functional.cross_entropy(scores, torch.arange(2))
    finally:
        is_on = False
        gc.set_threshold(*thresholds)
