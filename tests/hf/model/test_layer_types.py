"""Exports whose layers differ in what they cache."""

import itertools

import pytest
import torch
from transformers import DynamicCache

from pretrain.hf.model.recall import RecallCache
from tests.support.models import generated, load, padded_prompts, relative_error
from tests.support.small import ALL_LAYER_TYPES, EXPERTS, LOCAL_GLOBAL, NGRAMS, VARIANTS

IDS = torch.randint(3, 400, (2, 40), generator=torch.Generator().manual_seed(0))
EVERY_TYPE, ONLY_LINEAR = VARIANTS["every_layer_type_ngrams_engram"], ["model.layer_types=[linear_attention]"]


def cached_values(layer):
    return layer.keys.numel() + layer.values.numel()


@pytest.mark.parametrize("recall", [False, True])
@torch.no_grad()
def test_only_the_full_layers_cache_grows(exports, recall):
    model = load(exports(*ALL_LAYER_TYPES), recall=recall)
    short, long = ([cached_values(layer) for layer in model(IDS[:, :n]).cache.layers[:3]] for n in (20, 40))
    assert long == [short[0], short[1], 2 * short[2]]
    assert short[0] == 2 * 4 * 16 * (1 if recall else 2)


@pytest.mark.parametrize("recall", [False, True])
@pytest.mark.parametrize("settings", [LOCAL_GLOBAL, [*LOCAL_GLOBAL, *NGRAMS]])
def test_a_static_cache_takes_local_and_global_layers(exports, settings, recall):
    wanted = generated(load(exports(*settings)), use_cache=False)[1]
    found = generated(load(exports(*settings), recall=recall), cache_implementation="static")[1]
    assert relative_error(found, wanted) < 1e-5


@pytest.mark.parametrize("settings", [EVERY_TYPE, ONLY_LINEAR])
def test_padding_changes_nothing_on_the_left(exports, settings):
    model, prompts = load(exports(*settings)), padded_prompts()
    options = {"max_new_tokens": 14, "min_new_tokens": 14, "num_beams": 2}
    alone = model.generate(prompts["input_ids"][2:, 7:], **options, use_cache=False)
    assert torch.equal(model.generate(**prompts, **options)[2, 7:], alone[0])


@pytest.mark.parametrize("make_cache", [lambda config: DynamicCache(), lambda config: DynamicCache(config=config)])
def test_the_state_and_the_convolution_ignore_padding_anywhere(exports, make_cache):
    model, mask = load(exports(*ONLY_LINEAR)), (torch.arange(40) % 7 > 2).long().expand(2, -1)
    cache, stops = make_cache(model.config), [0, 2, 9, 10, 11, 12, 25, 40]
    parts = [model(IDS[:, a:b], mask[:, :b], cache=cache).logits for a, b in itertools.pairwise(stops)]
    real = mask[0].bool()
    assert relative_error(torch.cat(parts, dim=1)[:, real], model(IDS[:, real]).logits) < 1e-5


def test_packed_samples_are_read_as_if_alone(exports):
    model, positions = load(exports(*EVERY_TYPE)), torch.cat([torch.arange(15), torch.arange(25)])[None]
    packed = model(IDS[:1], position_ids=positions, use_cache=False).logits
    assert relative_error(packed[:, 15:], model(IDS[:1, 15:]).logits) < 1e-5


def test_scaled_rope_passes_over_layers_with_a_base_of_their_own(exports):
    scaling = 'model.rope_scaling={"rope_type":"linear","factor":4}'
    plain, scaled = (
        load(exports(*LOCAL_GLOBAL, *own))(IDS, output_hidden_states=True).hidden_states for own in ([], [scaling])
    )
    assert torch.equal(plain[1], scaled[1]) and not torch.allclose(plain[2], scaled[2])


def test_what_a_state_cannot_do_is_refused_with_the_reason(exports):
    model = load(exports(*ALL_LAYER_TYPES))
    with pytest.raises(ValueError, match="only in a dynamic cache"):
        generated(model, cache_implementation="static")
    with pytest.raises(ValueError, match="only in a dynamic cache"):
        model(IDS, cache=RecallCache(model.config, 64))
    with pytest.raises(ValueError, match="cannot be taken back"):
        model(IDS).cache.layers[1].crop(-1)
    with pytest.raises((ValueError, RuntimeError), match=r"roll|taken back|crop"):
        model.generate(IDS[:1, :5].repeat(1, 3), prompt_lookup_num_tokens=3, max_new_tokens=5)
    model.config._attn_implementation = "paged|sdpa"
    with pytest.raises(ValueError, match="linear attention keeps a state"):
        model(IDS)


def test_experts_follow_autocast(exports):
    model = load(exports(*EXPERTS))
    dtypes = []
    model.model.layers[0].mlp.experts.swiglu = lambda inner, _: dtypes.append(inner.dtype) or inner[:, :8].contiguous()
    with torch.autocast("cpu", torch.bfloat16):
        model(IDS)
    assert dtypes == [torch.bfloat16]


def test_vllm_is_refused_a_model_with_experts(exports):
    model = load(exports(*EXPERTS))
    model.config._attn_implementation = "vllm"
    with pytest.raises(ValueError, match="its own layer in place of this model's experts"):
        type(model.model)(model.config)
