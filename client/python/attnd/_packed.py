"""Reads packed pages with PyTorch's own operations. kernels/abi/packed.h has the format."""

from __future__ import annotations

import torch
from torch import Tensor

_SLOTS, _CHUNK, _UNIT = 8, 16, 32


def token_bytes(head_dim: int) -> int:
    """Of one key or value, with its tail and its headers."""
    return 2 * head_dim + 4 * max(head_dim // 128, 1)


def _spread(lines: Tensor, bits: int) -> Tensor:
    """From [..., 16 bytes of nibbles] to those bits of the 32 high bytes."""
    words = lines.unflatten(-1, (4, 4))
    return torch.cat([words, words << 4 | words.roll(1, -1) >> 4], -1).flatten(-2) & bits


def _parts(cache: Tensor, page_size: int, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The bodies' lines, the headers and the tails' lines. Each is [page, head, side, group, span, slot, ...]."""
    span = min(head_dim, 128)
    groups, units = (kv_heads, 2, page_size // _SLOTS, head_dim // span), span // _UNIT
    bodies, tails = cache.tensor_split([cache.shape[1] - page_size * kv_heads * head_dim], 1)
    lines, headers = bodies.unflatten(1, (*groups, -1)).tensor_split([3 * units * _SLOTS * _CHUNK], -1)
    return (
        lines.unflatten(-1, (units, 3, _SLOTS, _CHUNK)).movedim(-2, -4),
        headers.unflatten(-1, (_SLOTS, 4)),
        tails.unflatten(1, (*groups, units, _SLOTS, _CHUNK)).movedim(-2, -3),
    )


def headers_of(cache: Tensor, page_size: int, kv_heads: int, head_dim: int) -> Tensor:
    return _parts(cache, page_size, kv_heads, head_dim)[1]


def slots_of(cache: Tensor, page_size: int, kv_heads: int, head_dim: int) -> list[Tensor]:
    """Views that between them have all of its bytes, each [page, group, slot, ...]."""
    return [part.movedim((3, 5), (1, 2)) for part in _parts(cache, page_size, kv_heads, head_dim)]


def unpack(cache: Tensor, page_size: int, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
    lines, headers, tails = _parts(cache, page_size, kv_heads, head_dim)
    base, is_wide, patched, high_byte = headers.split(1, -1)
    high = _spread(lines[..., 2, :], 0x87).flatten(-2) + base | _spread(tails, 0x78).flatten(-2) * (is_wide != 0)
    high.scatter_(-1, patched.long() % high.shape[-1], high_byte)
    values = torch.stack([lines[..., :2, :].flatten(-3), high], -1).flatten(-2).view(torch.bfloat16)
    k, v = values.permute(2, 0, 3, 5, 1, 4, 6).reshape(2, len(cache), page_size, kv_heads, head_dim)
    return k, v
