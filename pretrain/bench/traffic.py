"""Counts the bytes that this rank sends to others, and moves between host and device."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The operators that the compiler turns `torch.distributed`'s calls into.
COMPILED_COLLECTIVES = "_c10d_functional"


class Traffic(TorchDispatchMode):
    """By `label()` at the time. A collective counts what a ring sends, whatever the backend makes of it."""

    def __init__(self, label: Callable[[], str] = lambda: "all") -> None:
        super().__init__()
        self._label = label
        self.calls: Counter[str] = Counter()
        self.sent: Counter[str] = Counter()
        self.host_device = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_collective(func):
            self.calls[self._label()] += 1
            self.sent[self._label()] += sent_by(func, args)[1]
        elif func is torch.ops.aten.copy_.default and args[0].is_cpu != args[1].is_cpu:
            self.host_device += args[0].nbytes
        elif func is torch.ops.aten._to_copy.default and args[0].is_cpu != result.is_cpu:
            self.host_device += result.nbytes
        return result


def is_collective(operator: Any) -> bool:
    """Context parallelism's all-to-all is the only one that is ever compiled."""
    return operator.namespace == "c10d" or operator is torch.ops._c10d_functional.all_to_all_single.default


def sent_by(collective: Any, args: Any) -> tuple[dist.ProcessGroup, int]:
    """The group of a c10d operator's call, and the bytes that this rank sends."""
    if collective.namespace == COMPILED_COLLECTIVES:
        named = args[-1]
        group = dist.distributed_c10d._resolve_process_group(named) if isinstance(args[-1], str) else named
        return group, round(args[0].nbytes * (1 - 1 / group.size()))
    place = next(index for index, value in enumerate(args) if isinstance(value, torch.ScriptObject))
    name, group = collective._opname, dist.ProcessGroup.unbox(args[place])
    # The inputs come just before the group.
    size = sum(leaf.nbytes for leaf in tree_leaves(args[place - 1]) if isinstance(leaf, Tensor))
    if name == "alltoall_base_" and (counts := args[place + 2]):
        times = 1 - counts[group.rank()] / max(sum(counts), 1)
    elif "allgather" in name:
        times = group.size() - 1
    else:
        times = (1 - 1 / group.size()) * (2 if "allreduce" in name else 1)
    return group, round(size * times)
