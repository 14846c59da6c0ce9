"""A mixer of your own: a gated short convolution in place of attention. docs/how-to/plugins.md explains it."""

import torch
from torch import nn

TAPS = 3


def register(parts):
    parts.mixer("short_conv", ShortConv, reach=TAPS - 1)


class ShortConv(nn.Module):
    # These are no matrices, so they get neither Muon nor weight decay.
    vectors = ("taps",)

    def __init__(self, shape):
        super().__init__()
        self.inward = nn.Linear(shape.hidden_size, 3 * shape.hidden_size, bias=False)
        self.taps = nn.Parameter(torch.full((TAPS, shape.hidden_size), 1 / TAPS))
        self.outward = nn.Linear(shape.hidden_size, shape.hidden_size, bias=False)

    def forward(self, x, context):
        values, input_gate, output_gate = self.inward(x).chunk(3, dim=-1)
        values = values * input_gate
        # The context stops at a document's start, skips padding and keeps the cache.
        recent = torch.stack([values, *context.earlier(values, range(1, TAPS))], dim=-2)
        return self.outward(output_gate * (recent * self.taps).sum(-2))
