"""`export --tables` and `--cache`."""

import torch

from pretrain.evaluation.evaluated_model import load_for_evaluation
from tests.support.models import generated, load


def choices(model):
    return model.host_tables and ("mapped" if model.host_tables.mapped else "host"), model.recall


def test_they_are_defaults_that_an_argument_overrides(exports, cli, tmp_path):
    cli("export", exports(), "--out", tmp_path / "a", "--tables", "host", "--cache", "recall").ok()
    stored, plain = load(tmp_path / "a"), load(tmp_path / "a", tables="device", recall=False)
    assert (choices(stored), choices(plain)) == (("host", True), (None, False))
    assert torch.equal(generated(stored)[0], generated(plain)[0])
    assert 'defaults are `tables="host", recall=True`' in (tmp_path / "a" / "README.md").read_text()
    assert choices(load_for_evaluation(str(tmp_path / "a"), tmp_path / "out", None).model) == ("host", True)

    plain.save_pretrained(tmp_path / "saved")
    assert choices(load(tmp_path / "saved")) == ("host", True), "an override is for one load"
    cli("export", tmp_path / "a", "--out", tmp_path / "b", "--tables", "mapped").ok()
    assert choices(load(tmp_path / "b")) == ("mapped", True)
    (tmp_path / "text.txt").write_text("The state of the union is strong. " * 3)
    cli("inspect", tmp_path / "a", tmp_path / "text.txt", "--out", tmp_path / "page").ok()


def test_what_the_model_cannot_do_is_refused_before_it_is_stored(exports, cli, tmp_path):
    llama, projected = exports("model.attention=standard"), exports("model.value_source=projection")
    cli("export", llama, "--out", tmp_path / "a", "--tables", "host").refused("has none")
    cli("export", projected, "--out", tmp_path / "a", "--cache", "recall").refused("need the hidden state")
    assert not (tmp_path / "a").exists()
