"""What is still to do for one run of a sweep. Nothing counts as done unless it was made from what is there now."""

import functools
import math
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.common.json_files import NewerFormat, read_json
from pretrain.common.ownership import Outputs
from pretrain.common.provenance import Origin, differences, indented
from pretrain.config.effects import validation_settings
from pretrain.config.plugin_digest import plugin_origin
from pretrain.config.plugin_files import read_plugins
from pretrain.config.plugins import is_trusted, stored_plugins, use_plugins_of
from pretrain.config.schema import RunConfig
from pretrain.data.corpus import MissingData
from pretrain.data.phases import PhasedData
from pretrain.evaluation.text_digests import haystack_digest, tasks_digest
from pretrain.report.results import PAPER_SUITE, RESULT_FILES, read_result
from pretrain.runs.branch import parent_differences
from pretrain.runs.identity import identity_differences, identity_of
from pretrain.runs.records import last_record
from pretrain.runs.resume import ResumeOptions, budget_bends_schedule
from pretrain.runs.schedule import Schedule
from pretrain.runs.status import final_checkpoint_digest, read_status, requested_config, stored_config
from pretrain.study.gather import checkpoint_scores_folder
from pretrain.study.spec import EvalSettings, NiahSettings


class EvaluationFiles(NamedTuple):
    data: Path | None = None
    haystack: Path | None = None


class Training:
    """Whether runs are trained as their configs say. It reads each corpus and initial model once."""

    def __init__(self) -> None:
        self._origins: dict[Any, Origin] = {}
        self._plugins_lock = threading.Lock()

    def is_done(self, config: RunConfig) -> bool:
        run, status = config.run_path, read_status(config.run_path)
        if status.get("state") != "finished" or self.differences(config) != []:
            return False
        before, last, saved = stored_config(run), last_record(run), store.checkpoints_in(run)
        assert before
        is_scored = "val_loss" in last and validation_settings(before) == validation_settings(config)
        has_metrics = last.get("step", 0) >= status.get("step", 0) and (is_scored or not config.validation.every_steps)
        # Deleting all checkpoints is how one saves space. Deleting only the last is how one asks for it again.
        return has_metrics and (not saved or status.get("checkpoint_step") in saved)

    def can_be_exported(self, config: RunConfig) -> bool:
        """Whether it is done, and its last checkpoint is sound if that still has to be exported."""
        if not self.is_done(config):
            return False
        last = next(iter(store.checkpoints_in(config.run_path).values()), None)
        return last is None or _current_export(config) is not None or store.damage(last) is None

    def has_diverged(self, config: RunConfig) -> bool:
        status = read_status(config.run_path)
        return status.get("state") == "diverged" and self.differences(config) == []

    def resume_options(self, config: RunConfig) -> ResumeOptions:
        """How to train so that the result is a fresh run's. A run whose settings or inputs have changed is refused."""
        run, status = config.run_path, read_status(config.run_path)
        newest = next(iter(store.checkpoints_in(run).values()), None)
        if status.get("state") == "diverged":
            return ResumeOptions(from_step=0)
        lines = self.differences(config, apart_from=["train.tokens"])
        if lines and (newest or status.get("state") == "finished"):
            raise UserError(
                f"{run} was made from other settings or files than this sweep has:{indented(lines)}\nUndo the change, "
                "or choose another --out. To train that run again, move its directory away."
            )
        if newest is None:
            return ResumeOptions(
                from_step=0 if status.get("state") == "finished" and self.differences(config) else None
            )
        if not store.has_sound_description(newest):  # `train` passes over it
            return ResumeOptions()
        saved = store.read_metadata(newest)
        step, last_step = saved.train_state.step, Schedule(config, saved.train_state).last_step
        with self._plugins_lock:
            use_plugins_of(config)
            return ResumeOptions(from_step=0 if last_step < step or budget_bends_schedule(saved, config) else None)

    def differences(self, config: RunConfig, apart_from: Sequence[str] = ()) -> list[str] | None:
        """None if the run has no config of its own to compare with."""
        if (before := requested_config(config.run_path)) is None:
            return None
        status = read_status(config.run_path)
        recorded = identity_of(before, status.get("made_from", {}))
        lines = identity_differences(recorded, identity_of(config, self._origin(config)), apart_from=apart_from)
        return lines + parent_differences(config, before, status.get("branch"))

    def _origin(self, config: RunConfig) -> Origin:
        from pretrain.train.start.origin import code_origin, weights_origin

        code = *config.plugins, *config.plugin_parts.items()
        key = (
            config.data.model_dump_json(),
            config.model.architecture,
            config.train.init_from,
            bool(config.train.branch_from),
            code,
        )
        if key not in self._origins:
            try:
                data = PhasedData(config).origin
            except MissingData:  # finished runs outlast their data
                data = {}
            origin = data | weights_origin(config) | plugin_origin(config, read_plugins(config.plugins))
            if is_trusted() or not stored_plugins(config):
                with self._plugins_lock:  # variants may give different parts the same name
                    use_plugins_of(config)
                    origin |= code_origin(config)
            self._origins[key] = origin
        return self._origins[key]


class Scoring:
    """The export and the evaluations of a sweep's runs."""

    def __init__(self, tasks: EvalSettings | None, needles: NiahSettings | None, files: EvaluationFiles) -> None:
        self._tasks, self._needles, self.files = tasks, needles, files

    def commands(self, config: RunConfig, is_trained: bool) -> list[list[str]]:
        run = config.run_path
        export, found = run / "export", _current_export(config) if is_trained else None
        commands = [] if found else [["export", str(run), "--out", str(export), "--overwrite"]]
        # An export that the user has edited stays as it is, and the checkpoint is scored in its place.
        scored = run if found and found.is_edited else export
        for kind, (settings, text, flags) in self._evaluations.items():
            if not (found and _is_current(run / kind / f"{kind}.json", {**found.origin, "text": text}, settings)):
                commands.append([kind, str(scored), *_flags(out=run / kind, **flags)])
        for step in self._earlier_steps(config, is_trained):
            (settings, text, flags), out = self._evaluations["eval"], checkpoint_scores_folder(run, step)
            checkpoint = store.step_folder(run, step)
            if not _is_current(out / "eval.json", {"checkpoint": store.digest_of(checkpoint), "text": text}, settings):
                commands.append(["eval", str(checkpoint), *_flags(out=out, **flags)])
        return commands

    @staticmethod
    def make_room(config: RunConfig, commands: Sequence[Sequence[str]], is_trained: bool) -> None:
        """Sets aside whatever these commands would have to refuse to replace, or would replace for good."""
        from pretrain.hf.export.replacing import make_room

        run = config.run_path
        for kind, *words in commands:
            if kind != "export":
                out = Path(next(word.removeprefix("--out=") for word in words if word.startswith("--out=")))
                Outputs.make_room(out, kind, RESULT_FILES[kind])
            elif store.checkpoints_in(run) or not is_trained:
                make_room(run / "export", [run])

    def _earlier_steps(self, config: RunConfig, is_trained: bool) -> list[int]:
        """Those of the chosen checkpoints that the run has, or will still save."""
        saved = store.checkpoints_in(config.run_path)
        start = re.search(r"step-([0-9]+)/?$", config.train.branch_from or "")
        passed = math.inf if is_trained else max([*saved, int(start[1]) if start else 0])
        chosen = sorted(set(self._tasks.steps if self._tasks else ()))
        return [step for step in chosen if step < config.total_steps and (step in saved or step > passed)]

    @functools.cached_property
    def _evaluations(self) -> dict[str, tuple[dict[str, Any], str | None, dict[str, Any]]]:
        """For each command, the settings that its result must have, the digest of its text, and its options."""
        found, (data, haystack) = {}, self.files
        if self._tasks:
            settings: dict[str, Any] = {"tasks": self._tasks.tasks or PAPER_SUITE, "limit": self._tasks.limit}
            found["eval"] = settings, tasks_digest(data, settings["tasks"]), settings | {"data": data}
        if self._needles:
            settings = self._needles.model_dump() | {"lengths": sorted(set(self._needles.lengths)), "seed": 0}
            found["niah"] = settings, haystack_digest(haystack, data), settings | self.files._asdict()
        return found


class _Export(NamedTuple):
    origin: Origin
    is_edited: bool = False


def _current_export(config: RunConfig) -> _Export | None:
    """The run's export, if its weights are whole and are those of the run's last checkpoint."""
    from pretrain.hf.folder.origin import origin_and_changes

    run, status = config.run_path, read_status(config.run_path)
    try:
        origin, changes = origin_and_changes(run / "export")
        settings = read_json(run / "export" / "config.json")
    except NewerFormat:
        raise
    except (UserError, FileNotFoundError):
        return None
    if not origin:
        # An earlier release's can be neither verified nor, without a checkpoint, made again.
        is_last = (settings.get("training_state") or {}).get("step") == status.get("checkpoint_step")
        return _Export({}) if is_last and not store.checkpoints_in(run) else None
    is_damaged = any(name.endswith(".safetensors") or not (run / "export" / name).exists() for name in changes)
    if is_damaged or final_checkpoint_digest(run, status) not in (None, origin.get("checkpoint")):
        return None
    is_rounded = settings.get("table_bits") or (config.train.precision, settings.get("dtype")) == ("fp32", "bfloat16")
    return _Export({"checkpoint": origin.get("checkpoint")}, True) if changes or is_rounded else _Export(origin)


def _is_current(path: Path, origin: Origin, settings: dict[str, Any]) -> bool:
    try:
        result = read_result(path)
    except NewerFormat:
        raise
    except (UserError, FileNotFoundError):
        return False
    recorded = dict.fromkeys([*origin, *settings], "unknown") | result.get("made_from", {}) | result.get("settings", {})
    return not differences(recorded, {**origin, **settings})


def _flags(**values: Any) -> list[str]:
    spelt = {key: ",".join(map(str, value)) if isinstance(value, list) else value for key, value in values.items()}
    return [f"--{key}={value}" for key, value in spelt.items() if value is not None]
