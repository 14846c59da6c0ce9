"""Builds the model from Megatron-core's layers, and records which part of its tensor each rank holds."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.model.dispatch import Dispatch
from pretrain.model.layers import Layers
from pretrain.model.weights import roles_of
from pretrain.parallel.experts import SpreadDispatch, Take
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.sequence import SequenceParallel

with warnings.catch_warnings():
    # It warns that Transformer Engine and Apex are missing. These layers use neither.
    warnings.simplefilter("ignore")
    from megatron.core import ModelParallelConfig, tensor_parallel

# Keeps the rows of the logits' matrix aligned for tensor cores.
LOGIT_ALIGNMENT = 8
# Takes an input and a weight, as `linear` does.
Product = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Placement:
    """Where a rank's parameter lies in the whole tensor. Rows past the whole tensor's end are padding."""

    whole: tuple[int, ...]
    local: tuple[int, ...]
    offset: tuple[int, ...]
    # Of the tensor ranks that hold the same values, one counts them in the gradient norm and saves them.
    primary: bool = True


class Fused(nn.Module):
    """Column projections that are computed as one product. Its weight has their matrices one above another."""

    def __init__(self, projections: Sequence[nn.Module]) -> None:
        super().__init__()
        self.projections = list(projections)
        self.widths = [len(projection.get_parameter("weight")) for projection in projections]

    def take_weights(self) -> None:
        """The projections give up theirs. This lies in the first, so that all blocks share one compiled graph."""
        self.weight = nn.Parameter(torch.cat([projection.get_parameter("weight") for projection in self.projections]))
        for projection in self.projections:
            del projection.weight
        self.projections[0].fused = self


class FusedOutput:
    """Splits only when it is read. Compiled code then writes the parts' gradients side by side, with no copy."""

    def __init__(self, output: Tensor, widths: list[int]) -> None:
        self._output, self._widths = output, widths

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._output.split(self._widths, dim=-1))


class Row(tensor_parallel.RowParallelLinear):
    product: Product

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight)


class Whole(nn.Linear):
    product: Product

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight)


class MegatronLayers(Layers):
    """With one tensor rank the projections are plain ones, so that a whole block compiles as one graph."""

    def __init__(
        self, groups: ProcessGroups, dtype: torch.dtype, sequence: bool, take: Take, product: Product | None = None
    ) -> None:
        """`product` takes the place of every product in the blocks, and its collectives then overlap with nothing."""
        self._groups, self._is_plain, self._product = groups, product is None, product or nn.functional.linear
        self._sequence = SequenceParallel(groups.tensor) if sequence and groups.tensor.size() > 1 else None
        self._take = take
        self.fused: list[Fused] = []
        self._size, self._rank = groups.tensor.size(), groups.tensor.rank()
        self._placements: dict[tuple[nn.Module, str], Placement] = {}
        config = ModelParallelConfig(
            tensor_model_parallel_size=self._size,
            params_dtype=dtype,
            use_cpu_initialization=True,
            perform_initialization=False,
            gradient_accumulation_fusion=False,
        )
        self._options: dict[str, Any] = {"config": config, "init_method": None, "tp_group": groups.tensor}
        # Megatron asks for a single hardware queue, which would make our table stream wait for the backbone's kernels.
        warnings.filterwarnings("ignore", ".*CUDA_DEVICE_MAX_CONNECTIONS")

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
            return self.whole(inputs, outputs)
        layer = Row(inputs, outputs, bias=False, input_is_parallel=True, skip_bias_add=False, **self._options)
        layer.product = self._row_product
        local = inputs // self._size
        self._placements[layer, "weight"] = Placement((outputs, inputs), (outputs, local), (0, self._rank * local))
        return layer

    def whole(self, inputs: int, outputs: int) -> nn.Module:
        layer = Whole(inputs, outputs, bias=False)
        layer.product = self._product
        return layer

    def embedding(self, vocab_size: int, width: int) -> nn.Module:
        # Padded so that ZeRO's flat shards are whole rows too.
        return self._embedding(vocab_size, width, row_multiple=self._groups.data.size())

    def tied_embedding(self, vocab_size: int, width: int) -> nn.Module:
        return self._embedding(vocab_size, width, row_multiple=LOGIT_ALIGNMENT)

    def _embedding(self, vocab_size: int, width: int, row_multiple: int) -> nn.Module:
        local = math.ceil(vocab_size / (self._size * row_multiple)) * row_multiple
        layer = tensor_parallel.VocabParallelEmbedding(local * self._size, width, **self._options)
        self._placements[layer, "weight"] = Placement((vocab_size, width), (local, width), (self._rank * local, 0))
        return layer

    @property
    def spreads_experts(self) -> bool:
        return self._size > 1 or self._groups.experts is not None

    def split(self, module: nn.Module, attribute: str) -> None:
        ranks, rank, whole = self._size, self._rank, tuple(getattr(module, attribute).shape)
        if roles_of(module)[attribute].is_expert and (group := self._groups.experts):
            ranks, rank = ranks * group.size(), rank * group.size() + group.rank()
        local = (whole[0] // ranks, *whole[1:])
        setattr(module, attribute, nn.Parameter(torch.empty(local)))
        self._placements[module, attribute] = Placement(whole, local, (rank * local[0], *[0] * len(local[1:])))

    def dispatch(self, chosen: Tensor, experts: int) -> Dispatch:
        if self.spreads_experts:
            return SpreadDispatch(chosen, experts, self._groups, self._take)
        return super().dispatch(chosen, experts)

    def begin_terms(self, x: Tensor) -> Tensor:
        if self._sequence:
            return self._sequence.gather_for_columns(x)
        return tensor_parallel.copy_to_tensor_model_parallel_region(x, self._groups.tensor) if self._size > 1 else x

    def sum_terms(self, term: Tensor) -> Tensor:
        if self._sequence:
            return self._sequence.sum_of_rows(term)
        if self._size == 1:
            return term
        return tensor_parallel.reduce_from_tensor_model_parallel_region(term, self._groups.tensor)

    def fuse(self, projections: Sequence[nn.Module]) -> None:
        self.fused.append(Fused(projections))

    def project(self, x: Tensor, projections: Sequence[Any]) -> Iterable[Tensor]:
        fused = projections[0].fused
        return FusedOutput(self._column_product(x, fused.weight), fused.widths)

    def project_own(self, x: Tensor, projection: Any) -> Tensor:
        return self._product(x, projection.weight)

    def scatter_tokens(self, x: Tensor) -> Tensor:
        return self._sequence.scatter(x) if self._sequence else x

    def gather_tokens(self, x: Tensor) -> Tensor:
        return self._sequence.gather(x) if self._sequence else x

    def _column_product(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._size == 1:
            return self._product(x, weight)
        if self._sequence and self._is_plain:
            return self._sequence.column_product(x, weight)
        if not self._is_plain:
            return self._product(self.begin_terms(x), weight)
        # The backward pass all-reduces the input's gradient while it computes the weight's.
        return tensor_parallel.linear_with_grad_accumulation_and_async_allreduce(
            x,
            weight,
            bias=None,
            gradient_accumulation_fusion=False,
            allreduce_dgrad=True,
            sequence_parallel=False,
            tp_group=self._groups.tensor,
        )

    def _row_product(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._sequence and self._is_plain:
            return self._sequence.row_product(x, weight)
        return self.sum_terms(self._product(x, weight))

    def own_kv_heads(self, rows: Tensor) -> Tensor:
        """This rank's heads of `rows` [..., kv_heads, head_dim]. The backward pass joins the ranks' gradients."""
        copies = max(self._size // rows.shape[-2], 1)
        if self._size > 1:
            rows = tensor_parallel.copy_to_tensor_model_parallel_region(rows, self._groups.tensor)
        return rows.chunk(self._size // copies, dim=-2)[self._rank // copies]

    def placement(self, layer: nn.Module, attribute: str = "weight") -> Placement:
        """Layers that were not split are whole on every tensor rank."""
        if (layer, attribute) in self._placements:
            return self._placements[layer, attribute]
        shape = tuple(getattr(layer, attribute).shape)
        return Placement(shape, shape, (0,) * len(shape), primary=self._rank == 0)

    def _column(self, whole: tuple[int, int], local: int, slot: int, primary: bool = True) -> nn.Module:
        inputs = whole[1]
        if self._size == 1:
            layer = super().column(inputs, local)
        else:
            layer = tensor_parallel.ColumnParallelLinear(inputs, local * self._size, bias=False, **self._options)
        self._placements[layer, "weight"] = Placement(whole, (local, inputs), (slot * local, 0), primary)
        return layer
