import sys

import pytest

from tests.support.commands import ROOT, imported_by, run


@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["plan", "--config", "ma_2048_20B"],
        ["submit", "--config", "ma_2048_20B", "--nodes", "1", "--dry-run"],
    ],
)
def test_light_commands_need_no_torch(words):
    assert "torch" not in imported_by(
        f"from pretrain.cli.main import commands\ncommands({words}, standalone_mode=False)"
    )


def test_training_needs_neither_datasets_nor_lm_eval():
    assert not {"datasets", "lm_eval"} & imported_by("import pretrain.train.rank, pretrain.train.loop")


@pytest.mark.parametrize(
    ("script", "command"),
    [
        ("prepare_data", "prepare"),
        ("export_checkpoint", "export"),
        ("run_eval", "eval"),
        ("run_niah", "niah"),
        ("token_efficiency", "efficiency"),
    ],
)
def test_the_scripts_are_the_commands(script, command):
    assert (
        run([sys.executable, ROOT / "tools" / f"{script}.py", "--help"])
        .ok()
        .out.startswith(f"Usage: pretrain {command} ")
    )
