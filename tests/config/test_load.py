import re

import pytest

from pretrain.common.errors import UserError
from pretrain.config.layout import Layout, layout_for
from pretrain.config.load import load_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "é x.json").write_text('{"extends": "ma_tiny",\r\n"train": {"tokens": 2e10}}', encoding=encoding)
    config = load_config(tmp_path / "é x.json")
    assert (config.train.tokens, config.train.steps, config.run_dir) == (20_000_000_000, None, "runs/é x")


def test_the_command_line_wins_and_one_budget_replaces_the_other():
    config = load_config(
        "configs/ma_2048_20B.json", ["train.steps=10_000", "optimizer.lr=.5", "run_dir=2026", "train.compile=False"]
    )
    assert (config.total_steps, config.train.tokens, config.optimizer.lr) == (10_000, None, 0.5)
    assert (config.run_dir, config.train.compile) == ("2026", False)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hiden_size=8", "Did you mean model.hidden_size?"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("optimiser.lr=1", "Did you mean optimizer?"),
        ('data.blend=[{"path": "a", "wieght": 1}]', "Did you mean data.blend.weight?"),
        ("train.steps=many", 'train.steps should be a valid integer, not "many"'),
        ("train.steps=1.5", "train.steps should be a valid integer"),
        ("train.steps=true", "train.steps should be a valid integer"),
        ("optimizer.lr=NaN", "finite"),
        ("train.precision=fp16", "'bf16', 'fp32' or 'fp8'"),
        ("model.num_kv_heads=3", "Choose one of 1, 2, 4"),
        ("model.memory_mix=blend", "not one of add, lerp, scale"),
        ("model.memory_layers=[4]", "from 0 to 3"),
        ('model={"attention": "standard", "memory_norm": false}', "standard attention has no tables"),
        ("seed", "--set takes KEY=VALUE"),
    ],
)
def test_a_bad_setting_names_its_cure(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("ma_tiny", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"seed": 1,\n"a" 2}', r"a\.json, line 3"),
        ('{"extends": "b.json"}', r"cycle: .*a\.json -> .*b\.json -> .*a\.json"),
        ('{"seed": 1, "seed": 2}', "'seed' twice"),
        ('{"extends": "ma_tinny"}', "Did you mean ma_tiny"),
        ('{"format_version": 2}', "Upgrade pretrain"),
        ("[]", "one JSON object"),
    ],
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    (tmp_path / "b.json").write_text('{"extends": "a.json"}')
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "a.json")


def test_layouts():
    assert layout_for(load_config("ma_1024_mha_10B"), 3) == Layout(1, data=3, micro_batch_size=8, accumulation=11)
    with pytest.raises(UserError, match="Set it to 1, 2 or 4"):
        layout_for(load_config("ma_tiny", ["parallel.tensor=3"]), 3)
    with pytest.raises(UserError, match=r"Start a multiple of 2 ranks, or set parallel\.tensor to 1"):
        layout_for(load_config("ma_2048_20B"), 3)
