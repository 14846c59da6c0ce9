"""A step's time by phase, calculated from the speeds of the hardware. docs/planning.md compares it with measured steps.

A phase counts only for as long as it holds up the step. On a CPU nothing overlaps, because it all takes the same cores.
"""

from pretrain.analysis.counts import count_parameters
from pretrain.analysis.flops import muon_flops_per_step
from pretrain.analysis.hardware import Speeds
from pretrain.analysis.table_reads import owned_values, values_per_token
from pretrain.analysis.traffic import traffic_bytes
from pretrain.config.layout import MATRIX_BUCKETS, TABLE_GROUPS, WAVE_STARTS, Layout
from pretrain.config.schema import RunConfig

GIGA, TERA = 1e9, 1e12
# AdamW reads a weight, two moments and a gradient, and writes the first three.
ADAM_BYTES = 28
# Uncompiled code makes about this many times as many passes over memory. An allowance: not measured on a GPU.
EAGER_PASSES = 3
DEVICE_PHASES = ("matrix products", "attention", "elementwise", "tensor-parallel wait")


class StepModel:
    def __init__(self, config: RunConfig, layout: Layout, speeds: Speeds, ranks_per_node: int, on_gpu: bool) -> None:
        self._config, self._layout, self._speeds, self._on_gpu = config, layout, speeds, on_gpu
        self._arch, self._size = config.model.architecture, config.train.bytes_per_value
        self._count, self._traffic = count_parameters(self._arch), traffic_bytes(config, layout, on_gpu)
        self._tokens = layout.accumulation * layout.micro_batch_size * config.data.seq_len
        self._recomputes, self._ranks_per_node = config.train.activation_checkpointing, ranks_per_node

    def seconds(self) -> dict[str, float]:
        products = self._products()
        work = products, self._attention(), self._elementwise(), self._tensor_parallel(products)
        phases = dict(zip(DEVICE_PHASES, work, strict=True))
        forward = sum(work) / self._layout.accumulation / (3 + self._recomputes)
        return phases | {
            "data-parallel wait": self._data_parallel(forward),
            "backbone update": self._backbone_update(),
            "orthogonalisation": self._orthogonalization(),
            "table wait": self._tables(forward) if self._count.tables else 0.0,
        }

    def _products(self) -> float:
        in_blocks = self._count.block_matrices
        flops = (6 * self._count.matrices + 2 * in_blocks * self._recomputes) * self._tokens / self._layout.tensor
        return flops / (self._speeds.matmul_tflops * TERA)

    def _attention(self) -> float:
        """Kernels skip what the causal mask hides. Their backward pass is five products, to the forward pass's two."""
        length = self._config.data.seq_len
        window = min(self._arch.window or length, length)
        forward = (
            4
            * self._arch.num_layers
            * self._arch.num_heads
            * self._arch.score_size
            * window
            * (1 - window / (2 * length))
        )
        flops = forward * (3.5 + self._recomputes) * self._tokens / self._layout.tensor
        return flops / (self._speeds.attention_tflops * TERA)

    def _elementwise(self) -> float:
        """Counts the values that compiled kernels read and write between the products."""
        arch, tensor = self._arch, self._layout.tensor
        stream = 8 * arch.hidden_size / (tensor if self._config.parallel.sequence else 1)
        heads = (2 * arch.query_size + 4 * arch.kv_size) / tensor
        forward, backward = (stream + heads + passes * arch.intermediate_size / tensor for passes in (3, 5))
        blocks = arch.num_layers * (forward * (1 + self._recomputes) + backward)
        computed = (blocks + 3 * arch.vocab_size / tensor) * (1 if self._config.train.compile else EAGER_PASSES)
        # A table's rows are gathered, and their gradients are widened and added in fp32.
        rows = sum(values_per_token(self._config, self._layout, own) for own in arch.table_sets) * (3 * self._size + 16)
        accumulation = self._layout.accumulation * self._count.matrices / tensor * (self._size + 8)
        return (self._tokens * (computed * self._size + rows) + accumulation) / (self._speeds.memory_bandwidth * GIGA)

    def _tensor_parallel(self, products: float) -> float:
        total = self._traffic["tensor_parallel"] / self._bandwidth(
            spans_nodes=self._layout.tensor > self._ranks_per_node
        )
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
        spans_nodes = self._layout.ranks > self._ranks_per_node
        total = self._traffic["backbone"] / self._bandwidth(spans_nodes, rings=self._layout.tensor)
        exposed = (self._count.head + self._count.matrices / MATRIX_BUCKETS) / self._count.dense
        return max(total * exposed, total - 3 * forward) if self._on_gpu else total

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
        # An all-to-all leaves the node through each rank's own share of the network.
        exchange = self._traffic["tables"] / self._bandwidth(layout.ranks > self._ranks_per_node, self._ranks_per_node)
        copies = self._traffic["host_and_device"] / (speeds.pcie_bandwidth * GIGA)
        bandwidth = speeds.host_memory_bandwidth if config.parallel.offload_tables else speeds.memory_bandwidth
        seconds_per_value, groups = (ADAM_BYTES + self._size) / (bandwidth * GIGA), self._table_groups()
        touched = owned_values(config, layout, config.tokens_per_step)
        update = touched * seconds_per_value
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
        ready = [owned_values(config, layout, count) * seconds_per_value for count in tokens]
        needed = [forward * (1 - 1 / groups), *(start * forward * (3 + self._recomputes) for start in starts[1:])]
        wait = max(ready[0] / groups, *(done - due for done, due in zip(ready, needed, strict=True)))
        return wait + (exchange + copies) / groups

    def _table_groups(self) -> int:
        return min(TABLE_GROUPS, *(len(own.module_names) for own in self._arch.table_sets))

    def _bandwidth(self, spans_nodes: bool, rings: int = 1) -> float:
        """`rings` is the number of collectives that share a node's network."""
        link = self._speeds.link_bandwidth
        return (min(link, self._speeds.node_network_bandwidth / rings) if spans_nodes else link) * GIGA
