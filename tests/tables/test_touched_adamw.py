"""The touched update against torch's dense AdamW in float64, on the tables themselves."""

import functools
import math

import numpy as np
import pytest
import torch

from pretrain.checkpoint.idle_rows import AdamConstants, UpdateHistory
from pretrain.checkpoint.slices import KINDS
from pretrain.optim.norms import clip_factor
from pretrain.runs.lr_schedule import WarmupCosine
from pretrain.runtime import toolchain
from pretrain.tables.touched_adamw import TouchedAdamW
from tests.support.adamw import RowWise

# The width is more than one of the kernel's blocks, and not a multiple of any vector size.
TABLES, ROWS, WIDTH, STEPS, DECAY = 2, 100, 133, 1000, 0.1
ALL_ROWS = np.arange(TABLES * ROWS)
# From every step to about once in the run. The last five rows are never touched.
CHANCES = np.concatenate([np.geomspace(1, 1 / STEPS, len(ALL_ROWS) - 5), np.zeros(5)])
SETTINGS = {
    "presets": AdamConstants(0.9, 0.95, 1e-15),
    "largest_epsilon_of_auto": AdamConstants(0.9, 0.95, 1e-12),
    "torchs_defaults": AdamConstants(0.9, 0.999, 1e-8),
    "close_betas": AdamConstants(0.94, 0.95, 1e-15),
    "no_momentum": AdamConstants(0.0, 0.95, 1e-15),
}


def new_optimizer(constants, threads=1, rows=ROWS):
    toolchain.use_node_local_caches()
    state = {kind: torch.zeros(TABLES * rows, WIDTH) for kind in KINDS}
    state["weights"].normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
    shards = {kind: values.chunk(TABLES) for kind, values in state.items()}
    return TouchedAdamW(shards, UpdateHistory.starting_at(0, constants), threads), state


def updates(steps=STEPS):
    """Each has its rows, their gradient, its rate and its clipping factor. Every 37th step is skipped."""
    rng, schedule = np.random.default_rng(1), WarmupCosine(1e-3, 0.1, 100, STEPS)
    # Some columns' gradients are about as small as epsilon, and one column has none.
    sizes = np.concatenate([np.full(WIDTH - 4, 1e-5), [1e-9, 1e-12, 1e-15, 0]])
    for step in range(1, steps + 1):
        rows = np.flatnonzero(rng.random(len(CHANCES)) < CHANCES)
        gradient = torch.from_numpy(rng.standard_normal((len(rows), WIDTH)) * sizes).float()
        if step % 37:
            yield rows, gradient, schedule(step), clip_factor(gradient.norm().item(), 6e-4)


def read(optimizer, rows, dtype=torch.float32):
    return optimizer.read(rows, torch.empty(len(rows), WIDTH, dtype=dtype))


@functools.cache
def both_runs(name):
    """Also the worst error of any row that was read on the way, as a fraction of the largest learning rate."""
    (optimizer, state), (beta1, beta2, eps) = new_optimizer(SETTINGS[name]), SETTINGS[name]
    start = state["weights"].double()
    dense, rng, worst_read = start.clone(), np.random.default_rng(2), 0.0
    adam = torch.optim.AdamW([dense], betas=(beta1, beta2), eps=eps, weight_decay=DECAY)
    for rows, gradient, lr, scale in updates():
        dense.grad = torch.zeros_like(dense).index_copy_(0, torch.from_numpy(rows), gradient.double() * scale)
        adam.param_groups[0]["lr"] = lr
        adam.step()
        optimizer.step([(rows, gradient)], lr, DECAY, scale)
        some = np.flatnonzero(rng.random(len(ALL_ROWS)) < 0.1)
        worst_read = max(worst_read, (read(optimizer, some) - dense[some]).abs().max().item() / 1e-3)
    optimizer.flush()
    return optimizer, state, start, {"weights": dense, **adam.state[dense]}, worst_read


def worst_row(found, wanted, origin=0):
    return ((found - wanted).norm(dim=1) / (wanted - origin).norm(dim=1).clamp(min=1e-30)).max().item()


def test_the_trial_has_rare_rows_and_both_clipped_and_unclipped_steps():
    touches = np.bincount(np.concatenate([rows for rows, *_ in updates()]), minlength=len(ALL_ROWS))
    assert (touches == 1).sum() > 5
    assert 0.2 < np.mean([scale < 1 for *_, scale in updates()]) < 0.8
    assert (both_runs("presets")[0].last_update < STEPS - 500).sum() > 10


@pytest.mark.parametrize("name", SETTINGS)
def test_every_row_ends_where_dense_adamw_takes_it(name):
    optimizer, _, start, wanted, _ = both_runs(name)
    assert worst_row(read(optimizer, ALL_ROWS), wanted["weights"], start) < 1e-5


@pytest.mark.parametrize("name", SETTINGS)
def test_no_row_is_read_before_its_update(name):
    assert both_runs(name)[-1] < 1e-3


@pytest.mark.parametrize("name", SETTINGS)
def test_a_checkpoints_reader_catches_rows_up_to_the_same_state(name):
    optimizer, state, start, wanted, _ = both_runs(name)
    for kind in KINDS:
        found = optimizer.history.catch_up(kind, state, optimizer.last_update.flatten())
        assert worst_row(found, wanted[kind], start * (kind == "weights")) < 1e-5, kind


def test_leaving_idle_rows_as_they_are_would_be_noticed():
    _, state, start, wanted, _ = both_runs("presets")
    assert worst_row(state["weights"], wanted["weights"], start) > 0.5


@pytest.mark.parametrize("width", [WIDTH, 64])
def test_the_rowwise_rule_gives_its_dense_form_with_no_row_read_stale(width):
    toolchain.use_node_local_caches()
    weights = 0.02 * torch.randn(len(ALL_ROWS), width, generator=torch.Generator().manual_seed(0))
    state, start = {"weights": weights, "exp_avg_sq": torch.zeros(len(ALL_ROWS), 1)}, weights.double()
    history = UpdateHistory.starting_at(0, SETTINGS["no_momentum"])
    optimizer = TouchedAdamW({kind: values.chunk(TABLES) for kind, values in state.items()}, history, 1)
    plain = RowWise([dense := start.clone()], {"betas": (0, 0.95), "eps": 1e-15, "weight_decay": DECAY})
    for rows, gradient, lr, scale in updates():
        gradient = gradient[:, :width].contiguous()
        dense.grad = torch.zeros_like(dense).index_copy_(0, torch.from_numpy(rows), gradient.double() * scale)
        plain.param_groups[0]["lr"] = lr
        plain.step()
        optimizer.step([(rows, gradient)], lr, DECAY, scale)
        assert (optimizer.read(ALL_ROWS[::9], torch.empty(23, width)) - dense[::9]).abs().max() < 1e-6
    optimizer.flush()
    for kind, wanted in (("weights", dense), ("exp_avg_sq", plain.state[dense]["exp_avg_sq"])):
        found = optimizer.history.catch_up(kind, state, optimizer.last_update.flatten())
        assert worst_row(found, wanted, start if kind == "weights" else 0) < 1e-5, kind


def test_reading_changes_no_bit_of_the_result():
    states = []
    for rows_read in (ALL_ROWS[:0], ALL_ROWS):
        optimizer, state = new_optimizer(SETTINGS["presets"])
        for rows, gradient, lr, scale in updates(60):
            optimizer.step([(rows, gradient)], lr, DECAY, scale)
            read(optimizer, rows_read)
        optimizer.flush()
        states.append(state)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_threads_change_no_bit_and_other_rows_are_not_written():
    states, touched = [], np.arange(0, 4000, 2)
    gradient = torch.randn(len(touched), WIDTH, generator=torch.Generator().manual_seed(3))
    for threads in (1, 3):
        optimizer, state = new_optimizer(SETTINGS["presets"], threads, rows=2000)
        idle = state["weights"][1::2].clone()
        optimizer.step([(touched, gradient)], 1e-3, DECAY, 1.0)
        optimizer.flush()
        assert torch.equal(state["weights"][1::2], idle)
        states.append(state)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_rows_are_rounded_to_bf16_as_torch_rounds():
    optimizer, state = new_optimizer(SETTINGS["presets"])
    state["weights"][0, :6] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8), math.inf, math.nan, 3.4e38])
    found = read(optimizer, ALL_ROWS, torch.bfloat16)
    torch.testing.assert_close(found, state["weights"].bfloat16(), rtol=0, atol=0, equal_nan=True)
