"""Latent attention (MLA), with each token's latent stored once for all heads.

A module caches a latent and a rotary key, and its `expand_kv` projects those to each head's keys and values. That
projection is linear. So on attnd `expand_kv` does nothing, and the projection is applied to the queries and the output.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from attnd._errors import UnsupportedModel
from attnd.transformers._override import Override


class KeepLatent(Override):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module, "expand_kv", KeepLatent.__call__)

    def __call__(self, latent: torch.Tensor, rotary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`torch.compile` can trace this, but not the search for the hidden method."""
        return latent, rotary


def _refuse(cause: str) -> NoReturn:
    raise UnsupportedModel(f"attnd applies latent attention's kv_b_proj as a matrix, but {cause}")


def _matrix_of(projection: Any, latent: torch.Tensor) -> torch.Tensor:
    """That of an adapter, or of quantised weights, is what it makes of the identity."""
    if any(part._forward_hooks or part._forward_pre_hooks for part in projection.modules()):
        _refuse("it has a hook: remove that")
    is_plain = type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter
    if is_plain and projection.bias is None and "forward" not in vars(projection):
        weight: torch.Tensor = projection.weight
        return weight.detach()
    rank = latent.shape[3]
    images: torch.Tensor = projection(torch.eye(rank + 1, rank, dtype=latent.dtype, device=latent.device)).detach()
    if images[-1].any():
        _refuse("it has a bias")
    return images[:-1].T


def absorb(module: Any, query: torch.Tensor, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the query for the latent and the rotary key, and the values' projection, [heads, v_dim, rank]."""
    width = module.qk_nope_head_dim
    by_head = _matrix_of(module.kv_b_proj, latent).to(query.dtype).unflatten(0, (query.shape[1], -1))
    absorbed = torch.einsum("bhtd,hdr->bhtr", query[..., :width], by_head[:, :width])
    return torch.cat([absorbed, query[..., width:]], dim=3), by_head[:, width:]


def expand_output(out: torch.Tensor, projection: torch.Tensor) -> torch.Tensor:
    return torch.einsum("bthr,hdr->bthd", out, projection)


def check_expansion(module: Any, latent: torch.Tensor, rotary: torch.Tensor) -> None:
    """Whether the module's own `expand_kv` does what `absorb` takes it to do."""
    projected = module.kv_b_proj(latent)[:, 0].unflatten(2, (-1, module.qk_nope_head_dim + module.v_head_dim))
    keys, values = projected.transpose(1, 2).split([module.qk_nope_head_dim, module.v_head_dim], dim=3)
    keys = torch.cat([keys, rotary.expand(-1, keys.shape[1], -1, -1)], dim=3)
    if not all(map(torch.equal, module.expand_kv(latent, rotary), (keys, values))):
        _refuse("its expand_kv does more than that")
