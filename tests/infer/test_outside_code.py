"""Contracts that are inferred for copies of the GPT-2, BERT and ViT files of transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tensor_contracts.integrations.cli import main
from tests.infer import outside_code
from tests.infer.outside_code import CONFIGURATIONS, PROGRAMS

ROOT = Path(__file__).parents[2]


def lint(folder):
    """What ruff finds with its default rules, as the files' names and the rules' codes."""
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache"]
    done = subprocess.run(
        [*ruff, "--output-format=concise", folder], capture_output=True, text=True
    )
    found = [line.split() for line in done.stdout.splitlines() if ".py:" in line]
    return sorted((Path(words[0].partition(":")[0]).name, words[1]) for words in found)


@pytest.fixture(scope="module", params=["eights", "usual"])
def copied(request, tmp_path_factory):
    """The package, with contracts from that configuration, and what ruff found in it before."""
    package = outside_code.copy_models(tmp_path_factory.mktemp("outside"))
    findings = lint(package)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(package.parent)]))
        patch.syspath_prepend(package.parent)
        program = ["-m", "tests.infer.outside_code", ",".join(PROGRAMS), request.param]
        assert main(["infer", "copied", "--write", "--", *program]) == 0
        yield package, findings
    for name in [name for name in sys.modules if name.partition(".")[0] == "copied"]:
        del sys.modules[name]


@pytest.mark.parametrize("model", PROGRAMS)
def test_no_false_alarm_under_other_configurations(copied, model):
    for configuration in CONFIGURATIONS:
        outside_code.run(model, configuration)


@pytest.mark.parametrize("model", PROGRAMS)
def test_seeded_faults_are_caught(copied, model):
    calls = outside_code.calls_of_contracts(lambda: outside_code.run(model, "usual"))
    faults = list(
        outside_code.seeded_faults(
            calls, torch.is_tensor, lambda x: x.numpy(force=True), torch.tensor
        )
    )
    missed = [(kind, where) for kind, where, is_caught in faults if not is_caught]
    print(f"{model}: {len(calls)} contracts catch {len(faults) - len(missed)} of {len(faults)}")
    assert len(calls) >= 6 and len(missed) <= len(faults) / 10, missed


def test_ruff_finds_nothing_new(copied):
    package, findings = copied
    assert lint(package) == findings
