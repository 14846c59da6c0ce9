"""Initial weights that depend on the seed and the tensor's name, and on nothing else."""

import hashlib

import numpy as np
import torch

from pretrain.checkpoint.slices import TensorSlice
from pretrain.model.roles import Role

STANDARD_DEVIATION = 0.02
# Each block of rows has its own random stream, so that a rank generates little more than its shard.
BLOCK_ROWS = 64


def initialize(part: TensorSlice, role: Role, seed: int) -> None:
    """Fills a slice of a weight. It uses NumPy, because torch's normal draws depend on the CPU's vector width."""
    if role.initial_value is not None:
        part.values.fill_(role.initial_value)
        return
    name = int.from_bytes(hashlib.sha256(part.key.removeprefix("weights/").encode()).digest()[:16], "big")
    (top, left), (height, width) = part.offset, part.values.shape
    for block in range(top // BLOCK_ROWS, (top + height - 1) // BLOCK_ROWS + 1):
        stream = np.random.Generator(np.random.PCG64(np.random.SeedSequence([name, block, seed])))
        rows = torch.from_numpy(stream.standard_normal((BLOCK_ROWS, part.whole[1]), np.float32))
        origin = block * BLOCK_ROWS
        first, last = max(top, origin), min(top + height, origin + BLOCK_ROWS)
        part.values[first - top : last - top] = (
            rows[first - origin : last - origin, left : left + width] * STANDARD_DEVIATION
        )
