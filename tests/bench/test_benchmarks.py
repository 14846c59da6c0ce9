"""That the benchmarks run and count rightly. Nothing here depends on how long anything takes."""

import json
import math

import pytest
import torch
from transformers import LlamaForCausalLM

from pretrain.bench import inference
from pretrain.bench.baselines import add_memory
from pretrain.bench.llama import llama_config
from pretrain.bench.llama_twin import with_tables, without_tables
from pretrain.bench.worker_group import time_steps
from pretrain.config.load import load_config
from pretrain.hf.folder.foreign import llama_name
from pretrain.model.spec.counts import count_parameters
from tests.support import reference
from tests.support.commands import PRETRAIN, Job, run
from tests.support.models import relative_error
from tests.support.small import VARIANTS, random_weights, small_config


def test_the_stock_baseline_computes_memory_attention():
    arch, ids = small_config().model.architecture, torch.arange(9)
    llama, weights = LlamaForCausalLM(llama_config(arch, 16)), random_weights(arch)
    add_memory(llama, arch)
    llama.load_state_dict(
        {
            llama_name(n).replace("m_proj", "v_proj.table").replace("m_norm", "v_proj.norm"): w
            for n, w in weights.items()
        }
    )
    assert relative_error(llama(ids[None]).logits[0], reference.logits(weights, arch, ids)) < 1e-5


def test_bench_inference(cli, tmp_path):
    options = ["--config", "ma_tiny", "--batches", "1,2", "--contexts", "16,32", "--rounds", 1, "--prefills", 1]
    assert cli("bench", "inference", *options, "--out", tmp_path).ok().out.count("\nMA-Recall 4-bit") == 4
    lines = json.loads((tmp_path / "inference.json").read_text())["points"][-1]["lines"]
    assert lines["MA"]["cache_bytes"] == lines["Llama"]["cache_bytes"] == 4 * 2 * 2 * 32 * 128 * 4
    assert lines["MA-Recall"]["cache_bytes"] == lines["MA"]["cache_bytes"] / 2 + 2 * 32 * 8
    assert lines["MA-Offload"]["host_weight_bytes"] == 4 * 4096 * 128 * 4
    assert (
        lines["MA"]["device_weight_bytes"]
        == lines["MA-Offload"]["device_weight_bytes"] + lines["MA-Offload"]["host_weight_bytes"]
    )
    assert lines["MA-Offload 4-bit"]["host_weight_bytes"] == 4 * 4096 * (128 // 2 + 4 * 4)
    assert (tmp_path / "inference.png").exists()


@pytest.mark.parametrize("preset, recalls", [("ngram_tiny", True), ("engram_tiny", False), ("ple_tiny", False)])
def test_bench_inference_compares_other_tables_with_our_standard(cli, tmp_path, preset, recalls):
    settings = {
        "ngram_tiny": ["model.ngram_rows=64", "model.merge_tokens=true"],
        "engram_tiny": ["model.engram_rows=64"],
    }
    overrides = settings.get(preset, [])
    options = ["--batches", 2, "--contexts", 16, "--rounds", 1, "--prefills", 1, "--out", tmp_path]
    result = cli("bench", "inference", "--config", preset, *(f"--set={own}" for own in overrides), *options).ok()
    assert f"MA stands for the model of {preset}" in result.out
    lines = json.loads((tmp_path / "inference.json").read_text())["points"][0]["lines"]
    tables = count_parameters(load_config(preset, overrides).model.architecture).tables
    assert lines["MA-Offload"]["host_weight_bytes"] == 4 * tables
    assert (lines["MA"]["against"], "MA-Recall" in lines) == ("Standard", recalls)


def test_bench_inference_refuses_what_it_cannot_run(cli, tmp_path):
    options = ["bench", "inference", "--out", tmp_path, "--config"]
    cli(*options, "engram_tiny", "--line", "MA-Recall").refused("this model has no Memory Attention")
    cli(*options, "mla_tiny").refused("A Llama cannot")


@pytest.mark.parametrize("name", ["MA", "MA-Recall", "MA static", "MA-Recall static"])
@torch.inference_mode()
def test_a_filled_cache_has_the_shapes_and_tokens_of_a_prefill(name):
    config, ids, line = (
        small_config(*VARIANTS["every_table"]),
        torch.arange(24).view(2, 12),
        inference.LINES[name],
    )
    model = inference.build_models(config, {name: line}, torch.device("cpu"), torch.float32)[name]
    filled, real = (inference.filled_cache(model, ids, line.static) for _ in range(2))
    real.reset()
    model(ids, cache=real, use_cache=True)
    for ours, theirs in zip(filled.layers, real.layers, strict=True):
        assert (ours.get_seq_length(), ours.keys.shape, ours.values.shape) == (
            12,
            theirs.keys.shape,
            theirs.values.shape,
        )
    for number in filled.token_layers.values() if line.recall else ():
        assert torch.equal(filled.layers[number].keys, real.layers[number].keys)
        assert torch.equal(filled.layers[number].values, real.layers[number].values)


@pytest.mark.thorough
def test_bench_overlap_times_real_ranks(cli, tmp_path):
    options = ["bench", "overlap", "--config", "ma_tiny", "--set", "parallel.tensor=2", "--steps", 2, "--out", tmp_path]
    assert "TP2 × DP1" in cli(*options, "--set", "train.compile=false").ok().out
    line = json.loads((tmp_path / "overlap.json").read_text())["lines"]["as trained"]
    assert 0 < line["wait_seconds"] < line["step_seconds"]
    assert json.loads((tmp_path / "overlap-trace.json").read_text())["traceEvents"]
    cli(*options, "--set", "model.attention=standard").refused("no tables")


@pytest.mark.slow
def test_bench_train(tmp_path):
    arguments = Job(tmp_path, "unused", "train.global_batch_size=8").arguments()
    run([*PRETRAIN, "bench", "train", *arguments, "--ranks", 2, "--steps", 3, "--out", tmp_path]).ok()
    lines = json.loads((tmp_path / "train.json").read_text())["runs"][0]["lines"]
    assert len(lines) == 5
    for line in lines.values():
        assert line["losses"][-1] < line["losses"][0] == pytest.approx(math.log(301), rel=0.03)
    # Each of two ranks sends half of the gradients, and half of the weights.
    dense = count_parameters(small_config("model.attention=standard").model.architecture).dense
    assert lines["standard"]["collective_bytes"] == pytest.approx(2 * 4 * dense, rel=0.02)
    assert (
        0
        < lines["ma"]["table_collective_bytes"]
        < lines["ma"]["collective_bytes"]
        < lines["stock_ma"]["collective_bytes"]
    )


@pytest.mark.thorough
def test_bench_train_says_how_to_leave_out_a_trainer_that_fails(cli, tmp_path):
    larger_than_any_address_space = f"model.intermediate_size={2**44}"
    options = ["--config", "ma_tiny", "--set", larger_than_any_address_space, "--ranks", 1, "--out", tmp_path]
    result = cli("bench", "train", *options, "--lines", "llama_eager")
    assert result.code == 2
    assert "Error: The trainer llama_eager ran out of memory." in result.err
    assert result.err.endswith("Use --lines to leave this trainer out.\n")


@pytest.mark.slow
def test_real_steps_are_timed_by_phase_and_traced(tmp_path):
    timed = time_steps(small_config("parallel.table_update=touched"), 2, steps=3, trace=tmp_path / "trace.json")
    assert len(timed["seconds"]["all"]) == 3
    events = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"backbone", "rows", "table_update"} <= events & timed["phase_seconds"].keys()


def test_a_model_with_hashed_tables_is_compared_with_itself_without_them(cli):
    config, standard = (
        small_config(*VARIANTS["every_table"], "optimizer.table_optimizer=rowwise"),
        small_config("model.attention=standard"),
    )
    assert (with_tables(config), without_tables(config).model) == (config, standard.model)
    assert with_tables(standard) == small_config()
    cli("bench", "train", "--config", "engram_tiny", "--lines", "ma,stock_ma").refused("--lines ma,standard")
    cli("bench", "train", "--config", "mla_tiny", "--ranks", 1).refused("latent attention has none")
