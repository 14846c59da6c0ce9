import pytest
import torch
from torch import nn

from pretrain.hf.model.keys import config_keys
from pretrain.hf.model.modeling import MemoryAttentionConfig, MemoryAttentionForCausalLM
from pretrain.model.decoder import LanguageModel, meta_model
from pretrain.model.layers import Layers
from pretrain.model.spec.roles import OptimizerGroup
from pretrain.model.weights import declared_weights
from tests.support.small import VARIANTS, roles, seeded_weights, small_config


def architecture(variant):
    return small_config(*VARIANTS[variant]).model.architecture


@pytest.mark.parametrize(
    ("variant", "name", "value"),
    [
        ("lerp_projection", "attn.m_mix", 0.5),
        ("bank_of_values", "attn.m_mix", 1),
        ("ma_attnres", "attn_res", 0),
        ("ma", "attn.m_norm", 1),
    ],
)
def test_initial_values(variant, name, value):
    assert seeded_weights(architecture(variant), 0)[f"model.layers.1.{name}.weight"].unique().tolist() == [value]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_new_model_starts_from_the_declared_constants(variant):
    arch = architecture(variant)
    constants = {name: role.initial_value for name, role in roles(arch).items() if role.initial_value is not None}
    for model in (
        LanguageModel(arch, Layers()),
        MemoryAttentionForCausalLM(MemoryAttentionConfig(**config_keys(arch))),
    ):
        found = {name: p.unique() for name, p in model.state_dict().items()}
        assert {name: values.item() for name, values in found.items() if len(values) == 1} == constants


def test_the_embedding_the_head_and_the_tables_are_told_from_the_blocks_matrices():
    declared = roles(architecture("gate_qk_norm_window"))
    found = {group: set() for group in OptimizerGroup}
    for name, role in declared.items():
        found[role.optimizer_group].add(name.split(".")[-2])
    assert found == {
        OptimizerGroup.INPUT_EMBEDDING: {"embeddings"},
        OptimizerGroup.LM_HEAD: {"lm_head"},
        OptimizerGroup.TABLE: {"m_proj"},
        OptimizerGroup.BLOCK_MATRIX: {"q_proj", "k_proj", "gate", "o_proj", "gate_proj", "up_proj", "down_proj"},
        OptimizerGroup.VECTOR: {"attn_norm", "mlp_norm", "m_norm", "q_norm", "k_norm", "norm"},
    }
    assert {name.split(".")[-2] for name, role in declared.items() if role.is_table} == {"m_proj"}


def test_a_weight_without_a_role_is_refused_by_name():
    model = meta_model(architecture("ma"))
    model.model.layers[1].attn.extra = nn.Linear(2, 2, bias=False)
    with pytest.raises(TypeError, match=r"layers\.1\.attn\.extra\.weight has no role"):
        declared_weights(model)


def test_a_bias_does_not_borrow_the_role_of_its_modules_weight():
    model = meta_model(architecture("ma"))
    model.lm_head.bias = nn.Parameter(torch.zeros(301))
    with pytest.raises(TypeError, match=r"lm_head\.bias has no role"):
        declared_weights(model)
