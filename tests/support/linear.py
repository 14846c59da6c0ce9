"""Inputs of the delta rule."""

import torch

from pretrain.model.delta_rule import Writes


def random_writes(tokens, head_dim=4):
    """Two sequences with two heads of values for each of keys. Documents start within chunks and at their edges."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape):
        return torch.randn(2, tokens, *shape, generator=generator, dtype=torch.float64)

    q, k = (torch.nn.functional.normalize(drawn(2, head_dim), dim=-1) for _ in range(2))
    starts = torch.stack([torch.isin(torch.arange(tokens), torch.tensor(own)) for own in ([0, 5, 6, 64, 127], [0])])
    return Writes(q, k, drawn(4, head_dim), -drawn(4).square() / 8, drawn(4).sigmoid()), starts
