"""Settings of layer patterns and experts that cannot work."""

import re

import pytest

from pretrain.checkpoint.model_code import model_code
from pretrain.common.errors import UserError
from pretrain.config.effects import recipe_settings
from pretrain.config.layout import layout_for
from tests.support.small import DEEPSEEK_EXPERTS, EXPERTS, HYBRID_LAYERS, LOCAL_GLOBAL, NGRAMS, small_config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.layer_types=[sliding_attention]"], "sliding_attention needs window"),
        (["model.layer_types=[full_attention]", "model.window=5"], "window has no effect without sliding_attention"),
        (["model.layer_types=[linear]"], "'linear_attention'"),
        (["model.layer_types=[full_attention,full_attention,linear_attention]"], "more entries than the 2 layers"),
        (["model.linear_head_dim=8"], "no effect without linear_attention"),
        ([*HYBRID_LAYERS, "model.linear_key_heads=3"], "must divide linear_value_heads 4"),
        ([*HYBRID_LAYERS, "model.memory_target=query"], "Set linear_memory to false"),
        ([*HYBRID_LAYERS, *NGRAMS, "model.ngram_shared=true"], "values of one shape"),
        (["model.layer_types=[linear_attention]", "model.linear_memory=false"], "needs a layer with a table"),
        ([*HYBRID_LAYERS, "parallel.tensor=4"], "2 key heads. Set it to 1 or 2"),
        (["model.num_experts=4"], "needs experts_per_token and expert_size"),
        (["model.shared_experts=1"], "no effect without num_experts"),
        ([*EXPERTS, "model.experts_per_token=5"], "at most num_experts"),
        ([*EXPERTS, "model.experts_per_token=1"], "the router would learn nothing"),
        ([*EXPERTS, "model.expert_size=12"], "multiple of 8"),
        ([*EXPERTS, "model.num_experts=1024"], "1023"),
        ([*EXPERTS, "model.dense_layers=2"], "leaves none"),
        ([*EXPERTS, "train.precision=fp8"], "Set it to bf16"),
        (["parallel.expert=2"], "needs a model with experts"),
        ([*EXPERTS, "parallel.expert=3"], "Set it to 1, 2 or 4"),
        ([*EXPERTS, "parallel.expert=4", "parallel.tensor=2"], "Set it to 1 or 2"),
    ],
)
def test_it_is_refused_with_the_cure(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        layout_for(small_config(*settings), 8)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([], ["model.layer_types=[full_attention]"]),
        (["model.window=5"], ["model.window=5", 'model.layer_types=["sliding_attention"]']),
        (LOCAL_GLOBAL, [*LOCAL_GLOBAL, "model.layer_types=[sliding_attention, full_attention, sliding_attention]"]),
    ],
)
def test_two_spellings_of_a_pattern_are_one_model(one, other):
    first, second = (small_config("model.num_layers=3", *own).model.architecture for own in (one, other))
    assert first == second


def test_only_the_balance_that_is_used_belongs_to_the_recipe():
    def keys(*settings):
        return {key for key in recipe_settings(small_config(*settings)) if "balance" in key or "router" in key}

    assert keys() == set()
    assert keys(*EXPERTS) == {"optimizer.balance_loss", "optimizer.router_z_loss"}
    assert keys(*DEEPSEEK_EXPERTS) == {"optimizer.balance_rate", "optimizer.router_z_loss"}


def test_the_codes_identity_gives_linear_layers_no_memory_that_they_lack():
    settings = [*HYBRID_LAYERS, "model.memory_gate=hidden"]
    by_layer, by_switch = (
        model_code(small_config(*settings, own).model.architecture)
        for own in ("model.memory_layers=[1]", "model.linear_memory=false")
    )
    assert by_layer == by_switch
