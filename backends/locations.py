"""How a line of the user's code is named in a message."""

from __future__ import annotations

import os
import sys


def location(filename: str, line: int) -> str:
    """`train.py:14`; or `In[3]:14` for a notebook's cell, whose file name tells nobody anything."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(filename)
    return f"{cell[1] if cell else os.path.basename(filename)}:{line}"
