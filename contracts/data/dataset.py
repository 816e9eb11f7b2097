"""`tc.dataset`: a contract on every sample."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

from tensor_contracts.backends import datasets, registry
from tensor_contracts.backends.locations import location
from tensor_contracts.data import accessors, loaders
from tensor_contracts.data.proxies import CheckedIterator, checked
from tensor_contracts.data.samples import HELD, NO_SIZES, ROOT, PostponedContract, SampleContract
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.settings import settings
from tensor_contracts.spec.annotations import signatures as hints
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.predicates import RequireLike, Requirements, requirements_of_a_value
from tensor_contracts.spec.structures import Spec, Written, requiring, written

if TYPE_CHECKING:
    from tensor_contracts.spec.structures import SpecLike

T = TypeVar("T")
UNCHECKED = "_tensor_contracts_unchecked"
"""The attribute under which a `tf.data` pipeline has the one that it checks."""
_POSITION = "_tensor_contracts_position"


@overload
def dataset(spec: SpecLike = None, /, *, require: RequireLike = None) -> Callable[[T], T]: ...
@overload
def dataset(spec: T, /, *, require: RequireLike = None) -> T: ...
def dataset(spec: Any = None, /, *, require: Any = None) -> Any:
    """Check each sample of a dataset as it is read, and name the sample that fails.

    Args:
        spec: What a sample must be. A bare `@tc.dataset` takes it from the return annotation of
            `__getitem__` or `__iter__`.
        require: A comparison of the spec's sizes, or a function of the sample, or a list of them.
            A function gives a truth value, or a tensor of them that must all hold.

    Returns:
        A decorator for a dataset class, an instance, a loader, a generator function or a
        `tf.data.Dataset`.

    Example:
        >>> rows = tc.dataset({"x": "float[2] finite"})([{"x": np.ones(2)}, {"x": np.ones(3)}])
        >>> rows[1]
        Traceback (most recent call last):
        tensor_contracts.ContractError: Contract violated in sample 1 of ...
    """
    asked = requirements_of_a_value(require)
    if spec is None:
        return functools.partial(_apply, _Wanted(None, asked))
    if spec is ... or issubclass(type(spec), (str, Spec, tuple, list, Mapping)):
        form = written(spec)
        SampleContract(requiring(form, asked))  # so that a faulty spec is refused here
        return functools.partial(_apply, _Wanted(form, asked))
    return _apply(_Wanted(None, asked), spec)


class _Wanted(NamedTuple):
    """The arguments of `tc.dataset`."""

    form: Written | None
    require: Requirements


def _apply(wanted: _Wanted, target: Any) -> Any:
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        if getattr(target, "__name__", "") == "__getitem__":
            return _checking_item(target, _contract(wanted, target, False))
        return _on_function(target, _contract(wanted, target, True))
    cls: Any = target if isinstance(target, type) else target.__class__
    _refuse_unless_dataset(cls)
    indexed = datasets.is_map_style(cls)
    contract = _contract(wanted, cls.__getitem__ if indexed else cls.__iter__, not indexed)
    if isinstance(target, type):
        return _on_class(target, contract, indexed)
    return _on_instance(target, contract)


def _refuse_unless_dataset(cls: type) -> None:
    iterates = getattr(cls, "__iter__", None) is not None
    if issubclass(cls, (str, bytes)) or not (iterates or datasets.is_map_style(cls)):
        raise TypeError(
            "tc.dataset takes a dataset, its class or a function that makes one, "
            f"but {cls.__name__} has no __getitem__ or __iter__ that gives samples."
        )


def _contract(wanted: _Wanted, method: Any, yields: bool) -> SampleContract:
    if wanted.form is not None:
        return SampleContract(requiring(wanted.form, wanted.require))
    name = getattr(method, "__qualname__", "the function")

    def read() -> Written:
        found = _annotations(method, yields)
        if "return" not in found.forms and (found.skipped.get("return") or not wanted.require):
            why = found.skipped.get("return", "it holds no spec")
            raise SpecError(
                f"tc.dataset was given no spec, and cannot take one from the return annotation "
                f"of {name}: {why}. Write tc.dataset(spec)(dataset)."
            )
        return requiring(found.forms.get("return", "..."), wanted.require)

    # A postponed annotation may name what is defined further down.
    postponed = "return" in _annotations(method, yields).skipped
    return PostponedContract(read) if postponed else SampleContract(read())


def _annotations(method: Any, yields: bool) -> hints.Annotated:
    method = inspect.unwrap(method)
    if not inspect.isfunction(method):
        return hints.NO_ANNOTATIONS
    signature = inspect.signature(method)
    if yields and not inspect.isgeneratorfunction(method):
        # Its annotation is that of a generator, and is read as one.
        method = type(method)(_generator.__code__, method.__globals__)
    return hints.read(method, signature)


def _generator() -> Iterator[None]:
    yield


def _on_instance(source: Any, contract: SampleContract) -> Any:
    if datasets.is_frame(source.__class__):
        contract.unchecked(
            source,
            "indexing a DataFrame gives columns, so only tc.audit checks its rows. To check them "
            'as they are read, give the contract to frame.to_dict("records")',
        )
    return (_on_pipeline if datasets.is_pipeline(source) else checked)(source, contract)


def _on_function(function: Any, contract: SampleContract) -> Any:
    is_method = getattr(function, "__name__", "") == "__iter__"

    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        samples = function(*args, **kwargs)
        if is_method:
            return CheckedIterator(samples, contract, args[0] if args else samples)
        _refuse_unless_dataset(samples.__class__)
        return _on_instance(samples, contract)

    setattr(make, HELD, contract)
    return make


def _checking_item(original: Any, contract: SampleContract) -> Any:
    @functools.wraps(original)
    def __getitem__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 1 and not kwargs  # a call without stars is much cheaper
        sample = original(self, args[0]) if plain else original(self, *args, **kwargs)
        checker = contract.checker
        if settings.off or checker.fast(sample, NO_SIZES, checker.schedule) is not None:
            return sample
        try:
            contract.doubt(sample, self, (*args, *kwargs.values(), None)[0])
        except ContractError:
            frames.trim_traceback()
            raise
        return sample

    setattr(__getitem__, HELD, contract)
    return __getitem__


def _on_class(cls: Any, contract: SampleContract, indexed: bool) -> Any:
    """Change `cls` in place, so that its instances pickle as they did."""
    fetch, iterate, step = (getattr(cls, n, None) for n in ("__getitems__", "__iter__", "__next__"))

    def is_ours(self: Any) -> bool:
        """Whether the contract holds for this instance.

        It does not if a subclass has its own `__getitem__`, which may make other samples of these.
        """
        return not indexed or type(self).__getitem__ is cls.__getitem__

    def __getitems__(self: Any, keys: Any) -> Any:
        samples = fetch(self, keys)  # type: ignore[misc]
        if is_ours(self):
            contract.each_at(samples, self, keys)
        return samples

    def __iter__(self: Any) -> Any:
        samples = iterate(self)  # type: ignore[misc]
        if samples is self:
            getattr(self, "__dict__", {}).pop(_POSITION, None)
            return self
        return CheckedIterator(samples, contract, self) if is_ours(self) else samples

    def __next__(self: Any) -> Any:
        sample, own = step(self), getattr(self, "__dict__", {})  # type: ignore[misc]
        position = own[_POSITION] = own.get(_POSITION, -1) + 1
        contract.at_position(sample, self, position)
        return sample

    if indexed:
        cls.__getitem__ = _checking_item(cls.__getitem__, contract)
    if datasets.is_loader(cls):
        inherited = inspect.getattr_static(cls, "collate_fn", None)
        cls.collate_fn = loaders.CollateAttribute(contract, inherited)
    accessors.check_in_class(cls, contract, is_ours)
    keyed = datasets.is_keyed(cls)
    for original, method in ((fetch, __getitems__), (iterate, __iter__), (step, __next__)):
        if callable(original) and not (keyed and method is __iter__):
            name = method.__name__
            setattr(cls, name, functools.wraps(original)(method))
            setattr(method, HELD, contract)
    return cls


def _line_of_the_user() -> str:
    """The line that gave a pipeline its contract. Messages use it, as a pipeline has no name."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("tensor_contracts", datasets.PIPELINE_PACKAGE):
            return location(frame.f_code.co_filename, line)
    return "an unknown line"


def _on_pipeline(pipeline: Any, contract: SampleContract) -> Any:
    pipelines = registry.pipelines()
    title = f"the dataset at {_line_of_the_user()}"
    doubtful = not settings.off and pipelines.runs_python(pipeline)

    def check(element: Any, position: Any) -> Any:
        def judge(value: Any) -> Any:
            where = () if position is None else (", element ", position)
            return contract.checker.judge(
                value, NO_SIZES, ROOT, lambda: title, context=where, learn=False
            )[0]

        if doubtful and not contract.match(element, False)[1].violations:
            return pipelines.doubting_shapes(element, judge)
        return judge(element)

    result = pipelines.map_elements(pipeline, check)
    vars(result).update({HELD: contract, UNCHECKED: pipeline})
    return result
