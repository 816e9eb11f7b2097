"""Under `watch`, a value clause holds in every TensorFlow graph, and fails as an eager one does."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor_contracts as tc
from tensor_contracts.backends.tensorflow.watch_clauses import ClauseLedger
from tensor_contracts.integrations.keras import Watch

ROWS = np.random.default_rng(0).random((12, 4), np.float32)
LABELS = np.arange(12) % 3
FROM_ONE_IN_STEP_3 = np.where(np.arange(12) < 8, LABELS, LABELS + 1)
IN_BOTH = pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])


def classifier(*first, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *first, keras.layers.Dense(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    contract = tc.contract(y_true="real[b] in [0, c)", y_pred="float[b c] finite")
    model.compile("sgd", contract(loss), **options)
    return model


def fit(model, rows, labels, **options):
    callbacks = [Watch(**options)]
    return model.fit(rows, labels, 4, shuffle=False, verbose=0, callbacks=callbacks).history


def failure_of(function, *args, **kwargs):
    with pytest.raises(tc.ContractError) as caught:
        function(*args, **kwargs)
    return caught.value


def same_weights(one, other):
    return all(map(np.array_equal, one.get_weights(), other.get_weights()))


@IN_BOTH
@pytest.mark.parametrize("options", [{}, {"finite": False}], ids=["finite", "without"])
def test_fit_stops_before_the_update_with_the_eager_report(xla, options):
    eager = failure_of(fit, classifier(run_eagerly=True), ROWS, FROM_ONE_IN_STEP_3)
    model, two_steps = classifier(jit_compile=xla), classifier(jit_compile=xla)
    error = failure_of(fit, model, ROWS, FROM_ONE_IN_STEP_3, **options)
    assert str(error).split() == str(eager).replace("@cpu", "").split()
    assert "at step 3" in str(error) and error.violations == eager.violations
    fit(two_steps, ROWS[:8], LABELS[:8])
    assert same_weights(model, two_steps)


def test_several_steps_in_one_execution_stop_at_the_one_at_fault():
    model = classifier(jit_compile=True, steps_per_execution=2)
    labels = np.where(np.arange(12) == 1, 5, LABELS)
    assert "at step 1" in str(failure_of(fit, model, ROWS, labels, finite=False))
    assert same_weights(model, classifier())


@IN_BOTH
def test_a_layer_is_named_with_a_hint_and_its_real_batch(xla):
    layer = tc.contract("float[b 4] in [0, 1]")(keras.layers.Dense(4, name="stem"))
    text = str(failure_of(fit, classifier(layer, jit_compile=xla), ROWS[:10] * 255, LABELS[:10]))
    assert "This was in stem (Dense), at step 1." in text and "divide by 255" in text
    assert "float32[4 4]" in text and "b = 4" in text


def test_a_device_that_takes_no_branch_gives_the_same_report(monkeypatch):
    def report():
        return str(failure_of(fit, classifier(jit_compile=True), ROWS, FROM_ONE_IN_STEP_3))

    with_branches = report()
    monkeypatch.setattr(ClauseLedger, "branches_are_free", False)
    assert report() == with_branches


def test_evaluate_and_predict_are_checked_under_xla():
    layer = tc.contract("float[b 4] in [0, 1]")(keras.layers.Dense(4))
    model = classifier(layer, jit_compile=True)
    error = failure_of(model.evaluate, ROWS, LABELS + 1, verbose=0, callbacks=[Watch()])
    assert "y_true breaks" in str(error)
    assert "inputs breaks" in str(
        failure_of(model.predict, ROWS - 1, verbose=0, callbacks=[Watch()])
    )


def test_a_valid_fit_under_xla_is_the_same_and_is_traced_once():
    traces = []
    count = keras.layers.Lambda(lambda x: traces.append(1) or x, output_shape=(4,))
    watched, plain = classifier(count, jit_compile=True), classifier(count, jit_compile=True)
    plain.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), jit_compile=True)
    history = fit(watched, ROWS, LABELS)
    watched_traces, traces[:] = len(traces), []
    assert history == plain.fit(ROWS, LABELS, 4, shuffle=False, verbose=0).history
    assert same_weights(watched, plain) and watched_traces == len(traces)


def test_without_a_watch_the_warning_says_to_add_one():
    with pytest.warns(tc.UncheckedWarning, match="Add tc.watch"):
        classifier(jit_compile=True).fit(ROWS, LABELS, verbose=0)


class Trainer(tf.Module):
    """A loop of the user's own. The clause on the result is behind no gradient."""

    def __init__(self, xla):
        self.model, self.optimizer = classifier(), keras.optimizers.SGD()
        self.optimizer.build(self.model.trainable_weights)
        signature = [tf.TensorSpec([None, 4]), tf.TensorSpec([None])]
        self.step = tf.function(self._step, signature, jit_compile=xla)

    def _step(self, x, weights):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.model(x, training=True) ** 2)
        tc.check(weights, "float[b] sums to 1 over -1", name="weights")
        tc.check(x, "float[b 4] in [0, 1]", name="x")
        variables = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, variables), variables)
        return loss


GOOD, BAD = np.full(4, 0.25, "f"), np.full(4, 0.5, "f")


@IN_BOTH
def test_a_step_of_the_users_own_raises_at_its_call_and_can_go_on(xla):
    trainer = Trainer(xla)
    with tc.watch(trainer.model, trainer.optimizer, finite=not xla):
        trainer.step(ROWS[:4], GOOD)
        before = trainer.model.get_weights()
        text = str(failure_of(trainer.step, ROWS[:4], BAD))
        assert "it has a sum of 2" in text and "at step 2" in text
        assert all(map(np.array_equal, before, trainer.model.get_weights()))
        trainer.step(ROWS[:4], GOOD)
    assert int(trainer.optimizer.iterations) == 2


def test_the_update_waits_also_inside_the_watch_of_a_second_network():
    trainer = Trainer(xla=True)
    with tc.watch(trainer.model, trainer.optimizer, finite=False), tc.watch(classifier()):
        assert "weights breaks" in str(failure_of(trainer.step, ROWS[:4], BAD))
    assert same_weights(trainer.model, classifier())


def test_a_function_that_xla_compiled_in_a_watch_is_checked_after_it_and_saves(tmp_path):
    trainer = Trainer(xla=True)
    with tc.watch(trainer.model, trainer.optimizer, finite=False):
        traced = trainer.step.get_concrete_function()
    assert "weights breaks" in str(failure_of(trainer.step, ROWS[:4], BAD))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Contract violated inside XLA"):
        tf.function(lambda: trainer.step(ROWS[:4], BAD), autograph=False)()
    with contextlib.suppress(tc.ContractError):  # that failure is still unread
        trainer.step(ROWS[:4], GOOD)
    saved = tf.Module()
    saved.step, saved.owned = (
        traced,
        [x.value for x in (*trainer.model.variables, *trainer.optimizer.variables)],
    )
    tf.saved_model.save(saved, str(tmp_path))
    loaded, batch = tf.saved_model.load(str(tmp_path)), map(tf.constant, (ROWS[:4], GOOD))
    assert loaded.step(*batch) == trainer.step(ROWS[:4], GOOD)


def test_the_mode_warn_tells_of_each_clause_once_under_xla_and_updates():
    trainer = Trainer(xla=True)
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning) as seen:
        with tc.watch(trainer.model, trainer.optimizer, finite=False):
            for _ in range(4):
                trainer.step(ROWS[:4] + 1, BAD)
    assert [str(one.message).split("\n")[1].split()[0] for one in seen] == ["weights", "x"]
    assert int(trainer.optimizer.iterations) == 4


def test_a_choice_of_clauses_holds_under_xla():
    model = classifier()
    either = tc.contract("float[b] in [0, 1] | float[b] in [5, 6]")(lambda x: x * 2)
    function = tf.function(either, jit_compile=True, autograph=False)
    with tc.watch(model):
        assert function(tf.constant([5.5])) == 11
        assert "matches none of" in str(failure_of(function, tf.constant([3.0])))


def test_a_datasets_failure_keeps_its_position_and_gets_no_report_of_a_step():
    samples = tf.data.Dataset.from_tensor_slices((ROWS, FROM_ONE_IN_STEP_3))
    data = tc.dataset(("float[4]", "int[] in [0, 3)"))(samples).batch(4)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[8\].*The first is\] \[3\]"):
        classifier(jit_compile=False).fit(data, verbose=0, shuffle=False, callbacks=[Watch()])
