import pytest

from pretrain.checkpoint.store import TrainState
from pretrain.runs.schedule import Schedule
from tests.support.small import small_config


def test_the_schedule():
    schedule = Schedule(small_config("train.steps=12", "train.stop_at_step=4"), TrainState())
    assert [schedule.lr(step) for step in (1, 2, 7, 12)] == pytest.approx([0.005, 0.01, 0.0055, 0.001])
    assert (schedule.stop_step, schedule.last_step) == (4, 12)


def test_a_budget_in_tokens_survives_a_change_of_batch():
    doubled = Schedule(
        small_config("train.tokens=2240", "train.global_batch_size=14"), TrainState(step=10, tokens=1120)
    )
    assert doubled.last_step == 15
    assert doubled.lr(15) == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("fraction", "rates"),
    [(0.25, [5, 10, 10, 7, 4, 1]), (0, [5, 10, 10, 10, 10, 10]), (1, [5, 8.5, 3.25, 2.5, 1.75, 1])],
)
def test_warmup_stable_decay(fraction, rates):
    config = small_config("train.steps=12", "optimizer.schedule=wsd", f"optimizer.decay_fraction={fraction}")
    assert [1000 * Schedule(config, TrainState()).lr(step) for step in (1, 2, 9, 10, 11, 12)] == pytest.approx(rates)


@pytest.mark.parametrize("batch", [1, 3, 28])
@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
@pytest.mark.parametrize("stop", [8, 20])
def test_the_rate_depends_on_the_tokens_whatever_the_batch(batch, schedule, stop):
    settings = ["train.tokens=4480", "optimizer.warmup_steps=16", f"optimizer.schedule={schedule}"]
    # Steps of one sequence reach every count of tokens that the others can.
    fine = Schedule(small_config(*settings, "train.global_batch_size=1", "optimizer.warmup_steps=112"), TrainState())
    state = TrainState(stop, stop * 112, schedule_tokens_per_step=112)
    changed = Schedule(small_config(*settings, f"train.global_batch_size={batch}"), state)
    steps = range(stop + 1, changed.last_step + 1)
    assert [changed.lr(step) for step in steps] == pytest.approx(
        [fine.lr(stop * 7 + (step - stop) * batch) for step in steps]
    )
    assert changed.lr(changed.last_step) == pytest.approx(0.001)
