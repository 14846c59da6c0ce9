"""The layers' tables as the training step uses them: one lookup and one backward pass per step."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.train.optim.engine import Engine
from pretrain.train.tables.exchange import TableExchange
from pretrain.train.tables.row_buffer import RowBuffer
from pretrain.train.tables.update import TableUpdate


class Tables:
    def __init__(
        self, norms: Mapping[int, nn.Module], engine: Engine, exchange: TableExchange, update: TableUpdate
    ) -> None:
        """`norms` has the Norm of each layer with a table, in the order of the engine's weights."""
        self._norms, self.engine, self._exchange, self.update = norms, engine, exchange, update
        self._raw_rows: dict[int, Tensor] = {}

    def look_up(self, row_ids: np.ndarray, inverse: Tensor) -> dict[int, RowBuffer]:
        """Norm(E[token]) by layer, for the rows of a `RowSelection`."""
        raw = dict(zip(self._norms, self._exchange.fetch(row_ids), strict=True))
        self._raw_rows = raw if torch.is_grad_enabled() else {}
        return {layer: RowBuffer(self._norms[layer](rows.detach()), inverse) for layer, rows in raw.items()}

    def backward(self, memory: dict[int, RowBuffer]) -> Tensor:
        """Empties `memory` as it goes. Returns this rank's term of the tables' squared gradient norm."""
        return self._exchange.send_back(self._before_norm(layer, memory.pop(layer).gradient) for layer in self._norms)

    def _before_norm(self, layer: int, gradient: Tensor) -> Tensor:
        # The norm is recomputed one layer at a time, because keeping its fp32 activations would double the memory.
        raw = self._raw_rows.pop(layer).detach().float().requires_grad_()
        self._norms[layer](raw).backward(gradient)
        assert raw.grad is not None
        return raw.grad
