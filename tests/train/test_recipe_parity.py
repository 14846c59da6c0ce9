"""Muon, z-loss, the groups' own settings and the shape options, in every layout, against torch's optimizers."""

import pytest
import torch

from tests.support.adamw import deviations
from tests.support.launches import LAYOUTS, NO_CLIP, ON_DEVICE, SEQUENCE, TOUCHED, TP2, WHOLE, Launches, expected
from tests.support.parity import MUON, RECIPE, TOLERANCE, assert_close
from tests.support.small import VARIANTS

SHAPED = [*MUON, *VARIANTS["wide_heads_tied"]]
CASES = {
    **{f"{layout}-muon": (ranks, [*settings, *SHAPED, TOUCHED]) for layout, (ranks, settings) in LAYOUTS.items()},
    "dp2-adamw-dense": (2, [*RECIPE, NO_CLIP]),
    "tp2-adamw-on_device": (2, [TP2, *RECIPE, ON_DEVICE, WHOLE]),
    "tp2-muon-unclipped": (2, [TP2, SEQUENCE, *MUON, NO_CLIP, *VARIANTS["standard"]]),
    "tp2_dp2-muon-one_kv_head": (4, [TP2, *MUON, *VARIANTS["one_kv_head"], *VARIANTS["standard"]]),
    "tp4-muon": (4, ["parallel.tensor=4", *MUON]),
}
MISTAKES = {
    "muon_orthogonalises_each_shard_alone": (2, [TP2, *MUON]),
    "a_kv_heads_copy_gets_no_muon_update": (2, [TP2, *MUON, *VARIANTS["one_kv_head"], *VARIANTS["standard"]]),
}
RESUMED = {"one_rank": (1, []), "dp2": (2, []), "tp2_dp2": (4, [TP2, TOUCHED])}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: (ranks, {"set": settings}) for name, (ranks, settings) in CASES.items()}
    cases |= {name: (ranks, {"set": settings, "mistake": name}) for name, (ranks, settings) in MISTAKES.items()}
    cases["bf16"] = (4, {"set": [TP2, *SHAPED, "train.precision=bf16"]})
    cases["stopped"] = (4, {"set": [TP2, TOUCHED, *SHAPED, "train.stop_at_step=2"]})
    return Launches(cases, corpus, tmp_path_factory)


@pytest.fixture(scope="module")
def resumed(results, tmp_path_factory, corpus):
    source = {"resume_after": 2, "resume_from": results("stopped")["folder"]}
    cases = {name: (ranks, {"set": [*SHAPED, *settings], **source}) for name, (ranks, settings) in RESUMED.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", CASES)
def test_a_layout_matches_torchs_optimizers(results, corpus, name):
    assert_close(deviations(results(name), expected(corpus, CASES[name][1])), muon="muon" in name)


def test_muon_in_bf16_follows_the_same_losses(results, corpus):
    assert deviations(results("bf16"), expected(corpus, SHAPED))["losses"] < 2**-8


@pytest.mark.parametrize("name", MISTAKES)
def test_a_known_mistake_breaks_parity(results, corpus, name):
    assert max(deviations(results(name), expected(corpus, MISTAKES[name][1])).values()) > 1000 * TOLERANCE


@pytest.mark.parametrize("name", RESUMED)
def test_a_muon_run_resumes_in_any_layout(results, resumed, corpus, name):
    wanted = expected(corpus, SHAPED)
    assert_close(deviations(resumed(name), wanted | {key: wanted[key][2:] for key in ("losses", "norms")}))
    if name == "tp2_dp2":
        torch.testing.assert_close(resumed(name)["state"], results("tp2_dp2-muon")["state"], rtol=0, atol=0)
