"""The notebooks run, and fail where they say they do. As a script, this stores their outputs."""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.expect import python

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def executed(notebook):
    """Standard error is dropped: it has only progress bars and the frameworks' own notices."""
    NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [one for one in cell.outputs if one.get("name") != "stderr"]
    return notebook


def errors(cell):
    return [one for one in cell.get("outputs", ()) if one.output_type == "error"]


def kinds_of_output(notebook):
    return [
        {
            (one.output_type, one.get("ename"), *sorted(one.get("data", ())))
            for one in cell.get("outputs", ())
        }
        for cell in notebook.cells
    ]


def test_each_founding_problem_has_one():
    assert len(NOTEBOOKS) == 4


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_as_it_is_stored(path):
    stored, fresh = nbformat.read(path, 4), executed(nbformat.read(path, 4))
    assert kinds_of_output(fresh) == kinds_of_output(stored)
    for cell in fresh.cells:
        assert bool(errors(cell)) == ("raises-exception" in cell.metadata.get("tags", ()))
    assert not re.search(r"site-packages|/tmp/|ipykernel_", path.read_text("utf-8"))


def test_failure_in_ipython_is_as_short_as_in_a_script():
    program = """
import numpy as np
import tensor_contracts as tc

@tc.contract("float[b]", "float[b]")
def loss(pred, target):
    return ((pred - target) ** 2).mean()

loss(np.ones((6, 1)), np.ones(6))
"""
    cell = nbformat.v4.new_code_cell(program.strip(), metadata={"tags": ["raises-exception"]})
    (error,) = errors(executed(nbformat.v4.new_notebook(cells=[cell])).cells[0])
    shown, in_a_script = COLOUR.sub("", "\n".join(error.traceback)), python(program, check=False)
    frames = re.findall(r"^(?:Cell|File) .*", shown, re.M)
    assert frames[0] == "Cell In[1], line 8"
    assert len(frames) == in_a_script.stderr.count('File "') == 1 + (sys.version_info < (3, 11))
    heading, rest = error.evalue.split("\n", 1)
    assert heading == "Contract violated in loss (In[1]:4)" and rest in in_a_script.stderr


if __name__ == "__main__":
    for path in NOTEBOOKS:
        nbformat.write(executed(nbformat.read(path, 4)), path)
