"""FSDP overlaps its collectives by running them on streams. A CPU has none, and would wait for each where it starts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class BackgroundReduceScatter:
    """For `set_custom_reduce_scatter`. Only for a unit that is reduced once a step, whose result FSDP does not read.

    gloo's own reduce-scatter is an all-reduce, which sends twice as much as this.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[dist.Work, Tensor, Tensor]] = []

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, **_: Any) -> None:
        terms = torch.empty_like(input_tensor)
        arrival = dist.all_to_all_single(terms, input_tensor, group=group, async_op=True)
        self._pending.append((arrival, terms.view(group.size(), -1), output_tensor))

    def finish(self) -> None:
        for arrival, terms, total in self._pending:
            arrival.wait()
            torch.sum(terms, dim=0, out=total)
        self._pending.clear()
