"""Initial weights that depend on the seed and the tensor's name, and on nothing else."""

import functools
import hashlib

import numpy as np
import torch

from pretrain.checkpoint.slices import TensorSlice
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.plugin_parts import PluginPart
from pretrain.model.spec.roles import Role

STANDARD_DEVIATION = 0.02
# Each block of rows, and each expert, has its own random stream, so that a rank generates little more than its shard.
BLOCK_ROWS = 64


def initialize(part: TensorSlice, role: Role, seed: int) -> None:
    """Fills a slice of a weight. It uses NumPy, because torch's normal draws depend on the CPU's vector width."""
    if role.initial_value is not None:
        part.values.fill_(role.initial_value)
        return
    if role.initial_row is not None:
        part.values.copy_(torch.tensor(role.initial_row)[part.box[-1]])
        return
    (rows, *within_row), name = part.box, _number_for(part.key.removeprefix("weights/"))
    size = 1 if role.is_expert else BLOCK_ROWS
    for block in range(rows.start // size, (rows.stop - 1) // size + 1):
        stream = np.random.Generator(np.random.PCG64(np.random.SeedSequence([name, block, seed])))
        drawn = torch.from_numpy(stream.standard_normal((size, *part.whole[1:]), np.float32))
        origin = block * size
        first, last = max(rows.start, origin), min(rows.stop, origin + size)
        values = drawn[(slice(first - origin, last - origin), *within_row)]
        part.values[first - rows.start : last - rows.start] = values * STANDARD_DEVIATION


def initialize_as_built(part: TensorSlice, arch: Architecture, seed: int) -> None:
    """A plugin's part starts as its constructor leaves it, under a seed of its own."""
    place, _, path = part.key.removeprefix("weights/model.layers.").partition(".part.")
    layer, name = place.split(".")
    built = _built(arch.blocks[int(layer)].parts[name], _number_for(f"{seed}/{place}") % 2**63)
    part.values.copy_(built[path][part.box])


@functools.lru_cache(maxsize=1)
def _built(spec: PluginPart, seed: int) -> dict[str, torch.Tensor]:
    module = spec.instance(seed).requires_grad_(False)
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _number_for(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "big")
