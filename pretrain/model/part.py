"""What every part's module has in common."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from pretrain.model.context import Rows


class Place(NamedTuple):
    """Where in which model a part is built."""

    # Its path in the decoder.
    name: str
    # Whether the tables already hold their normalised rows.
    folded: bool = False


class Routing(NamedTuple):
    """What a router made of the tokens, as [batch, tokens, experts] and [batch, tokens, k]."""

    logits: Tensor
    chosen: Tensor


class PartModule(nn.Module):
    """It is built from `(spec, layers, place)`, and `forward(x, rows, context)` returns what it adds to the stream.

    A part with an auxiliary loss returns that too, as [batch, tokens]. One with experts returns its `Routing`.
    """

    def row_norm(self, kind: str) -> nn.Module | None:
        """A norm that depends on one row of that table alone, and so may be applied once to each distinct row."""
        return None

    def before_norm(self, rows: Rows) -> Tensor | None:
        """What a mixer adds to the stream before it reads it."""
        return None

    def compile_pieces(self, compile: Callable) -> None:
        """For a block that cannot be one graph. Nothing that is compiled may communicate."""
