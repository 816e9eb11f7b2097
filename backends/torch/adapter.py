"""The PyTorch adapter."""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensor_contracts.backends import deferral, placeholders, tracing
from tensor_contracts.backends.call_context import building_symbolically
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.private_names import required
from tensor_contracts.backends.protocols.rows import Rows
from tensor_contracts.backends.protocols.tensors import (
    CPU,
    RAGGED,
    AttributePath,
    Backend,
    Device,
    Facts,
    FastAccess,
    Unchecked,
)
from tensor_contracts.backends.torch import (
    compiled_clauses,
    elements,
    graph,
    modules,
    private,
    rows,
)
from tensor_contracts.backends.unknown import Deferred, Unknown, evaluate
from tensor_contracts.backends.value_tests import ValueTest

_SYMBOLS = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}
_FAST = FastAccess(
    on_cpu=AttributePath("is_cpu"),
    recording=private.jit_tracing,
    contiguous=AttributePath("is_contiguous", is_method=True),
    requires_grad=AttributePath("requires_grad"),
    records_gradients=torch.is_grad_enabled,
    hides_gradients=private.is_wrapped,
)
_leftmost_parameter = tracing.machinery(private.leftmost_parameter)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _device(device: torch.device) -> Device:
    return Device(device.type, device.index or 0)


class Torch(Backend):
    name = "torch"
    rules_out_a_graph = True

    def describe(self, value: Any) -> Facts | None:
        if not isinstance(value, torch.Tensor):
            if isinstance(value, torch.fx.Proxy):
                raise Unchecked("torch.fx traces without shapes, and its graph keeps no checks")
            dtype = _SYMBOLS.get(type(value))
            return None if dtype is None else Facts(value, self, "python", dtype, (), CPU)
        if private.jit_tracing():
            raise Unchecked("torch.jit.trace records no checks")
        framework = "numpy" if "_traced_numpy" in value.__dict__ else self.name
        device = CPU if value.is_cpu else _device(value.device)
        return Facts(value, self, framework, _name(value.dtype), self._shape(value), device)

    def _shape(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.is_nested and tensor.layout is torch.strided:
            parts = tensor.unbind()
            axes = (set(sizes) for sizes in zip(*(row.shape for row in parts), strict=True))
            return (len(parts), *(sizes.pop() if len(sizes) == 1 else RAGGED for sizes in axes))
        shape: tuple[Any, ...] = tuple(tensor.shape)
        if building_symbolically():
            made_up = placeholders.made_up(shape)
            return tuple(
                Unknown(self, "axis", symbol=n) if made_up[i] else n for i, n in enumerate(shape)
            )
        if type(tensor) is torch.Tensor and not private.is_wrapped(tensor):
            return shape
        return tuple(
            n if type(n) is int else self._symbol(tensor, i, n) for i, n in enumerate(shape)
        )

    def _symbol(self, tensor: torch.Tensor, axis: int, size: torch.SymInt) -> Any:
        return (
            RAGGED if private.is_ragged(size) else Unknown(self, "axis", tensor, axis, symbol=size)
        )

    def fast_access(self, value: Any) -> FastAccess | None:
        plain = isinstance(value, torch.Tensor) and not value.is_nested
        return _FAST if plain and not private.is_symbolic(value) else None

    def dtype_of(self, value: Any) -> str | None:
        if isinstance(value, torch.nn.Module):
            value = getattr(modules.dtype_anchor(value), "dtype", None)
        return _name(value) if isinstance(value, torch.dtype) else None

    def device_of(self, value: Any) -> Device | None:
        if isinstance(value, torch.nn.Module):
            anchor = modules.device_anchor(value)
            return None if anchor is None else _device(anchor.device)
        if isinstance(value, torch.device) and value.index is None and value.type == "cuda":
            return Device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
        return _device(value) if isinstance(value, torch.device) else None

    def also_computes_in(self, module: Any, dtype: str) -> bool:
        is_module = isinstance(module, torch.nn.Module)
        return is_module and dtype in map(_name, modules.policy_dtypes(module))

    def moves_its_weights(self, module: Any) -> bool:
        return isinstance(module, torch.nn.Module) and modules.moves_its_weights(module)

    def anchor_reader(self, value: Any, use: str) -> Callable[[Any], Any] | None:
        if not isinstance(value, torch.nn.Module):
            return None
        if use == "dtype":
            return modules.quick_dtype_anchor
        has_shortcut = private.leftmost_parameter(value) is not None
        return _leftmost_parameter if has_shortcut else modules.device_anchor

    def interchangeable(self, facts: Facts, dtype: str) -> bool:
        kind = facts.device.kind if facts.device else "meta"
        if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
            return False
        return {facts.dtype, dtype} == {"float32", _name(torch.get_autocast_dtype(kind))}

    def size_of(self, value: Any) -> Any:
        if type(value) in _SYMBOLS:
            return Unknown(self, "size", value, symbol=value)
        return super().size_of(value)

    def values_are(self, facts: Facts) -> str:
        tensor = facts.value
        if type(tensor) in _SYMBOLS:
            return "later"
        if tensor.is_meta:
            return "absent"
        beneath, mapped = private.beneath_transforms(tensor)
        if private.is_symbolic(beneath) or private.recording_operations():
            if mapped:
                raise Unchecked("a compiled vmap cannot assert on values")
            if tensor.is_nested or tensor.layout is not torch.strided:
                raise Unchecked("a graph cannot assert on the values of a sparse or nested tensor")
            if hasattr(tensor, "placements"):
                raise Unchecked("a graph cannot assert on the values of a DTensor")
            return "later"
        if private.may_be_symbolic_unnoticed(beneath):
            raise Unchecked("this release of PyTorch has moved its classes of traced tensors")
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unchecked("values cannot be read while a CUDA graph is captured")
        return "here"

    def has_property(self, value: Any, word: str) -> bool:
        if not isinstance(value, torch.Tensor):  # a symbolic number
            return word != "requires_grad"
        if word != "contiguous":
            # vmap's wrapper hides that its tensor requires a gradient. None can under no_grad.
            is_attached = any(one.requires_grad for one in private.layers_of(value))
            if word == "detached":
                return not is_attached
            return is_attached or not torch.is_grad_enabled()
        if value.layout not in (torch.strided, torch.jagged):
            return False
        try:
            return value.is_contiguous()
        except RuntimeError as error:
            if is_device_error(error):
                raise
            raise Unchecked(f"PyTorch cannot tell ({str(error).splitlines()[0][:80]})") from None

    def rows_of(self, value: Any, axis: int) -> Rows:
        return rows.rows_of(self, value, axis)

    def split_axes(self, value: Any) -> Sequence[int]:
        placements = getattr(value, "placements", ())
        return [
            placement.dim
            for axis, placement in enumerate(placements)
            if hasattr(placement, "dim") and value.device_mesh.size(axis) > 1
        ]

    def screen(self, tests: Sequence[tuple[Any, ValueTest]]) -> bool:
        return elements.screen(tests)

    def to_numpy(self, value: Any, dense: bool = False) -> Any:
        return elements.to_numpy(value, dense)

    def gaps(self, value: Any) -> Any:
        return self.to_numpy(torch.ones_like(value), True) == 0 if value.is_nested else None

    def decide(self, condition: Unknown) -> bool | None:
        if building_symbolically():
            return True
        if any(leaf.symbol is None for leaf in condition.leaves()):
            return None
        truth = evaluate(condition, lambda leaf: leaf.symbol, graph.SYMBOLIC_OPERATORS)
        return truth if isinstance(truth, bool) else private.decide(truth)

    def has_example(self, size: Unknown) -> bool:
        return isinstance(size.symbol, torch.SymInt)

    def show_size(self, size: Unknown) -> str:
        examples = {
            leaf: None if leaf.symbol is None else private.example_of(leaf.symbol)
            for leaf in size.leaves()
        }
        if None in examples.values():
            return "?"
        return str(evaluate(size, examples.__getitem__, graph.SYMBOLIC_OPERATORS))

    def native_size(self, size: Unknown) -> Any:
        if any(leaf.symbol is None for leaf in size.leaves()):
            return None
        return evaluate(size, lambda leaf: leaf.symbol, graph.SYMBOLIC_OPERATORS)

    def defer(self, checks: Sequence[Deferred], unchecked: Callable[[Deferred, str], None]) -> Any:
        if tracing.outbox.checks is not None and deferral.taker() is not None:
            on_values = [check for check in checks if check.condition.reads_values()]
            if on_values and compiled_clauses.is_available():
                tracing.outbox.checks += graph.recipes_to_defer(on_values)
                checks = [check for check in checks if not check.condition.reads_values()]
        for check in checks:
            if not check.fatal:
                unchecked(check, "a PyTorch graph cannot log, and the mode is 'warn'")
        required("torch:_assert_async")
        fatal = [check for check in checks if check.fatal]
        if tracing.outbox.checks is not None and private.is_inductor(tracing.outbox.compiler):
            if private.inductor_drops_asserts():
                raise Unchecked("in this release of PyTorch, inductor drops a graph's asserts")
            if (cause := private.why_triton_drops_asserts(tracing.outbox.compiler)) is not None:
                for check in fatal:
                    unchecked(check, f"{cause}, inductor leaves asserts out of its GPU kernels")
        made = graph.recipes(fatal)
        if tracing.outbox.checks is None:
            graph.assert_all(made)
        else:
            tracing.outbox.checks += made

    def signature_of(self, instance: Any) -> inspect.Signature | None:
        inner = private.compiled_module(instance) if isinstance(instance, torch.nn.Module) else None
        return None if inner is None else inspect.signature(inner.forward)

    def adopt(
        self, instance: Any, methods: tuple[str, ...], dropped: Callable[[str], None]
    ) -> dict[str, Callable[..., Any]]:
        def replicate(module: Any) -> Any:
            # A replica copies the instance's attributes, which are bound to the original.
            replica = type(module)._replicate_for_data_parallel(module)
            for name in own:
                replica.__dict__[name] = types.MethodType(module.__dict__[name].__func__, replica)
            return replica

        def without_contract(module: Any) -> Any:
            dropped("the whole contract: torch.jit.script compiles the module without it")
            plain = copy.copy(module)
            for name in own:
                del plain.__dict__[name]
            return plain

        added = {
            "_replicate_for_data_parallel": replicate,
            "__prepare_scriptable__": without_contract,
        }
        own = (*methods, *added)
        return added if isinstance(instance, torch.nn.Module) else {}


backend = Torch()
