"""Rotary position embedding in the half-split convention."""

from typing import NamedTuple

import torch
from torch import Tensor

from pretrain.model.spec.part import Rope


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor


def rotation_at(positions: Tensor, rope: Rope, dtype: torch.dtype) -> Rotation:
    """Angles for `positions` [batch or 1, tokens]. No buffer holds them, as transformers would load it as zeros."""
    wide = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, rope.size, 2, dtype=wide, device=positions.device) / rope.size
    angles = positions[..., None, None].to(wide) * (1.0 / rope.theta**exponents)
    return Rotation(angles.cos(), angles.sin())


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotate `x` [batch, tokens, heads, head_dim]."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = rotation
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)], dim=-1)
