"""The edit adds contracts and their import, and changes nothing else."""

import codecs
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import tensor_contracts as tc
from tests.infer.inferring import Inferred

BEFORE = '''\
#!/usr/bin/env python
"""Café."""

from __future__ import annotations

import functools

import numpy as np


class Layer:
    # Why it is static.
    @staticmethod  # kept
    def f( first_argument,second_argument = None ) :  # odd spacing
        return first_argument, second_argument


# A comment above.
def g(x: np.ndarray) -> np.ndarray:
    return functools.reduce(np.add, x)
'''
AFTER = '''\
#!/usr/bin/env python
"""Café."""

from __future__ import annotations

import functools

import numpy as np
import tensor_contracts as tc


class Layer:
    # Why it is static.
    @staticmethod  # kept
    @tc.contract(
        first_argument="float[b d]",
        second_argument="float[b d]",
        returns=("float[b d]", "float[b d] | None"),
    )
    def f( first_argument,second_argument = None ) :  # odd spacing
        return first_argument, second_argument


# A comment above.
@tc.contract(x="float[b d]", returns="float[d]")
def g(x: np.ndarray) -> np.ndarray:
    return functools.reduce(np.add, x)
'''
X = np.ones((2, 3))
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "latin-1": lambda text: text.replace("python\n", "python\n# coding: latin-1\n").encode(
        "latin-1"
    ),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "two spaces": lambda text: text.replace("    ", "  ").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "one other line ending": lambda text: text.replace("spacing\n", "spacing\r\n").encode(),
    "form feed": lambda text: text.replace("\n\n\n# A", "\n\n\f\n# A").encode(),
}


def run(module):
    module.Layer.f(X, X), module.g(X)


@pytest.mark.parametrize("way", SAVED_AS)
def test_layout_comments_line_endings_and_encoding_stay(tmp_path, way):
    inferred = Inferred(tmp_path, SAVED_AS[way](BEFORE), run)
    assert inferred.bytes == SAVED_AS[way](AFTER)


@pytest.mark.parametrize("style", ["contract", "jaxtyping"])
def test_second_run_changes_nothing(tmp_path, style):
    once = Inferred(tmp_path, BEFORE, run, style)
    assert once.plan.count == 2
    for other in ("contract", "jaxtyping"):
        assert not Inferred(tmp_path, once.bytes, run, other).plan.changes


def test_key_that_the_encoding_lacks_is_escaped(tmp_path):
    source = "# coding: latin-1\ndef f(batch): ...\n".encode("latin-1")
    inferred = Inferred(tmp_path, source, lambda module: module.f({"画像": X}))
    with pytest.raises(tc.ContractError, match="画像"):
        inferred.module.f({"画像": X[0]})


DEFINITION = "\n\ndef f(x):\n    pass\n"
DECORATED = '\n\n@{}.contract(x="float[b d]")\ndef f(x):\n    pass\n'
OURS = "import tensor_contracts as tc\n"


@pytest.mark.parametrize(
    "before, after, name",
    [
        ('"""Doc."""\n', f'"""Doc."""\n\n{OURS}', "tc"),
        ("import os\n", f"import os\n\n{OURS}", "tc"),
        ("import os\n\nimport torch\n", f"import os\n\n{OURS}import torch\n", "tc"),
        ("# Notice.\nimport torch\n", f"# Notice.\n{OURS}import torch\n", "tc"),
        ("from numpy import ones\n", f"{OURS}from numpy import ones\n", "tc"),
        (
            "import os\n\nfrom tests import slow\n",
            f"import os\n\n{OURS}\nfrom tests import slow\n",
            "tc",
        ),
        (
            "import tensor_contracts as contracts\n",
            "import tensor_contracts as contracts\n",
            "contracts",
        ),
        (
            "import torch as tc\n",
            "import tensor_contracts\nimport torch as tc\n",
            "tensor_contracts",
        ),
        (
            "import os\n\ntc = 3\n",
            "import os\n\nimport tensor_contracts\n\ntc = 3\n",
            "tensor_contracts",
        ),
    ],
)
def test_import_goes_where_isort_wants_it_under_a_name_that_is_free(tmp_path, before, after, name):
    inferred = Inferred(tmp_path, before + DEFINITION, lambda module: module.f(X))
    assert inferred.text == after + DECORATED.format(name)


def test_import_that_comes_too_late_is_not_relied_on(tmp_path):
    inferred = Inferred(tmp_path, f"def f(x):\n    pass\n\n\n{OURS}", lambda module: module.f(X))
    assert inferred.text.startswith("import tensor_contracts\n\n\n@tensor_contracts.contract(")


def test_jaxtyping_style_annotates_what_has_no_annotation_and_passes_ruff(tmp_path):
    source = """
        import torch


        def f(x, lengths: torch.Tensor, batch, *, mask=None, **more):
            return x.sum(-1), x


        def g(y):
            return y
    """

    def run(module, lengths=2):
        x = torch.ones(2, 5)
        module.f(x, torch.ones(lengths).long(), {"a": x}, mask=x > 0), module.g(np.ones(3))

    inferred = Inferred(tmp_path, source, run, "jaxtyping")
    assert inferred.text == textwrap.dedent("""\
        # ruff: noqa: F722, RUF100
        import numpy as np
        import tensor_contracts as tc
        import torch
        from jaxtyping import Bool, Float


        @tc.contract(lengths="int[b]", batch={"a": "float[b d]"})
        def f(
            x: Float[torch.Tensor, "b d"],
            lengths: torch.Tensor,
            batch,
            *,
            mask: Bool[torch.Tensor, "b d"] | None = None,
            **more,
        ) -> tuple[Float[torch.Tensor, " b"], Float[torch.Tensor, "b d"]]:
            return x.sum(-1), x


        @tc.contract
        def g(y: Float[np.ndarray, " b"]) -> Float[np.ndarray, " b"]:
            return y
    """)
    run(inferred.module)
    with pytest.raises(tc.ContractError, match="lengths has size 3"):
        run(inferred.module, 3)
    for command in (["check"], ["check", "--select", "E,F,I"], ["format", "--check"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", inferred.path]
        subprocess.run(ruff, check=True)


def test_annotation_that_would_not_fit_on_a_line_stays_in_the_decorator(tmp_path):
    inferred = Inferred(tmp_path, "def f(x): return x, x, x", lambda m: m.f(X), "jaxtyping")
    assert inferred["f"] == 'returns=("float[b d]", "float[b d]", "float[b d]")'
    assert 'def f(x: Float[np.ndarray, "b d"]): ' in inferred.text
