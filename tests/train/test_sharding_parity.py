"""Sharded weights, split sequences and selective recomputation, in fp32 against one plain process."""

import pytest
import torch

from tests.support.adamw import deviations
from tests.support.launches import (
    CP2,
    FULL,
    HYBRID,
    NO_CLIP,
    SELECTIVE,
    SEQUENCE,
    TOUCHED,
    TP2,
    WHOLE,
    Launches,
    expected,
)
from tests.support.parity import EVERY, LATENT, MUON, TOLERANCE, assert_close
from tests.support.small import NGRAMS, VARIANTS

MASKED, RECOMPUTED, COMPILED = "data.mask_documents=true", "train.activation_checkpointing=true", "train.compile=true"
# Engram's convolution reads nine tokens back, which a stretch must hold.
LONG = "data.seq_len=24"
# Four ranks are two nodes.
CASES = {
    "full": (2, [FULL]),
    "full-unclipped": (2, [FULL, NO_CLIP]),
    "full-uneven_shards": (3, [FULL, TOUCHED]),
    "full-one_micro_batch-tied": (2, [FULL, "train.micro_batch_size=4", *VARIANTS["wide_heads_tied"]]),
    "full-recomputed-attnres": (2, [FULL, RECOMPUTED, *VARIANTS["attnres_blocks"]]),
    "full-tp2-sequence-one_kv_head": (4, [FULL, TP2, SEQUENCE, *VARIANTS["one_kv_head"]]),
    "full-muon": (4, [FULL, *MUON]),
    "hybrid": (4, [HYBRID]),
    "hybrid-unclipped": (4, [HYBRID, NO_CLIP]),
    "hybrid-muon": (4, [HYBRID, *MUON]),
    "hybrid-tp2": (4, [HYBRID, TP2]),
    "cp2": (2, [CP2]),
    "cp2-unclipped": (2, [CP2, NO_CLIP]),
    "cp2-masked-window": (2, [CP2, MASKED, *VARIANTS["gate_qk_norm_window"]]),
    "cp2-every_table": (2, [CP2, LONG, *EVERY]),
    "cp2-every_table-masked-recomputed": (2, [CP2, LONG, MASKED, RECOMPUTED, *EVERY]),
    "cp2-latent": (2, [CP2, *LATENT]),
    "cp2-whole_tables": (2, [CP2, WHOLE]),
    "cp4-two_kv_heads-ngrams": (4, ["parallel.context=4", MASKED, *NGRAMS]),
    "cp2-dp2-hybrid-touched": (4, [CP2, HYBRID, TOUCHED]),
    "cp2-tp2-sequence-every_table": (4, [CP2, TP2, SEQUENCE, LONG, MASKED, *EVERY]),
    "units_of_two_blocks-recomputed-attnres": (2, ["model.num_layers=7", RECOMPUTED, *VARIANTS["attnres_blocks"]]),
    "selective": (2, [SELECTIVE]),
    "selective-full-every_table": (2, [SELECTIVE, FULL, *EVERY]),
    "selective-tp2-sequence": (2, [SELECTIVE, TP2, SEQUENCE]),
    "cp2-full-selective-masked-compiled": (2, [CP2, FULL, SELECTIVE, MASKED, COMPILED]),
    "tp2-full-selective-sequence-compiled": (4, [TP2, FULL, SELECTIVE, SEQUENCE, COMPILED]),
}
MISTAKES = {
    "gradients_are_averaged_over_the_ranks": (2, [FULL]),
    "every_copy_of_a_shard_counts_in_the_norm": (4, [HYBRID]),
    "copies_never_add_up_their_gradients": (4, [HYBRID]),
    "every_stretch_starts_at_position_zero": (2, [CP2]),
    "swapped_gradients_stay_where_they_are": (2, [CP2]),
    "ngrams_stop_at_the_cut": (2, [CP2, *NGRAMS]),
    "the_convolution_stops_at_the_cut": (2, [CP2, LONG, *EVERY]),
}
# Each stops in the first layout, and goes on in the second.
MOVES = {
    "hybrid_to_one_rank": ((4, [HYBRID]), (1, [])),
    "hybrid_to_itself": ((4, [HYBRID]), (4, [HYBRID])),
    "full_to_cp2_tp2": ((3, [FULL]), (4, [CP2, TP2])),
    "cp2_to_hybrid": ((2, [CP2]), (4, [HYBRID])),
    "muon_from_tp2_to_hybrid": ((2, [TP2, *MUON]), (4, [HYBRID, *MUON])),
}


def case(ranks, settings, **options):
    launch = "slow" if COMPILED in settings else None
    return ranks, {"set": settings, "ranks_per_node": min(ranks, 2) if ranks != 3 else 3, "launch": launch} | options


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: case(*own) for name, own in CASES.items()}
    cases["tp2-bf16"] = case(2, [TP2, SELECTIVE, COMPILED, "train.precision=bf16", "train.steps=1"])
    cases |= {name: case(*own, mistake=name, save="cop" not in name) for name, own in MISTAKES.items()}
    cases |= {name: case(ranks, [*own, "train.stop_at_step=2"]) for name, ((ranks, own), _) in MOVES.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.fixture(scope="module")
def resumed(results, tmp_path_factory, corpus):
    cases = {name: case(*own, resume_after=2, resume_from=results(name)["folder"]) for name, (_, own) in MOVES.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("compiled")) for name in CASES]
)
def test_a_layout_matches_the_plain_optimizer(results, corpus, name):
    assert_close(deviations(results(name), expected(corpus, CASES[name][1])), muon="muon" in name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cp2-full-selective-masked-compiled", "tp2-bf16"])
def test_compiling_breaks_no_graph(results, name):
    assert results(name)["graph_breaks"] == 0


@pytest.mark.parametrize("name", MISTAKES)
def test_a_known_mistake_breaks_parity(results, corpus, name):
    assert max(deviations(results(name), expected(corpus, MISTAKES[name][1])).values()) > 1000 * TOLERANCE


@pytest.mark.parametrize("name", MOVES)
def test_a_checkpoint_resumes_in_another_layout(results, resumed, corpus, name):
    wanted = expected(corpus, MOVES[name][1][1])
    found = deviations(resumed(name), wanted | {key: wanted[key][2:] for key in ("losses", "norms")})
    assert_close(found, muon="muon" in name)
    if name == "hybrid_to_itself":
        torch.testing.assert_close(resumed(name)["state"], results("hybrid")["state"], rtol=0, atol=0)


def test_a_rank_reads_the_tables_only_for_its_own_stretch(results, corpus):
    """It has half of every sequence, and so about as many tokens as a rank with half of the sequences."""
    assert results("cp2")["tokens_looked_up"] == results("full")["tokens_looked_up"] == 4 * 16


@pytest.mark.parametrize("name", ["full", "hybrid", "cp2", "cp2-dp2-hybrid-touched"])
def test_validation_is_the_same_in_every_layout(results, name):
    for key in ("key_norm", "memory_norm", "table_norms"):
        assert results(name)[key] == pytest.approx(results("selective")[key], rel=1e-4)
