"""`inherit=True`: a contract also holds for the overrides of its method."""

import abc
import copy
import dataclasses
import functools
import importlib
import inspect
import pickle
from typing import Annotated, Protocol, runtime_checkable

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

import tensor_contracts as tc
from tests.enforce.test_predicates import IN_EACH_KIND_OF_RUN
from tests.expect import violation

ROWS, FLAT = np.ones((2, 4), "float32"), np.ones(4, "float32")


class Encoder(nn.Module, abc.ABC):
    @abc.abstractmethod
    @tc.contract(x="float[b 4]", mask="bool[b]", returns="x.dtype[b]", inherit=True)
    def forward(self, x, mask=None): ...


class Summing(Encoder):
    def forward(self, x, mask=None):
        return x[:, 0]


class Renaming(Encoder):
    def forward(self, rows, keep=None, axis=0):
        return rows[:, axis]


class PassingOn(Summing):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)[:1]


@pytest.mark.parametrize(("cls", "name"), [(Summing, "x"), (Renaming, "rows")])
@IN_EACH_KIND_OF_RUN
def test_an_override_is_held_to_the_contract(run, tensor, cls, name):
    method = cls().forward
    run(lambda x: method(x), tensor(2, 4))
    with violation(name, "shape", f"{cls.__name__}.forward"):
        run(lambda x: method(x), tensor(2, 3))


def test_an_override_that_takes_only_stars_has_its_result_held_to_the_arguments():
    for _ in range(2):
        PassingOn()(ROWS[:1]), PassingOn()(x=ROWS[:1])
        for call in (lambda: PassingOn()(ROWS), lambda: PassingOn()(x=ROWS)):
            with violation("return", "shape", "PassingOn.forward"):
                call()


def test_the_classes_stay_what_they_were():
    with pytest.raises(TypeError, match="abstract"):
        Encoder()
    assert list(inspect.signature(Renaming().forward).parameters) == ["rows", "keep", "axis"]
    assert inspect.isfunction(vars(Encoder)["forward"])
    with violation("keep", "shape"):
        Renaming()(ROWS, keep=np.ones(3, bool))


def test_without_inherit_an_override_is_free():
    class Base:
        @tc.contract(x="[b 4]")
        def forward(self, x): ...

    class Child(Base):
        def forward(self, x): ...

    Child().forward(FLAT)


def test_on_a_class_it_holds_for_subclasses_before_and_after_and_for_mixins():
    class Base:
        def __call__(self, x): ...

    class Before(Base):
        def __call__(self, x): ...

    class Grandchild(Before):
        def __init_subclass__(cls): ...

        def __call__(self, x): ...

    class Mixin:
        def __call__(self, x): ...

    tc.contract("[b 4]", inherit=True)(Base)

    class Mixed(Mixin, Base): ...

    class After(Grandchild):
        def __call__(self, x): ...

    for cls in (Base, Before, Grandchild, Mixed, After):
        cls()(ROWS)
        with violation("x", "rank"):
            cls()(FLAT)
    Mixin()(FLAT)


def diamond(contract, kind=lambda method: method):
    """Classes whose `step` lists those that it has run through."""

    class Base:
        @contract
        @kind
        def step(self, x):
            return []

    class Mixin:
        @kind
        def step(self, x):
            return ["Mixin", *super().step(x)]

    class Mixed(Mixin, Base): ...

    class Special(Mixin):
        @kind
        def step(self, x):
            return ["Special", *super().step(x)]

    class Both(Mixed, Special): ...

    class Above(Mixed, Special):
        @kind
        def step(self, x):
            return ["Above", *super().step(x)]

    return Mixed, Both, Above


@pytest.mark.parametrize("kind", [lambda method: method, classmethod])
def test_the_override_of_a_mixin_hides_no_other_in_a_diamond(kind):
    contract = tc.contract(x="[b 4]", inherit=True)
    plain, checked = diamond(lambda method: method, kind), diamond(contract, kind)
    for unchecked, cls in zip(plain, checked, strict=True):
        assert cls().step(ROWS) == unchecked().step(ROWS)
        with violation("x", "rank"):
            cls().step(FLAT)


@pytest.mark.parametrize("inherit", [False, True])
@pytest.mark.parametrize("afterwards", [False, True])
def test_a_contract_on_a_class_that_has_the_method_of_its_base_hides_no_other(inherit, afterwards):
    base = type("Base", (), {"__call__": lambda self, x: "base"})
    special = type("Special", (base,), {"__call__": lambda self, x: "special"})
    declared, contract = type("Declared", (base,), {}), tc.contract("[b 4]", inherit=inherit)
    both = type("Both", (declared if afterwards else contract(declared), special), {})
    declared = contract(declared) if afterwards else declared
    narrow = tc.contract("[2 _]")(declared())
    assert (declared()(ROWS), narrow(ROWS), both()(ROWS)) == ("base", "base", "special")
    for call in (lambda: declared()(FLAT), lambda: narrow(ROWS[:1]), lambda: narrow(ROWS[:, 1:])):
        with violation("x"):
            call()


def test_two_copies_of_one_method_do_not_stand_in_each_other_s_way():
    base = type("Base", (), {"__call__": lambda self, x: x})
    left, right = (tc.contract(spec)(type("Side", (base,), {})) for spec in ("[b 4]", "[...]"))
    with violation("x", "rank"):
        type("Both", (left, right), {})()(FLAT)
    assert inspect.isfunction(vars(left)["__call__"])


def test_a_property_of_a_mixin_can_still_be_set_and_its_later_contract_drops_none():
    class Base:
        @property
        @tc.contract(returns="[4]", inherit=True)
        def mean(self): ...

        @tc.contract(x="[b 4]", inherit=True)
        def __call__(self, x): ...

    class Mixin:
        mean = property(lambda self: self.kept, lambda self, x: setattr(self, "kept", x))

        def __call__(self, x): ...

    mixed = type("Mixed", (Mixin, Base), {})()
    special = type(
        "Special", (Mixin,), {"mean": property(lambda _: FLAT), "__call__": lambda _, x: 1}
    )
    both = type("Both", (type(mixed), special), {})()
    assert both.mean is FLAT and both(ROWS) == 1
    mixed.mean = ROWS
    tc.contract("float[...]")(Mixin)
    for call in (lambda: mixed.mean, lambda: mixed(FLAT), lambda: copy.deepcopy(mixed)(FLAT)):
        with violation("", "rank"):
            call()
    with violation("x", "rank"):
        cloudpickle.loads(cloudpickle.dumps(mixed))(FLAT)


class FirstColumn:
    def forward(self, x, mask=None):
        return x[:, 0]


class WithAMixin(FirstColumn, Encoder): ...


class Doubling(FirstColumn):
    def forward(self, x, mask=None):
        return 2 * super().forward(x)


class Diamond(WithAMixin, Doubling): ...


@pytest.mark.parametrize(("cls", "factor"), [(WithAMixin, 1), (Diamond, 2)])
@IN_EACH_KIND_OF_RUN
def test_the_override_of_a_mixin_is_checked_in_graphs(run, tensor, cls, factor):
    module, x = cls(), tensor(2, 4) + 1
    assert run(lambda x: module(x), x)[0] == factor * x[0, 0]
    with violation("x", "shape"):
        run(lambda x: module(x), tensor(2, 3))
    assert tc.verify(module).tried


@pytest.mark.parametrize("library", ["keras", "linen", "nnx", "equinox"])
def test_the_override_of_a_mixin_is_checked_in_each_library(library):
    import equinox
    import jax
    import keras
    from flax import linen, nnx

    bases = {"linen": linen.Module, "nnx": nnx.Module, "equinox": equinox.Module}
    name = "call" if library == "keras" else "__call__"
    base = type("Base", (bases.get(library, keras.Layer),), {name: lambda self, x: x})
    mixin = type("Mixin", (), {name: lambda self, x: 2 * x})
    module = type("Mixed", (mixin, tc.contract("[b 4]", inherit=True)(base)), {})()
    type("Diamond", (type(module), type("Special", (mixin,), {name: lambda self, x: x})), {})
    call = functools.partial(module.apply, {}) if library == "linen" else module
    call = call if library == "keras" else jax.jit(lambda x, call=call: call(x))
    assert call(ROWS)[0, 0] == 2
    with violation("x", "rank"):
        call(FLAT)


def test_a_method_is_checked_once_however_it_is_inherited():
    calls = []

    class Base:
        def __init_subclass__(cls, tag=None):
            cls.tag = tag

        @tc.contract(require=lambda x: not calls.append(x), inherit=True)
        def step(self, x): ...

    class Left(Base, tag="left"):
        def step(self, x): ...

    class Right(Base): ...

    class Diamond(Right, Left): ...

    Diamond().step(1), Right().step(2)
    assert calls == [1, 2] and Left.tag == "left"


def test_reads_functions_and_annotations_follow_a_renamed_parameter():
    class Base:
        @tc.contract(require=lambda self, n: n <= self.most, inherit=True)
        def sample(self, n) -> "Annotated[np.ndarray, '[{n} 4]']": ...

    class Child(Base):
        most = 3

        def sample(this, count=2):
            return ROWS

    for _ in range(2):
        Child().sample()
        with violation("return", "shape"):
            Child().sample(count=3)
        with violation("require", "require"):
            Child().sample(4)


def test_a_parameter_that_the_override_lacks_is_absent():
    class Plain(Encoder):
        def forward(self, x):
            return x[:, 0]

    Plain()(ROWS)


def test_another_parameter_in_its_place_is_said_and_not_held_to_the_spec():
    with pytest.warns(tc.UncheckedWarning, match="mask: scale is in its place"):

        class Scaled(Encoder):
            def forward(self, x, scale=2.0):
                return x[:, 0] * scale

    Scaled()(ROWS, 3.0)


def test_constructors_share_only_the_parameters_of_one_name():
    class Base:
        @tc.contract(mean="[d]", inherit=True)
        def __init__(self, mean): ...

    class Child(Base):
        def __init__(self, path, mean=None): ...

    Child("weights.npy")
    with violation("mean", "rank"):
        Child("weights.npy", ROWS)


def test_properties_and_static_and_class_methods_are_inherited():
    class Base:
        @property
        @tc.contract(returns="[4]", inherit=True)
        def mean(self): ...

        @tc.contract(x="[4]", inherit=True)
        @staticmethod
        def scale(x): ...

        @classmethod
        @tc.contract("[4]", inherit=True)
        def of(cls, x): ...

    class Child(Base):
        mean = functools.cached_property(lambda self: ROWS)
        scale = staticmethod(lambda y: y)
        of = classmethod(lambda cls, y: y)

    Child.scale(FLAT), Child.of(FLAT)
    for call in (lambda: Child().mean, lambda: Child.scale(ROWS), lambda: Child.of(ROWS)):
        with violation("", "rank"):
            call()
    with pytest.warns(tc.UncheckedWarning, match="the override is a ndarray"):
        type("Fixed", (Base,), {"mean": FLAT})


def test_the_contract_of_an_override_holds_too_unless_it_replaces():
    class Both(Encoder):
        @tc.contract(x="[2 _]")
        def forward(self, x):
            return x[:, 0]

    class Other(Encoder):
        @tc.contract(x="[d]", replace=True)
        def forward(self, x): ...

    Both()(ROWS), Other()(FLAT)
    for x in (ROWS[:1], ROWS[:, :3]):
        with violation("x", "shape"):
            Both()(x)


def test_replacing_it_on_the_class_takes_it_off_the_subclasses():
    base = tc.contract("[b 4]", inherit=True)(type("Base", (), {"__call__": lambda self, x: x}))
    child = type("Child", (base,), {"__call__": lambda self, x: x})
    tc.contract("[d]", inherit=True, replace=True)(base)
    child()(FLAT)
    with violation("x", "rank"):
        child()(ROWS)


def test_a_dataclass_that_is_made_anew_for_its_slots_passes_it_on():
    @dataclasses.dataclass(slots=True)
    class Base:
        @tc.contract(x="[4]", inherit=True)
        def step(self, x): ...

    @dataclasses.dataclass(slots=True)
    class Child(Base):
        def step(self, x): ...

    with violation("x", "rank"):
        Child().step(ROWS)


def test_a_protocol_has_no_more_members_than_it_had():
    @runtime_checkable
    class Scorer(Protocol):
        @tc.contract(x="[4]", inherit=True)
        def score(self, x): ...

    assert isinstance(type("Unrelated", (), {"score": max})(), Scorer)
    with violation("x", "rank"):
        type("Child", (Scorer,), {"score": lambda self, x: x})().score(ROWS)


def test_a_module_that_has_no_forward_leaves_the_parameters_to_its_subclasses():
    base = tc.contract("[b 4]", y="[b]", inherit=True)(type("Base", (nn.Module,), {}))
    child = type("Child", (type("Between", (base,), {}),), {"forward": lambda self, x, y: x})()
    child(ROWS, FLAT[:2])
    with violation("y", "shape"):
        child(ROWS, FLAT)


def test_instances_and_classes_that_are_copied_keep_it():
    class Base:
        @tc.contract(x="[b 4]", inherit=True)
        def __call__(self, x): ...

    class Child(Base):
        def __call__(self, x): ...

    by_value = cloudpickle.loads(cloudpickle.dumps(Child()))
    later = type("Later", (type(by_value),), {"__call__": lambda self, x: x})()
    for one in (pickle.loads(pickle.dumps(Renaming())), copy.deepcopy(Summing()), by_value, later):
        one(ROWS)
        with violation("", "rank"):
            one(FLAT)


def test_under_the_import_hook_the_annotations_of_an_override_hold_too(tmp_path, monkeypatch):
    (tmp_path / "hooked_heir.py").write_text(
        "from typing import Annotated\nimport numpy as np\n"
        f"from {__name__} import Encoder\n"
        "class Pairs(Encoder):\n"
        "    def forward(self, x: Annotated[np.ndarray, 'float[2 d]']): return x[:, 0]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with tc.install_import_hook("hooked_heir"):
        pairs = importlib.import_module("hooked_heir").Pairs()
    pairs(ROWS)
    for x in (ROWS[:1], ROWS[:, :3]):
        with violation("x", "shape"):
            pairs(x)


def test_verify_makes_inputs_from_an_inherited_contract():
    assert tc.verify(Renaming()).tried
    with violation("return", "shape", "verify tried"):
        tc.verify(PassingOn())


@pytest.mark.parametrize(
    "target",
    [lambda x: x, nn.Identity(), functools.partial(max), dataclasses.make_dataclass("Row", "x")],
)
def test_what_has_no_overrides_is_refused(target):
    with pytest.raises(tc.SpecError, match="overrides of a method"):
        tc.contract(x="[b]", inherit=True)(target)


def test_a_parameter_called_inherit_keeps_its_spec():
    with violation("inherit", "rank"):
        tc.contract(inherit="[b]")(lambda inherit: None)(ROWS)


def test_lightning_finds_and_checks_the_step_of_a_subclass():
    import lightning

    class Task(lightning.LightningModule):
        @tc.contract(batch="float[b 4]", returns="float[]", inherit=True)
        def training_step(self, batch): ...

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Regression(Task):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.linear = nn.Linear(width, 1)

        def training_step(self, rows, batch_idx):
            return self.linear(rows).mean()

    def fit(width):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(max_steps=2, accelerator="cpu", **quiet)
        trainer.fit(Regression(width), torch.utils.data.DataLoader(torch.ones(4, width), 2))

    fit(4)
    with violation("rows", "shape"):
        fit(3)


def test_a_keras_layer_is_built_and_told_of_training_as_before():
    import keras

    @tc.contract(inputs="float[b 4]", returns="float[b 4]", inherit=True)
    class Block(keras.layers.Layer):
        def call(self, inputs): ...

    class Halving(Block):
        def call(self, x, training=False):
            return x[:, :2] if training else x

    model = keras.Sequential([keras.Input((4,)), Halving()])
    model.compile("sgd", "mse")
    assert model.predict(ROWS, verbose=0).shape == (2, 4)
    with violation("return", "shape"):
        model(ROWS, training=True)


@pytest.mark.parametrize("on_the_class", [False, True])
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_modules_of_jax_inherit_it_under_jit(library, on_the_class):
    import equinox
    import jax
    from flax import linen, nnx

    contract = tc.contract(x="float[b 4]", inherit=True)

    class Base({"linen": linen, "nnx": nnx, "equinox": equinox}[library].Module):
        @(lambda method: method if on_the_class else contract(method))
        def __call__(self, x): ...

    class Child(contract(Base) if on_the_class else Base):
        @(linen.compact if library == "linen" else lambda method: method)
        def __call__(self, rows):
            return linen.Dense(2)(rows) if library == "linen" else rows

    module = Child()
    call = jax.jit(lambda x: module.init(jax.random.key(0), x) if library == "linen" else module(x))
    call(ROWS)
    with violation("rows", "rank"):
        call(FLAT)
