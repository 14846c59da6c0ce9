"""The planner against dense bf16 runs on H100s, from the READMEs of llm-foundry's benchmarks and of OLMo-core.

They all shard their weights. Here they are data-parallel, whose traffic is as well hidden, and memory is ignored.
"""

import pytest

from pretrain.config.layout import layout_for
from pretrain.config.load import load_config, with_changes
from pretrain.plan.hardware import speeds_of
from pretrain.plan.step_time import StepModel


def shape(width, layers, heads, kv_heads, mlp, vocabulary, tied=False):
    names = (
        "hidden_size",
        "num_layers",
        "num_heads",
        "num_kv_heads",
        "intermediate_size",
        "vocab_size",
        "tie_embeddings",
    )
    return dict(zip(names, (width, layers, heads, kv_heads, mlp, vocabulary, tied), strict=True))


def mpt(width, layers, heads):
    """Its MLP has two matrices of four times the width, which are as many weights as three of 8/3."""
    return shape(width, layers, heads, heads, 8 * width // 3, 50_368, tied=True)


# The model, length, GPUs, micro-batch, batch, recomputation, and the published tokens/s of a GPU. OLMo-core's table
# gives no batch or cluster, so those are ours.
RUNS = {
    "llm-foundry 1.3B": (mpt(2048, 24, 16), 2048, 8, 14, 112, False, 45_455),
    "llm-foundry 1.3B on 64": (mpt(2048, 24, 16), 2048, 64, 20, 1280, False, 44_402),
    "llm-foundry 7B": (mpt(4096, 32, 32), 2048, 8, 6, 48, False, 10_643),
    "llm-foundry 7B at 64K": (mpt(4096, 32, 32), 65_536, 8, 1, 16, True, 1956),
    "llm-foundry 70B": (mpt(8192, 80, 64), 2048, 64, 8, 2048, True, 1039),
    "OLMo-core 1B": (shape(2048, 16, 16, 16, 8192, 100_352), 4096, 8, 4, 256, False, 55_000),
    "OLMo-core Llama-8B": (shape(4096, 32, 32, 8, 14_336, 128_256), 4096, 8, 1, 256, False, 9500),
}


def predicted_speed(model, length, gpus, micro_batch, batch, recomputes, precision="bf16"):
    train = {"micro_batch_size": micro_batch, "global_batch_size": batch, "activation_checkpointing": recomputes}
    changes = {
        "model": model,
        "data.seq_len": length,
        "train": train,
        "parallel.tensor": 1,
        "train.precision": precision,
    }
    config = with_changes(load_config("std_2048_20B"), changes)
    phases = StepModel(config, layout_for(config, gpus), speeds_of("H100", None), 8, on_gpu=True).seconds()
    return config.tokens_per_step / gpus / sum(phases.values())


@pytest.mark.parametrize("name", RUNS)
def test_the_prediction_is_within_a_fifth(name):
    *run, published = RUNS[name]
    assert predicted_speed(*run) == pytest.approx(published, rel=0.2)


@pytest.mark.parametrize(("name", "published"), [("OLMo-core 1B", 65_000), ("OLMo-core Llama-8B", 12_500)])
def test_so_it_is_in_fp8_to_which_nothing_was_fitted(name, published):
    assert predicted_speed(*RUNS[name][:-1], "fp8") == pytest.approx(published, rel=0.2)
