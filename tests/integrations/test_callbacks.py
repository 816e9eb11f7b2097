"""`watch` as a callback of Keras, of Lightning and of the `Trainer` of Transformers."""

import pickle

import keras
import lightning
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import tensor_contracts as tc
from tensor_contracts.integrations.keras import Watch as KerasWatch
from tensor_contracts.integrations.lightning import Watch
from tensor_contracts.integrations.transformers import Watch as TrainerWatch
from tests.expect import violation
from tests.training import keras_networks, networks

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Module(lightning.LightningModule):
    """`whole` has the steps call the module, and not the network in it."""

    def __init__(self, function=torch.tanh, whole=False):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.whole, self.losses = networks.Around(function), whole, []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = (self if self.whole else self.net)(batch).square().mean()
        self.losses.append(loss.item())
        return loss

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return networks.sgd(self)


class Manual(Module):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def loader(spoiled=None):
    rows = torch.randn(12, 4, generator=torch.Generator().manual_seed(1))
    if spoiled is not None:
        rows[spoiled, 0] = torch.nan
    return DataLoader(rows, batch_size=4)


def trainer(*callbacks, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    options = {"accelerator": "cpu", "max_epochs": 2, **quiet, **options}
    return lightning.Trainer(callbacks=list(callbacks), **options)


def assert_unwatched(module):
    assert module(torch.full((1, 4), torch.nan)).isnan().all()


@pytest.mark.parametrize("kind", [Module, Manual])
@pytest.mark.parametrize("whole", [False, True])
def test_lightning_traces_a_nan_to_its_layer(kind, whole):
    for function, says in (
        (networks.log_of_negative, "forward"),
        (networks.root_of_zero, "backward"),
    ):
        module = kind(function, whole)
        with violation("net.body.middle", "value", [says, "at step 1"]):
            trainer(Watch()).fit(module, loader())
        assert all(parameter.isfinite().all() for parameter in module.parameters())
        assert_unwatched(module)


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, {"precision": "bf16-mixed"}],
)
def test_lightning_trains_as_without_it_and_saves(options, tmp_path):
    watched, plain, callback = Module(), Module(), Watch()
    (fitted := trainer(callback, **options)).fit(watched, loader(), loader())
    trainer(**options).fit(plain, loader(), loader())
    assert watched.losses == plain.losses
    assert_unwatched(watched)
    fitted.save_checkpoint(tmp_path / "last.ckpt")
    assert Module.load_from_checkpoint(tmp_path / "last.ckpt").net.last.bias.equal(
        plain.net.last.bias
    )
    assert type(pickle.loads(pickle.dumps(callback))) is Watch


def test_lightning_counts_steps_on_from_a_checkpoint(tmp_path):
    (first := trainer(max_epochs=1)).fit(Module(), loader())
    first.save_checkpoint(tmp_path / "last.ckpt")
    with violation("net.first", "value", "at step 5"):
        trainer(Watch()).fit(Module(), loader(spoiled=5), ckpt_path=tmp_path / "last.ckpt")


@pytest.mark.parametrize("loop", ["validate", "test", "predict"])
def test_lightning_loops_that_do_not_train(loop):
    run, module = getattr(trainer(Watch()), loop), Module()
    run(module, loader())
    with violation("net.first", "shape"):
        run(module, DataLoader(torch.ones(8, 5), batch_size=4))
    with violation("net.first", "value", "NaN"):
        run(module, loader(spoiled=5))
    assert_unwatched(module)


def test_lightning_callback_takes_the_options_of_watch():
    trainer(Watch(finite=False)).fit(module := Module(), loader(spoiled=5))
    assert np.isnan(module.losses[-1])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_keras_callback_traces_a_nan_and_then_lets_go(jit_compile):
    model = keras_networks.around(keras_networks.root_of_zero, jit_compile=jit_compile)
    with violation("middle", "value", ["backward", "at step 1"]) as caught:
        keras_networks.fit(model, callbacks=[KerasWatch()])
    assert type(caught.value) is tc.ContractError
    assert np.isnan(keras_networks.fit(model)[0])


def test_keras_callback_trains_as_without_it_and_can_be_used_again(tmp_path):
    callback, data = KerasWatch(), keras_networks.data()
    options = {"epochs": 2, "validation_data": data}
    expected = keras_networks.fit(keras_networks.around(), **options)
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    model = keras_networks.around()
    assert keras_networks.fit(model, callbacks=[callback, saving], **options) == expected
    data[0][5, 0] = np.nan
    for loop, given in ((model.evaluate, data), (model.predict, data[:1])):
        with violation("Functional", "value", "NaN"):
            loop(*given, callbacks=[callback], verbose=0)
    assert np.isnan(model.predict(data[0], verbose=0)).any()


def test_lightning_finds_a_nan_in_a_loss_whose_gradient_is_sound():
    class Logged(Module):
        def training_step(self, batch):
            return (self(batch) - 9).log().mean()

    with violation("Logged", "value", ["the loss holds NaN", "at step 1"]):
        trainer(Watch()).fit(Logged(), loader())


class Classifier(lightning.LightningModule):
    """It has no `forward`. `before` and `after` stand between its layers and before its loss."""

    def __init__(self, before=lambda x: x, after=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head, self.before, self.after = nn.Linear(8, 3), before, after

    def training_step(self, batch):
        scores = self.after(self.head(self.before(self.body(batch))))
        return nn.functional.cross_entropy(scores, batch[:, :3].argmax(1))

    def validation_step(self, batch):
        self.log("loss", Classifier.training_step(self, batch))

    def configure_optimizers(self):
        return networks.sgd(self)


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.maker, self.critic = Classifier().body[:1], nn.Linear(8, 1)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with self.toggled_optimizer(optimizer):
                self.manual_backward(sign * self.critic(self.maker(batch)).tanh().mean())
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return networks.sgd(self.maker), networks.sgd(self.critic)


def found_by(callback):
    return [(one.check, one.layer, one.step) for one in callback.findings]


def test_lightning_finds_a_fault_in_the_loss_at_the_first_step():
    module, callback = Classifier(after=lambda x: x.softmax(1)), Watch()
    with pytest.warns(tc.ContractWarning, match="cross_entropy"):
        trainer(callback).fit(module, loader())
    assert found_by(callback) == [("logits", "Classifier", 1)]
    with violation("Classifier", says="at step 1"):
        trainer(Watch(strict=True)).fit(module, loader())
    trainer(callback := Watch(ignore=iter([" Logits"]))).fit(module, loader())
    assert not callback.findings


def test_lightning_sees_the_code_before_the_first_layer():
    class Camera(Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Conv2d(3, 2, 1)

        def training_step(self, frames):
            return self.net(frames.reshape(-1, 3, 5, 6)).square().mean()

    with pytest.warns(tc.ContractWarning):
        trainer(callback := Watch(), max_steps=1).fit(Camera(), DataLoader(torch.rand(1, 5, 6, 3)))
    assert [one.check for one in callback.findings] == ["layout"]


@pytest.mark.parametrize("loop", ["fit", "validate"])
def test_lightning_explains_an_operation_between_the_layers(loop):
    module, fitted = Classifier(before=lambda x: x + torch.ones(5)), trainer(callback := Watch())
    with violation("Classifier", "shape", ["at step 1", "x + torch.ones(5)"]) as caught:
        getattr(fitted, loop)(module, loader())
    assert type(caught.value.__cause__) is RuntimeError and len(callback.findings) == 1
    assert "training_step" not in vars(fitted.strategy)


def test_lightning_passes_on_an_error_of_another_kind():
    with pytest.raises(KeyError):
        trainer(Watch()).fit(Classifier(before=lambda x: {}["size"]), loader())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Classifier, {"val_check_interval": 2}),
        (Classifier, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (Adversaries, {}),
    ],
)
def test_lightning_loops_that_are_sound_draw_nothing(kind, options):
    fitted = trainer(callback := Watch(strict=True), max_epochs=4, **options)
    fitted.fit(kind(), loader(), loader() if kind is Classifier else None)
    assert not callback.findings


def test_lightning_finds_manual_optimization_that_never_clears():
    class Forgetful(Manual):
        def training_step(self, batch):
            self.manual_backward(Module.training_step(self, batch))
            self.optimizers().step()

    with pytest.warns(tc.ContractWarning, match="never cleared"):
        trainer(Watch()).fit(Forgetful(), loader())


@pytest.mark.parametrize("kind", [Watch, TrainerWatch])
def test_callback_refuses_bad_options_when_it_is_made(kind):
    with pytest.raises(ValueError, match="no check named .logit."):
        kind(ignore="logit")
    with pytest.raises(TypeError, match="strict"):
        kind(strict="no")


class Tagger(nn.Module):
    def __init__(self, after=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.drop, self.last = nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3)
        self.after = after

    def forward(self, x, labels=None):
        logits = self.after(self.last(self.drop(self.first(x))))
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits}


def samples(spoiled=None):
    return [{"x": row, "labels": index % 3} for index, row in enumerate(loader(spoiled).dataset)]


@pytest.fixture
def hf_trainer(tmp_path):
    def make(model, *callbacks, data=None, **options):
        quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4}
        options = {"use_cpu": True, "save_strategy": "no", **quiet, **sizes, **options}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        sets = {"train_dataset": data or samples(), "eval_dataset": samples()}
        return transformers.Trainer(model, arguments, callbacks=list(callbacks), **sets)

    return make


def test_trainer_accumulates_and_evaluates_as_without_it(hf_trainer):
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "eval_on_start": True}
    hf_trainer(plain := Tagger(), warmup_steps=2, **options).train()
    hf_trainer(watched := Tagger(), callback := TrainerWatch(), warmup_steps=2, **options).train()
    assert watched.last.weight.equal(plain.last.weight) and not callback.findings


def test_trainer_finds_a_silent_fault_and_counts_steps_on_from_a_checkpoint(hf_trainer, tmp_path):
    options = {"gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    hf_trainer(Tagger(), num_train_epochs=1, **options).train()
    resumed = hf_trainer(Tagger(lambda x: x.softmax(1)), callback := TrainerWatch(), **options)
    with pytest.warns(tc.ContractWarning, match="cross_entropy"):
        resumed.train(resume_from_checkpoint=True)
    resumed.evaluate()  # which has the same fault at the same place
    assert found_by(callback) == [("logits", "Tagger", 4)]


def test_trainer_lets_go_when_training_raises(hf_trainer):
    failing = hf_trainer(model := Tagger(), data=samples(spoiled=5))
    failing.add_callback(TrainerWatch)
    with violation("first", "value", "NaN"):
        failing.train()
    assert model.last.weight.isfinite().all()
    assert model(torch.full((1, 4), torch.nan))["logits"].isnan().all()
    with pytest.raises(KeyError):
        hf_trainer(Tagger(lambda x: {}["x"]), callback := TrainerWatch()).train()
    assert callback._open is None


@pytest.mark.parametrize("loop", ["evaluate", "predict"])
def test_trainer_loops_that_do_not_train_are_watched_from_the_first_batch(hf_trainer, loop):
    run = getattr(hf_trainer(model := Tagger(), TrainerWatch()), loop)
    run(samples())
    with violation("first", "value", ["NaN", "at step 1"]):
        run(samples(spoiled=0))
    assert model(torch.full((1, 4), torch.nan))["logits"].isnan().all()


def test_lightning_gives_a_deferred_clause_for_the_error_that_its_body_ran_into():
    loss = tc.contract(input="float[b c]", target="int[b] in [0, c)")(nn.functional.cross_entropy)

    class CountedFromOne(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def training_step(self, x, _):
            return loss(self.layer(x), torch.full((len(x),), 3))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=1, callbacks=[Watch(defer=True)], **quiet)
    with pytest.raises(tc.ContractError, match="target breaks"):
        trainer.fit(CountedFromOne(), loader())
