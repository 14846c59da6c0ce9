"""Measurements of what a model's tables do."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pretrain.model.decoder import Decoder
from pretrain.model.mixers.memory_reader import across_query_groups
from pretrain.model.spec.tables import TableSet


def layers_with_tables(decoder: Decoder) -> list[int]:
    return sorted({layer for tables in decoder.arch.table_sets for layer in tables.layers})


@contextmanager
def without_memory(decoder: Decoder, layers: Iterable[int]) -> Iterator[None]:
    """Every row that these layers read is zero."""
    blocks = [decoder.blocks[layer] for layer in layers]
    for block in blocks:
        vars(block)["finished_rows"] = functools.partial(_zero_rows, block)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["finished_rows"]


def _zero_rows(block: Any, tables: TableSet, looked_up: Tensor) -> Tensor:
    return torch.zeros_like(type(block).finished_rows(block, tables, looked_up))


@contextmanager
def measuring_shares(decoder: Decoder) -> Iterator[dict[int, list[float]]]:
    """Fills in, by layer and head, the memory's part of the summed squares of itself and of what it is added to.

    The memory's part is what the layer's rule returns beyond its result for a memory of zero. Batches must be unpadded.
    """
    squares: dict[int, Tensor] = {}

    def add(layer: int, mix: Any, inputs: tuple[Tensor, Tensor], mixed: Tensor) -> None:
        context, memory = inputs
        alone = mix.forward(context, torch.zeros_like(across_query_groups(memory, context.shape[-2]))).double()
        sums = torch.stack([part.square().sum((0, 1, 3)) for part in (mixed.double() - alone, alone)])
        squares[layer] = squares.get(layer, 0) + sums

    shares: dict[int, list[float]] = {}
    with ExitStack() as hooks:
        for layer in decoder.arch.table_layers:
            hooks.enter_context(
                decoder.blocks[layer].get_submodule("attn.m_mix").register_forward_hook(functools.partial(add, layer))
            )
        yield shares
    shares |= {layer: (sums[0] / sums.sum(0)).nan_to_num().tolist() for layer, sums in squares.items()}


@torch.no_grad()
def nearest_rows(decoder: Decoder, name: str, ids: Sequence[int], count: int) -> list[tuple[int, int, float]]:
    """The pairs of `ids` whose rows in that table have the highest cosine similarity."""
    rows = decoder.get_submodule(name)(torch.tensor(ids, device=decoder.get_parameter("norm.weight").device)).float()
    rows = torch.nn.functional.normalize(rows, dim=-1)
    first, second = torch.triu_indices(len(ids), len(ids), 1, device=rows.device)
    similarities, places = (rows @ rows.T)[first, second].topk(min(count, len(first)))
    pairs = zip(first[places].tolist(), second[places].tolist(), similarities.tolist(), strict=True)
    return [(ids[one], ids[other], similarity) for one, other, similarity in pairs]
