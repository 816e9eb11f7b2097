"""Holding samples to one spec."""

from __future__ import annotations

import functools
import inspect
import reprlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensor_contracts.backends import datasets
from tensor_contracts.backends.data import hugging_face
from tensor_contracts.backends.data.callers import is_indexing
from tensor_contracts.data.origins import name_of, origin_in, origin_in_stream
from tensor_contracts.enforce.match.matcher import Matcher
from tensor_contracts.enforce.report.narrow_dtypes import warn_of_narrow_dtypes
from tensor_contracts.enforce.report.unchecked import warn_unchecked
from tensor_contracts.enforce.settings import settings
from tensor_contracts.enforce.value_checker import Checker, Sizes
from tensor_contracts.spec import nodes
from tensor_contracts.spec.structures import Written

ROOT = "sample"
HELD = "_tensor_contracts_samples"
"""The attribute under which a dataset's method, a proxy or a pipeline has its contract."""
NO_SIZES: Mapping[str, Any] = {}


class _Audited(threading.local):
    """The spec that an audit on this thread checks itself, so that a dataset lets samples by."""

    form: Written | None = None


audited = _Audited()


class SampleContract:
    """The spec of a dataset's samples. A failure names the one at fault."""

    _describes_batches = False

    def __init__(self, form: Written) -> None:
        self.checker = Checker(form, sample=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleContract, (self.checker.form,)

    def doubt(self, sample: Any, dataset: Any, key: Any) -> None:
        """Check `sample`, which is `dataset[key]`, once the fast path has not passed it."""
        if isinstance(key, (slice, list, range)) or getattr(key, "ndim", 0) > 0:
            return self._several(sample, dataset, key)
        if isinstance(key, str) and datasets.has_columns(dataset.__class__):
            return None  # a column
        origin = origin_in(dataset, key)
        try:
            self._judge(sample, origin.title, key if origin.index is None else origin.index)
        except IndexError as error:  # of a predicate
            if is_indexing():
                raise
            said = " ".join([f"IndexError: {error}.", *getattr(error, "__notes__", ())])
            raise RuntimeError(f"{said} A loop would take it for the dataset's end.") from error

    def each_at(self, samples: Any, dataset: Any, keys: Iterable[Any]) -> None:
        """Check what `dataset.__getitems__(keys)` gave."""
        keys = list(keys)
        if not (isinstance(samples, list) and len(samples) == len(keys)):
            return self.unchecked(dataset, "its __getitems__ gives no list of samples")
        for key, sample in zip(keys, samples, strict=True):
            self.at_key(sample, dataset, key)

    def at_position(self, sample: Any, stream: Any, position: int) -> None:
        checker = self.checker
        if not settings.off and checker.fast(sample, NO_SIZES, checker.schedule) is None:
            origin = origin_in_stream(stream, position)
            self._judge(sample, origin.title, origin.index)

    def at_key(self, sample: Any, dataset: Any, key: Any) -> None:
        """Check `sample`, which is `dataset[key]`."""
        if not self._surely_passes(sample):
            self.doubt(sample, dataset, key)

    def titled(self, sample: Any, title: Callable[[], str]) -> None:
        """Check a sample that has no index."""
        if not self._surely_passes(sample):
            self._judge(sample, title(), None)

    def _surely_passes(self, sample: Any) -> bool:
        checker = self.checker
        return settings.off or checker.fast(sample, NO_SIZES, checker.schedule) is not None

    def rows_of(self, batch: Any, dataset: Any, start: int) -> int:
        """Check a Hugging Face batch of columns, read from position `start`. Gives its length."""
        rows = None if settings.off else hugging_face.rows_of(batch)
        if self._describes_batches:
            self.titled(batch, lambda: f"a batch of {name_of(dataset)}")
        elif rows is None:
            self.unchecked(dataset, "its batches cannot be taken apart into rows")
        else:
            for position, row in enumerate(rows, start):
                self.at_position(row, dataset, position)
        return len(rows or ())

    def match(self, sample: Any, values: bool = True, title: str = "") -> tuple[Sizes, Matcher]:
        """The sizes that `sample` binds, and the match with its faults. Nothing is raised."""
        matcher = Matcher(self.checker.declaration, {}, values, values)
        matcher.title = lambda: title
        matcher.run([(ROOT, self.checker.node, sample)])
        warn_of_narrow_dtypes(matcher, lambda: "the spec of the samples")
        if not (matcher.violations or matcher.open or matcher.skipped):
            self.checker.learn(sample, NO_SIZES)
        bound = matcher.bindings.sizes.items()
        return {key: one.size for key, one in bound if isinstance(key, str)}, matcher

    def _judge(self, sample: Any, title: str, index: Any) -> None:
        if audited.form == self.checker.form:
            self.match(sample)  # which teaches the fast path
        else:
            self.checker.judge(sample, NO_SIZES, ROOT, lambda: title, index=index)

    def _several(self, fetched: Any, dataset: Any, keys: Any) -> None:
        if isinstance(keys, slice) and isinstance(dataset, (list, tuple)):
            return self.each_at(list(fetched), dataset, range(len(dataset))[keys])
        if _called_by("__getitems__"):
            return None
        # A loader with batch_size=None hands on its sampler's lists, and the spec may be of these.
        if not self.match(fetched)[1].violations:
            self._describes_batches = not _takes_any_rank(self.checker.node)
        elif self._describes_batches:
            self._judge(fetched, f"samples {reprlib.repr(keys)} of {name_of(dataset)}", None)
        else:
            self.unchecked(dataset, "it was indexed with a slice or a list, which gives no sample")

    def unchecked(self, dataset: Any, why: str) -> None:
        """Warn, once for each reason, that samples of `dataset` go by unchecked."""
        if not settings.off:
            warn_unchecked(self.checker.declaration, name_of(dataset), [(why, f"the spec: {why}")])


class PostponedContract(SampleContract):
    """Its spec is read when the first sample is checked."""

    def __init__(self, read: Callable[[], Written]) -> None:
        self._read = read

    @functools.cached_property
    def checker(self) -> Checker:  # type: ignore[override]
        return Checker(self._read(), sample=True)


def _takes_any_rank(node: nodes.Node) -> bool:
    return any(getattr(part, "many_at", None) is not None for part in nodes.descendants(node))


def _called_by(method: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != method:
        frame = frame.f_back
    return frame is not None


def declared_by(dataset: Any) -> Written | None:
    """The spec that every sample of `dataset` is held to, if there is one."""
    method = "__getitem__" if datasets.is_map_style(dataset.__class__) else "__iter__"
    try:
        contract = object.__getattribute__(dataset, HELD)  # not by a wrapper's __getattr__
    except AttributeError:
        contract = getattr(getattr(type(dataset), method, None), HELD, None)
    if isinstance(contract, SampleContract):
        return contract.checker.form
    forms = set(map(declared_by, datasets.parts_of(dataset)))
    return forms.pop() if len(forms) == 1 else None
