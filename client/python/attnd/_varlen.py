"""Attention for a trainer: on whole, unpaged sequences, with the bits that a batch-invariant sampler got."""

from __future__ import annotations

import functools
import itertools
import threading
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnd._attention import Attention, limit_for
from attnd._calls import real, whole
from attnd._errors import EngineError, Malformed

_PAGE = 64
_LOCK = threading.Lock()  # keeps a plan and its run together, since threads may share a stream


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, scale: float | None = None, window: int | None = 0
) -> Tensor:
    """Causal attention within each sequence, with the bits of `Attention(batch_invariant=True)`. It is differentiable.

    q, k and v are [tokens, heads, head_dim], f16 or bf16. Sequence i is tokens `cu_seqlens[i]` to `cu_seqlens[i + 1]`.
    """
    if torch.__version__ < "2.9":  # whose backward pass is the first to take grouped heads on the CPU
        raise EngineError(f"PyTorch is {torch.__version__}, but attend_varlen needs 2.9 or later")
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        if not isinstance(tensor, Tensor) or tensor.ndim != 3:
            raise Malformed(f"{name} must be a tensor of [tokens, heads, head_dim]")
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.ndim != 1 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise Malformed("cu_seqlens must be a tensor of [sequences + 1] integers")
    starts = cu_seqlens.tolist()
    if starts[:1] != [0] or starts[-1] != len(q) or starts != sorted(starts):
        raise Malformed(f"cu_seqlens must rise from 0 to q's {len(q)} tokens")
    scale = None if scale is None else real("scale", scale)
    if scale is not None and not scale > 0:
        raise Malformed(f"scale is {scale}, but PyTorch's backward pass needs it to be positive")
    window = 0 if window is None else whole("window", window)
    out: Tensor = _Varlen.apply(q, k, v, sorted(set(starts)), scale, window)  # type: ignore[no-untyped-call]
    return out


@functools.lru_cache(4)
def _attention_for(stream: object, **settings: Any) -> Attention:
    return Attention(page_size=_PAGE, batch_invariant=True, **settings)


def _attend(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float | None, window: int) -> tuple[Tensor, Tensor]:
    """Through pages that last for the call. Returns out, and lse as [heads, tokens]."""
    (tokens, q_heads, head_dim), lengths = q.shape, starts.diff()
    pages = (lengths + _PAGE - 1) // _PAGE
    table = (pages.cumsum(0) - pages)[:, None] + torch.arange(int(pages.max()), device="cpu")
    keys, values = q.new_empty(2, int(pages.sum()), _PAGE, k.shape[1], head_dim)
    lse = q.new_empty(q_heads, tokens, dtype=torch.float32)
    with _LOCK:
        attention = _attention_for(
            torch.cuda.current_stream(q.device) if q.is_cuda else None,
            device=q.device,
            q_heads=q_heads,
            kv_heads=k.shape[1],
            head_dim=head_dim,
            window=window,
            max_rows=limit_for(len(lengths), 64),
            max_tokens=limit_for(tokens, 1 << 16),
        )
        attention.plan(*(each.to(q.device, torch.int32) for each in (table, lengths, starts)))
        return attention.run(q, k, v, (keys, values), lse=lse.T, scale=scale), lse


def _gradients_on_gpu(
    tensors: tuple[Tensor, ...], lse: Tensor, starts: Tensor, scale: float | None, window: int
) -> tuple[Tensor, ...]:
    longest, on_gpu = int(starts.diff().max()), starts.to(lse.device, torch.int32)
    no_dropout = lse.new_empty(2, dtype=torch.uint64), lse.new_empty(0)
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    gradients: tuple[Tensor, ...] = torch.ops.aten._flash_attention_backward(
        *tensors, lse, on_gpu, on_gpu, longest, longest, 0.0, True, *no_dropout, scale=scale, **sides
    )
    return gradients


def _gradients_on_cpu(
    tensors: tuple[Tensor, ...], lse: Tensor, starts: Tensor, scale: float | None, window: int
) -> tuple[Tensor, ...]:
    def of_sequence(first: int, end: int) -> tuple[Tensor, ...]:
        mask = torch.full((end - first, end - first), -torch.inf).tril(-window) if 0 < window < end - first else None
        batch = (each[None, first:end].float().transpose(1, 2) for each in tensors)
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *batch, lse[None, :, first:end], 0.0, True, attn_mask=mask, scale=scale
        )
        return tuple(each[0].transpose(0, 1) for each in gradients)

    by_sequence = itertools.starmap(of_sequence, itertools.pairwise(starts.tolist()))
    return tuple(torch.cat(parts).to(tensors[0].dtype) for parts in zip(*by_sequence, strict=True))


class _Varlen(torch.autograd.Function):
    """`starts` has no empty sequence."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, starts: list[int], scale: float | None, window: int
    ) -> Tensor:
        q, k, v = (each.detach().contiguous() for each in (q, k, v))
        ctx.settings = torch.tensor(starts, device="cpu"), scale, window
        out, lse = _attend(q, k, v, *ctx.settings) if len(q) else (q.clone(), None)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, lse = ctx.saved_tensors
        if lse is None:
            return *tensors[:3], None, None, None
        gradients = _gradients_on_gpu if gradient.is_cuda else _gradients_on_cpu
        return *gradients((gradient.contiguous(), *tensors), lse, *ctx.settings), None, None, None
