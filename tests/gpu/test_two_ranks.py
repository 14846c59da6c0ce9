"""Training on two ranks. On one GPU they share it and talk through gloo, which NCCL would refuse."""

import pytest

from tests.support.adamw import deviations
from tests.support.gpu import BF16, MUON, NEEDS_GPU
from tests.support.launches import CP2, FULL, SELECTIVE, SEQUENCE, TOUCHED, TP2, Launches, expected

pytestmark = NEEDS_GPU
# One data rank owns nothing of the mix's one number.
LERP = "model.memory_mix=lerp"
CASES = {
    "as_the_presets": [TP2, TOUCHED, BF16, "train.compile=true"],
    "dp2": [LERP],
    "dp2-touched": [LERP, TOUCHED],
    "tp2": [LERP, TP2, TOUCHED],
    "sequence": [LERP, TP2, TOUCHED, SEQUENCE],
    "dp2-muon": [LERP, TOUCHED, *MUON],
    "tp2-muon": [LERP, TP2, TOUCHED, *MUON],
    "full-selective": [LERP, TOUCHED, FULL, SELECTIVE],
    "cp2-masked": [TOUCHED, CP2, "data.mask_documents=true"],
    "cp2-as_the_presets": [CP2, FULL, SELECTIVE, TOUCHED, BF16, "data.mask_documents=true", "train.compile=true"],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    """The presets' path has a launch of its own, so that no other case's failure hides it."""
    cases = {name: (2, {"set": settings, "launch": BF16 in settings}) for name, settings in CASES.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_plain_adamw(results, corpus, name):
    found = deviations(results(name), expected(corpus, CASES[name]))
    assert found["losses"] < (1e-3 if BF16 in CASES[name] else 1e-5)
    assert max(found.values()) < (0.1 if BF16 in CASES[name] else 1e-4), found
