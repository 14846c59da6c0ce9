"""`model.merge_tokens`: the class of each token, which hashed tables take in place of its ID."""

import array
import base64
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor


def spelt(classes: Sequence[int]) -> str:
    """As checkpoints and config.json hold them: each ID's distance from its class, in little-endian 32 bits."""
    distances = array.array("i", (id_ - own for id_, own in enumerate(classes)))
    return base64.b64encode(zlib.compress(distances.tobytes())).decode()


class TokenClasses:
    """Not a buffer, which transformers would load as zeros. Without a text, every token is a class of its own."""

    def __init__(self, text: str | None = None) -> None:
        try:
            distances = array.array("i", zlib.decompressobj().decompress(base64.b64decode(text or ""), 2**26))
        except (ValueError, zlib.error):
            raise ValueError("The model's token_classes are damaged.") from None
        # The last entry serves -1, which stands for no token, and tokens that were added later.
        self._distances = torch.tensor([*distances, 0], device="cpu")

    def of(self, tokens: Tensor) -> Tensor:
        if self._distances.device != tokens.device:
            self._distances = self._distances.to(tokens.device)
        return tokens - self._distances[tokens.clamp(max=len(self._distances) - 1)]
