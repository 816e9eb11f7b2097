"""Showing a change to a file as a diff, and making it."""

from __future__ import annotations

import difflib
import os
import shutil
import tempfile
from typing import NamedTuple


class Change(NamedTuple):
    path: str
    old: bytes
    new: bytes

    def diff(self) -> bytes:
        """As `git apply` and `patch -p1` read it."""
        name = os.fsencode(shown(self.path).replace(os.sep, "/").lstrip("/"))
        old, new = (text.splitlines(keepends=True) for text in (self.old, self.new))
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        unended = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith((b"\n", b"\r")) else line + unended for line in lines)

    def write(self) -> None:
        """Replace the file whole. It keeps its mode, and if this fails it keeps its text."""
        open(self.path, "r+b").close()  # one that is read-only is not to be replaced either
        handle, temporary = tempfile.mkstemp(".tmp", ".", os.path.dirname(self.path))
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(self.new)
            shutil.copymode(self.path, temporary)
            os.replace(temporary, self.path)
        except BaseException:
            os.unlink(temporary)
            raise


def shown(path: str) -> str:
    """`path` from the working folder, if it lies in it."""
    here = os.path.join(os.path.realpath(os.getcwd()), "")
    return path.removeprefix(here)
