import json
import shutil

import numpy as np
import pytest
import torch

from pretrain.checkpoint import store
from pretrain.compare.curves import read_curve
from pretrain.config.layout import layout_for
from pretrain.config.load import read_config
from pretrain.data.phases import PhasedData
from pretrain.data.run_data import RunData
from pretrain.runs.branch import open_branch
from tests.support.commands import Job, fingerprint_of
from tests.support.models import generated, load
from tests.support.small import write_random_corpus
from tests.support.wandb_files import wandb_steps

RECIPE = ["model.vocab_size=400", "optimizer.schedule=wsd", "optimizer.decay_fraction=0.3", "optimizer.eps=1e-15"]
RECIPE += ["train.steps=12", "checkpoint.milestones=[4]", "checkpoint.keep=1"]
YARN = 'model.rope_scaling={"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 16}'


@pytest.fixture(scope="module")
def parent(tmp_path_factory, prepared):
    job = Job(tmp_path_factory.mktemp("parent"), prepared, *RECIPE)
    job.run().ok()
    before = fingerprint_of(job.path)
    yield job
    assert fingerprint_of(job.path) == before, "a branch never writes to its parent"


@pytest.fixture
def branch(parent, tmp_path, prepared):
    return Job(tmp_path / "branch", prepared, *RECIPE, f"train.branch_from={parent.checkpoints()[4]}")


def test_an_unchanged_branch_is_the_same_run_and_says_where_it_came_from(parent, branch, cli):
    branch.run("wandb.mode=offline", "train.stop_at_step=7").ok()
    branch.run("wandb.mode=offline").ok()
    branch.assert_same_as(parent)
    status = branch.status()
    assert (status["changes"], status["branch"]["parent"], status["branch"]["step"]) == ([], str(parent.path), 4)
    assert status["id"] != status["branch"]["parent_id"] == parent.status()["id"]
    files = sorted(branch.path.glob("wandb/offline-run-*/*.wandb"))
    assert [row["loss"] for file in files for row in wandb_steps(file)] == [line["loss"] for line in parent.metrics()]
    assert f"Branched from {parent.path} at step 4".encode() in files[0].read_bytes()
    page = cli("report", parent.path, branch.path, "--out", branch.folder / "report").ok().out.strip()
    assert f"branched from {parent.path} at step 4" in (branch.folder / page).read_text()


def test_a_branch_in_another_layout(parent, branch):
    branch.run("parallel.tensor=2", ranks=2).ok()
    assert [line["loss"] for line in branch.metrics()] == pytest.approx(
        [own["loss"] for own in parent.metrics()], rel=1e-5
    )


def test_annealing_early_gives_the_run_that_had_that_budget_from_the_start(branch, tmp_path, prepared):
    fresh = Job(tmp_path / "fresh", prepared, *RECIPE)
    for job in (fresh, branch):
        job.run("train.steps=6").ok()
    branch.assert_same_as(fresh)
    assert branch.status()["changes"] == []


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.hidden_size=64", "model.hidden_size: 32 in the parent, 64 here"),
        ("optimizer.name=muon", 'optimizer.name: "adamw" in the parent, "muon" here'),
        ("seed=4", "seed: 3 in the parent, 4 here"),
        ("train.steps=4", "no step to take. Raise train.steps"),
        ("train.stop_at_step=4", "train.stop_at_step=null"),
        ("train.branch_from=nowhere", "neither a checkpoint nor a run"),
        ("train.branch_from={parent}/checkpoints/step-00000008", "The steps that it has now are: 4, 12."),
        ("run_dir={parent}", "outside its parent's"),
        ("run_dir={parent}/inside", "outside its parent's"),
    ],
)
def test_a_branch_that_cannot_work_is_refused_before_the_ranks_start(
    parent, branch, cli, monkeypatch, setting, message
):
    monkeypatch.delattr("pretrain.runs.launching.launch")
    arguments = branch.arguments(setting.format(parent=parent.path))
    cli("train", *arguments).refused(message)
    cli("submit", *arguments, "--nodes", 1, "--gpus-per-node", 0).refused(message)
    assert not branch.path.exists()


def test_another_tokenizer_is_refused(branch, cli, tmp_path, prepared):
    cli(
        "prepare",
        prepared.parent / "text.txt",
        "--out",
        tmp_path / "other",
        "--train-tokenizer",
        380,
        "--split-text",
        "paragraph",
    ).ok()
    cli("train", *branch.arguments(f"data.path={tmp_path / 'other'}")).refused("tokenizer: ", "in the parent")


def test_a_branch_needs_its_parent_only_until_it_has_saved(parent, tmp_path, prepared, cli):
    copy = shutil.copytree(parent.path, tmp_path / "parent")
    branch = Job(tmp_path / "branch", prepared, *RECIPE, f"train.branch_from={store.step_folder(copy, 4)}")
    branch.run("checkpoint.keep=0", "train.stop_at_step=6").ok()
    branch.run("train.stop_at_step=5").ok()
    branch.run(f"train.branch_from={store.step_folder(copy, 12)}").refused("holds a different run", "train.branch_from")
    for other in ("nowhere", "tests/formats/v1/run"):
        cli("submit", *branch.arguments(f"train.branch_from={other}"), "--nodes", 1).refused("is something else")
    shutil.rmtree(store.step_folder(copy, 4))
    branch.run().ok()
    branch.assert_same_as(parent)
    cli("train", *branch.arguments("--from-step=0")).refused("has deleted under checkpoint.keep")
    cli(
        "train",
        *parent.arguments(f"train.branch_from={copy}", f"run_dir={branch.path}", "train.steps=20"),
        "--from-step=0",
    ).ok()
    assert [line["step"] for line in branch.metrics()] == list(range(1, 21))


def test_submitting_warns_of_a_checkpoint_that_may_be_pruned(tmp_path, corpus, cli):
    first = Job(tmp_path / "a", corpus, "train.stop_at_step=2")
    first.run().ok()
    second = Job(tmp_path / "b", corpus, f"train.branch_from={first.checkpoints()[2]}")
    assert "may delete it" in cli("submit", *second.arguments(), "--nodes", 1, "--dry-run").ok().err


def test_other_initial_weights_replace_an_inherited_parent(branch):
    assert read_config(branch.config, ["train.init_from=model"]).train.branch_from is None


def drawn(config, data, history, start, stop):
    """The (corpus, token) pairs that a run predicts between two token counts."""
    length = config.data.seq_len
    corpora, sequences = data.train_after(history).order.at(
        np.arange(history.position(start, length), history.position(stop, length))
    )
    names = data.corpus_fingerprints
    return [(names[c], s * length + t) for c, s in zip(corpora, sequences, strict=True) for t in range(length)]


def test_nothing_repeats_through_changes_of_blend_batch_and_context(tmp_path):
    a, b, c = (write_random_corpus(tmp_path / name, seed=seed) for seed, name in enumerate("abc"))

    def blend(*shares):
        return "data.blend=" + json.dumps([{"path": str(path), "weight": weight} for path, weight in shares])

    generations = [
        [blend((a, 1), (b, 1)), "train.steps=10"],
        [blend((c, 1), (a, 3)), "train.steps=20", "train.global_batch_size=5"],
        [blend((b, 1), (a, 1)), "train.steps=30", "data.seq_len=32"],
    ]
    read, tokens, source = [], 0, []
    for number, settings in enumerate(generations):
        job = Job(tmp_path / f"run{number}", a, *settings, *source)
        if number == 2:
            job.run("train.stop_at_step=23").ok()
        job.run().ok()
        saved = store.read_metadata(job.checkpoints()[10 * number + 10])
        data = RunData(saved.config)
        read += drawn(saved.config, data, saved.place.history, tokens, saved.train_state.tokens)
        tokens, source = saved.train_state.tokens, [f"train.branch_from={job.path}"]
    assert len(set(read)) == len(read) == tokens == 10 * (7 * 16 + 5 * 16 + 7 * 32)
    assert [line["step"] for line in job.metrics()] == list(range(1, 31))
    assert job.metrics()[19]["val_text"] == job.metrics()[-1]["val_text"] != job.metrics()[17]["val_text"]
    assert "after step 20, data.seq_len: 16 before, 32 after" in job.status()["changes"]


def test_a_branch_trains_on_what_comes_next_in_its_corpus(parent, branch, tmp_path, prepared):
    """The second part of the blend has so little weight that it is never drawn."""
    shares = [
        {"path": str(write_random_corpus(tmp_path / "other")), "weight": 1e-9},
        {"path": str(prepared), "weight": 1},
    ]
    branch.run(f"data.blend={json.dumps(shares)}", "validation.every_steps=0").ok()
    assert [line["loss"] for line in branch.metrics()] == [line["loss"] for line in parent.metrics()]


def test_a_first_release_checkpoint_can_be_branched(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree("tests/formats/v1", tmp_path / "sample"))
    settings = ["run_dir=new", "train.branch_from=run", "train.stop_at_step=null", "data.seq_len=32"]
    config = read_config("run", settings)
    start = open_branch(config, PhasedData(config), PhasedData(config).origin)
    (reading,) = start.metadata.place.history.readings.values()
    assert reading.stretches[0].draws == 2 * config.train.global_batch_size
    assert [record["step"] for record in start.records] == [1, 2]


def test_a_longer_context_reaches_the_export(branch, cli):
    branch.run("data.seq_len=32", YARN).ok()
    curve = read_curve(branch.path, "validation")
    assert (curve.tokens[0], curve.flops_per_token) == (4 * 7 * 16, None)
    branch.run("data.seq_len=32").refused("holds a different run", "model.rope_scaling")
    cli("export", branch.path, "--out", branch.folder / "export").ok()
    model, config = load(branch.folder / "export"), read_config(branch.path)
    assert model.config.recipe["train.tokens"] == branch.metrics()[-1]["tokens"]
    assert (model.config.max_position_embeddings, model.config.rope_parameters["rope_type"]) == (32, "yarn")
    torch.testing.assert_close(generated(load(branch.folder / "export", recall=True)), generated(model))
    (batch,) = RunData(config).held_out_batches("val", layout_for(config, 1), 0)
    logits = model(torch.from_numpy(batch.input_ids).flatten(0, 1)).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten())
    assert loss.item() == pytest.approx(branch.metrics()[-1]["val_loss"], rel=1e-6)


@pytest.mark.parametrize("named", ["", "checkpoints/step-00000004"], ids=["a run", "a checkpoint"])
def test_another_run_in_the_parents_place_is_noticed(cli, tmp_path, prepared, named):
    parent = Job(tmp_path / "parent", prepared, *RECIPE, "checkpoint.milestones=[]")
    parent.run("train.stop_at_step=4").ok()
    branch = Job(tmp_path / "branch", prepared, *RECIPE, f"train.branch_from={parent.path / named}")
    branch.run("train.stop_at_step=6").ok()
    for settings, is_same in (([], True), (["optimizer.lr=0.02"], False)):
        for until in (["train.stop_at_step=4"], []):  # the second prunes the checkpoint
            shutil.rmtree(parent.path)
            parent.run(*settings, *until).ok()
            verdict = cli("verify", branch.path)
            assert ("train.branch_from" not in verdict.out, verdict.code == 0) == (is_same, is_same)
    branch.run().refused("train.branch_from=null")
    branch.run("train.branch_from=null").ok()
