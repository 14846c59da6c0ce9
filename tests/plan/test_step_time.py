"""The step-time model's arithmetic. tools/benchmarks/step_model.py compares it with measured steps."""

import json

import pytest

from pretrain.config.layout import layout_for
from pretrain.config.load import load_config
from pretrain.plan.hardware import Speeds
from pretrain.plan.table_reads import busiest_owner, rank_tokens

MASKED = "data.mask_documents=true"
FAST = {name: 1e-12 if name.endswith("seconds") else 1e12 for name in Speeds.model_fields}


@pytest.fixture
def plan(cli, tmp_path):
    def run(*overrides, gpus=8, **speeds):
        (tmp_path / "speeds.json").write_text(json.dumps(speeds))
        options = ["--gpus", gpus, "--hardware", tmp_path / "speeds.json", *(f"--set={own}" for own in overrides)]
        return json.loads(cli("plan", "--config", "ma_2048_20B", "--json", *options).ok().out)

    return run


def test_with_nothing_else_to_wait_for_a_step_takes_its_flops_over_the_speed(plan):
    found = plan(**FAST | {"matmul_tflops": 500})["prediction"]
    matrices = 24 * 2048 * (3 * 2048 + 3 * 5632) + 32_000 * 2048
    assert found["phase_seconds"]["matrix products"] == pytest.approx(6 * matrices * 256 * 2048 / 8 / 500e12)
    assert found["phase_seconds"]["matrix products"] > 0.95 * found["seconds"]
    assert found["seconds"] == pytest.approx(sum(found["phase_seconds"].values()))


@pytest.mark.parametrize(
    ("slow", "gpus", "bottleneck"),
    [
        ("attention_tflops", 8, "attention"),
        ("memory_bandwidth", 8, "elementwise"),
        ("link_bandwidth", 8, "tensor-parallel wait"),
        ("node_network_bandwidth", 8, "matrix products"),
        ("node_network_bandwidth", 64, "data-parallel wait"),
        ("host_memory_bandwidth", 8, "table wait"),
        ("launch_microseconds", 8, "Python wait"),
        ("loader_nanoseconds", 8, "loader wait"),
        ("link_microseconds", 8, "tensor-parallel wait"),
        ("network_microseconds", 8, "matrix products"),
        ("network_microseconds", 64, "data-parallel wait"),
    ],
)
def test_the_slow_part_is_named_as_the_bottleneck(plan, slow, gpus, bottleneck):
    assert plan(gpus=gpus, **{slow: 1e6 if slow.endswith("seconds") else 1})["prediction"]["bottleneck"] == bottleneck


def test_the_touched_update_hides_most_of_what_the_dense_one_waits_for(plan):
    touched, dense = (plan(f"parallel.table_update={kind}")["prediction"] for kind in ("touched", "dense"))
    assert touched["phase_seconds"]["table wait"] < dense["phase_seconds"]["table wait"] / 3


def test_a_mask_costs_time_and_memory_only_without_flash_attention(plan):
    plain, flash, blocks = (plan(*settings) for settings in ([], [MASKED], [MASKED, "train.attention_kernel=sdpa"]))
    assert plain["hours"] == flash["hours"] < blocks["hours"]
    assert "attention masks" not in flash["memory"]["device"]
    assert blocks["memory"]["device"]["attention masks"] == 8 * 512 * 2048 * 4


@pytest.mark.parametrize(("gpus", "measured"), [(8, 1.1), (32, 1.45), (64, 1.75)])
def test_the_busiest_rank_is_about_as_busy_as_with_real_text(gpus, measured):
    config = load_config("ma_2048_20B")
    (tables,), layout = config.model.architecture.table_sets, layout_for(config, gpus)
    assert busiest_owner(tables, layout, rank_tokens(config, layout), groups=4) == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("gpus", [8, 64])
def test_the_fastest_layout_fits_and_is_as_fast_as_it_was_said_to_be(plan, gpus):
    fastest = plan(gpus=gpus)["fastest"]
    changed = plan(*(f"{key}={value}" for key, value in fastest["changes"].items()), gpus=gpus)
    assert changed["fits"]
    assert changed["prediction"]["mfu"] == fastest["mfu"] > plan(gpus=gpus)["prediction"]["mfu"]


@pytest.mark.parametrize(
    ("options", "speeds", "message"),
    [
        (["--gpu", "cpu"], {"matmul_tflops": 1}, "lacks attention_tflops"),
        ([], {"matmul_tflop": 1}, "matmul_tflops"),
        ([], {"matmul_tflops": 0}, "matmul_tflops"),
    ],
)
def test_a_wrong_hardware_file(cli, tmp_path, options, speeds, message):
    (tmp_path / "speeds.json").write_text(json.dumps(speeds))
    cli("plan", "--config", "ma_tiny", "--hardware", tmp_path / "speeds.json", *options).refused(message)
