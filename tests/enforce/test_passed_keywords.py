"""A contract names a keyword that arrives through `**kwargs`."""

import pickle

import numpy as np
import pytest
from torch import nn

import tensor_contracts as tc
from tensor_contracts.enforce.match.matcher import Matcher
from tests.enforce.test_predicates import IN_EACH_KIND_OF_RUN
from tests.expect import violation


def generate(inputs=None, mask=None, **kwargs):
    return kwargs.get("input_ids", inputs)


@IN_EACH_KIND_OF_RUN
def test_it_is_checked_with_the_rest_of_the_call(run, tensor):
    checked = tc.contract(mask="[b t]", input_ids="[b t]")(generate)

    def call(mask, ids):
        return checked(mask=mask, input_ids=ids, do_sample=True)

    run(call, tensor(2, 3), tensor(2, 3))
    with violation("input_ids", "shape"):
        run(call, tensor(2, 3), tensor(2, 4))


@IN_EACH_KIND_OF_RUN
def test_one_that_is_absent_or_none_is_not_checked(run, tensor):
    checked = tc.contract(
        inputs=..., input_ids="int[b t]", require=lambda input_ids: input_ids.ndim == 5
    )(generate)
    run(lambda x: checked(x), tensor(2))
    run(lambda x: checked(x, input_ids=None) or x, tensor(2))


@IN_EACH_KIND_OF_RUN
def test_a_spec_reads_it_and_a_function_takes_it(run, tensor):
    def few(beams, limit=4):
        return beams <= limit

    checked = tc.contract(inputs="[{beams} t]", require=few)(generate)
    run(lambda x: checked(x, beams=3), tensor(3, 2))
    run(lambda x: checked(x, beams=5, limit=5), tensor(5, 2))
    with violation("inputs", "shape"):
        run(lambda x: checked(x, beams=3), tensor(4, 2))
    with violation("", "require", "few"):
        run(lambda x: checked(x, beams=5), tensor(5, 2))


@pytest.mark.parametrize("wrapped", [False, True])
def test_warm_calls_pass_without_the_matcher_and_still_fail(wrapped, monkeypatch):
    function = tc.contract(mask="[b]")(generate) if wrapped else generate
    checked = tc.contract(input_ids="int[b t]", kwargs="float[b]")(function)
    calls = [{"input_ids": np.ones((2, 3), int), "weights": np.ones(2)}, {}]
    for call in calls:
        checked(**call)
    with violation("input_ids", "dtype"):
        checked(input_ids=np.ones((2, 3)))
    with violation("", "shape", "kwargs['weights']"):
        checked(input_ids=np.ones((2, 3), int), weights=np.ones(3))
    with tc.configure(mode="off"):
        checked(input_ids=np.ones(2)), checked(input_ids=np.ones(2))
    monkeypatch.setattr(Matcher, "run", None)
    for call in calls:
        checked(**call)


class Encoder(nn.Module):
    def forward(self, **inputs):
        return inputs["pixels"].sum(1)


def test_an_instance_keeps_it_through_a_pickle_and_verify_passes_it():
    encoder = tc.contract(pixels="float[b d]", returns="float[b]")(Encoder())
    with violation("pixels", "rank"):
        pickle.loads(pickle.dumps(encoder))(pixels=np.ones(2))
    with pytest.raises(tc.ContractError, match="without pixels|KeyError"):
        tc.verify(tc.contract(pixels="float[b d]", scale="float[]")(Encoder()))
    assert tc.verify(encoder).tried


@pytest.mark.parametrize("name", ["maks", "masks", "Mask", "input", "retuns", "requires"])
def test_a_slip_of_a_parameter_or_option_is_still_refused(name):
    with pytest.raises(tc.SpecError, match="Did you mean"):
        tc.contract(**{name: "[b]"})(generate)


@pytest.mark.parametrize("spec", ["[{maks}]", "[b] @cdua", "[{self.width}]"])
def test_a_misspelt_read_is_still_refused(spec):
    with pytest.raises(tc.SpecError):
        tc.contract(inputs=spec)(generate)


def test_names_that_are_near_on_purpose_are_taken():
    def step(x, x_min, image1, mask, label, **kwargs):
        return kwargs.get("labels")

    tc.contract(y="[b]", y_min="[b]", image2="[b]", labels="[b]", mask=..., masks="[b]")(step)


def test_a_slip_of_a_keyword_that_the_call_passes_is_said():
    checked = tc.contract(input_idz="int[b t]")(generate)
    with pytest.warns(tc.UncheckedWarning, match="input_idz: the call passes input_ids"):
        checked(input_ids=np.ones(2))


def test_values_that_have_no_names_in_args_are_said():
    checked = tc.contract(x="[b]")(lambda *args, **kwargs: None)
    checked(x=np.ones(2))
    with pytest.warns(tc.UncheckedWarning, match=r"through \*args"):
        checked(np.ones(2))


def test_a_parameter_that_takes_its_place_is_said_unless_it_has_a_spec():
    ids = np.ones((2, 3), int)
    checked = tc.contract(input_ids="int[b t]")(generate)
    checked(input_ids=ids), checked(input_ids=ids), checked(ids, input_ids=ids)
    with pytest.warns(tc.UncheckedWarning, match="input_ids: the call passes inputs instead"):
        checked(ids)
    tc.contract(attention_mask="[b t]")(generate)(ids)
    both = tc.contract(inputs="int[b t]", input_ids="int[b t]")(generate)
    both(ids), both(input_ids=ids)
    with violation("inputs", "rank"):
        both(ids[0])


def test_generate_of_transformers():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    checked = tc.contract(
        input_ids="int64[b t] in [0, {self.config.vocab_size})",
        attention_mask="[b t]",
        returns="int64[b total]",
        require=[
            "total <= t + {max_new_tokens}",
            lambda attention_mask: attention_mask[:, -1] == 1,
        ],
    )(GPT2LMHeadModel(config).generate)
    ids, left = torch.tensor([[1, 2], [0, 3]]), torch.tensor([[1, 1], [0, 1]])
    checked(input_ids=ids, attention_mask=left, max_new_tokens=2)
    with pytest.warns(tc.UncheckedWarning, match="the call passes inputs instead"):
        checked(ids, attention_mask=left, max_new_tokens=2)
    with violation("attention_mask", "require", "[1]"):
        checked(input_ids=ids, attention_mask=left.flip(1), max_new_tokens=2)
    with violation("input_ids", "value"):
        checked(input_ids=ids + 9, attention_mask=left, max_new_tokens=2)
