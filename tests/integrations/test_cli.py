"""The command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tensor_contracts.integrations.cli import main
from tests.data.test_audit_loaders import torchrun

PROJECT = """
import argparse
import numpy as np
import tensor_contracts as tc

argparse.ArgumentParser().parse_args()
print("loading")
SAMPLE = ("float32[n 2]", "int64[]")

class Clips:
    def __init__(self, bad=7):
        self.bad = bad

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return np.ones((1 + index % 3, 3 if index == self.bad else 2), "float32"), index

class Files(Clips):
    def __init__(self, root):
        pass

sound, empty = Clips(None), []

def stream():
    while True:
        yield np.array([np.nan])

def broken():
    raise OSError("no such folder")

@tc.contract("float[b h w]", returns="float[b h w]")
def rows(x):
    return x / np.sum(x, 1, keepdims=True)

class Net:
    @tc.contract("np.float32[b 1]", returns="[b]")
    def __call__(self, x):
        return x.squeeze()

def build():
    return Net()

@tc.contract("float[b t]", returns="float[b t]")
def running(x):
    return x.cumsum(1)

def plain(x):
    return x
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").touch()
    (tmp_path / "shop" / "work.py").write_text(PROJECT)
    (tmp_path / "shop" / "needy.py").write_text("import no_such_dependency")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield lambda *arguments: (main(arguments), *capfd.readouterr())
    for name in ("shop", "shop.work"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "path",
    ["shop.work:sound", "shop/work.py:sound", " shop.work : sound ", "./shop/work.py::sound"],
)
def test_clean_dataset_exits_0(run, path):
    status, out, _ = run("audit", path)
    assert status == 0 and "30 samples, ok" in out


@pytest.mark.parametrize(
    "spec",
    [
        "shop.work:SAMPLE",
        "('float32[n 2]', 'int64[]')",
        '["float32[n, 2]", ...]',
        "'float32[n 2]', 'int64[]'",
        "tc.Spec(('float32[n 2]', 'int64[]')) | None",
        "tc.Each('[n 2] | []', length=2)",
    ],
)
def test_bad_sample_exits_1_however_the_spec_is_written(run, spec):
    status, out, _ = run("audit", "shop.work:Clips", "--spec", spec)
    assert status == 1 and "Sample 7: sample[0] has size 3" in out


def test_json_is_all_that_is_on_stdout(run):
    status, out, err = run("audit", "shop.work:Clips", "--json", "--workers", "2")
    report = json.loads(out)
    assert status == 1 and "loading" in err
    assert (report["ok"], report["checked"], report["violation_count"]) == (False, 30, 1)
    assert report["violations"][0]["index"] == 7 and report["causes"][0]["indices"] == [7]
    assert report["sizes"] == {"n": {"1": 10, "2": 10, "3": 10}}
    assert run("audit", "shop.work:sound", "--spec", report["spec"])[0] == 0


def test_limit_ends_a_stream_and_json_has_no_nan(run):
    arguments = ("--limit", "3", "--spec", "[1] finite", "--json")
    status, out, _ = run("audit", "shop.work:stream", *arguments)
    assert status == 1 and json.loads(out, parse_constant=pytest.fail)["checked"] == 3


def test_verify_causality_and_gradients(run):
    status, out, _ = run(
        "verify", "shop.work:running", "--backward", "--causal", "t", "--backend", "torch"
    )
    assert status == 0 and "later position of t" in out and "gradients are finite" in out
    status, out, _ = run("verify", "shop.work:rows", "--causal", "h")
    assert status == 1 and "not causal along h" in out


def test_verify(run):
    status, out, _ = run("verify", "shop.work:rows", "--sizes", "h = 5,w=6", "--independent", "b")
    assert status == 0 and "b = 1, h = 5, w = 6" in out and "are independent" in out
    assert run("verify", "shop.work:rows", "--independent", "h", "--backend", "np")[0] == 1
    for name in ("Net", "build"):
        status, out, _ = run("verify", f"shop.work:{name}")
        assert status == 1 and "verify tried b = 1" in out


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "required"),
        (["audit", "shop.work.sound"], "as in shop.work:sound"),
        (["audit", "shop.wrok:sound"], "no module 'shop.wrok'"),
        (["audit", "shop/wrok.py:sound"], "no file"),
        (["audit", "shop.work:Sound"], "Did you mean sound?"),
        (["audit", "shop.needy:data"], "importing shop.needy raised ModuleNotFoundError"),
        (["audit", "shop.work:Files"], "missing a required argument: 'root'"),
        (["audit", "shop.work:broken"], "raised OSError: no such folder"),
        (["audit", "shop.work:empty"], "is empty"),
        (["audit", "shop.work:np"], "a dataset or a loader"),
        (["audit", "shop.work:sound", "--limit", "many"], "invalid int"),
        (["audit", "shop.work:sound", "--workers", "-1"], "workers must be"),
        (["audit", "shop.work:sound", "--spec", "flaot[3]"], "Did you mean float"),
        (["audit", "shop.work:sound", "--spec", "(float32[n 2], int64[])"], "quotes of its own"),
        (["audit", "shop.work:sound", "--spec", "float32[n 2], int64[]"], "quotes of its own"),
        (["audit", "shop.work:sound", "--spec", "(open('made', 'w'),)"], "cannot read"),
        (["verify", "shop.work:plain"], "has no contract"),
        (["verify", "shop.work:rows", "--sizes", "h"], "NAME=SIZE"),
        (["verify", "shop.work:rows", "--sizes", "t=3"], "has no size t"),
    ],
)
def test_misuse_exits_2_and_names_the_cause(run, arguments, says):
    status, _, err = run(*arguments)
    assert status == 2 and says in err and not Path("made").exists()


def test_installed_command(run):
    command = Path(sys.executable).with_name("tensor-contracts")
    done = subprocess.run([command, "audit", "shop.work:Clips"], capture_output=True, text=True)
    assert done.returncode == 1 and "Sample 7" in done.stdout


def test_two_ranks_print_one_report(run):
    arguments = ("audit", "shop.work:Clips", "--json")
    done = torchrun("--no-python", Path(sys.executable).with_name("tensor-contracts"), *arguments)
    assert done.returncode == 1 and json.loads(done.stdout) == json.loads(run(*arguments)[1])
