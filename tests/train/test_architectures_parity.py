"""Experts, layer patterns and linear attention, in fp32 against one plain process."""

import pytest
import torch

from tests.support.adamw import deviations
from tests.support.launches import CP2, FULL, HYBRID, NO_CLIP, SELECTIVE, SEQUENCE, TP2, WHOLE, Launches, expected
from tests.support.parity import MUON, SMOOTH, TOLERANCE, assert_close
from tests.support.small import ALL_LAYER_TYPES, DEEPSEEK_EXPERTS, EXPERTS, HYBRID_LAYERS, VARIANTS

EP2, MASKED, RECOMPUTED = "parallel.expert=2", "data.mask_documents=true", "train.activation_checkpointing=true"
COMPILED, BF16, SHORT = "train.compile=true", "train.precision=bf16", "train.steps=3"
# Strong enough that a mistake in either shows.
BY_LOSS = [*EXPERTS, "optimizer.balance_loss=0.3", "optimizer.router_z_loss=0.01", SHORT]
BY_BIAS = [*DEEPSEEK_EXPERTS, "optimizer.balance_rate=0.01", SHORT]
SIGMOID_LOSS = [*BY_LOSS, "model.router=sigmoid", "model.router_renormalise=false"]
# Three tokens in a batch, each with one of sixteen experts.
STARVED = [*BY_LOSS, "model.num_experts=16", "model.experts_per_token=1", "model.router_renormalise=false"]
STARVED += ["data.seq_len=3", "train.global_batch_size=1", "validation.tokens=12"]
LINEAR = [*ALL_LAYER_TYPES, MASKED, SHORT, SMOOTH]
EVERYTHING = [*VARIANTS["every_layer_type_ngrams_engram"], *BY_BIAS, MASKED, SMOOTH, "data.seq_len=24"]
CASES = {
    "dp2": (2, BY_LOSS),
    "ep2-unclipped": (2, [EP2, NO_CLIP, *BY_LOSS]),
    "ep2-bias-recomputed": (2, [EP2, RECOMPUTED, *BY_BIAS]),
    "ep2-cp2-selective": (2, [EP2, CP2, SELECTIVE, *SIGMOID_LOSS]),
    "tp2-sequence-bias": (2, [TP2, SEQUENCE, *BY_BIAS]),
    "ep2-dp2-muon": (4, [EP2, *BY_LOSS, *MUON, "train.steps=4"]),
    "ep2-dp2-full": (4, [EP2, FULL, *BY_LOSS]),
    "ep2-dp2-hybrid": (4, [EP2, HYBRID, *BY_BIAS]),
    "ep2-tp2-muon": (4, [EP2, TP2, *BY_LOSS, *MUON, "train.steps=4"]),
    "ep4-ranks_without_tokens": (4, ["parallel.expert=4", *STARVED]),
    "linear-dp2": (2, LINEAR),
    "linear-tp2-sequence-whole_tables": (2, [TP2, SEQUENCE, WHOLE, *LINEAR]),
    "linear-cp4": (4, ["parallel.context=4", *LINEAR]),
    "linear-three_chunks": (
        2,
        [*HYBRID_LAYERS, MASKED, SMOOTH, "data.seq_len=130", "train.steps=1", "train.global_batch_size=2"],
    ),
    "linear-only_attention_has_memory": (2, [*LINEAR, "model.linear_memory=false"]),
    "everything-tp2-cp2-ep2-full": (4, [TP2, CP2, EP2, FULL, SEQUENCE, RECOMPUTED, *EVERYTHING]),
    "ep2-selective-compiled": (2, [EP2, SELECTIVE, COMPILED, *HYBRID_LAYERS, MASKED, SMOOTH, *BY_LOSS]),
}
MISTAKES = {
    "each_rank_balances_its_own_tokens": (2, BY_LOSS),
    "padding_counts_as_load": (2, BY_BIAS),
    "the_router_sees_only_its_ranks_experts": (2, [TP2, *BY_LOSS]),
    "experts_gradients_stay_where_they_are_computed": (2, [EP2, *BY_LOSS]),
    "the_state_crosses_documents": (2, LINEAR),
}
MOVES = {
    "ep2_to_tp2": ((2, [EP2, *BY_LOSS]), (2, [TP2, *BY_LOSS])),
    "bias_from_tp2_to_ep2": ((2, [TP2, *BY_BIAS]), (2, [EP2, *BY_BIAS])),
}
# With every expert chosen, rounding moves no token to another.
IN_BF16 = [*BY_LOSS, "model.experts_per_token=4", NO_CLIP, "train.steps=1", BF16]
BF16_CASES = {"bf16-ep2-linear": [EP2, *HYBRID_LAYERS, SMOOTH, *IN_BF16], "bf16-compiled": [COMPILED, *IN_BF16]}


def case(ranks, settings, **options):
    return ranks, {"set": settings, "ranks_per_node": 2, "launch": COMPILED in settings} | options


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("compiled")) for name in names]


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: case(*own) for name, own in CASES.items()}
    cases |= {name: case(2, settings) for name, settings in BF16_CASES.items()}
    cases |= {name: case(*own, mistake=name) for name, own in MISTAKES.items()}
    cases |= {name: case(ranks, [*own, "train.stop_at_step=2"]) for name, ((ranks, own), _) in MOVES.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.fixture(scope="module")
def resumed(results, tmp_path_factory, corpus):
    cases = {name: case(*own, resume_after=2, resume_from=results(name)["folder"]) for name, (_, own) in MOVES.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", marked(CASES))
def test_a_layout_matches_the_plain_optimizer(results, corpus, name):
    assert_close(deviations(results(name), expected(corpus, CASES[name][1])), muon="muon" in name)


@pytest.mark.parametrize("name", marked(BF16_CASES))
def test_bf16_stays_within_its_rounding(results, corpus, name):
    """As in test_bf16_parity.py, whose bound counts half as many roundings."""
    assert deviations(results(name), expected(corpus, BF16_CASES[name]))["exp_avg"] < 0.02 * 2**0.5
    assert results(name)["graph_breaks"] == 0


@pytest.mark.parametrize("name", MISTAKES)
def test_a_known_mistake_breaks_parity(results, corpus, name):
    assert max(deviations(results(name), expected(corpus, MISTAKES[name][1])).values()) > 1000 * TOLERANCE


@pytest.mark.parametrize("name", MOVES)
def test_a_checkpoint_resumes_in_another_layout(resumed, corpus, name):
    wanted = expected(corpus, MOVES[name][1][1])
    assert_close(deviations(resumed(name), wanted | {key: wanted[key][2:] for key in ("losses", "norms")}), muon=False)


@pytest.mark.parametrize("name", ["dp2", "ep2-tp2-muon", "ep4-ranks_without_tokens"])
def test_the_metrics_have_each_layers_load_over_the_whole_batch(results, corpus, name):
    found, wanted = results(name)["loads"], expected(corpus, CASES[name][1])["busiest"]
    torch.testing.assert_close([step["busiest_expert"] for step in found], wanted, rtol=0, atol=1e-4)
    if "without_tokens" in name:
        assert min(idle for step in found for idle in step["idle_experts"]) >= 13
