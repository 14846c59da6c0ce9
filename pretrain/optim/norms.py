"""Gradient norms that stay accurate over millions of values."""

from collections.abc import Sequence

import torch
from torch import Tensor

CHUNK = 4096
# Below this many values, copying a tensor costs less than summing it alone.
SMALL = 2**17


def squared_norm(flat: Tensor) -> Tensor:
    """Sums short chunks in fp32, and the chunks in fp64. One long fp32 sum drifts on a CPU, and all-fp64 is slow."""
    in_chunks = len(flat) // CHUNK * CHUNK
    parts = (flat[:in_chunks].view(-1, CHUNK), flat[None, in_chunks:])
    return torch.cat([torch.linalg.vector_norm(part, dim=1) for part in parts]).double().square().sum()


def squared_norms(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Their sum. A GPU sums each tensor as a tree, which does not drift, so one kernel takes them all."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if torch.device(device).type == "cuda":
        return torch.stack(torch._foreach_norm(list(tensors))).double().square().sum()
    small = [tensor for tensor in tensors if len(tensor) < SMALL]
    large = [tensor for tensor in tensors if len(tensor) >= SMALL]
    return torch.stack([squared_norm(tensor) for tensor in (torch.cat([tensors[0][:0], *small]), *large)]).sum()


def clip_factor(grad_norm: float, clip: float) -> float:
    """What clipping multiplies the gradient by, as in torch's `clip_grad_norm_`. A `clip` of 0 turns it off."""
    return min(clip / (grad_norm + 1e-6), 1.0) if clip else 1.0
