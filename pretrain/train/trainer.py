"""The training step, and the same forward pass for validation."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.config.schema import RunConfig
from pretrain.data.batches import Batch
from pretrain.model.kernels import causal_mask, document_mask
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.train.build import build
from pretrain.train.tables.row_buffer import RowBuffer
from pretrain.train.timer import PhaseTimer


class MicroBatch(NamedTuple):
    indices: Tensor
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
        self.host_worker = ThreadPoolExecutor(1, initializer=device.enter_thread)

    def step(self, batch: Batch, lr: float) -> StepResult:
        """The same update as AdamW on the whole model, with the tables touched once."""
        model, timed = self.model, self.timer.phase
        # 1. Look up the step's distinct IDs, and normalise their rows.
        with timed("rows"):
            embeddings = model.decoder.embeddings(self.device.put(batch.distinct_ids))
            embedded, memory = RowBuffer(embeddings), model.tables.look_up(batch.distinct_ids) if model.tables else {}

        with timed("backbone"), model.backbone.accumulating():
            # 2. The micro-batches read those rows, and add their gradients into the rows' buffers.
            loss = self._accumulate(batch, embedded, memory)
            embeddings.backward(embedded.gradient)
            # 3. One backward pass carries the row gradients into the tables.
            with timed("rows"):
                table_term = model.tables.backward(memory) if model.tables else torch.zeros_like(loss)

        # 4. Both engines step under one gradient norm, the host's Adam beside the device's.
        with timed("backbone"):
            result = self._totals(loss, table_term)
            table_update = model.tables and self.host_worker.submit(model.tables.engine.step, lr, result.grad_norm)
            model.backbone.step(lr, result.grad_norm)
        with timed("table_update"):
            if table_update:
                table_update.result()
        return result

    def _accumulate(self, batch: Batch, embedded: RowBuffer, memory: Mapping[int, RowBuffer]) -> Tensor:
        """Returns this rank's share of the mean loss."""
        model, losses = self.model, []
        # DeepSpeed averages over the data ranks, where the loss is a mean over all their tokens.
        scale = self.groups.data.size() / batch.global_tokens
        for number, micro in enumerate(self.micro_batches(batch), start=1):
            hidden = self.hidden_states(micro, embedded, memory)
            loss, gradient = model.loss.total_and_gradient(hidden, micro.targets, scale)
            with model.backbone.reducing_as_ready(model.decoder.parameters() if number == len(batch.inputs) else ()):
                hidden.backward(gradient)
            losses.append(loss)
        return torch.stack(losses).sum() / batch.global_tokens

    def micro_batches(self, batch: Batch) -> Iterator[MicroBatch]:
        put = self.device.put
        for index, (indices, targets) in enumerate(zip(put(batch.inputs), put(batch.targets), strict=True)):
            boundaries = None
            if batch.document_starts is not None:
                boundaries = put(np.flatnonzero(np.append(batch.document_starts[index], True)).astype(np.int32))
                torch._dynamo.maybe_mark_dynamic(boundaries, 0)
            yield MicroBatch(indices, targets, boundaries)

    def hidden_states(self, micro: MicroBatch, embedded: RowBuffer, memory: Mapping[int, RowBuffer]) -> Tensor:
        (sequences, tokens), device = micro.indices.shape, self.device.torch
        flash, window = self.model.flash, self.config.model.window
        if micro.boundaries is None:
            mask = causal_mask(tokens, tokens, device, flash=flash, window=window)
        else:
            mask = document_mask(micro.boundaries, sequences, tokens, flash=flash, window=window)
        return self.model.decoder(
            embedded.read(micro.indices),
            lambda layer: memory[layer].read(micro.indices),
            torch.arange(tokens, device=device)[None],
            mask,
            recompute=self.config.train.activation_checkpointing and torch.is_grad_enabled(),
        )

    def _totals(self, own_loss: Tensor, table_term: Tensor) -> StepResult:
        """The loss and the joint gradient norm, in one collective."""
        terms = [own_loss / self.groups.tensor.size(), self.model.backbone.squared_gradient_norm(), table_term]
        totals = torch.stack(terms)
        dist.all_reduce(totals)
        loss, backbone, tables = totals.tolist()
        return StepResult(loss, math.sqrt(backbone + tables), math.sqrt(tables))
