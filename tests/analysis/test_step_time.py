"""The step-time model's arithmetic. tools/benchmarks/step_model.py compares it with measured steps."""

import json

import pytest

from pretrain.analysis.hardware import Speeds

FAST = dict.fromkeys(Speeds.model_fields, 1e12)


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
    assert found["seconds"] == pytest.approx(6 * matrices * 256 * 2048 / 8 / 500e12, rel=1e-4)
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
    ],
)
def test_the_slow_part_is_named_as_the_bottleneck(plan, slow, gpus, bottleneck):
    assert plan(gpus=gpus, **{slow: 1})["prediction"]["bottleneck"] == bottleneck


def test_the_touched_update_hides_most_of_what_the_dense_one_waits_for(plan):
    touched, dense = (plan(f"parallel.table_update={kind}")["prediction"] for kind in ("touched", "dense"))
    assert touched["phase_seconds"]["table wait"] < dense["phase_seconds"]["table wait"] / 3


@pytest.mark.parametrize(("gpus", "mfu"), [(8, 0.5), (64, 0.45)])
def test_the_fastest_layout_fits_and_has_the_calculated_mfu_that_the_docs_claim(plan, gpus, mfu):
    fastest = plan(gpus=gpus)["fastest"]
    changed = plan(*(f"{key}={value}" for key, value in fastest["changes"].items()), gpus=gpus)
    assert changed["fits"]
    assert changed["prediction"]["mfu"] == fastest["mfu"] > mfu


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
