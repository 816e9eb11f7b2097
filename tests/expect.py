"""What tests expect of a failure, and running a program in a process of its own."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap

import pytest

import tensor_contracts as tc


def words(text):
    """`text` as it survives in an op's name, which is all that XLA can report."""
    return " ".join(re.findall(r"[A-Za-z0-9]+", text))


@contextlib.contextmanager
def violation(path, kind=None, says=()):
    """The block breaks a contract at `path` (anywhere, if empty), eagerly or in a graph."""
    with pytest.raises(Exception, match="Contract.violated") as caught:
        yield caught
    error = caught.value
    for phrase in (path, *([says] if isinstance(says, str) else says)):
        assert words(phrase) in words(str(error))
    if isinstance(error, tc.ContractError) and error.violations:
        found = [(one.path, one.kind) for one in error.violations]
        assert any(path in (at, "") and kind in (None, of) for at, of in found), found


def last_frame(caught):
    """The name of the frame that a traceback ends in. Python 3.10 puts one of ours after it."""
    return caught.traceback[-1 - (sys.version_info < (3, 11))].name


def python(program, *args, check=True, cwd=None, **environment):
    """Run the text `program` in a fresh interpreter."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **environment},
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done
