"""`watch` on Keras's JAX backend, which needs a process of its own."""

from tests.expect import python

PROGRAM = """
    import warnings
    import keras, numpy as np, pytest
    from keras import layers, ops
    import tensor_contracts as tc
    from tensor_contracts.integrations.keras import Watch

    warnings.simplefilter("error", tc.UncheckedWarning)
    warnings.simplefilter("error", tc.ContractWarning)
    X, Y = np.random.default_rng(0).random((8, 2), "f") + 1, np.ones((8, 2), "f")
    LATE_ZEROS = np.where(np.arange(8)[:, None] < 4, X, 0)

    def network(**options):
        dense = layers.Dense(2, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input([2]), dense, layers.Lambda(ops.sqrt)])
        model.compile("adam", options.pop("loss", "mse"), **options)
        return model

    def fit(model, x=X, y=Y, **options):
        return model.fit(x, y, batch_size=2, shuffle=False, verbose=0, **options).history

    def weights(model):
        return [one.numpy().tobytes() for one in model.weights + model.optimizer.variables]

    print("a valid run is unchanged, and a metric may be NaN")
    nothing = lambda y, guess: ops.sum(guess, -1) * np.nan
    plain, watched = network(metrics=[nothing]), network(metrics=[nothing])
    expected = fit(plain, validation_data=(X, Y))["val_loss"]
    with tc.watch(watched, batch=False):
        assert fit(watched, validation_data=(X, Y))["val_loss"] == expected
    assert weights(watched) == weights(plain)

    print("a NaN is named, and the model keeps its weights")
    with pytest.raises(tc.ContractError, match="(?s)step 7.*backward pass, by sqrt"):
        fit(watched, LATE_ZEROS, callbacks=[Watch(batch=False)])
    fit(plain, X[:4], Y[:4])
    assert weights(watched) == weights(plain)
    loops = [lambda: watched.evaluate(-X, Y, 2, 0), lambda: watched.predict(-X, verbose=0)]
    for loop in [lambda: fit(watched, -X), *loops]:
        with pytest.raises(tc.ContractError, match="forward pass, by sqrt"):
            with tc.watch(watched, batch=False):
                loop()
        assert weights(watched) == weights(plain)
    assert np.isnan(watched.predict(-X, verbose=0)).all()

    print("a deferred clause, in several steps at once")
    loss = tc.contract("float[b 2] in [0, 1]")(lambda y, guess: ops.square(y - guess))
    model = network(loss=loss, steps_per_execution=2)
    with pytest.raises(tc.ContractError, match="(?s)it has 2 at.*at step 1"):
        fit(model, y=2 * Y, callbacks=[Watch(batch=False, defer=True)])
    assert (model.get_weights()[0] == 1).all()

    print("an index, also where the state is really donated")
    table = keras.Sequential([keras.Input([], dtype="int32"), layers.Embedding(7, 2)])
    table.compile("sgd", "mse")
    with pytest.raises(tc.ContractError, match="index 7"):
        fit(table, np.arange(8), callbacks=[Watch(batch=False, finite=False, strict=True)])
    assert table.get_weights()[0].shape == (7, 2)

    print("what is not checked is said")
    with pytest.warns(tc.UncheckedWarning, match="outside fit"), tc.watch(plain, batch=False):
        plain(X)
    plain.compile("sgd", "mse", jit_compile=False)
    with pytest.warns(tc.UncheckedWarning, match="under jax.jit"), tc.watch(plain, batch=False):
        plain.make_train_function()
"""


def test_steps_of_keras_on_jax_are_watched():
    python(PROGRAM, KERAS_BACKEND="jax")
