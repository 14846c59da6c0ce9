import pytest

from pretrain.checkpoint.store import CheckpointMetadata, TrainState
from pretrain.common.errors import UserError
from pretrain.runs.resume import check_continuation
from tests.support.small import small_config


def resume(step, before, after):
    saved = CheckpointMetadata(TrainState(step, step * 112, step), small_config(*before), {})
    check_continuation(saved, small_config(*before, *after), {}, allow_changes=True)


def test_the_optimizer_cannot_change_within_a_run():
    with pytest.raises(UserError, match=r'optimizer\.name: "muon" in the checkpoint, "adamw" now'):
        resume(2, ["optimizer.name=muon"], ["optimizer.name=adamw"])


@pytest.mark.parametrize(("step", "warns"), [(8, False), (9, True)])
def test_a_longer_budget_changes_nothing_before_the_decay(messages, step, warns):
    resume(step, ["optimizer.schedule=wsd", "train.steps=10"], ["train.steps=20"])
    assert ("The result will differ" in messages.text) == warns
