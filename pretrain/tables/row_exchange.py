"""`parallel.table_exchange: rows`: only the rows that a step reads are sent, to and from the ranks that own them.

On a GPU, the copies and collectives run on a side stream, so they overlap with the backbone's kernels.
"""

from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pretrain.config.layout import table_groups
from pretrain.model.spec.tables import TableSet
from pretrain.optim.norms import squared_norm
from pretrain.optim.weights import Weight
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.streams import SideStream
from pretrain.tables.exchange import ExchangePlan, Transfer
from pretrain.tables.routing import Requests, Router
from pretrain.tables.selection import RowSelection
from pretrain.tables.update import TableUpdate

# Up to this many rows, padding the requests to one size is quicker than a collective that first tells their sizes.
PADDED_REQUESTS = 2**15


class RowExchange:
    returns_during_backward = True

    def __init__(
        self, tables: TableSet, weights: Sequence[Weight], update: TableUpdate, groups: ProcessGroups, device: Device
    ) -> None:
        self._update, self._device, self._side = update, device, SideStream(device.torch)
        self._tensor, self._data, self._head_dim = groups.tensor.size(), groups.data.size(), tables.head_dim
        self._slices = tables.row_slices(self._tensor)
        self._row_width, self._slice_width = tables.width, tables.width // self._slices
        # A row that is not split by head gets its whole gradient from every tensor rank.
        self._senders = 1 if tables.split_by_head else self._tensor
        shard_rows = weights[0].placement.local[0] // self._data
        self._router = Router(
            dist.get_rank(), self._tensor, self._data, shard_rows, len(weights), self._slices, table_groups(tables)
        )
        self._most_rows_asked = len(weights) * shard_rows
        self._squares: list[Tensor] = []

    def plan(self, selection: RowSelection, ranks: ProcessGroup) -> ExchangePlan:
        requests = self._router.requests(selection)
        return self._router.plan(selection, self._swap(requests, ranks) if self._data > 1 else requests)

    def _swap(self, own: Requests, ranks: ProcessGroup) -> Requests:
        """Sends each peer its part of this rank's requests, and returns theirs."""

        def swap(values: np.ndarray, sent: np.ndarray | int, received: np.ndarray | int) -> np.ndarray:
            counts = np.zeros((2, ranks.size()), int)
            counts[0, self._router.peers], counts[1, self._router.peers] = sent, received
            return _all_to_all(torch.from_numpy(values.ravel()), counts[0].tolist(), counts[1].tolist(), ranks).numpy()

        if self._most_rows_asked * self._data <= PADDED_REQUESTS:
            padded = own.padded(self._most_rows_asked)
            return Requests.unpadded(swap(padded, padded.shape[1], padded.shape[1]), own.counts.shape)
        counts = swap(own.counts, own.counts[0].size, own.counts[0].size).reshape(own.counts.shape)
        return Requests(counts, swap(own.rows, own.counts.sum((1, 2)), counts.sum((1, 2))))

    def request(self, plan: ExchangePlan) -> Sequence[Future[Tensor]]:
        requested = self._update.read([transfer.route.rows for transfer in plan.reads])
        if requested[0].done() and not requested[0].result().is_cpu:
            self._side.wait_for_main()  # they come from shards on the device
        return requested

    def fetch(self, transfer: Transfer, requested: Tensor) -> Sequence[Tensor]:
        delivery, put = transfer.route.delivery, self._device.put
        with self._side.working_on(requested):
            rows = self._device.start_putting(requested).view(-1, self._slice_width)
            if delivery:
                served = rows.index_select(0, put(delivery.served))
                rows = _all_to_all(served, delivery.served_counts, delivery.owner_counts)
                rows = rows.index_select(0, put(delivery.order))
        self._side.hand_to_main(rows)
        tables, heads = len(transfer.tables), self._slice_width // self._head_dim
        return rows.view(tables, len(rows) // tables, heads, self._head_dim).unbind()

    def send_back(self, transfer: Transfer, gradient: Tensor) -> None:
        (rows, delivery), put = transfer.route, self._device.put
        self._side.wait_for_main()
        with self._side.working_on(gradient):
            summed = gradient.view(-1, self._slice_width)
            if delivery:
                # The sum is taken on the device, so that with offload each row is copied to the host only once.
                sent = summed.index_select(0, put(delivery.order))
                arrived = _all_to_all(sent, delivery.owner_counts, delivery.served_counts)
                summed = arrived.new_zeros(len(rows) * self._slices, self._slice_width)
                summed.index_add_(0, put(delivery.served), arrived, alpha=1 / self._senders)
            self._squares.append(squared_norm(summed.flatten()))
            self._update.add_gradient(rows, summed.view(-1, self._row_width))
        self._side.share_with_main(summed)

    def finish(self) -> Tensor:
        """The step reads its norm back after this, and so knows that the gradients have reached the host."""
        squares, self._squares = self._squares, []
        self._side.hand_to_main(*squares)
        return torch.stack(squares).sum()


def _all_to_all(
    rows: Tensor, sent_counts: list[int], received_counts: list[int], group: ProcessGroup | None = None
) -> Tensor:
    received = rows.new_empty(sum(received_counts), *rows.shape[1:])
    dist.all_to_all_single(received, rows, received_counts, sent_counts, group)
    return received
