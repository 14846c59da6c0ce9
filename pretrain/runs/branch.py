"""`train.branch_from`: what a new run takes over from another's checkpoint. Nothing here writes."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.checkpoint import store
from pretrain.checkpoint.store import Branch, CheckpointMetadata, TrainState
from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.common.provenance import CODE_SUFFIX, DATA_CHECKSUM, Origin, differences, indented, require_same
from pretrain.config.effects import ROPE_SETTINGS, fixed_settings
from pretrain.config.schema import RunConfig
from pretrain.config.stored import is_run
from pretrain.data.phases import DATA_KEYS, PhasedData, origin_in_phase, up_to_phase
from pretrain.data.place import DataPlace
from pretrain.data.run_data import RunData
from pretrain.runs.divergence import require_not_ruined
from pretrain.runs.records import METRICS, Record, read_records
from pretrain.runs.resume import START_AGAIN, budget_bends_schedule, changeable_code, continued_state, recipe_of
from pretrain.runs.schedule import Schedule
from pretrain.runs.status import read_status, stored_config

log = logging.getLogger(__name__)

THEN, NOW = "in the parent", "here"
RATE_JUMP = 2


class BranchStart(NamedTuple):
    checkpoint: Path
    # The parent's state and last phase, with the branch's origin, changes, ancestry and place in the data.
    metadata: CheckpointMetadata
    # The parent's, up to the checkpoint.
    records: list[Record]


def starts_as_branch(config: RunConfig, from_step: int | None) -> bool:
    """Once a branch has saved, it no longer needs its parent."""
    has_own = store.checkpoints_in(config.run_path) if from_step is None else from_step
    return bool(config.train.branch_from and not has_own)


def require_apart(config: RunConfig) -> None:
    """The parent must never be written to."""
    if config.train.branch_from:
        path, run_path = user_path(config.train.branch_from), config.run_path.resolve()
        parent = _run_of(path) or path
        if run_path.is_relative_to(parent.resolve()) and (is_run(parent) or run_path == parent.resolve()):
            raise UserError(f"A branch needs a directory outside its parent's, {parent}. Add --set run_dir=NEW_DIR")


def check_branch(
    config: RunConfig, data: PhasedData, checkpoint: Path | None = None
) -> tuple[Path, CheckpointMetadata]:
    """All that can be known without torch, and without reading the checkpoint's tensors."""
    checkpoint = checkpoint or _named_checkpoint(config)
    if not store.has_sound_description(checkpoint):
        raise UserError(f"The checkpoint {checkpoint} is damaged. Branch from another one.")
    saved = store.read_metadata(checkpoint)
    require_same_kind(config, data, saved.config, saved.origin, checkpoint)
    if parent := _run_of(checkpoint):
        require_not_ruined(
            parent, saved, "To go on from these weights deliberately, copy the checkpoint out of its run."
        )
    require_steps_left(config, continued_state(saved, config), checkpoint)
    return checkpoint, saved


def require_same_kind(config: RunConfig, data: PhasedData, parent: RunConfig, origin: Origin, source: Path) -> None:
    """`origin` is the parent's."""
    ours = {key: value for key, value in fixed_settings(config).items() if key not in ROPE_SETTINGS}
    if data.first.fingerprint != origin["data fingerprint"] and data.first.tokenizer_fingerprint:
        ours["tokenizer"] = data.first.tokenizer_fingerprint
    theirs = fixed_settings(parent) | {key: value for key, value in origin.items() if value}
    if lines := differences(theirs, ours, THEN, NOW):
        raise UserError(
            f"This config cannot branch from {source}:{indented(lines)}\nA branch keeps its parent's model, seed, "
            "optimizer and tokenizer. To take only the weights, export them and use train.init_from."
        )


def require_steps_left(config: RunConfig, state: TrainState, source: Path) -> None:
    step, schedule = state.step, Schedule(config, state)
    if schedule.stop_step <= step:
        cure = "Raise train.steps or train.tokens, which count the parent's too"
        cure = "Add --set train.stop_at_step=null" if schedule.last_step > step else cure
        raise UserError(f"{source} is at step {step}, so this branch would have no step to take. {cure}")


def first_checkpoint(config: RunConfig, branch: Mapping[str, Any]) -> Path | None:
    """The one from which a branch began, if it is still there. Its parent may have saved others since."""
    path = user_path(config.train.branch_from or branch["parent"])
    checkpoint = store.step_folder(path, branch["step"]) if is_run(path) else path
    with suppress(UserError, OSError):
        return checkpoint if store.state_digest(checkpoint) == branch["state"] else None
    return None


def open_branch(
    config: RunConfig, data: PhasedData, origin: Origin, again: Mapping[str, Any] | None = None
) -> BranchStart:
    """`again` is the record of a branch that rewinds to its beginning."""
    first = first_checkpoint(config, again) if again else None
    if again and not first:
        raise UserError(
            f"The run must go back to step {again['step']} of {again['parent']}, which is gone. {START_AGAIN}"
        )
    checkpoint, saved = check_branch(config, data, first)
    if problem := store.damage(checkpoint):
        require_still_there(checkpoint)
        raise UserError(f"The checkpoint {checkpoint} is damaged: {problem}. Branch from another one.")
    code = {
        key: value for key, value in origin.items() if key.endswith(CODE_SUFFIX) and key not in changeable_code(origin)
    }
    require_same(saved.origin, code, f"{checkpoint} was trained with other code", "Undo the edit to branch from it.")
    parent, step = _run_of(checkpoint), saved.train_state.step
    branch = Branch(
        parent=str((parent or checkpoint).resolve()),
        parent_id=read_status(parent).get("id") if parent else None,
        step=step,
        state=store.state_digest(checkpoint),
    )
    phase = config.pace.phase_after(saved.train_state.tokens)
    changes = [f"after step {step}, {change}" for change in _changes(saved, config, origin, phase)]
    log.info("Branching from %s%s", checkpoint, f", with these changes:{indented(changes)}" if changes else ".")
    replaced = (*DATA_KEYS, *changeable_code(saved.origin))
    inherited = {key: value for key, value in up_to_phase(saved.origin, 1).items() if key not in replaced}
    metadata = CheckpointMetadata(
        dataclasses.replace(saved.train_state, branched_at=step),
        saved.phase_config,
        {**inherited, **origin},
        [*saved.changes, *changes],
        branch,
        place=_place_in(data.phases[phase], phase, saved),
        recent=saved.recent,
    )
    records = read_records(parent / METRICS).sound if parent else []
    records = [record for record in records if 0 < record.get("step", 0) <= step]
    rate, last_rate = (
        Schedule(config, continued_state(metadata, config)).lr(step + 1),
        records[-1].get("lr") if records else None,
    )
    if changes and isinstance(last_rate, float) and rate > RATE_JUMP * last_rate:
        log.warning(
            "The learning rate jumps from %.3g to %.3g. optimizer.rewarm_steps would warm it up.", last_rate, rate
        )
    return BranchStart(checkpoint, metadata, records)


def parent_differences(config: RunConfig, before: RunConfig, branch: Mapping[str, Any] | None) -> list[str]:
    """`before` and `branch` are what the run has recorded. A parent that has since been deleted is not compared."""
    if not (name := config.train.branch_from):
        return []
    is_same = bool(
        branch and _is_parent(user_path(name), branch, config.run_path, before.train.branch_from in (None, name))
    )
    earlier = f"step {branch['step']} of {branch['parent']}" if branch else "none"
    return [] if is_same else [f"train.branch_from: {earlier} before, and {name} is something else"]


def _is_parent(path: Path, branch: Mapping[str, Any], run_path: Path, if_unknown: bool) -> bool:
    """By the checkpoint's contents or, once that is pruned, by the losses that led to it."""
    parent, step = path if is_run(path) else _run_of(path), branch["step"]
    checkpoint = store.step_folder(path, step) if is_run(path) else path
    with suppress(UserError, OSError):
        return bool(store.state_digest(checkpoint) == branch["state"])
    if parent is None:
        return if_unknown
    if read_status(parent).get("id", "") == branch.get("parent_id"):
        return is_run(path) or if_unknown
    ours, theirs = (
        {r.get("step", 0): r.get("loss") for r in read_records(run / METRICS).sound} for run in (run_path, parent)
    )
    if shared := [number for number in ours.keys() & theirs.keys() if number <= step]:
        return all(ours[number] == theirs[number] for number in shared) and (is_run(path) or if_unknown)
    return if_unknown


def require_same_parent(config: RunConfig, saved: CheckpointMetadata) -> None:
    if lines := parent_differences(config, saved.config, saved.branch.model_dump() if saved.branch else None):
        raise UserError(
            f"{config.run_path} holds a different run:{indented(lines)}\nTo go on without that parent, add "
            f"--set train.branch_from=null. {START_AGAIN}"
        )


def require_still_there(checkpoint: Path) -> None:
    if (checkpoint / store.CHECKSUMS).exists():
        return
    if not (parent := _run_of(checkpoint)):
        raise UserError(f"train.branch_from names {checkpoint}, which is neither a checkpoint nor a run.")
    steps = ", ".join(map(str, reversed(store.checkpoints_in(parent)))) or "none"
    raise UserError(
        f"train.branch_from names {checkpoint}, which {parent} has not saved, or has deleted under checkpoint.keep. "
        f"The steps that it has now are: {steps}. To keep a checkpoint, list its step in checkpoint.milestones."
    )


def warn_if_prunable(config: RunConfig, saved: CheckpointMetadata) -> None:
    """For a branch that has to wait in a queue."""
    checkpoint, step = user_path(config.train.branch_from or ""), saved.train_state.step
    if is_run(checkpoint) or not (parent := _run_of(checkpoint)) or read_status(parent).get("state") == "finished":
        return
    if not any(version and version.checkpoint.is_milestone(step) for version in (saved.config, stored_config(parent))):
        log.warning(
            "%s is no milestone, so its run may delete it before the branch has saved. To be safe, copy it with "
            "`cp -al` to a name such as %s, and branch from the copy.",
            *(checkpoint, checkpoint.with_name(f"kept-{step}")),
        )


def _named_checkpoint(config: RunConfig) -> Path:
    path = user_path(config.train.branch_from or "")
    if not is_run(path):
        require_still_there(path)
        return path
    if not (checkpoints := store.checkpoints_in(path)):
        raise UserError(f"train.branch_from names the run {path}, which has no checkpoint yet.")
    return checkpoints[max(checkpoints)]


def _run_of(checkpoint: Path) -> Path | None:
    run = checkpoint.parent.parent
    return run if checkpoint.parent.name == "checkpoints" and is_run(run) else None


def _changes(saved: CheckpointMetadata, config: RunConfig, origin: Origin, phase: int) -> list[str]:
    def settings(run: RunConfig, made_from: Origin) -> dict[str, Any]:
        rope = {key: fixed_settings(run)[key] for key in ROPE_SETTINGS}
        return recipe_of(run, made_from) | rope | {"data": made_from["data fingerprint"]}

    theirs, ours = origin_in_phase(saved.origin, saved.place.phase), origin_in_phase(origin, phase)
    # The parent's own re-warming is no part of this branch's.
    before = settings(saved.phase_config, theirs) | {"optimizer.rewarm_steps": 0}
    after = settings(config.by_phase[phase], ours)
    if before["data"] == after["data"] and DATA_CHECKSUM in theirs:
        before["data"], after["data"] = theirs[DATA_CHECKSUM], ours.get(DATA_CHECKSUM)
    changes = differences(before, after, "before", "after")
    if budget_bends_schedule(saved, config):
        first, second = Schedule(saved.config, saved.train_state), Schedule(config, continued_state(saved, config))
        changes.append(f"the last step: {first.last_step} before, {second.last_step} after")
    return changes


def _place_in(data: RunData, phase: int, saved: CheckpointMetadata) -> DataPlace:
    """`data` and `phase` are those of the branch's first step."""
    place, history = saved.place, saved.place.history
    is_same_data = origin_in_phase(saved.origin, place.phase)["data fingerprint"] == data.fingerprint
    if not (is_same_data and saved.phase_config.data.seq_len == data.config.data.seq_len):
        corpora = data.corpus_fingerprints if is_same_data else saved.corpora or _corpora_of_older(saved)
        history = history.until(saved.train_state.tokens + place.skipped_tokens, saved.phase_config, corpora)
    return place.model_copy(update={"phase": phase, "history": history})


def _corpora_of_older(saved: CheckpointMetadata) -> Sequence[str]:
    """Before format version 5, a checkpoint had one fingerprint for a whole blend."""
    if len(saved.config.data.shares) == 1:
        return [saved.origin["data fingerprint"]]
    with suppress(UserError):
        if (data := RunData(saved.config)).fingerprint == saved.origin["data fingerprint"]:
            return data.corpus_fingerprints
    paths = ", ".join(share.path for share in saved.config.data.shares)
    raise UserError(f"To know what the parent has read, this branch needs the parent's data as it was: {paths}.")
