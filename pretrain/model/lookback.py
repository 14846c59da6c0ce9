"""What came a few tokens before each position, for n-grams and short convolutions."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

TOKEN_IDS = "token IDs"


class Lookback(Protocol):
    @property
    def depth(self) -> Tensor:
        """[batch or 1, tokens]: how many tokens of its own document come before each one."""

    def earlier(self, x: Tensor, distances: Sequence[int], owner: str) -> list[Tensor]:
        """`x` [batch, tokens, width] at each distance back, or 0 before a document. A cache files it by `owner`."""


class WithinBatch(NamedTuple):
    """For whole sequences, with no cache."""

    depth: Tensor

    def earlier(self, x: Tensor, distances: Sequence[int], owner: str) -> list[Tensor]:
        farthest, tokens = max(distances), x.shape[1]
        padded = nn.functional.pad(x, (0, 0, farthest, 0))
        return [padded.narrow(1, farthest - back, tokens).where(self.depth[..., None] >= back, 0) for back in distances]


def document_depth(starts: Tensor) -> Tensor:
    """`starts` [batch, tokens] is true where a document begins. A sequence's first token always begins one."""
    places = torch.arange(starts.shape[1], device=starts.device)
    return places - (places * starts).cummax(1).values


def recent_tokens(token_ids: Tensor, lookback: Lookback | None, count: int) -> Tensor:
    """[batch, tokens, count], as a `TableIndex` takes them."""
    if lookback is None or count == 1:
        return token_ids[..., None]
    earlier = lookback.earlier(token_ids[..., None] + 1, range(1, count), TOKEN_IDS)
    return torch.cat([token_ids[..., None], torch.cat(earlier, dim=-1) - 1], dim=-1)
