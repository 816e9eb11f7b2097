"""One record for each framework, and the lookups in those records.

A record says where the code for its framework is, as "module:attribute". That code is imported
when it is first needed, so this module imports no framework.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensor_contracts.backends import plain
from tensor_contracts.backends.protocols.tensors import Backend, Facts

if TYPE_CHECKING:
    from tensor_contracts.backends.protocols.batching import Stacker
    from tensor_contracts.backends.protocols.data import Loaders, Pipelines
    from tensor_contracts.backends.protocols.finder import Finder, Scout
    from tensor_contracts.backends.protocols.recording import Layers, SizeTrials
    from tensor_contracts.backends.protocols.transforms import Tracer, Trees
    from tensor_contracts.backends.protocols.verify import DryRun
    from tensor_contracts.backends.protocols.watch import Probe, Steps


@dataclass(frozen=True, kw_only=True)
class Framework:
    """What is known of a framework without importing it.

    One that only runs eagerly needs no more than the fields down to `cures`.
    """

    name: str
    """The name of its module, which its adapter also gives as `Facts.framework`."""
    packages: tuple[str, ...]
    """A value belongs to the framework if its class derives from a class of one of these."""
    adapter: str
    """Where its `Backend` is."""
    prefixes: tuple[str, ...] = ()
    """What a spec may put before a dtype. An inferred spec uses the first."""
    noun: str = ""
    """What a message calls one of its tensors, if it has prefixes."""
    tensor_classes: tuple[str, ...] = ()
    """The classes that mean one of its tensors in an annotation, each as "package.Class"."""
    cures: Mapping[str, str] = field(default_factory=dict)
    """The code that a hint suggests for "squeeze", "unsqueeze", "permute" and "argmax".

    `{x}` stands for the tensor, and `{arg}` for the axis or axes. The hints of `watch` also use
    "cast" and "from_numpy". A key such as "cast float32" is for that one argument.
    """
    dtype_words: Mapping[str, str] = field(default_factory=dict)
    """The words that mean another dtype after its prefix than they do alone."""
    other_names: tuple[str, ...] = ()
    """What `verify` accepts as `backend`, besides the name and the prefixes."""
    dispatch_methods: tuple[str, ...] = ()
    """The methods by which a class takes over its functions. They may return `NotImplemented`."""
    tracer: str | None = None
    """The module that is its `Tracer`."""
    trees: str | None = None
    """The module that is its `Trees`."""
    loaders: str | None = None
    """The module that is its `Loaders`."""
    pipelines: str | None = None
    """The module that is its `Pipelines`."""
    batching: str | None = None
    """Where its `Stacker` is."""
    dry_run: str | None = None
    """Where its `DryRun` for `verify` is."""
    probe: str | None = None
    """Where the function or class is that makes its `Probe` for `watch`."""
    steps: str | None = None
    """The module that is its `Steps`, which serves `watch` in the place of `probe`."""
    finder: str | None = None
    """Where its `Finder` is, for `tensor-contracts watch`."""
    model_class: str | None = None
    """The class of the models that the probe takes, as "package.Class"."""
    converts_inputs: bool = False
    """Whether its layers cast their inputs, and move them to the device of the weights."""
    layers: str | None = None
    """The module that is its `Layers`, for `tc.record`."""
    size_trials: str | None = None
    """Where its `SizeTrials` is, which tells `infer` how the unknown sizes of a trace relate."""
    channels_last: bool = False
    """Whether its images usually have their channels on the last axis."""
    has_raw_keys: bool = False
    """Whether a random key may also be a pair of unsigned integers."""

    @property
    def prefix(self) -> str:
        """The prefix to write in a spec, with its dot. Empty if there is none."""
        return f"{self.prefixes[0]}." if self.prefixes else ""

    def cure(self, verb: str, tensor: str, argument: object = "") -> str:
        """The code that applies `verb` to the expression `tensor`.

        A verb that the record does not spell is done in NumPy.
        """
        code = self.cures.get(f"{verb} {argument}") or self.cures.get(verb)
        if code is None:
            code, tensor = NUMPY.cures[verb], f"np.asarray({tensor})"
        return code.format(x=tensor, arg=argument)


_PILLOW = Framework(
    name="PIL", packages=("PIL",), adapter="tensor_contracts.backends.pillow:backend"
)
NUMPY = Framework(
    name="numpy",
    packages=("numpy",),
    adapter="tensor_contracts.backends.numpy:backend",
    prefixes=("np", "numpy"),
    noun="a NumPy array",
    tensor_classes=("numpy.ndarray", "numpy.generic"),
    cures={
        "squeeze": "{x}.squeeze({arg})",
        "unsqueeze": "np.expand_dims({x}, {arg})",
        "permute": "{x}.transpose({arg})",
        "argmax": "{x}.argmax({arg})",
    },
    dtype_words={"float_": "float64", "int_": "int64", "uint": "uint64", "intc": "int32"},
    dispatch_methods=("__array_ufunc__", "__array_function__"),
    batching="tensor_contracts.backends.protocols.batching:stacker",
    dry_run="tensor_contracts.backends.protocols.verify:dry_run",
)
_TORCH = Framework(
    name="torch",
    packages=("torch",),
    adapter="tensor_contracts.backends.torch.adapter:backend",
    prefixes=("torch",),
    noun="a PyTorch tensor",
    tensor_classes=("torch.Tensor",),
    cures={
        "squeeze": "{x}.squeeze({arg})",
        "unsqueeze": "{x}.unsqueeze({arg})",
        "permute": "{x}.permute({arg})",
        "argmax": "{x}.argmax({arg})",
        "cast": "{x}.to(torch.{arg})",
        "cast float32": "{x}.float()",
        "from_numpy": "torch.from_numpy({x})",
    },
    dtype_words={"float": "float32", "int": "int32"},
    other_names=("pytorch",),
    dispatch_methods=("__torch_function__",),
    tracer="tensor_contracts.backends.torch.dynamo",
    loaders="tensor_contracts.backends.torch.loaders",
    batching="tensor_contracts.backends.torch.stacking:stacker",
    dry_run="tensor_contracts.backends.torch.dry_run:dry_run",
    probe="tensor_contracts.backends.torch.watch.probe:TorchProbe",
    finder="tensor_contracts.backends.torch.watch.finder:TorchFinder",
    model_class="torch.Module",
    layers="tensor_contracts.backends.torch.recording",
)
_TENSORFLOW = Framework(
    name="tensorflow",
    packages=("tensorflow",),
    adapter="tensor_contracts.backends.tensorflow.adapter:backend",
    prefixes=("tf", "tensorflow"),
    noun="a TensorFlow tensor",
    tensor_classes=(
        "tensorflow.Tensor",
        "tensorflow.Variable",
        "tensorflow.RaggedTensor",
        "tensorflow.SparseTensor",
    ),
    cures={
        "squeeze": "tf.squeeze({x}, {arg})",
        "unsqueeze": "tf.expand_dims({x}, {arg})",
        "permute": "tf.transpose({x}, [{arg}])",
        "argmax": "tf.argmax({x}, {arg})",
    },
    pipelines="tensor_contracts.backends.tensorflow.pipelines",
    dry_run="tensor_contracts.backends.tensorflow.dry_run:dry_run",
    size_trials="tensor_contracts.backends.tensorflow.size_trials:try_sizes",
    channels_last=True,
)
_JAX = Framework(
    name="jax",
    packages=("jax", "jaxlib", "flax", "equinox"),
    adapter="tensor_contracts.backends.jax.adapter:backend",
    prefixes=("jnp", "jax", "jax.numpy"),
    noun="a JAX array",
    tensor_classes=("jax.Array", "jaxlib.ArrayImpl"),
    cures={**NUMPY.cures, "unsqueeze": "jnp.expand_dims({x}, {arg})"},
    trees="tensor_contracts.backends.jax.trees",
    dry_run="tensor_contracts.backends.jax.dry_run:dry_run",
    steps="tensor_contracts.backends.jax.watch.selection",
    layers="tensor_contracts.backends.jax.recording",
    channels_last=True,
    has_raw_keys=True,
)
_KERAS = Framework(
    name="keras",
    packages=("keras",),
    adapter="tensor_contracts.backends.keras.adapter:backend",
    tensor_classes=("keras.KerasTensor", "keras.Variable"),
    cures={
        "unsqueeze": "keras.ops.expand_dims({x}, {arg})",
        "permute": "keras.ops.transpose({x}, ({arg}))",
        "cast": 'keras.ops.cast({x}, "{arg}")',
    },
    dry_run="tensor_contracts.backends.keras.dry_run:dry_run",
    probe="tensor_contracts.backends.keras.watch.selection:probe_for",
    finder="tensor_contracts.backends.keras.watch.finder:KerasFinder",
    model_class="keras.Layer",
    converts_inputs=True,
    layers="tensor_contracts.backends.keras.recording",
)

FRAMEWORKS = {one.name: one for one in (_PILLOW, NUMPY, _TORCH, _TENSORFLOW, _JAX, _KERAS)}
"""The records by name. Where two apply, the later wins: a Keras layer may be a torch module."""


def register(framework: Framework) -> None:
    """Add a framework. Do so before any spec uses its prefix."""
    FRAMEWORKS[framework.name] = framework
    _forget_lookups()


def unregister(name: str) -> None:
    """Take back a framework that `register` added."""
    del FRAMEWORKS[name]
    _forget_lookups()


def _forget_lookups() -> None:
    for lookup in (framework_of, _backend_of_type, frameworks_with):
        lookup.cache_clear()


@functools.cache
def frameworks_with(part: str) -> tuple[Framework, ...]:
    """The records that fill the field named `part`, in the order of `FRAMEWORKS`."""
    return tuple(one for one in FRAMEWORKS.values() if getattr(one, part))


def names_by_prefix() -> dict[str, str]:
    """For each prefix that a spec may use, the name of its framework."""
    return {prefix: one.name for one in FRAMEWORKS.values() for prefix in one.prefixes}


@functools.cache
def _load(location: str) -> Any:
    """Import "module:attribute", or a whole "module"."""
    name, _, attribute = location.partition(":")
    __import__(name)
    return getattr(sys.modules[name], attribute) if attribute else sys.modules[name]


def _class_names(cls: type) -> list[str]:
    """`cls` and its bases, each as "package.Class"."""
    return [
        f"{str(base.__module__).partition('.')[0]}.{base.__name__.rpartition('.')[2]}"
        for base in cls.__mro__
    ]


@functools.lru_cache(maxsize=512)
def framework_of(cls: type) -> Framework | None:
    """The framework that values of the class `cls` belong to: tensors, modules, dtypes."""
    packages = {name.partition(".")[0] for name in _class_names(cls)}
    # JAX has subclasses of numbers and of NumPy's array, for the constants of a trace.
    if issubclass(cls, (int, float, complex)) and "numpy" not in packages:
        return None
    if "numpy" in packages and issubclass(cls, sys.modules["numpy"].ndarray):
        return NUMPY
    latest_first = reversed(FRAMEWORKS.values())
    return next((one for one in latest_first if packages.intersection(one.packages)), None)


def framework_of_tensors(cls: type) -> Framework | None:
    """The framework whose tensors are of the class `cls`, if it is a class of tensors."""
    for name in _class_names(cls):
        for framework in FRAMEWORKS.values():
            if name in framework.tensor_classes:
                return framework
    return None


def framework_of_layers(facts: Facts) -> Framework:
    """The framework in whose words `watch` speaks of a tensor: its own, or else Keras."""
    own = FRAMEWORKS.get(facts.framework)
    return own if own is not None and own.probe else _KERAS


@functools.lru_cache(maxsize=512)
def _backend_of_type(cls: type) -> Backend:
    framework = framework_of(cls)
    if framework is None:
        return plain.scalars if issubclass(cls, (int, float, complex)) else plain.arrays
    backend: Backend = _load(framework.adapter)
    return backend


def backend_of(value: Any) -> Backend:
    """The adapter that answers for `value`: a tensor, a module, a dtype or anything else."""
    cls: type = type(value)
    return _backend_of_type(cls)


def describe(value: Any) -> Facts | None:
    """The facts of `value`, or `None` if it is no tensor."""
    backend = backend_of(value)
    facts = backend.describe(value)
    if facts is None and backend is not plain.arrays:
        return plain.arrays.describe(value)
    return facts


def _sole(part: str) -> Any:
    """Import a part that only one framework has."""
    return _load(getattr(frameworks_with(part)[0], part))


def tracer() -> Tracer:
    """The compiler that is tracing, where `tracing.compiling()` is true."""
    found: Tracer = _sole("tracer")
    return found


def trees() -> Trees:
    """What takes apart a value that is declared as a `PyTree`."""
    found: Trees = _sole("trees")
    return found


def is_tree_node(cls: type) -> bool:
    """Whether a framework that is in use takes instances of `cls` apart and builds them again."""
    in_use = any(sys.modules.get(one.name) for one in frameworks_with("trees"))
    return in_use and trees().is_node(cls)


def loaders() -> Loaders:
    """What the audit reads a loader with, and starts workers with."""
    found: Loaders = _sole("loaders")
    return found


def loaders_are_installed() -> bool:
    """Whether `loaders` can be imported."""
    return any(importlib.util.find_spec(one.name) for one in frameworks_with("loaders"))


def pipelines() -> Pipelines:
    """What checks and audits a dataset for which `datasets.is_pipeline` is true."""
    found: Pipelines = _sole("pipelines")
    return found


def stacker() -> Stacker:
    """What makes batches: PyTorch in a program that has imported it, and otherwise NumPy."""
    location = NUMPY.batching
    for framework in frameworks_with("batching"):
        if framework.name in sys.modules:
            location = framework.batching
    found: Stacker = _load(location)
    return found


def dry_run_named(name: str) -> DryRun:
    """What `verify` makes the tensors of that framework with."""
    location = FRAMEWORKS[name].dry_run
    if location is None:
        raise ValueError(f"verify cannot make the tensors of {name}.")
    dry_run: DryRun = _load(location)
    return dry_run


def dry_run_of(value: Any) -> DryRun | None:
    """The `DryRun` of the framework that `value` belongs to, if that has one."""
    cls: type = type(value)
    framework = framework_of(cls)
    return dry_run_named(framework.name) if framework and framework.dry_run else None


def dry_runs_in_use() -> list[DryRun]:
    """The `DryRun` of each of the frameworks that the program has imported."""
    names = [one.name for one in frameworks_with("dry_run")]
    return [dry_run_named(name) for name in names if name in sys.modules]


def finder_for(framework: str) -> Callable[[Scout], Finder]:
    """What makes the finder of that framework's models. This imports the framework."""
    make_finder: Callable[[Scout], Finder] = _load(str(FRAMEWORKS[framework].finder))
    return make_finder


def steps_for(model: Any) -> Steps | None:
    """What watches `model`, if it belongs to a framework whose steps are compiled whole."""
    cls: type = type(model)
    framework = framework_of(cls)
    return _load(framework.steps) if framework and framework.steps else None


def layers_of(model: Any) -> Layers | None:
    """What finds and intercepts the layers of `model`, if it is a model of any framework."""
    cls: type = type(model)
    framework = framework_of(cls)
    layers: Layers | None = _load(framework.layers) if framework and framework.layers else None
    return layers if layers is not None and layers.is_model(model) else None


def size_trials_of(framework: str) -> SizeTrials | None:
    """What tries numbers for the unknown sizes in a trace of that framework, if anything does."""
    location = FRAMEWORKS[framework].size_trials if framework in FRAMEWORKS else None
    return _load(location) if location else None


def probe_for(model: Any) -> Callable[..., Probe]:
    """What makes the probe that watches `model`. Raises `TypeError` if no framework has one."""
    classes = _class_names(type(model))
    if "tf_keras.Layer" in classes:
        raise TypeError(
            f"watch takes a model of Keras 3, and this {type(model).__name__} is one of legacy "
            "tf_keras (Keras 2), which tf.keras gives when TF_USE_LEGACY_KERAS is set. "
            "Build the model with `import keras`. Contracts and verify work with both."
        )
    for framework in reversed(frameworks_with("probe")):
        if framework.model_class in classes:
            make_probe: Callable[..., Probe] = _load(framework.probe)
            return make_probe
    if (steps := steps_for(model)) is not None:
        return steps.probe_for(model)
    given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    advice = " Put several in an nn.ModuleDict." if isinstance(model, (list, tuple, dict)) else ""
    if "jax" in sys.modules and not advice:
        advice = " Of JAX it takes a Flax NNX model, or a step under jax.jit, with nothing above."
    raise TypeError(f"watch takes a torch.nn.Module or a Keras model, not {given}.{advice}")
