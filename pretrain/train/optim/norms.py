"""Gradient norms that stay accurate over millions of values."""

import torch
from torch import Tensor

CHUNK = 4096


def squared_norm(flat: Tensor) -> Tensor:
    """Sums short chunks in fp32, and the chunks in fp64. One long fp32 sum drifts on a CPU, and all-fp64 is slow."""
    in_chunks = len(flat) // CHUNK * CHUNK
    parts = (flat[:in_chunks].view(-1, CHUNK), flat[None, in_chunks:])
    return torch.cat([torch.linalg.vector_norm(part, dim=1) for part in parts]).double().square().sum()
