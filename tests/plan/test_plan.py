import json
import re

import pytest

from pretrain.config.load import load_config
from pretrain.model.decoder import meta_model
from pretrain.model.spec.counts import count_parameters
from pretrain.plan.flops import flops_per_token
from pretrain.plan.hardware import peak_flops
from tests.support.commands import PRETRAIN, run
from tests.support.small import VARIANTS, small_config, write_random_corpus


def plan(cli, *options):
    return json.loads(cli("plan", *options, "--json").ok().out)


def test_the_large_run(cli):
    one, eight = (plan(cli, "--config", "ma_2048_20B", "--gpus", gpus) for gpus in (8, 64))
    assert (one["steps"], one["checkpoint_bytes"], one["fits"]) == (38_147, 12 * 2_836_499_968, True)
    assert one["hours"] == one["prediction"]["hours"] == pytest.approx(38_147 * one["prediction"]["seconds"] / 3600)
    assert 6 * eight["hours"] < one["hours"] < 8 * eight["hours"]
    assert one["memory"]["host"]["table optimizer"] == 24 * 32_000 * (12 * 2048 + 12) / 8
    dense = plan(cli, "--config", "ma_2048_20B", "--set", "parallel.table_update=dense")
    assert dense["memory"]["host"]["table optimizer"] == 16 * 24 * 32_000 * 2048 / 8


def test_flops_are_counted_as_the_published_mark_counts_them():
    """llm-foundry gives 41.8% for 45,455 tokens/s with a slightly smaller model of this width and depth."""
    config = load_config("std_2048_20B")
    assert 45_455 * flops_per_token(config) / peak_flops(config, "NVIDIA H100 80GB HBM3") == pytest.approx(
        0.418, abs=0.01
    )
    assert peak_flops(config, "NVIDIA H100 PCIe") == 756e12
    assert peak_flops(config, "CPU") is None


def test_advice_makes_it_fit(cli):
    options = ["--config", "ma_2048_20B", "--gpu", "a100-40gb", "--set", "train.micro_batch_size=32"]
    advice = plan(cli, *options)["advice"]
    assert "per GPU" in advice
    fixes = re.findall(r"^  (--set.*)", advice, re.M)
    assert fixes
    assert all(plan(cli, *options, *fix.split())["fits"] for fix in fixes)


def test_passes_over_prepared_data(cli, prepared):
    tokens = json.loads((prepared / "manifest.json").read_text())["train"]["tokens"]
    found = plan(cli, "--config", "ma_tiny", "--set", f"data.path={prepared}")
    assert found["passes"] == {str(prepared): pytest.approx(400 * 2048 / tokens)}


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "ranks"), [("ma_tiny", 1), ("ma_bench_cpu", 2)])
def test_the_memory_figure_is_within_a_quarter_of_the_measured_peak(cli, tmp_path, preset, ranks):
    data = write_random_corpus(tmp_path / "data", load_config(preset).model.vocab_size, documents=2000)
    settings = [f"run_dir={tmp_path / 'run'}", f"data.path={data}", "train.global_batch_size=8"]
    options = [
        "--config",
        preset,
        *(f"--set={s}" for s in [*settings, "checkpoint.every_steps=1", "validation.every_steps=0"]),
    ]
    planned = plan(cli, *options, "--gpu", "cpu", "--gpus", ranks)["memory"]["host_bytes_per_rank"]
    for steps in (3, 5):  # the second start loads a checkpoint
        run([*PRETRAIN, "train", *options, f"--set=train.steps={steps}", "--ranks", ranks]).ok()
        measured = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])["peak_host_bytes"]
        assert planned == pytest.approx(measured, rel=0.25)


def test_muon_keeps_one_moment_and_costs_time(cli):
    adamw, muon = (plan(cli, "--config", "ma_2048_20B", f"--set=optimizer.name={name}") for name in ("adamw", "muon"))
    matrices = 24 * 2048 * (3 * 2048 + 3 * 5632)
    assert adamw["checkpoint_bytes"] - muon["checkpoint_bytes"] == 4 * matrices
    states = [found["memory"]["device"]["backbone optimizer"] for found in (adamw, muon)]
    assert states[0] - states[1] == 4 * matrices / 8
    assert muon["traffic_bytes_per_rank"]["muon"] == 2 * 2 * matrices / 8 * 7 / 8
    assert muon["prediction"]["phase_seconds"]["orthogonalisation"] > 0
    assert adamw["prediction"]["phase_seconds"]["orthogonalisation"] == 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_count_is_what_is_built(variant):
    arch = small_config(*VARIANTS[variant]).model.architecture
    assert count_parameters(arch).total == sum(weight.numel() for weight in meta_model(arch).parameters())
