"""`watch` raises no false alarm on models that we did not write, and changes no loss by a bit.

These are a few of those that `make architectures` runs.
"""

import pytest
import torch

import tensor_contracts as tc
from tensor_contracts.integrations.keras import Watch
from tests.expect import violation
from tests.training.architectures import (
    assert_transformer_is_left_alone,
    run_application,
    run_transformer,
    text,
    transformer,
    unwatched,
    words,
)

A_DOZEN = [
    "GPT2LMHeadModel",
    "LlamaForCausalLM",
    "MixtralForCausalLM",
    "BertForMaskedLM",
    "BertForMultipleChoice",
    "T5ForConditionalGeneration",
    "BartForConditionalGeneration",
    "ViTForImageClassification",
    "SwinForImageClassification",
    "ResNetForImageClassification",
    "Wav2Vec2ForCTC",
    "WhisperForConditionalGeneration",
]


@pytest.mark.parametrize("name", A_DOZEN)
@pytest.mark.parametrize(
    "options",
    [{}, {"half": torch.bfloat16, "accumulated": 2, "frozen": True}],
    ids=["plain", "autocast-accumulated-frozen"],
)
def test_transformers(name, options):
    assert_transformer_is_left_alone(name, **options)


@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "BertForMaskedLM", "BartForConditionalGeneration"]
)
def test_tied_weights_with_checkpoints_and_a_scaler_that_overflows(name):
    model = transformer(name)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    options = {"half": torch.float16, "checkpointed": True}
    watched = _, scale, _ = run_transformer(name, tc.watch, **options)
    assert watched == run_transformer(name, unwatched, **options)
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


@pytest.mark.parametrize("name", ["MobileNet", "MobileNetV3Small", "VGG16"])
def test_keras_applications_with_half_their_layers_frozen(name):
    assert run_application(name, [Watch()], frozen=True) == run_application(name, frozen=True)
