import json

from pretrain.config.load import extending, load_config, presets


def test_presets_lists_each_with_its_size(cli):
    rows = {line.split()[0]: line.split()[1:] for line in cli("presets").ok().out.splitlines()[1:]}
    assert list(rows) == list(presets())
    assert rows["ma_tiny_modern"] == ["memory", "128", "4", "muon", "2.8M", "1.0M", "0.5M"]


def test_a_printed_config_loads_as_the_same_config(cli, tmp_path):
    (tmp_path / "all.json").write_text(cli("config", "--config", "ma_2048_20B", "--set", "seed=7").ok().out)
    assert "extends" not in json.loads((tmp_path / "all.json").read_text())
    assert load_config(tmp_path / "all.json") == load_config("ma_2048_20B", ["seed=7"])


def test_what_differs_between_configs_and_runs(cli, tmp_path):
    def differing(*words):
        return [line.split() for line in cli("config", "--config", *words).ok().out.splitlines()[1:]]

    assert differing("ma_tiny", "--set", "seed=1", "--against", "std_tiny") == [
        ["run_dir", '"runs/ma_tiny"', '"runs/std_tiny"'],
        ["seed", "1", "42"],
        ["model.attention", '"memory"', '"standard"'],
    ]
    run = "tests/formats/v1/run"
    assert differing(run, "--set", "optimizer.clip=3", "--against", f"{run}/config.json")[0][:2] == [
        "optimizer.clip",
        "3.0",
    ]
    assert "are the same" in cli("config", "--config", run, "--against", run).ok().out


def test_a_config_elsewhere_can_extend_a_run(tmp_path):
    (tmp_path / "tuned.json").write_text(json.dumps(extending("tests/formats/v1/run", ["seed=1"], tmp_path)))
    assert load_config(tmp_path / "tuned.json").model == load_config("tests/formats/v1/run").model
