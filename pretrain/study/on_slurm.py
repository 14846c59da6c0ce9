"""Does a sweep's work as Slurm jobs."""

import shlex
from collections.abc import Sequence

from pretrain.cluster import jobs
from pretrain.cluster.site import Site
from pretrain.study.stages import has_diverged, is_trained
from pretrain.study.sweep import Sweep


def job_chains(sweep: Sweep, site: Site, nodes: int, with_trials: bool = True) -> list[list[jobs.Job]]:
    """A chain for each trial and each known run that has work left and no job in the queue."""
    trials = sweep.open_trials() if with_trials else []
    chains = [[jobs.training(config, site, nodes)] for config in trials if not jobs.queued(config.run_path)]
    for config in [run for run in sweep.runs() if not has_diverged(run)]:
        chain = [] if is_trained(config) else [jobs.training(config, site, nodes)]
        if later := [shlex.join(["pretrain", *words]) for words in sweep.later_commands(config)]:
            options = {"job-name": "evaluate", "gpus-per-node": 1 if site.gpus_per_node else None}
            chain.append(jobs.commands(config.run_path, site, later, options))
        chains += [chain] if chain and not jobs.queued(config.run_path) else []
    return chains


def submit(sweep: Sweep, site: Site, nodes: int, submit_winners: Sequence[str] | None) -> list[str]:
    """`submit_winners` is the command that a job runs once the trials have ended, and None within that job.

    That job submits no trials, so one that keeps failing is not tried for ever.
    """
    chains = job_chains(sweep, site, nodes, with_trials=submit_winners is not None)
    tuning = submit_winners is not None and sweep.open_trials()
    # With the sweep's own earlier jobs, so that two of them never submit the same winners at once.
    folders = [sweep.out, *(config.run_path for config in (*sweep.open_trials(), *sweep.runs()))]
    running = [number for folder in folders for number in jobs.queued(folder)]
    sweep.begin()
    numbers = [number for chain in chains for number in jobs.submit_chain(chain)]
    if numbers or submit_winners is None:
        name, words = "report", ["report", str(sweep.out), "--out", str(sweep.out / "report")]
        if tuning and submit_winners:
            name, words = "winners", list(submit_winners)
        last = jobs.commands(sweep.out, site, [shlex.join(["pretrain", *words])], {"job-name": name})
        awaited = [*running, *numbers]
        numbers.append(jobs.submit(last, ":".join(["afterany", *awaited]) if awaited else None))
    return numbers
