"""A table's exchange: how rows get from the ranks that own them to the ranks that read them, and gradients back."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.distributed import ProcessGroup

from pretrain.tables.selection import RowSelection


class Transfer(NamedTuple):
    """Some rows of some tables, which travel together."""

    tables: range
    # A range of the selection's rows, and the first micro-batch that needs any of them.
    rows: slice
    micro_batch: int
    # Whatever else the exchange works out ahead.
    route: Any

    @property
    def first_use(self) -> tuple[int, int]:
        """The micro-batch, and the table within it, that cannot start without these rows."""
        return self.micro_batch, self.tables.start


class ExchangePlan(NamedTuple):
    # In the order in which the step needs them.
    reads: list[Transfer]
    # Each has all of the selection's rows.
    returns: list[Transfer]


class TableExchange(Protocol):
    # Whether `send_back` may be called from inside a backward pass.
    returns_during_backward: bool

    def plan(self, selection: RowSelection, ranks: ProcessGroup) -> ExchangePlan:
        """It uses no weights, so any thread may call it ahead of the step, with a gloo group of all ranks to itself."""

    def request(self, plan: ExchangePlan) -> Sequence[Future[Any]]:
        """Starts the owner's side of each read. Its result is for `fetch`."""

    def fetch(self, transfer: Transfer, requested: Any) -> Sequence[Tensor]:
        """Each table's rows, as [rows, this rank's heads, head_dim]."""

    def send_back(self, transfer: Transfer, gradient: Tensor) -> None:
        """Takes the fp32 gradient of those rows, as [tables, rows, this rank's heads, head_dim]."""

    def finish(self) -> Tensor:
        """Call it after a step's last `send_back`. It returns this rank's term of the gradients' squared norm."""
