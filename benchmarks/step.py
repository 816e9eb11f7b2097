"""A training step of a small transformer, with and without a contract on every module."""

from collections.abc import Callable

import torch
from torch import nn

import tensor_contracts as tc
from benchmarks.timing import duration, interleaved, row

WIDTH, HEADS, DEPTH, WORDS, BATCH, LENGTH = 128, 4, 4, 1000, 8, 64


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), Attention())
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attend(x)
        return x + self.mix(x)


def declare(model: nn.Module, clause: str = "") -> None:
    for module in model.modules():
        takes_tokens = module is model or isinstance(module, nn.Embedding)
        weighted = next(module.parameters(), None) is not None
        tc.contract(
            "int64[b t]" if takes_tokens else f"float32[b t _] {clause}",
            returns=f"float32[b t _] {clause}",
            device="self" if weighted else None,
        )(module)


def transformer() -> nn.Module:
    torch.manual_seed(0)
    blocks = (Block() for _ in range(DEPTH))
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))


def trainer(with_contracts: bool, model: nn.Module | None = None) -> Callable[[], None]:
    model = transformer() if model is None else model
    if with_contracts:
        declare(model)
    tokens = torch.randint(WORDS, (BATCH, LENGTH))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    return step


def main() -> None:
    rivals = {"plain": trainer(False), "ours": trainer(True), "again": trainer(False)}
    timings = interleaved(rivals, rounds=201)
    more, noise = (timings[name].over(timings["plain"]) - 1 for name in ("ours", "again"))
    figure = f"{more:+.2%} on {duration(timings['plain'].best)} (noise {noise:+.2%})"
    row("transformer step, a contract on every module", figure, "under 1%", more < 0.01)


if __name__ == "__main__":
    main()
