"""The transformers model. With the files that it imports, it is copied flat into every export."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from pretrain.inference.configuration_memory_attention import MemoryAttentionConfig
from pretrain.inference.host_tables import HostTables, Prefetch
from pretrain.inference.recall import RecallCache, TableRows, attend_recalled, why_no_recall
from pretrain.model.attention import Context
from pretrain.model.decoder import Decoder
from pretrain.model.kernels import attend, causal_mask, why_no_flash
from pretrain.model.layers import Layers
from pretrain.model.roles import role_of
from pretrain.model.rope import Rotation, rotation_at

TABLE_LOCATIONS = ("device", "host", "mapped")
# cuDNN builds a plan for every new shape, which a growing cache would pay for with each token.
CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class MemoryAttentionForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = MemoryAttentionConfig
    base_model_prefix = "model"
    _no_split_modules = ["Block"]
    _supports_sdpa = True
    _tied_weights_keys = {"lm_head.weight": "model.embeddings.weight"}

    def __init__(
        self,
        config: MemoryAttentionConfig,
        tables: str = "device",
        recall: bool = False,
        prefill_prefetch: Sequence[int] = (1, 2),
        decode_prefetch: Sequence[int] = (4, 4),
    ) -> None:
        """`from_pretrained` passes these on. A prefetch is (layers per group, groups in flight)."""
        super().__init__(config)
        arch = config.architecture()
        self.recall, self.prefetches = recall, (Prefetch(*prefill_prefetch), Prefetch(*decode_prefetch))
        if tables not in TABLE_LOCATIONS or min(*prefill_prefetch, *decode_prefetch) < 1:
            raise ValueError(
                f"tables must be one of {', '.join(TABLE_LOCATIONS)}, and each prefetch must be two positive integers."
            )
        if tables != "device" and not arch.has_tables:
            raise ValueError("This model has no tables to keep on the host.")
        if recall and (reason := why_no_recall(arch)):
            raise ValueError(f"The recall cache cannot be used: {reason}.")
        self.model = Decoder(arch, Layers(), config.folded)
        self.lm_head = nn.Linear(arch.hidden_size, arch.vocab_size, bias=False)
        self.host_tables = None
        if tables != "device":
            shape = (self.model.table_index.num_rows, arch.kv_size)
            self.host_tables = HostTables(arch.table_layers, shape, tables == "mapped")
            self._keys_to_ignore_on_load_unexpected = [r"\.m_proj\."]
            for layer in arch.table_layers:
                del self.model.blocks[layer].attn.m_proj
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> Any:
        arch = self.model.arch
        if input_ids is None and (arch.has_tables or inputs_embeds is None):
            raise ValueError(
                "Memory Attention looks up its values by token ID, so pass input_ids together with inputs_embeds."
            )
        if kwargs.get("output_attentions"):
            raise ValueError(
                "output_attentions is not supported, because the fused attention kernels return no weights."
            )
        embedded = self.model.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        tokens, device = embedded.shape[1], embedded.device
        cache = self._cache(past_key_values if cache is None else cache, use_cache)
        past, keys = (0, tokens) if cache is None else (cache.get_seq_length(), cache.get_mask_sizes(tokens, 0)[0])
        if attention_mask is not None and attention_mask.shape != (len(embedded), past + tokens):
            raise ValueError(f"attention_mask must be [batch, {past + tokens}]: the cached tokens and the new ones.")
        present = None if attention_mask is None or attention_mask.all() else attention_mask[:, -keys:].bool()
        flash = why_no_flash(device, embedded.dtype, arch.head_dim) is None
        mask = causal_mask(tokens, keys, device, flash=flash, window=arch.window, present=present)
        positions = torch.arange(past, past + tokens, device=device)[None] if position_ids is None else position_ids

        rotation = None
        if isinstance(cache, RecallCache) and input_ids is not None:
            input_ids, all_positions = cache.append_tokens(input_ids, positions)
            rotation = rotation_at(all_positions, arch.head_dim, arch.rope_theta, embedded.dtype)
        rows_of = self._table_rows(input_ids, decoding=tokens == 1)

        def memory(layer: int) -> Tensor:
            rows, indices = rows_of(layer)
            return TableRows(rows, indices[:, -tokens:]).gather(arch.head_dim)

        attend_through = functools.partial(self._attend_through, cache, rows_of, rotation)
        histories = None if cache is None else [functools.partial(attend_through, n) for n in range(arch.num_layers)]
        states: list[Tensor] = []
        with ExitStack() as hooks:
            for block in self.model.blocks if output_hidden_states or self.config.output_hidden_states else ():
                hooks.enter_context(block.attn_res.register_forward_hook(lambda _, __, seen: states.append(seen)))
            if embedded.is_cuda:
                hooks.enter_context(sdpa_kernel(CUDA_ATTENTION))
            hidden = self.model(embedded, memory, positions, mask, histories)
        logits = self.lm_head(
            hidden[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
        )
        loss = None if labels is None else self.loss_function(logits, labels, arch.vocab_size, **kwargs)
        hidden_states = (*states, hidden) if states else None
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache, hidden_states=hidden_states)
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def _cache(self, given: Cache | None, use_cache: bool | None) -> Cache | None:
        if given is not None and given.is_compileable:
            raise ValueError("A static cache is not supported. Leave cache_implementation unset.")
        if given is not None or not (self.config.use_cache if use_cache is None else use_cache):
            return given
        return (RecallCache if self.recall else DynamicCache)(config=self.config)

    def _table_rows(self, token_ids: Tensor | None, decoding: bool) -> Callable[[int], TableRows]:
        """Layers must ask in order. Only the current layer's rows are kept."""
        blocks, has_norm = self.model.blocks, self.model.arch.memory_norm and not self.config.folded
        row_ids = None if token_ids is None else self.model.table_index.row_ids(token_ids)
        if row_ids is None or not self.model.arch.has_tables or not (self.host_tables or has_norm):
            return lambda layer: TableRows(blocks[layer].attn.m_proj.weight, row_ids)  # type: ignore[arg-type]
        distinct, indices = row_ids.unique(return_inverse=True)
        arriving = self.host_tables and self.host_tables.rows(distinct.cpu(), indices.device, self.prefetches[decoding])
        dtype = self.model.norm.weight.dtype

        @functools.lru_cache(maxsize=1)
        def rows_of(layer: int) -> TableRows:
            attention = blocks[layer].attn
            raw = next(arriving).to(dtype) if arriving else attention.m_proj(distinct)
            return TableRows(attention.m_norm(attention.split_heads(raw)).flatten(1), indices)

        return rows_of

    def _attend_through(
        self,
        cache: Cache,
        rows_of: Callable[[int], TableRows],
        recalled_rotation: Rotation | None,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        memory: Tensor | None,
        context: Context,
    ) -> Tensor:
        attention = self.model.blocks[layer].attn
        if recalled_rotation is not None and v is None:
            k = k.transpose(1, 2)
            keys, _ = cache.update(k, k.new_empty(*k.shape[:-1], 0), layer)
            return attend_recalled(attention, q, keys, rows_of(layer), recalled_rotation, context.mask)
        new = attention.keys_and_values(k, v, memory, context.rotation)
        keys, values = cache.update(*(x.transpose(1, 2) for x in new), layer)
        return attend(q, keys.transpose(1, 2), values.transpose(1, 2), context.mask)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embeddings

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Module:
        raise NotImplementedError(
            "Resizing is not supported, because every layer's table would need new rows too. Train with a larger "
            "vocab_size."
        )

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if self.host_tables:
            kwargs["state_dict"] = (kwargs.get("state_dict") or self.state_dict()) | self.host_tables.tensors
        super().save_pretrained(save_directory, *args, **kwargs)

    def _init_weights(self, module: nn.Module) -> None:
        weight, role = getattr(module, "weight", None), role_of(module)
        is_loaded = getattr(weight, "_is_hf_initialized", False)
        if weight is not None and role and role.initial_value is not None and not is_loaded:
            nn.init.constant_(weight, role.initial_value)
        else:
            super()._init_weights(module)

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *a: Any, **k: Any
    ) -> None:
        if self.recall and generation_config.use_cache and model_kwargs.get("cache") is None:
            model_kwargs["cache"] = RecallCache(self.config)
            if generation_config.is_assistant:
                model_kwargs["cache"].activate_past_recording()
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *a, **k)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *a: Any, **k: Any
    ) -> Any:
        if model.host_tables:
            model.host_tables.load(checkpoint_files or [], load_config.dtype)
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, *a, **k)
