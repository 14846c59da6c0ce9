"""What a release has stored must open in every later one. The samples are never rewritten.

Each is a run at DP2 that stopped at step 2, with its data and export. expected.json has what it went on to do.
v2's checkpoint has idle table rows. v3's has Muon's state, tied embeddings and a head_dim of its own.
v4's records what it was made from, and a change of batch after step 1.
v5 is an export alone: v4's, with 4-bit tables. v6 is an export with n-grams, Engram and per-layer embeddings.
v7 is a branch with a longer context, scaled RoPE and a plugin, whose parent is gone.
v8 has conversations, phases, skipped batches, row-wise tables and merged tokens, and stores its export's defaults.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from pretrain.checkpoint import store
from pretrain.compare.curves import read_curve
from pretrain.hf.folder.origin import origin_and_changes
from tests.support.commands import PRETRAIN, run_forked
from tests.support.models import load


@pytest.fixture(params=["v1", "v2", "v3", "v4", "v7", "v8"])
def sample(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PRETRAIN_TRUST_PLUGINS", str(int(request.param == "v7")))
    folder = shutil.copytree(Path(__file__).parent / request.param, tmp_path / "sample")
    return folder, json.loads((folder / "expected.json").read_text())


def test_a_stored_run_goes_on_with_its_stored_data(request, sample):
    folder, expected = sample
    command = [*PRETRAIN, "train", "--config", "run/config.json", "--set", "train.stop_at_step=null"]
    update = "dense" if request.node.callspec.params["sample"] == "v1" else "touched"
    assert f"{update} table update" in run_forked(command, cwd=folder).ok().err
    assert read_curve(folder / "run", "training").loss.tolist() == pytest.approx(expected["losses"], rel=1e-5)


def test_a_stored_export_and_checkpoint_give_their_logits(cli, sample):
    folder, expected = sample
    cli("export", folder / "run", "--out", folder / "again").ok()
    for export in ("export", "again"):
        logits = load(folder / export)(torch.tensor([[1, 280, 290, 280]])).logits[0, -1, :8]
        assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)


def test_stored_data_and_runs_pass_the_full_check(cli, sample, monkeypatch):
    monkeypatch.chdir(sample[0])
    cli("verify", "data", "run").ok()


def test_a_stored_export_is_tied_to_its_checkpoint():
    folder = Path(__file__).parent / "v4"
    origin, changes = origin_and_changes(folder / "export")
    assert origin["checkpoint"] == store.digest_of(store.step_folder(folder / "run", 2))
    assert all(name.endswith(".py") for name in changes), "the samples leave out an export's copy of the code"


def test_one_command_brings_a_first_release_export_up_to_date(cli, tmp_path):
    old, ids = Path(__file__).parent / "v1" / "export", torch.tensor([[1, 280, 290, 280]])
    cli("export", old, "--out", tmp_path / "new").ok()
    assert torch.equal(load(tmp_path / "new")(ids).logits, load(old)(ids).logits)
    assert "AutoModel" in json.loads((tmp_path / "new" / "config.json").read_text())["auto_map"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "new")
    assert tokenizer("hi" + tokenizer.eos_token).input_ids[-1] == tokenizer.eos_token_id


@pytest.mark.parametrize("tables", ["device", "mapped"])
@pytest.mark.parametrize("version", ["v5", "v6"])
def test_a_stored_export_alone_gives_its_logits(version, tables):
    folder = Path(__file__).parent / version
    logits = load(folder / "export", tables=tables)(torch.tensor([[1, 280, 290, 280]])).logits[0, -1, :8]
    assert logits.tolist() == pytest.approx(json.loads((folder / "expected.json").read_text())["logits"], abs=1e-5)
