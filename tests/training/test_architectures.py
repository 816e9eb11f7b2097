"""`watch` raises no false alarm on models that we did not write, and changes no loss by a bit."""

import contextlib

import keras
import numpy as np
import pytest
import torch
import transformers as hf

import tensor_contracts as tc
from tensor_contracts.integrations.keras import Watch
from tests.expect import violation

WORDS, BATCH, STEPS = 50, 3, 3
STACK = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TOKENS = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
BOTH_STACKS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}


def words(length=7):
    return torch.randint(3, WORDS, (BATCH, length))


def text():
    """The first sample is padded, and its padding is masked and ignored."""
    tokens, mask = words(), torch.ones(BATCH, 7, dtype=torch.int64)
    mask[0, 5:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}


def translation():
    return {**text(), "labels": words(4)}


def pictures():
    return {"pixel_values": torch.rand(BATCH, 3, 32, 32), "labels": torch.randint(2, (BATCH,))}


def waveforms():
    return {"input_values": torch.randn(BATCH, 400), "labels": words(4)}


def spectrograms():
    return {"input_features": torch.randn(BATCH, 8, 20), "labels": words(4)}


def choices():
    """The model folds the choices into the batch, and back."""
    return {"input_ids": torch.randint(3, WORDS, (BATCH, 4, 7)), "labels": torch.arange(BATCH)}


TRANSFORMERS = {
    "GPT2LMHeadModel": (text, {**TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "LlamaForCausalLM": (text, {**TOKENS, **STACK, "num_key_value_heads": 1}),
    "MixtralForCausalLM": (
        text,
        {**TOKENS, **STACK, "num_key_value_heads": 1, "num_local_experts": 3},
    ),
    "BertForMaskedLM": (text, {**TOKENS, **STACK}),
    "BertForMultipleChoice": (choices, {**TOKENS, **STACK}),
    "T5ForConditionalGeneration": (
        translation,
        {**TOKENS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0},
    ),
    "BartForConditionalGeneration": (translation, {**TOKENS, **BOTH_STACKS, "d_model": 16}),
    "ViTForImageClassification": (pictures, {**STACK, "image_size": 32, "patch_size": 8}),
    "SwinForImageClassification": (
        pictures,
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    ),
    "ResNetForImageClassification": (
        pictures,
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
    "Wav2Vec2ForCTC": (
        waveforms,
        {**TOKENS, **STACK, "conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [8, 3]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0},
    ),
    "WhisperForConditionalGeneration": (
        spectrograms,
        {**TOKENS, **BOTH_STACKS, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 10}
        | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
}


def transformer(name):
    hf.set_seed(0)
    kind = getattr(hf, name)
    return kind(kind.config_class(**TRANSFORMERS[name][1])).train()


def losses_of(name, context, half=None, accumulated=1, frozen=False, checkpointed=False):
    """The losses, and the scale that the gradient scaler ends with."""
    model = transformer(name)
    if frozen:
        for parameter in list(model.parameters())[:6]:
            parameter.requires_grad_(False)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", 2.0**24, 2.0, 2.0**-8, enabled=half is torch.float16)
    losses = []
    with context(model, optimizer):
        for _ in range(STEPS + 2 * scaler.is_enabled()):
            for _ in range(accumulated):
                with torch.autocast("cpu", half, enabled=half is not None):
                    loss = model(**TRANSFORMERS[name][0]()).loss
                scaler.scale(loss).backward()
                losses.append(loss.item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        with torch.no_grad():
            losses.append(model.eval()(**TRANSFORMERS[name][0]()).loss.item())
    assert np.isfinite(losses).all() and optimizer.state
    return losses, scaler.get_scale()


def unwatched(*_):
    return contextlib.nullcontext()


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"half": torch.bfloat16, "accumulated": 2, "frozen": True}],
    ids=["plain", "autocast-accumulated-frozen"],
)
def test_transformers(name, options):
    assert losses_of(name, tc.watch, **options) == losses_of(name, unwatched, **options)


@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "BertForMaskedLM", "BartForConditionalGeneration"]
)
def test_tied_weights_with_checkpoints_and_a_scaler_that_overflows(name):
    model = transformer(name)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    options = {"half": torch.float16, "checkpointed": True}
    losses, scale = losses_of(name, tc.watch, **options)
    assert (losses, scale) == losses_of(name, unwatched, **options)
    assert scale < 2.0**24


def test_generating_with_beams_and_a_cache():
    model = transformer("GPT2LMHeadModel").eval()
    prompt = {"input_ids": words(), "max_new_tokens": 4, "num_beams": 2}
    with tc.watch(model):
        watched = model.generate(**prompt)
    assert torch.equal(watched, model.generate(**prompt))


def test_the_same_watch_is_awake_in_such_a_model():
    model = transformer("LlamaForCausalLM")
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with violation("model.layers.1.mlp.up_proj", "value"), tc.watch(model):
        model(**text())


APPLICATIONS = {
    "MobileNet": {"alpha": 0.25},
    "MobileNetV3Small": {"alpha": 0.25},
    "ConvNeXtTiny": {},
}


@pytest.mark.parametrize("name", APPLICATIONS)
def test_keras_applications(name):
    random = np.random.default_rng(0)
    images, labels = random.random((12, 32, 32, 3), "f"), random.integers(4, size=12)

    def history(*callbacks):
        keras.utils.set_random_seed(0)
        make = getattr(keras.applications, name)
        model = make(weights=None, input_shape=(32, 32, 3), classes=4, **APPLICATIONS[name])
        for layer in model.layers[: len(model.layers) // 2]:
            layer.trainable = False
        model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
        data = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
        return model.fit(images, labels, callbacks=list(callbacks), **data).history["loss"]

    assert history(Watch()) == history()
