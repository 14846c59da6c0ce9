"""`parallel.table_exchange: rows`: only the rows that a step touches travel, to and from the ranks that own them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.model.architecture import Architecture
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.train.optim.engine import Engine
from pretrain.train.optim.weights import Weight
from pretrain.train.optim.zero_internals import squared_norm


def shard_shift(table: int, tables: int, data_ranks: int) -> int:
    """Each table's shares are dealt from another rank on. Low IDs are the frequent ones, and all ranks want them."""
    return table * max(data_ranks // tables, 1) % data_ranks


class Route(NamedTuple):
    """One table's traffic at one rank. A slice is the part of a row that one tensor rank reads."""

    # As an owner: the slices that are asked for, rank after rank, and how many each rank asks for.
    served: Tensor
    served_counts: list[int]
    # The distinct ones among them, and each request's place among those.
    touched: np.ndarray
    places: Tensor
    # As a reader: its IDs in the order of their owners, the way back to sorted order, and how many each owner has.
    by_owner: Tensor
    by_id: Tensor
    owner_counts: list[int]


class RowExchange:
    """ZeRO-3 still holds and steps every row: its dense gradient is zero but for the touched ones."""

    def __init__(self, engine: Engine, arch: Architecture, groups: ProcessGroups, device: Device) -> None:
        self.engine, self._arch, self._groups, self._device = engine, arch, groups, device
        self._tensor, self._data = groups.tensor.size(), groups.data.size()
        self._slices = 1 if arch.memory_target == "hidden" else min(self._tensor, arch.num_kv_heads)
        self._width = arch.kv_size // self._slices
        # DeepSpeed would average over the data ranks. A hidden state's gradient comes whole from every tensor rank.
        self._senders = self._data * (self._tensor if arch.memory_target == "hidden" else 1)
        self._share_rows = engine.weights[0].placement.local[0] // self._data
        self._routes: list[Route] = []
        self._dirty: list[tuple[Tensor, Tensor]] = []
        engine.zero.take_gradients_directly()

    def fetch(self, token_ids: np.ndarray) -> list[Tensor]:
        wanted = self._everyones_ids(token_ids)
        by_shift = {
            shift: self._route(shift, token_ids, wanted) for shift in {w.shard_shift for w in self.engine.weights}
        }
        self._routes = [by_shift[weight.shard_shift] for weight in self.engine.weights]
        return [self._rows(weight, route) for weight, route in zip(self.engine.weights, self._routes, strict=True)]

    def send_back(self, gradients: Iterator[Tensor]) -> Tensor:
        for shard, touched in self._dirty:
            shard.index_fill_(0, touched, 0)
        self._dirty, squares = [], []
        for weight, route, gradient in zip(self.engine.weights, self._routes, gradients, strict=True):
            summed = gradient.flatten(1)
            if dist.get_world_size() > 1:
                arrived = _all_to_all(summed.index_select(0, route.by_owner), route.owner_counts, route.served_counts)
                summed = arrived.new_zeros(len(route.touched), self._width).index_add_(0, route.places, arrived)
                summed /= self._senders
            squares.append(squared_norm(summed.flatten()))
            # Summed first, so that with offload each touched row crosses to the host once.
            shard = self.engine.zero.gradient_shard(weight.parameter).view(-1, self._width)
            touched = torch.from_numpy(route.touched).to(shard.device)
            shard.index_copy_(0, touched, self._device.take(summed) if shard.is_cpu else summed)
            self._dirty.append((shard, touched))
        return torch.stack(squares).sum()

    def _rows(self, weight: Weight, route: Route) -> Tensor:
        rows = self.engine.zero.working_shard(weight.parameter).view(-1, self._width).index_select(0, route.served)
        if dist.get_world_size() > 1:
            rows = _all_to_all(rows, route.served_counts, route.owner_counts).index_select(0, route.by_id)
        return rows.unflatten(1, (-1, self._arch.head_dim))

    def _everyones_ids(self, token_ids: np.ndarray) -> np.ndarray:
        """[data ranks, padded vocabulary], true where a rank reads an ID."""
        own = np.zeros((1, self._share_rows * self._data * self._tensor), bool)
        own[0, token_ids] = True
        if self._data == 1:
            return own
        bits = self._device.put(np.packbits(own, axis=1))
        everyone = bits.new_empty(self._data, bits.shape[1])
        dist.all_gather(list(everyone.split(1)), bits, group=self._groups.data)
        return np.unpackbits(everyone.cpu().numpy(), axis=1, count=own.shape[1]).view(bool)

    def _route(self, shift: int, token_ids: np.ndarray, wanted: np.ndarray) -> Route:
        tensor, data, rows, put = self._tensor, self._data, self._share_rows, self._device.put
        first = (self._groups.tensor.rank() * data + (self._groups.data.rank() + shift) % data) * rows
        # Ranks are numbered data rank first, and the tensor ranks of one data rank read the same IDs.
        reader, row = np.nonzero(wanted[:, first : first + rows].repeat(tensor, axis=0))
        served = row * self._slices + reader % tensor * self._slices // tensor
        touched, places = np.unique(served, return_inverse=True)
        vocabulary_shard, share = np.divmod(token_ids // rows, data)
        owners = (share - shift) % data * tensor + vocabulary_shard
        by_owner = np.argsort(owners, kind="stable")
        served_counts, owner_counts = (
            np.bincount(ranks, minlength=tensor * data).tolist() for ranks in (reader, owners)
        )
        by_id = np.argsort(by_owner)
        return Route(put(served), served_counts, touched, put(places), put(by_owner), put(by_id), owner_counts)


def _all_to_all(rows: Tensor, sent_counts: list[int], received_counts: list[int]) -> Tensor:
    received = rows.new_empty(sum(received_counts), rows.shape[1])
    dist.all_to_all_single(received, rows, received_counts, sent_counts)
    return received
