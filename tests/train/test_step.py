"""Every layout against plain AdamW in one process, and what a step sends and allocates."""

import functools
import itertools

import pytest
import torch

from tests.support.adamw import deviations, plain_run
from tests.support.cases import run_cases
from tests.support.small import VARIANTS, write_random_corpus

TOLERANCE = 1e-5
TP2, WHOLE, ON_DEVICE = "parallel.tensor=2", "parallel.table_exchange=whole", "parallel.offload_tables=false"
LAYOUTS = {"one_rank": (1, []), "dp2": (2, []), "tp2": (2, [TP2]), "tp2_dp2": (4, [TP2])}


def parity_cases(compiled):
    for (layout, (ranks, settings)), offload in itertools.product(LAYOUTS.items(), (True, False)):
        name = f"{layout}-{'offload' if offload else 'on_device'}{'-compiled' * compiled}"
        yield name, (ranks, [*settings, f"parallel.offload_tables={offload}", f"train.compile={compiled}"])


PARITY = {
    **dict(parity_cases(False)),
    **dict(parity_cases(True)),
    **{f"{layout}-whole_tables": (ranks, [*settings, WHOLE]) for layout, (ranks, settings) in LAYOUTS.items()},
    **{f"tp2-{name}": (2, [TP2, *settings]) for name, settings in VARIANTS.items()},
    "tp2_dp2-whole_tables-on_device": (4, [TP2, WHOLE, ON_DEVICE]),
    "tp2_dp2-hidden": (4, [TP2, *VARIANTS["memory_in_hidden"]]),
    "tp2-hidden-whole_tables": (2, [TP2, WHOLE, *VARIANTS["memory_in_hidden"]]),
    "tp4-two_kv_heads": (4, ["parallel.tensor=4"]),
    "dp4-standard": (4, VARIANTS["standard"]),
    "dp2-masked_documents": (2, ["data.mask_documents=true"]),
    "dp2-recomputed": (2, ["train.activation_checkpointing=true", "train.loss_chunk_tokens=10"]),
    "dp2-table_rate": (2, ["optimizer.table_lr_scale=3"]),
    "dp4-a_rank_with_no_sequence": (4, ["train.global_batch_size=3"]),
    "one_rank-attnres-compiled": (1, ["train.compile=true", *VARIANTS["ma_attnres"]]),
}
# Compiling costs more than all else in a case, so only one compiled case is in the quick suite.
SLOW = {name for name in PARITY if name.endswith("compiled")} - {"tp2-offload-compiled"}
MISTAKES = {
    "memory_norm_sees_only_local_heads": (2, [TP2]),
    "qk_norms_see_only_local_heads": (2, [TP2, *VARIANTS["gate_qk_norm_window"]]),
    "replicated_kv_head_is_not_summed": (2, [TP2, *VARIANTS["one_kv_head"]]),
    "heads_are_sliced_without_joining_gradients": (2, [TP2, WHOLE]),
    "split_weights_count_as_replicated": (2, [TP2]),
    "tables_are_sharded_over_the_whole_world": (2, [TP2, WHOLE]),
    "each_engine_clips_alone": (1, [WHOLE]),
    "clip_is_left_at_deepspeeds_default": (1, []),
}
# Their shards no longer cover the tensors, so the checkpoint writer would refuse them too.
UNSAVABLE = ("tables_are_sharded_over_the_whole_world", "split_weights_count_as_replicated")
# One rank reads about a tenth of this vocabulary in a step.
WIDE = ["model.vocab_size=2000", "model.num_layers=4", "data.seq_len=64", "train.global_batch_size=28", "train.steps=2"]
WATCHED = {
    f"{exchange}-{size}": (4, [*WIDE, f"parallel.table_exchange={exchange}", f"train.micro_batch_size={size}"])
    for exchange in ("rows", "whole")
    for size in (1, 7)
}
BF16 = ["train.precision=bf16"]


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    wide_corpus = write_random_corpus(tmp_path_factory.mktemp("wide"), vocab_size=2000, shuffled=False)
    cases = {name: (ranks, {"set": settings}) for name, (ranks, settings) in PARITY.items()}
    cases |= {
        name: (ranks, {"set": settings, "mistake": name, "save": name not in UNSAVABLE})
        for name, (ranks, settings) in MISTAKES.items()
    }
    cases |= {
        name: (r, {"set": [*settings, f"data.path={wide_corpus}"], "watch": True})
        for name, (r, settings) in WATCHED.items()
    }
    cases["bf16"] = (4, {"set": [TP2, *BF16], "watch": True})
    cases["small_buckets"] = (2, {"set": [], "watch": True, "reduce_bucket": 2000})
    cases["stopped"] = (4, {"set": [TP2, "train.stop_at_step=2"]})
    for name, (ranks, settings) in (LAYOUTS | {"dp3": (3, []), "dp2_whole": (2, [WHOLE, ON_DEVICE])}).items():
        cases[f"resumed-{name}"] = (ranks, {"set": settings, "resume_after": 2})

    @functools.cache
    def launch(ranks, slow):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        stopped = str(folder / "stopped") if ranks == 4 or slow else result("stopped")["folder"]
        own = {name: case for name, (count, case) in cases.items() if (count, name in SLOW) == (ranks, slow)}
        own = {n: c | {"set": [f"data.path={corpus}", *c["set"]], "resume_from": stopped} for n, c in own.items()}
        try:
            return run_cases(ranks, own, folder)
        except AssertionError as error:
            return error  # kept, so that the other tests of this launch fail without repeating it

    def result(name):
        if isinstance(launched := launch(cases[name][0], name in SLOW), AssertionError):
            pytest.fail(f"the launch failed: {launched}", pytrace=False)
        return launched[name]

    return result


def expected(corpus, settings):
    ignored = ("parallel.", "train.compile", "train.precision")
    return plain_run(f"data.path={corpus}", *(setting for setting in settings if not setting.startswith(ignored)))


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in names]


@pytest.mark.parametrize("name", marked(PARITY))
def test_a_layout_matches_plain_adamw(results, corpus, name):
    wanted = expected(corpus, PARITY[name][1])
    assert min(wanted["norms"]) > 0.5, "every step must be clipped"
    found = deviations(results(name), wanted)
    assert max(found.values()) < TOLERANCE, found


@pytest.mark.parametrize("name", MISTAKES)
def test_a_known_mistake_breaks_parity(results, corpus, name):
    assert max(deviations(results(name), expected(corpus, MISTAKES[name][1])).values()) > 1000 * TOLERANCE


def test_bf16_follows_within_its_rounding(results, corpus):
    found = deviations(results("bf16"), expected(corpus, []))
    assert found["losses"] < 1e-3
    assert max(found.values()) < 0.1, found


@pytest.mark.parametrize("name", marked(f"{layout}-offload-compiled" for layout in LAYOUTS))
def test_compiling_breaks_no_graph_and_ignores_the_number_of_rows(results, name):
    result = results(name)
    assert result["graph_breaks"] == 0
    assert result["graphs"] == (5 if "tp2" in name else 4)


@pytest.mark.parametrize("name", [*LAYOUTS, "dp3", "dp2_whole"])
def test_a_checkpoint_resumes_in_any_layout(results, corpus, name):
    wanted, result = expected(corpus, []), results(f"resumed-{name}")
    found = deviations(result, wanted | {key: wanted[key][2:] for key in ("losses", "norms")})
    assert max(found.values()) < TOLERANCE, found
    if name == "tp2_dp2":
        torch.testing.assert_close(result["state"], results("tp2_dp2-offload")["state"], rtol=0, atol=0)


@pytest.mark.parametrize("exchange", ["rows", "whole"])
def test_collectives_do_not_grow_with_accumulation(results, exchange):
    seven_passes, one_pass = results(f"{exchange}-1"), results(f"{exchange}-7")
    assert seven_passes["calls"] == one_pass["calls"]
    assert seven_passes["calls"]["rows"] > 0
    assert seven_passes["table_bytes"] == one_pass["table_bytes"]


def test_no_micro_batch_allocates_a_table_gradient(results):
    def table_sized(name, phase):
        return sum(
            n for (place, _, shape), n in results(name)["shapes"].items() if place == phase and shape == (2000, 16)
        )

    assert table_sized("whole-1", "rows") > 0
    assert table_sized("whole-1", "backbone") == table_sized("rows-1", "backbone") == table_sized("rows-1", "rows") == 0


def test_a_tenth_of_the_rows_costs_under_a_quarter_of_whole_tables(results):
    rows, whole = results("rows-7"), results("whole-7")
    assert 0.09 < rows["distinct_ids"] / 2000 < 0.125
    assert 0 < sum(rows["table_bytes"]) < 0.25 * sum(whole["table_bytes"])


def test_the_frequent_low_ids_do_not_load_one_rank(results):
    sent = results("rows-7")["table_bytes"]
    assert max(sent) < 1.25 * min(sent)


def test_validation_reports_the_size_of_keys_and_memory_in_any_layout(results):
    alone, spread = results("one_rank-offload"), results("tp2_dp2-offload")
    for key in ("key_norm", "memory_norm", "table_norms"):
        assert spread[key] == pytest.approx(alone[key], rel=1e-4)
    assert alone["memory_norm"] == pytest.approx([8**0.5] * 2, rel=0.05)


def test_backbone_gradients_travel_during_the_last_backward_pass(results):
    assert sum(count for name, count in results("small_buckets")["in_backward"].items() if "reduce" in name) > 5
    assert results("small_buckets")["losses"] == pytest.approx(results("dp2-offload")["losses"], rel=1e-6)
