"""Experts, linear attention and layer patterns against transformers' own, with the same weights."""

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from pretrain.hf.folder.foreign import llama_name
from pretrain.model.context import training_contexts
from tests.support.equations import IDS, built, logits
from tests.support.small import DEEPSEEK_EXPERTS, EXPERTS, HYBRID_LAYERS, LOCAL_GLOBAL

STANDARD, QK_NORM = "model.attention=standard", "model.qk_norm=true"
HIDDEN = torch.randn(2, 70, 32, generator=torch.Generator().manual_seed(1))
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 44, "vocab_size": 301}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}


def assert_same_results_and_gradients(ours, found, theirs, their_weights, *arguments, pick=lambda output: output):
    """`their_weights` are made from ours, so that their gradients arrive at ours."""
    wanted = pick(torch.func.functional_call(theirs, their_weights, arguments))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)
    weights = list(ours.parameters())
    for own, other in zip(*(torch.autograd.grad(x.sin().sum(), weights) for x in (found, wanted)), strict=True):
        assert (own - other).norm() < 1e-4 * other.norm()


@pytest.mark.parametrize("renormalises", [True, False])
def test_the_whole_model_is_qwen3_moe(renormalises):
    ours = built([STANDARD, QK_NORM, *EXPERTS, f"model.router_renormalise={renormalises}"])[0].float()
    config = transformers.Qwen3MoeConfig(**SHAPE, **ROUTED, num_experts=4, norm_topk_prob=renormalises)
    weights = {llama_name(name): weight for name, weight in ours.named_parameters()}
    theirs = transformers.Qwen3MoeForCausalLM(config)
    assert weights.keys() == theirs.state_dict().keys()
    assert_same_results_and_gradients(ours, logits(ours, IDS), theirs, weights, IDS, pick=lambda output: output.logits)


def test_under_a_steady_load_the_balance_loss_is_qwen3s_over_k():
    """The reference, to which the parity tests hold training, has this formula."""
    routing = built([STANDARD, *EXPERTS])[0].model.with_resident_tables(IDS).routings[0]
    counts, scores = routing.chosen.flatten().bincount(minlength=4).double(), routing.logits.flatten(0, 1)
    wanted = load_balancing_loss_func((scores,), num_experts=4, top_k=2).item() / 2
    assert (counts / counts.mean() @ scores.softmax(-1).mean(0)).item() == pytest.approx(wanted)


def test_sigmoid_routing_with_a_bias_and_a_shared_expert_is_deepseeks():
    model, arch = built([STANDARD, *DEEPSEEK_EXPERTS])
    ours = model.float().model.layers[0].mlp
    routing = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
    theirs = DeepseekV3MoE(transformers.DeepseekV3Config(hidden_size=32, **ROUTED, **routing, n_shared_experts=1))
    weights = {llama_name(name).replace("shared", "shared_experts"): weight for name, weight in ours.named_parameters()}
    weights["gate.e_score_correction_bias"] = ours.router.choice_bias
    found, _ = ours(HIDDEN, {}, training_contexts(arch.blocks, HIDDEN)[0])
    assert_same_results_and_gradients(ours, found, theirs, weights, HIDDEN)


def test_linear_attention_is_qwen3_nexts():
    model, arch = built([STANDARD, *HYBRID_LAYERS])
    ours = model.float().model.layers[0].attn
    heads = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    theirs = Qwen3NextGatedDeltaNet(transformers.Qwen3NextConfig(**SHAPE, **heads), 0)

    def by_key_head(*names):
        return torch.cat([getattr(ours, name).weight.view(2, -1, 32) for name in names], dim=1).flatten(0, 1)

    weights = {
        "in_proj_qkvz.weight": by_key_head("q_proj", "k_proj", "v_proj", "gate"),
        "in_proj_ba.weight": by_key_head("beta_proj", "decay_proj"),
        "conv1d.weight": torch.cat([ours.q_conv.weight, ours.k_conv.weight, ours.v_conv.weight]).flip(1)[:, None],
        "A_log": ours.decay_log_scale.weight,
        "dt_bias": ours.decay_bias.weight,
        "norm.weight": ours.o_norm.weight,
        "out_proj.weight": ours.o_proj.weight,
    }
    found = ours(HIDDEN, {}, training_contexts(arch.blocks, HIDDEN)[0])
    assert_same_results_and_gradients(ours, found, theirs, weights, HIDDEN)


def test_local_and_global_layers_are_gemma3s():
    """Without its norms after each sublayer and its scaled embedding. Its norms' weights are offsets from 1."""
    ours = built([STANDARD, QK_NORM, *LOCAL_GLOBAL])[0].float()
    bases = {"sliding_attention": 50.0, "full_attention": 10_000.0}
    config = transformers.Gemma3TextConfig(
        **SHAPE,
        layer_types=list(bases),
        sliding_window=5,
        rope_parameters={kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()},
        query_pre_attn_scalar=8,
        hidden_activation="silu",
        tie_word_embeddings=False,
        pad_token_id=None,
    )
    theirs = transformers.Gemma3ForCausalLM(config)
    theirs.model.embed_tokens.embed_scale.fill_(1)
    for layer in theirs.model.layers:
        layer.post_attention_layernorm = layer.post_feedforward_layernorm = torch.nn.Identity()
    weights = {
        llama_name(name).replace("post_attention", "pre_feedforward"): weight - (1 if "norm" in name else 0)
        for name, weight in ours.named_parameters()
    }
    assert_same_results_and_gradients(ours, logits(ours, IDS), theirs, weights, IDS, pick=lambda output: output.logits)
