"""The fixture that runs `tensor-contracts watch` in an empty folder."""

import sys
import warnings

import pytest

from tests.integrations.scripts import Command


@pytest.fixture
def watch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # A process group of an earlier test leaves a hook that puts its rank before each line.
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with warnings.catch_warnings():
        yield Command(capsys)
