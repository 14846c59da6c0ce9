"""Writes and reads pieces in torch.distributed.checkpoint's format. No tensor moves between ranks."""

import io
from collections.abc import Sequence
from pathlib import Path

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

from pretrain.checkpoint.pieces import Piece


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offset), piece.values.shape)


def _by_place(pieces: Sequence[Piece]) -> dict[MetadataIndex, Piece]:
    return {MetadataIndex(piece.key, piece.offset): piece for piece in pieces}


class _Writing(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = _by_place(pieces)

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, piece in self._pieces.items():
            data = TensorWriteData(_chunk(piece), TensorProperties(piece.values.dtype), torch.Size(piece.whole))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        return self._pieces[write_item.index].values


class _Reading(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__()
        self._pieces = _by_place(pieces)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index].values


def write_pieces(pieces: Sequence[Piece], folder: Path, group: ProcessGroup) -> None:
    """Collective. It fails if the ranks' pieces overlap or leave part of a tensor out."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    dcp.save({}, storage_writer=writer, planner=_Writing(pieces), process_group=group)


class TensorReader:
    """Holds one stored piece at a time."""

    def __init__(self, folder: Path) -> None:
        self._storage = dcp.FileSystemReader(folder)
        metadata = self._storage.read_metadata()
        self._storage.set_up_storage_reader(metadata, is_coordinator=False)
        stored = metadata.state_dict_metadata.items()
        self._stored = {key: entry for key, entry in stored if isinstance(entry, TensorStorageMetadata)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(entry.size) for key, entry in self._stored.items()}

    def fill(self, pieces: Sequence[Piece]) -> None:
        items: list[ReadItem] = []
        for piece in pieces:
            items += create_read_items_for_chunk_list(piece.key, self._stored[piece.key], [_chunk(piece)])
        self._storage.read_data(LoadPlan(items), _Reading(pieces)).wait()

    def whole(self, key: str) -> Tensor:
        stored = self._stored[key]
        values = torch.empty(stored.size, dtype=stored.properties.dtype)
        self.fill([Piece(key, tuple(stored.size), (0,) * values.dim(), values)])
        return values
