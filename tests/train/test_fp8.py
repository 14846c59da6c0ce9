"""FP8 as a CPU emulates it, and what is refused."""

import importlib.util
import math

import pytest
import torch

from pretrain.common.errors import UserError
from pretrain.config.layout import layout_for
from pretrain.parallel.fp8 import fp8_product
from tests.support.adamw import deviations
from tests.support.launches import CP2, FULL, NO_CLIP, SELECTIVE, SEQUENCE, TP2, Launches, expected
from tests.support.small import VARIANTS, small_config

FP8, ALIGNED = "train.precision=fp8", ["model.intermediate_size=64", "model.head_dim=16", "data.seq_len=32"]
FIRST_STEP = [*ALIGNED, NO_CLIP, "train.steps=1", "train.micro_batch_size=7"]
LATENT = [*VARIANTS["latent"], "model.latent_size=16", "model.latent_rope_size=16"]
CASES = {
    "one_rank": (1, []),
    "standard_gated": (1, ["model.attention=standard", "model.gate=true"]),
    "latent": (1, LATENT),
    "per_layer": (1, ["model.attention=standard", "model.per_layer_size=16"]),
    "engram": (1, [*VARIANTS["engram"], "model.engram_head_dim=8"]),
    "tp2": (2, [TP2]),
    "tp2-sequence": (2, [TP2, SEQUENCE]),
    "tp2-latent": (2, [TP2, *LATENT]),
    "cp2-full-selective": (2, [CP2, FULL, SELECTIVE]),
}
# A block rounds both operands of four products to e4m3, and in the backward pass one operand to e5m2 and one to e4m3.
E4M3, E5M2 = (torch.finfo(dtype).eps / 2 for dtype in (torch.float8_e4m3fn, torch.float8_e5m2))
ROUNDING_BOUND = math.sqrt(2 * 4 * (3 * E4M3**2 + E5M2**2) / 3)


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: (ranks, {"set": [FP8, *FIRST_STEP, *own], "watch": True}) for name, (ranks, own) in CASES.items()}
    cases["bf16"] = 1, {"set": ["train.precision=bf16", *FIRST_STEP], "watch": True}
    cases["unsummed"] = 2, {"set": [FP8, *FIRST_STEP, TP2], "mistake": "fp8_input_gradients_are_not_summed"}
    cases["compiled"] = 1, {"set": [FP8, *FIRST_STEP, SELECTIVE, "train.compile=true"], "launch": "slow"}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", CASES)
def test_every_product_but_the_heads_three_is_in_fp8(results, name):
    assert results(name)["fp8_products"] >= 2 * 4 * 3
    assert results(name)["products"] - results(name)["fp8_products"] == 3


def test_bf16_has_as_many_products_and_none_in_fp8(results):
    assert (results("bf16")["products"], results("bf16")["fp8_products"]) == (results("one_rank")["products"], 0)


@pytest.mark.parametrize("name", [name for name in CASES if name != "engram"])
def test_the_gradient_is_exact_but_for_rounding(results, corpus, name):
    found = deviations(results(name), expected(corpus, [*FIRST_STEP, *CASES[name][1]]))
    assert E4M3 / 2 < found["exp_avg"] < ROUNDING_BOUND, found


def test_a_known_mistake_exceeds_that_bound(results, corpus):
    assert deviations(results("unsummed"), expected(corpus, FIRST_STEP))["exp_avg"] > 1.5 * ROUNDING_BOUND


@pytest.mark.slow
def test_a_block_compiles_whole(results, corpus):
    assert results("compiled")["graph_breaks"] == 0
    assert deviations(results("compiled"), expected(corpus, FIRST_STEP))["exp_avg"] < ROUNDING_BOUND


def test_the_rest_of_the_batch_leaves_a_token_alone_and_validation_is_in_bf16():
    generator, product = torch.Generator().manual_seed(0), fp8_product(emulate=True)
    x, weight = ((1 + torch.rand(16, 32, generator=generator)).bfloat16() for _ in range(2))
    with_outlier = torch.cat([x[:1], 37 * x[1:]])
    assert torch.equal(product(x, weight)[0], product(with_outlier, weight)[0])
    assert not torch.equal(product(x, weight), x @ weight.T)
    with torch.no_grad():
        assert torch.equal(product(x, weight), x @ weight.T)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ([], "k_proj|gate_proj"),
        ([*ALIGNED, "data.seq_len=20"], "40 tokens"),
        ([*ALIGNED, "model.head_dim=8", TP2], "8 × 32"),
    ],
)
def test_sizes_that_the_kernels_cannot_take_are_refused(settings, cause):
    with pytest.raises(UserError, match=f"16 divides.*({cause}).*Set it to bf16"):
        layout_for(small_config(FP8, *settings), 2)


def test_a_gpu_without_fp8_is_refused(cli):
    cli("plan", "--config", "ma_8B", "--gpu", "A100", f"--set={FP8}").refused("H100", "bf16")


def test_without_torchao_no_rank_starts(cli, monkeypatch, tmp_path):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "torchao" else find(name, *rest)
    )
    cli("train", "--config", "ma_tiny", f"--set={FP8}", f"--set=run_dir={tmp_path / 'run'}").refused("needs torchao")
    assert not (tmp_path / "run").exists()
