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
