"""N-grams, the rivals and tables on the host, in several layouts, against plain AdamW and Muon in one process."""

import pytest
import torch

from tests.support.adamw import deviations
from tests.support.launches import LAYOUTS, NO_CLIP, ON_DEVICE, SEQUENCE, TOUCHED, TP2, WHOLE, Launches, expected
from tests.support.parity import EVERY, LATENT, MUON, MUON_WEIGHTS_TOLERANCE, TOLERANCE
from tests.support.small import NGRAMS, VARIANTS

HOST, MASKED = "parallel.table_weights=host", "data.mask_documents=true"
ROWWISE = [
    "optimizer.table_optimizer=rowwise",
    "optimizer.table_weight_decay=0.5",
    "optimizer.table_lr_scale=2",
    *EVERY,
]
SHARED = VARIANTS["ngrams_shared_key_gate_window"]
CASES = {
    **{f"{layout}-host": (ranks, [*settings, HOST, *EVERY, MASKED]) for layout, (ranks, settings) in LAYOUTS.items()},
    "dp2-host-plain_ma": (2, [HOST]),
    "dp2-device-touched": (2, ["parallel.table_weights=device", TOUCHED, *EVERY, MASKED]),
    "tp2-whole_tables": (2, [TP2, WHOLE, ON_DEVICE, *EVERY, MASKED]),
    "tp2_dp2-sequence-unclipped": (4, [TP2, SEQUENCE, HOST, NO_CLIP, *EVERY]),
    "tp2_dp2-shared-recomputed": (4, [TP2, HOST, *SHARED, "train.activation_checkpointing=true"]),
    "tp4-hidden_gate": (4, ["parallel.tensor=4", HOST, *VARIANTS["ngrams_in_one_layer_hidden_gate"]]),
    "tp2-ngrams_in_hidden": (2, [TP2, SEQUENCE, HOST, *NGRAMS, *VARIANTS["memory_in_hidden"]]),
    "dp2-more_rows_than_reads": (2, [HOST, "model.ngram_orders=[2]", "model.ngram_rows=5003"]),
    "tp2_dp2-latent-sequence": (4, [TP2, SEQUENCE, *LATENT]),
    "tp2_dp2-muon": (4, [TP2, SEQUENCE, HOST, *MUON, *EVERY]),
    **{f"{name}-rowwise": (LAYOUTS[name][0], [*LAYOUTS[name][1], *ROWWISE]) for name in ("one_rank", "dp2", "tp2_dp2")},
    "tp2-latent-muon": (2, [TP2, *MUON, *LATENT]),
}
COMPILED = {
    "one_rank-compiled": (1, ["train.compile=true", HOST, *EVERY, MASKED]),
    "tp2-latent-compiled": (2, [TP2, "train.compile=true", *LATENT]),
    "tp2-compiled": (2, [TP2, "train.compile=true", HOST, *VARIANTS["ngrams_in_one_layer_hidden_gate"]]),
}
RESUMED = {"one_rank": (1, [HOST]), "dp2_dense": (2, []), "tp2_dp2": (4, [TP2, HOST])}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: (ranks, {"set": settings}) for name, (ranks, settings) in CASES.items()}
    cases |= {name: (ranks, {"set": settings, "launch": "slow"}) for name, (ranks, settings) in COMPILED.items()}
    cases["stopped"] = (4, {"set": [*CASES["tp2_dp2-host"][1], "train.stop_at_step=2"], "block": 100})
    cases["leaking"] = (1, {"set": CASES["one_rank-host"][1], "mistake": "ngrams_cross_documents"})
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in COMPILED)])
def test_it_matches_the_reference(results, corpus, name):
    found = deviations(results(name), expected(corpus, (CASES | COMPILED)[name][1]))
    assert found.pop("weights") < (MUON_WEIGHTS_TOLERANCE if "muon" in name else TOLERANCE)
    assert max(found.values()) < TOLERANCE, found
    assert results(name)["graph_breaks"] == 0


def test_an_ngram_that_crosses_a_masked_boundary_would_show(results, corpus):
    assert max(deviations(results("leaking"), expected(corpus, [*EVERY, MASKED])).values()) > 1000 * TOLERANCE


@pytest.mark.parametrize("name", RESUMED)
def test_a_checkpoint_in_many_blocks_resumes_in_any_layout(results, tmp_path_factory, corpus, name):
    ranks, settings = RESUMED[name]
    case = {"set": [*settings, *EVERY, MASKED], "resume_after": 2, "resume_from": results("stopped")["folder"]}
    result = Launches({name: (ranks, case | {"block": 300})}, corpus, tmp_path_factory)(name)
    wanted = expected(corpus, [*EVERY, MASKED])
    found = deviations(result, wanted | {key: wanted[key][2:] for key in ("losses", "norms")})
    assert max(found.values()) < TOLERANCE, found
    if name == "tp2_dp2":
        torch.testing.assert_close(result["state"], results("tp2_dp2-host")["state"], rtol=0, atol=0)
