import pytest

from pretrain.model.decoder import meta_model
from pretrain.model.weights import declared_weights
from pretrain.optim.optimizers import param_groups, require_each_weight_once
from pretrain.optim.weights import Weight
from tests.support.small import VARIANTS, small_config


def groups_of(model, config):
    weights = [Weight(w.name, w.tensor, w.role, None) for w in declared_weights(model) if not w.role.is_buffer]
    return param_groups(config.optimizer, weights)


def members(groups):
    return [parameter for group in groups for parameter in group["params"]]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_groups_cover_every_weight_once_with_its_settings(variant):
    config = small_config(*VARIANTS[variant], "optimizer.table_lr_scale=3", "optimizer.weight_decay=0.2")
    model = meta_model(config.model.architecture)
    for name, parameter in model.named_parameters():
        (own,) = [group for group in groups_of(model, config) for member in group["params"] if member is parameter]
        assert own["lr_scale"] == (3 if name.split(".")[-2] in ("m_proj", "m_ngrams", "table") else 1)
        assert own["weight_decay"] == (0.2 if parameter.dim() > 1 and not name.endswith("_conv.weight") else 0)


def test_a_weight_that_is_left_out_or_stepped_twice_is_refused():
    config = small_config()
    model = meta_model(config.model.architecture)
    optimized = members(groups_of(model, config))
    require_each_weight_once(model, optimized)
    with pytest.raises(RuntimeError, match=r"model\.embeddings\.weight is in 0 optimizer groups"):
        require_each_weight_once(model, optimized[1:])
    model.lm_head.weight = model.model.embeddings.weight
    with pytest.raises(RuntimeError, match=r"model\.embeddings\.weight is in 2 optimizer groups"):
        require_each_weight_once(model, members(groups_of(model, config)))
