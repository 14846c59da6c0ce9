"""Every layout in fp32 against plain AdamW in one process."""

import itertools

import pytest
import torch

from tests.support.adamw import deviations
from tests.support.launches import LAYOUTS, NO_CLIP, ON_DEVICE, SEQUENCE, TOUCHED, TP2, WHOLE, Launches, expected
from tests.support.parity import SMOOTH
from tests.support.small import VARIANTS, small_config

TOLERANCE = 1e-5
# test_table_sets_parity.py has these.
WITH_RIVALS = ("engram", "per_layer", "latent", "every_table")
LINEAR_VARIANTS = ("hybrid", "standard_hybrid_experts", "every_layer_type_ngrams_engram")
# The larger epsilon shrinks the gradients, which must still be clipped.
FOR_LINEAR = [SMOOTH, "optimizer.clip=0.1"]
SEQUENCE_VARIANTS = ("one_kv_head", "standard_gate_qk_norm_window", "attnres_blocks", "memory_in_hidden")


def parity_cases(compiled):
    for (layout, (ranks, settings)), offload in itertools.product(LAYOUTS.items(), (True, False)):
        name = f"{layout}-{'offload' if offload else 'on_device'}{'-compiled' * compiled}"
        yield name, (ranks, [*settings, f"parallel.offload_tables={offload}", f"train.compile={compiled}"])


PARITY = {
    **dict(parity_cases(False)),
    **dict(parity_cases(True)),
    **{f"{layout}-whole_tables": (ranks, [*settings, WHOLE]) for layout, (ranks, settings) in LAYOUTS.items()},
    **{
        f"tp2-{name}": (2, [TP2, *settings, *FOR_LINEAR * (name in LINEAR_VARIANTS)])
        for name, settings in VARIANTS.items()
        if name not in WITH_RIVALS
    },
    "tp2_dp2-whole_tables-on_device": (4, [TP2, WHOLE, ON_DEVICE]),
    "tp2_dp2-hidden": (4, [TP2, *VARIANTS["memory_in_hidden"]]),
    "tp2-hidden-whole_tables": (2, [TP2, WHOLE, *VARIANTS["memory_in_hidden"]]),
    "tp4-two_kv_heads": (4, ["parallel.tensor=4"]),
    "dp4-standard": (4, VARIANTS["standard"]),
    "dp2-masked_documents": (2, ["data.mask_documents=true"]),
    "dp2-recomputed": (2, ["train.activation_checkpointing=true", "train.loss_chunk_tokens=10"]),
    "dp2-table_rate": (2, ["optimizer.table_lr_scale=3"]),
    "dp4-a_rank_with_no_sequence": (4, ["train.global_batch_size=3"]),
    **{f"tp2-sequence-{name}": (2, [TP2, SEQUENCE, *VARIANTS[name]]) for name in SEQUENCE_VARIANTS},
    "tp2_dp2-sequence-recomputed": (4, [TP2, SEQUENCE, "train.activation_checkpointing=true"]),
    "tp4-sequence-one_chunk": (4, ["parallel.tensor=4", SEQUENCE, "data.seq_len=12", "train.micro_batch_size=1"]),
    "tp2-sequence-compiled": (2, [TP2, SEQUENCE, "train.compile=true"]),
    **{f"{layout}-touched": (ranks, [*settings, TOUCHED]) for layout, (ranks, settings) in LAYOUTS.items()},
    "dp2-touched-table_rate": (2, [TOUCHED, "optimizer.table_lr_scale=3", "train.micro_batch_size=4"]),
    "tp2-touched-one_kv_head": (2, [TP2, TOUCHED, *VARIANTS["one_kv_head"], "model.num_layers=5"]),
    "one_rank-attnres-compiled": (1, ["train.compile=true", *VARIANTS["ma_attnres"]]),
}
TABLE_SETTINGS = {"offload": [], "touched": [TOUCHED], "on_device": [ON_DEVICE], "whole_tables": [WHOLE]}
# Clipping divides a constant factor out of the gradient. Without it, Adam's moments keep the gradient's own scale.
UNCLIPPED = {
    f"{layout}-{tables}-unclipped": (ranks, [*settings, *table_settings, NO_CLIP])
    for layout, (ranks, settings) in LAYOUTS.items()
    for tables, table_settings in TABLE_SETTINGS.items()
} | {"tp2_dp2-hidden-unclipped": (4, [TP2, NO_CLIP, *VARIANTS["memory_in_hidden"]])}
STOPPED = {"stopped": [], "stopped_touched": [TOUCHED]}
# By the name of the stopped run that they resume, and their own name.
RESUMED = {("stopped", name): case for name, case in LAYOUTS.items()} | {
    ("stopped", "dp3"): (3, []),
    ("stopped", "dp2_whole"): (2, [WHOLE, ON_DEVICE]),
    ("stopped", "dp2_touched"): (2, [TOUCHED]),
    ("stopped_touched", "tp2_dp2"): (4, [TP2, TOUCHED]),
    ("stopped_touched", "dp3"): (3, [TOUCHED]),
    ("stopped_touched", "one_rank"): (1, [TOUCHED]),
    ("stopped_touched", "dp2_dense"): (2, []),
    ("stopped_touched", "tp2_on_device"): (2, [TP2, ON_DEVICE]),
}
NEW_CONSTANTS = ["optimizer.beta1=0.5", "optimizer.beta2=0.8", "optimizer.eps=1e-3"]
# Compiling costs more than all else in a case, so only one compiled case is in the quick suite.
SLOW = {name for name in PARITY if name.endswith("compiled")} - {"tp2-offload-compiled"}
MISTAKES = {
    "memory_norm_sees_only_local_heads": (2, [TP2]),
    "qk_norms_see_only_local_heads": (2, [TP2, *VARIANTS["gate_qk_norm_window"]]),
    "stream_norms_see_only_local_tokens": (2, [TP2, SEQUENCE]),
    "replicated_kv_head_is_not_summed": (2, [TP2, *VARIANTS["one_kv_head"]]),
    "heads_are_sliced_without_joining_gradients": (2, [TP2, WHOLE]),
    "split_weights_count_as_replicated": (2, [TP2]),
    "tables_are_sharded_over_the_whole_world": (2, [TP2, WHOLE]),
    "the_tables_clip_by_their_own_norm": (1, [WHOLE]),
    "clip_is_left_at_deepspeeds_default": (1, []),
    "every_gradient_is_doubled": (2, [TP2, NO_CLIP]),
    "a_clip_of_zero_means_deepspeeds_default": (1, [NO_CLIP]),
}
# Their shards no longer cover the tensors, so the checkpoint writer would refuse them too.
UNSAVABLE = ("tables_are_sharded_over_the_whole_world", "split_weights_count_as_replicated")


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {
        name: (ranks, {"set": settings, "launch": "slow" if name in SLOW else None})
        for name, (ranks, settings) in (PARITY | UNCLIPPED).items()
    }
    cases |= {
        name: (ranks, {"set": settings, "mistake": name, "save": name not in UNSAVABLE})
        for name, (ranks, settings) in MISTAKES.items()
    }
    cases["doubled_and_clipped"] = (2, {"set": [TP2], "mistake": "every_gradient_is_doubled"})
    cases |= {run: (4, {"set": [TP2, "train.stop_at_step=2", *own]}) for run, own in STOPPED.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.fixture(scope="module")
def resumed(results, tmp_path_factory, corpus):
    changed = {(run, "new_constants"): (1, [*NEW_CONSTANTS, *own]) for run, own in STOPPED.items()}
    cases = {
        f"{run}-{name}": (ranks, {"set": settings, "resume_after": 2, "resume_from": results(run)["folder"]})
        for (run, name), (ranks, settings) in (RESUMED | changed).items()
    }
    return Launches(cases, corpus, tmp_path_factory)


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in names]


@pytest.mark.parametrize("name", marked(PARITY))
def test_a_layout_matches_plain_adamw(results, corpus, name):
    wanted = expected(corpus, PARITY[name][1])
    assert min(wanted["norms"]) > small_config(*PARITY[name][1]).optimizer.clip > 0, "every step must be clipped"
    found = deviations(results(name), wanted)
    assert max(found.values()) < TOLERANCE, found


@pytest.mark.parametrize("name", UNCLIPPED)
def test_a_layout_matches_plain_adamw_without_clipping(results, corpus, name):
    found = deviations(results(name), expected(corpus, UNCLIPPED[name][1]))
    assert max(found.values()) < TOLERANCE, found


def test_a_constant_factor_reaches_the_state_only_without_clipping(results, corpus):
    clipped = deviations(results("doubled_and_clipped"), expected(corpus, []))
    assert max(clipped[kind] for kind in ("losses", "weights", "exp_avg", "exp_avg_sq")) < TOLERANCE, clipped
    unclipped = deviations(results("every_gradient_is_doubled"), expected(corpus, [NO_CLIP]))
    assert min(unclipped["exp_avg"], unclipped["exp_avg_sq"]) > 0.9, unclipped


@pytest.mark.parametrize("name", MISTAKES)
def test_a_known_mistake_breaks_parity(results, corpus, name):
    assert max(deviations(results(name), expected(corpus, MISTAKES[name][1])).values()) > 1000 * TOLERANCE


@pytest.mark.parametrize("name", marked(f"{layout}-offload-compiled" for layout in LAYOUTS))
def test_compiling_breaks_no_graph_and_ignores_the_number_of_rows(results, name):
    result = results(name)
    assert result["graph_breaks"] == 0
    assert result["graphs"] == (5 if "tp2" in name else 4)


@pytest.mark.parametrize(("run", "name"), RESUMED)
def test_a_checkpoint_resumes_in_any_layout(results, resumed, corpus, run, name):
    wanted, result = expected(corpus, []), resumed(f"{run}-{name}")
    found = deviations(result, wanted | {key: wanted[key][2:] for key in ("losses", "norms")})
    assert max(found.values()) < TOLERANCE, found
    if name == "tp2_dp2":
        unbroken = results("tp2_dp2-touched" if STOPPED[run] else "tp2_dp2-offload")
        torch.testing.assert_close(result["state"], unbroken["state"], rtol=0, atol=0)


def test_idle_rows_are_caught_up_before_the_betas_change(resumed, corpus):
    dense, touched = (resumed(f"{run}-new_constants") for run in STOPPED)
    assert max(deviations(touched, dense | {"start": expected(corpus, [])["start"]}).values()) < TOLERANCE


def test_validation_reports_the_size_of_keys_and_memory_in_any_layout(results):
    alone, spread = results("one_rank-offload"), results("tp2_dp2-offload")
    for key in ("key_norm", "memory_norm", "table_norms"):
        assert spread[key] == pytest.approx(alone[key], rel=1e-4)
    assert alone["memory_norm"] == pytest.approx([8**0.5] * 2, rel=0.05)
