"""A step's time by phase, calculated from the speeds of the hardware. docs/results.md compares it with measured steps.

A phase counts only for as long as it holds up the step. On a CPU nothing overlaps, because it all takes the same cores.
"""

import math

from pretrain.config.layout import MATRIX_BUCKETS, WAVE_STARTS, Layout, table_groups
from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import MASKED_QUERIES
from pretrain.model.spec.counts import count_parameters
from pretrain.plan.flops import block_flops, muon_flops_per_step
from pretrain.plan.hardware import Speeds
from pretrain.plan.host_work import launches, loader_work, python_work
from pretrain.plan.masks import attends_in_blocks
from pretrain.plan.table_reads import busiest_owner, distinct_rows, values_per_token
from pretrain.plan.traffic import tensor_parallel_sums, traffic_bytes

NANO, MICRO, GIGA, TERA = 1e-9, 1e-6, 1e9, 1e12
# AdamW reads a weight, two moments and a gradient, and writes the first three.
ADAM_BYTES = 28
# Uncompiled code makes about this many times as many passes over memory. An allowance: not measured on a GPU.
EAGER_PASSES = 3
# A GPU idles this long between two kernels. An allowance too.
LAUNCH_GAP = 2 * MICRO
# What NCCL's own tuning assumes that a ring takes to start.
COLLECTIVE_START = 8.4 * MICRO


class StepModel:
    def __init__(self, config: RunConfig, layout: Layout, speeds: Speeds, ranks_per_node: int, on_gpu: bool) -> None:
        self._config, self._layout, self._speeds, self._on_gpu = config, layout, speeds, on_gpu
        self._arch, self._size = config.model.architecture, config.train.bytes_per_value
        self._count, self._traffic = count_parameters(self._arch), traffic_bytes(config, layout, on_gpu)
        self._tokens = layout.accumulation * layout.micro_batch_size * config.data.seq_len
        self._recomputes, self._ranks_per_node = config.train.activation_checkpointing, ranks_per_node

    def seconds(self) -> dict[str, float]:
        products = self._products()
        phases = {
            "matrix products": products,
            "attention": self._attention(),
            "elementwise": self._elementwise(),
            "launches": launches(self._config, self._layout) * LAUNCH_GAP if self._on_gpu else 0.0,
            "tensor-parallel wait": self._tensor_parallel(products),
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
        per_token = 6 * self._count.head + (3 + self._recomputes) * block_flops(self._arch)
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
        flops = forward * passes * self._tokens / self._layout.tensor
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
        computed = (blocks + 3 * arch.vocab_size / tensor) * (1 if self._config.train.compile else EAGER_PASSES)
        # A table's rows are gathered, and their gradients are widened and added in fp32.
        rows = sum(values_per_token(self._config, self._layout, table_set) for table_set in arch.table_sets) * (
            3 * self._size + 16
        )
        accumulation = self._layout.accumulation * self._count.matrices / tensor * (self._size + 8)
        return (self._tokens * (computed * self._size + rows) + accumulation) / (self._speeds.memory_bandwidth * GIGA)

    def _tensor_parallel(self, products: float) -> float:
        tensor = self._layout.tensor
        total = self._traffic["tensor_parallel"] / self._bandwidth(spans_nodes=tensor > self._ranks_per_node)
        total += tensor_parallel_sums(self._config, self._layout) * 2 * self._latency(tensor, self._ranks_per_node)
        if not self._on_gpu:
            return total
        if self._config.parallel.sequence:
            # Of its five all-reduces' worth for a layer, a chunk's half of three is exposed.
            exposed = (1.5 + self._recomputes) / (5 + 2 * self._recomputes)
        else:
            # Only the backward pass's all-reduces overlap, with the products that give the weights' gradients.
            exposed = (2 + 2 * self._recomputes) / (4 + 2 * self._recomputes)
        return max(total * exposed, total - products / 3 * (1 + self._config.parallel.sequence))

    def _data_parallel(self, forward: float) -> float:
        """The first two buckets have nothing to hide behind. The others overlap with one micro-batch."""
        layout = self._layout
        sending = self._traffic["backbone"] / self._bandwidth(layout.ranks > self._ranks_per_node, rings=layout.tensor)
        bucket = 2 * self._latency(layout.data, max(self._ranks_per_node // layout.tensor, 1))
        total = sending + (1 + MATRIX_BUCKETS) * bucket
        gradient_norm = self._latency(layout.ranks, self._ranks_per_node)
        if not self._on_gpu:
            return total + gradient_norm
        share = (self._count.head + self._count.matrices / MATRIX_BUCKETS) / self._count.dense
        return max(sending * share + 2 * bucket, total - 3 * forward) + gradient_norm

    def _backbone_update(self) -> float:
        """Besides Adam: the gradient's norm and clipping, the copy to the model's dtype, and zeroing the gradient."""
        dense = self._count.dense / self._layout.tensor
        moved = dense / self._layout.data * (ADAM_BYTES + 16 + self._size) + 4 * dense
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
        return values * (ADAM_BYTES + self._size) / (self._speeds.host_memory_bandwidth * GIGA)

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
