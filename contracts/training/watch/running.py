"""Finding the layer of a watched model that this thread is running, for a contract's report."""

from __future__ import annotations

import sys
import traceback

from tensor_contracts.backends.protocols.watch import Probe
from tensor_contracts.enforce.report.whereabouts import Whereabouts


def whereabouts_in(probe: Probe) -> Whereabouts | None:
    """The innermost layer that has a method on the stack, and the step."""
    if not probe.is_on():
        return None
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        is_method = code.co_argcount > 0 and code.co_varnames[0] == "self"
        if is_method and (owner := frame.f_locals.get("self")) in probe.layers:
            return Whereabouts(probe.layers.describe(owner).title, probe.current_step())
    return Whereabouts(None, probe.current_step())
