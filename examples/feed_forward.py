"""A feed-forward of your own: a soft mixture of small experts. docs/how-to/plugins.md explains it."""

import torch
from torch import nn

EXPERTS, ROUTER_Z_LOSS = 4, 1e-3


def register(parts):
    parts.feed_forward("soft_experts", SoftExperts)


class SoftExperts(nn.Module):
    def __init__(self, shape):
        super().__init__()
        width = shape.intermediate_size // EXPERTS
        self.router = nn.Linear(shape.hidden_size, EXPERTS, bias=False)
        # Stacks of [outputs, inputs]. Muon takes each expert as a matrix of its own.
        self.up = nn.Parameter(0.02 * torch.randn(EXPERTS, width, shape.hidden_size))
        self.down = nn.Parameter(0.02 * torch.randn(EXPERTS, shape.hidden_size, width))

    def forward(self, x):
        scores = self.router(x)
        hidden = torch.einsum("bth,ewh->btew", x, self.up).relu().square()
        output = torch.einsum("btew,ehw->bth", hidden * scores.softmax(-1)[..., None], self.down)
        # An auxiliary loss has one value for each token.
        return output, ROUTER_Z_LOSS * scores.float().logsumexp(-1).square()
