"""What the parts say of themselves agrees with their modules, and each layer has its own mask and rotation."""

import dataclasses
from collections import Counter

import pytest
import torch

from pretrain.config.plugins import use_plugins_of
from pretrain.model.context import training_contexts
from pretrain.model.decoder import meta_model
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.attention import AttentionSpec
from pretrain.model.spec.part import Cache, Part, Rope
from pretrain.model.weights import declared_weights
from tests.support import reference
from tests.support.layer_plugins import AWKWARD, EXAMPLES
from tests.support.small import LLAMAS, VARIANTS, small_config

MODELS = VARIANTS | {"example layers": EXAMPLES, "awkward layers": AWKWARD}


def architecture(name):
    use_plugins_of(config := small_config(*MODELS[name]))
    return config.model.architecture


@pytest.mark.parametrize("name", MODELS)
def test_a_block_has_the_weights_that_its_parts_list(name):
    arch = architecture(name)
    for spec, block in zip(arch.blocks, meta_model(arch).model.blocks, strict=True):
        built = [(tuple(w.tensor.shape), w.role) for w in declared_weights(block) if not w.role.is_table]
        assert Counter(built) == Counter((weight.shape, weight.role) for weight in spec.weights)


def test_only_a_plain_standard_model_is_a_llama():
    assert tuple(name for name in MODELS if architecture(name).is_llama) == LLAMAS


def test_a_part_is_refused_wherever_it_has_not_said_that_it_works():
    @dataclasses.dataclass(frozen=True)
    class NewSpec(Part):
        reach = 1

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class NewAttention(AttentionSpec):
        pass

    assert NewSpec().why_not_tensor_size(2) == "cannot split New"
    assert NewSpec().why_not_cache(Cache.PAGED)
    assert NewSpec().why_not_grafted(None)
    assert not NewSpec().is_llamas
    assert not NewAttention(**vars(architecture("standard").blocks[0].mixer)).is_llamas


def test_each_layer_has_its_own_mask_and_rotation():
    block, embedded = architecture("standard").blocks[0], torch.zeros(1, 6, 32, dtype=torch.float64)
    local = dataclasses.replace(block, mixer=dataclasses.replace(block.mixer, window=2, rope=Rope(8, 50.0)))
    first, second, third = training_contexts([local, block, local], embedded)
    assert torch.equal(first.attention.mask.dense, reference.allowed_pairs(6, 2, [0] * 6))
    assert second.attention.mask.dense is None
    for context, theta in ((first, 50.0), (second, 10_000.0)):
        torch.testing.assert_close(context.rotation.sin[0, 1, 0, 1], torch.tensor(theta**-0.25).double().sin())
    assert first.rotation is third.rotation


def test_the_order_of_chosen_layers_means_nothing():
    fields = vars(architecture("ma"))
    assert Architecture(**fields | {"memory_layers": [1, 0]}) == Architecture(**fields | {"memory_layers": [0, 1]})
