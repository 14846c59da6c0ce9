"""What n-grams, Engram and host tables need of vLLM, which shows a model only the new tokens of many requests.

What later tokens read back is kept for each slot of vLLM's paged cache. So it follows the keys through chunked prefill,
prefix caching and preemption. vLLM compiles the model whole, so both kinds of reading are opaque operators.
"""

import functools
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from pretrain.hf.model.host_tables import Arrivals, HostTables, Prefetch


class Engine:
    """A vLLM worker has one model."""

    current: "Engine"

    def __init__(self, layer: int, host_tables: HostTables | None) -> None:
        """`layer` is one that sees farthest back."""
        # By name, since transformers would take an import statement for a requirement.
        self._vllm = importlib.import_module("vllm.config").get_current_vllm_config()
        self._context = importlib.import_module("vllm.forward_context").get_forward_context
        self._layer, self._host_tables = f".layers.{layer}.", host_tables
        self._by_slot: dict[str, Tensor] = {}
        if reason := _why_untested(self._vllm):
            raise ValueError(f"N-grams, Engram and tables on the host have not been tested in vLLM with {reason}.")
        Engine.current = self

    def earlier(self, x: Tensor, positions: Tensor, distances: Sequence[int], owner: str) -> Tensor:
        """From [tokens, width], gives [distances, tokens, width]."""
        found, by_layer = x.new_zeros(len(distances), *x.shape), self._context().attn_metadata
        if not by_layer:  # vLLM is measuring memory, and has no cache yet
            return found
        batch = next(own for name, own in by_layer.items() if self._layer in name)
        if not hasattr(batch, "block_table"):
            raise ValueError("This attention backend hides its blocks. Add --attention-backend FLASH_ATTN.")
        tokens, block_size = batch.num_actual_tokens, self._vllm.cache_config.block_size
        starts = batch.query_start_loc[1:]
        requests = torch.searchsorted(starts, torch.arange(tokens, dtype=starts.dtype, device=x.device), right=True)
        wanted = positions[:tokens] - _column((0, *distances), x.device)
        places, requests = wanted.clamp(min=0), requests.clamp(max=len(batch.block_table) - 1)
        slots = batch.block_table[requests, places // block_size].long() * block_size + places % block_size
        # A slot of -1 is padding, and goes to a spare row.
        own = batch.slot_mapping[:tokens]
        torch._assert_async(((slots[0] == own) | (own < 0)).all(), "vLLM's slots are not where its blocks say")
        kept = self._kept(owner, x, self._vllm.cache_config.num_gpu_blocks * block_size + 1)
        # Before reading, since a request may share a block that another fills in this same pass.
        kept[own] = x[:tokens]
        found[:, :tokens] = kept[slots[1:]].where(wanted[1:, :, None] >= 0, 0)
        return found

    def load_tables(self) -> HostTables:
        """vLLM's own loader passes over them."""
        assert self._host_tables
        if not self._host_tables.tensors:
            self._host_tables.load(self._weight_files(), self._vllm.model_config.dtype)
        return self._host_tables

    def _kept(self, owner: str, like: Tensor, slots: int) -> Tensor:
        if owner not in self._by_slot or len(self._by_slot[owner]) != slots:
            self._by_slot[owner] = like.new_zeros(slots, like.shape[1])
        return self._by_slot[owner]

    def _weight_files(self) -> list[str]:
        model = self._vllm.model_config
        options = {"revision": model.revision, "cache_dir": self._vllm.load_config.download_dir}
        index = cached_file(
            model.model, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False, **options
        )
        names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else [SAFE_WEIGHTS_NAME]
        return [str(cached_file(model.model, name, **options)) for name in names]


@functools.cache
def _column(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since a copy to a GPU would wait for it."""
    return torch.tensor(values, device=device)[:, None]


def _why_untested(vllm: Any) -> str | None:
    parallel, has_graphs = vllm.parallel_config, vllm.compilation_config.cudagraph_mode.name != "NONE"
    is_used = {
        "CUDA graphs. Add --enforce-eager": has_graphs and vllm.device_config.device.type != "cpu",
        "speculative decoding": vllm.speculative_config,
        "a cache that is offloaded or sent to other servers": vllm.kv_transfer_config,
        "pipeline or context parallelism": parallel.pipeline_parallel_size * parallel.decode_context_parallel_size > 1,
        "overlapping micro-batches": parallel.use_ubatching,
    }
    return next(filter(is_used.get, is_used), None)


@torch.library.custom_op("memory_attention::earlier", mutates_args=())
def _earlier(x: Tensor, positions: Tensor, distances: list[int], owner: str) -> Tensor:
    return Engine.current.earlier(x, positions, distances, owner)


@_earlier.register_fake
def _(x: Tensor, positions: Tensor, distances: list[int], owner: str) -> Tensor:
    return x.new_empty(len(distances), *x.shape)


@torch.library.custom_op("memory_attention::host_rows", mutates_args=())
def _host_rows(row_ids: Tensor, name: str, width: int, dtype: torch.dtype) -> Tensor:
    distinct, places = row_ids.unique(return_inverse=True)
    return Arrivals(Engine.current.load_tables(), [name], distinct, dtype, Prefetch(1, 1)).rows(name)[places]


@_host_rows.register_fake
def _(row_ids: Tensor, name: str, width: int, dtype: torch.dtype) -> Tensor:
    return row_ids.new_empty(*row_ids.shape, width, dtype=dtype)


class SlotLookback(NamedTuple):
    # The positions, as [1, tokens].
    depth: Tensor

    def earlier(self, x: Tensor, distances: Sequence[int], owner: str) -> list[Tensor]:
        return list(_earlier(x[0], self.depth[0], list(distances), owner)[:, None].unbind())


class ServedHostTable(nn.Module):
    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self._name, self._width, self._dtype = name, width, torch.get_default_dtype()

    def forward(self, row_ids: Tensor, arrivals: Arrivals | None = None) -> Tensor:
        return arrivals.rows(self._name) if arrivals else _host_rows(row_ids, self._name, self._width, self._dtype)
