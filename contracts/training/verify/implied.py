"""The contract that a model implies by declaring its inputs, as Keras does with `Input`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tensor_contracts.backends.protocols.verify import DeclaredInput
from tensor_contracts.backends.registry import dry_run_of
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.enforce.targets.instances import entry_of
from tensor_contracts.enforce.wrapper import Contract
from tensor_contracts.spec.structures import written

_AXES = {0: "", 1: "b", 2: "b t", 3: "b t c", 4: "b h w c", 5: "b t h w c"}
_CHANNELS_FIRST = {4: "b c h w", 5: "b c t h w"}


def implied_contract(model: Any, wanted: Collection[str]) -> tuple[Contract, dict[str, int]] | None:
    """The contract, which is not put on `model`; `None` if the model declares no inputs.

    An axis of a fixed size gets a name only if that name is `wanted`. Those sizes are given too.
    """
    dry_run = dry_run_of(model)
    declared = None if dry_run is None else dry_run.declared_inputs(model)
    if declared is None:
        return None
    sizes: dict[str, int] = {}
    arguments = ContractArguments((written(_spec_of(declared, wanted, sizes)),))
    contract = Contract(DeclaredFunction(entry_of(model).__func__, arguments, True))
    contract.declaration.title = f"the model {model.name}"
    return contract, sizes


def _spec_of(declared: Any, wanted: Collection[str], sizes: dict[str, int]) -> Any:
    if isinstance(declared, dict):
        return {key: _spec_of(one, wanted, sizes) for key, one in declared.items()}
    if not isinstance(declared, DeclaredInput):
        return [_spec_of(one, wanted, sizes) for one in declared]
    axes = []
    for name, size in zip(_axis_names(declared), declared.shape, strict=True):
        is_named = size is None or (name in wanted and sizes.setdefault(name, size) == size)
        axes.append(name if is_named else str(size))
    ids = "" if declared.vocabulary is None else f" whole in [0, {declared.vocabulary})"
    return f"{declared.dtype}[{' '.join(axes)}]{ids}"


def _axis_names(declared: DeclaredInput) -> list[str]:
    rank = len(declared.shape)
    usual = (_AXES | _CHANNELS_FIRST if declared.channels_first else _AXES).get(rank)
    return ["b", *(f"n{axis}" for axis in range(1, rank))] if usual is None else usual.split()
