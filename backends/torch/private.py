"""PyTorch's undocumented behaviour, outside Dynamo. `tests/backends/test_private.py` pins it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any

import torch

from tensor_contracts.backends.private_names import optional, required

jit_tracing: Callable[[], bool] = optional("torch._C:_is_tracing", optional("torch.jit:is_tracing"))
is_wrapped: Callable[[torch.Tensor], bool] = optional(
    "torch._C._functorch:is_functorch_wrapped_tensor", lambda tensor: False
)
dispatch_modes: Callable[[], int] = optional("torch._C:_len_torch_dispatch_stack", lambda: 0)
_Fake = optional("torch._subclasses.fake_tensor:FakeTensor")
_Functional = optional("torch._subclasses.functional_tensor:FunctionalTensor")
_SYMBOLIC = tuple(filter(None, (_Fake, _Functional)))
_set_strategy = optional("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = optional("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_SKIP = optional("torch._C:_dynamo.eval_frame._FrameAction.SKIP")
_DEFAULT = optional("torch._C:_dynamo.eval_frame._FrameAction.DEFAULT")


def never_compile(code: CodeType, nor_callees: bool = True) -> None:
    """Stop Dynamo from taking up frames of `code`, and perhaps those of all that they call."""
    if _set_strategy and _Strategy and _SKIP is not None and _DEFAULT is not None:
        _set_strategy(code, _Strategy(_SKIP, _SKIP if nor_callees else _DEFAULT))


def beneath_transforms(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The tensor that `vmap` and `grad` have wrapped, with any mapped axes first, and if any."""
    mapped = False
    while is_wrapped(tensor):
        is_batched = required("torch._C._functorch:is_batchedtensor")(tensor)
        axis = required("torch._C._functorch:maybe_get_bdim")(tensor) if is_batched else None
        tensor = required("torch._C._functorch:get_unwrapped")(tensor)
        if axis is not None:
            mapped = True
            if axis != 0 and not is_symbolic(tensor):
                tensor = tensor.movedim(axis, 0)
    return tensor, mapped


def layers_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """`tensor`, and each tensor that `vmap` or `grad` has wrapped within it."""
    layers = [tensor]
    while is_wrapped(layers[-1]):
        layers.append(required("torch._C._functorch:get_unwrapped")(layers[-1]))
    return layers


def outside_transforms() -> AbstractContextManager[Any]:
    """A context in which `grad` does not wrap what is computed."""
    context: AbstractContextManager[Any] = optional("torch._C:_DisableFuncTorch", nullcontext)()
    return context


def is_symbolic(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands for one that a graph will compute."""
    if type(tensor) is torch.Tensor:
        return False
    if isinstance(tensor, _SYMBOLIC):
        return True
    if is_wrapped(tensor):
        return is_symbolic(beneath_transforms(tensor)[0])
    parts = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return any(isinstance(getattr(tensor, part), _SYMBOLIC) for part in parts)


def may_be_symbolic_unnoticed(tensor: torch.Tensor) -> bool:
    """Whether `tensor` could be of a class that `is_symbolic` no longer finds in this release."""
    return None in (_Fake, _Functional) and type(tensor).__module__.startswith("torch._subclasses")


def recording_operations() -> bool:
    """Whether `make_fx` is recording, which it can do on real tensors."""
    if not dispatch_modes():
        return False
    return required("torch.fx.experimental.proxy_tensor:get_proxy_mode")() is not None


def version_of(tensor: torch.Tensor) -> int | None:
    """How often `tensor` has been changed in place. Inference mode does not count."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def inductor_drops_asserts() -> bool:
    """Whether inductor rewrites `_assert_async` to nothing, as older releases do."""
    rewritten = optional("torch._inductor.decomposition:decompositions", ())
    return optional("torch:ops.aten._assert_async.msg") in rewritten


def is_inductor(compiler: Any) -> bool:
    return getattr(compiler, "_compiler_name", None) == "inductor"


def why_triton_drops_asserts(compiler: Any) -> str | None:
    """The reason, if inductor builds its GPU kernels without the debug flag that asserts need."""
    setting = optional("torch._inductor.config:assert_indirect_indexing", True)
    options = getattr(compiler, "config", {})  # those given to `torch.compile`
    if not options.get("assert_indirect_indexing", setting):
        return "with assert_indirect_indexing=False"
    return "on ROCm" if torch.version.hip else None


def is_ragged(size: torch.SymInt) -> bool:
    return bool(size.node.is_nested_int())


def decide(condition: torch.SymBool) -> bool | None:
    """The truth of `condition`, under a guard; `None` if it depends on the data."""
    guard_or_false = optional("torch.fx.experimental.symbolic_shapes:guard_or_false")
    if guard_or_false is None:
        try:
            return bool(condition)
        except required("torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode"):
            return None
    if guard_or_false(condition):
        return True
    return False if guard_or_false(torch.sym_not(condition)) else None


def example_of(size: torch.SymInt) -> Any:
    """The size in the inputs being traced, if there is one."""
    return size if isinstance(size, int) else getattr(size.node, "hint", None)


def first_parameter(module: Any, floating: bool = False) -> torch.Tensor | None:
    """As `next(module.parameters())`, in a tenth of the time, and on a `DataParallel` replica."""
    own = module._parameters
    if not own and module.__dict__.get("_is_replica"):
        own = module._former_parameters
    for name in own:
        parameter: torch.Tensor | None = own[name]
        if parameter is not None and (not floating or parameter.is_floating_point()):
            return parameter
    children = module._modules
    for name in children:
        child = children[name]
        if child is not None:
            parameter = first_parameter(child, floating)
            if parameter is not None:
                return parameter
    return None


def leftmost_parameter(module: Any) -> Any:
    """`first_parameter` where first children lead to it, as they mostly do. Else `None`."""
    while not (own := (state := module.__dict__)["_parameters"]):
        for name in (children := state["_modules"]):
            module = children[name]
            break
        else:
            return None
        if module is None:
            return None
    for name in own:  # a loop is the cheapest way to a first key
        return own[name]


def compiled_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """What `torch.compile` made `module` of, if it did. One being unpickled is still empty."""
    children = vars(module).get("_modules", {})  # which has no `get` in a scripted module
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def is_offloaded(module: torch.nn.Module) -> bool:
    """Whether Accelerate keeps weights of `module` on `meta` until their layer runs."""
    return any(hasattr(part, "_hf_hook") for part in module.modules())


def policies(layer: torch.nn.Module) -> list[Any]:
    """The objects that say how FSDP, FSDP2 or Accelerate casts this very layer."""
    hook = getattr(layer, "_hf_hook", None)
    fsdp2 = getattr(_fsdp2_state(layer), "_mp_policy", None)
    return [vars(layer).get("mixed_precision"), fsdp2, *getattr(hook, "hooks", [hook])]


def is_moved_to_run(layer: torch.nn.Module) -> bool:
    """Whether Accelerate dispatches this very layer, or FSDP keeps its weights on the CPU."""
    hook = getattr(layer, "_hf_hook", None)
    if any(hasattr(one, "execution_device") for one in getattr(hook, "hooks", [hook])):
        return True
    state = _fsdp2_state(layer)
    groups = getattr(state, "_fsdp_param_groups", None)
    groups = [getattr(state, "_fsdp_param_group", None)] if groups is None else groups
    weights = (one for group in groups for one in getattr(group, "fsdp_params", ()))
    return any(getattr(one, "offload_to_cpu", False) for one in weights) or bool(
        getattr(vars(layer).get("cpu_offload"), "offload_params", False)
    )


def _fsdp2_state(layer: torch.nn.Module) -> Any:
    read = getattr(layer, "_get_fsdp_state", None)
    return None if read is None else read()
