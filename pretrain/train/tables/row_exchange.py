"""`parallel.table_exchange: rows`: only the rows that a step reads are sent, to and from the ranks that own them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.model.architecture import Architecture
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.train.optim.engine import Engine
from pretrain.train.optim.norms import squared_norm
from pretrain.train.optim.weights import Weight
from pretrain.train.tables.update import TableUpdate


def rotate_shards(tables: Sequence[Weight], data_ranks: int) -> list[Weight]:
    """Gives each table's first shard to a different rank. It holds the frequent low IDs, which every rank asks for."""
    stride = max(data_ranks // len(tables), 1)
    return [table._replace(shard_shift=number * stride % data_ranks) for number, table in enumerate(tables)]


class Route(NamedTuple):
    """What one rank sends and receives for one table. A slice is the part of a row that one tensor rank reads."""

    # As an owner: the slices that are requested, rank after rank, and how many each rank requests.
    served: Tensor
    served_counts: list[int]
    # The distinct slices among them, and where each request is among those.
    touched: np.ndarray
    touched_inverse: Tensor
    # As a reader: the permutation that orders its rows by owner, its inverse, and how many rows each owner has.
    by_owner: Tensor
    by_id: Tensor
    owner_counts: list[int]


class RowExchange:
    def __init__(
        self, engine: Engine, update: TableUpdate, arch: Architecture, groups: ProcessGroups, device: Device
    ) -> None:
        self._tables, self._update, self._groups, self._device = engine.weights, update, groups, device
        self._tensor, self._data, self._head_dim = groups.tensor.size(), groups.data.size(), arch.head_dim
        self._slices = 1 if arch.memory_target == "hidden" else min(self._tensor, arch.num_kv_heads)
        self._width = arch.kv_size // self._slices
        # Memory that joins the hidden state gets its whole gradient from every tensor rank.
        self._senders = self._tensor if arch.memory_target == "hidden" else 1
        self._shard_rows = self._tables[0].placement.local[0] // self._data
        self._routes: list[Route] = []
        engine.zero.take_gradients_directly()

    def fetch(self, row_ids: np.ndarray) -> list[Tensor]:
        requested = self._all_requests(row_ids)
        shifts = {table.shard_shift for table in self._tables}
        by_shift = {shift: self._route(shift, row_ids, requested) for shift in shifts}
        self._routes = [by_shift[table.shard_shift] for table in self._tables]
        return [self._rows(table, route) for table, route in zip(self._tables, self._routes, strict=True)]

    def send_back(self, gradients: Iterator[Tensor]) -> Tensor:
        squares = []
        for table, route, gradient in zip(self._tables, self._routes, gradients, strict=True):
            summed = gradient.flatten(1)
            if dist.get_world_size() > 1:
                # The sum is taken on the device, so that with offload each row is copied to the host only once.
                arrived = _all_to_all(summed.index_select(0, route.by_owner), route.owner_counts, route.served_counts)
                summed = arrived.new_zeros(len(route.touched), self._width)
                summed.index_add_(0, route.touched_inverse, arrived).div_(self._senders)
            squares.append(squared_norm(summed.flatten()))
            self._update.set_gradient(table, route.touched, summed)
        return torch.stack(squares).sum()

    def _rows(self, table: Weight, route: Route) -> Tensor:
        rows = self._update.read(table, route.served, self._width)
        if dist.get_world_size() > 1:
            rows = _all_to_all(rows, route.served_counts, route.owner_counts).index_select(0, route.by_id)
        return rows.unflatten(1, (-1, self._head_dim))

    def _all_requests(self, row_ids: np.ndarray) -> np.ndarray:
        """[data ranks, rows of the padded table], true where a rank reads a row."""
        own = np.zeros((1, self._shard_rows * self._data * self._tensor), bool)
        own[0, row_ids] = True
        if self._data == 1:
            return own
        bits = self._device.put(np.packbits(own, axis=1))
        gathered = bits.new_empty(self._data, bits.shape[1])
        dist.all_gather(list(gathered.split(1)), bits, group=self._groups.data)
        return np.unpackbits(gathered.cpu().numpy(), axis=1, count=own.shape[1]).view(bool)

    def _route(self, shift: int, row_ids: np.ndarray, requested: np.ndarray) -> Route:
        tensor, data, rows, put = self._tensor, self._data, self._shard_rows, self._device.put
        first = (self._groups.tensor.rank() * data + (self._groups.data.rank() + shift) % data) * rows
        # A global rank is data rank × tensor size + tensor rank. The tensor ranks of one data rank read the same rows.
        reader, row = np.nonzero(requested[:, first : first + rows].repeat(tensor, axis=0))
        served = row * self._slices + reader % tensor * self._slices // tensor
        touched, inverse = np.unique(served, return_inverse=True)
        tensor_rank, shard = np.divmod(row_ids // rows, data)
        owners = (shard - shift) % data * tensor + tensor_rank
        by_owner = np.argsort(owners, kind="stable")
        served_counts, owner_counts = (
            np.bincount(ranks, minlength=tensor * data).tolist() for ranks in (reader, owners)
        )
        by_id = np.argsort(by_owner)
        return Route(put(served), served_counts, touched, put(inverse), put(by_owner), put(by_id), owner_counts)


def _all_to_all(rows: Tensor, sent_counts: list[int], received_counts: list[int]) -> Tensor:
    received = rows.new_empty(sum(received_counts), rows.shape[1])
    dist.all_to_all_single(received, rows, received_counts, sent_counts)
    return received
