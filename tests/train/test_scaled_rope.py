"""Training under `model.rope_scaling` computes what transformers' own Llama does with those parameters."""

import json
import re
import shlex

import pytest
import torch

from pretrain.common.errors import UserError
from pretrain.config.layout import layout_for
from pretrain.data.run_data import RunData
from pretrain.train.start.init_from import initial_model
from tests.support.launches import SEQUENCE, TP2, Launches
from tests.support.llama import SCALINGS
from tests.support.models import load
from tests.support.small import small_config

SCALED = {name: SCALINGS[name] for name in ("linear", "yarn", "llama3")}
SCALED["theta"] = {"rope_type": "default", "rope_theta": 50.0}
LLAMA = ["model.vocab_size=401", "model.attention=standard"]


def scaling(name):
    return f"model.rope_scaling={json.dumps(SCALED[name])}"


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus, exports):
    settings = [*LLAMA, f"train.init_from={exports(LLAMA[1])}", "train.steps=1", TP2, SEQUENCE]
    cases = {name: (2, {"set": [*settings, scaling(name)], "save": False}) for name in SCALED}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", SCALED)
def test_the_first_loss_is_llamas(results, exports, corpus, name):
    config = small_config(f"data.path={corpus}")
    batch = RunData(config).train.batch(0, 7, layout_for(config, 1), 0)
    ids, targets = (torch.from_numpy(own).flatten(0, 1) for own in (batch.input_ids, batch.targets))

    def loss(**options):
        logits = load(exports(LLAMA[1]), **options)(ids).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).item()

    assert results(name)["losses"][0] == pytest.approx(
        loss(rope_parameters={"rope_theta": 1e4} | SCALED[name]), rel=1e-6
    )
    assert results(name)["losses"][0] != pytest.approx(loss(), rel=1e-5)


def test_a_model_with_scaled_rope_names_the_setting_that_matches_it(exports):
    folder = exports(LLAMA[1], scaling("llama3"))
    with pytest.raises(UserError, match="rope_scaling") as refusal:
        initial_model(small_config(*LLAMA, f"train.init_from={folder}"))
    config = small_config(*LLAMA, f"train.init_from={folder}", shlex.split(str(refusal.value))[-1])
    assert initial_model(config) and config.model.scaled_rope == load(folder).config.rope_parameters


def test_another_type_replaces_the_inherited_keys():
    assert small_config(scaling("yarn"), scaling("linear")).model.scaled_rope == {"rope_theta": 1e4} | SCALED["linear"]
    assert small_config(scaling("yarn"), "model.rope_scaling.factor=8").model.scaled_rope["factor"] == 8


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rope_type": "yarn", "factor": 2}, "needs original_max_position_embeddings"),
        ({"rope_type": "linear", "factor": 2, "beta_fast": 8}, "beta_fast has no effect"),
        ({"type": "linear", "factor": 2}, "Did you mean model.rope_scaling.rope_type?"),
        (SCALINGS["dynamic"], "'linear', 'yarn' or 'llama3'"),
        (SCALED["llama3"] | {"high_freq_factor": 0.5}, "must be above low_freq_factor"),
    ],
)
def test_bad_scaling(given, message):
    with pytest.raises(UserError, match=re.escape(message)):
        small_config(f"model.rope_scaling={json.dumps(given)}")
