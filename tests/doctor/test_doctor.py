import json

import pytest

from pretrain.config.layout import layout_for
from pretrain.config.load import differing_keys, load_config, presets
from pretrain.config.schema import ParallelConfig
from pretrain.doctor.parity import compare_with_plain_path
from pretrain.doctor.sample import sample_of
from tests.support.commands import PRETRAIN, run

# Its values are right, and so is the first loss.
HALF_THE_GRADIENT_IN_BF16 = """
def register(parts):
    parts.value_rule("faulty", faulty)

def faulty(context, memory, weight):
    return context + (memory if memory.element_size() == 4 else (memory + memory.detach()) / 2)
"""
ROUTED = """
import torch
from torch import nn

def register(parts):
    parts.feed_forward("routed", Routed)

class Routed(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.router = nn.Linear(shape.hidden_size, 32, bias=False)
        self.experts = nn.ModuleList(nn.Linear(shape.hidden_size, shape.hidden_size) for _ in range(32))

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).max(-1, keepdim=True)
        return weight * sum(expert(x) * (chosen == number) for number, expert in enumerate(self.experts))
"""


def findings(outcome):
    return [line.split()[:2] for line in outcome.out.splitlines()]


def test_it_names_what_is_missing():
    outcome = run([*PRETRAIN, "doctor"], env={"CXX": "no-such-compiler"})
    assert (outcome.code, findings(outcome)) == (1, [["ok", "versions"], ["FAILED", "compiler"]])


@pytest.mark.parametrize("name", presets())
def test_a_sample_keeps_the_width_the_layout_and_every_kind_of_table(name):
    config = load_config(name)
    sample = sample_of(config, 8, on_gpu=True)
    whole, part = config.model.architecture, sample.model.architecture
    assert part.num_layers <= 3
    assert {(own.kind, own.width) for own in part.table_sets} == {(own.kind, own.width) for own in whole.table_sets}
    assert (part.hidden_size, sample.data.seq_len) == (whole.hidden_size, min(config.data.seq_len, 8192))
    assert differing_keys(sample, config).keys() & {f"parallel.{key}" for key in ParallelConfig.model_fields} <= (
        {"parallel.table_weights"} if config.has_rowwise_tables else set()
    )
    assert sample.train.compile == config.train.compile
    assert (sample.keeps_tables_on_host, sample.has_rowwise_tables) == (config.keeps_tables_on_host, False)
    assert layout_for(sample, 8).micro_batch_size == layout_for(config, 8).micro_batch_size


def test_rowwise_tables_by_token_stay_on_the_host():
    config = load_config("ma_tiny", ["optimizer.table_optimizer=rowwise", "optimizer.eps=1e-8"])
    assert sample_of(config, 1, on_gpu=False).keeps_tables_on_host


@pytest.mark.slow
def test_it_needs_no_tokenizer_for_merged_tokens():
    config = load_config("engram_tiny", ["model.merge_tokens=true", "optimizer.table_optimizer=rowwise"])
    assert "give the plain path's gradients" in compare_with_plain_path(config, 1)


def test_a_sample_follows_tables_into_late_layers():
    settings = ["model.memory_layers=[9,20]", "model.ngram_orders=[2]", "model.ngram_layers=[20]"]
    model = sample_of(load_config("ma_2048_20B", settings), 8, on_gpu=True).model
    assert (model.num_layers, model.memory_layers, model.ngram_layers) == (4, [2, 3], [3])


@pytest.mark.slow
def test_it_passes_this_machine_and_plan_takes_the_speeds(cli, tmp_path):
    settings = ["--config", "ma_tiny", "--set", "parallel.tensor=2", "--set", "train.precision=bf16"]
    alert = {"PRETRAIN_ALERT_COMMAND": f"touch {tmp_path / 'alerted'}"}
    out = run([*PRETRAIN, "doctor", *settings], cwd=tmp_path, env=alert).ok().out
    assert not (tmp_path / "alerted").exists(), "its trial runs are not the user's"
    assert "(TP2 × DP1, bf16, compiled) give the plain path's gradients" in out
    assert "Attention uses SDPA" in out and out.endswith("This node is ready.\n")
    (file,) = (tmp_path / "runs" / "doctor").glob("[!.]*")
    measured = json.loads(file.read_text())
    assert {"matmul_tflops", "attention_tflops", "memory_bandwidth", "link_bandwidth"} <= measured.keys()
    plan = json.loads(cli("plan", *settings, "--gpu", "cpu", "--gpus", 2, "--hardware", file, "--json").ok().out)
    assert plan["speeds"].items() >= measured.items()


@pytest.mark.thorough
def test_it_passes_split_sequences_and_sharded_weights_in_fp8(tmp_path):
    settings = ["parallel.context=2", "parallel.sharding=full", "train.precision=fp8", "train.compile=false"]
    options = ["--config", "ma_tiny", *(f"--set={setting}" for setting in settings)]
    assert "(TP1 × CP2 × DP1, fp8, not compiled) give" in run([*PRETRAIN, "doctor", *options], cwd=tmp_path).ok().out


@pytest.mark.slow
def test_it_finds_a_wrong_gradient_that_the_loss_hides(tmp_path):
    (tmp_path / "faulty.py").write_text(HALF_THE_GRADIENT_IN_BF16)
    settings = ["plugins=faulty.py", "model.memory_mix=faulty", "train.precision=bf16", "train.compile=false"]
    options = ["--config", "ma_tiny", "--ranks", 1, *(f"--set={setting}" for setting in settings)]
    outcome = run([*PRETRAIN, "doctor", *options], cwd=tmp_path)
    assert (outcome.code, findings(outcome)[-1]) == (1, ["FAILED", "steps"])
    assert "attn.m_" in outcome.out and not (tmp_path / "runs").exists()


@pytest.mark.thorough
def test_it_passes_a_plugins_layer_that_routes_tokens_in_bf16(tmp_path):
    (tmp_path / "routed.py").write_text(ROUTED)
    settings = ["plugins=routed.py", "model.feed_forward=routed", "train.precision=bf16", "train.compile=false"]
    options = ["--config", "ma_tiny", "--ranks", 1, *(f"--set={setting}" for setting in settings)]
    assert "are compared only in fp32" in run([*PRETRAIN, "doctor", *options], cwd=tmp_path).ok().out
