"""The model against the naive float64 reference, and against transformers' Llama."""

import pytest
import torch
from transformers import LlamaForCausalLM

from pretrain.bench.llama import llama_config
from pretrain.hf.folder.foreign import llama_name
from tests.support import reference
from tests.support.equations import IDS, built, logits
from tests.support.small import VARIANTS, random_weights, seeded_weights, small_config


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_follow_the_equations(variant, recompute):
    model, arch = built(VARIANTS[variant])
    weights = {name: values.requires_grad_() for name, values in random_weights(arch).items()}
    found, wanted = (
        logits(model, IDS, recompute=recompute),
        torch.stack([reference.logits(weights, arch, ids) for ids in IDS]),
    )
    torch.testing.assert_close(found, wanted, rtol=1e-10, atol=1e-10)
    for result in (found, wanted):
        torch.nn.functional.cross_entropy(result.flatten(0, 1), IDS.flip(1).flatten()).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, weights[name].grad, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_token_sees_a_later_one(variant):
    model, arch = built(VARIANTS[variant])
    before, after = logits(model, IDS), logits(model, torch.cat([IDS[:, :7], IDS[:, 7:] + 1], dim=1))
    # A product may round a row by how many rows its expert has.
    torch.testing.assert_close(before[:, :7], after[:, :7], rtol=0, atol=1e-13 if arch.num_experts else 0)
    assert not torch.allclose(before[:, 7], after[:, 7])


def test_the_variants_all_differ():
    outputs = [logits(built(overrides)[0], IDS).sum().item() for overrides in VARIANTS.values()]
    assert len(set(outputs)) == len(VARIANTS)


@pytest.mark.parametrize("variant", ["ma", "ngrams", "engram", "every_layer_type_ngrams_engram"])
def test_a_masked_document_is_read_as_if_alone(variant):
    model, _ = built(VARIANTS[variant])
    boundaries = torch.tensor([0, 5, 12, 24], dtype=torch.int32)
    packed = logits(model, IDS, boundaries=boundaries, depth=torch.tensor([[*range(5), *range(7)], [*range(12)]]))
    torch.testing.assert_close(packed[0, 5:], logits(model, IDS[:1, 5:])[0])
    torch.testing.assert_close(packed[1], logits(model, IDS[1:])[0])


def test_standard_attention_is_transformers_llama():
    model, arch = built(VARIANTS["standard"])
    llama = LlamaForCausalLM(llama_config(arch, 16))
    llama.load_state_dict({llama_name(name): values for name, values in random_weights(arch).items()})
    torch.testing.assert_close(logits(model, IDS).float(), llama(IDS).logits, rtol=1e-5, atol=2e-5)


def test_a_pair_starts_with_the_same_values_in_the_weights_it_shares():
    standard, memory, other_seed = (
        seeded_weights(small_config(*VARIANTS[name]).model.architecture, seed)
        for name, seed in (("standard", 1), ("ma", 1), ("ma", 2))
    )
    assert all(torch.equal(standard[name], memory[name]) for name in standard if "v_proj" not in name)
    table = memory["model.layers.0.attn.m_proj.weight"]
    assert table.std().item() == pytest.approx(0.02, rel=0.05)
    assert not torch.equal(table, memory["model.layers.1.attn.m_proj.weight"])
    assert not torch.equal(table, other_seed["model.layers.0.attn.m_proj.weight"])
