"""A plugin whose layers use what the examples do not, and the settings that choose layers in tests."""

import torch
from torch import nn

from tests.support.forking import ROOT

FILES = [str(ROOT / "examples" / name) for name in ("mixer.py", "feed_forward.py")]
EXAMPLES = [
    f'plugins=["{FILES[0]}", "{FILES[1]}"]',
    *("model.mixer=short_conv", "model.mixer_layers=[0]", "model.feed_forward=soft_experts"),
]
PLUGIN = "plugins=tests.support.layer_plugins"
AWKWARD = [PLUGIN, "model.mixer=attention", "model.mixer_layers=[1]", "model.feed_forward=by_sign"]
UNCACHED = [PLUGIN, "model.mixer=running_mean", "model.mixer_layers=[1]"]


def register(parts):
    parts.mixer("attention", Attention)
    parts.mixer("running_mean", RunningMean, cached=False)
    parts.feed_forward("by_sign", BySign)


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_dim, queries = shape.head_dim, shape.num_heads * shape.head_dim
        self.q_proj = nn.Linear(shape.hidden_size, queries, bias=False)
        self.k_proj = nn.Linear(shape.hidden_size, shape.num_kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.hidden_size, shape.num_kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(queries, shape.hidden_size, bias=False)

    def forward(self, x, context):
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)) for linear in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(context.attend(context.rotate(q), context.rotate(k), v).flatten(2))


class RunningMean(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.out = nn.Linear(shape.hidden_size, shape.hidden_size)

    def forward(self, x, context):
        places = torch.arange(x.shape[1])
        back = places[:, None] - places
        in_document = (back >= 0) & (back <= context.depth[..., None])
        return self.out(in_document.to(x.dtype) @ x / (context.depth[..., None] + 1))


class BySign(nn.Module):
    """It has a buffer, a fixed weight, a weight that only some ranks' tokens use, and one that none do."""

    def __init__(self, shape):
        super().__init__()
        self.direction = nn.Buffer(torch.randn(shape.hidden_size) / shape.hidden_size**0.5, persistent=False)
        self.fixed = nn.Parameter(torch.eye(shape.hidden_size), requires_grad=False)
        self.usual, self.rare, self.unused = (nn.Linear(shape.hidden_size, shape.hidden_size) for _ in range(3))

    def forward(self, x):
        output, is_rare = self.usual(x @ self.fixed), x @ self.direction > 1.5
        return output + self.rare(x) * is_rare[..., None] if is_rare.any() else output
