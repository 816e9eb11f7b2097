"""Contracts that are inferred for the transformer layers of KerasHub: `make keras-project`.

`python -m tests.infer.keras_project FOLDER` takes a folder that holds the wheel of keras-hub.
"""

import collections
import os
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tensor_contracts.integrations.cli import main
from tests.infer import outside_code
from tests.infer.outside_code import CONFIGURATIONS
from tests.infer.test_outside_code import ROOT, lint

LAYERS = "keras_hub.src.layers.modeling"


def translator(length, width, heads, depth):
    """An encoder and a decoder, whose lengths the graph does not know."""

    def made(module, name, *args):
        return getattr(__import__(f"{LAYERS}.{module}", fromlist=[name]), name)(*args)

    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    sizes = (50, 2 * length + 4, width)
    encoded = made("token_and_position_embedding", "TokenAndPositionEmbedding", *sizes)(source)
    encoded = made("f_net_encoder", "FNetEncoder", 2 * width)(encoded)
    x = keras.layers.Embedding(50, width)(target)
    x = x + made("sine_position_encoding", "SinePositionEncoding")(x)
    for _ in range(depth):
        encoder = made("transformer_encoder", "TransformerEncoder", 2 * width, heads)
        encoded = encoder(encoded, padding_mask=source > 0)
        decoder = made("transformer_decoder", "TransformerDecoder", 2 * width, heads)
        x = decoder(x, encoded, decoder_padding_mask=target > 0, encoder_padding_mask=source > 0)
    x = made("rms_normalization", "RMSNormalization", width)(x)
    return keras.Model([source, target], keras.layers.Dense(50)(x))


def run(configuration, eagerly=False):
    batch, length, width, heads, depth, dtype = CONFIGURATIONS[configuration].values()
    keras.config.set_dtype_policy("mixed_bfloat16" if dtype == "bfloat16" else "float32")
    model = translator(length, width, heads, depth)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    other = length if configuration == "eights" else length + 3
    source, target = (np.random.randint(1, 50, (2 * batch + 1, n)) for n in (other, length))
    if eagerly:
        return lambda: model([source[:batch], target[:batch]])
    return model.fit([source, target], target, batch_size=batch, verbose=0)


def try_out(folder):
    with zipfile.ZipFile(next(folder.glob("keras_hub*.whl"))) as wheel:
        wheel.extractall(folder)
    (folder / "keras_hub/__init__.py").write_text("")  # which would import every model
    layers = folder.joinpath(*LAYERS.split("."))
    for file in layers.glob("*.py"):  # the pinned Keras has moved two private functions
        moved = file.read_text("utf-8").replace(
            "src.backend import", "src.backend.common.masking import"
        )
        file.write_text(moved, "utf-8")
    findings = lint(layers)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(folder)])
    sys.path.insert(0, str(folder))
    assert main(["infer", LAYERS, "--write", "--", "-m", __spec__.name, "--run", "eights"]) == 0
    print("ruff finds anew:", collections.Counter(lint(layers)) - collections.Counter(findings))
    for configuration in reversed(CONFIGURATIONS):
        run(configuration)
    calls = outside_code.calls_of_contracts(run("usual", eagerly=True))
    faults = list(outside_code.seeded_faults(calls, tf.is_tensor, np.asarray, tf.constant))
    missed = [(kind, where) for kind, where, is_caught in faults if not is_caught]
    print(
        f"No false alarm. {len(calls)} contracts catch {len(faults) - len(missed)} of {len(faults)}"
    )
    print(*missed, sep="\n")
    return len(missed) > len(faults) / 10


if __name__ == "__main__":
    if sys.argv[1] == "--run":
        run(sys.argv[2])
    else:
        sys.exit(try_out(Path(sys.argv[1]).resolve()))
