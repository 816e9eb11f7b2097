"""`make demo` trains both models and catches its three mistakes."""

import re
from pathlib import Path

from tests.expect import python


def test_demo():
    script = Path(__file__).parent.parent / "examples" / "digits.py"
    output = python(
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", script
    ).stdout
    trained, unscaled, layout, labels = output.split("Mistake")
    accuracies = [float(figure) for figure in re.findall(r"accuracy ([\d.]+)%", trained)]
    assert len(accuracies) == 2 and min(accuracies) > 93
    assert "sample 181" in unscaled and "permute(0, 3, 1, 2)" in layout
    assert "from the running graph" in labels and "labels has values that fail" in labels
