"""`make architectures`: no false finding and no changed loss, on many models that others wrote.

The suite does not collect this file, which takes long and downloads a model. As in the suite, a
`ContractWarning` or an `UncheckedWarning` fails a test.
"""

import peft
import pytest
import tensorflow as tf
import transformers as hf

from tensor_contracts.integrations import keras, transformers
from tests.training import architectures

PRETRAINED = "distilbert/distilgpt2"


@pytest.mark.parametrize("name", architectures.TRANSFORMERS)
def test_transformers(name):
    architectures.assert_transformer_is_left_alone(name)


@pytest.fixture
def arithmetic_as_written():
    """TensorFlow may reorder a product in only one of two graphs, which changes an update's last
    bit. Batch norm over four samples makes much of that."""
    before = tf.config.optimizer.get_experimental_options().get("arithmetic_optimization", True)
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    yield
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": before})


@pytest.mark.parametrize("name", architectures.APPLICATIONS)
def test_keras_applications(name, arithmetic_as_written):
    watched = architectures.run_application(name, [keras.Watch()])
    assert watched == architectures.run_application(name)


def fine_tune(folder, callbacks):
    """The losses of six steps with LoRA, of two batches each, and of the evaluations between."""
    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(PRETRAINED)
    tokenizer.pad_token = tokenizer.eos_token
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(PRETRAINED), lora)
    texts = [f"Count from {n}: {', '.join(map(str, range(n, n + n % 3 + 2)))}." for n in range(28)]
    samples = [tokenizer(text) for text in texts]
    arguments = hf.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        warmup_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = hf.Trainer(model, arguments, collate, samples[:24], samples[24:], callbacks=callbacks)
    trainer.train()
    logs = trainer.state.log_history
    return [log[key] for log in logs for key in ("loss", "eval_loss") if key in log]


def test_a_pretrained_model_under_trainer_with_lora_and_accumulation(tmp_path):
    watch = transformers.Watch()
    losses = fine_tune(tmp_path, [watch])
    assert len(losses) == 8 and losses == fine_tune(tmp_path, [])
    assert watch.findings == []
