"""Whether a training job should run, and run again. launch/train.sbatch asks before and after each start."""

import logging
import os
import signal
from collections.abc import Collection
from pathlib import Path

from pretrain.cluster.bad_nodes import nodes_to_leave_out
from pretrain.cluster.node_check import failing_nodes, job_nodes
from pretrain.cluster.queue import ask
from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import read_json
from pretrain.config.load import read_config
from pretrain.runs.disk import Disk
from pretrain.runs.events import Events, events_of_last_launch, read_events
from pretrain.runs.status import read_status

log = logging.getLogger(__name__)

# A run stands still until someone notices that it was not requeued, so this tries for longer than a command does.
RETRY_PAUSES = (1, 3, 6, 20)


class Launch:
    """Both methods return the job's exit code."""

    def __init__(self, job: Path, max_idle_starts: int) -> None:
        self._job, self._max_idle_starts, self._number = job, max_idle_starts, os.environ["SLURM_JOB_ID"]
        self._config = read_config(job / "config.json")
        self._run = self._config.run_path
        self.events = Events(self._run)

    def before(self) -> int:
        """Counts here, since Slurm requeues a job whose node failed without letting its script end."""
        (self._job / "exit-code").unlink(missing_ok=True)
        step, idle = self._progress()
        if idle >= self._max_idle_starts:
            return self._give_up_idle(idle)
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        log.info("This is launch %d of job %s.", restarts + 1, self._number)
        if restarts and (left_out := self._check_nodes()):
            return self._requeue(left_out)
        progress = {"format_version": 1, "checkpoint_step": step, "idle_starts": idle}
        try:
            Disk(self._config, self.events).patiently(lambda: write_json(self._job / "progress.json", progress))
        except UserError as error:
            return self._give_up(f"of this: {error}")
        return 0

    def after(self) -> int:
        code = int((self._job / "exit-code").read_text()) if (self._job / "exit-code").exists() else 1
        state = read_status(self._run).get("state")
        if code == 0 and state in ("finished", "stopped"):
            return 0
        if code == 2:
            reason = "the error above would happen again. Fix it, then submit again."
            self._give_up(reason, is_known=self._has_ended())
            return 2
        try:
            if ask("squeue", "--noheader", "--format=%T", "--job", self._number, pauses=RETRY_PAUSES).split() != [
                "RUNNING"
            ]:
                # scancel also sends TERM, and a cancelled job must stay so.
                log.info("Slurm is ending this job, and will decide whether to requeue it.")
                return 1
            self._note_silent_death(state)
            if (idle := self._progress()[1]) >= self._max_idle_starts:
                return self._give_up_idle(idle)
            return self._requeue(nodes_to_leave_out(self._job, self._run, self.events))
        except UserError as error:
            return self._give_up(f"{error} To resume the run, submit it again.")

    def _check_nodes(self) -> set[str]:
        """Returns the nodes to leave out, if the job should start again without some of its own."""
        try:
            failing = failing_nodes(self._job)
            failing &= failing_nodes(self._job) if failing else set()
            # If several nodes all fail, the fault lies in what they share.
            failing = set() if len(failing) > 1 and failing == job_nodes() else failing
            return nodes_to_leave_out(self._job, self._run, self.events, failing)
        except UserError as error:
            log.warning("The nodes could not be checked, because %s", error)
            return set()

    def _requeue(self, left_out: Collection[str]) -> int:
        log.info("Requeueing job %s.", self._number)
        self.events.finish()
        # Slurm changes the nodes only of a job that is pending again, and by then it is ending this script.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ask("scontrol", "requeue", self._number, pauses=RETRY_PAUSES)
        if left_out:
            ask("scontrol", "update", f"JobId={self._number}", f"ExcNodeList={','.join(sorted(left_out))}")
        return 1

    def _note_silent_death(self, state: object) -> None:
        """No rank was left to report it."""
        if state in ("dead", "running") and not any(own["kind"] == "crash" for own in events_of_last_launch(self._run)):
            nodes = sorted(job_nodes())
            text = f"All ranks on {', '.join(nodes)} were killed. They may have run out of memory."
            self.events.add("crash", text, nodes=nodes if len(nodes) == 1 else [], without_rank_0=True)

    def _has_ended(self) -> bool:
        last = next(reversed(read_events(self._run)), {})
        return (last.get("kind"), last.get("slurm_job")) == ("end", self._number)

    def _progress(self) -> tuple[object, int]:
        """The newest checkpoint's step, and how many starts in a row have ended without a new one."""
        step = read_status(self._run).get("checkpoint_step", 0)
        earlier = read_json(self._job / "progress.json") if (self._job / "progress.json").exists() else {}
        return step, earlier["idle_starts"] + 1 if earlier.get("checkpoint_step") == step else 0

    def _give_up_idle(self, idle: int) -> int:
        return self._give_up(
            f"{idle} launches in a row saved no new checkpoint. Fix the cause above, then submit again."
        )

    def _give_up(self, reason: str, is_known: bool = False) -> int:
        log.error("The job is not requeued, because %s", reason)
        if not is_known:
            text = f"Job {self._number} is not requeued, because {reason} Its log is in {self._job}."
            self.events.add("not_requeued", text, without_rank_0=True)
        return 1
