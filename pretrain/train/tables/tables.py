"""The layers' tables under their own engine: one look-up and one backward pass a step."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.model.attention import Attention
from pretrain.train.optim.engine import Engine
from pretrain.train.tables.row_buffer import RowBuffer


class Exchange(Protocol):
    """How rows get from the ranks that hold them to the ranks that read them, and their gradients back."""

    engine: Engine

    def fetch(self, token_ids: np.ndarray) -> list[Tensor]:
        """Each table's rows for the sorted IDs, as [IDs, this rank's heads, head_dim]."""

    def send_back(self, gradients: Iterator[Tensor]) -> Tensor:
        """Takes the last fetch's gradients, table by table. Returns this rank's term of their squared norm."""


class Tables:
    def __init__(self, attentions: Mapping[int, Attention], exchange: Exchange) -> None:
        self._norms: dict[int, nn.Module] = {layer: attention.m_norm for layer, attention in attentions.items()}
        self._exchange, self.engine = exchange, exchange.engine
        self._raw: dict[int, Tensor] = {}

    def look_up(self, token_ids: np.ndarray) -> dict[int, RowBuffer]:
        """Norm(E[token]) by layer."""
        raw = dict(zip(self._norms, self._exchange.fetch(token_ids), strict=True))
        self._raw = raw if torch.is_grad_enabled() else {}
        return {layer: RowBuffer(self._norms[layer](rows.detach())) for layer, rows in raw.items()}

    def backward(self, memory: dict[int, RowBuffer]) -> Tensor:
        """Empties `memory` as it goes. Returns this rank's term of the tables' squared gradient norm."""
        return self._exchange.send_back(self._before_norm(layer, memory.pop(layer).gradient) for layer in self._norms)

    def _before_norm(self, layer: int, gradient: Tensor) -> Tensor:
        # The norm is run again, a layer at a time, where keeping its fp32 insides would double the rows' memory.
        raw = self._raw.pop(layer).detach().float().requires_grad_()
        self._norms[layer](raw).backward(gradient)
        assert raw.grad is not None
        return raw.grad
