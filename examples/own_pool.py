#!/usr/bin/env python3
"""Decodes with a small PyTorch model that owns its pool. On a GPU, every step is a replay of one CUDA graph."""

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from attnd.ops import Attention

LAYERS, Q_HEADS, KV_HEADS, HEAD_DIM, PAGE = 2, 8, 2, 64, 16
VOCABULARY, CONTEXT, WIDTH = 100, 256, Q_HEADS * HEAD_DIM
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.to_qkv = nn.ModuleList(nn.Linear(WIDTH, (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention, pool: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for to_qkv, (keys, values) in zip(self.to_qkv, pool, strict=True):
            q, k, v = (3 * to_qkv(x)).view(len(x), -1, HEAD_DIM).split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
            x = rms_norm(x + attention.run(q, k, v, (keys, values)).flatten(1), [WIDTH])
        logits: Tensor = self.head(x)
        return logits


def ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@torch.inference_mode()
def generate(model: Model, prompts: list[list[int]], count: int) -> list[list[int]]:
    """The greedy tokens that follow each prompt."""
    pages = len(prompts) * CONTEXT // PAGE
    pool = torch.empty(LAYERS, 2, pages, PAGE, KV_HEADS, HEAD_DIM, dtype=torch.bfloat16, device=DEVICE)
    table = torch.randperm(pages, dtype=torch.int32, device=DEVICE).view(len(prompts), -1)
    attention = Attention(q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, page_size=PAGE, device=DEVICE)

    # The prompts are one ragged step.
    lengths = ints([len(prompt) for prompt in prompts])
    starts = torch.cat([ints([0]), lengths.cumsum(0, dtype=torch.int32)])
    positions = ints([position for prompt in prompts for position in range(len(prompt))])
    attention.plan(table, lengths, starts)
    logits = model(ints([token for prompt in prompts for token in prompt]), positions, attention, pool)
    tokens = logits[starts[1:] - 1].argmax(1)

    def step() -> None:
        lengths.add_(1)
        attention.plan(table, lengths)
        tokens.copy_(model(tokens, lengths - 1, attention, pool).argmax(1))

    decode = step
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        decode = graph.replay

    generated = [tokens.clone()]
    while len(generated) < count:
        decode()
        generated.append(tokens.clone())
    attention.check()
    return torch.stack(generated, 1).tolist()


def make_model() -> Model:
    torch.manual_seed(0)
    return Model().to(DEVICE, torch.bfloat16)


if __name__ == "__main__":
    for sample in generate(make_model(), [[1, 2, 3], list(range(90)), [7]], count=16):
        print(*sample)
