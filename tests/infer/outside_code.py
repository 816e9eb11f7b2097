"""Code that others wrote, programs that use it, and faults to seed into its calls.

`python -m tests.infer.outside_code MODEL CONFIGURATION` runs one of the programs. The copies of
the models' files must be importable, as `copied.gpt2` and so on.
"""

import importlib
import importlib.util
import inspect
import itertools
import re
import sys
from pathlib import Path

import numpy as np
import torch

import tensor_contracts as tc
from tensor_contracts.enforce.wrapper import own_contract

CONFIGURATIONS = {
    "eights": {"batch": 8, "length": 8, "width": 8, "heads": 8, "depth": 2, "dtype": "float32"},
    "usual": {"batch": 2, "length": 7, "width": 32, "heads": 4, "depth": 2, "dtype": "float32"},
    "wide": {"batch": 3, "length": 5, "width": 48, "heads": 2, "depth": 3, "dtype": "float64"},
    "single": {"batch": 1, "length": 11, "width": 24, "heads": 3, "depth": 1, "dtype": "bfloat16"},
}


def copy_models(folder):
    """The files of the installed transformers, as a package `copied` in `folder`."""
    home = Path(importlib.util.find_spec("transformers").origin).parent / "models"
    package = folder / "copied"
    package.mkdir()
    (package / "__init__.py").touch()
    for name in PROGRAMS:
        text = (home / name / f"modeling_{name}.py").read_text("utf-8")
        text = re.sub(r"from \.\.\.( ?)", lambda x: "from transformers" + (x[1] or "."), text)
        text = text.replace("from .", f"from transformers.models.{name}.")
        (package / f"{name}.py").write_text(text, "utf-8")
    return package


def _tokens(batch, length):
    ids = torch.randint(3, 50, (batch, length))
    mask = torch.ones_like(ids)
    mask[-1, :2] = 0
    return ids, mask


def gpt2(module, batch, length, width, heads, depth, dtype):
    sizes = {"n_embd": width, "n_head": heads, "n_layer": depth, "n_positions": 4 * length}
    ids, mask = _tokens(batch, length)
    for attention in ("sdpa", "eager"):
        config = module.GPT2Config(
            vocab_size=50, bos_token_id=1, eos_token_id=2, attn_implementation=attention, **sizes
        )
        model = module.GPT2LMHeadModel(config).to(getattr(torch, dtype))
        model(ids, attention_mask=mask, labels=ids).loss.backward()
        model.eval().generate(ids, attention_mask=mask, max_new_tokens=3, pad_token_id=0)


def bert(module, batch, length, width, heads, depth, dtype):
    config = module.BertConfig(
        vocab_size=50,
        hidden_size=width,
        num_attention_heads=heads,
        num_hidden_layers=depth,
        intermediate_size=width + length if width != length else width,
        max_position_embeddings=2 * length,
        num_labels=heads + 1,
        attn_implementation="eager",
    )
    ids, mask = _tokens(batch, length)
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    for cls, labels in (
        (module.BertForMaskedLM, ids),
        (module.BertForSequenceClassification, torch.zeros(batch, dtype=torch.long)),
    ):
        cls(config).to(getattr(torch, dtype))(**given, labels=labels).loss.backward()


def vit(module, batch, length, width, heads, depth, dtype):
    size = (2 * length, 2 * (length if batch % 2 == 0 else length + 1))
    config = module.ViTConfig(
        image_size=size,
        patch_size=2,
        num_channels=3 if batch % 2 == 0 else 2,
        hidden_size=width,
        num_attention_heads=heads,
        num_hidden_layers=depth,
        intermediate_size=2 * width,
        num_labels=heads + 1,
        attn_implementation="eager",
    )
    model = module.ViTForImageClassification(config).to(getattr(torch, dtype))
    pixels = torch.rand(batch, config.num_channels, *size, dtype=model.dtype)
    model(pixels, labels=torch.zeros(batch, dtype=torch.long)).loss.backward()


PROGRAMS = {"gpt2": gpt2, "bert": bert, "vit": vit}


def run(name, configuration):
    torch.manual_seed(0)
    PROGRAMS[name](importlib.import_module(f"copied.{name}"), **CONFIGURATIONS[configuration])


def calls_of_contracts(program):
    """The first call that `program` makes of each contracted function, as its bound arguments."""
    wrappers, calls = {}, {}

    def look(frame, event, _):
        contract = frame.f_locals.get("_tc") if event == "call" else None
        wrapper = getattr(contract, "wrapper", None)
        if wrapper is not None and own_contract(wrapper) and wrapper not in wrappers:
            wrappers[wrapper] = signature = inspect.signature(wrapper)
            values = {name: frame.f_locals[name] for name in signature.parameters}
            calls[wrapper] = inspect.BoundArguments(signature, values)

    sys.setprofile(look)
    try:
        program()
    finally:
        sys.setprofile(None)
    return calls


def _spoiled(array, others):
    """Each way to get `array` wrong. `others` are the first sizes of the call's other tensors."""
    yield "an axis added", array[..., None]
    yield "an axis added", array[None]
    if array.ndim:
        yield "an axis dropped", array[..., 0]
        yield "an axis dropped", array[0]
    for a, b in itertools.pairwise(range(array.ndim)):
        # A lone tensor with its batch and its length swapped is just another valid input.
        if array.shape[a] != array.shape[b] and (others or b == array.ndim - 1 > 1):
            yield "axes swapped", array.swapaxes(a, b)
    if array.ndim and array.shape[0] > 1 and array.shape[0] in others:
        yield "a batch of one", array[:1]
    yield (
        "another kind of dtype",
        np.ones_like(array, "int64" if array.dtype.kind == "f" else "float32"),
    )


def seeded_faults(calls, is_tensor, to_array, to_tensor):
    """For each fault in each argument: its kind, where it is, and whether a contract caught it."""
    for function, bound in calls.items():
        arrays = {x: to_array(value) for x, value in bound.arguments.items() if is_tensor(value)}
        for name, array in arrays.items():
            others = [one.shape[0] for x, one in arrays.items() if x != name and one.ndim]
            for kind, wrong in _spoiled(array, others):
                values = {**bound.arguments, name: to_tensor(np.ascontiguousarray(wrong))}
                call = inspect.BoundArguments(bound.signature, values)
                try:
                    function(*call.args, **call.kwargs)
                except Exception as error:
                    is_caught = isinstance(error, tc.ContractError)
                else:
                    is_caught = False
                yield kind, f"{function.__qualname__}({name})", is_caught


if __name__ == "__main__":
    for model in sys.argv[1].split(","):
        run(model, sys.argv[2])
