"""The arithmetic of training, for MFU and for comparing runs by compute."""

import functools
from collections import Counter
from typing import NamedTuple

from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.counts import block_matrix_shapes, count_parameters


class Size(NamedTuple):
    """A run records it, because a report may not load the plugins that it depends on."""

    parameters: int
    table_parameters: int
    # With Muon's share.
    flops_per_token: float


def size_of(config: RunConfig) -> Size:
    count, muon = count_parameters(config.model.architecture), muon_flops_per_step(config) / config.tokens_per_step
    return Size(count.total, count.tables, flops_per_token(config) + muon)


def block_flops(arch: Architecture) -> int:
    """Of a token's forward pass through the blocks' matrices."""
    return _block_flops(arch, arch.loaded_parts)


@functools.lru_cache(maxsize=256)
def _block_flops(arch: Architecture, _: tuple[object, ...]) -> int:
    return sum(count * part.product_flops for part, count in Counter(arch.parts).items())


def flops_per_token(config: RunConfig) -> int:
    """Three times the forward pass, with no discount for the causal mask, as MFU is usually published.

    Tables and the input embedding are looked up, not multiplied, so they count nothing. Nor do recomputation
    and the experts that a token does not take.
    """
    arch, length = config.model.architecture, config.data.seq_len
    forward = block_flops(arch) + 2 * arch.vocab_size * arch.hidden_size
    for mixer in (block.mixer for block in arch.blocks if block.mixer.attends):
        forward += 2 * mixer.num_heads * (mixer.score_size + mixer.head_dim) * min(length, mixer.window or length)
    return 3 * (forward + sum(block.mixer.state_flops for block in arch.blocks))


def muon_parameters(config: RunConfig) -> int:
    """They have one moment, where the others have Adam's two."""
    return count_parameters(config.model.architecture).block_matrices if config.optimizer.name == "muon" else 0


def muon_flops_per_step(config: RunConfig) -> int:
    """Five Newton-Schulz iterations of three products each. They are not part of MFU."""
    shapes = block_matrix_shapes(config.model.architecture) if config.optimizer.name == "muon" else []
    return sum(5 * 2 * min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes)
