"""We delete or replace only what we wrote, unchanged since, and can make again."""

import json
import shutil

import pytest

from pretrain.common import ownership
from pretrain.common.errors import UserError
from pretrain.common.ownership import Outputs, published_folder
from pretrain.hf.export import writer
from tests.support.commands import Job, fingerprint_of
from tests.support.models import random_export
from tests.support.runs import write_run
from tests.support.texts import json_lines, paragraphs


def set_aside_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("set-aside/**/*") if path.is_file()}


def test_our_own_files_are_replaced_and_stale_ones_go(tmp_path):
    Outputs(tmp_path, "x").publish({"x.json": b"1", "old.png": b"1", "edited.png": b"1"})
    (tmp_path / "edited.png").write_text("mine")
    Outputs(tmp_path, "x").publish({"x.json": b"2"})
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {"x.json": "2", "edited.png": "mine"}


@pytest.mark.parametrize("how", ["never ours", "edited", "appears meanwhile", "a link"])
def test_a_file_in_the_way_stops_everything(tmp_path, how):
    if how == "edited":
        Outputs(tmp_path, "x").publish({"x.json": b"1", "x.png": b"1"})
    outputs = Outputs(tmp_path, "x", ["x.json", "x.png"])
    if how == "a link":
        (tmp_path / "x.png").symlink_to("nowhere")
    else:
        (tmp_path / "x.png").write_text("mine")
    before = fingerprint_of(tmp_path)
    with pytest.raises(UserError, match=r"x\.png would be replaced"):
        outputs.publish({"x.json": b"2", "x.png": b"2"})
    with pytest.raises(UserError, match=r"x\.png would be replaced"):
        Outputs(tmp_path, "x", ["x.json", "x.png"])
    assert fingerprint_of(tmp_path) == before


def test_files_are_still_ours_after_a_kill_between_them(tmp_path, monkeypatch):
    Outputs(tmp_path, "x").publish({"a": b"1", "b": b"1"})
    write = ownership.write_bytes
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ownership, "write_bytes", lambda path, content: 1 / (path.name == "a") and write(path, content))
        Outputs(tmp_path, "x").publish({"a": b"2", "b": b"2"})
    Outputs(tmp_path, "x", ["a", "b"]).publish({"a": b"3", "b": b"3"})
    assert (tmp_path / "b").read_text() == "3"


def test_a_record_cannot_name_files_outside_its_folder(tmp_path):
    Outputs(tmp_path, "x").publish({"thesis.tex": b"1"})
    record = json.loads((tmp_path / Outputs.record_name("x")).read_text())
    record["files"] = dict.fromkeys(["../thesis.tex", str(tmp_path / "thesis.tex")], record["files"]["thesis.tex"])
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent" / Outputs.record_name("x")).write_text(json.dumps(record))
    Outputs(tmp_path / "sent", "x").publish({"x.json": b"1"})
    assert (tmp_path / "thesis.tex").exists()


def test_an_earlier_releases_result_is_set_aside(tmp_path):
    (tmp_path / "x.json").write_text('{"format_version": 1}')
    (tmp_path / "x.png").write_text("old")
    Outputs(tmp_path, "x", ["x.json", "x.png"]).publish({"x.json": b"2", "x.png": b"2"})
    assert set_aside_in(tmp_path) == {"x.json": b'{"format_version": 1}', "x.png": b"old"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report", "figures/loss.pdf"),
        ("report", "tables/runs.tex"),
        ("report", "provenance.json"),
        ("efficiency", "efficiency.csv"),
    ],
)
def test_analyses_leave_a_papers_own_files(cli, tmp_path, command, name):
    runs, out = [write_run(tmp_path / "a"), write_run(tmp_path / "b", 1.2)], tmp_path / "paper"
    words = [command, *(runs if command == "report" else ["--baseline", runs[0], "--candidate", runs[1]]), "--out", out]
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    cli(*words).refused(out / name)
    assert fingerprint_of(out) == {name: b"mine"}


def test_a_report_of_runs_that_are_gone_is_kept(cli, tmp_path):
    first, out = write_run(tmp_path / "a"), tmp_path / "out"
    for _ in range(2):
        cli("report", first, "--out", out).ok()
    page = (out / "report.html").read_bytes()
    assert not set_aside_in(out)
    shutil.rmtree(first)
    cli("report", write_run(tmp_path / "b"), "--out", out).ok()
    assert set_aside_in(out)["report.html"] == page


def test_scoring_keeps_the_last_trace_of_other_weights(cli, tmp_path, prepared):
    (text := tmp_path / "a.txt").write_text(paragraphs(1)[0])
    exported, out = random_export(tmp_path / "first", prepared)[0], tmp_path / "out"
    for _ in range(2):
        cli("loss", tmp_path / "first" / "run", text, "--out", out).ok()
    score = (out / "loss.json").read_bytes()
    assert not set_aside_in(out)
    shutil.rmtree(tmp_path / "first" / "run")
    random_export(tmp_path / "second", prepared, "model.gate=true")
    cli("loss", tmp_path / "second" / "run", text, "--out", out).ok()
    assert set_aside_in(out)["loss.json"] == score
    assert set_aside_in(out)["model.safetensors"] == (exported / "model.safetensors").read_bytes()
    (out / "inspect.html").write_text("mine")
    cli("inspect", exported, text, "--out", out).refused("inspect.html would be replaced")


def test_what_appears_during_an_export_stays(cli, tmp_path, prepared, monkeypatch):
    random_export(tmp_path, prepared)
    (out := tmp_path / "out").mkdir()

    def meanwhile(*_):
        for name in ("notes.txt", "config.json"):
            (out / name).write_text("mine")

    monkeypatch.setattr(writer, "check_export", meanwhile)
    cli("export", tmp_path / "run", "--out", out).ok()
    assert ((out / "notes.txt").read_text(), set_aside_in(out)) == ("mine", {"config.json": b"mine"})
    cli("verify", out).ok()


def test_overwrite_replaces_an_export_but_not_what_was_done_to_it(cli, tmp_path, prepared):
    out = random_export(tmp_path, prepared)[0]
    again = ["export", tmp_path / "run", "--out", out, "--overwrite", "--dtype", "bf16"]
    (out / "plots").mkdir()
    (out / ".git/refs/heads").mkdir(parents=True)
    for name in ("plots/a.png", "README.md"):
        (out / name).write_text("mine")
    cli(*again).ok()
    assert (out / ".git/refs/heads").is_dir()
    assert ((out / "plots/a.png").read_text(), set_aside_in(out)) == ("mine", {"README.md": b"mine"})
    for name in ("chat_template.jinja", "model.safetensors"):
        (out / name).write_text("tuned")
        before = fingerprint_of(out)
        cli(*again).refused(name, "would be replaced")
        assert fingerprint_of(out) == before
        (out / name).unlink()


def test_files_that_a_killed_swap_left_come_back(tmp_path):
    (left := tmp_path / ".out.0123abcd.replaced").mkdir()
    (left / "notes.txt").write_text("mine")
    with published_folder(tmp_path / "out") as draft:
        (draft / "new").write_text("new")
    assert fingerprint_of(tmp_path) == {"out/new": b"new", "out/notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["metrics.jsonl", "status.json", "config.json"])
def test_another_programs_directory_is_no_run(job, name):
    job.path.mkdir()
    (job.path / name).write_text('{"tokens": 1}')
    job.run().refused(name, "not a run directory")
    assert fingerprint_of(job.path) == {name: b'{"tokens": 1}'}


def test_pruning_spares_a_finished_model_and_what_the_user_has_touched(tmp_path, corpus):
    job = Job(tmp_path, corpus, "checkpoint.every_steps=1", "checkpoint.keep=4")
    job.run("train.steps=4").ok()
    saved = job.checkpoints()
    (saved[1] / "notes.txt").write_text("mine")
    (saved[2] / "__0_0.distcp").write_text("surgery")
    (saved[3] / "__0_0.distcp").touch()
    job.run("train.steps=9", "checkpoint.keep=2").ok()
    assert list(job.checkpoints()) == [9, 8, 4, 2, 1]


def test_prepare_leaves_a_directory_that_only_looks_like_its_own(cli, tmp_path, prepared):
    (source := tmp_path / "a.jsonl").write_bytes(json_lines(paragraphs(20)))
    for name in ("unfinished/draft.txt", "train/a.txt"):
        (tmp_path / "out" / name).parent.mkdir(parents=True)
        (tmp_path / "out" / name).write_text("mine")
    cli("prepare", source, "--out", tmp_path / "out", "--tokenizer", prepared).refused("did not write")
    assert len(fingerprint_of(tmp_path / "out")) == 2


def test_prepare_keeps_an_edited_tokenizer_when_it_restores_its_own(cli, tmp_path, prepared):
    (source := tmp_path / "a.jsonl").write_bytes(json_lines(paragraphs(20)))
    words = ["prepare", source, "--out", tmp_path / "out", "--tokenizer", prepared]
    cli(*words).ok()
    (tmp_path / "out" / "tokenizer" / "tokenizer_config.json").write_text('{"chat_template": "mine"}')
    cli(*words).ok()
    assert set_aside_in(tmp_path / ".out.changed")["tokenizer_config.json"] == b'{"chat_template": "mine"}'
    cli("verify", tmp_path / "out").ok()
