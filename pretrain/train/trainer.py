"""The training step, and the same forward pass for validation."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pretrain.config.schema import RunConfig
from pretrain.data.batches import MASKED, Batch
from pretrain.model.block import BlockOutput, total_of
from pretrain.model.context import Rows, training_contexts
from pretrain.model.decoder import BlockGroup, Decoded
from pretrain.model.lookback import document_depth
from pretrain.parallel.context import own_stretch, split_contexts
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.timer import PhaseTimer
from pretrain.tables.exchange import ExchangePlan
from pretrain.tables.row_buffer import RowBuffer
from pretrain.tables.selection import RowSelection, hashed_rows, recent_tokens_of, select_rows
from pretrain.tables.step_memory import StepMemory
from pretrain.tables.usage import table_usage, usage_name
from pretrain.train.balance import Balance, Loads
from pretrain.train.build import build
from pretrain.train.scaled_rope import scaled_rotation
from pretrain.train.selective import recomputed, saving_recipes


class IndexedBatch(NamedTuple):
    """A batch, the rows that it reads from the input embedding and from the tables, and how the latter will travel."""

    batch: Batch
    embedding_rows: RowSelection
    # One for each set of tables.
    table_rows: list[RowSelection]
    plans: list[ExchangePlan]
    usage: dict[str, dict[str, float]]
    # Over all ranks. The loss is their mean.
    learnt_targets: int


class StepRows(NamedTuple):
    # The input embedding's rows as autograd knows them, and a buffer over them.
    embeddings: Tensor
    embedded: RowBuffer
    memories: list[StepMemory]

    def of_layer(self, micro_batch: int, layer: int) -> Rows:
        return {
            memory.set.kind: memory.read(layer, micro_batch) for memory in self.memories if layer in memory.set.layers
        }


class MicroBatch(NamedTuple):
    number: int
    targets: Tensor
    # None unless documents are masked.
    boundaries: Tensor | None
    # Also None if no part looks back.
    depth: Tensor | None


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    table_grad_norm: float
    auxiliary_loss: float
    # [ranks, numbers]: what each has reported.
    reports: np.ndarray
    # None without experts.
    loads: Loads | None
    is_outlier: bool = False

    @property
    def has_overflowed(self) -> bool:
        return not math.isfinite(self.grad_norm)

    @property
    def skipped(self) -> bool:
        return self.has_overflowed or self.is_outlier


class Trainer:
    def __init__(self, config: RunConfig, groups: ProcessGroups, device: Device) -> None:
        self.config, self.groups, self.device = config, groups, device
        self.model = build(config, groups, device)
        self.timer = PhaseTimer(device.is_cuda)
        self._looks_back = any(part.looks_back for part in config.model.architecture.parts)
        self._longest_ngram = config.model.architecture.longest_ngram
        self._scaled_rotation = functools.cache(functools.partial(scaled_rotation, config, device.torch))
        self._scaled_rotation(config.data.seq_len)
        # If set, the first forward pass's time inside the blocks is a phase of its own. It has no wait for weights.
        self.blocks_phase: str | None = None
        has_experts = config.model.architecture.expert_layers
        self._balance = Balance(config, self.model, groups, device.torch) if has_experts else None

    def index(self, batch: Batch, ranks: ProcessGroup) -> IndexedBatch:
        """It uses no weights, so any thread may call it ahead of the step, with a gloo group of all ranks to itself."""
        arch = self.model.decoder.arch
        stretch = own_stretch(batch.input_ids.shape[-1], self.groups.context)
        # N-grams are formed before the cut. The document starts stay whole, for attention.
        recent = recent_tokens_of(batch, self._longest_ngram)[:, :, stretch].contiguous()
        input_ids, targets = (np.ascontiguousarray(ids[..., stretch]) for ids in (batch.input_ids, batch.targets))
        batch = dataclasses.replace(batch, input_ids=input_ids, targets=targets)
        by_token = select_rows(batch.input_ids, arch.vocab_size)
        indexed = IndexedBatch(batch, by_token, [], [], {}, self._learnt_targets(batch, ranks))
        for tables in self.model.tables:
            table_set, tokens = tables.set, self.model.decoder.indexed_tokens(tables.set, recent)
            rows = (
                select_rows(hashed_rows(table_set, tokens), table_set.index.num_rows)
                if table_set.is_hashed
                else by_token
            )
            indexed.table_rows.append(rows)
            indexed.plans.append(tables.exchange.plan(rows, ranks))
            if ranks.rank() == 0:  # no other rank logs it
                indexed.usage[usage_name(table_set)] = table_usage(table_set, tokens.numpy(), rows)
        return indexed

    def _learnt_targets(self, batch: Batch, ranks: ProcessGroup) -> int:
        if not batch.has_unlearnt:
            return batch.global_tokens
        count = torch.tensor(np.count_nonzero(batch.targets >= 0))
        dist.all_reduce(count, group=ranks)
        return max(int(count) // self.groups.tensor.size(), 1)

    def step(
        self,
        indexed: IndexedBatch,
        lr: float,
        report: Callable[[], Sequence[float]] = tuple,
        is_outlier: Callable[[float, float], bool] | None = None,
    ) -> StepResult:
        """Gives the same update as one process with the whole model. Part of it is still running when this returns.

        `report` gives numbers that this rank wants the others to know, which travel with the gradient norm.
        `is_outlier` says from the loss and that norm whether to skip the update.
        """
        model = self.model
        with self.timer.phase("backbone"):
            # 1. Ask for the step's distinct rows.
            rows = self.look_up(indexed)
            # 2. The micro-batches read them, and add up their gradients. The last one sends those to their owners.
            loss, auxiliary_loss = self._accumulate(indexed.batch, indexed.learnt_targets, rows)
            if rows.embeddings.requires_grad:
                rows.embeddings.backward(rows.embedded.gradient)
            table_term = sum((memory.finish() for memory in rows.memories), torch.zeros_like(loss))
            model.sharding.finish()
            model.backbone.take_gradients()
            # 3. One gradient norm clips both the tables and the backbone.
            result = self._totals(loss, auxiliary_loss, table_term, report())
            result = result._replace(is_outlier=bool(is_outlier and is_outlier(result.loss, result.grad_norm)))
            # 4. Both updates begin.
            for tables in model.tables:
                tables.update.start(lr, math.nan if result.skipped else result.grad_norm)
            if not result.skipped:
                model.backbone.step(lr, result.grad_norm)
                if self._balance and not self.config.train.freeze_backbone:
                    self._balance.update()
            model.backbone.drop_gradients()
        return result

    def look_up(self, indexed: IndexedBatch) -> StepRows:
        self.model.sharding.begin()
        embedding_rows, put = indexed.embedding_rows, self.device.put
        memories = [
            StepMemory(tables, plan, put(rows.inverse), len(rows.row_ids), self.timer)
            for tables, rows, plan in zip(self.model.tables, indexed.table_rows, indexed.plans, strict=True)
        ]
        embeddings = self.model.decoder.embeddings(put(embedding_rows.row_ids))
        return StepRows(embeddings, RowBuffer.over(embeddings, put(embedding_rows.inverse)), memories)

    def _accumulate(self, batch: Batch, learnt_targets: int, rows: StepRows) -> tuple[Tensor, Tensor]:
        """Returns this rank's terms of the mean loss and of the mean auxiliary loss."""
        model, losses, auxiliary_losses = self.model, [], []
        if self._balance:
            self._balance.begin()
        for micro in self.micro_batches(batch):
            hidden, per_token, routings = self.decode(micro, rows)
            if self._balance:
                per_token = total_of([per_token, self._balance.add(routings, micro.targets != MASKED)])
            loss, gradient = model.loss.total_and_gradient(hidden, micro.targets, 1 / learnt_targets)
            losses.append(loss)
            gradients = {hidden: gradient}
            if per_token is not None:
                shares = (micro.targets != MASKED) / batch.global_tokens
                auxiliary_losses.append((per_token.detach() * shares).sum())
                if per_token.requires_grad:
                    gradients[per_token] = shares
            model.sharding.before_backward(is_last=micro.number == len(batch.targets) - 1)
            torch.autograd.backward(list(gradients), list(gradients.values()))
        mean_loss = torch.stack(losses).sum() / learnt_targets
        return mean_loss, sum(auxiliary_losses, torch.zeros_like(mean_loss))

    def micro_batches(self, batch: Batch) -> Iterator[MicroBatch]:
        put = self.device.put
        for number, targets in enumerate(put(batch.targets)):
            boundaries = depth = None
            if batch.document_starts is not None:
                boundaries = put(np.flatnonzero(np.append(batch.document_starts[number], True)).astype(np.int32))
                torch._dynamo.maybe_mark_dynamic(boundaries, 0)
                if self._looks_back:
                    depth = document_depth(put(batch.document_starts[number]))
            yield MicroBatch(number, targets, boundaries, depth)

    def decode(self, micro: MicroBatch, rows: StepRows) -> Decoded:
        decoder, embedded = self.model.decoder, rows.embedded.read(micro.number)
        train, length = self.config.train, micro.targets.shape[1] * self.groups.context.size()
        whole = training_contexts(
            decoder.specs,
            embedded[:, :1].expand(-1, length, -1),
            flash=self.model.flash,
            boundaries=micro.boundaries,
            depth=micro.depth,
            scaled_rotation=self._scaled_rotation(length),
        )
        contexts, rows_of = (
            split_contexts(whole, length, self.groups.context),
            functools.partial(rows.of_layer, micro.number),
        )
        recompute = train.recomputes_blocks and torch.is_grad_enabled()
        if is_selective := train.recomputes_selectively and torch.is_grad_enabled():
            contexts = [context._replace(cheaply=recomputed) for context in contexts]
        groups = self.model.block_groups
        if self.blocks_phase and micro.number == 0:
            groups = [self._timed(group, self.blocks_phase) for group in groups]
        with saving_recipes() if is_selective else nullcontext():
            return self.model.sharding.forward(lambda: decoder(embedded, rows_of, contexts, recompute, groups))

    def _timed(self, group: BlockGroup, phase: str) -> BlockGroup:
        def call(function: Callable[..., BlockOutput], *stream: Tensor) -> BlockOutput:
            return group.call(self.timer.phase(phase)(function), *stream)

        return group._replace(call=call)

    def _totals(
        self, own_loss: Tensor, own_auxiliary_loss: Tensor, table_term: Tensor, report: Sequence[float]
    ) -> StepResult:
        """The loss, the joint gradient norm and the reports, in one collective. The host waits for it."""
        ranks = self.groups.tensor.size()
        terms = [own_loss / ranks, own_auxiliary_loss / ranks, self.model.backbone.squared_gradient_norm(), table_term]
        of_loads = [self._balance.finish()] if self._balance else []
        own = torch.cat([torch.stack(terms), self.device.put(np.array(report, np.float64)), *of_loads])[None]
        gathered = own.new_empty(dist.get_world_size(), own.shape[1])
        dist.all_gather_into_tensor(gathered, own)
        sums, reports, figures = np.split(self.device.take(gathered), [len(terms), len(terms) + len(report)], axis=1)
        loss, auxiliary_loss, backbone, tables = sums.sum(axis=0).tolist()
        loads = self._balance.loads(figures[0]) if self._balance else None
        return StepResult(loss, math.sqrt(backbone + tables), math.sqrt(tables), auxiliary_loss, reports, loads)
