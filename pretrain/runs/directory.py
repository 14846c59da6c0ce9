"""Rank 0's use of a run directory, from the first check to the final status."""

import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.checkpoint import store
from pretrain.checkpoint.store import CheckpointMetadata, TrainState
from pretrain.common.errors import UserError
from pretrain.common.files import drafts_of, write_json
from pretrain.common.provenance import Origin, differences
from pretrain.config.effects import training_settings
from pretrain.config.layout import Layout
from pretrain.config.plugin_files import Plugin, write_copies
from pretrain.config.schema import RUN_FORMAT_VERSION, CheckpointConfig, RunConfig
from pretrain.config.stored import has_been_launched
from pretrain.data.phases import PhasedData, up_to_phase
from pretrain.runs import resume
from pretrain.runs.branch import BranchStart, first_checkpoint
from pretrain.runs.disk import Disk
from pretrain.runs.divergence import diverged_at, recovery_advice
from pretrain.runs.events import Events, events_of_last_launch, report_failure
from pretrain.runs.lock import RunLock
from pretrain.runs.opening import Opening, check_opening
from pretrain.runs.records import METRICS, Record, read_records, write_records
from pretrain.runs.requests import Requests
from pretrain.runs.resume import ResumeOptions
from pretrain.runs.retention import checkpoint_before, guarded_spikes, prune
from pretrain.runs.rewinds import Trouble, attempt_at, plan_rewind, steps_to_go_back_to
from pretrain.runs.schedule import Schedule
from pretrain.runs.set_aside import set_aside
from pretrain.runs.spikes import NEW_SCALE, Spike, SpikeFinder
from pretrain.runs.starts import log_start
from pretrain.runs.status import STATUS, read_status, rewind_phrase, rewinds_of, spikes_of
from pretrain.runs.validations import validates_first, with_outdated_marked
from pretrain.runs.wandb_log import WandbLog
from pretrain.runtime.watchdog import Ending

log = logging.getLogger(__name__)

VALIDATION_PREFIXES = ("val_", "test_", "tasks")


class Start(NamedTuple):
    """What rank 0 tells the others."""

    checkpoint: str | None
    # Whether the checkpoint's own step still has to be validated.
    validates_first: bool
    # That checkpoint's, as the run goes on from it. It has the run's config, and what later checkpoints inherit.
    metadata: CheckpointMetadata

    def as_json(self) -> list[Any]:
        return [self.checkpoint, self.validates_first, store.description_of(self.metadata)]

    @classmethod
    def from_json(cls, content: list[Any]) -> "Start":
        return cls(content[0], content[1], store.described_by(content[2], "Rank 0's config"))


def _continued(opening: Opening, origin: Origin) -> CheckpointMetadata:
    """The checkpoint's, as the run goes on from it. `origin` is this launch's."""
    saved, config = opening.saved, opening.config
    changed_code = resume.changeable_code(origin) if opening.changes else {}
    changes = [*saved.changes, *opening.changes]
    is_new_scale = any(found and int(found[1]) == opening.step for found in map(NEW_SCALE.match, changes))
    return dataclasses.replace(
        saved,
        train_state=resume.continued_state(saved, config),
        config=resume.with_saved_table_update(config, saved.config),
        origin={**origin, **up_to_phase(saved.origin, saved.place.phase), **changed_code},
        changes=changes,
        rewinds=opening.rewinds,
        recent=() if is_new_scale else saved.recent,
    )


def _finder_for(
    records: Sequence[Record], changes: Sequence[str], opening: Opening, previous: dict[str, Any]
) -> SpikeFinder:
    config, first_record = opening.config, records[0]["step"] if records else opening.step + 1
    finder = SpikeFinder(records, changes, config.optimizer.warmup_steps if config.train.init_from else 0)
    finder.spikes[:0] = [  # whose metrics are lost
        dataclasses.replace(spike, recovered_at=spike.recovered_at or first_record)
        for spike in spikes_of(previous)
        if opening.checkpoint and spike.step < first_record and not opening.is_rewinding
    ]
    return finder


class RunDirectory:
    def __init__(self, config: RunConfig, while_waiting: Callable[[], bool]) -> None:
        """`while_waiting` is for `Disk`."""
        self.path, self._config = config.run_path, config
        self.plugins: Sequence[Plugin] = ()
        if not (has_been_launched(self.path) or read_status(self.path)):
            for name in ("config.json", METRICS, STATUS):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} has a {name} but is not a run directory. Choose another run_dir.")
        # Before the lock is taken, which would make a dead run look alive.
        self._previous = read_status(self.path)
        self.lock = RunLock(self.path)
        self.events, self.requests = Events(self.path), Requests(self.path)
        self.disk = Disk(config, self.events, while_waiting)
        self.wandb: WandbLog | None = None
        # Whether this launch began without a checkpoint of the run's own.
        self._began_at_start = False
        self._status: dict[str, Any] | None = None
        # Both the loop and the thread that saves write the status.
        self._status_lock, self.finder = threading.Lock(), SpikeFinder()

    def open(
        self,
        config: RunConfig,
        data: PhasedData,
        origin: Origin,
        plugins: Sequence[Plugin],
        layout: Layout,
        options: ResumeOptions,
    ) -> Start:
        """Nothing is changed before every check has passed. After a rewind or an amendment it is called again."""
        previous, self.plugins = self._status or self._previous, plugins
        opening = check_opening(self.path, previous, config, data, origin, options)
        if self._status is None:
            data.verify()
            if not opening.checkpoint:
                data.scan_ids()
            self._note_how_the_last_launch_ended()
            self._began_at_start = not opening.checkpoint
        self._config = config = opening.config
        saved, step, parent = opening.saved, opening.step, opening.parent
        if opening.checkpoint and not previous:
            log.warning("%s is missing or damaged, so it is written again from the checkpoint.", self.path / STATUS)
        self._remove_unusable(opening.damaged)
        records = self._inherit(parent, opening.goes_back) if parent else self._go_back(step, opening.goes_back)

        metadata = _continued(opening, origin)
        schedule = Schedule(config, metadata.train_state)
        self.finder = _finder_for(records, metadata.changes, opening, previous)
        self._status = self._first_status(opening, metadata, previous, data)
        self.update_status(
            state="running", last_step=schedule.last_step, **self._checkpoint_status(0 if parent else step)
        )

        has_other_plugins = differences(saved.origin, resume.changeable_code(origin))
        is_unchanged = training_settings(saved.config) == training_settings(config) and not has_other_plugins
        if takes_effect := step < schedule.stop_step or is_unchanged:
            records = with_outdated_marked(records, opening, data)
        else:
            self._config = saved.config.model_copy(update={"run_dir": config.run_dir})
            metadata = dataclasses.replace(metadata, train_state=saved.train_state)
        # Replaced and not appended to, in case it is a hard link to another run's.
        write_records(self.path, records)
        write_copies(self.path, self.plugins if takes_effect else ())
        write_json(self.path / "config.json", self._config.model_dump())
        log_start(self._config, saved, layout)
        checkpoint = parent.checkpoint if parent else opening.checkpoint
        validates = takes_effect and validates_first(records, opening, data, schedule)
        return Start(str(checkpoint) if checkpoint else None, validates, metadata)

    def start_wandb(self) -> WandbLog:
        self.wandb = WandbLog(self._config, self.id, self.records(), self.branch, after=self.wandb)
        self.events.pass_on_to(self.wandb.alert)
        return self.wandb

    def finish_wandb(self, exit_code: int = 0) -> None:
        self.events.pass_on_to(None)
        if self.wandb:
            self.wandb.finish(exit_code)

    @property
    def id(self) -> str:
        assert self._status is not None
        return str(self._status["id"])

    @property
    def branch(self) -> dict[str, Any] | None:
        return self._status and self._status["branch"]

    def records(self) -> list[Record]:
        return read_records(self.path / METRICS).sound

    def add_validation(self, train_state: TrainState, metrics: Record) -> None:
        """To the last step's line, or to a new one if that is lost."""
        records = self.records()
        has_line = records and records[-1].get("step") == train_state.step
        line = records.pop() if has_line else {"step": train_state.step, "tokens": train_state.tokens}
        kept = {key: value for key, value in line.items() if not key.startswith(VALIDATION_PREFIXES)}
        write_records(self.path, [*records, {"train_seconds": round(train_state.train_seconds, 3)} | kept | metrics])

    def update_status(self, **changes: Any) -> None:
        assert self._status is not None
        with self._status_lock:
            self._status |= changes | {"spikes": self._spike_entries()}
            self.disk.patiently(lambda: write_json(self.path / STATUS, self._status))

    def announce_spike(self, spike: Spike) -> None:
        text = f"The loss has risen from {spike.before:.3f} to {spike.peak:.3f}"
        log.warning("%s.%s", text, self._kept_for(spike))
        self.events.add("spike", f"{text}, from step {spike.step:,} on.", step=spike.step)

    def rewind(self, trouble: Trouble) -> None:
        """Records where the next `open` goes back to. If the run must stop instead, it raises the error."""
        assert self._status is not None
        config, earlier = self._config, rewinds_of(self._status)
        if config.train.on_spike != "rewind":
            raise self.diverged(trouble.step, f"{trouble.symptom}, so it stops without saving", trouble.first_step)
        if (attempt := attempt_at(trouble, earlier, config)) > config.train.max_rewinds:
            tries = (
                f"It has gone back {attempt - 1} times in this place (train.max_rewinds), so the data is not the cause"
            )
            raise self.diverged(trouble.step, f"{trouble.symptom}. {tries}", trouble.first_step)
        sound = steps_to_go_back_to(trouble, store.checkpoints_in(self.path), attempt, config)
        to_step = next((step for step in sound if not store.damage(store.step_folder(self.path, step))), 0)
        has_start = self._began_at_start and not sound and (not self.branch or first_checkpoint(config, self.branch))
        if not (to_step or has_start):
            symptom = f"{trouble.symptom}, and no checkpoint from before that is left to go back to"
            raise self.diverged(trouble.step, symptom, trouble.first_step)
        rewind = plan_rewind(trouble, to_step or (self.branch or {}).get("step", 0), attempt, config)
        self.update_status(rewinds=[own.model_dump() for own in (*earlier, rewind)], is_rewinding=True)
        text = f"{trouble.symptom.capitalize()}. The run {rewind_phrase(rewind)}."
        log.warning("%s", text)
        self.events.add("rewind", text, step=trouble.step, **rewind.model_dump())

    def prune(self, settings: CheckpointConfig, ends_at: int | None = None) -> None:
        """`ends_at` is the step that is being saved, if no later one will show whether its weights are sound."""
        known = self.finder.last_sound_step
        sound = ends_at if ends_at and known >= ends_at - 1 else known
        prune(self.path, settings, list(self.finder.spikes), sound)

    def note_checkpoint(self, step: int) -> None:
        """A milestone's digest is kept, so that its scores still count once it has been deleted."""
        assert self._status is not None
        status, milestones = self._checkpoint_status(step), self._status["milestones"]
        milestone = (
            [{"step": step, "digest": status["checkpoint_digest"]}]
            if self._config.checkpoint.is_milestone(step)
            else []
        )
        self.update_status(milestones=[*milestones, *milestone], **status)

    def conclude(self, train_state: TrainState, was_interrupted: bool = False) -> str:
        """Returns the state in which the launch ends. If that is `diverged`, it raises an error instead."""
        step, config = train_state.step, self._config
        state = "finished" if step == Schedule(config, train_state).last_step else "stopped"
        state = "interrupted" if was_interrupted else state
        if state == "finished" and self._diverged_at(self.records()) is not None:
            raise self.diverged(step, "its loss or gradient had blown up by the last step")
        self.update_status(state=state, step=step, slow_ranks=[])
        for spike in guarded_spikes(self.finder.spikes):
            log.warning("The run has %s.%s", spike, self._kept_for(spike))
        return state

    def diverged(self, step: int, symptom: str, first_step: int | None = None) -> UserError:
        """Records that the run has diverged, and returns the error to raise."""
        records = self.records()
        since = self._diverged_at(records) or first_step or step
        self.update_status(state="diverged", step=step, diverged_at=since)
        advice = recovery_advice(
            self.path, self._config, records, store.checkpoints_in(self.path), self.finder.last_sound_step
        )
        return UserError(f"The run diverged at step {since}: {symptom}. {advice}")

    def close(self, ending: Ending) -> None:
        with suppress(OSError, UserError):
            self.lock.require_held()
            # A launch that was refused has changed nothing, and under Slurm the job script tells of it.
            if ending.code and self._status is not None:
                report_failure(self.events, ending)
                if self._status["state"] != "diverged":
                    write_json(self.path / STATUS, self._status | {"state": "failed"})
            elif ending.nodes:
                report_failure(self.events, ending)
        self.finish_wandb(ending.code)
        self.events.finish()
        self.lock.release()

    def _first_status(
        self, opening: Opening, metadata: CheckpointMetadata, previous: dict[str, Any], data: PhasedData
    ) -> dict[str, Any]:
        kept = previous if opening.checkpoint else {}
        # W&B cannot take steps back, and a copy must not log to its original.
        is_new_history = opening.is_copy or opening.goes_back or opening.step < kept.get("checkpoint_step", 0)
        return {
            "format_version": RUN_FORMAT_VERSION,
            "id": (not is_new_history and kept.get("id")) or os.urandom(6).hex(),
            "path": str(self.path.resolve()),
            "data_fingerprint": metadata.origin["data fingerprint"],
            "tokenizer_fingerprint": data.first.tokenizer_fingerprint,
            "made_from": metadata.origin,
            "changes": metadata.changes,
            "size": kept.get("size"),
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "milestones": [own for own in kept.get("milestones", []) if own["step"] <= opening.step],
            "branch": metadata.branch and metadata.branch.model_dump(),
            "rewinds": [rewind.model_dump() for rewind in metadata.rewinds],
        }

    def _note_how_the_last_launch_ended(self) -> None:
        """W&B has not heard what happened while there was no rank 0."""
        since = events_of_last_launch(self.path)
        self.events.recall([event for event in since if event.get("without_rank_0")])
        if self._previous.get("state") in ("dead", "running") and not any(event["kind"] == "crash" for event in since):
            self.events.add("crash", "The last launch was killed, and could not say why. This one takes over.")

    def _diverged_at(self, records: Sequence[Record]) -> int | None:
        assert self._status is not None
        return diverged_at(records, self._config.model.vocab_size, self._status["changes"])

    def _spike_entries(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(spike) for spike in self.finder.spikes]

    def _kept_for(self, spike: Spike) -> str:
        step = checkpoint_before(spike.last_sound_step, store.checkpoints_in(self.path))
        return f" The last checkpoint before it, {store.step_folder(self.path, step)}, is kept." if step else ""

    def _checkpoint_status(self, step: int) -> dict[str, Any]:
        return {"checkpoint_step": step, "checkpoint_digest": store.digest_of(store.step_folder(self.path, step))}

    def _remove_unusable(self, damaged: Sequence[Path]) -> None:
        for folder in damaged:
            folder.rename(folder.with_name(f"damaged-{folder.name}-{os.getpid()}"))
        store.remove_unfinished(self.path)
        for name in ("config.json", METRICS, STATUS, "starts.jsonl"):
            for draft in drafts_of(self.path / name):
                draft.unlink()

    def _go_back(self, step: int, keep_later: bool) -> list[Record]:
        """Returns the records up to `step`. The later steps are about to be run again."""
        records, problems = read_records(self.path / METRICS)
        # By each line's own step: a run that began from a copied checkpoint has none of the earlier lines.
        kept = {record["step"]: record for record in records if 0 < record.get("step", 0) <= step}
        last = max((record.get("step", 0) for record in records), default=0)
        saved_later = (
            max([*store.checkpoints_in(self.path), (self._status or self._previous).get("checkpoint_step", 0)]) > step
        )
        if (keep_later or saved_later) and (saved_later or last > step or (problems and not step)):
            set_aside(self.path, step)
        elif last > step:
            log.info("Steps %d to %d were not saved and will be run again.", step + 1, last)
        if len(kept) < step:
            log.warning(
                "%s lacks %d of the %d steps so far, so the loss curve will have a gap. Training is not affected.",
                *(self.path / METRICS, step - len(kept), step),
            )
        return [kept[number] for number in sorted(kept)]

    def _inherit(self, parent: BranchStart, keep_own: bool) -> list[Record]:
        """Returns the records that the branch shares with its parent."""
        if keep_own or store.checkpoints_in(self.path):
            self._go_back(0, keep_later=True)
        if len(parent.records) < parent.metadata.train_state.step:
            log.warning(
                "The metrics before %s are not all there, so the loss curve will have a gap.", parent.checkpoint
            )
        return parent.records
