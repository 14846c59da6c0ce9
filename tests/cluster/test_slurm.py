import json
import os
import random
import re
import shutil
import sys
import time
from contextlib import suppress

import pytest

from pretrain.config.load import load_config
from pretrain.config.schema import DataConfig
from pretrain.data.prepare.pipeline import prepare
from tests.support.commands import PRETRAIN, Job, fingerprint_of, wait_for
from tests.support.plugins import MODEL_PARTS, TRAINING_PARTS, write_example
from tests.support.slurm import slurm_cluster
from tests.support.spoilt import spoil, write_long_corpus
from tests.support.sweeps import write_sweep
from tests.support.tasks import write_tasks
from tests.support.texts import json_lines, paragraphs

pytestmark = pytest.mark.slow
LONG = ["train.steps=400", "validation.every_steps=100", "checkpoint.every_steps=0"]


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        site = {"gpus_per_node": 1, "cpus_per_task": 1, "time": "30", "max_idle_starts": 2, "setup": ["echo set up"]}
        (cluster.folder / "site.json").write_text(json.dumps(site))
        yield cluster


def submit(slurm, job, *options):
    outcome = slurm.pretrain("submit", *job.arguments(), "--nodes", 2, "--site", "site.json", *options).ok()
    return re.search(r"job (\d+)", outcome.out)[1]


def log_of(job):
    return "".join(path.read_text() for path in job.path.glob("slurm/*/log-*.txt"))


def test_a_job_that_is_left_alone_ends_with_the_weights_of_an_undisturbed_run(slurm, tmp_path):
    """The soak test. PRETRAIN_SOAK_STEPS makes it longer, and pytest's -s shows the time that was lost."""
    steps, rng = int(os.environ.get("PRETRAIN_SOAK_STEPS", 600)), random.Random(5)
    first, second = (write_long_corpus(tmp_path / name, seed, 20 * steps) for seed, name in enumerate("ab"))
    blend = [{"path": str(first), "weight": 1}, {"path": str(second), "weight": 1}]
    phases = [{"after_tokens": 256 * steps // 3, "blend": blend}]
    phases.append({"after_tokens": 512 * steps // 3, "seq_len": 32, "global_batch_size": 8})
    settings = [f"train.steps={steps}", "train.global_batch_size=16", f"data.phases={json.dumps(phases)}"]
    settings += ["optimizer.schedule=wsd", "optimizer.eps=1e-15", f"checkpoint.every_steps={steps // 30}"]
    settings += ["validation.every_steps=100", "train.spike_steps=5", "train.rewind_batches=10"]
    job = Job(slurm.folder / "disk" / "it's 100% $odd", first, *settings, "train.on_spike=rewind")
    spoil(load_config(job.config), range(steps // 2, steps // 2 + 8))
    site = json.loads((slurm.folder / "site.json").read_text()) | {"alert_command": f"tee -a {tmp_path / 'alerts'}"}
    (tmp_path / "site.json").write_text(json.dumps(site))
    comment = """a "b" 'c' $(d) \\ #e"""
    number = submit(slurm, job, "--site", tmp_path / "site.json", "--sbatch", f"comment={comment}")
    assert slurm.run("squeue", "-h", "-j", number, "-o", "%k").out == f"{comment}\n"
    job.config.write_text("an edit after submitting")

    def reach(share, launches):
        target = steps * (share + rng.uniform(0, 0.03))
        wait_for(lambda: log_of(job).count("2 × CPU") >= launches, pause=0.1)
        wait_for(lambda: job.step() > target, 240 + steps, pause=0.02)

    reach(0, 1)
    began = time.monotonic()
    reach(0.08, 1)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--wrap=true").ok()
    wait_for(lambda: "launch 2" in log_of(job), pause=0.1)
    reach(0.38, 2)
    slurm.ranks()[1].kill()
    reach(0.6, 3)
    with (filler := slurm.folder / "disk" / "filler").open("wb", buffering=0) as file:

        def is_noticed():
            with suppress(OSError):
                file.write(bytes(2**26))
            return "The disk is full" in (tmp_path / "alerts").read_text()

        wait_for(is_noticed)
    filler.unlink()
    reach(0.8, 3)
    slurm.ranks()[0].kill()
    slurm.drain(400 + steps)

    log, events = log_of(job), job.events("crash", "rewind", "end", "interruption", "not_requeued")
    seconds = time.monotonic() - began
    print(f"Of {seconds:.0f} s from the first step, {1 - job.metrics()[-1]['train_seconds'] / seconds:.1%} were lost.")
    assert (slurm.field(number, "JobState"), slurm.field(number, "Restarts")) == ("COMPLETED", "3"), log
    assert [(event["kind"], event.get("nodes")) for event in events] == [
        *(("interruption", None), ("crash", ["n2"]), ("rewind", None), ("crash", ["n1"]), ("end", None))
    ]
    alerts = [json.loads(line) for line in (tmp_path / "alerts").read_text().splitlines()]
    assert sorted(alerts, key=lambda event: event["time"]) == [
        own for own in job.events() if own["kind"] != "interruption"
    ]
    assert (len(list(job.path.glob("crashes/*/stacks_*"))), log.count("set up"), "without it" in log) == (2, 4, False)
    calm = Job(tmp_path / "calm", first, *settings, f"data.skip_batches={[job.status()['rewinds'][0]['batches']]}")
    calm.run(ranks=2).ok()
    job.assert_same_as(calm)


def test_a_node_that_failed_twice_is_left_out(slurm, tmp_path, corpus):
    job = Job(tmp_path, corpus, "train.steps=100000", "checkpoint.every_steps=5", "model.attention=standard")
    number, nodes = submit(slurm, job, "--nodes", 1), []
    for launch in (1, 2):
        wait_for(lambda: log_of(job).count("TP1 × DP1") == launch, pause=0.1)  # noqa: B023
        saves = log_of(job).count("Saved")
        wait_for(lambda: log_of(job).count("Saved") > saves, pause=0.1)  # noqa: B023
        nodes.append(slurm.field(number, "NodeList"))
        slurm.ranks()[0].kill()
    wait_for(lambda: "launch 3" in log_of(job), pause=0.1)
    assert (nodes, slurm.field(number, "NodeList"), slurm.field(number, "ExcNodeList")) == (["n1"] * 2, "n2", "n1")
    wait_for(lambda: log_of(job).count("TP1 × DP1") == 3, pause=0.1)
    assert [event["kind"] for event in job.events()] == ["crash", "crash", "node_left_out"]
    slurm.run("scancel", number).ok()
    slurm.drain()


def test_a_requeued_job_leaves_a_node_that_fails_its_check(slurm, tmp_path, corpus):
    job, site = Job(tmp_path, corpus), json.loads((slurm.folder / "site.json").read_text())
    (tmp_path / "site.json").write_text(json.dumps(site | {"node_check": '[ "$SLURMD_NODENAME" != n1 ]'}))
    number = submit(slurm, job, "--nodes", 1, "--site", tmp_path / "site.json")
    wait_for(lambda: "launch 1" in log_of(job))
    slurm.run("scontrol", "requeue", number).ok()
    wait_for(lambda: "launch 3" in log_of(job), pause=0.1)
    assert (log_of(job).count("n1 fails its check"), slurm.field(number, "NodeList")) == (2, "n2"), log_of(job)
    slurm.run("scancel", number).ok()
    slurm.drain()


@pytest.mark.parametrize("other", ["drained", "outside the reservation"])
def test_a_node_is_kept_if_the_job_could_not_start_without_it(slurm, tmp_path, corpus, other):
    job, options = Job(tmp_path, corpus), ["--nodes", 1, "--site", tmp_path / "site.json"]
    site = json.loads((slurm.folder / "site.json").read_text())
    (tmp_path / "site.json").write_text(json.dumps(site | {"node_check": "false"}))
    if other == "drained":
        slurm.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test").ok()
        undo = ["update", "NodeName=n2", "State=RESUME"]
    else:
        reservation = ["ReservationName=ours", "StartTime=now", "Duration=60", "Users=root", "Nodes=n1"]
        slurm.run("scontrol", "create", "reservation", *reservation).ok()
        options, undo = [*options, "--sbatch", "reservation=ours"], ["delete", "ReservationName=ours"]
    number = submit(slurm, job, *options)
    try:
        wait_for(lambda: "launch 1" in log_of(job))
        slurm.run("scontrol", "requeue", number).ok()
        wait_for(lambda: "without it" in log_of(job), pause=0.1)
        assert "n1 failed 2 times, but the job could not start without it" in log_of(job)
        assert (job.events("node_left_out"), slurm.field(number, "ExcNodeList")) == ([], "(null)")
    finally:
        slurm.run("scancel", number).ok()
        slurm.drain()
        slurm.run("scontrol", *undo).ok()


def test_a_queued_parent_is_amended_and_a_branch_waits_for_it(slurm, tmp_path, corpus):
    parent = Job(tmp_path / "parent", corpus, "checkpoint.milestones=[4]")
    held = submit(slurm, parent, "--nodes", 1, "--sbatch", "hold")
    slurm.pretrain("amend", parent.path, "--set", "data.skip_batches=[[2,3]]").ok()
    branch = Job(tmp_path / "branch", corpus, f"train.branch_from={parent.path}/checkpoints/step-00000004")
    command = ["submit", "--nodes", 1, "--site", "site.json"]
    unkept = f"train.branch_from={parent.path}/checkpoints/step-00000003"
    slurm.pretrain(*command, *branch.arguments(unkept)).refused("will not keep a checkpoint of step 3")
    slurm.pretrain(*command, *branch.arguments("seed=9")).refused("cannot branch", "seed")
    submit(slurm, branch, "--nodes", 1)
    slurm.run("scontrol", "release", held).ok()
    slurm.drain()
    branch.assert_same_as(parent)
    assert parent.metrics()[-1]["batch"] == 8


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tmp_path, corpus):
    job = Job(tmp_path, corpus, *LONG)
    number = submit(slurm, job)
    wait_for(lambda: job.step() > 5)
    slurm.run("scancel", number).ok()
    slurm.drain()
    assert (slurm.field(number, "JobState"), list(job.checkpoints())) == ("CANCELLED", [job.step()])


def test_a_users_mistake_is_not_requeued(slurm, tmp_path, corpus):
    job = Job(tmp_path, corpus, "train.attention_kernel=flash")
    number = submit(slurm, job)
    slurm.drain()
    assert (slurm.field(number, "JobState"), slurm.field(number, "Restarts")) == ("FAILED", "0")
    assert log_of(job).count("needs a CUDA device") == 1


def test_starts_without_progress_run_out(slurm, tmp_path, corpus):
    job = Job(tmp_path, corpus)
    held = submit(slurm, job, "--sbatch", "hold")
    # The job runs its snapshot, so breaking that breaks every start.
    next(job.path.glob("slurm/*/code/pretrain/train/loop.py")).write_text("raise RuntimeError('broken snapshot')")
    slurm.run("scontrol", "release", held).ok()
    slurm.drain()
    assert (slurm.field(held, "JobState"), log_of(job).count("RuntimeError: broken snapshot")) == ("FAILED", 2)
    assert "2 launches in a row" in job.events("not_requeued")[0]["text"]


def test_prepare_as_an_array(slurm, tmp_path, prepared):
    (tmp_path / "a.jsonl").write_bytes(json_lines(paragraphs(200)))
    settings = {"source": [str(tmp_path / "a.jsonl")], "tokenizer": str(prepared)}
    job = Job(tmp_path, tmp_path / "data", f"data={json.dumps(settings)}")
    submit(slurm, job, "--prepare")
    slurm.drain()
    prepare(DataConfig(path=str(tmp_path / "here"), **settings))
    assert fingerprint_of(tmp_path / "data") == fingerprint_of(tmp_path / "here"), log_of(job)


def test_a_sweep_as_dependent_jobs(slurm, tmp_path, prepared):
    job = Job(tmp_path, prepared, "model.vocab_size=400")
    (tmp_path / "sweep.json").write_text(
        json.dumps({"variants": [{"name": "a", "config": job.config.name}], "eval": {"tasks": ["piqa"]}})
    )
    command = [
        "sweep",
        tmp_path / "sweep.json",
        "--out",
        tmp_path / "out",
        "--nodes",
        2,
        "--site",
        "site.json",
        "--data",
        write_tasks(tmp_path / "tasks"),
    ]
    assert "Submitted jobs" in slurm.pretrain(*command).ok().out
    assert "nothing to submit" in slurm.pretrain(*command).ok().out
    slurm.drain()
    assert "piqa acc" in (tmp_path / "out" / "report" / "report.html").read_text()
    assert "nothing to submit" in slurm.pretrain(*command).ok().out


@pytest.mark.thorough
def test_a_job_submits_a_grids_winner(slurm, tmp_path, prepared):
    job = Job(tmp_path, prepared, "model.vocab_size=400", "model.attention=standard", "train.max_skipped_steps=2")
    variants = [{"name": "a", "config": job.config.name, "grid": {"optimizer.lr": [1e30, 0.01]}}]
    (tmp_path / "sweep.json").write_text(json.dumps({"variants": variants, "seeds": [1, 2]}))
    command = ["sweep", tmp_path / "sweep.json", "--out", tmp_path / "out", "--nodes", 1, "--site", "site.json"]
    assert "submits the winners' runs" in slurm.pretrain(*command).ok().out
    slurm.drain()
    assert "a,2,1,lr 0.01" in (tmp_path / "out" / "report" / "tables" / "tuning.csv").read_text()
    assert (tmp_path / "out" / "a-lr=0.01-seed2" / "export").is_dir()
    assert "nothing to submit" in slurm.pretrain(*command).ok().out


@pytest.mark.thorough
def test_the_scaling_benchmark(slurm, tmp_path, corpus):
    options = ["--nodes", "1,2", "--steps", 4, "--site", "site.json", "--out", tmp_path / "out"]
    command = ["bench", "scaling", *Job(tmp_path, corpus).arguments(), *options]
    assert slurm.pretrain(*command).ok().out.count("Submitted") == 2
    slurm.drain()
    assert "Submitted" not in slurm.pretrain(*command).ok().out
    one, two = json.loads((tmp_path / "out" / "scaling.json").read_text())["points"]
    assert (one["nodes"], two["nodes"], two["last_loss"]) == (1, 2, pytest.approx(one["last_loss"], rel=1e-5))


@pytest.mark.thorough
def test_tuning_as_a_job(slurm, tmp_path, corpus):
    job, out = Job(tmp_path, corpus, "train.global_batch_size=1", "model.attention=standard"), tmp_path / "fast.json"
    slurm.pretrain("tune", *job.arguments(), "--out", out, "--submit", "--site", "site.json").ok()
    slurm.drain()
    assert "Wrote" in next(tmp_path.glob("slurm/*/log-*.txt")).read_text()
    assert load_config(out).run_path == job.path


def test_a_job_saves_and_requeues_before_a_real_time_limit(slurm, tmp_path, corpus):
    job = Job(tmp_path, corpus, *LONG, "train.steps=1000000")
    number = submit(slurm, job, "--time", "1")
    wait_for(lambda: "Resuming from" in log_of(job), pause=0.2)
    slurm.run("scancel", number).ok()
    slurm.drain()
    log = log_of(job)
    stopped, resumed = (
        re.search(pattern, log)[1] for pattern in (r"step (\d+) on SIGUSR1", r"Resuming from step (\d+)")
    )
    assert (stopped, "were not saved" in log) == (resumed, False), log


def test_a_job_that_is_submitted_inside_an_allocation(slurm, tmp_path, corpus):
    job = Job(tmp_path, corpus)
    words = [*PRETRAIN, "submit", *job.arguments(), "--nodes", 2, "--site", "site.json"]
    inside = ["srun", "--ntasks=1", "--mem-per-cpu=100", "--cpu-bind=mask_cpu:1", "env", "RANK=0", "WORLD_SIZE=1"]
    number = re.search(r"job (\d+)", slurm.run(*inside, *words).ok().out)[1]
    slurm.drain()
    assert (slurm.field(number, "JobState"), "TP1 × DP2" in log_of(job)) == ("COMPLETED", True), log_of(job)


def test_a_dry_run_asks_slurm(slurm, tmp_path, corpus):
    words = ["submit", *Job(tmp_path, corpus).arguments(), "--nodes", 2, "--site", "site.json", "--dry-run"]
    assert slurm.pretrain(*words).ok().err == ""
    assert "invalid partition" in slurm.pretrain(*words, "--partition", "none").ok().err.lower()
    assert slurm.run("squeue", "--noheader").ok().out == ""


@pytest.mark.thorough
def test_a_failed_squeue_is_no_empty_queue_and_a_copy_has_no_jobs(slurm, tmp_path, corpus):
    job = Job(tmp_path, corpus)
    (tmp_path / "sweep.json").write_text(json.dumps({"variants": [{"name": "a", "config": job.config.name}]}))
    held = json.loads((slurm.folder / "site.json").read_text()) | {"sbatch": {"hold": True}}
    (tmp_path / "held.json").write_text(json.dumps(held))
    sweep = [*PRETRAIN, "sweep", tmp_path / "sweep.json", "--nodes", 1, "--site", tmp_path / "held.json", "--out"]
    slurm.run(*sweep, tmp_path / "out").ok()
    queue = slurm.run("squeue", "--noheader", "--format=%i").ok().out
    try:
        # It makes the real squeue fail, and leaves sbatch working.
        broken = ["env", "SQUEUE_STATES=nonsense"]
        slurm.run(*broken, *sweep, tmp_path / "out").refused("squeue failed 3 times", "Nothing was submitted")
        (folder,) = tmp_path.glob("out/a-seed3/slurm/*-train-*")
        number = (folder / "job-id").read_text()
        after = [sys.executable, "-m", "pretrain.cli.requeue", "after", folder, 3]
        ending = slurm.run(*broken, f"SLURM_JOB_ID={number}", *after)
        assert "not requeued, because squeue failed" in ending.err
        assert slurm.run("squeue", "--noheader", "--format=%i").ok().out == queue
        shutil.copytree(tmp_path / "out", tmp_path / "copy")
        assert "\nsrun " in slurm.run(*sweep, tmp_path / "copy", "--dry-run").ok().out
    finally:
        slurm.run("scancel", "--user=root").ok()
        slurm.drain()


def test_a_job_runs_the_plugin_as_it_was_submitted(slurm, tmp_path, corpus):
    plugin = write_example(tmp_path / "idea.py")
    calm, job = (Job(tmp_path / name, corpus, f"plugins={plugin}", *MODEL_PARTS, *TRAINING_PARTS) for name in "ab")
    calm.run(ranks=2).ok()
    held = submit(slurm, job, "--sbatch", "hold")
    plugin.write_text("an edit after submitting")
    slurm.run("scontrol", "release", held).ok()
    slurm.drain()
    assert slurm.field(held, "JobState") == "COMPLETED", log_of(job)
    job.assert_same_as(calm)
    slurm.pretrain("plan", "--config", next(job.path.glob("slurm/*/config.json"))).refused("--trust-plugins")


def test_status_and_stop_follow_a_run_through_the_queue(slurm, tmp_path, corpus):
    def listed():
        (run,) = json.loads(slurm.pretrain("status", tmp_path, "--json").ok().out)
        return run["state"], run["slurm_job"]

    job = Job(tmp_path, corpus, *LONG, "train.steps=100000")
    held = submit(slurm, job, "--sbatch", "hold")
    assert listed() == ("queued", held)
    assert f"Cancelled Slurm job {held}" in slurm.pretrain("stop", job.path).ok().out
    assert listed() == ("dead", None)

    number = submit(slurm, job)
    wait_for(lambda: job.step() > 5)
    second = submit(slurm, job)
    assert listed() == ("running", number)
    slurm.pretrain("stop", job.path).ok()
    slurm.drain()
    assert [slurm.field(number, "JobState"), slurm.field(number, "Restarts")] == ["COMPLETED", "0"]
    assert (slurm.field(second, "JobState"), listed()) == ("CANCELLED", ("stopped", number))
    assert list(job.checkpoints()) == [job.step()]


@pytest.mark.thorough
def test_an_annealed_run_waits_for_its_trunk(slurm, tmp_path, prepared):
    command = ["sweep", write_sweep(tmp_path, prepared, anneal=True), "--out", tmp_path / "out", "--site", "site.json"]
    slurm.pretrain(*command, "--nodes", 1).ok()
    slurm.drain()
    runs = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/*/status.json"))]
    assert [(run["state"], run["branch"] and run["branch"]["step"]) for run in runs] == [
        ("finished", None),
        ("finished", 3),
    ]
