"""The backbone's weights and gradients in a few flat buffers, each of which is one collective."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pretrain.optim.weights import Weight

# In elements. cuBLAS and NCCL use their fastest kernels only on aligned addresses.
ALIGNMENT = 64


class Operand(NamedTuple):
    """A parameter as autograd sees it: one weight, or several fused ones that lie one after another."""

    parameter: nn.Parameter
    weights: Sequence[Weight]

    @property
    def size(self) -> int:
        return sum(math.prod(weight.placement.local) for weight in self.weights)


def split_evenly(operands: Sequence[Operand], count: int) -> list[list[Operand]]:
    """At most `count` runs of consecutive operands, of about equal size."""
    total, start, runs = sum(operand.size for operand in operands), 0, dict[int, list[Operand]]()
    for operand in operands:
        runs.setdefault(start * count // total, []).append(operand)
        start += operand.size
    return list(runs.values())


class Bucket:
    """Every data-parallel rank has all of the values and gradients, and owns an equal range of them."""

    def __init__(self, operands: Sequence[Operand], group: ProcessGroup) -> None:
        self.operands, self._group = operands, group
        self.weights = [weight for operand in operands for weight in operand.weights]
        self._spans: dict[nn.Parameter, range] = {}
        end = 0
        for operand in operands:
            end = _round_up(end, ALIGNMENT)
            self._spans[operand.parameter] = range(end, end + operand.size)
            for weight in operand.weights:
                self._spans[weight.parameter] = span = range(end, end + math.prod(weight.placement.local))
                end = span.stop
        size = _round_up(end, ALIGNMENT * group.size())
        self._own = range(group.rank() * size // group.size(), (group.rank() + 1) * size // group.size())
        self._values = operands[0].parameter.new_zeros(size)
        self._gradients = torch.zeros_like(self._values, dtype=torch.float32)
        # In fp32 this is the same memory as the values.
        self._master = _cut(self._values, self._own).float()
        for operand in operands:
            columns = operand.weights[0].placement.local[1:]
            for parameter in (operand.parameter, *(weight.parameter for weight in operand.weights)):
                parameter.data = _cut(self._values, self._spans[parameter]).view(-1, *columns)
        self._in_flight: dist.Work | None = None

    def gradient(self, parameter: nn.Parameter) -> Tensor:
        return _cut(self._gradients, self._spans[parameter]).view_as(parameter)

    def master_shard(self, weight: Weight) -> tuple[Tensor, int]:
        """This rank's part of a weight in fp32, and where in the flattened weight it starts."""
        owned, start = self._owned(weight, weight), self._spans[weight.parameter].start
        return self._master.narrow(0, owned.start - self._own.start, len(owned)), max(owned.start - start, 0)

    def gradient_shard(self, first: Weight, last: Weight) -> Tensor:
        """This rank's part of the gradients of a run of weights. The padding between them is zero."""
        return _cut(self._gradients, self._owned(first, last))

    def start_reducing(self) -> None:
        if self._group.size() > 1:
            own = _cut(self._gradients, self._own)
            self._in_flight = dist.reduce_scatter_tensor(own, self._gradients, group=self._group, async_op=True)

    def scale_gradients(self, factor: float) -> None:
        _cut(self._gradients, self._own).mul_(factor)

    def zero_gradients(self) -> None:
        self._gradients.zero_()

    def start_gathering(self) -> None:
        """Refreshes the values from every rank's master weights."""
        self.wait()
        own = _cut(self._values, self._own).copy_(self._master)
        if self._group.size() > 1:
            self._in_flight = dist.all_gather_into_tensor(self._values, own, group=self._group, async_op=True)

    def wait(self) -> None:
        """With NCCL it is the current stream that waits, and not the host."""
        if self._in_flight is not None:
            self._in_flight.wait()
            self._in_flight = None

    def _owned(self, first: Weight, last: Weight) -> range:
        ends = self._spans[first.parameter].start, self._spans[last.parameter].stop
        return range(*(min(max(end, self._own.start), self._own.stop) for end in ends))


def _cut(flat: Tensor, span: range) -> Tensor:
    return flat[span.start : span.stop]


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
