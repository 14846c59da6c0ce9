"""Initial weights that depend on the seed and the tensor's name, and on nothing else."""

import hashlib

import numpy as np
import torch

from pretrain.checkpoint.pieces import Piece
from pretrain.model.architecture import Architecture

STANDARD_DEVIATION = 0.02
# Each block of rows has a stream of its own, so that a rank draws little more than its share.
BLOCK_ROWS = 64


def draw(piece: Piece, arch: Architecture, seed: int) -> None:
    """Fill a piece of a weight. NumPy, because torch's normal draws depend on the CPU's vector width."""
    if len(piece.whole) == 1:
        piece.values.fill_(arch.starting_value(piece.key))
        return
    name = int.from_bytes(hashlib.sha256(piece.key.removeprefix("weights/").encode()).digest()[:16], "big")
    (top, left), (height, width) = piece.offset, piece.values.shape
    for block in range(top // BLOCK_ROWS, (top + height - 1) // BLOCK_ROWS + 1):
        stream = np.random.Generator(np.random.PCG64(np.random.SeedSequence([name, block, seed])))
        rows = torch.from_numpy(stream.standard_normal((BLOCK_ROWS, piece.whole[1]), np.float32))
        origin = block * BLOCK_ROWS
        first, last = max(top, origin), min(top + height, origin + BLOCK_ROWS)
        piece.values[first - top : last - top] = (
            rows[first - origin : last - origin, left : left + width] * STANDARD_DEVIATION
        )
