"""Attention sinks, which attnd takes from the host."""

from __future__ import annotations

import weakref

import torch

from attnd.transformers._mask import Mask


class Sinks:
    """Reads a model's sinks anew for each forward pass, and all at once, since every read waits for the GPU."""

    def __init__(self) -> None:
        self._tensors: dict[int, torch.Tensor] = {}  # by layer, as each last gave them
        self._values: weakref.WeakKeyDictionary[Mask, dict[int, list[float]]] = weakref.WeakKeyDictionary()

    def of(self, layer: int, tensor: torch.Tensor, mask: Mask) -> list[float]:
        if self._tensors.get(layer) is not tensor:
            self._tensors = self._tensors | {layer: tensor}
            self._values.pop(mask, None)
            return list(tensor.flatten().tolist())
        if (values := self._values.get(mask)) is None:
            tensors = self._tensors
            joined = torch.cat([each.detach().flatten().to(tensor.device) for each in tensors.values()]).cpu()
            parts = joined.split([each.numel() for each in tensors.values()])
            values = self._values[mask] = {index: part.tolist() for index, part in zip(tensors, parts, strict=True)}
        return values[layer]
