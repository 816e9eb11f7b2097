"""Code whose recorded run suggests more than is true. Its contract must hold on the next run.

Each program has `recorded()`, `later()`, and one function `f` or layer `Net`, whose contract
follows the `#>`.
"""

import re
import textwrap

import pytest

from tests.infer.inferring import Inferred

TORCH = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
R, I = torch.rand, lambda *shape: torch.ones(shape, dtype=torch.long)
"""
JAX = "import jax\nimport jax.numpy as jnp\nimport flax.linen as nn\n"
TENSORFLOW = "import tensorflow as tf\nunseen = lambda f: f()\n"

LIMITS_AND_PADDING = {
    "a limit that was never reached": """
        def f(ids, mask, max_len): return ids[:, :max_len], mask[:, :max_len]
        recorded = lambda: [f(I(2, t), I(2, t), 32) for t in (5, 9)]
        later = lambda: f(I(3, 40), I(3, 40), 32)
        #> ids="int[b t]", mask="int[b t]", returns=("int[b t_out]", "int[b s]")
    """,
    "a limit that was always reached": """
        def f(ids, max_len): return ids[:, :max_len]
        recorded = lambda: [f(I(2, t), n) for t, n in ((20, 8), (30, 16))]
        later = lambda: f(I(3, 4), 8)
        #> ids="int[b t]", returns="int[b t_out]"
    """,
    "a window before a layer": """
        class Net(nn.Module):
            def __init__(self, block_size):
                super().__init__()
                self.block_size, self.body = block_size, make_body()
            def forward(self, ids):
                return self.body(ids[:, -self.block_size:])
        make_body = lambda: nn.ModuleDict({"a": nn.Embedding(9, 6)})["a"].forward
        recorded = lambda: [Net(16)(I(2, t)) for t in (5, 9)]
        later = lambda: Net(16)(I(3, 40))
        #> ids="int[b t]", returns="float[b t_out s]"
    """,
    "a function that truncates": """
        truncate = lambda ids: ids[:, :512]
        def f(ids): return truncate(ids) + 1
        recorded = lambda: [f(I(2, t)) for t in (5, 9)]
        later = lambda: f(I(3, 600))
        #> ids="int[b t]", returns="int[b t_out]"
    """,
    "padding up to a length": """
        def f(ids, length): return F.pad(ids, (0, max(0, length - ids.shape[1])))
        recorded = lambda: [f(I(2, t), 16) for t in (5, 9)]
        later = lambda: f(I(3, 40), 16)
        #> ids="int[b t]", returns="int[b t_out]"
    """,
    "padding by a number": """
        def f(x): return F.pad(x, (1, 2))
        recorded = lambda: f(R(8, 8, 8))
        later = lambda: f(R(3, 4, 5))
        #> x="float[b t d]", returns="float[b t d+3]"
    """,
    "padding to a multiple": """
        def f(x, m=8): return F.pad(x, (0, -x.shape[3] % m, 0, -x.shape[2] % m))
        recorded = lambda: [f(R(2, 3, h, w)) for h, w in ((8, 16), (24, 32))]
        later = lambda: f(R(2, 3, 9, 13))
        #> x="float[b c h w]", returns="float[b c h_out w_out]"
    """,
    "a skip that is fitted": """
        def f(x, skip):
            x = F.interpolate(x, scale_factor=2)
            dy, dx = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
            return torch.cat([skip, F.pad(x, [0, dx, 0, dy])], 1)
        recorded = lambda: [f(R(2, 4, h, w), R(2, 5, 2 * h, 2 * w)) for h, w in ((8, 6), (12, 7))]
        later = lambda: f(R(3, 4, 5, 6), R(3, 5, 11, 13))
        #> x="float[b c h w]", skip="float[b c2 h2 w2]", returns="float[b c2+c h2 w2]"
    """,
    "logits that are fitted to their mask": """
        def f(logits, mask):
            return F.cross_entropy(F.interpolate(logits, size=mask.shape[-2:]), mask)
        recorded = lambda: [f(R(2, 4, h, w), I(2, h, w)) for h, w in ((8, 6), (12, 7))]
        later = lambda: f(R(3, 4, 5, 6), I(3, 10, 12))
        #> logits="float[b c h w]", mask="int[b h2 w2]", returns="float[]"
    """,
    "a turn": """
        def f(image, mask): return np.rot90(image), np.rot90(mask)
        recorded = lambda: f(np.ones((16, 16, 3)), np.ones((16, 16), int))
        later = lambda: f(np.ones((16, 20, 3)), np.ones((16, 20), int))
        #> image="float[h w c]", mask="int[h w]",
        #> returns=("float[h_out w_out c_out]", "int[h2 w2]")
    """,
    "a stride of two in one dimension": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Conv1d(4, 6, 3, 2, 1), nn.ReLU())
            def forward(self, x): return self.net(x)
        recorded = lambda: [Net()(R(2, 4, t)) for t in (16, 24)]
        later = lambda: Net()(R(2, 4, 17))
        #> x="float[b {self.net[0].in_channels} d]", returns="float[b t d_out]"
    """,
    "a stride that was 1": """
        class Net(nn.Module):
            def __init__(self, channels, stride=1):
                super().__init__()
                self.conv = nn.Conv2d(channels, channels, 3, stride, 1)
            def forward(self, x): return self.conv(x).relu()
        recorded = lambda: [Net(4)(R(2, 4, h, h + 2)) for h in (8, 12)]
        later = lambda: Net(4, 2)(R(2, 4, 8, 8))
        #> x="float[b {self.conv.in_channels} h w]",
        #> returns="float[b {self.conv.in_channels} h_out w_out]"
    """,
    "a repeat that was 1": """
        def f(k, times):
            b, heads, s, d = k.shape
            if times == 1:
                return k
            return k[:, :, None].expand(b, heads, times, s, d).reshape(b, heads * times, s, d)
        recorded = lambda: f(R(2, 4, 5, 6), 1)
        later = lambda: f(R(2, 4, 5, 6), 2)
        #> k="float[b heads s d]", returns="float[b heads_out s d]"
    """,
}

SIZES_FROM_VALUES = {
    "suppression that kept all": """
        nms = lambda boxes, scores: torch.nonzero(scores > 0)[:, 0]
        def f(boxes, scores):
            keep = nms(boxes, scores)
            return boxes[keep], scores[keep]
        recorded = lambda: [f(R(n, 4), R(n) + 1) for n in (5, 9)]
        later = lambda: f(R(3, 4), torch.tensor([1.0, 0, 1]))
        #> boxes="float[b 4]", scores="float[b]", returns=("float[n 4]", "float[n]")
    """,
    "a threshold that all passed": """
        def f(x, scores):
            keep = scores > 0.5
            return x[keep], scores[keep]
        recorded = lambda: [f(R(n, 6), R(n) + 1) for n in (5, 9)]
        later = lambda: f(R(3, 6), torch.tensor([1.0, 0, 1]))
        #> x="float[b d]", scores="float[b]", returns=("float[n d]", "float[n]")
    """,
    "the top of few": """
        def f(logits): return logits.topk(min(10, logits.shape[1]), -1).values
        recorded = lambda: [f(R(2, n)) for n in (5, 9)]
        later = lambda: f(R(3, 20))
        #> logits="float[b classes]", returns="float[b d]"
    """,
    "values that were all different": """
        def f(ids): return torch.unique(ids)
        recorded = lambda: [f(torch.arange(n)) for n in (5, 9)]
        later = lambda: f(I(4))
        #> ids="int[n]", returns="int[m]"
    """,
    "rows of a table": """
        def f(table, ids): return table[ids]
        recorded = lambda: f(R(8, 8), I(8, 8))
        later = lambda: f(R(5, 6), I(2, 3))
        #> table="float[n d]", ids="int[b t]", returns="float[b t d]"
    """,
    "a squeeze of whatever is 1": """
        def f(x): return x.sum(-1, keepdim=True).squeeze()
        recorded = lambda: f(R(4, 5))
        later = lambda: f(R(1, 5))
        #> x="float[b d]", returns="float[...]"
    """,
}

SIZES_THAT_COINCIDED = {
    "one sample and a cache": """
        def f(x, cache, mask): pass
        recorded = lambda: [f(R(1, t, 6), R(1, 2, s, 3), R(t, s)) for t, s in ((5, 5), (1, 6))]
        later = lambda: f(R(3, 5, 6), R(3, 2, 5, 3), R(5, 5))
        #> x="float[b t d]", cache="float[#b c h w]", mask="float[t h]"
    """,
    "a recurrent state": """
        class Net(nn.Module):
            def __init__(self, width, layers):
                super().__init__()
                self.gru = nn.GRU(width, width, layers, batch_first=True)
            def forward(self, x, h):
                out, h = self.gru(x, h)
                return out, h
        recorded = lambda: Net(16, 1)(R(8, 8, 16), R(1, 8, 16))
        later = lambda: Net(6, 2)(R(3, 5, 6), R(2, 3, 6))
        #> x="float[b t {self.gru.input_size}]", h="float[n b d]",
        #> returns=("float[b t d_out]", "float[m b d2]")
    """,
    "queries and keys": """
        def f(points, bank): return (points @ bank.T).argmax(1)
        recorded = lambda: f(R(8, 6), R(8, 6))
        later = lambda: f(R(3, 6), R(5, 6))
        #> points="float[b d]", bank="float[n d]", returns="int[b]"
    """,
    "distances": """
        def f(a, b): return torch.cdist(a, b)
        recorded = lambda: f(R(8, 6), R(8, 6))
        later = lambda: f(R(3, 6), R(5, 6))
        #> a="float[b d]", b="float[n d]", returns="float[b n]"
    """,
    "widths that are joined": """
        def f(obs, act): return torch.cat([obs, act], -1).sum(-1)
        recorded = lambda: f(R(8, 4), R(8, 4))
        later = lambda: f(R(3, 6), R(3, 2))
        #> obs="float[b d]", act="float[b d2]", returns="float[b]"
    """,
    "attention across": """
        attend = lambda: lambda q, kv: q
        def f(x, kv): return attend()(*[one for one in (x, kv)])
        recorded = lambda: f(R(2, 8, 6), R(2, 8, 6))
        later = lambda: f(R(2, 3, 6), R(2, 5, 6))
        #> x="float[b t d]", kv="float[b s d]", returns="float[b t d]"
    """,
    "source and labels in one batch": """
        def f(pairs): return {"src": I(2, pairs[0]), "labels": I(2, pairs[1])}
        recorded = lambda: f([8, 8])
        later = lambda: f([3, 5])
        #> returns={"src": "int[b s]", "labels": "int[b t]"}
    """,
    "source and target in a tuple": """
        def f(batch):
            src, tgt = batch
        recorded = lambda: f((I(2, 8), I(2, 8)))
        later = lambda: f((I(2, 3), I(2, 5)))
        #> batch=("int[b s]", "int[b t]")
    """,
    "source and target that are returned": """
        def f(pairs):
            src, tgt = I(2, pairs[0]), I(2, pairs[1])
            return src, tgt
        recorded = lambda: f([8, 8])
        later = lambda: f([3, 5])
        #> returns=("int[b s]", "int[b t]")
    """,
    "tokens that a loop makes": """
        def f(prompt, max_len=16):
            tokens = []
            for _ in range(max_len):
                tokens.append(prompt[:, -1])
            return torch.stack(tokens, 1)
        recorded = lambda: f(I(2, 16))
        later = lambda: f(I(3, 11))
        #> prompt="int[b s]", returns="int[b t]"
    """,
    "windows on a series": """
        def f(series, horizon): return np.stack([series[i : i + horizon, 0] for i in range(3)])
        recorded = lambda: f(np.ones((20, 7)), 7)
        later = lambda: f(np.ones((20, 7)), 14)
        #> series="float[b d]", returns="float[n d_out]"
    """,
    "an encoder and a decoder": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder = self.decoder = nn.Identity()
            def forward(self, input_ids, attention_mask, labels): pass
        recorded = lambda: Net()(I(2, 8), I(2, 8), I(2, 8))
        later = lambda: Net()(I(2, 3), I(2, 3), I(2, 5))
        #> input_ids="int[b s]", attention_mask="int[b s]", labels="int[b t]"
    """,
    "steps and environments": """
        def f(rewards, last_value): pass
        recorded = lambda: f(R(8, 8), R(8))
        later = lambda: f(R(16, 4), R(4))
        #> rewards="float[b d]", last_value="float[d2]"
    """,
}

IN_JAX = {
    "a layer that is made in the call": """
        class Net(nn.Module):
            features: int
            @nn.compact
            def __call__(self, x): return nn.relu(nn.Conv(self.features, (3, 3))(x))
        start = lambda n, *shape: Net(n).init(jax.random.key(0), jnp.ones(shape))
        recorded, later = lambda: start(8, 2, 5, 5, 8), lambda: start(4, 3, 6, 7, 2)
        #> x="float[b h w c]", returns="float[b h w {self.features}]"
    """,
    "a layer that is set up": """
        class Net(nn.Module):
            features: int
            def setup(self): self.dense = nn.Dense(self.features)
            def __call__(self, x): return self.dense(x)
        start = lambda n, *shape: Net(n).init(jax.random.key(0), jnp.ones(shape))
        recorded, later = lambda: start(8, 2, 8), lambda: start(4, 3, 6)
        #> x="float[b d]", returns="float[b {self.features}]"
    """,
    "a step that gives the weights back": """
        def f(params, opt_state, x):
            new = jax.tree.map(jnp.negative, params)
            return new, opt_state, x.sum()
        step = lambda names: f(*[dict.fromkeys(names, jnp.ones(3))] * 2, jnp.ones((2, 5)))
        recorded, later = lambda: step("ab"), lambda: step("cde")
        #> x="float[b d]", returns=(..., ..., "float[]")
    """,
    "either form of a random key": """
        def f(rng, x): return jax.random.split(rng)[0], x
        recorded = lambda: f(jax.random.PRNGKey(0), jnp.ones((2, 5)))
        later = lambda: f(jax.random.key(0), jnp.ones((2, 5)))
        #> x="float[b d]", returns=(..., "float[b d]")
    """,
}

IN_TENSORFLOW = {
    f"a limit of {limit} in a trace": f"""
        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
        def f(ids, max_len={limit}): return unseen(lambda: ids[:max_len])
        recorded = lambda: f(tf.range(5))
        later = lambda: [f(tf.range(n)) for n in (5, 5000)]
        #> ids="int[n]", returns="int[m]"
    """
    for limit in (16, 4096)
} | {
    "a resize to the size that it had": """
        def f(image): return tf.image.resize(image, (32, 32))
        recorded, later = lambda: f(tf.ones((32, 32, 3))), lambda: f(tf.ones((20, 40, 3)))
        #> image="float[h w c]", returns="float[32 32 c]"
    """,
}

PROGRAMS = {
    name: start + textwrap.dedent(program)
    for start, programs in [
        (TORCH, LIMITS_AND_PADDING | SIZES_FROM_VALUES | SIZES_THAT_COINCIDED),
        (JAX, IN_JAX),
        (TENSORFLOW, IN_TENSORFLOW),
    ]
    for name, program in programs.items()
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_contract_holds_on_the_next_run(tmp_path, name):
    inferred = Inferred(tmp_path, PROGRAMS[name], lambda module: module.recorded())
    inferred.module.recorded()
    inferred.module.later()
    expected = " ".join(re.findall(r"#> (.*)", PROGRAMS[name]))
    assert list(inferred.decorators.values()) == [expected]
