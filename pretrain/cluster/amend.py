"""`pretrain amend`: gives a running or queued job other later phases, or batches to skip."""

from collections.abc import Sequence
from pathlib import Path

from pretrain.checkpoint import store
from pretrain.cluster.checks import check_memory
from pretrain.cluster.jobs import job_size
from pretrain.cluster.queue import TRAINING_JOBS, queued_jobs
from pretrain.cluster.site import Site
from pretrain.common.errors import UserError
from pretrain.config.layout import layout_for
from pretrain.config.load import differing_keys, read_config, with_overrides
from pretrain.data.phases import PhasedData
from pretrain.runs.amending import amended, amendment_of, check_amendment, write_into_job
from pretrain.runs.lock import is_locked
from pretrain.runs.requests import ask


def amend(run: Path, name: str | None, overrides: Sequence[str], site: Site) -> str:
    jobs, is_running = queued_jobs([run], TRAINING_JOBS).get(run, []), is_locked(run)
    if not (is_running or jobs):
        raise UserError(f"No job is running or queued in {run}. Resume it with the edited config.")
    if not is_running and not all(job.is_pending for job in jobs):
        raise UserError(f"The job in {run} is starting, and may have read its config. Try again once it trains.")
    current = read_config((jobs[-1].folder if jobs else run) / "config.json")
    given = read_config(name) if name else current
    edited = with_overrides(given, overrides)
    placed = site.placed(edited) if jobs else edited
    amendment = amendment_of(placed)
    # A job has a directory and copies of plugins of its own, which the file need not name.
    in_file = differing_keys(current, placed).keys() - {"run_dir", "plugins"}
    if others := sorted((in_file if name else differing_keys(given, edited).keys()) - amendment.keys()):
        raise UserError(
            f"Only {' and '.join(amendment)} can be amended, and not {others[0]}. Give every --set that the job was "
            "started with. To change anything else, stop the run and start it again."
        )
    config = amended(current, amendment, ())

    if is_running:
        outcome = f"The job takes up the change after step {ask(run, {'amendment': amendment})['step']}."
    else:
        outcome = f"Job {', '.join(job.number for job in jobs)} will start with the change."
        PhasedData(config).verify()
        for job in jobs:
            nodes, tasks = job_size(job.folder)
            layout_for(config, nodes * tasks, tasks)
            check_memory(config, site.model_copy(update={"tasks_per_node": tasks}), nodes)
        if newest := next(iter(store.checkpoints_in(run).values()), None):
            check_amendment(saved := store.read_metadata(newest), amended(current, amendment, saved.rewinds))
    for job in jobs:
        write_into_job(job.folder, amendment)
    return outcome
