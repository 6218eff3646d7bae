#!/usr/bin/env python3
"""Samples a group from one prompt, scores it again in one pass as a trainer does, and compares attention's bits.

The model has one layer, whose q, k and v are looked up and so have the same bits in any batch.
"""

import torch
from torch import Tensor, nn

from attnd.ops import Attention, attend_varlen

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE, VOCABULARY = 8, 2, 64, 16, 100
GROUP, PROMPT, ANSWER = 4, 1024, 48
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Embedding(VOCABULARY, (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.head = nn.Linear(Q_HEADS * HEAD_DIM, VOCABULARY)

    def qkv(self, tokens: Tensor) -> list[Tensor]:
        return list(self.to_qkv(tokens).view(len(tokens), -1, HEAD_DIM).split([Q_HEADS, KV_HEADS, KV_HEADS], 1))


def ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@torch.no_grad()
def sample(model: Model, prompt: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each sample's tokens, and the outputs of attention that they were drawn from."""
    pages = torch.arange((PROMPT + GROUP * ANSWER) // PAGE, dtype=torch.int32, device=DEVICE)
    table = torch.cat([pages[: PROMPT // PAGE].expand(GROUP, -1), pages[PROMPT // PAGE :].view(GROUP, -1)], 1)
    keys, values = torch.empty(2, len(pages), PAGE, KV_HEADS, HEAD_DIM, dtype=torch.bfloat16, device=DEVICE)
    attention = Attention(
        q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, page_size=PAGE, device=DEVICE, batch_invariant=True
    )

    attention.plan(table[:1], ints([PROMPT]), ints([0, PROMPT]))
    q, k, v = model.qkv(prompt)
    outputs, tokens = [attention.run(q, k, v, (keys, values))[-1].expand(GROUP, -1, -1)], []
    for length in range(PROMPT + 1, PROMPT + ANSWER + 1):
        tokens.append(model.head(outputs[-1].flatten(1)).float().softmax(1).multinomial(1)[:, 0])
        attention.plan(table, ints([length] * GROUP))
        q, k, v = model.qkv(tokens[-1])
        outputs.append(attention.run(q, k, v, (keys, values)))
    return torch.stack(tokens, 1), torch.stack(outputs[:-1], 1)


def score(model: Model, prompt: Tensor, answers: Tensor) -> Tensor:
    """Returns the same outputs, from one differentiable pass over the whole sequences."""
    q, k, v = model.qkv(torch.cat([prompt.expand(GROUP, -1), answers], 1).flatten())
    out: Tensor = attend_varlen(q, k, v, ints([i * (PROMPT + ANSWER) for i in range(GROUP + 1)]))
    return out.view(GROUP, -1, Q_HEADS, HEAD_DIM)[:, PROMPT - 1 : -1]


def main() -> None:
    torch.manual_seed(0)
    model, prompt = Model().to(DEVICE, torch.bfloat16), torch.randint(VOCABULARY, [PROMPT], device=DEVICE)
    answers, sampled = sample(model, prompt)
    scored = score(model, prompt, answers)
    same = (sampled.view(torch.int16) == scored.view(torch.int16)).flatten(2).all(2)
    print(f"{int(same.sum())} of {same.numel()} tokens have the same bits")

    loss = nn.functional.cross_entropy(model.head(scored.flatten(2)).flatten(0, 1), answers.flatten())
    [gradient] = torch.autograd.grad(loss, model.to_qkv.weight)
    print(f"the gradient through attention has a norm of {float(gradient.norm()):.3g}")


if __name__ == "__main__":
    main()
