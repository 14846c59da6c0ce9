"""Does a sweep's work as Slurm jobs."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from pretrain.cluster import jobs
from pretrain.cluster.checks import check_memory, warning_if
from pretrain.cluster.queue import Queue
from pretrain.cluster.site import Site
from pretrain.config.schema import RunConfig
from pretrain.study.annealing import awaited_run
from pretrain.study.sweep import Sweep


def job_chains(sweep: Sweep, site: Site, nodes: int, queue: Queue, with_trials: bool = True) -> list[list[jobs.Job]]:
    """A chain for each trial and each known run that has work left and no job in the queue."""

    def training(config: RunConfig) -> list[jobs.Job]:
        is_done = sweep.training.can_be_exported(config)
        return [] if is_done else [jobs.training(config, site, nodes, sweep.training.resume_options(config))]

    trials = sweep.open_trials() if with_trials else []
    chains = [training(config) for config in trials if not queue.jobs_of(config.run_path)]
    for config in sorted(sweep.runs(), key=lambda config: bool(awaited_run(config))):
        if sweep.training.has_diverged(config) or queue.jobs_of(config.run_path):
            continue
        chain = training(config)
        if later := [shlex.join(["pretrain", *words]) for words in sweep.later_commands(config)]:
            options = {"job-name": "evaluate", "gpus-per-node": 1 if site.gpus_per_node else None}
            chain.append(jobs.commands(config.run_path, site, later, options))
        chains += [chain] if chain else []
    return chains


def rehearse(sweep: Sweep, site: Site, nodes: int) -> list[jobs.Job]:
    """The jobs that `submit` would begin with. What it would refuse is a warning."""
    planned = [job for chain in job_chains(sweep, site, nodes, Queue()) for job in chain]
    with warning_if(dry_run=True):
        _check_memory(planned, site, nodes)
    for job in planned[:1]:
        with warning_if(dry_run=True):
            jobs.rehearse(job)
    return planned


def _check_memory(planned: Iterable[jobs.Job], site: Site, nodes: int) -> None:
    """Once for all seeds and rates."""
    shapes = {
        job.config.model_dump_json(include={"model", "train", "parallel"}): job.config for job in planned if job.config
    }
    for config in shapes.values():
        check_memory(config, site, nodes)


def _submit_chains(chains: Sequence[Sequence[jobs.Job]], queue: Queue) -> list[str]:
    """A branch waits for the job that trains its trunk."""
    numbers, trained_by = list[str](), dict[Path, list[str]]()
    for chain in chains:
        config = chain[0].config
        trunk = awaited_run(config) if config else None
        submitted = jobs.submit_chain(chain, after=trained_by.get(trunk) or queue.jobs_of(trunk)[:1] if trunk else ())
        trained_by |= {config.run_path: submitted[:1]} if config else {}
        numbers += submitted
    return numbers


def submit(sweep: Sweep, site: Site, nodes: int, submit_winners: Sequence[str] | None) -> list[str]:
    """`submit_winners` is the command that a job runs once the trials have ended, and None within that job.

    That job submits no trials, so one that keeps failing is not tried for ever.
    """
    queue = Queue()
    chains = job_chains(sweep, site, nodes, queue, with_trials=submit_winners is not None)
    tuning = submit_winners is not None and sweep.open_trials()
    # With the sweep's own earlier jobs, so that two of them never submit the same winners at once.
    folders = [sweep.out, *(config.run_path for config in (*sweep.open_trials(), *sweep.runs()))]
    running = [number for folder in folders for number in queue.jobs_of(folder)]
    _check_memory((job for chain in chains for job in chain), site, nodes)
    sweep.begin()
    for config in sweep.runs():
        if not (sweep.training.has_diverged(config) or queue.jobs_of(config.run_path)):
            sweep.make_room(config, sweep.later_commands(config))
    numbers = _submit_chains(chains, queue)
    if numbers or submit_winners is None:
        name, words = "report", ["report", str(sweep.out), "--out", str(sweep.out / "report")]
        if tuning and submit_winners:
            name, words = "winners", list(submit_winners)
        last = jobs.commands(sweep.out, site, [shlex.join(["pretrain", *words])], {"job-name": name})
        awaited = [*running, *numbers]
        numbers.append(jobs.submit(last, ":".join(["afterany", *awaited]) if awaited else None))
    return numbers
