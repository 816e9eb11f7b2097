"""The examples in the README and the docs run, and fail or print as shown.

The `python` blocks of a page run in order, in one namespace. A `text` block straight after one
is the error that it raises, or else what it prints. There `...` stands for any text.
"""

import contextlib
import io
import linecache
import re
import sys
import types
import warnings
from pathlib import Path

import pytest

import tensor_contracts as tc

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```\n)?", re.S | re.M)


def plain(text):
    """Without what depends on where the example stands."""
    return " ".join(re.sub(r"\([\w.<>-]+:\d+\)", "(here)", text).split())


def assert_reads_as(shown, actual):
    pattern = ".*".join(re.escape(part.strip()) for part in plain(shown).split("..."))
    assert re.fullmatch(pattern, plain(actual)), f"The page shows\n{shown}\nbut it gives\n{actual}"


def run(code, shown, namespace):
    announced = re.match(r"(\w+(Error|Warning)): ", shown or "")
    if announced:
        with pytest.raises(Exception) as caught, warnings.catch_warnings():
            warnings.simplefilter("error", tc.UncheckedWarning)
            exec(code, namespace)
        assert_reads_as(shown, f"{caught.type.__name__}: {caught.value}")
        return
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, namespace)
    if shown:
        assert_reads_as(shown, printed.getvalue())


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.stem
)
def test_examples_run_as_shown(page, tmp_path, monkeypatch):
    text, module = page.read_text("utf-8"), types.ModuleType("example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module)
    for number, example in enumerate(EXAMPLE.finditer(text)):
        script = tmp_path / f"example{number}.py"  # AutoGraph reads a function's source
        script.write_text(example[1], "utf-8")
        linecache.checkcache(str(script))
        run(compile(example[1], str(script), "exec"), example[2], module.__dict__)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
