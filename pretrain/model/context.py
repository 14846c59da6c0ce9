"""What a block's parts are given beside their input: the layer's own rotation and mask, and the earlier tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pretrain.model.delta_rule import Writes, delta_rule
from pretrain.model.kernels import AttentionMask, attend, causal_mask
from pretrain.model.lookback import Lookback, WithinBatch
from pretrain.model.rope import Rotation, rotation_at
from pretrain.model.spec.block import BlockSpec

# By the kind of table, the rows that a block reads for the tokens in hand: [batch, tokens, heads, head_dim], with an
# axis for the reads before the heads if the table is hashed. They have been through the block's `row_norm`.
Rows = Mapping[str, Tensor]


class AttentionBackend(Protocol):
    """One layer's mask, kernel and cache. Every tensor is [batch, tokens, heads, head_dim]."""

    @property
    def recall(self) -> Any:
        """With MA-Recall, what attends in place of `extend` and `attend`. Otherwise None."""

    def own_heads(self, x: Tensor) -> Tensor:
        """Of keys or values that an engine has left whole on every rank."""

    def extend(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Caches two tensors, such as keys and values, and returns them for all the tokens so far."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


class WholeSequences(NamedTuple):
    """The backend of training, which has no cache."""

    mask: AttentionMask
    recall: None = None

    def own_heads(self, x: Tensor) -> Tensor:
        return x

    def extend(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return first, second

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, self.mask)


class Recurrence(Protocol):
    """One linear layer's view of the earlier tokens. It handles documents, padding and the cache."""

    def earlier(self, x: Tensor, count: int) -> list[Tensor]:
        """`x` [batch, tokens, width] at one to `count` tokens back, or 0 before a document."""

    def scan(self, writes: Writes) -> Tensor: ...


class WithinDocuments(NamedTuple):
    """The recurrence of training, which has no cache."""

    lookback: Lookback

    def earlier(self, x: Tensor, count: int) -> list[Tensor]:
        return self.lookback.earlier(x, range(1, count + 1), "")

    def scan(self, writes: Writes) -> Tensor:
        return delta_rule(writes, self.lookback.depth == 0)[0]


def _at_once(compute: Callable[[], Tensor]) -> Tensor:
    return compute()


class Context(NamedTuple):
    rotation: Rotation
    attention: AttentionBackend
    lookback: Lookback
    # Only for a mixer that keeps a state.
    recurrence: Recurrence | None = None
    # Computes a product's input that costs less to compute again than to keep.
    cheaply: Callable[[Callable[[], Tensor]], Tensor] = _at_once


def training_contexts(
    blocks: Sequence[BlockSpec],
    embedded: Tensor,
    *,
    flash: bool = False,
    boundaries: Tensor | None = None,
    depth: Tensor | None = None,
    scaled_rotation: Rotation | None = None,
) -> list[Context]:
    """One for each block. `boundaries` keeps documents apart in attention, and `depth` in the lookback."""
    positions = torch.arange(embedded.shape[1], device=embedded.device)[None]
    lookback, mixers = WithinBatch(positions if depth is None else depth), [block.mixer for block in blocks]
    rotations = {
        rope: scaled_rotation if scaled_rotation and rope.scales else rotation_at(positions, rope, embedded.dtype)
        for rope in {spec.rope for spec in mixers}
    }
    backends = {
        window: WholeSequences(causal_mask(embedded, flash=flash, window=window, boundaries=boundaries))
        for window in {spec.window for spec in mixers}
    }
    recurrence = WithinDocuments(lookback)
    return [
        Context(rotations[mixer.rope], backends[mixer.window], lookback, recurrence if mixer.keeps_state else None)
        for mixer in mixers
    ]
