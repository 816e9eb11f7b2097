"""`pytest --tensor-contracts=pkg`."""

import textwrap

import pytest

from tests.expect import python

FILES = {
    "pytest.ini": "[pytest]\npythonpath = src",
    "conftest.py": "import shop.ops",
    "src/shop/__init__.py": "",
    "src/shop/ops.py": """
        from collections.abc import Callable
        import dataclasses
        import numpy as np
        import tensor_contracts as tc
        from jaxtyping import Float
        Vector = Float[np.ndarray, "n"]
        def add(x: Vector, y: Vector): return x + y
        def apply(f: Callable[[Vector], int], x: Vector): return f(x)
        def idle(x: Vector): ...
        def plain(k: int): ...
        @tc.contract(x="[n]")
        def declared(x): ...
        @dataclasses.dataclass
        class Unused:
            x: Vector
        def odd(x: Float[np.ndarray, "a*b"]): ...
    """,
    "test_shop.py": """
        import numpy as np
        from shop import ops
        def test_broadcast(): ops.add(np.ones(2), np.ones(1))
        def test_add(): ops.add(np.ones(2), np.ones(2))
        def test_apply(): ops.apply(len, np.ones(2))
        def test_declared(): ops.declared(np.ones(2))
    """,
}
RUN = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
PLUGIN = ["-p", "tensor_contracts.integrations.pytest"]


@pytest.fixture
def run(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip())

    def run(*args, program=RUN, alone="1"):
        options = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": alone, "PYTHONDONTWRITEBYTECODE": ""}
        args = [*PLUGIN * bool(alone), *args]
        return python(program, *args, check=False, cwd=tmp_path, **options)

    return run


SUMMARY = """
3 of 5 contracts ran.
Never called:
  shop.ops.Unused
  shop.ops.idle (ops.py:9)
Not checked:
  odd (ops.py:16): the annotations: Nothing gives the size a a value. Name an axis a, or write {a} to read an argument
  shop.ops.apply (ops.py:8): the annotation of f: a contract cannot reach what is inside Callable
"""  # noqa: E501


def test_option_enforces_annotations_and_sums_up_and_leaves_nothing_behind(run):
    done = run("--tensor-contracts=shop", alone="")
    assert "1 failed, 3 passed" in done.stdout and "Contract violated in add" in done.stdout
    assert SUMMARY in done.stdout
    after = run()
    assert "4 passed" in after.stdout and "tensor contracts" not in after.stdout


def test_specs_inside_callable_are_one_note_and_pass_with_warnings_as_errors(run, tmp_path):
    (tmp_path / "conftest.py").unlink()
    (tmp_path / "src/shop/steps.py").write_text(
        "from collections.abc import Callable\n"
        "from jaxtyping import Float\n"
        "import numpy as np\n"
        "Step = Callable[[Float[np.ndarray, 'n']], int]\n"
        "def first(f: Step): ...\n"
        "def second(f: Step) -> Step: return f\n"
    )
    (tmp_path / "test_shop.py").write_text(
        "from shop.steps import first, second\ndef test_steps(): first(second(len))\n"
    )
    said = run("--tensor-contracts=shop", "-W", "error").stdout
    assert "1 passed" in said and said.count("inside Callable") == 1
    assert "shop.steps.first (steps.py:5): the annotation of f" in said and "and 2 more" in said
    assert run("--tensor-contracts=shop", "-v").stdout.count("inside Callable") == 3


def test_summary_lists_the_forward_and_call_methods_that_have_no_contract(run, tmp_path):
    (tmp_path / "src/shop/nets.py").write_text(
        "import abc, tensor_contracts as tc\n"
        "from shop.ops import Vector\n"
        "class Bare:\n"
        "    def forward(self, x): ...\n"
        "    class Inner:\n"
        "        def call(self, x: int): ...\n"
        "class Heir(Bare): ...\n"
        "class Annotated:\n"
        "    def forward(self, x: Vector): ...\n"
        "@tc.contract('[n]')\n"
        "class Declared:\n"
        "    def call(self, x): ...\n"
        "class Base(abc.ABC):\n"
        "    @abc.abstractmethod\n"
        "    def forward(self, x): ...\n"
        "class ByInstance:\n"
        "    def forward(self, x): ...\n"
        "    def __call__(self, x): return self.forward(x)\n"
        "held = tc.contract('[n]')(ByInstance())\n"
    )
    (tmp_path / "conftest.py").write_text("import shop.nets")
    listed = (
        "No contract (tensor-contracts infer can write them):\n"
        "  shop.nets.Bare.Inner.call (nets.py:6)\n"
        "  shop.nets.Bare.forward (nets.py:4)\n="
    )
    assert listed in run("--tensor-contracts=shop").stdout
    assert listed in run("--tensor-contracts=shop", "-p", "xdist.plugin", "-n", "2").stdout


def test_workers_add_up(run):
    assert SUMMARY in run("--tensor-contracts=shop", "-p", "xdist.plugin", "-n", "2").stdout


def test_several_packages_and_one_that_is_never_imported(run):
    done = run("--tensor-contracts", "shop.ops, shpo", "--tensor-contracts=test_shop")
    assert "3 of 5 contracts ran.\nNever imported:\n  shpo\n" in done.stdout


def test_tests_inside_a_named_package_keep_their_asserts_and_get_contracts(run, tmp_path):
    (tmp_path / "src/shop/test_inside.py").write_text(
        "from shop.ops import Vector, np\n"
        "def double(x: Vector): return x\n"
        "def test_assert(): k = 1; assert k + 1 == 3\n"
        "def test_double(): double(np.ones((2, 2)))\n"
    )
    done = run("--tensor-contracts=shop", "src/shop/test_inside.py")
    assert "assert (1 + 1) == 3" in done.stdout
    assert "Contract violated in double" in done.stdout


def test_bad_name_is_a_usage_error(run):
    done = run("--tensor-contracts=src/shop")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "no name to import" in done.stderr


def test_without_the_option_nothing_more_is_loaded(run, tmp_path):
    (tmp_path / "conftest.py").unlink()
    program = """
        import sys, pytest
        pytest.main(sys.argv[1:])
        print(*sorted(name for name in sys.modules if name.startswith(("tensor_c", "numpy"))))
    """
    loaded = run("src", program=program).stdout.splitlines()[-1].split()
    assert loaded == [f"tensor_contracts{x}" for x in ("", ".integrations", ".integrations.pytest")]
