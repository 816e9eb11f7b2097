"""Which sizes an inferred contract names, ties and relates."""

import numpy as np
import pytest
import torch

import tensor_contracts as tc
from tests.infer.inferring import Inferred

MODEL = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Attention(nn.Module):
        def __init__(self, width, heads):
            super().__init__()
            self.width, self.heads = width, heads
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

        def split(self, x):
            B, T, C = x.shape
            return x.view(B, T, self.heads, C // self.heads).transpose(1, 2)

        def forward(self, x, mask=None):
            B, T, C = x.shape
            q, k, v = map(self.split, self.qkv(x).chunk(3, -1))
            y = scores(q, k).masked_fill(~mask[:, None, None, :], -1e4).softmax(-1) @ v
            return self.out(y.transpose(1, 2).reshape(B, T, C))

    def scores(q, k):
        return q @ k.transpose(-1, -2)

    class Head(nn.Module):
        def __init__(self, d_in, hidden, d_out):
            super().__init__()
            self.hidden = hidden
            self.net = nn.Sequential(nn.Linear(d_in, hidden), nn.GELU(), nn.Linear(hidden, d_out))

        def forward(self, x):
            return self.net(x)

    class Model(nn.Module):
        def __init__(self, words, width, heads, longest):
            super().__init__()
            self.block_size = longest
            self.table, self.attention = nn.Embedding(words, width), Attention(width, heads)
            self.head = Head(width, words, words)

        def forward(self, tokens, mask, targets=None):
            logits = self.head(self.attention(self.table(tokens), mask))
            if targets is None:
                loss = None
            else:
                loss = token_loss(logits, targets)
            return logits, loss

    def token_loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def main(b, t, width, heads, words, dtype=torch.float32, trains=True):
        tokens = torch.ones(b, t, dtype=torch.long)
        model = Model(words, width, heads, 8).to(dtype)
        model(tokens, tokens > 0, tokens if trains else None)
"""
OTHER_RUNS = [
    (3, 5, 12, 2, 7),
    (1, 1, 6, 3, 9, torch.float64),
    (4, 2, 4, 1, 3, torch.bfloat16, False),
]


@pytest.mark.parametrize("recorded", [(8, 8, 8, 8, 8), (2, 5, 16, 4, 11), (1, 8, 8, 1, 8)])
def test_contracts_hold_on_other_runs_whatever_coincided(tmp_path, recorded):
    inferred = Inferred(tmp_path, MODEL, lambda module: module.main(*recorded))
    assert len(inferred.decorators) == 6
    for run in OTHER_RUNS:
        inferred.module.main(*run)


def test_run_in_which_all_sizes_are_8_gives_what_a_person_would_write(tmp_path):
    inferred = Inferred(tmp_path, MODEL, lambda module: module.main(8, 8, 8, 8, 8))
    assert inferred.decorators == {
        "Attention.split": 'x="float[B T C]", returns="float[B {self.heads} T C//{self.heads}]"',
        "Attention.forward": (
            'x="float[B T {self.width}]", mask="bool[B T]", returns="float[B T {self.width}]"'
        ),
        "scores": 'q="float[b heads t d]", k="float[b heads s d]", returns="float[b heads t s]"',
        "Head.forward": 'x="float[b t {self.net[0].in_features}]", returns="float[b t d]"',
        "Model.forward": (
            'tokens="int[b t]", mask="bool[b t] | None", targets="int[b t]", '
            'returns=("float[b t classes]", "float[] | None")'
        ),
        "token_loss": 'logits="float[b t classes]", targets="int[b t]", returns="float[]"',
    }
    with pytest.raises(tc.ContractError, match="targets has size 1 on axis 0"):
        inferred.module.token_loss(torch.ones(4, 3, 5), torch.ones(1, 3, dtype=torch.long))


def contract_of(tmp_path, function, *calls):
    """The contract of `f`, called with float arrays of these shapes, or with these values."""

    def run(module):
        for call in calls:
            module.f(*(np.ones(x) if isinstance(x, tuple) else x for x in call))

    # What `unseen` does is hidden from the reading of the source.
    start = "import einops\nimport numpy as np\nunseen = lambda f, *x: f(*x)\n"
    return Inferred(tmp_path, start + function, run)["f"]


NAMED_BY_THE_CODE = {
    "def f(x):\n  N, L, _ = x.shape": 'x="float[N L d]"',
    "def f(x):\n  rows = x.shape[0]; steps = len(x[0])": 'x="float[rows steps d]"',
    "def f(x):\n  *_, size = x.shape": 'x="float[b t size]"',
    "def f(x):\n  b, n = x.shape[:2]": 'x="float[b n d]"',
    "def f(x):\n  d, none, _ = x.shape": 'x="float[d t d2]"',
    "def f(x):\n  return einops.rearrange(x, 'n l e -> l n e')": (
        'x="float[n l e]", returns="float[l n e]"'
    ),
    "def f(x):\n  return np.einsum('ijk->ki', x)": 'x="float[i j k]", returns="float[k i]"',
}


@pytest.mark.parametrize("function", NAMED_BY_THE_CODE)
def test_sizes_take_the_names_that_the_code_has(tmp_path, function):
    assert contract_of(tmp_path, function, [(8, 8, 8)]) == NAMED_BY_THE_CODE[function]


def test_usual_names(tmp_path):
    given = [(2, 3, 16, 16), np.ones((2, 7), int), (2, 7, 9), (2, 5)]
    assert contract_of(tmp_path, "def f(images, tokens, x, logits): ...", given) == (
        'images="float[b c h w]", tokens="int[b t]", x="float[b t d]", logits="float[b classes]"'
    )


FROM_ONE_CALL = {
    "a, b = np.split(x, 2, -1); return a * b": 'x="float[b t 2*d]", returns="float[b t d]"',
    "return x[:, 1:]": 'x="float[b t d]", returns="float[b t-1 d]"',
    "return x.reshape(-1, x.shape[-1])": 'x="float[b t d]", returns="float[b*t d]"',
    "return np.concatenate([x, x], axis=-1)": 'x="float[b t d]", returns="float[b t 2*d]"',
    "return x.transpose(0, 2, 1)": 'x="float[b t d]", returns="float[b d t]"',
    "return x.mean(1)": 'x="float[b t d]", returns="float[b d]"',
    "return x @ x.swapaxes(1, 2)": 'x="float[b t d]", returns="float[b t t]"',
    "return x[:, :8]": 'x="float[b t d]", returns="float[b t_out d]"',
    # Numbers that never varied relate nothing, and tie only the same places.
    "return unseen(lambda: np.concatenate([x, x], -1))": (
        'x="float[b t d]", returns="float[b t d_out]"'
    ),
    "return unseen(lambda: x.mean(1))": 'x="float[b t d]", returns="float[b d_out]"',
    "return unseen(lambda: x + 1)": 'x="float[b t d]", returns="float[b t d]"',
}


@pytest.mark.parametrize("body", FROM_ONE_CALL)
def test_relation_needs_the_code_if_no_size_varied(tmp_path, body):
    assert contract_of(tmp_path, f"def f(x): {body}", [(8, 8, 8)]) == FROM_ONE_CALL[body]


FROM_VARIATION = {
    "x[:, 1:]": "float[b t-1 d]",
    "np.concatenate([x, x], -1)": "float[b t 2*d]",
    "x.reshape(len(x), -1)": "float[b t*d]",
    "x @ x.swapaxes(1, 2)": "float[b t t]",
    "x.transpose(2, 0, 1)": "float[d b t]",
    "x[:, ::2]": "float[b (t+1)//2 d]",
    "x[:, 1::2]": "float[b t//2 d]",
}


@pytest.mark.parametrize("result", FROM_VARIATION)
def test_sizes_that_vary_show_their_relation(tmp_path, result):
    function = f"def f(x): return unseen(lambda: {result})"
    found = contract_of(tmp_path, function, [(2, 9, 16)], [(3, 12, 20)], [(7, 15, 32)])
    assert found == f'x="float[b t d]", returns="{FROM_VARIATION[result]}"'


def test_halving_is_not_claimed_until_an_odd_size_shows_how_it_rounds(tmp_path):
    found = contract_of(
        tmp_path, "def f(x): return unseen(lambda: x[:, ::2])", [(2, 8, 5)], [(3, 12, 5)]
    )
    assert found == 'x="float[b t d]", returns="float[b t_out d]"'


def test_square_images_of_several_sizes_do_not_tie_height_to_width(tmp_path):
    found = contract_of(tmp_path, "def f(x): return x * 2", [(2, 3, 8, 8)], [(2, 3, 16, 16)])
    assert found == 'x="float[b c h w]", returns="float[b c h w]"'


def test_rank_that_varies_is_a_run_of_axes(tmp_path):
    calls = [[(5,), np.ones((), int)], [(2, 5), np.ones(2, int)], [(3, 4, 6), np.ones((3, 4), int)]]
    assert contract_of(tmp_path, "def f(logits, labels): return logits * 2", *calls) == (
        'logits="float[*batch classes]", labels="int[*batch]", returns="float[*batch classes]"'
    )


def test_dtype_and_rank_that_go_together_are_alternatives(tmp_path):
    calls = [[(4, 3), np.ones(4, int)], [(2, 5), (2, 5)]]
    assert contract_of(tmp_path, "def f(logits, target): ...", *calls) == (
        'logits="float[b classes]", target="int[b] | float[b classes]"'
    )


def test_dtypes_are_kinds_and_there_is_no_clause_or_device(tmp_path):
    arrays = [np.zeros(2, name) for name in ("float16", "int32", "uint8", "bool", "complex64")]
    assert contract_of(tmp_path, "def f(a, b, c, d, e): ...", arrays) == (
        'a="float[b]", b="int[b]", c="uint8[b]", d="bool[b]", e="complex[b]"'
    )
    assert contract_of(tmp_path, "def f(x): ...", arrays[:1], arrays[1:2]) == 'x="real[n]"'


def test_first_axis_of_1_broadcasts_only_on_evidence(tmp_path):
    added = contract_of(tmp_path, "def f(x, places): return x + places", [(4, 5, 6), (1, 5, 6)])
    assert added == 'x="float[b t d]", places="float[#b t d]", returns="float[b t d]"'
    assert (
        contract_of(tmp_path, "def f(x, y): ...", [(4, 6), (1, 6)])
        == 'x="float[b d]", y="float[n d]"'
    )


def test_weights_and_other_sequences_are_not_tied_by_a_number(tmp_path):
    found = contract_of(tmp_path, "def f(x, w, bias): return x @ w + bias", [(8, 8), (8, 8), (8,)])
    assert found == 'x="float[b d]", w="float[d d2]", bias="float[d2]", returns="float[b d2]"'
    found = contract_of(tmp_path, "def f(x, memory): ...", [(8, 8, 8), (8, 8, 8)])
    assert found == 'x="float[b t d]", memory="float[b s d_source]"'


def test_mask_of_eights_keeps_its_lengths_apart_from_the_width(tmp_path):
    found = contract_of(tmp_path, "def f(x, mask): ...", [(8, 8, 8), (8, 1, 8, 8)])
    assert found == 'x="float[b t d]", mask="float[b _ t s]"'


LAYER = """
    import numpy as np

    class Layer:
        def __init__(self, **sizes):
            vars(self).update(sizes)

        def __call__(self, x):
            pass
"""


@pytest.mark.parametrize(
    "layers, axes",
    [
        ([({"width": 16, "heads": 2}, (2, 5, 16))], "b t {self.width}"),
        ([({"width": 8}, (8, 8, 8))], "b t {self.width}"),
        ([({"width": 8, "hidden": 8}, (2, 5, 8))], "b t d"),
        ([({"width": 8, "heads": 8}, (8, 5, 8))], "b t d"),
        ([({"heads": 8}, (8, 5, 16))], "b t d"),
        ([({"max_len": 5, "batch_size": 2}, (2, 5, 16))], "b t d"),
        ([({"out_features": 16}, (2, 5, 16))], "b t d"),
        ([({"k": 8, "j": 8}, (2, 5, 8)), ({"k": 6, "j": 8}, (2, 5, 6))], "b t {self.k}"),
    ],
)
def test_attribute_is_read_only_where_it_alone_can_be_meant(tmp_path, layers, axes):
    def run(module):
        for sizes, shape in layers:
            module.Layer(**sizes)(np.ones(shape))

    assert Inferred(tmp_path, LAYER, run)["Layer.__call__"] == f'x="float[{axes}]"'


def test_layer_that_other_settings_would_replace_is_not_read(tmp_path):
    source = """
        from torch import nn

        class Shortcut(nn.Module):
            def __init__(self, a, b):
                super().__init__()
                self.fit = nn.Linear(a, b) if a != b else nn.Identity()

            def forward(self, x):
                return self.fit(x)
    """
    inferred = Inferred(tmp_path, source, lambda module: module.Shortcut(4, 6)(torch.ones(2, 4)))
    assert inferred["Shortcut.forward"] == 'x="float[b d]", returns="float[b d_out]"'
    inferred.module.Shortcut(4, 4)(torch.ones(3, 4))
