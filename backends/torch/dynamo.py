"""Running ordinary Python, on fake tensors, in the middle of a Dynamo trace.

This is how the one matcher serves `torch.compile`: it sees symbolic sizes, its comparisons
become guards, and nothing of it is left in the graph. All that rests on Dynamo's private
classes is here. The module loads only once Dynamo has.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from tensor_contracts.backends import tracing
from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.torch import graph
from tensor_contracts.backends.torch.modules import device_anchor, dtype_anchor

comptime = optional("torch._dynamo.comptime:comptime")
_Tuple = optional("torch._dynamo.variables:TupleVariable")
_List = optional("torch._dynamo.variables:ListVariable")
_Function = optional("torch._dynamo.variables:UserFunctionVariable")
_Object = optional("torch._dynamo.variables:UserDefinedObjectVariable")
_Module = optional("torch._dynamo.variables:NNModuleVariable")
_Symbol = optional("torch._dynamo.variables:SymNodeVariable")
_Tensor = optional("torch._dynamo.variables:TensorVariable")
_Array = optional("torch._dynamo.variables:NumpyNdarrayVariable")
_Constant = optional("torch._dynamo.variables:ConstantVariable")
_translator_of = optional(
    "torch._dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator"
)

_OUR_GLOBALS = "G['__import_tensor_contracts_dot_"  # how a guard's name begins
_OUR_PACKAGE = "tensor_contracts."
_OUR_FOLDERS = tuple(
    os.path.join(os.path.dirname(str(sys.modules[name].__file__)), "")
    for name in ("tensor_contracts", "tensor_contracts.backends")
)
_VARIABLES = (_Tuple, _List, _Function, _Object, _Module, _Symbol, _Tensor, _Array, _Constant)
AVAILABLE = None not in (comptime, _translator_of, *_VARIABLES)


def at_trace_time(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, run now. The checks that it defers are added to the graph.

    Tensors, symbolic sizes, constants and tuples of them cross in both directions. Any other
    object crosses as a handle, and no guard is put on it.
    """
    outcome: Any = None
    comptime(_run)  # replaces `outcome`
    answer, checks = outcome
    graph.assert_all(checks)
    return answer


def look_at_trace_time(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, run now, on as much of the arguments as can be seen with no guard.

    The result crosses back as a handle. An object that traced code has made is seen as `...`.
    """
    outcome: Any = None
    comptime(_look)  # replaces `outcome`
    return outcome


def _look(context: Any) -> None:
    translator = _translator_of(context)
    scope = translator.symbolic_locals
    answer = scope["function"].realize().get_function()(*_glimpse(scope["args"]))
    scope["outcome"] = _to_variable(answer, {})
    _drop_guards_on_our_code(translator.output)


def _glimpse(variable: Any) -> Any:
    if not variable.is_realized():  # to realize it would add a guard
        return variable.peek_value()
    variable = variable.realize()
    if isinstance(variable, (_Tuple, _List)):
        return (list if isinstance(variable, _List) else tuple)(map(_glimpse, variable.items))
    if isinstance(variable, (_Tensor, _Symbol, _Constant)):
        return _to_python(variable, {})
    entries = vars(vars(variable).get("_base_vt") or variable).get("items")
    if isinstance(entries, dict):
        return {_glimpse(getattr(key, "vt", key)): _glimpse(x) for key, x in entries.items()}
    if isinstance(variable, (_Object, _Module)):
        is_whole = variable.source is not None or type(variable.value).__module__.startswith(
            _OUR_PACKAGE
        )
        return variable.value if is_whole else ...
    return ...


def recipe_of_size(size: Any) -> Any:
    """A size as nested tuples, which can cross back into traced code."""
    return graph.recipe(size)


def compute_size(size: Any) -> Any:
    """In traced code, the size that `recipe_of_size` took apart."""
    return graph.compute(size)


def is_plain(value: Any) -> bool:
    """In traced code, whether `value` can cross as it is."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic)):
        return True
    return value is None or isinstance(
        value, (torch.Tensor, int, float, complex, torch.SymInt, torch.dtype, torch.device)
    )


def anchor(value: Any, use: str) -> Any:
    """In traced code, the tensor that stands for a module's "dtype" or "device", if it has one."""
    if not isinstance(value, torch.nn.Module):
        return None
    return dtype_anchor(value) if use == "dtype" else device_anchor(value)


def _run(context: Any) -> None:
    translator = _translator_of(context)
    # What has crossed in this trace, so that a tensor in an answer finds its variable again.
    crossed = translator.output.__dict__.setdefault("_tensor_contracts_crossed", {})
    scope = translator.symbolic_locals
    function, args = (_to_python(scope[name], crossed) for name in ("function", "args"))
    outer, tracing.outbox.checks = tracing.outbox.checks, []
    tracing.outbox.compiler = getattr(translator.output, "compiler_fn", None)
    try:
        scope["outcome"] = _to_variable((function(*args), tracing.outbox.checks), crossed)
    finally:
        tracing.outbox.checks = outer
    _drop_guards_on_our_code(translator.output)


def _drop_guards_on_our_code(output: Any) -> None:
    """Dynamo guards each function and constant that traced code uses, at a cost in every call.

    Ours never change, but for the settings. A guard that the user's code has asked for stays, also
    where Dynamo reaches its object by way of our modules.
    """
    guards: Any = getattr(output, "guards", None)
    for guard in list(getattr(guards, "inner", ())):
        stack = getattr(guard, "user_stack", None)
        if stack and stack[-1].filename.startswith(_OUR_FOLDERS):
            if guard.name.startswith(_OUR_GLOBALS) and ".settings" not in guard.name:
                guards.inner.discard(guard)


def _to_python(variable: Any, crossed: dict[int, Any]) -> Any:
    variable = variable.realize()
    if isinstance(variable, (_Tuple, _List)):
        return tuple(_to_python(item, crossed) for item in variable.items)
    if isinstance(variable, _Function):
        return variable.get_function()
    if isinstance(variable, (_Object, _Module)):
        return variable.value
    if isinstance(variable, _Symbol):
        value = variable.sym_num
    elif isinstance(variable, _Tensor):
        value = variable.as_proxy().node.meta["example_value"]
        if isinstance(variable, _Array):
            value._traced_numpy = True
    else:
        return variable.as_python_constant()
    crossed[id(value)] = value, variable
    return value


def _to_variable(value: Any, crossed: dict[int, Any]) -> Any:
    if isinstance(value, (tuple, list)):
        return _Tuple([_to_variable(item, crossed) for item in value])
    if value is None or isinstance(value, (bool, int, float, str)):
        return _Constant.create(value)
    if id(value) in crossed:
        return crossed[id(value)][1]
    return _Object(value)
