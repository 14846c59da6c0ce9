"""Rank 0's use of a run directory, from the first check to the final status."""

import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pretrain.checkpoint import store
from pretrain.checkpoint.store import CheckpointMetadata, TrainState
from pretrain.common.errors import UserError
from pretrain.common.files import drafts_of, user_path, write_json
from pretrain.common.provenance import Origin, differences
from pretrain.config.effects import training_settings, validation_settings
from pretrain.config.layout import Layout
from pretrain.config.plugin_files import Plugin, write_copies
from pretrain.config.schema import RUN_FORMAT_VERSION, CheckpointConfig, RunConfig
from pretrain.config.stored import has_been_launched
from pretrain.data.phases import PhasedData, up_to_phase, validation_text
from pretrain.runs import resume, starting_point
from pretrain.runs.branch import BranchStart, first_checkpoint, open_branch, require_same_parent
from pretrain.runs.disk import Disk
from pretrain.runs.divergence import diverged_at, recovery_advice
from pretrain.runs.events import Events, events_of_last_launch, report_failure
from pretrain.runs.lock import RunLock
from pretrain.runs.records import METRICS, Record, read_records, write_records
from pretrain.runs.requests import Requests
from pretrain.runs.resume import ResumeOptions
from pretrain.runs.retention import checkpoint_before, guarded_spikes, prune
from pretrain.runs.rewinds import Trouble, attempt_at, plan_rewind, steps_to_go_back_to, with_rewinds
from pretrain.runs.schedule import Schedule
from pretrain.runs.set_aside import set_aside
from pretrain.runs.spikes import NEW_SCALE, Spike, SpikeFinder
from pretrain.runs.starts import log_start
from pretrain.runs.status import STATUS, read_status, rewind_phrase, rewinds_of, spikes_of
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


def _sequences_of(config: RunConfig) -> tuple[int, bool]:
    return config.data.seq_len, config.data.mask_documents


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
        self._began_at_start: bool | None = None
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
        run, previous, self.plugins = self.path, self._status or self._previous, plugins
        from_step = None if starting_point.is_requeued(run) else options.from_step
        rewinds, is_by_hand = rewinds_of(previous), from_step is not None
        if is_rewinding := bool(previous.get("is_rewinding") and not is_by_hand):
            is_parents = rewinds[-1].to_step == (previous.get("branch") or {}).get("step")
            from_step = 0 if is_parents else rewinds[-1].to_step
        checkpoint, damaged = starting_point.find_checkpoint(run, previous, from_step)
        saved = store.read_metadata(checkpoint) if checkpoint else CheckpointMetadata(TrainState(), config, {})
        again = previous.get("branch") if is_rewinding else None
        parent = open_branch(config, data, origin, again) if config.train.branch_from and not checkpoint else None
        saved = parent.metadata if parent else saved
        step, goes_back, changes = saved.train_state.step, from_step is not None, []
        if not (checkpoint or goes_back):
            goes_back = not starting_point.is_plain_retry(config, origin, previous)
        if not previous or (goes_back and not is_rewinding):
            rewinds = list(saved.rewinds)
        config = with_rewinds(config, rewinds)
        if checkpoint:
            require_same_parent(config, saved)
            changes = resume.check_continuation(saved, config, origin, options.allow_changes or is_rewinding)
        if config.optimizer.rewarm_steps and not saved.branch:
            raise UserError("optimizer.rewarm_steps is for a branch, and this run is none. Set it to 0.")
        is_copy = starting_point.is_copy(run, user_path(previous.get("path") or saved.config.run_dir))
        if self._status is None:
            data.verify()
            if not checkpoint:
                data.scan_ids()
            self._note_how_the_last_launch_ended()

        self._config = config
        self._began_at_start = not checkpoint if self._began_at_start is None else self._began_at_start
        if checkpoint and not previous:
            log.warning("%s is missing or damaged, so it is written again from the checkpoint.", run / STATUS)
        for folder in damaged:
            folder.rename(folder.with_name(f"damaged-{folder.name}-{os.getpid()}"))
        self._remove_unfinished()
        records = self._go_back(step, goes_back) if parent is None else self._inherit(parent, goes_back)
        # W&B cannot take steps back, and a copy must not log to its original.
        same_history = checkpoint and not (is_copy or goes_back or step < previous.get("checkpoint_step", 0))
        has_other_plugins = differences(saved.origin, resume.changeable_code(origin))
        origin = {**origin, **up_to_phase(saved.origin, saved.place.phase)} | (
            resume.changeable_code(origin) if changes else {}
        )
        changes = [*saved.changes, *changes]
        self.finder = SpikeFinder(records, changes, config.optimizer.warmup_steps if config.train.init_from else 0)
        first_record = records[0]["step"] if records else step + 1
        self.finder.spikes[:0] = [  # whose metrics are lost
            dataclasses.replace(spike, recovered_at=spike.recovered_at or first_record)
            for spike in spikes_of(previous)
            if checkpoint and spike.step < first_record and not is_rewinding
        ]
        self._status = {
            "format_version": RUN_FORMAT_VERSION,
            "id": (same_history and previous.get("id")) or os.urandom(6).hex(),
            "path": str(run.resolve()),
            "data_fingerprint": origin["data fingerprint"],
            "tokenizer_fingerprint": data.first.tokenizer_fingerprint,
            "made_from": origin,
            "changes": changes,
            "size": previous.get("size") if checkpoint else None,
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "milestones": [own for own in previous.get("milestones", []) if checkpoint and own["step"] <= step],
            "branch": saved.branch and saved.branch.model_dump(),
            "rewinds": [rewind.model_dump() for rewind in rewinds],
        }
        train_state = resume.continued_state(saved, config)
        schedule, phase = Schedule(config, train_state), data.phases[saved.place.phase]
        self.update_status(
            state="running", last_step=schedule.last_step, **self._checkpoint_status(0 if parent else step)
        )

        is_unchanged = training_settings(saved.config) == training_settings(config) and not has_other_plugins
        takes_effect = step < schedule.stop_step or is_unchanged
        if not takes_effect:
            self._config = saved.config.model_copy(update={"run_dir": config.run_dir})
        elif _sequences_of(saved.config if parent else saved.phase_config) != _sequences_of(phase.config):
            # The digest of the text does not cover how it is cut.
            records = [record | {"val_text": "earlier"} if "val_loss" in record else record for record in records]
        elif validation_settings(saved.config) != validation_settings(config):
            records = [{"val_text": "earlier"} | record if "val_loss" in record else record for record in records]
        # Replaced and not appended to, in case it is a hard link to another run's.
        write_records(run, records)
        write_copies(run, self.plugins if takes_effect else ())
        write_json(run / "config.json", self._config.model_dump())
        log_start(self._config, saved, layout)
        last = records[-1] if records and records[-1].get("step") == step else {}
        text = validation_text(data, saved.place.phase)
        is_scored = "val_loss" in last and last.get("val_text", text) == text
        is_scored &= "tasks" in last or not schedule.scores_tasks(step)
        validates = bool(checkpoint and takes_effect and schedule.validates(step) and not is_scored)
        if parent:
            # So that a curve on new text begins where the branch does.
            scored = (record.get("val_text") for record in reversed(records) if "val_loss" in record)
            validates = bool(config.validation.every_steps and next(scored, None) != text)
            validates |= schedule.validates(step) and not is_scored
            checkpoint = parent.checkpoint
        is_new_scale = any(found and int(found[1]) == step for found in map(NEW_SCALE.match, changes))
        metadata = dataclasses.replace(
            saved,
            train_state=train_state if takes_effect else saved.train_state,
            config=resume.with_saved_table_update(config, saved.config),
            origin=origin,
            changes=changes,
            rewinds=rewinds,
            recent=() if is_new_scale else saved.recent,
        )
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

    def _remove_unfinished(self) -> None:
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
