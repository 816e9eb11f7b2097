"""`tensor-contracts watch` finds the models and optimizers of a script, and leaves it running."""

import functools
import runpy

import pytest
import torch
from torch import nn

from tests.integrations.scripts import TORCH

GAN = """
maker, critic = Net(), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
for_maker, for_critic = sgd(maker), sgd(critic)
for x, y in batches(12):
    for_critic.zero_grad()
    (critic(maker(x).detach()) - critic(x[:, :3])).tanh().mean().backward()
    for_critic.step()
    for_maker.zero_grad()
    critic(maker(x)).tanh().mean().backward()
    for_maker.step()
"""
SOUND = {
    "two networks": GAN,
    "teacher and transforms": """
        student, noise = Net(), nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(4, affine=False))
        teacher, optimizer = copy.deepcopy(student), sgd(student)
        for x, y in batches(9):
            with torch.no_grad():
                wanted = teacher(noise(x))
            optimizer.zero_grad()
            nn.MSELoss()(student(x), wanted).backward()
            optimizer.step()
    """,
    "loose layers, and slices of a model": """
        layers, net = [nn.Linear(4, 4) for _ in range(9)], Net()
        optimizer = sgd(*layers, net)
        for x, y in batches(9):
            for layer in layers:
                x = x + layer(x)
            optimizer.zero_grad()
            F.cross_entropy(net.head(net.body[:2](x)), y).backward()
            optimizer.step()
    """,
    "the head first, and then all": """
        model = Net()
        first, second = sgd(model.head), sgd(model)
        train(model, first, 12)
        train(model, second, 12)
        train(model)
    """,
    "models that are made at once, and trained in turn": """
        runs = [(model, sgd(model)) for model in (Net(), Net(), Net())]
        with torch.no_grad():
            print([model(torch.ones(4)) for model, _ in runs])
        print([train(model, optimizer, 12) for model, optimizer in runs])
    """,
    "a trial of one step, and then the run, with closures": """
        for steps in (1, 30):
            model = nn.Sequential(nn.Linear(4, 3))
            optimizer = sgd(model)
            for x, y in batches(steps):
                optimizer.step(lambda: F.cross_entropy(model[0](x), y).backward())
                optimizer.zero_grad()
    """,
    "models that take turns": """
        runs = [(model, sgd(model)) for model in (Net() for _ in range(10))]
        print([train(*run, steps=1, seed=seed) for seed in range(4) for run in runs])
    """,
    "an attack with an optimizer of its own": """
        model = Net()
        optimizer = sgd(model)
        for x, y in batches(6):
            shift = torch.zeros_like(x, requires_grad=True)
            attack = torch.optim.Adam([shift], maximize=True)
            F.cross_entropy(model(x + shift), y).backward()
            attack.step()
            optimizer.zero_grad()
            F.cross_entropy(model(x + shift.detach()), y).backward()
            optimizer.step()
    """,
    "L-BFGS after SGD": """
        train(model := Net())
        optimizer, (x, y) = torch.optim.LBFGS(model.parameters(), max_iter=3), next(batches())
        def closure():
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss
        print([optimizer.step(closure) for _ in range(3)])
    """,
    "an error that the script catches": """
        model = Net()
        try:
            model(torch.ones(2, 5))
        except RuntimeError:
            print(train(model))
    """,
    "saving and tracing": """
        train(model := Net())
        torch.save(model, "model.pt")
        loaded = torch.load("model.pt", weights_only=False).eval()
        for one in (torch.jit.trace(loaded, torch.ones(4)), torch.fx.symbolic_trace(loaded)):
            print(one(torch.ones(4)))
    """,
}
KERAS = """
import keras, numpy as np, tensorflow as tf

def net(last="softmax", name="net"):
    layers = [keras.Input([4]), keras.layers.Dense(8, name="first"), keras.layers.Dense(3, last)]
    model = keras.Sequential(layers, name=name)
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model

keras.utils.set_random_seed(0)
x, y = np.random.randn(12, 4).astype("float32"), np.arange(12) % 3
"""


@pytest.fixture
def torch_script(watch):
    return functools.partial(watch, start=TORCH)


def unwatched(capsys):
    """What the last script prints without the command."""
    runpy.run_path("train.py")
    return capsys.readouterr().out


@pytest.mark.parametrize("name", SOUND)
def test_sound_script_draws_nothing(torch_script, name):
    ran = torch_script(SOUND[name], "--strict")
    assert (ran.status, ran.findings) == (0, []), ran.err
    assert "No findings. Watched" in ran.err and "Not checked" not in ran.err


def test_summary_names_the_models_and_no_loss_or_transform(torch_script):
    ran = torch_script(SOUND["teacher and transforms"])
    assert "Watched 2 models (2 Net) and 1 optimizer (SGD)." in ran.err
    assert "No model was seen" in torch_script("nn.MSELoss()(torch.ones(2), torch.ones(2))").err


@pytest.mark.parametrize("optimizer", ["for_maker", "for_critic"])
def test_optimizer_that_never_steps(torch_script, optimizer):
    ran = torch_script(GAN.replace(f"{optimizer}.step()", "pass"), "--strict")
    assert ran.checks == ["steps"] and "never steps" in ran.err and "Hint:" in ran.err


def test_optimizer_that_is_made_after_the_first_call(torch_script):
    ran = torch_script("model = Net(); model(torch.ones(2, 4)); train(model, clears=False)")
    assert ran.places == [("steps", "Net", 3)]


def test_optimizer_of_an_earlier_model(torch_script):
    assert torch_script("optimizer = sgd(Net()); train(Net(), optimizer)").checks == ["weights"]


def test_network_that_is_in_no_optimizer(torch_script):
    ran = torch_script("""
        encoder, net = nn.Linear(4, 4), Net()
        train(lambda x: net(encoder(x)), sgd(net))
    """)
    assert ran.checks == ["weights"] and "in no optimizer" in ran.err


@pytest.mark.parametrize("made", ["Net()", "copy.deepcopy(Net())", "Net(); kept = model.body[:2]"])
def test_layer_is_named_by_a_root_that_is_never_called(torch_script, made):
    ran = torch_script(f"model = {made}\nmodel.body[0](torch.ones(2, 5))")
    assert ran.places == [("failure", "body.0", 1)]
    assert ran.status == 1 and "RuntimeError: mat1 and mat2" in ran.err


@pytest.mark.parametrize(
    "wrapper", ["nn.DataParallel(model)", "torch.compile(model, backend='eager')"]
)
def test_compiled_and_parallel_wrappers_are_no_part_of_a_name(torch_script, wrapper):
    ran = torch_script(
        f"model = Net()\ntrain(wrapped := {wrapper})\nwrapped(torch.full((2, 4), torch.nan))"
    )
    assert ran.places == [("finite", "body.0", 5)] and "Watched 1 model (Net)" in ran.err


def test_error_that_was_caught_is_not_taken_for_the_last(torch_script):
    ran = torch_script(SOUND["an error that the script catches"] + "    raise OSError")
    assert (ran.status, ran.findings) == (1, []) and "OSError" in ran.err


def test_script_goes_on_after_a_nan_with_its_results_unchanged(torch_script, capsys):
    ran = torch_script("""
        model = nn.Sequential(nn.BatchNorm1d(4), Net(lambda x: (x + offset).log()))
        optimizer = sgd(model)
        for offset, (x, y) in zip((9, -9, 9, 9), batches()):
            if (loss := model(x).mean()).isfinite():
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(loss.item(), model.state_dict(), torch.rand(1))
    """)
    assert ran.places == [("finite", "1", 2)] and "forward pass, by log" in ran.err
    assert ran.out == unwatched(capsys)


def test_script_that_gives_up_on_a_nan_has_it_explained(torch_script):
    ran = torch_script("""
        train(model := Net())
        if model(torch.full((2, 4), torch.nan)).isnan().any():
            sys.exit(5)
    """)
    assert (ran.status, ran.places) == (1, [("finite", "body.0", 5)])


def test_script_goes_on_after_a_reshape_that_cuts_samples(torch_script):
    script = "print(len(Net(lambda x: x.reshape(-1, 2))(torch.ones(10, 4))))"
    ran = torch_script(script)
    assert (ran.checks, ran.out) == (["batch"], "15\n") and "--ignore batch" in ran.err
    assert torch_script(script, "--ignore", "batch").status == 0


@pytest.mark.parametrize(
    "run", ["train(model)", "train(model, steps=1)", "model(torch.ones(2, 4))"]
)
def test_sweep_keeps_only_its_last_models(torch_script, run):
    ran = torch_script(f"""
        models = weakref.WeakSet()
        for _ in range(18):
            models.add(model := Net())
            {run}
        gc.collect()
        print(len(models))
        train(Net(lambda x: x.softmax(1)))
    """)
    assert int(ran.out) <= (1 if run == "train(model)" else 3) and ran.checks == ["logits"]
    assert "Watched 19 models" in ran.err


def test_model_is_let_go_when_a_large_one_is_made(torch_script):
    ran = torch_script("""
        train(model := Net())
        model = weakref.ref(model)
        nn.Linear(5000, 5000, device="meta")
        print(model())
    """)
    assert (ran.status, ran.out) == (0, "None\n")


def test_scripts_own_watch_works_as_before_and_its_findings_count(torch_script):
    ran = torch_script("""
        import pytest, tensor_contracts as tc
        train(model := Net())
        model.after = lambda x: x.softmax(1)
        with pytest.warns(tc.ContractWarning), tc.watch(model, optimizer := sgd(model)):
            train(model, optimizer)
        train(Net(), clears=False)
    """)
    assert sorted(ran.checks) == ["logits", "steps"] and "Traceback" not in ran.err


def test_pytorch_is_left_as_it_was(torch_script):
    def state():
        return dict(vars(nn.Module)), dict(vars(torch.optim.Optimizer))

    before = state()
    assert torch_script("train(Net())").status == 0
    assert state() == before


def test_lightning_script(torch_script):
    script = """
        import warnings; warnings.simplefilter("ignore")
        from tests.integrations.test_callbacks import Adversaries, Classifier, loader, trainer
        trainer().fit(Adversaries(), loader())
        trainer(accumulate_grad_batches=2).fit(Classifier(), loader(), loader())
        trainer().fit(Classifier(after=lambda x: x.softmax(1)), loader(), loader())
        trainer().fit(Classifier(), loader(spoiled=5))
        trainer().fit(Classifier(before=lambda x: x + torch.ones(5)), loader())
    """
    ran = torch_script(script)
    assert ran.places == [
        ("logits", "Classifier", 1),
        ("finite", "body.0", 2),
        ("failure", "Classifier", 1),
    ]
    assert "Not checked" not in ran.err


def test_keras_script_trains_as_without_it(watch, capsys):
    script = """
        for _ in range(2):
            model = net()
            print(model.fit(x, y, 4, validation_data=(x, y), verbose=0).history)
        print(model.predict(x, verbose=0), model(x), model.train_on_batch(x, y))
        model.save("model.keras")
    """
    ran = watch(script, "--strict", start=KERAS)
    assert "No findings. Watched 2 models (2 Sequential) and 2 optimizers (2 SGD)." in ran.err
    assert ran.out == unwatched(capsys)


def test_keras_script_goes_on_after_a_nan_and_meets_the_frameworks_error(watch):
    script = """
        model = net()
        x[5, 0] = np.nan
        model.fit(x, y, 4, shuffle=False, verbose=0)
        print("done")
        net()(x[:, :3])
    """
    ran = watch(script, start=KERAS)
    assert ran.checks == ["finite", "failure"] and ran.findings[0]["step"] == 2
    assert ran.out == "done\n" and "\nValueError: " in ran.err


def test_keras_loop_of_the_scripts_own(watch):
    script = """
        model, optimizer = keras.Sequential([keras.layers.Dense(3)]), keras.optimizers.SGD()

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True) ** 2)
            weights = model.trainable_weights
            optimizer.apply(tape.gradient(loss, weights), weights)

        for batch in (x, x, x * np.nan):
            step(batch)
    """
    ran = watch(script, start=KERAS)
    assert [(check, step) for check, _, step in ran.places] == [("finite", 3)], ran.err
    assert "1 model (Sequential) and 1 optimizer (SGD)" in ran.err


def test_keras_callback_of_the_scripts_own_keeps_its_options(watch):
    script = """
        from tensor_contracts.integrations.keras import Watch
        net().fit(x * np.nan, y, callbacks=[Watch(finite=False)], verbose=0)
    """
    ran = watch(script, start=KERAS)
    assert (ran.status, ran.findings) == (0, []), ran.err


def test_keras_script_with_a_silent_fault_in_its_second_model(watch):
    script = """
        net().fit(x, y, 4, verbose=0)
        net(last=None).fit(x, y, 4, verbose=0)
    """
    assert watch(script, start=KERAS).checks == ["logits"]


def test_transformers_script(torch_script):
    ran = torch_script("""
        from transformers import Trainer, TrainingArguments
        from tests.integrations.test_callbacks import Tagger, samples
        options = TrainingArguments("out", use_cpu=True, report_to="none", eval_strategy="epoch")
        for model in (Tagger(), Tagger(lambda x: x.softmax(1))):
            Trainer(model, options, train_dataset=samples(), eval_dataset=samples()).train()
    """)
    assert ran.places == [("logits", "Tagger", 1)] and "Not checked" not in ran.err
