"""The checks for silent faults, on Keras: in `fit`, under XLA, and in loops of the user's own."""

import contextlib
import pickle
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

import tensor_contracts as tc
from tensor_contracts.integrations.keras import Watch
from tests.expect import python
from tests.training.keras_faults import (
    BITS,
    FAULTS,
    LABELS,
    ONE_HOT,
    PIXELS,
    ROWS,
    Dropping,
    dense,
    train,
)

GRAPH, EAGER, XLA = {"jit_compile": False}, {"run_eagerly": True}, {"jit_compile": True}
EITHER_WAY = pytest.mark.parametrize("compile_", [lambda f: f, tf.function], ids=["eager", "graph"])
SPARSE = "sparse_categorical_crossentropy"
pytestmark = pytest.mark.filterwarnings(
    "ignore:You are using a softmax", "ignore:.*from_logits=True`"
)


class Watcher:
    """Stands for `tc.watch`, and keeps the findings in the place of their warnings."""

    def __init__(self):
        self.findings = []

    @contextlib.contextmanager
    def __call__(self, model, optimizer=None, **options):
        watch = tc.watch(model, optimizer, **options)
        watch.findings = self.findings
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tc.ContractWarning)
            with watch:
                yield

    @property
    def checks(self):
        return [one.check for one in self.findings]


@pytest.fixture
def watch():
    return Watcher()


def loop(model, loss_of, watch, compile_, steps=5, weights=None, training=True):
    """Train `model` on `loss_of(output)` with a tape."""
    optimizer = keras.optimizers.SGD(0.01)

    @compile_
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(model(x, training=training))
        trained = weights() if weights else model.trainable_weights
        optimizer.apply(tape.gradient(loss, trained), trained)

    with watch(model, optimizer):
        for _ in range(steps):
            step(tf.constant(ROWS))


def squared_error(output):
    return tf.reduce_mean((output - ONE_HOT) ** 2)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_fit_is_named_once_and_its_twin_is_quiet(name, watch):
    check, program = FAULTS[name]
    program(False, watch, **GRAPH)
    assert not watch.findings
    program(True, watch, **GRAPH)
    assert watch.checks == [check]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_an_eager_fit_is_named_once(name, watch):
    check, program = FAULTS[name]
    program(True, watch, **EAGER)
    assert watch.checks == [check]


@pytest.mark.parametrize("options", [XLA, {**GRAPH, "steps_per_execution": 2}], ids=["xla", "2"])
@pytest.mark.parametrize("name", ["logits_as_probabilities", "rescaled_twice", "rate_of_zero"])
def test_a_fault_is_named_and_the_losses_are_the_same(name, options, watch):
    check, program = FAULTS[name]
    assert program(True, watch, **options) == program(True, contextlib.nullcontext, **options)
    assert watch.checks == [check]


def embedding():
    parts = layers.Embedding(10, 3, name="table"), layers.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input((2,), dtype="int32"), *parts])


def test_an_index_that_xla_clamps_is_found_in_any_step(watch):
    tokens = np.ones((20, 2), "int32")
    tokens[0, 0] = -1  # which counts from the end
    train(embedding, "mse", tokens, ONE_HOT, watch, XLA)
    assert not watch.findings
    tokens[13, 1], tokens[17, 1] = 12, 15
    train(embedding, "mse", tokens, ONE_HOT, watch, XLA)
    (found,) = watch.findings
    assert (found.check, found.layer, found.step) == ("index", "table", 4)
    assert "The index 12 was looked up in a table of 10 rows" in found.message


def test_an_index_that_a_graph_refuses_stays_an_error(watch):
    with pytest.raises(tc.ContractError):
        train(embedding, "mse", np.full((20, 2), 10), ONE_HOT, watch, GRAPH)
    assert watch.checks == ["index"]


@pytest.mark.parametrize("options", [GRAPH, EAGER, XLA], ids=["graph", "eager", "xla"])
def test_a_label_out_of_range_stays_an_error_and_is_named(options, watch):
    with pytest.raises(tf.errors.InvalidArgumentError):
        train(dense(3, "softmax"), SPARSE, ROWS, LABELS + 1, watch, options)
    assert set(watch.checks) == {"labels"}


def test_a_cast_of_the_users_hides_no_fractions(watch):
    model, optimizer = dense(3)(), keras.optimizers.SGD()

    @tf.function
    def step(x, y):
        y = tf.cast(y, tf.int32)
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))
            loss = tf.reduce_mean(each)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    with watch(model, optimizer):
        step(ROWS, LABELS * np.float32(1))
        assert not watch.findings
        step(ROWS, LABELS * np.float32(0.7))
    assert watch.checks == ["labels"] and "until a cast" in watch.findings[0].message


@EITHER_WAY
@pytest.mark.parametrize(
    ("activation", "loss_of", "check"),
    [
        (None, lambda out: tf.nn.softmax_cross_entropy_with_logits(ONE_HOT, out), None),
        ("softmax", lambda out: tf.nn.softmax_cross_entropy_with_logits(ONE_HOT, out), "logits"),
        (None, lambda out: ops.categorical_crossentropy(ONE_HOT, out), "logits"),
        ("sigmoid", lambda out: losses.binary_crossentropy(ONE_HOT * 255, out), "labels"),
        ("sigmoid", lambda out: ops.binary_crossentropy(2 * ONE_HOT - 1, out) * ONE_HOT, None),
        (None, lambda out: tf.math.squared_difference(out[:, :1], BITS), "broadcast"),
        (None, lambda out: tf.nn.relu(1 - (out[:, 0, None] - out[:, 0])), None),
        (None, lambda out: squared_error(out) + squared_error(tf.stop_gradient(out)), "weights"),
    ],
    ids=["logits", "twice", "ops", "0 to 255", "masked", "column", "pairs", "cut term"],
)
def test_a_loss_in_a_loop(activation, loss_of, check, compile_, watch):
    def mean(output):
        loss = loss_of(output)
        return tf.reduce_mean(loss) if len(loss.shape) else loss

    loop(dense(3, activation)(), mean, watch, compile_, steps=1)
    assert watch.checks == ([check] if check else [])
    assert all("test_watch_checks_keras.py" in one.line for one in watch.findings)


@EITHER_WAY
@pytest.mark.parametrize("bug", [True, False])
def test_a_variable_that_keras_does_not_track(bug, compile_, watch):
    class Scaled(layers.Layer):
        def build(self, _):
            self.gain = tf.Variable(1.0) if bug else self.add_weight((), "ones")

        def call(self, x):
            return x * self.gain

    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), Scaled(name="scaled")])
    loop(model, squared_error, watch, compile_)
    assert [(one.check, one.layer) for one in watch.findings] == [("weights", "scaled")] * bug
    assert all("uses gain" in one.message for one in watch.findings)


@EITHER_WAY
@pytest.mark.parametrize("bug", [True, False])
def test_a_layer_outside_the_model_must_be_frozen(bug, compile_, watch):
    outside = layers.Dense(3, trainable=bug)
    outside.build((None, 3))
    model = keras.Sequential([dense(3)(), layers.Lambda(lambda x: outside(x))])
    loop(model, squared_error, watch, compile_)
    assert watch.checks == ["weights"] * bug


@EITHER_WAY
@pytest.mark.parametrize("bug", [True, False])
def test_weights_that_no_update_is_given_must_be_frozen(bug, compile_, watch):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, trainable=bug), layers.Dense(3)])
    loop(model, squared_error, watch, compile_, weights=lambda: model.layers[1].weights)
    assert watch.checks == ["weights"] * bug


@EITHER_WAY
@pytest.mark.parametrize("bug", [True, False])
def test_training_and_validation_in_the_wrong_mode(bug, compile_, watch):
    def normed():
        return keras.Sequential([dense(3)(), layers.BatchNormalization()])

    loop(normed(), squared_error, watch, compile_, steps=3, training=not bug)
    assert ["trained in eval mode" in one.message for one in watch.findings] == [True] * bug
    watch.findings.clear()
    model = normed()
    validate = compile_(lambda x: squared_error(model(x, training=bug)))
    with watch(model, finite=False):
        loop(model, squared_error, lambda *_: contextlib.nullcontext(), compile_, steps=3)
        validate(tf.constant(ROWS + 1))
    assert ["scored in train mode" in one.message for one in watch.findings] == [True] * bug


@EITHER_WAY
def test_a_dropout_function_that_is_given_no_mode(compile_, watch):
    model = keras.Sequential([dense(3)(), layers.Lambda(lambda x: tf.nn.dropout(x, 0.5))])
    with watch(model, finite=False):
        compile_(lambda x: model(x, training=True))(ROWS)
        assert not watch.findings
        compile_(lambda x: model(x, training=False))(ROWS)
    assert watch.checks == ["mode"]


def test_a_sequence_reshaped_for_its_convolution(watch):
    parts = layers.Reshape((20, 3)), layers.Conv1D(2, 1)
    model = keras.Sequential([keras.Input((3, 20)), *parts])
    with watch(model):
        model.predict(PIXELS.reshape(20, 3, 20), verbose=0)
    assert watch.checks == ["layout"]


def monte_carlo():
    given = keras.Input((4,))
    return keras.Model(given, layers.Dense(3)(layers.Dropout(0.5)(given, training=True)))


def frozen_base():
    base = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.1)])
    base.trainable = False
    given = keras.Input((4,))
    return keras.Model(given, layers.Dense(3)(base(given, training=False)))


def attention():
    given = keras.Input((4,))
    rows = layers.Reshape((2, 6))(layers.Dense(12)(given))
    mixed = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3, dropout=0.1)(rows, rows))
    shares = layers.Softmax(axis=1)(layers.Dense(1)(mixed))
    return keras.Model(given, layers.GRU(3)(mixed * shares))


LOOKALIKES = {
    "an ignored class": (
        dense(3, "softmax"),
        losses.SparseCategoricalCrossentropy(ignore_class=255),
        np.where(LABELS == 1, 255, LABELS),
    ),
    "smoothed and focal": (
        dense(1),
        losses.BinaryFocalCrossentropy(from_logits=True, label_smoothing=0.1),
        BITS,
    ),
    "Keras squeezes the column": (dense(1), "mse", BITS),
    "Monte Carlo dropout": (monte_carlo, "mse", ONE_HOT),
    "a frozen base": (frozen_base, "mse", ONE_HOT),
    "attention": (attention, "mse", ONE_HOT),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_draws_nothing(name, watch):
    make, loss, targets = LOOKALIKES[name]
    train(make, loss, ROWS, targets, watch, GRAPH, validation_data=(ROWS, targets))
    assert not watch.findings


@pytest.mark.parametrize("options", [GRAPH, EAGER], ids=["graph", "eager"])
def test_a_softmax_that_keras_undoes_on_one_backend_is_named(options, watch):
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    train(dense(3, "softmax"), loss, ROWS, LABELS, watch, options)
    assert watch.checks == ["logits"]


def test_targets_that_sample_weights_mask_draw_nothing(watch):
    targets, weights = np.where(LABELS == 1, -1, BITS), (LABELS != 1).astype("f")
    make = dense(1, "sigmoid")
    train(make, "binary_crossentropy", ROWS, targets, watch, GRAPH, sample_weight=weights)
    assert not watch.findings


def test_a_steady_step_is_not_traced_again_and_reads_nothing(watch, monkeypatch):
    traces, reads = [], []
    model, stack = Dropping(lambda mode: traces.append(mode) or mode), tf.concat
    model(ROWS)
    traces.clear()
    model.compile("sgd", losses.SparseCategoricalCrossentropy(from_logits=True), **GRAPH)
    data = tf.data.Dataset.from_tensors((ROWS, LABELS)).repeat(34)
    count = keras.callbacks.LambdaCallback(on_batch_end=lambda *a, **k: reads.append("step"))
    monkeypatch.setattr(tf, "concat", lambda *a, **k: reads.append("read") or stack(*a, **k))
    with watch(model):
        model.fit(data, callbacks=[count], verbose=0, shuffle=False)
    steps = [i for i, one in enumerate(reads) if one == "step"]
    assert "read" not in reads[steps[20] : steps[32]] and "read" in reads[steps[32] : steps[33]]
    assert traces.count(True) == 1 and not watch.findings


def test_a_training_function_can_be_saved_after_its_watch(watch, tmp_path):
    class Trainer(tf.Module):
        def __init__(self):
            self.model, self.optimizer = dense(3, "softmax")(), keras.optimizers.SGD()
            self.optimizer.build(self.model.trainable_weights)

        @tf.function
        def step(self, x, y):
            with tf.GradientTape() as tape:
                loss = losses.CategoricalCrossentropy()(y, self.model(x))
            weights = self.model.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

    trainer = Trainer()
    with watch(trainer.model, trainer.optimizer):
        trainer.step(ROWS, ONE_HOT)
    tf.saved_model.save(trainer, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).step(ROWS, ONE_HOT) == trainer.step(ROWS, ONE_HOT)


def test_the_callback_lists_ignores_and_raises():
    def fit(callback, activation=None, labels=LABELS):
        nothing = contextlib.nullcontext
        train(dense(3, activation), SPARSE, ROWS, labels, nothing, GRAPH, callbacks=[callback])
        return [one.check for one in callback.findings]

    with pytest.warns(tc.ContractWarning, match="wants probabilities"):
        assert fit(pickle.loads(pickle.dumps(Watch()))) == ["logits"]
    assert fit(Watch(ignore="Logits")) == []
    with pytest.raises(tc.ContractError, match="wants probabilities"):
        fit(Watch(strict=True))
    with pytest.raises(tf.errors.InvalidArgumentError):
        fit(callback := Watch(), "softmax", LABELS + 1)
    assert [one.check for one in callback.findings] == ["labels"]
    with pytest.raises(ValueError, match="no check named 'logit'"):
        Watch(ignore="logit")


ON_PYTORCH = """
    import contextlib, warnings
    import tensor_contracts as tc
    from tests.training.keras_faults import FAULTS

    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tc.UncheckedWarning)
    del FAULTS["signs_as_binary_targets"]  # which PyTorch itself refuses
    for name, (check, program) in FAULTS.items():
        for bug in (True, False):
            watches = []
            losses = program(bug, lambda model: watches.append(tc.watch(model)) or watches[0])
            found = [one.check for one in watches[0].findings]
            if found[:1] != ([check] if bug else []):
                print(name, bug, found)
    assert losses == program(False, contextlib.nullcontext)
    print("passed")
"""


def test_on_the_pytorch_backend(request):
    done = python(ON_PYTORCH, cwd=request.config.rootpath, KERAS_BACKEND="torch")
    assert done.stdout.strip() == "passed"


def test_of_several_heads_the_one_without_its_sigmoid_is_named(watch):
    given = keras.Input((4,))
    heads = {"a": layers.Dense(1, "sigmoid", name="a"), "b": layers.Dense(1, name="b")}
    model = keras.Model(given, {name: head(given * 9) for name, head in heads.items()})
    model.compile("sgd", dict.fromkeys(heads, "binary_crossentropy"), **GRAPH)
    with watch(model):
        model.fit(ROWS, dict.fromkeys(heads, BITS), verbose=0)
    assert ["by the layer b." in one.message for one in watch.findings] == [True]


def test_a_step_that_was_traced_before_a_layer_was_unfrozen_is_kept(watch):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, trainable=False), layers.Dense(3)])
    model.compile("adam", "mse", **GRAPH)
    model.fit(ROWS, ONE_HOT, verbose=0)
    model.layers[0].trainable, before = True, model.layers[0].get_weights()[0]
    with pytest.warns(tc.UncheckedWarning) as seen, watch(model):
        model.fit(ROWS, ONE_HOT, verbose=0)
    assert "Call compile() again" in str(seen[0].message)
    assert np.array_equal(before, model.layers[0].get_weights()[0])
