"""Takes the gradient of a step's rows back through their tables' Norm.

Norm is recomputed, because keeping its fp32 activations would double the rows' memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Tables are taken together up to this many values, below which calling an operator costs more than its work.
VALUES_AT_ONCE = 2**20


def backward_through(norms: Sequence[Any], raw_rows: Sequence[list[Tensor]], gradients: Sequence[Tensor]) -> None:
    """Overwrites each table's gradient with that of its raw rows, which are in the parts that they arrived in."""
    at_once = max(VALUES_AT_ONCE // gradients[0].numel(), 1)
    for start in range(0, len(norms), at_once):
        tables = slice(start, start + at_once)
        raw = torch.cat([part for parts in raw_rows[tables] for part in parts]).float()
        raw = raw.view(-1, *gradients[0].shape).requires_grad_()
        if len(raw) == 1:
            norms[start](raw).backward(gradients[start][None])
        else:
            weights = torch.stack([norm.weight for norm in norms[tables]]).float()[:, None, None]
            scaled = nn.functional.rms_norm(raw, raw.shape[-1:], eps=norms[start].eps) * weights
            scaled.backward(torch.stack(list(gradients[tables])))
        assert raw.grad is not None
        for gradient, of_raw in zip(gradients[tables], raw.grad, strict=True):
            gradient.copy_(of_raw)
