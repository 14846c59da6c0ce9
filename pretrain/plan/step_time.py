"""A step's time by phase, calculated from the speeds of the hardware. docs/results.md compares it with measured steps.

A phase counts only for as long as it holds up the step. On a CPU nothing overlaps, because it all takes the same cores.
"""

import math

from pretrain.config.layout import WAVE_STARTS, Layout, table_groups
from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import MASKED_QUERIES
from pretrain.model.spec.counts import block_matrix_shapes, count_parameters
from pretrain.plan.backbone import backbone_of
from pretrain.plan.flops import block_flops, muon_flops_per_step
from pretrain.plan.hardware import Speeds
from pretrain.plan.host_work import launches, loader_work, python_work
from pretrain.plan.masks import attends_in_blocks
from pretrain.plan.table_reads import busiest_owner, distinct_rows, rank_tokens, values_per_token
from pretrain.plan.traffic import (
    backbone_bytes,
    context_swaps,
    expert_exchanges,
    routing_waits,
    tensor_parallel_sums,
    traffic_bytes,
)

NANO, MICRO, GIGA, TERA = 1e-9, 1e-6, 1e9, 1e12
# AdamW reads a weight, two moments and a gradient, and writes the first three.
ADAM_BYTES = 28
# The row-wise rule reads a weight and a gradient, and writes the weight.
ROWWISE_BYTES = 12
# Uncompiled code makes about this many times as many passes over memory. An allowance: not measured on a GPU.
EAGER_PASSES = 3
# A GPU idles this long between two kernels. An allowance too.
LAUNCH_GAP = 2 * MICRO
# What NCCL's own tuning assumes that a ring takes to start.
COLLECTIVE_START = 8.4 * MICRO
# Hopper's FP8 peak over its bf16 peak.
FP8_SPEED = 2
# A value is read for its tensor's scale, read again, and written as it is and transposed.
FP8_CAST_BYTES = 6
# After the host has waited, the device idles for this many launches, until the exchange gives it long work again.
LAUNCHES_AFTER_A_WAIT = 15


class StepModel:
    def __init__(self, config: RunConfig, layout: Layout, speeds: Speeds, ranks_per_node: int, on_gpu: bool) -> None:
        self._config, self._layout, self._speeds, self._on_gpu = config, layout, speeds, on_gpu
        self._arch, self._size = config.model.architecture, config.train.bytes_per_value
        self._count, self._traffic = count_parameters(self._arch), traffic_bytes(config, layout, on_gpu)
        self._tokens = rank_tokens(config, layout)
        self._backbone = backbone_of(config, layout)
        self._recomputes, self._ranks_per_node = config.train.recomputes_blocks, ranks_per_node

    def seconds(self) -> dict[str, float]:
        products = self._products()
        phases = {
            "matrix products": products,
            "attention": self._attention(),
            "elementwise": self._elementwise(),
            "launches": launches(self._config, self._layout) * LAUNCH_GAP if self._on_gpu else 0.0,
            "FP8 casts": self._casts() if self._config.train.precision == "fp8" else 0.0,
            "tensor-parallel wait": self._tensor_parallel(products),
            "context-parallel wait": self._context_parallel(),
            "expert-parallel wait": self._expert_parallel(),
            "routing wait": self._routing() if self._on_gpu else 0.0,
        }
        forward = sum(phases.values()) / self._layout.accumulation / (3 + self._recomputes)
        phases |= {
            "data-parallel wait": self._data_parallel(forward),
            "backbone update": self._backbone_update(),
            "orthogonalisation": self._orthogonalization(),
            "table wait": self._tables(forward) if self._count.tables else 0.0,
        }
        # Each runs beside the GPU, which waits only for what is left over.
        for name, seconds in self.host_seconds().items():
            phases[f"{name} wait"] = max(seconds - sum(phases.values()), 0.0) if self._on_gpu else seconds
        return phases

    def host_seconds(self) -> dict[str, float]:
        return {
            "Python": python_work(self._config, self._layout) * self._speeds.launch_microseconds * MICRO,
            "loader": loader_work(self._config, self._layout) * self._speeds.loader_nanoseconds * NANO,
        }

    def _products(self) -> float:
        speed = FP8_SPEED if self._config.train.precision == "fp8" and self._on_gpu else 1
        per_token = 6 * self._count.head + (3 + self._recomputes) * block_flops(self._arch) / speed
        flops = per_token * self._tokens / self._layout.tensor
        return flops / (self._speeds.matmul_tflops * TERA)

    def _attention(self) -> float:
        """Kernels skip what the causal mask hides. Their backward pass is five products, to the forward pass's two.

        What a document mask saves depends on the data, and is not counted.
        """
        length, in_blocks = self._config.data.seq_len, attends_in_blocks(self._config, self._on_gpu)
        forward, passes = 0.0, 3.5 + self._recomputes + (in_blocks and length > MASKED_QUERIES)
        for mixer in (block.mixer for block in self._arch.blocks if block.mixer.attends):
            window = min(mixer.window or length, length)
            keys = window * (1 - window / (2 * length))
            if in_blocks:  # a block of queries sees all that any of them does, and several are each computed twice
                keys = min(keys + MASKED_QUERIES * (1 if window < length else 0.5), length)
            forward += 4 * mixer.num_heads * mixer.score_size * keys
        # In chunks the delta rule takes about twice its FLOPs, and the backward pass repeats the forward one.
        states = 2 * (4 + self._recomputes) * sum(block.mixer.state_flops for block in self._arch.blocks)
        flops = (forward * passes + states) * self._tokens / self._layout.tensor
        return flops / (self._speeds.attention_tflops * TERA)

    def _elementwise(self) -> float:
        """Counts the values that compiled kernels read and write between the products."""
        arch, tensor = self._arch, self._layout.tensor
        stream = 8 * arch.hidden_size / (tensor if self._config.parallel.sequence else 1)
        forward, backward = (
            arch.num_layers * stream + sum(part.elementwise_values(is_backward) for part in arch.parts) / tensor
            for is_backward in (False, True)
        )
        blocks = forward * (1 + self._recomputes) + backward
        if self._config.train.recomputes_selectively:  # the norms are half of the stream's work
            blocks += arch.num_layers * stream / 2 + sum(part.recomputed_values for part in arch.parts) / tensor
        computed = (blocks + 3 * arch.vocab_size / tensor) * (1 if self._config.train.compile else EAGER_PASSES)
        # A table's rows are gathered, and their gradients are widened and added in fp32.
        rows = sum(values_per_token(self._config, self._layout, table_set) for table_set in arch.table_sets) * (
            3 * self._size + 16
        )
        moved = self._tokens * (computed * self._size + rows) + self._weight_copies()
        return moved / (self._speeds.memory_bandwidth * GIGA)

    def _weight_copies(self) -> float:
        """The bytes moved to add up the gradients, and by FSDP's copies into and out of its collectives."""
        backbone, size, layout = self._backbone, self._size, self._layout
        gathering = 2 * size + (4 + 3 * size) / layout.shards
        # Of the micro-batches that are not reduced, the first is widened and the others are added to it.
        kept = layout.accumulation - backbone.reductions
        reducing = (
            backbone.reductions * (size + 4) + (backbone.reductions - 1) * 12 / layout.shards + kept * (size + 12)
        )
        blocks = backbone.blocks * (backbone.gathers * gathering + reducing)
        return blocks + backbone.ends * (gathering + 12) + layout.accumulation * 8 * self._count.head / layout.tensor

    def _casts(self) -> float:
        """Of each matrix's input, its weight, and its output's gradient. Fused matrices share their input's."""
        arch, tensor = self._arch, self._layout.tensor
        # Tensor ranks split one side of a matrix, and the other is as wide as the stream.
        split = sum(sum(shape) - arch.hidden_size for shape in block_matrix_shapes(arch)) / tensor
        activations = self._tokens * (split + 4 * arch.num_layers * arch.hidden_size)
        values = (activations + self._layout.accumulation * self._backbone.blocks) * (1 + self._recomputes / 2)
        passes = 1 if self._config.train.compile else EAGER_PASSES
        return values * FP8_CAST_BYTES * passes / (self._speeds.memory_bandwidth * GIGA)

    def _context_parallel(self) -> float:
        """Nothing hides its all-to-alls, nor the copies that sort the heads before and after each."""
        layout, sent = self._layout, self._traffic["context_parallel"]
        bandwidth = self._bandwidth(layout.tensor * layout.context > self._ranks_per_node, self._ranks_per_node)
        latency = self._latency(layout.context, max(self._ranks_per_node // layout.tensor, 1))
        copies = 4 * sent / (self._speeds.memory_bandwidth * GIGA)
        return sent / bandwidth + copies + context_swaps(self._config, layout) * latency

    def _expert_parallel(self) -> float:
        """With even loads. Nothing hides its all-to-alls, nor the copies that sort the rows on arrival."""
        layout, sent = self._layout, self._traffic["expert_parallel"]
        bandwidth = self._bandwidth(layout.expert_ranks > self._ranks_per_node, self._ranks_per_node)
        latency = self._latency(layout.expert, max(self._ranks_per_node // layout.tensor, 1))
        copies = 2 * sent / (self._speeds.memory_bandwidth * GIGA)
        return sent / bandwidth + copies + expert_exchanges(self._config, layout) * latency

    def _routing(self) -> float:
        waits = routing_waits(self._config, self._layout)
        return waits * LAUNCHES_AFTER_A_WAIT * self._speeds.launch_microseconds * MICRO

    def _tensor_parallel(self, products: float) -> float:
        tensor = self._layout.tensor
        total = self._traffic["tensor_parallel"] / self._bandwidth(spans_nodes=tensor > self._ranks_per_node)
        total += tensor_parallel_sums(self._config, self._layout) * 2 * self._latency(tensor, self._ranks_per_node)
        if not self._on_gpu or self._config.train.precision == "fp8":  # FP8's products overlap with nothing
            return total
        if self._config.parallel.sequence:
            # Of its five all-reduces' worth for a layer, a chunk's half of three is exposed.
            exposed = (1.5 + self._recomputes) / (5 + 2 * self._recomputes)
        else:
            # Only the backward pass's all-reduces overlap, with the products that give the weights' gradients.
            exposed = (2 + 2 * self._recomputes) / (4 + 2 * self._recomputes)
        return max(total * exposed, total - products / 3 * (1 + self._config.parallel.sequence))

    def _data_parallel(self, forward: float) -> float:
        """A unit's collectives hide behind the others' passes. The embedding's and the first unit's cannot."""
        layout, backbone, on_a_node = self._layout, self._backbone, max(self._ranks_per_node // self._layout.tensor, 1)
        spans_nodes, units = layout.shards > on_a_node, backbone.units
        per_byte = (1 - 1 / layout.shards) / self._bandwidth(spans_nodes, rings=layout.tensor)
        latency = self._latency(layout.shards, on_a_node)

        def seconds(values: float, size: int, collectives: int = 1) -> float:
            return values * size * per_byte + collectives * latency

        # Each share of the experts has a ring of its own, with fewer ranks.
        per_expert_byte = (1 - layout.expert / layout.shards) / self._bandwidth(spans_nodes, layout.expert_ranks)
        gather, reduce = (
            seconds(backbone.blocks - backbone.experts, size, units) + backbone.experts * size * per_expert_byte
            for size in (self._size, 4)
        )
        first, head = (seconds(values, self._size + 4, 2) for values in (backbone.first, backbone.head))
        # The copies of the shards add up their gradients in the last backward pass.
        copies = backbone_bytes(self._config, layout)[1] / self._bandwidth(True, self._ranks_per_node)
        copies += 2 * (units + 2) * self._latency(layout.copies, 1)
        gradient_norm = self._latency(layout.ranks, self._ranks_per_node)
        if not self._on_gpu:
            return backbone.gathers * gather + backbone.reductions * reduce + first + head + copies + gradient_norm

        def exposed(sending: float, computing: float) -> float:
            return max(sending - computing * (1 - 1 / units), sending / units)

        backward = (2 + self._recomputes) * forward
        in_backward = reduce + gather * (backbone.gathers > backbone.reductions)
        waits = backbone.reductions * exposed(gather, forward) + exposed(in_backward + head + copies, backward)
        return first + waits + (backbone.reductions - 1) * exposed(in_backward, backward) + gradient_norm

    def _backbone_update(self) -> float:
        """Besides Adam, the gradient's norm and clipping."""
        moved = self._backbone.owned * (ADAM_BYTES + 12)
        return moved / (self._speeds.memory_bandwidth * GIGA)

    def _orthogonalization(self) -> float:
        """Muon's ranks share the matrices. Neither its products nor its two exchanges overlap with anything."""
        ranks = self._layout.ranks
        exchange = self._traffic["muon"] / self._bandwidth(ranks > self._ranks_per_node, self._ranks_per_node)
        return muon_flops_per_step(self._config) / ranks / (self._speeds.matmul_tflops * TERA) + exchange

    def _tables(self, forward: float) -> float:
        config, layout, speeds = self._config, self._layout, self._speeds
        groups = min(map(table_groups, self._arch.table_sets))
        # All ranks wait for the busiest. An all-to-all leaves the node through each rank's own share of the network.
        busiest = max(
            busiest_owner(tables, layout, self._tokens, table_groups(tables)) for tables in self._arch.table_sets
        )
        network = self._bandwidth(layout.ranks > self._ranks_per_node, self._ranks_per_node)
        exchange = busiest * self._traffic["tables"] / network
        exchange += 2 * groups * self._latency(layout.ranks, self._ranks_per_node)
        copies = self._traffic["host_and_device"] / (speeds.pcie_bandwidth * GIGA)
        bandwidth = speeds.host_memory_bandwidth if config.parallel.offload_tables else speeds.memory_bandwidth
        update = self._touched_update(config.tokens_per_step)
        if not config.updates_touched_rows:
            # ZeRO-3 reads the weights again to cast them. On a device, clipping is a pass of its own too.
            moved = ADAM_BYTES + 4 + self._size + (0 if config.parallel.offload_tables else 8)
            update = self._count.tables / layout.ranks * moved / (bandwidth * GIGA)
        if not self._on_gpu or config.parallel.table_exchange == "whole":
            return update + exchange + copies
        if not config.updates_touched_rows:
            return update + copies + exchange / groups
        # The step waits for whichever rows are latest: the first wave's first or last group, or a later wave.
        starts = [start for start in WAVE_STARTS if start < layout.accumulation]
        tokens = [config.tokens_per_step * end // layout.accumulation for end in (*starts[1:], layout.accumulation)]
        ready = [self._touched_update(count) for count in tokens]
        needed = [forward * (1 - 1 / groups), *(start * forward * (3 + self._recomputes) for start in starts[1:])]
        wait = max(ready[0] / groups, *(done - due for done, due in zip(ready, needed, strict=True)))
        return wait + (exchange + copies) / groups

    def _touched_update(self, tokens: int) -> float:
        """The busiest rank's time for the rows that so many tokens read."""
        values = 0.0
        for tables in self._arch.table_sets:
            rows = distinct_rows(self._config, tables, tokens) * len(tables.module_names) / self._layout.ranks
            values += rows * busiest_owner(tables, self._layout, tokens) * tables.width
        moved = ROWWISE_BYTES if self._config.has_rowwise_tables else ADAM_BYTES
        return values * (moved + self._size) / (self._speeds.host_memory_bandwidth * GIGA)

    def _latency(self, ranks: int, on_a_node: int) -> float:
        """Of once round a ring of `ranks`."""
        between_nodes = math.ceil(ranks / on_a_node) - 1
        within_nodes = ranks - 1 - between_nodes
        hops = within_nodes * self._speeds.link_microseconds + between_nodes * self._speeds.network_microseconds
        return COLLECTIVE_START + hops * MICRO if ranks > 1 else 0.0

    def _bandwidth(self, spans_nodes: bool, rings: int = 1) -> float:
        """`rings` is the number of collectives that share a node's network."""
        link = self._speeds.link_bandwidth
        return (min(link, self._speeds.node_network_bandwidth / rings) if spans_nodes else link) * GIGA
