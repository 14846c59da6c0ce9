"""Phases and skipped batches, and the commands that show and change them."""

import json
import re

import pytest
import torch

from pretrain.config.load import read_config
from pretrain.data.phases import PhasedData
from pretrain.data.place import DataPlace
from pretrain.runs.batch_text import batch_text
from pretrain.train.job import EXIT_FILE_VARIABLE
from tests.support.commands import Job
from tests.support.small import small_config, write_random_corpus

RECIPE = ["model.vocab_size=400", "train.tokens=2000", "optimizer.eps=1e-15", "checkpoint.milestones=[5,9]"]
RECIPE += ["data.skip_batches=[[3,4],[8,8],[14,15]]", "optimizer.name=muon"]
SLOW_AT_A_NEW_LENGTH = """
import functools, time

def register(parts):
    parts.value_rule("slow", slow)

def slow(context, memory, weight):
    if memory.shape[1] == 40:
        compile_once()
    return context + memory

@functools.cache
def compile_once():
    print("compiling", flush=True)
    time.sleep(8)
"""


def setting(phases):
    return f"data.phases={json.dumps(phases)}"


@pytest.fixture(scope="module")
def phases(prepared, chats):
    """Steps 1 to 5 have 112 tokens, 6 to 9 have 80, and the rest 160."""
    blend = [{"path": str(chats), "weight": 1}, {"path": str(prepared), "weight": 2}]
    return [{"after_tokens": 500, "blend": blend, "global_batch_size": 5}, {"after_tokens": 880, "seq_len": 32}]


@pytest.fixture(scope="module")
def phased(tmp_path_factory, prepared, phases):
    job = Job(tmp_path_factory.mktemp("phased"), prepared, *RECIPE, setting(phases))
    job.log = job.run().ok().err
    return job


def assert_same_training(first, second):
    keys = ("step", "tokens", "loss", "grad_norm", "lr", "batch")
    assert [[line.get(key) for key in keys] for line in first.metrics()] == [
        [line.get(key) for key in keys] for line in second.metrics()
    ]
    assert first.metrics()[-1]["val_loss"] == second.metrics()[-1]["val_loss"]
    torch.testing.assert_close(first.state(), second.state(), rtol=0, atol=0)


def test_phases_give_the_branches_that_they_replace(phased, phases, tmp_path, prepared):
    second = [f"data.blend={json.dumps(phases[0]['blend'])}", "train.global_batch_size=5"]
    a = Job(tmp_path / "a", prepared, *RECIPE, "train.stop_at_step=5")
    b = Job(tmp_path / "b", prepared, *RECIPE, *second, f"train.branch_from={a.path}", "train.stop_at_step=9")
    c = Job(tmp_path / "c", prepared, *RECIPE, *second, f"train.branch_from={b.path}", "data.seq_len=32")
    for job in (a, b, c):
        job.run().ok()
    assert_same_training(phased, c)
    assert [line["phase"] for line in phased.metrics()] == [1] * 5 + [2] * 4 + [3] * 7
    assert (phased.status()["changes"], phased.status()["spikes"]) == ([], [])
    assert len({line["val_text"] for line in phased.metrics() if "val_text" in line}) == 3


def test_a_branch_of_a_phased_run_goes_on_through_its_phases(phased, phases, tmp_path, prepared):
    branch = Job(tmp_path, prepared, *RECIPE, setting(phases), f"train.branch_from={phased.checkpoints()[9]}")
    branch.run().ok()
    assert_same_training(phased, branch)


def test_later_phases_and_batches_can_be_edited_and_earlier_ones_cannot(phased, phases, tmp_path, prepared, cli):
    job = Job(tmp_path, prepared, *RECIPE, setting(phases))
    job.run(
        setting([phases[0], {"after_tokens": 999, "seq_len": 8}]),
        "data.skip_batches=[[3,4],[8,8]]",
        "train.stop_at_step=7",
    ).ok()
    other_blend = [phases[0] | {"blend": phases[0]["blend"][:1]}, phases[1]]
    too_early = [phases[0], {"after_tokens": 640, "seq_len": 32}]
    job.run(setting(other_blend)).refused("data fingerprint of phase 2")
    job.run(setting(too_early)).refused("changes what it has trained on", "data.phases")
    job.run("data.skip_batches=[[3,4]]", "--allow-changes").refused("data.skip_batches", "--from-step")
    job.run(ranks=2).ok()
    assert [line["loss"] for line in job.metrics()] == pytest.approx(
        [line["loss"] for line in phased.metrics()], rel=1e-4
    )
    assert job.status()["changes"] == []


def test_every_phase_is_checked_before_anything_starts(phases, tmp_path, prepared, cli):
    job = Job(tmp_path, prepared, *RECIPE, "parallel.context=2")
    missing = setting([phases[0], {"after_tokens": 900, "blend": [{"path": str(tmp_path / "none"), "weight": 1}]}])
    cli("submit", *job.arguments(missing), "--nodes", 1).refused("In phase 3", "no prepared data")
    odd = setting([{"after_tokens": 9, "seq_len": 17}])
    cli("submit", *job.arguments(odd), "--nodes", 1).refused("In phase 2", "does not divide")
    cli("plan", *job.arguments(setting(phases[::-1]))).refused("a higher after_tokens")
    cli("plan", *job.arguments("data.skip_batches=[[5,3]]")).refused("[first, last]")
    assert not job.path.exists()


def test_the_plan_and_the_card_and_the_log_give_every_phase(phased, cli, tmp_path):
    plan = json.loads(cli("plan", *phased.arguments(), "--gpus", 1, "--json").ok().out)
    assert [(phase["steps"], phase["tokens"]) for phase in plan["phases"]] == [(5, 560), (4, 320), (7, 1120)]
    assert (plan["steps"], plan["hours"]) == (16, sum(phase["hours"] for phase in plan["phases"]))
    assert "5 × 32" in cli("plan", *phased.arguments(), "--gpus", 1).ok().out

    cli("export", phased.path, "--out", tmp_path / "last").ok()
    config = json.loads((tmp_path / "last" / "config.json").read_text())
    listed = [(own["from_tokens"], own["to_tokens"], own["seq_len"]) for own in config["training_data"]["phases"]]
    assert (listed, config["max_position_embeddings"]) == ([(0, 560, 16), (560, 880, 16), (880, 2000, 32)], 32)
    card = (tmp_path / "last" / "README.md").read_text()
    assert ('"phase": 3' in card, "has conversations" in card, str(tmp_path.parent) in card) == (True, True, False)
    cli("export", phased.checkpoints()[5], "--out", tmp_path / "first").ok()
    assert [(tmp_path / name / "chat_template.jinja").exists() for name in ("first", "last")] == [False, True]
    cli("verify", phased.path).ok()

    assert "Phase 3 begins with step 10: 5 sequences of 32 tokens" in phased.log
    last = phased.metrics()[-1]
    assert last["muon_lr"] == pytest.approx(2 * last["lr"])
    assert f"lr {last['lr']:.2e}  muon_lr {last['muon_lr']:.2e}" in phased.log


def test_later_batches_move_up(corpus):
    def positions(*settings):
        steps = PhasedData(small_config(f"data.path={corpus}", *settings)).steps(0, 0, DataPlace())
        return [next(steps).position // 7 + 1 for _ in range(6)]

    assert positions("data.skip_batches=[[6,7],[1,1],[4,6]]") == [2, 3, 8, 9, 10, 11]


def test_the_printed_batch_is_the_one_that_was_trained_on(phased, cli, tmp_path, chats):
    from tests.support.models import load

    batch = json.loads(cli("batch", phased.path, "--step", 10, "--json").ok().out)
    assert (batch["batch"], batch["phase"]) == (phased.metrics()[9]["batch"], 3) == (13, 3)
    ids, learnt = (torch.tensor([own[key] for own in batch["sequences"]]) for key in ("ids", "learnt"))
    cli("export", phased.checkpoints()[9], "--out", tmp_path / "export").ok()
    loss = load(tmp_path / "export")(ids, labels=ids.where(learnt, -100)).loss.item()
    assert (loss, learnt.all()) == (pytest.approx(phased.metrics()[9]["loss"], rel=1e-5), False)

    printed = cli("batch", phased.config, "--step", 10).ok().out
    assert all(own["text"] in printed for own in batch["sequences"])
    assert f"of {chats}: 00000-00000.bin from token" in printed
    batch["sequences"][0]["text"] = "\x1b[2J"
    assert "\\x1b[2J" in batch_text(batch)
    cli("batch", phased.path, "--step", 17).refused("ends at step 16")


def test_a_running_job_is_amended_and_profiled(tmp_path, corpus, cli, monkeypatch):
    other = write_random_corpus(tmp_path / "other", seed=1)
    job = Job(tmp_path / "job", corpus, "train.steps=100000", "validation.every_steps=0", "checkpoint.every_steps=0")
    cli("profile", job.path).refused("No job is running")
    # A Slurm job's folder. `amend` knows of no such job, so as after an interruption only the job can write there.
    (of_requeued_job := tmp_path / "config.json").write_text(read_config(job.config).model_dump_json())
    monkeypatch.setenv(EXIT_FILE_VARIABLE, str(tmp_path / "exit"))
    with job.start() as running:
        running.until(lambda: job.step() > 2)
        files = cli("profile", job.path, "--ranks", "0,1").ok().out.split()
        cli("profile", job.path, "--ranks", "2").refused("only the ranks 0 to 1")
        cli("amend", job.path, "--set", "optimizer.lr=1").refused("not optimizer.lr")
        cli("amend", job.path, "--set", "data.skip_batches=[[1,2]]").refused("changes what it has trained on")
        edited = job.arguments("train.on_spike=stop")[2:]
        cli("amend", job.path, "--config", job.config, *edited).refused("not train.on_spike")
        # The job may pass the step before it hears of it.
        for lead in (100, 400, 1600):
            step = job.step() + lead
            changes = [setting([{"after_tokens": 112 * step, "blend": [{"path": str(other), "weight": 1}]}])]
            changes.append(f"data.skip_batches=[[{step},{step}]]")
            outcome = cli("amend", job.path, "--config", job.config, *job.arguments(*changes)[2:])
            if "changes what it has trained on" not in outcome.err:
                break
        assert "after step" in outcome.ok().out
        running.until(lambda: job.step() > step + 1)
        cli("stop", job.path).ok()
        running.finish().ok()
    assert [bool(re.search(r"step-\d+(-rank-1)?\.json$", file)) for file in files] == [True, True]
    with open(files[1]) as file:  # noqa: PTH123
        assert "backbone" in {event.get("name") for event in json.load(file)["traceEvents"]}
    assert [(line["phase"], line["batch"]) for line in job.metrics()[step - 1 : step + 1]] == [
        (1, step + 1),
        (2, step + 2),
    ]
    assert [line["step"] for line in job.metrics()] == list(range(1, job.step() + 1))
    assert read_config(job.path).data == read_config(of_requeued_job).data == read_config(job.config, changes).data


@pytest.mark.slow
def test_the_first_step_of_a_phase_has_time_to_compile(tmp_path, corpus):
    (plugin := tmp_path / "slow.py").write_text(SLOW_AT_A_NEW_LENGTH)
    settings = [f"plugins={plugin}", "model.memory_mix=slow", "train.stall_minutes=0.1", "validation.every_steps=0"]
    job = Job(tmp_path, corpus, *settings, setting([{"after_tokens": 300, "seq_len": 40}]))
    assert "compiling" in job.run().ok().out


def test_a_branch_warms_its_rate_up_again(phased, phases, tmp_path, prepared):
    job = Job(tmp_path, prepared, *RECIPE, setting(phases), "optimizer.rewarm_steps=4")
    job.run().refused("is for a branch")
    for stop in (7, 11):
        job.run(f"train.branch_from={phased.checkpoints()[5]}", f"train.stop_at_step={stop}").ok()
    shares = [own["lr"] / usual["lr"] for own, usual in zip(job.metrics(), phased.metrics(), strict=False)]
    assert shares == pytest.approx([1] * 5 + [0.25, 0.5, 0.75, 1, 1, 1])
