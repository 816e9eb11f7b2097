"""What the fast path calls for the checks that are more than a comparison."""

from __future__ import annotations

from typing import Any

from tensor_contracts.backends import deferral
from tensor_contracts.backends.protocols.tensors import CPU, Backend, Facts
from tensor_contracts.backends.registry import describe
from tensor_contracts.backends.tracing import machinery
from tensor_contracts.backends.value_tests import ValueTest
from tensor_contracts.enforce.call.value_schedule import Schedule
from tensor_contracts.enforce.clauses import narrow_dtypes
from tensor_contracts.enforce.fast.plan import NoFastPath
from tensor_contracts.enforce.match import dtypes_and_devices
from tensor_contracts.enforce.report.postponed import Postponed
from tensor_contracts.spec.devices import NamedDevice


class NeedsMatcher(NoFastPath):
    """The fast path cannot show that these values pass, so the matcher must check them."""


class Site:
    """One value clause on one tensor. It keeps its last test, which a call seldom changes."""

    def __init__(self, origin: Postponed, facts: Facts) -> None:
        self.origin, self.clause, self.backend = origin, origin.clause, facts.backend
        self.needs_rank = self.clause.axis is not None or self.clause.needs_rank
        self.can_be_deferred = origin.declaration.can_be_deferred
        self.defers_by_the_matcher = not origin.suits_the_fast_path
        self.last: tuple[Any, ValueTest | None] = (None, None)

    def test(self, tensor: Any, bounds: tuple[Any, ...]) -> ValueTest | None:
        rank = len(getattr(tensor, "shape", ())) if self.needs_rank else None
        key = (bounds, rank, getattr(tensor, "dtype", None))
        known, test = self.last
        if key != known:
            dtype = _facts(tensor).dtype
            if not self.clause.applies_to(dtype):
                raise NeedsMatcher
            if rank is not None and not self.clause.fits_rank(rank):
                raise NeedsMatcher
            if self._owes_a_warning(bounds, dtype):
                raise NeedsMatcher
            test = self.clause.test(bounds, dtype, rank)
            self.last = key, test
        return test

    def _owes_a_warning(self, bounds: tuple[Any, ...], dtype: str) -> bool:
        spec, warned = self.origin.spec, self.origin.declaration.warned
        is_narrow = narrow_dtypes.shortfall(spec, self.clause, bounds, dtype) is not None
        return is_narrow and narrow_dtypes.place_of(spec, dtype) not in warned


@machinery
def screen(sites: list[tuple[Site, Any, tuple[Any, ...]]]) -> None:
    """Raise unless all the values surely pass."""
    tests: dict[Backend, list[tuple[Any, ValueTest]]] = {}
    taker = deferral.taker() if deferral.takers else None
    for site, tensor, bounds in sites:
        test = site.test(tensor, bounds)
        if test is not None:
            if taker is not None and site.can_be_deferred:
                if site.defers_by_the_matcher or taker.is_full:  # no error may be raised from here
                    raise NeedsMatcher
                if taker.take(tensor, test, bounds, site.origin):
                    continue
            tests.setdefault(site.backend, []).append((tensor, test))
    for backend, own in tests.items():
        if not backend.screen(own):
            raise NeedsMatcher


@machinery
def screen_if_due(schedule: Schedule, sites: list[tuple[Site, Any, tuple[Any, ...]]]) -> bool:
    """Run the value checks if this call is due for them, and say whether it was.

    If the quick test cannot pass them, the call still counts as due, so that the matcher checks it.
    """
    due = schedule.due()
    if due:
        screen(sites)
    schedule.advance()
    return due


def _facts(tensor: Any) -> Facts:
    facts = describe(tensor)
    if facts is None:
        raise NeedsMatcher
    return facts


@machinery
def has_dtype_of(tensor: Any, other: Any) -> bool:
    return dtypes_and_devices.has_dtype_of(_facts(tensor), other)


@machinery
def is_on(tensor: Any, device: NamedDevice) -> bool:
    return device.admits(*dtypes_and_devices.known_device(_facts(tensor)))


@machinery
def is_beside(tensor: Any, other: Any) -> bool:
    device = dtypes_and_devices.device_referred_to(other)
    return device is None or dtypes_and_devices.is_on_device_of(_facts(tensor), device, other)


@machinery
def is_cpu_scalar(tensor: Any) -> bool:
    facts = _facts(tensor)
    return facts.shape == () and facts.device == CPU
