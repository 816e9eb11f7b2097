"""`tensor-contracts infer`, with programs that run in a subprocess."""

import os
import stat
import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from tensor_contracts.integrations.cli import main

OPS = """\
import numpy as np


def center(x):
    return x - x.mean(0)


def idle(x):
    return np.abs(x)
"""
CONTRACT = '@tc.contract(x="float[b d]", returns="float[b d]")\ndef center'
TRAIN = """
import sys
import numpy as np
from shop.ops import center

def total(x):
    return x.sum(1)

if __name__ == "__main__":
    print("ran with", sys.argv, total(center(np.ones((2, 3)))))
"""


@pytest.fixture
def infer(tmp_path, monkeypatch, capfd):
    """Runs the command in a folder that has the package `shop` and a `train.py`."""
    monkeypatch.chdir(tmp_path)
    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("shop/ops.py").write_text(OPS)

    def infer(*words, more=""):
        Path("train.py").write_text(TRAIN + textwrap.dedent(more))
        status = main(["infer", *words])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, ops=Path("shop/ops.py").read_text())

    return infer


def test_diff_is_printed_and_git_applies_it(infer):
    ran = infer("shop", "--", "train.py", "--write", "--", "3")
    assert ran.status == 0 and ran.ops == OPS
    assert ran.out.startswith(
        "ran with ['train.py', '--write', '--', '3'] [0. 0.]\n--- a/shop/ops.py"
    )
    assert ran.err == (
        "Skipped, since it was never called:\n  idle (shop/ops.py:8)\n"
        "tensor-contracts infer: 1 contract in 1 file. Add --write to apply the diff.\n"
    )
    subprocess.run(["git", "apply"], input=ran.out, text=True, check=True)
    assert CONTRACT in Path("shop/ops.py").read_text()
    assert not list(Path("shop").glob("__pycache__/*"))  # no bytecode that records is left


def test_write_keeps_mode_and_link_and_a_second_run_changes_nothing(infer):
    os.rename("shop/ops.py", "real.py")
    os.symlink("../real.py", "shop/ops.py")
    os.chmod("real.py", 0o750)
    first = infer("--write", "shop", "--", "train.py")
    assert CONTRACT in first.ops and "Wrote 1 contract in 1 file" in first.err
    assert os.path.islink("shop/ops.py") and stat.S_IMODE(os.stat("real.py").st_mode) == 0o750
    second = infer("shop", "--write", "--", "train.py")
    assert (second.status, second.ops) == (0, first.ops) and "No contract to add" in second.err
    assert sorted(os.listdir()) == ["real.py", "shop", "train.py"]


@pytest.mark.parametrize(
    "words, has_script",
    [
        (["shop.ops", "--", "-m", "train"], False),
        (["shop/", "--", "python", "train.py"], False),
        (["./shop/ops.py", "train.py", "--", "train.py"], True),
        (["shop, train", "--style", "Contract", "--", "train.py"], True),
        ([".", "--", "-m", "train"], True),
    ],
)
def test_ways_to_name_the_code_and_the_program(infer, words, has_script):
    ran = infer(*words)
    assert "+++ b/shop/ops.py" in ran.out and ("+++ b/train.py" in ran.out) == has_script


def test_pytest_with_workers(infer):
    Path("test_shop.py").write_text(
        "import numpy, pytest\nfrom shop.ops import *\n"
        "@pytest.fixture\ndef x(): return numpy.ones((2, 3))\n"
        "def test_center(x): center(x)\n"
    )
    ran = infer(".", "--write", "--", "-m", "pytest", "-n", "1")
    assert ran.status == 0 and CONTRACT in ran.ops and "1 contract in 1 file" in ran.err


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_that_are_killed_have_recorded(infer, start):
    more = f"""
        def in_worker(n):
            return np.ones((n, n + 1))[:, :1]

        if __name__ == "__main__":
            import multiprocessing
            with multiprocessing.get_context("{start}").Pool(1) as pool:
                pool.map(in_worker, [2, 3])
    """
    assert (
        '+@tc.contract(returns="float[{n} 1]")'
        in infer("train.py", "--", "train.py", more=more).out
    )


def test_script_that_a_launcher_starts_in_a_subprocess_is_recorded(infer):
    launcher = "import subprocess, sys; subprocess.run([sys.executable, '-u', 'train.py', 'x'])"
    ran = infer("train.py", "--", "-c", launcher)
    assert "ran with ['train.py', 'x']" in ran.out and "+++ b/train.py" in ran.out


def test_sitecustomize_of_the_environment_still_runs(infer, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('customized')")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))
    assert infer("shop", "--", "train.py").out.startswith("customized\nran with")


@pytest.mark.parametrize(
    "more, said",
    [
        ("raise KeyError('late')", "ended with status 1"),
        ("sys.exit(3)", "ended with status 3"),
        ("import os; os.abort()", "ended with status -6"),
        ("open('train.py', 'a').write('# edited')", "train.py changed while the program ran"),
        ("import os; os.remove('shop/__init__.py')", "__init__.py changed while"),
    ],
)
def test_failure_or_a_changed_file_writes_nothing(infer, more, said):
    Path("shop/__init__.py").write_text("# A package.")
    ran = infer(".", "--write", "--", "train.py", more=more)
    assert (ran.status, ran.ops) == (1, OPS) and said in ran.err and "+++" not in ran.out


def test_traceback_of_the_program_is_its_own(infer):
    lines = infer("shop", "--", "train.py", more="center(None)").err.splitlines()
    assert [Path(line.split('"')[1]).name for line in lines if "File" in line] == [
        "train.py",
        "ops.py",
    ]


def test_file_that_cannot_be_replaced_stays_whole(infer, monkeypatch):
    def refuse(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    ran = infer("shop", "--write", "--", "train.py")
    assert (ran.status, ran.ops) == (1, OPS) and "left as it is: No space" in ran.err
    assert sorted(os.listdir("shop")) == ["__init__.py", "ops.py"]


@pytest.mark.parametrize(
    "words, status, said",
    [
        (["shop"], 2, "needs a program to run, after --"),
        (["shop", "train.py"], 2, "needs a program to run, after --"),
        (["shop", "--", "trian.py"], 2, "there is no file"),
        (["src/shop", "--", "train.py"], 2, "neither a file or folder"),
        (["shop", "--style", "other", "--", "train.py"], 2, "invalid choice"),
        (["shpo", "--", "train.py"], 1, "loaded no source file of shpo"),
        (["shop", "shpo", "--", "train.py"], 0, "loaded no source file of shpo"),
    ],
)
def test_mistakes_are_named(infer, words, status, said):
    ran = infer(*words)
    assert ran.status == status and said in ran.err
