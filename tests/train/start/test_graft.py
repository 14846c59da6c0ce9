"""Tables added to a trained model: unchanged at first, and then trained with the backbone frozen or not."""

import pytest
import torch

from pretrain.common.errors import UserError
from pretrain.hf.folder.reader import ModelFolder
from pretrain.train.start.init_from import initial_model
from tests.support.launches import NO_CLIP, SEQUENCE, TOUCHED, TP2, Launches
from tests.support.small import ENGRAM, NGRAMS, small_config

STANDARD, FROZEN = "model.attention=standard", "train.freeze_backbone=true"
GRAFT = ["train.graft=true", "model.value_source=projection", "train.steps=4"]
BARE = [*GRAFT, *NGRAMS, "model.memory_norm=false"]
GATED = [*GRAFT, *NGRAMS, "model.memory_gate=hidden", "model.memory_mix=scale", "optimizer.name=muon"]
# The number of ranks, the trained model and the run.
CASES = {
    "llama": (1, "llama", [STANDARD, "train.steps=1"]),
    "ma": (1, "ma", ["train.steps=1"]),
    "ngrams_on_ma": (1, "ma", ["train.graft=true", *NGRAMS, "model.memory_gate=key"]),
    "engram": (1, "llama", ["train.graft=true", STANDARD, *ENGRAM]),
    "some_layers": (1, "llama", [*GRAFT, "model.memory_layers=[1]"]),
    "gentle": (1, "llama", [*GRAFT, FROZEN, "optimizer.lr=1e-3", "optimizer.eps=1e-15"]),
    "still": (1, "llama", [*GRAFT, FROZEN, "optimizer.lr=1e-12"]),
    "bare": (1, "llama", [*BARE, "train.steps=1", NO_CLIP]),
    "bare_frozen_once": (1, "llama", [*BARE, FROZEN, "train.steps=1", NO_CLIP]),
    "bare_frozen": (1, "llama", [*BARE, FROZEN]),
    "bare_frozen_tp2_dp2": (4, "llama", [*BARE, FROZEN, TP2, TOUCHED]),
    "gated_frozen": (1, "llama", [*GATED, FROZEN]),
    "gated_frozen_tp2_dp2": (4, "llama", [*GATED, FROZEN, TP2, SEQUENCE, "train.activation_checkpointing=true"]),
}


@pytest.fixture(scope="module")
def trained_models(exports):
    return {"llama": exports(STANDARD), "ma": exports(fold=False)}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus, trained_models):
    cases = {
        name: (ranks, {"set": ["model.vocab_size=401", f"train.init_from={trained_models[model]}", *settings]})
        for name, (ranks, model, settings) in CASES.items()
    }
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", list(CASES)[2:])
def test_a_graft_starts_as_the_trained_model_and_its_tables_learn(results, name):
    assert results(name)["losses"][0] == pytest.approx(results(CASES[name][1])["losses"][0], rel=1e-6)
    assert results(name)["table_norms"][-1] > 0


def test_a_normalised_graft_does_not_jump_after_its_first_update(results):
    """The backbone is frozen at a low rate, so the loss can only move by what the memory adds."""
    assert results("gentle")["losses"] == pytest.approx(results("still")["losses"], abs=2e-3)


@pytest.mark.parametrize("name", [name for name in CASES if "frozen" in name])
def test_a_frozen_backbone_stays_as_it_is_and_has_no_moments(results, trained_models, name):
    llama, state = ModelFolder(trained_models["llama"]), results(name)["state"]
    backbone = [key for key in state if llama.has(key.partition("/")[2])]
    assert len(backbone) == 21 and all(
        torch.equal(state[k], llama.tensor(k.removeprefix("weights/"))) for k in backbone
    )


def test_freezing_leaves_the_tables_gradient_as_it_is_and_clips_by_it_alone(results):
    free, frozen = results("bare"), results("bare_frozen_once")
    assert frozen["norms"] == pytest.approx(free["table_norms"], rel=1e-6) and free["norms"] > frozen["norms"]
    moments = {key: values for key, values in frozen["state"].items() if key.startswith("exp_avg/")}
    torch.testing.assert_close(moments, {key: free["state"][key] for key in moments})


@pytest.mark.parametrize("name", ["bare_frozen", "gated_frozen"])
def test_a_frozen_graft_does_not_depend_on_the_layout(results, name):
    alone, split = results(name), results(f"{name}_tp2_dp2")
    assert split["norms"] == pytest.approx(alone["norms"], rel=1e-5)
    assert split["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.graft=true"], "--set model.value_source=projection"),
        ([*GRAFT, "model.memory_mix=lerp"], "changes the values even with a memory of zero"),
        ([*GRAFT, "model.per_layer_size=4"], "cannot be grafted"),
        ([*GRAFT, "model.intermediate_size=48"], "add: --set model.intermediate_size=44$"),
        (GRAFT[1:], "To add tables to it, set train.graft"),
        ([STANDARD, FROZEN], "needs a model with tables"),
        ([*GRAFT, "train.init_from=null"], "needs train.init_from"),
    ],
)
def test_a_graft_that_cannot_work(trained_models, settings, message):
    with pytest.raises(UserError, match=message):
        initial_model(small_config("model.vocab_size=401", f"train.init_from={trained_models['llama']}", *settings))
