import json

import pytest

from pretrain.config.load import load_config, presets
from pretrain.model.decoder import meta_model
from pretrain.report import paper

COUNTS = {
    "1024_mha_10B": (373_867_520, 1_135_135_232),
    "1024_gqa_10B": (348_701_696, 729_336_320),
    "1024_mqa_10B": (336_118_784, 526_436_864),
    "1024_gated_10B": (399_033_344, 1_160_301_056),
    "2048_20B": (1_364_297_728, 2_836_499_968),
}
ABLATION_MILLIONS = {"lerp_projection": 532, "projection_plus_memory": 532, "std_attnres": 336} | dict.fromkeys(
    ["memory_only", "no_memory_norm", "rotated_key", "ma_attnres"]
    + [f"memory_in_{target}" for target in ("hidden", "query", "key", "output")],
    526,
)


def built(name):
    return sum(weight.numel() for weight in meta_model(load_config(name).model.architecture).parameters())


@pytest.mark.parametrize("name", presets())
def test_plan_counts_what_is_built(cli, name):
    assert json.loads(cli("plan", "--config", name, "--json").ok().out)["parameters"]["total"] == built(name)


@pytest.mark.parametrize("pair", COUNTS)
def test_the_papers_pairs(pair):
    assert (built(f"std_{pair}"), built(f"ma_{pair}")) == COUNTS[pair]
    standard, memory = load_config(f"std_{pair}"), load_config(f"ma_{pair}")
    shared = {"seed", "data", "train", "optimizer", "parallel"}
    assert standard.model_dump(include=shared) == memory.model_dump(include=shared)
    assert memory.parallel.tensor == (2 if pair == "2048_20B" else 1)


@pytest.mark.parametrize("name", ABLATION_MILLIONS)
def test_ablations_have_the_papers_counts(name):
    assert built(name) // 10**6 == ABLATION_MILLIONS[name]


def test_only_the_papers_own_runs_get_its_figures():
    assert [paper.matching_preset(load_config(name, ["seed=1"])) for name in paper.REPORTED] == list(paper.REPORTED)
    assert paper.matching_preset(load_config("ma_2048_20B", ["train.steps=10"])) is None
