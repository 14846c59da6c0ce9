"""The decoder as a transformers base model, which every head, TRL and vLLM build on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.utils import logging
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from pretrain.hf.model.cached_lookback import Reach, cached_lookback
from pretrain.hf.model.configuration import MemoryAttentionConfig
from pretrain.hf.model.decoder_layer import (
    AttentionInterface,
    History,
    Lookup,
    MemoryAttentionDecoderLayer,
    Pass,
    tensor_parallel_plan,
)
from pretrain.hf.model.host_tables import Arrivals, HostTable, HostTables, Prefetch
from pretrain.hf.model.keys import architecture_of, rope_parameters
from pretrain.hf.model.recall import RecallCache, require_recall
from pretrain.hf.model.recall_attention import bare_table
from pretrain.hf.model.recurrent_state import use_state_layers
from pretrain.hf.model.transformers_versions import CACHE, given_cache
from pretrain.hf.model.vllm_engine import Engine, ServedHostTable, SlotLookback
from pretrain.model.block import Block, total_of
from pretrain.model.decoder import Decoder
from pretrain.model.layers import Layers
from pretrain.model.lookback import recent_tokens
from pretrain.model.memory.quantization import QuantizedTable
from pretrain.model.residual import Residual
from pretrain.model.rope import Rotation, rotation_at
from pretrain.model.spec.architecture import FULL, SLIDING
from pretrain.model.spec.part import Cache, Rope
from pretrain.model.spec.tables import MEMORY, TableSet
from pretrain.model.token_classes import TokenClasses
from pretrain.model.weights import fill_with_constants, roles_of

logger = logging.get_logger("transformers")

TABLE_LOCATIONS = ("device", "host", "mapped")


class ScaledRotaryEmbedding(LlamaRotaryEmbedding):
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The frequencies move with the model, but `model.bfloat16()` must not round them."""

        def moved(buffer: Tensor) -> Tensor:
            changed = fn(buffer)
            return changed if changed.dtype == buffer.dtype else buffer.to(changed.device)

        return super()._apply(moved, recurse)


class MemoryAttentionPreTrainedModel(PreTrainedModel):
    config_class = MemoryAttentionConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _input_embed_layer = "embeddings"
    _no_split_modules = ["MemoryAttentionDecoderLayer"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _can_compile_fullgraph = True
    _can_record_outputs = {
        # What each block reads, which under AttnRes is not the last block's output.
        "hidden_states": [
            OutputRecorder(Residual, layer_name=name, capture_initial_hidden_state=False)
            for name in ("attn_res", "final_res")
        ],
        "attentions": OutputRecorder(AttentionInterface, index=1),
    }

    @property
    def host_tables(self) -> HostTables | None:
        return vars(self.base_model).get("_host_tables")

    @property
    def recall(self) -> bool:
        return bool(vars(self.base_model).get("_recall"))

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Module:
        """Every table with a row for each token is resized too."""
        decoder = self.base_model
        if new_num_tokens is None and pad_to_multiple_of is None:
            return self.get_input_embeddings()
        by_token = [table_set for table_set in decoder.arch.table_sets if not table_set.is_hashed]
        tables = [decoder.get_submodule(name) for table_set in by_token for name in table_set.module_names]
        if not all(isinstance(table, nn.Embedding) for table in tables):
            raise ValueError(
                "Tables that are on the host, quantised or wrapped by an adapter cannot be resized. Load an export "
                'without --table-bits, with tables="device", and resize it before adding adapters.'
            )
        embeddings = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        for table in tables:
            before = table.num_embeddings
            self._get_resized_embeddings(table, self.config.vocab_size, mean_resizing=False)
            # Exactly the mean, because PEFT does not save these rows, and an adapter must meet the same ones again.
            if mean_resizing:
                table.weight.data[before:] = table.weight.data[:before].mean(0, dtype=torch.float32)
        decoder.arch = dataclasses.replace(decoder.arch, vocab_size=self.config.vocab_size)
        return embeddings

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if self.host_tables:
            prefix = "" if self.base_model is self else f"{self.base_model_prefix}."
            tables = {prefix + name: tensor for name, tensor in self.host_tables.tensors.items()}
            kwargs["state_dict"] = (kwargs.get("state_dict") or self.state_dict()) | tables
        super().save_pretrained(save_directory, *args, **kwargs)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        for attribute, role in roles_of(module).items():
            weight = getattr(module, attribute, None)
            if weight is None or getattr(weight, "_is_hf_initialized", False) or fill_with_constants(weight, role):
                continue
            if not (role.starts_as_built or isinstance(module, nn.Linear | nn.Embedding)):
                nn.init.normal_(weight, std=self.config.initializer_range)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *a: Any, **k: Any
    ) -> Any:
        if model.host_tables:
            model.host_tables.load(checkpoint_files or [], load_config.dtype)
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, *a, **k)


class MemoryAttentionModel(Decoder, MemoryAttentionPreTrainedModel):
    config: MemoryAttentionConfig
    post_init: Callable[[], None]

    def __init__(
        self,
        config: MemoryAttentionConfig,
        tables: str | None = None,
        recall: bool | None = None,
        prefill_prefetch: Sequence[int] = (1, 2),
        decode_prefetch: Sequence[int] = (4, 4),
    ) -> None:
        """`from_pretrained` passes these on, and None is the config's choice. A prefetch is (layers, groups)."""
        arch, tables = architecture_of(config), tables or config.table_location
        recall = config.cache_kind == "recall" if recall is None else recall
        if tables not in TABLE_LOCATIONS or min(*prefill_prefetch, *decode_prefetch) < 1:
            raise ValueError(
                f"tables must be one of {', '.join(TABLE_LOCATIONS)}, and each prefetch must be two positive integers."
            )
        if tables != "device" and not arch.has_tables:
            raise ValueError("This model has no tables to keep on the host.")
        if recall:
            require_recall(config)
        is_vllm = config._attn_implementation == "vllm"
        why_not_paged = arch.why_not_cache(Cache.SLOTTED if is_vllm else Cache.PAGED)
        _require_usable_kernel(why_not_paged, config._attn_implementation)
        _require_servable(config)
        super().__init__(arch, Layers(), config.folded, config=config)
        if arch.merge_tokens and not config.token_classes:
            raise ValueError("A model with merge_tokens needs the token_classes that it was trained with.")
        self.token_classes = TokenClasses(config.token_classes)
        self._table_sets, self.reach, self._longest_ngram = arch.table_sets, Reach.of(arch), arch.longest_ngram
        self._why_no_cache, self._why_not_paged = arch.why_not_cache(Cache.KV), why_not_paged
        self._is_vllm = is_vllm
        self._ropes = list(dict.fromkeys(block.mixer.rope for block in self.specs))
        self._windows, self.state_layers = arch.windows, arch.state_layers
        # The tables whose rows MA-Recall reads again for the cached tokens.
        self._is_recalled = [
            tables.split_by_head
            and arch.memory_target in ("key", "value")
            and not set(tables.layers) <= set(self.state_layers)
            for tables in self._table_sets
        ]
        self._recall, self._prefetches = recall, (Prefetch(*prefill_prefetch), Prefetch(*decode_prefetch))
        self.gradient_checkpointing = False
        config.rope_parameters = rope_parameters(dict(vars(config)))
        self.rotary_emb = None if config.rope_parameters["rope_type"] == "default" else ScaledRotaryEmbedding(config)
        if self.rotary_emb is not None and arch.attention == "latent":
            raise ValueError("Latent attention works only with unscaled RoPE.")
        self._place_tables(tables)
        if is_vllm and (self.reach or self.host_tables):
            Engine(self.reach.layer if self.reach else 0, self.host_tables)
        self.post_init()
        self._tp_plan = tensor_parallel_plan(arch)

    def new_block(self, layer: int, folded: bool) -> Block:
        return MemoryAttentionDecoderLayer(self.config, self.arch, layer, folded)

    def _place_tables(self, location: str) -> None:
        bits, sets = self.config.table_bits, self._table_sets
        if location != "device":
            self._host_tables = HostTables(sets, location == "mapped", bits)
            self._keys_to_ignore_on_load_unexpected = [rf"{name}\." for own in sets for name in own.module_names]
        for tables in sets:
            for name in tables.module_names:
                if location != "device" and self._is_vllm:
                    self.set_submodule(name, ServedHostTable(name, tables.width))
                elif location != "device":
                    self.set_submodule(name, HostTable(self._host_tables, name))
                elif bits:
                    self.set_submodule(name, QuantizedTable(*tables.shape, tables.head_dim, bits))

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        _require_usable_kernel(self._why_not_paged, self.config._attn_implementation)
        if input_ids is None and (self._table_sets or inputs_embeds is None):
            raise ValueError("This model's tables are read by token ID, so pass input_ids together with inputs_embeds.")
        embedded = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        given, tokens = given_cache(cache, past_key_values, kwargs), embedded.shape[1]
        use_state_layers(given, self.state_layers)
        if position_ids is None:
            past = 0 if given is None else given.get_seq_length()
            position_ids = (torch.arange(tokens, device=embedded.device) + past)[None]
        # Without the new cache, beside which transformers would not look for packed samples.
        masks = {window: self._mask(window, embedded, attention_mask, position_ids, given) for window in self._windows}
        lookback: Any = None
        cache, lookups = self._cache(given, use_cache), []
        histories: dict[int | None, History] = {}
        if self.reach and self._is_vllm:
            lookback = SlotLookback(position_ids)
        elif self.reach:
            packs = attention_mask is None and given is None
            farthest = _mask_of(attention_mask, self.reach.window)
            lookback = cached_lookback(self.reach, farthest, position_ids, len(embedded), cache, packs)
        if input_ids is not None and self._table_sets:
            with_history = recent = recent_tokens(input_ids, lookback, self._longest_ngram)
            if isinstance(cache, RecallCache):
                with_history, histories = self._recalled(cache, recent, position_ids, embedded)
            lookups = [
                self._lookup(tables, with_history if is_recalled else recent, embedded)
                for tables, is_recalled in zip(self._table_sets, self._is_recalled, strict=True)
            ]
        rotations, options = self._rotations(position_ids, embedded), {"position_ids": position_ids, **kwargs}
        shared = Pass(rotations, masks, lookback, lookups, cache, histories, options)
        stream, losses = self.first_stream(embedded), []
        for block in self.layers[: self.config.num_hidden_layers]:
            stream = block(*stream, shared=shared)
            if block.has_auxiliary_loss:
                losses.append(stream[-1])
                stream = stream[:-1]
        outputs = BaseModelOutputWithPast(last_hidden_state=self.norm(self.final_res(stream)), **{CACHE: cache})
        if losses:
            outputs["auxiliary_loss"] = total_of(losses)
        return outputs

    def _recalled(
        self, cache: RecallCache, recent: Tensor, positions: Tensor, embedded: Tensor
    ) -> tuple[Tensor, dict[int | None, History]]:
        """Also returns each window's tokens and then the new ones, which in a static cache are not the last."""
        parts, histories, start = [], {}, 0
        for window in self._windows:
            tokens, all_positions = cache.append_tokens(recent, positions, window)
            histories[window] = History(slice(start, start + tokens.shape[1]), self._rotations(all_positions, embedded))
            parts.append(tokens)
            start += tokens.shape[1]
        return torch.cat([*parts, recent], dim=1), histories

    def _cache(self, given: Any, use_cache: bool | None) -> Any:
        if self._why_no_cache and (use_cache or given is not None):
            raise ValueError(f"This model cannot use a cache, because {self._why_no_cache}. Pass use_cache=False.")
        if given is None:
            cache = (RecallCache if self._recall else DynamicCache)(config=self.config) if use_cache else None
            use_state_layers(cache, self.state_layers)
            return cache
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            raise ValueError("A cache cannot be used with gradient checkpointing, which would add to it twice.")
        if self._recall and not isinstance(given, RecallCache) and not torch.compiler.is_compiling():
            logger.warning_once(f"recall=True has no effect here, because a {type(given).__name__} was passed in.")
        return given

    def _mask(self, window: int | None, embedded: Tensor, given: Any, positions: Tensor, cache: Any) -> Any:
        if isinstance(given, dict):  # as `generate` makes them for a static cache
            return _mask_of(given, window)
        if isinstance(cache, DynamicCache | None) and isinstance(given, Tensor) and given.dim() == 2:
            seen = embedded.shape[1] + (0 if cache is None else cache.get_seq_length())
            if given.shape[1] != seen:
                raise ValueError(f"attention_mask must be [batch, {seen}]: the cached tokens and the new ones.")
        create = create_causal_mask if window is None else create_sliding_window_causal_mask
        return create(self.config, embedded, given, position_ids=positions, **{CACHE: cache})

    def _rotations(self, positions: Tensor, embedded: Tensor) -> dict[Rope, Rotation]:
        if self.rotary_emb is None:
            return {rope: rotation_at(positions, rope, embedded.dtype) for rope in self._ropes}
        wide = embedded.new_empty(0, dtype=torch.promote_types(embedded.dtype, torch.float32))
        cos, sin = (x[:, :, None, : self.arch.head_dim // 2] for x in self.rotary_emb(wide, positions))
        return {
            rope: Rotation(cos, sin) if rope.scales else rotation_at(positions, rope, embedded.dtype)
            for rope in self._ropes
        }

    def _lookup(self, tables: TableSet, recent: Tensor, embedded: Tensor) -> Lookup:
        row_ids = self.row_ids(tables, recent)
        table = functools.partial(self.get_submodule(tables.module_names[0])) if tables.shared else None
        if self.host_tables and not (self._is_vllm and torch.compiler.is_compiling()):
            if self._is_vllm:
                Engine.current.load_tables()
            return self._prefetched(tables, row_ids, embedded)._replace(table=table)
        # How many rows are distinct depends on the data, which a compiled graph cannot follow.
        if row_ids.shape[1] > embedded.shape[1] and not torch.compiler.is_compiling():
            # That spares a sort of the whole history, and on a GPU a wait for it.
            if tables.kind == MEMORY and all(bare_table(self.layers[n].attn) is not None for n in tables.layers):
                return Lookup(row_ids, is_in_place=True)
            distinct, places = row_ids.unique(return_inverse=True)
            return Lookup(distinct, places, table=table)
        return Lookup(row_ids, table=table)

    @torch.compiler.disable(reason="tables on the host are read by another thread")
    def _prefetched(self, tables: TableSet, row_ids: Tensor, embedded: Tensor) -> Lookup:
        distinct, places = row_ids.unique(return_inverse=True)
        prefetch = self._prefetches[embedded.shape[1] == 1]
        return Lookup(
            distinct, places, Arrivals(self._host_tables, tables.module_names, distinct, embedded.dtype, prefetch)
        )


def _mask_of(given: Any, window: int | None) -> Any:
    return given[FULL if window is None else SLIDING] if isinstance(given, dict) else given


def _require_usable_kernel(why_not_paged: str | None, kernel: str | None) -> None:
    """These kernels come with an engine that flattens many requests into one row, and keeps a cache of its own."""
    if why_not_paged and kernel and (kernel == "vllm" or kernel.startswith("paged")):
        raise ValueError(
            f"In this model {why_not_paged}, which an engine with a paged cache ({kernel}) cannot supply. Use "
            "generate, or transformers serve without continuous batching."
        )


def _require_servable(config: MemoryAttentionConfig) -> None:
    if config._attn_implementation == "vllm" and getattr(config, "num_experts", None):
        raise ValueError("vLLM would put its own layer in place of this model's experts. Use transformers serve.")
    size = getattr(config, "tokenizer_size", None) or config.vocab_size
    if config._attn_implementation == "vllm" and size < config.vocab_size:
        raise ValueError(
            f"The tokenizer has no IDs from {size:,} on, and vLLM would draw them, since it ignores suppress_tokens. "
            "Serve the result of: pretrain export MODEL --trim-vocabulary --out DIR"
        )
