"""Every layout in bf16, against bounds that follow from bf16's rounding.

The bounds hold for the first step's gradient, which Adam's first moment keeps when clipping is off. Later steps start
from weights that already differ, so rounding alone no longer bounds them.
"""

import math

import pytest
import torch

from tests.support.adamw import deviations
from tests.support.launches import LAYOUTS, NO_CLIP, ON_DEVICE, SEQUENCE, TOUCHED, TP2, WHOLE, Launches, expected
from tests.support.small import SETTINGS, VARIANTS

BF16 = "train.precision=bf16"
FIRST_STEP = [BF16, NO_CLIP, "train.steps=1", "train.micro_batch_size=1"]

# Rounding to nearest changes a value by at most this fraction. Spread evenly, its root mean square is 1/√3 of that.
UNIT_ROUNDOFF = torch.finfo(torch.bfloat16).eps / 2
# A block rounds 11 results in turn: norm, QK, RoPE or K + M, attention, output, residual, norm, gate and up, SwiGLU,
# down, residual. It uses 6 rounded weights on the way. The ends add the embedding, the final norm and its weight, and
# the logits and their weight. The backward pass rounds as often again.
ROUNDINGS = 2 * ((11 + 6) * SETTINGS["model"]["num_layers"] + 5)
# Independent errors add in squares.
ROUNDING_BOUND = math.sqrt(ROUNDINGS / 3) * UNIT_ROUNDOFF
FP32_TOLERANCE = 1e-5
# These get their gradient once per step and not per micro-batch, so each data rank rounds its own sum to bf16.
ROUNDED_PER_RANK = ("embeddings", "m_norm")

CASES = {name: (ranks, settings) for name, (ranks, settings) in LAYOUTS.items()} | {
    "tp2_dp2-on_device": (4, [TP2, ON_DEVICE]),
    "tp2_dp2-whole_tables": (4, [TP2, WHOLE]),
    "tp2-sequence": (2, [TP2, SEQUENCE]),
    "tp2_dp2-touched": (4, [TP2, TOUCHED]),
    "tp2-standard": (2, [TP2, *VARIANTS["standard"]]),
    "tp2-one_kv_head": (2, [TP2, *VARIANTS["one_kv_head"]]),
}
TENSOR_PARALLEL_MISTAKES = {
    "memory_norm_sees_only_local_heads": [TP2],
    "replicated_kv_head_is_not_summed": [TP2, *VARIANTS["one_kv_head"]],
}
PRECISION_MISTAKES = ["gradients_accumulate_in_bf16", "row_gradients_travel_in_bf16"]


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: (ranks, {"set": [*settings, *FIRST_STEP]}) for name, (ranks, settings) in CASES.items()}
    mistakes = TENSOR_PARALLEL_MISTAKES | {name: [] for name in PRECISION_MISTAKES}
    cases |= {name: (2, {"set": [*settings, *FIRST_STEP], "mistake": name}) for name, settings in mistakes.items()}
    cases |= {f"{name}-whole_run": (ranks, {"set": [*settings, BF16]}) for name, (ranks, settings) in LAYOUTS.items()}
    return Launches(cases, corpus, tmp_path_factory)


def gradient_errors(result, wanted):
    """The relative error of each weight's gradient."""
    return {
        key: ((result["state"][key] - moment).norm() / moment.norm()).item()
        for key, moment in wanted["state"].items()
        if key.startswith("exp_avg/")
    }


def beyond_data_parallel_rounding(result, wanted):
    """With one sequence per micro-batch, data ranks do the same bf16 operations, and only their fp32 sums differ."""
    return {
        key: error
        for key, error in gradient_errors(result, wanted).items()
        if not error < (2 * UNIT_ROUNDOFF if key.split(".")[-2] in ROUNDED_PER_RANK else FP32_TOLERANCE)
    }


@pytest.mark.parametrize("name", CASES)
def test_a_layouts_gradient_is_exact_but_for_rounding(results, corpus, name):
    errors = gradient_errors(results(name), expected(corpus, [*CASES[name][1], *FIRST_STEP]))
    assert all(error < ROUNDING_BOUND for error in errors.values()), errors
    assert max(errors.values()) > UNIT_ROUNDOFF / 4, "the case did not run in bf16"


@pytest.mark.parametrize(("name", "settings"), TENSOR_PARALLEL_MISTAKES.items())
def test_a_known_mistake_exceeds_the_rounding_bound(results, corpus, name, settings):
    errors = gradient_errors(results(name), expected(corpus, [*settings, *FIRST_STEP]))
    assert max(errors.values()) > 10 * ROUNDING_BOUND


@pytest.mark.parametrize(("parallel", "alone"), [("dp2", "one_rank"), ("tp2_dp2", "tp2"), ("tp2_dp2-on_device", "tp2")])
def test_data_parallelism_sums_gradients_in_fp32(results, parallel, alone):
    assert not beyond_data_parallel_rounding(results(parallel), results(alone))


@pytest.mark.parametrize("name", PRECISION_MISTAKES)
def test_a_sum_in_bf16_is_noticed(results, name):
    assert beyond_data_parallel_rounding(results(name), results("one_rank"))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_whole_run_stays_close(results, corpus, name):
    found = deviations(results(f"{name}-whole_run"), expected(corpus, []))
    assert found["losses"] < 1e-3
    assert max(found.values()) < 0.1, found
