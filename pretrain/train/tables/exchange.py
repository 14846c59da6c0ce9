"""A table's exchange: how rows get from the ranks that own them to the ranks that read them, and gradients back."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from torch import Tensor


class TableExchange(Protocol):
    def fetch(self, row_ids: np.ndarray) -> list[Tensor]:
        """Each table's rows for the sorted `row_ids`, as [rows, this rank's heads, head_dim]."""

    def send_back(self, gradients: Iterator[Tensor]) -> Tensor:
        """Takes the gradients of the last fetch, table by table. Returns this rank's term of their squared norm."""
