import shutil

import pytest

from pretrain.common.errors import UserError
from pretrain.data.run_data import RunData
from tests.support.commands import PRETRAIN, run
from tests.support.small import small_config, write_random_corpus


def test_missing_data_prints_the_command_that_makes_it(tmp_path):
    run([*PRETRAIN, "train", "--config", "ma_tiny", "--ranks", 2], cwd=tmp_path).refused(
        "pretrain prepare --config ma_tiny"
    )
    assert not any(tmp_path.iterdir())


def test_an_id_outside_the_vocabulary_is_caught_before_the_first_step(job, tmp_path):
    job.run(f"data.path={write_random_corpus(tmp_path / 'wide', vocab_size=302)}").refused("token ID 301")
    assert job.step() == 0


def test_prepared_data_without_its_tokenizer_is_refused(prepared, tmp_path):
    shutil.copytree(prepared, tmp_path / "copy", ignore=shutil.ignore_patterns("tokenizer"))
    with pytest.raises(UserError, match="has no tokenizer directory"):
        RunData(small_config(f"data.path={tmp_path / 'copy'}", "model.vocab_size=400"))
