"""`watch` as a callback of Keras and of Lightning."""

import pickle

import keras
import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import tensor_contracts as tc
from tensor_contracts.integrations.keras import Watch as KerasWatch
from tensor_contracts.integrations.lightning import Watch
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
