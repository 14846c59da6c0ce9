import pytest
import torch

from pretrain.common.errors import UserError
from pretrain.train.start.init_from import initial_model
from tests.support.models import random_export
from tests.support.small import small_config

TIED = "model.tie_embeddings=true"


def start_from(folder, *settings):
    return initial_model(small_config("model.vocab_size=401", f"train.init_from={folder}", *settings))


def test_a_tied_model_starts_a_tied_or_an_untied_run(tmp_path, prepared):
    folder = random_export(tmp_path, prepared, TIED, fold=False)[0]
    assert start_from(folder, TIED).arch.tie_embeddings
    untied = start_from(folder)
    assert torch.equal(untied.tensor("lm_head.weight"), untied.tensor("model.embeddings.weight"))


@pytest.mark.parametrize(
    ("model", "run"),
    [
        ([], [TIED]),
        (["model.head_dim=12"], []),
        (["model.hidden_size=64", "model.head_dim=8"], []),
        (["model.hidden_size=64"], []),
        ([], ["model.head_dim=12"]),
    ],
)
def test_the_suggested_settings_make_the_shapes_match(tmp_path, prepared, model, run):
    folder = random_export(tmp_path, prepared, *model, fold=False)[0]
    with pytest.raises(UserError, match="different architecture") as refusal:
        start_from(folder, *run)
    assert start_from(folder, *run, *str(refusal.value).split(" --set ")[1:])
