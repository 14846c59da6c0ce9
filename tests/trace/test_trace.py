"""`plan --trace`, and the quick estimate held to it."""

import json

import pytest

from pretrain.config.load import load_config
from pretrain.plan.flops import block_flops, muon_flops_per_step
from tests.support.commands import PRETRAIN, run
from tests.support.layer_plugins import EXAMPLES
from tests.support.plugins import MODEL_PARTS, TRAINING_PARTS, write_example

ONE_PASS = "train.global_batch_size=128"
SPREAD = ["parallel.expert=8", "parallel.sharding=optimizer", "train.activation_checkpointing=selective"]
SPREAD += ["model.num_layers=12", "train.micro_batch_size=1", ONE_PASS]
# One preset of each kind, with all its layers, and the settings that change a step most.
CASES = {
    "ma on 8": ("ma_2048_20B", 8),
    "ma on 64": ("ma_2048_20B", 64),
    "standard": ("std_2048_20B", 64),
    "n-grams and Muon": ("ngram_2048_20B", 64),
    "engram": ("engram_2048_20B", 64),
    "row-wise tables": ("ngram_2048_20B_rowwise", 32),
    "per-layer embeddings": ("ple_1024_10B", 64),
    "latent": ("mla_1024_10B", 64),
    "attention residuals": ("ma_attnres", 64),
    "sequence parallel, dense update": ("ma_2048_20B", 64, "parallel.sequence=true", "parallel.table_update=dense"),
    "plugin layers": ("ma_1024_gqa_10B", 64, *EXAMPLES, "model.mixer_layers=[0,2,4,6,8,10,12,14,16,18,20,22]"),
    "8B, fully sharded": ("ma_8B", 64),
    "8B in FP8, sharded within nodes": ("ma_8B", 64, "train.precision=fp8", "parallel.sharding=hybrid", ONE_PASS),
    "128K": ("ma_8B_128K", 64, "train.global_batch_size=8"),
    "70B": ("ma_70B", 64, "train.global_batch_size=16"),
    "30B with experts": ("ma_moe_hybrid_30B", 64),
    "experts over ranks": ("ma_moe_hybrid_30B", 64, *SPREAD),
    "masks in blocks": ("ma_1024_gqa_10B", 64, "data.mask_documents=true", "train.attention_kernel=sdpa"),
}
IN_CI = ("ma on 64", "row-wise tables")


def traced_plan(cli, preset, gpus, *settings):
    options = ["--config", preset, "--gpus", gpus, *(f"--set={setting}" for setting in settings)]
    return json.loads(cli("plan", *options, "--trace", "--json").ok().out)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.thorough) for name in CASES]
)
def test_the_estimate_agrees_with_the_trace(cli, name):
    (preset, gpus, *settings), plan = CASES[name], traced_plan(cli, *CASES[name])
    traced, traffic = plan["traced"], plan["traffic_bytes_per_rank"]
    tensors = plan["memory"]["device_bytes_per_rank"] - plan["memory"]["device"]["libraries"]
    assert tensors == pytest.approx(traced["peak_device_bytes"], rel=0.15)
    assert sum(traffic.values()) - traffic["host_and_device"] == pytest.approx(traced["collective_bytes"], rel=0.1)
    among = {
        "backbone": "data",
        "tensor_parallel": "tensor",
        "context_parallel": "context",
        "expert_parallel": "experts",
    }
    for part, ranks in among.items():
        assert traffic[part] == pytest.approx(traced["collectives_among"][ranks]["bytes"], rel=0.02)
    assert traced["host_waits"] == (1 + 2 * 12 if name == "experts over ranks" else 1)
    if "30B" in name:
        assert plan["fits"] and traced["peak_device_bytes"] < 72 * 2**30
    if "70B" in name:
        assert traced["start_up_device_bytes"] < 2 * plan["parameters"]["dense"] / 8
    if settings and "sdpa" in settings[-1]:
        return  # its blocks skip some of the keys that MFU counts, in many more kernels

    # MFU counts six products of attention. The kernels make seven, all as wide as the scores.
    config = load_config(preset, settings)
    arch = config.model.architecture
    attending = sum(block.mixer.attends for block in arch.blocks)
    uncounted = attending * arch.num_heads * config.data.seq_len * (8 * arch.score_size - 6 * arch.head_dim)
    uncounted -= 3 * sum(block.mixer.state_flops for block in arch.blocks)  # their kernels have a stand-in
    if config.train.recomputes_blocks:
        uncounted += block_flops(arch) + attending * 4 * arch.num_heads * config.data.seq_len * arch.head_dim
    flops = (plan["flops_per_token"] + uncounted) * config.tokens_per_step + muon_flops_per_step(config)
    assert flops / gpus == pytest.approx(traced["flops"], rel=0.02)
    assert plan["prediction"]["launches"] == pytest.approx(traced["launches"], rel=0.35)


@pytest.mark.thorough
def test_a_long_masked_sequence_takes_memory_in_proportion(cli):
    """Twice the length adds twice what the last doubling did. A dense mask would add four times as much."""
    settings = ["data.mask_documents=true", "model.num_layers=2", "train.global_batch_size=1"]
    short, middle, long = (
        traced_plan(cli, "std_1024_gqa_10B", 1, *settings, f"data.seq_len={length}")["traced"]["peak_device_bytes"]
        for length in (2**15, 2**16, 2**17)
    )
    assert long - middle == pytest.approx(2 * (middle - short), rel=0.05)


@pytest.mark.slow
def test_it_follows_a_plugin_on_cpus_and_writes_nothing(tmp_path):
    settings = [f"plugins={write_example(tmp_path / 'idea.py').name}", *MODEL_PARTS, *TRAINING_PARTS]
    options = ["--config", "ma_tiny", "--gpu", "cpu", "--gpus", 2, *(f"--set={setting}" for setting in settings)]
    out = run([*PRETRAIN, "plan", *options, "--trace"], cwd=tmp_path).ok().out
    assert all(phrase in out for phrase in ("One step of rank 0", "collectives", "Python, ms", "loader, ms"))
    assert [file.name for file in tmp_path.iterdir()] == ["idea.py"]


def test_what_cannot_be_traced_is_refused_with_the_reason(cli):
    cli("plan", "--config", "ma_tiny", "--trace", "--set", "parallel.table_exchange=whole").refused("Set it to rows")
    cli("plan", "--sweep", "paper_main", "--trace").refused("--config")
