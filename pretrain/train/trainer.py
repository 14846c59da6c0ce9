"""The training step, and the same forward pass for validation."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.config.schema import RunConfig
from pretrain.data.batches import Batch
from pretrain.model.kernels import causal_mask, document_mask
from pretrain.model.table_index import TokenIndex
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.train.build import build
from pretrain.train.tables.row_buffer import RowBuffer
from pretrain.train.tables.selection import RowSelection, select_rows
from pretrain.train.timer import PhaseTimer


class IndexedBatch(NamedTuple):
    """A batch, with the rows that it reads from the input embedding and from the tables."""

    batch: Batch
    embedding_rows: RowSelection
    table_rows: RowSelection


class MicroBatch(NamedTuple):
    number: int
    targets: Tensor
    boundaries: Tensor | None


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    table_grad_norm: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Trainer:
    def __init__(self, config: RunConfig, groups: ProcessGroups, device: Device) -> None:
        self.config, self.groups, self.device = config, groups, device
        self.model = build(config, groups, device)
        self.timer = PhaseTimer(device.synchronize)

    def index(self, batch: Batch) -> IndexedBatch:
        """Uses no weights and no collectives, so any thread may call it ahead of the step."""
        embedding_index, table_index = TokenIndex(self.config.model.vocab_size), self.model.decoder.table_index
        rows = {index: select_rows(index, batch.input_ids) for index in {embedding_index, table_index}}
        return IndexedBatch(batch, rows[embedding_index], rows[table_index])

    def step(self, indexed: IndexedBatch, lr: float) -> StepResult:
        """Gives the same update as AdamW on the whole model, but reads and writes the tables only once."""
        model, timed = self.model, self.timer.phase
        # 1. Look up the step's distinct rows, and normalise them.
        with timed("rows"):
            embeddings, embedded, memory = self.look_up(indexed)

        with timed("backbone"):
            # 2. The micro-batches read those rows, and add their gradients into the rows' buffers.
            loss = self._accumulate(indexed.batch, embedded, memory)
            embeddings.backward(embedded.gradient)
            # 3. One backward pass carries the row gradients into the tables.
            with timed("rows"):
                table_term = model.tables.backward(memory) if model.tables else torch.zeros_like(loss)

        # 4. Both optimizers clip by one gradient norm, and step at the same time.
        with timed("backbone"):
            model.backbone.finish_reducing()
            result = self._totals(loss, table_term)
            if model.tables:
                model.tables.update.start(lr, result.grad_norm)
            if not result.skipped:
                model.backbone.step(lr, result.grad_norm)
            model.backbone.zero_gradients()
        with timed("table_update"):
            if model.tables:
                model.tables.update.wait()
        return result

    def look_up(self, indexed: IndexedBatch) -> tuple[Tensor, RowBuffer, dict[int, RowBuffer]]:
        """The input embedding's rows, a buffer over them, and a buffer of Norm(E[token]) for each table."""
        (_, embedding_rows, table_rows), tables, put = indexed, self.model.tables, self.device.put
        embeddings = self.model.decoder.embeddings(put(embedding_rows.row_ids))
        memory = tables.look_up(table_rows.row_ids, put(table_rows.inverse)) if tables else {}
        return embeddings, RowBuffer(embeddings, put(embedding_rows.inverse)), memory

    def _accumulate(self, batch: Batch, embedded: RowBuffer, memory: Mapping[int, RowBuffer]) -> Tensor:
        """Returns this rank's term of the mean loss."""
        model, losses = self.model, []
        for micro in self.micro_batches(batch):
            hidden = self.hidden_states(micro, embedded, memory)
            loss, gradient = model.loss.total_and_gradient(hidden, micro.targets, 1 / batch.global_tokens)
            if micro.number == len(batch.targets) - 1:
                model.backbone.reduce_as_ready()
            hidden.backward(gradient)
            losses.append(loss)
        return torch.stack(losses).sum() / batch.global_tokens

    def micro_batches(self, batch: Batch) -> Iterator[MicroBatch]:
        put = self.device.put
        for number, targets in enumerate(put(batch.targets)):
            boundaries = None
            if batch.document_starts is not None:
                boundaries = put(np.flatnonzero(np.append(batch.document_starts[number], True)).astype(np.int32))
                torch._dynamo.maybe_mark_dynamic(boundaries, 0)
            yield MicroBatch(number, targets, boundaries)

    def hidden_states(self, micro: MicroBatch, embedded: RowBuffer, memory: Mapping[int, RowBuffer]) -> Tensor:
        (sequences, tokens), device = micro.targets.shape, self.device.torch
        flash, window = self.model.flash, self.config.model.window
        if micro.boundaries is None:
            mask = causal_mask(tokens, tokens, device, flash=flash, window=window)
        else:
            mask = document_mask(micro.boundaries, sequences, tokens, flash=flash, window=window)
        hidden = self.model.decoder(
            embedded.read(micro.number),
            lambda layer: memory[layer].read(micro.number),
            torch.arange(tokens, device=device)[None],
            mask,
            recompute=self.config.train.activation_checkpointing and torch.is_grad_enabled(),
        )
        self.model.backbone.wait()  # for the head, which the loss uses next
        return hidden

    def _totals(self, own_loss: Tensor, table_term: Tensor) -> StepResult:
        """The loss and the joint gradient norm, in one collective."""
        terms = [own_loss / self.groups.tensor.size(), self.model.backbone.squared_gradient_norm(), table_term]
        totals = torch.stack(terms)
        dist.all_reduce(totals)
        loss, backbone, tables = totals.tolist()
        return StepResult(loss, math.sqrt(backbone + tables), math.sqrt(tables))
