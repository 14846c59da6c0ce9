"""Writes and reads tensor slices in torch.distributed.checkpoint's format. No tensor moves between ranks."""

import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from pretrain.checkpoint.slices import TensorSlice
from pretrain.checkpoint.tensor_index import read_tensor_index


def _chunk(part: TensorSlice) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(part.offset), part.values.shape)


def _by_index(slices: Sequence[TensorSlice]) -> dict[MetadataIndex, TensorSlice]:
    return {MetadataIndex(part.key, part.offset): part for part in slices}


class _Writing(dcp.DefaultSavePlanner):
    def __init__(self, slices: Sequence[TensorSlice]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._slices = _by_index(slices)

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, part in self._slices.items():
            data = TensorWriteData(_chunk(part), TensorProperties(part.values.dtype), torch.Size(part.whole))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        part = self._slices[write_item.index]
        return part.read() if part.read else part.values


class _Reading(dcp.DefaultLoadPlanner):
    def __init__(self, slices: Sequence[TensorSlice]) -> None:
        super().__init__()
        self._slices = _by_index(slices)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._slices[index].values


def write_slices(slices: Sequence[TensorSlice], folder: Path, group: ProcessGroup) -> None:
    """Collective. It fails if the ranks' slices overlap or leave part of a tensor out."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    dcp.save({}, storage_writer=writer, planner=_Writing(slices), process_group=group)


class TensorReader:
    """Holds one stored slice in memory at a time."""

    def __init__(self, folder: Path) -> None:
        self._storage = dcp.FileSystemReader(folder)
        metadata = read_tensor_index(folder)
        self._storage.set_up_storage_reader(metadata, is_coordinator=False)
        stored = metadata.state_dict_metadata.items()
        self._stored = {key: entry for key, entry in stored if isinstance(entry, TensorStorageMetadata)}
        self._row_spans: dict[str, np.ndarray] = {}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(entry.size) for key, entry in self._stored.items()}

    def stored_end(self, key: str, row: int) -> int:
        """The row at which the stored slices that hold this one end."""
        return max(chunk.offsets[0] + chunk.sizes[0] for chunk in self._within(key, row, row + 1).chunks)

    def _within(self, key: str, start: int, stop: int) -> TensorStorageMetadata:
        """Only the stored slices with some of these rows. A large table has too many to go through for each block."""
        stored = self._stored[key]
        if key not in self._row_spans:
            self._row_spans[key] = np.array(
                [(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0]) for chunk in stored.chunks]
            )
        starts, stops = self._row_spans[key].T
        return dataclasses.replace(
            stored, chunks=[stored.chunks[n] for n in np.flatnonzero((starts < stop) & (stops > start))]
        )

    def fill(self, slices: Sequence[TensorSlice]) -> None:
        items: list[ReadItem] = []
        for part in slices:
            stored = self._within(part.key, part.offset[0], part.offset[0] + len(part.values))
            items += create_read_items_for_chunk_list(part.key, stored, [_chunk(part)])
        self._storage.read_data(LoadPlan(items), _Reading(slices)).wait()

    def whole(self, key: str) -> Tensor:
        stored = self._stored[key]
        values = torch.empty(stored.size, dtype=stored.properties.dtype)
        self.fill([TensorSlice(key, tuple(stored.size), (0,) * values.dim(), values)])
        return values
