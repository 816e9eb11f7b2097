"""The package as users get it: installed from a wheel or a git URL, and seen by mypy."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAM = """
import importlib.resources, importlib.util
import numpy as np
import tensor_contracts as tc

for name in ("torch", "tensorflow", "jax", "contracts", "backends"):
    assert importlib.util.find_spec(name) is None, name
assert importlib.resources.files(tc).joinpath("py.typed").is_file()

@tc.dataset("float[n] finite")
class Rows(list): ...

assert tc.audit(Rows([np.ones(2), np.ones(3)])).ok
assert tc.collate("[n]", pad="n")([np.ones(2), np.ones(3)]).shape == (2, 3)
error = tc.contract("float[b]", "float[b]")(lambda pred, target: ((pred - target) ** 2).mean())
tc.verify(error, backend="numpy")
try:
    error(np.ones((6, 1)), np.ones(6))
except tc.ContractError as caught:
    print(caught)
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """The sources, without what builds have left in the checkout."""
    junk = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "build", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "clone", symlinks=True, ignore=junk)


def wheel(clone):
    run(sys.executable, "-m", "build", cwd=clone)  # from the source distribution
    return next(clone.glob("dist/*.whl"))


def git_url(clone):
    author = ("-c", "user.name=tests", "-c", "user.email=tests@example.invalid")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-m", "All")):
        run("git", *command, cwd=clone)
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_install_checks_numpy_with_no_other_framework(source, clone, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env" / "bin"
    run(scripts / "pip", "install", source(clone), cwd=tmp_path)
    assert "pred has rank 2" in run(scripts / "python", "-I", "-c", PROGRAM, cwd=tmp_path)
    assert "audit" in run(scripts / "tensor-contracts", "--help", cwd=tmp_path)


def test_decorated_code_keeps_its_types_for_mypy(tmp_path):
    (tmp_path / "user.py").write_text("""
import tensor_contracts as tc

@tc.contract("[b]", returns=("[b]", tc.Each("[c]") | None), device="same")
def scale(x: list[float], by: int = 2) -> str: ...

@tc.contract
def bare(x: bytes) -> int: ...

@tc.contract(x="[b]")
class Net:
    def forward(self, x: int) -> float: ...

@tc.dataset({"x": "[n]"})
class Rows:
    def __getitem__(self, i: int) -> bytes: ...

reveal_type(scale)
reveal_type(bare)
reveal_type(Net().forward(1))
reveal_type(Rows()[0])
reveal_type(tc.check(1.5, "[]"))
""")
    config = tmp_path / "mypy.ini"
    config.write_text(
        f"[mypy]\nmypy_path = {ROOT / 'tests' / 'typeroot'}\nno_site_packages = true\n"
        "follow_imports = silent\ndisable_error_code = empty-body\n"
    )
    output = run(sys.executable, "-m", "mypy", "--config-file", config, "user.py", cwd=tmp_path)
    assert output.replace("builtins.", "").split('"')[1::2] == [
        "def (x: list[float], by: int =) -> str",
        "def (x: bytes) -> int",
        "float",
        "bytes",
        "float",
    ]
