"""What the start-up checks hand to the loop."""

from dataclasses import dataclass

from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.data.phases import PhasedData
from pretrain.runs.directory import RunDirectory, Start
from pretrain.runtime.signals import StopRequest
from pretrain.runtime.watchdog import Watchdog
from pretrain.train.scorer import TaskScorer

# The checks get at least this long, however short train.stall_minutes is. So do loading and each step that compiles.
START_UP_MINUTES = 30
# The job script sets it.
EXIT_FILE_VARIABLE = "PRETRAIN_EXIT_FILE"


@dataclass(frozen=True)
class Job:
    start: Start
    data: PhasedData
    # By phase.
    layouts: dict[int, Layout]
    ranks_per_node: int
    watchdog: Watchdog
    stop: StopRequest
    # Both are None except on rank 0.
    directory: RunDirectory | None
    scorer: TaskScorer | None

    @property
    def config(self) -> RunConfig:
        return self.start.metadata.config

    def allow_for_start_up(self) -> None:
        self.watchdog.heartbeat(max(self.config.train.stall_minutes, START_UP_MINUTES))
