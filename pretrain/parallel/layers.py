"""Builds the model from Megatron-core's layers, and records which part of its tensor each rank holds."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pretrain.model.layers import Layers
from pretrain.parallel.groups import ProcessGroups

with warnings.catch_warnings():
    # It warns that Transformer Engine and Apex are missing. These layers use neither.
    warnings.simplefilter("ignore")
    from megatron.core import ModelParallelConfig, tensor_parallel

# Keeps the rows of the logits' matrix aligned for tensor cores.
LOGIT_ALIGNMENT = 8


@dataclass(frozen=True)
class Placement:
    """Where a rank's parameter lies in the whole tensor. Rows past the whole tensor's end are padding."""

    whole: tuple[int, ...]
    local: tuple[int, ...]
    offset: tuple[int, ...]
    # Of the tensor ranks that hold the same values, one counts them in the gradient norm and saves them.
    primary: bool = True


class Column(tensor_parallel.ColumnParallelLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class Row(tensor_parallel.RowParallelLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class MegatronLayers(Layers):
    """With one tensor rank the projections are plain ones, so that a whole block compiles as one graph."""

    def __init__(self, groups: ProcessGroups, dtype: torch.dtype) -> None:
        self._groups = groups
        self._size, self._rank = groups.tensor.size(), groups.tensor.rank()
        self._placements: dict[nn.Module, Placement] = {}
        config = ModelParallelConfig(
            tensor_model_parallel_size=self._size,
            params_dtype=dtype,
            use_cpu_initialization=True,
            perform_initialization=False,
            gradient_accumulation_fusion=False,
        )
        self._options: dict[str, Any] = {"config": config, "init_method": None, "tp_group": groups.tensor}

    def column(self, inputs: int, outputs: int) -> nn.Module:
        return self._column((outputs, inputs), outputs // self._size, self._rank)

    def kv_heads(self, inputs: int, heads: int, head_dim: int) -> nn.Module:
        copies = self._groups.kv_replicas.size()
        local = heads * copies // self._size * head_dim
        return self._column((heads * head_dim, inputs), local, self._rank // copies, self._rank % copies == 0)

    def logits(self, inputs: int, vocab_size: int) -> nn.Module:
        local = math.ceil(vocab_size / (self._size * LOGIT_ALIGNMENT)) * LOGIT_ALIGNMENT
        return self._column((vocab_size, inputs), local, self._rank)

    def row(self, inputs: int, outputs: int) -> nn.Module:
        if self._size == 1:
            return super().row(inputs, outputs)
        layer = Row(inputs, outputs, bias=False, input_is_parallel=True, skip_bias_add=False, **self._options)
        local = inputs // self._size
        self._placements[layer] = Placement((outputs, inputs), (outputs, local), (0, self._rank * local))
        return layer

    def embedding(self, vocab_size: int, width: int) -> nn.Module:
        # Padded so that ZeRO's flat shards are whole rows too.
        data_size = self._groups.data.size()
        local = math.ceil(vocab_size / (self._size * data_size)) * data_size
        layer = tensor_parallel.VocabParallelEmbedding(local * self._size, width, **self._options)
        self._placements[layer] = Placement((vocab_size, width), (local, width), (self._rank * local, 0))
        return layer

    def copy_to_tensor_ranks(self, hidden: Tensor) -> Tensor:
        """One all-reduce of the input's gradient for a sublayer, in place of one for each column layer."""
        if self._size == 1:
            return hidden
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self._groups.tensor)

    def own_kv_heads(self, rows: Tensor) -> Tensor:
        """This rank's heads of `rows` [..., kv_heads, head_dim]. The backward pass joins the ranks' gradients."""
        copies = self._groups.kv_replicas.size()
        return self.copy_to_tensor_ranks(rows).chunk(self._size // copies, dim=-2)[self._rank // copies]

    def placement(self, layer: nn.Module) -> Placement:
        """Layers that were not split are whole on every tensor rank."""
        if layer in self._placements:
            return self._placements[layer]
        shape = tuple(layer.get_parameter("weight").shape)
        return Placement(shape, shape, (0,) * len(shape), primary=self._rank == 0)

    def _column(self, whole: tuple[int, int], local: int, slot: int, primary: bool = True) -> nn.Module:
        inputs = whole[1]
        if self._size == 1:
            layer = super().column(inputs, local)
        else:
            layer = Column(inputs, local * self._size, bias=False, disable_grad_reduce=True, **self._options)
        self._placements[layer] = Placement(whole, (local, inputs), (slot * local, 0), primary)
        return layer


def sum_gradient_over(group: ProcessGroup, weight: Tensor) -> None:
    """For a weight that several tensor ranks hold while each sees only its own heads' part of the gradient."""

    def add_up(gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    if group.size() > 1:
        weight.register_hook(add_up)
