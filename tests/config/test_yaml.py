import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import UserError
from pretrain.common.yaml_files import read_settings
from pretrain.config.load import load_config, presets
from pretrain.study.spec import load_spec


def read(folder, text, **options):
    (folder / "a.yaml").write_text(text, **options)
    return read_settings(folder / "a.yaml")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3e-4", 3e-4), ("1E9", 1e9), (".5", 0.5), ("-2.", -2.0), ("10_000", 10_000), ("010", 10)],
        *[("True", True), ("false", False), ("null", None), ("", None), ("'3e-4'", "3e-4"), ("no", "no")],
        *[("24:00:00", "24:00:00"), ("2026-12-01", "2026-12-01"), ("1.2.3", "1.2.3"), ("none", "none")],
    ],
)
def test_a_value_means_what_it_looks_like(tmp_path, text, value):
    found = read(tmp_path, f"key: {text}  # a comment")["key"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_yaml_config_extends_a_preset_and_is_extended(tmp_path, encoding, newline):
    read(
        tmp_path,
        "---\nextends: ma_tiny\noptimizer:\n  lr: 3e-4\ntrain: {tokens: 2e6}",
        encoding=encoding,
        newline=newline,
    )
    (tmp_path / "b.json").write_text('{"extends": "a.yaml"}')
    wanted = load_config("ma_tiny", ["optimizer.lr=3e-4", "train.tokens=2e6", "run_dir=runs/b"])
    assert load_config(tmp_path / "b.json") == wanted


def test_every_shipped_file_reads_the_same_as_yaml(tmp_path):
    for path in presets().values():
        assert read(tmp_path, path.read_text()) == json.loads(path.read_text())
    spec, path = load_spec("cpu_tuned")
    (tmp_path / "sweep.yml").write_text(yaml.safe_dump(json.loads(path.read_text())))
    assert load_spec(str(tmp_path / "sweep.yml"))[0] == spec


def test_anchors_and_merges(tmp_path):
    found = read(tmp_path, "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: *b")
    assert (found["c"], found["d"]) == ({"x": 3, "y": 1, "z": 2}, {"y": 2, "z": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 1\n  steps: 2", 'line 3: the YAML is invalid (found duplicate key "steps"'),
        ("train:\n\tsteps: 1", "line 2: the YAML is invalid"),
        ("seed:\N{NO-BREAK SPACE}1\nrun_dir: a", "line 2: the YAML is invalid"),
        ("seed: 1\n---\nseed: 2", "found another document"),
        ("seed: !!python/name:os.system ''", "could not determine a constructor"),
        ("[a]: 1", "keys must be str"),
        ("a: {<<: 1}", "for merging"),
        ("a: &a [*a]", "Circular reference"),
        ("a: " + "[" * 2000, "nested more than 100"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "limit of 4 MiB"),
        ('a: "\\UFFFFFFFF"', "the YAML is invalid"),
        ("%YAML 1.7\n---\na: 1", "the YAML is invalid"),
        ("a: !!bool maybe", "the YAML is invalid"),
        ("#" * 2**20, "over the limit of 512 KiB"),
        ("", "must hold keys and values"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_names_its_fault(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(tmp_path, text)


@given(st.text(":-[]{}&*!|>'\"%#,? \n\tae1.<", max_size=30))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    try:
        assert json.dumps(read(tmp_path_factory.getbasetemp(), text)).startswith("{")
    except UserError as error:
        assert "a.yaml" in str(error)


def test_a_key_may_have_dots_as_in_set(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "extends: ma_tiny\noptimizer.lr: 1e-4\noptimizer: {clip: 2}\ntrain.tokens: 99"
    )
    assert load_config(file, ["run_dir=a"]) == load_config(
        "ma_tiny", ["run_dir=a", "optimizer.lr=1e-4", "optimizer.clip=2", "train.tokens=99"]
    )
    file.write_text("extends: ma_tiny\noptimizer.lr: 1e-4\noptimizer: {lr: 2}")
    with pytest.raises(UserError, match=r"sets optimizer\.lr twice"):
        load_config(file)
