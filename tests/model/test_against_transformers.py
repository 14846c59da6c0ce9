"""Engram, per-layer embeddings and MLA against transformers' own layers, with the same weights."""

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, Gemma4TextConfig, Gemma4TextModel, Qwen4ExpTextConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextPLELayer

from pretrain.hf.folder.foreign import llama_name
from pretrain.model.context import Context
from pretrain.model.lookback import WithinBatch
from pretrain.model.spec.tables import EMBEDDING, ENGRAM, PER_LAYER
from tests.support.equations import IDS, built, logits
from tests.support.small import VARIANTS

HIDDEN = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(1))
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 44,
    "vocab_size": 301,
}


def test_engram_is_qwens_layer():
    """Its layer has several residual streams, which all get our weights. The rows are those that its hash picks."""
    ours = built(VARIANTS["engram"])[0].float().model.layers[0].engram
    sizes = {"ple_embed_dim": 24, "heads_per_ngram": 2, "ngram_vocab_size_base": 29, "hc_count": 2, "eos_token_id": 300}
    theirs = Qwen4ExpTextPLELayer(Qwen4ExpTextConfig(**SHAPE, **sizes), 0, 0)
    weights = {f"norm_{name}": getattr(ours, f"{name}_norm").weight.repeat(2) - 1 for name in ("key", "query", "conv")}
    weights |= {"key_proj": ours.key_proj.weight.repeat(2, 1), "value_proj": ours.value_proj.weight}
    weights["conv1d"] = ours.conv.weight.view(4, 32).flip(0).T[:, None].repeat(2, 1, 1)
    for name, values in weights.items():
        theirs.get_submodule(name).weight.data.copy_(values)
    rows = theirs.ple_embedding(IDS, None).view(2, 12, 4, 1, 6)
    found = ours(HIDDEN, {ENGRAM: rows}, Context(None, None, WithinBatch(torch.arange(12)[None])))
    torch.testing.assert_close(found, theirs(HIDDEN.repeat(1, 1, 2), IDS, None)[..., :32])


def test_per_layer_embeddings_are_gemmas():
    """With its attention and MLP silenced, a Gemma layer adds only this. Its layers share the norm of the input."""
    ours = [block.per_layer for block in built(VARIANTS["per_layer"])[0].float().model.layers]
    sizes = {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 301, "num_key_value_heads": 2}
    gemma = Gemma4TextModel(Gemma4TextConfig(**SHAPE, **sizes, head_dim=8, global_head_dim=8))
    ours[1].input_norm = ours[0].input_norm
    gemma.embed_tokens_per_layer.weight.data = torch.cat([own.table.weight for own in ours], dim=1)
    gemma.per_layer_model_projection.weight.data = torch.cat([own.input_proj.weight for own in ours])
    gemma.per_layer_projection_norm.weight = ours[0].input_norm.weight
    hidden = embedded = gemma.embed_tokens(IDS)
    for own, layer in zip(ours, gemma.layers, strict=True):
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
        layer.per_layer_input_gate.weight = own.input_gate.weight
        layer.per_layer_projection.weight = own.output_proj.weight
        layer.post_per_layer_input_norm.weight = own.output_norm.weight
        hidden = hidden + own(hidden, {EMBEDDING: embedded, PER_LAYER: own.table(IDS)[:, :, None]}, None)
    torch.testing.assert_close(gemma.norm(hidden), gemma(IDS).last_hidden_state)


def test_latent_attention_is_deepseeks():
    model, _ = built(VARIANTS["latent"])
    sizes = {"kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "q_lora_rank": None}
    config = DeepseekV3Config(**SHAPE, **sizes, num_key_value_heads=4, first_k_dense_replace=2, rope_interleave=False)
    deepseek = DeepseekV3ForCausalLM(config)
    deepseek.load_state_dict(
        {
            llama_name(name).replace("kv_a_proj", "kv_a_proj_with_mqa").replace("kv_a_norm", "kv_a_layernorm"): values
            for name, values in model.state_dict().items()
        }
    )
    torch.testing.assert_close(logits(model, IDS).float(), deepseek(IDS).logits, rtol=1e-5, atol=2e-5)
