"""A plugin's parts give the reference's result in every layout, and after resuming in another."""

import pytest

from tests.support.adamw import deviations
from tests.support.launches import TP2, Launches, expected
from tests.support.parity import assert_close

OWN = ["plugins=tests.support.twins_plugin", "model.memory_mix=own_scale", "optimizer.schedule=own_cosine"]
RATE = "optimizer.matrix_lr_scale=1.5"
OWN_ADAMW, OWN_MUON = ([*OWN, RATE, f"optimizer.name=own_{name}"] for name in ("adamw", "muon"))
ADAMW = ["model.memory_mix=scale", RATE]
MUON = ["model.memory_mix=scale", "optimizer.name=muon", "optimizer.muon_lr=0.015"]
CASES = {
    "built_in_adamw": [TP2, *ADAMW],
    "adamw": [TP2, *OWN_ADAMW],
    "muon": [TP2, *OWN_MUON],
    "muon_with_one_kv_head": [TP2, *OWN_MUON, "model.num_kv_heads=1"],
    "stopped": [TP2, *OWN_ADAMW, "train.stop_at_step=2"],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    return Launches({name: (4, {"set": settings}) for name, settings in CASES.items()}, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", ["built_in_adamw", "adamw"])
def test_an_elementwise_optimizer_at_tp2_dp2(results, corpus, name):
    assert_close(deviations(results(name), expected(corpus, ADAMW)), muon=False)
    assert deviations(results(name), expected(corpus, ADAMW[:1]))["weights"] > 0.1, "the rate's scale has an effect"


@pytest.mark.parametrize(("name", "shape"), [("muon", []), ("muon_with_one_kv_head", ["model.num_kv_heads=1"])])
def test_an_optimizer_of_whole_matrices_at_tp2_dp2(results, corpus, name, shape):
    found = results(name)
    wanted = expected(corpus, [*MUON, *shape])
    assert_close(deviations(found | {"state": {key: found["state"][key] for key in wanted["state"]}}, wanted))


def test_its_moments_and_count_resume_in_another_layout(results, corpus, tmp_path_factory):
    case = {"set": OWN_ADAMW, "resume_after": 2, "resume_from": results("stopped")["folder"]}
    resumed, wanted = Launches({"dp2": (2, case)}, corpus, tmp_path_factory)("dp2"), expected(corpus, ADAMW)
    assert_close(deviations(resumed, wanted | {key: wanted[key][2:] for key in ("losses", "norms")}), muon=False)
