"""The transformers models. With the files that it imports, this one is copied flat into every export."""

import importlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_layers import (
    GenericForQuestionAnswering,
    GenericForSequenceClassification,
    GenericForTokenClassification,
)
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from pretrain.hf.model.base_model import MemoryAttentionModel, MemoryAttentionPreTrainedModel
from pretrain.hf.model.cached_lookback import require_short_gaps
from pretrain.hf.model.configuration import MemoryAttentionConfig
from pretrain.hf.model.recall import RecallCache
from pretrain.hf.model.recurrent_state import use_state_layers
from pretrain.hf.model.transformers_versions import CACHE, kept_positions
from pretrain.model.spec.attention import AttentionSpec


def _name_embedding_to_peft() -> None:
    """PEFT keeps a head tied only to an embedding whose name is on its list."""
    # By name, since transformers would take an import statement for a requirement.
    with suppress(ImportError):
        names = importlib.import_module("peft.utils.constants").EMBEDDING_LAYER_NAMES
        if "embeddings" not in names:
            names.append("embeddings")


class MemoryAttentionForCausalLM(MemoryAttentionPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embeddings.weight"}

    def __init__(
        self,
        config: MemoryAttentionConfig,
        tables: str | None = None,
        recall: bool | None = None,
        prefill_prefetch: Sequence[int] = (1, 2),
        decode_prefetch: Sequence[int] = (4, 4),
    ) -> None:
        super().__init__(config)
        self.model = MemoryAttentionModel(config, tables, recall, prefill_prefetch, decode_prefetch)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
        if config.tie_word_embeddings:
            _name_embedding_to_peft()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        wanted = {} if output_hidden_states is None else {"output_hidden_states": output_hidden_states}
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            past_key_values=past_key_values,
            return_dict=True,
            **wanted | kwargs,
        )
        logits = self.lm_head(kept_positions(outputs.last_hidden_state, logits_to_keep))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        if labels is not None and self.training and "auxiliary_loss" in outputs:
            is_scored = labels[:, 1:] != -100
            total = outputs["auxiliary_loss"][:, :-1].where(is_scored, 0).sum()
            loss = loss + total / (kwargs.get("num_items_in_batch") or is_scored.sum().clamp(min=1))
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            **{CACHE: getattr(outputs, CACHE)},
        )

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Module:
        """The IDs that the tokenizer lacked may be drawn once it has them, and any new padding may not."""
        embeddings = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if new_num_tokens is not None:
            known = getattr(self.config, "tokenizer_size", None) or new_num_tokens
            others = [id_ for id_ in self.generation_config.suppress_tokens or () if id_ < min(known, new_num_tokens)]
            self.generation_config.suppress_tokens = [*others, *range(new_num_tokens, self.config.vocab_size)] or None
            self.config.tokenizer_size = new_num_tokens
        return embeddings

    def create_masks_for_generate(self, attention_mask: Tensor | None, **options: Any) -> Any:
        """Called for a static cache. The padding can no longer be told from the window afterwards."""
        require_short_gaps(self.model.reach, attention_mask)
        return create_masks_for_generate(attention_mask=attention_mask, **options)

    def _get_static_cache_init_shape(self) -> Any:
        """With None, each layer of the cache takes its shape from what it is first given."""
        caches_keys = all(isinstance(block.mixer, AttentionSpec) for block in self.model.specs)
        return super()._get_static_cache_init_shape() if caches_keys else None

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], mode: Any, batch_size: int, max_cache_length: int
    ) -> None:
        is_given = any(model_kwargs.get(name) is not None for name in ("cache", "past_key_values"))
        if is_given or not (self.recall and generation_config.use_cache):
            super()._prepare_cache_for_generation(generation_config, model_kwargs, mode, batch_size, max_cache_length)
            # Before `generate` takes transformers' own layers for a sign that it may compile.
            use_state_layers(model_kwargs.get(CACHE), self.model.state_layers)
            return
        kind = generation_config.cache_implementation
        if kind not in (None, "dynamic", "static"):
            raise ValueError(f"recall=True has a dynamic and a static cache, but none that is {kind}.")
        longest = max(max_cache_length, getattr(generation_config, "max_cache_len", None) or 0)
        model_kwargs[CACHE] = RecallCache(self.config, longest if kind == "static" else None)
        if generation_config.is_assistant:
            model_kwargs[CACHE].activate_past_recording()


# transformers' own constructors of these heads call AutoModel, which would ask again whether to trust this code.


class MemoryAttentionForSequenceClassification(GenericForSequenceClassification, MemoryAttentionPreTrainedModel):
    def __init__(self, config: MemoryAttentionConfig, tables: str | None = None) -> None:
        PreTrainedModel.__init__(self, config)
        self.model, self.num_labels = MemoryAttentionModel(config, tables), config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()


class MemoryAttentionForTokenClassification(GenericForTokenClassification, MemoryAttentionPreTrainedModel):
    def __init__(self, config: MemoryAttentionConfig, tables: str | None = None) -> None:
        PreTrainedModel.__init__(self, config)
        self.model, self.num_labels = MemoryAttentionModel(config, tables), config.num_labels
        rate = getattr(config, "classifier_dropout", None)
        self.dropout = nn.Dropout(0.1 if rate is None else rate)
        self.score = nn.Linear(
            config.hidden_size, config.num_labels, getattr(config, "token_classification_bias", True)
        )
        self.post_init()


class MemoryAttentionForQuestionAnswering(GenericForQuestionAnswering, MemoryAttentionPreTrainedModel):
    get_input_embeddings = MemoryAttentionPreTrainedModel.get_input_embeddings
    set_input_embeddings = MemoryAttentionPreTrainedModel.set_input_embeddings

    def __init__(self, config: MemoryAttentionConfig, tables: str | None = None) -> None:
        PreTrainedModel.__init__(self, config)
        self.model, self.qa_outputs = MemoryAttentionModel(config, tables), nn.Linear(config.hidden_size, 2)
        self.post_init()
