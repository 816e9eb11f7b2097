"""Run-time contracts on the rank, shape, dtype, device and values of tensors."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensor_contracts.data.audit.audit import audit as audit
    from tensor_contracts.data.collate import collate as collate
    from tensor_contracts.data.dataset import dataset as dataset
    from tensor_contracts.data.sampler import BucketSampler as BucketSampler
    from tensor_contracts.enforce.check import Dims as Dims
    from tensor_contracts.enforce.check import check as check
    from tensor_contracts.enforce.decorator import contract as contract
    from tensor_contracts.enforce.errors import ContractError as ContractError
    from tensor_contracts.enforce.errors import ContractWarning as ContractWarning
    from tensor_contracts.enforce.errors import UncheckedWarning as UncheckedWarning
    from tensor_contracts.enforce.errors import Violation as Violation
    from tensor_contracts.enforce.settings import configure as configure
    from tensor_contracts.infer.record import record as record
    from tensor_contracts.integrations.import_hook import install_import_hook as install_import_hook
    from tensor_contracts.spec.errors import SpecError as SpecError
    from tensor_contracts.spec.structures import Each as Each
    from tensor_contracts.spec.structures import Spec as Spec
    from tensor_contracts.training.verify.verify import verify as verify
    from tensor_contracts.training.watch.watch import watch as watch
else:
    # Each name loads on first use: pytest imports this package in every run, for its plugin.
    _HOMES = {
        "ContractError": "enforce.errors",
        "ContractWarning": "enforce.errors",
        "Dims": "enforce.check",
        "Each": "spec.structures",
        "Spec": "spec.structures",
        "SpecError": "spec.errors",
        "UncheckedWarning": "enforce.errors",
        "Violation": "enforce.errors",
        "check": "enforce.check",
        "configure": "enforce.settings",
        "contract": "enforce.decorator",
        "BucketSampler": "data.sampler",
        "audit": "data.audit.audit",
        "collate": "data.collate",
        "dataset": "data.dataset",
        "watch": "training.watch.watch",
        "verify": "training.verify.verify",
        "record": "infer.record",
        "install_import_hook": "integrations.import_hook",
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = __import__(f"{__name__}.{_HOMES[name]}", fromlist=[name])
        globals()[name] = value = getattr(home, name)
        return value

    def __dir__():
        return __all__
