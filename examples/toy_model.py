"""A small transformer with seeded random weights, whose attention is attnd's. The other examples drive it."""

import argparse
from typing import Any

import numpy as np
import numpy.typing as npt

import attnd

LAYERS, Q_HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 2, 4, 2, 64, 100
WIDTH = Q_HEADS * HEAD_DIM
ROPE = attnd.Rope(10000 ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False))

_rng = np.random.default_rng(0)
_embedding = _rng.standard_normal((VOCABULARY, WIDTH), np.float32)
_qkv = _rng.standard_normal((LAYERS, WIDTH, (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM), np.float32) / 8
_head = _rng.standard_normal((WIDTH, VOCABULARY), np.float32) / 8


def forward(cache: attnd.Cache, chunks: dict[int, list[int]]) -> npt.NDArray[Any]:
    """Feeds each sequence its next tokens, and returns the logits after the last of each.

    A page spans all layers, so only the first layer can raise `NoPages`, and then nothing has changed.
    """
    rows = [attnd.Row(sequence, tokens=len(tokens)) for sequence, tokens in chunks.items()]
    x = _embedding[np.concatenate(list(chunks.values()))]
    for layer in range(LAYERS):
        heads = (x @ _qkv[layer]).reshape(len(x), -1, HEAD_DIM)
        q, k, v = np.split(heads, [Q_HEADS, Q_HEADS + KV_HEADS], axis=1)
        x = x + cache.append_attend(rows, q, k, v, layer=layer, rope=ROPE).out.reshape(x.shape)
        x /= x.std(axis=1, keepdims=True)
    return np.asarray(x[np.cumsum([row.tokens for row in rows]) - 1] @ _head)


def open_cache(description: str | None, pages: int, host_cache_size: int = 0) -> attnd.Cache:
    """The daemon that the command line names, or else an engine of that many pages."""
    parser = argparse.ArgumentParser(description=description)
    shape = f"--layers {LAYERS} --kv-heads {KV_HEADS} --head-dim {HEAD_DIM}"
    parser.add_argument("--connect", metavar="ADDRESS", help=f"a daemon started with {shape}")
    address: str | None = parser.parse_args().connect
    if address:
        return attnd.connect(address, name=parser.prog, lease=60)
    return attnd.Engine(
        layers=LAYERS,
        kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        pages=pages,
        host_cache_size=host_cache_size,
        batch_invariant=True,
    )
