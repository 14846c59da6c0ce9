"""The plain model in float64, to compare with the equations."""

import torch

from pretrain.model.decoder import LanguageModel
from pretrain.model.layers import Layers
from tests.support.small import random_weights, small_config

IDS = torch.randint(40, (2, 12), generator=torch.Generator().manual_seed(0))


def built(overrides):
    arch = small_config(*overrides).model.architecture
    model = LanguageModel(arch, Layers()).double()
    model.load_state_dict(random_weights(arch))
    return model, arch


def logits(model, ids, recompute=False, **masking):
    return model.model.with_resident_tables(ids, recompute, **masking).hidden @ model.head.weight.T
