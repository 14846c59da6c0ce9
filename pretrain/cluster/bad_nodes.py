"""Keeps a job off the nodes that have failed it."""

import logging
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from pretrain.cluster.jobs import Job, rehearse
from pretrain.cluster.queue import ask
from pretrain.common.errors import UserError
from pretrain.runs.events import Events, read_events

log = logging.getLogger(__name__)

FAILURES = 2


def nodes_to_leave_out(job: Path, run: Path, events: Events, failed_checks: Collection[str] = ()) -> set[str]:
    """With those that the job leaves out already. It is empty unless there is a new one that the job can do without."""
    number = os.environ["SLURM_JOB_ID"]
    own = [event for event in read_events(run) if event.get("slurm_job") == number]
    crashes = Counter(node for event in own if event["kind"] == "crash" for node in event.get("nodes", ()))
    if not (bad := {*failed_checks, *(node for node, count in crashes.items() if count >= FAILURES)}):
        return set()
    partition, _, listed = ask("squeue", "--noheader", "--format=%P %x", "--job", number).strip().partition(" ")
    excluded = set(ask("scontrol", "show", "hostnames", listed).split()) if listed else set()
    if not (new := sorted(bad - excluded)):
        return set()
    if reason := _why_not_without(job, partition, bad | excluded):
        log.warning("%s failed %d times, but the job could not start without it. %s", ", ".join(new), FAILURES, reason)
        return set()
    text = f"{', '.join(new)} failed {FAILURES} times, so job {number} goes on without it."
    log.warning("%s", text)
    events.add("node_left_out", text, nodes=new, without_rank_0=True)
    return bad | excluded


def _why_not_without(job: Path, partition: str, nodes: set[str]) -> str | None:
    """Slurm knows the job's reservation and constraints, but would let it wait for a node that is out of service."""
    listing = ask("sinfo", "--noheader", "--Node", "--format=%N", "--partition", partition, "--states=down,drain,fail")
    try:
        rehearse(
            Job(job, (job / "job.sbatch").read_text()), f"--exclude={','.join(sorted(nodes | {*listing.split()}))}"
        )
    except UserError as error:
        return str(error)
    return None
