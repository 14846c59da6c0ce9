"""`pretrain batch`: the text of a step's batch, and where each part of it comes from."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from pretrain.checkpoint import store
from pretrain.checkpoint.store import TrainState
from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.config.load import read_config, validate
from pretrain.config.schema import RunConfig
from pretrain.config.stored import is_run, starts_of
from pretrain.data.batches import check_ids
from pretrain.data.indexed import unmarked
from pretrain.data.phases import PhasedData, StepData, origin_in_phase
from pretrain.data.place import DataPlace
from pretrain.data.tokenizer import DEFINITION
from pretrain.runs.records import METRICS, read_records
from pretrain.runs.schedule import Schedule
from pretrain.runs.status import read_status


def batch_of(name: str, overrides: Sequence[str], step: int) -> dict[str, Any]:
    if is_run(run := user_path(name)) and not overrides:
        config, state, place = _start_before(run, step)
        data = PhasedData(config)
        phase = config.pace.phase_after(Schedule(config, state).tokens(step - 1))
        made_from = origin_in_phase(read_status(run).get("made_from", {}), phase)
        if made_from.get("data fingerprint") not in (None, data.phases[phase].fingerprint):
            raise UserError(f"The data of step {step} is no longer what {run} was trained on.")
    else:
        config, state, place = read_config(name, overrides), TrainState(), DataPlace()
        if config.train.branch_from:
            raise UserError("A branch's batches depend on its parent's. Give its run directory, without --set.")
        data = PhasedData(config)
    if step > (last_step := Schedule(config, state).last_step):
        raise UserError(f"{name} ends at step {last_step}.")
    found = next(itertools.islice(data.steps(state.step, state.tokens, place), step - state.step - 1, None))
    return {"step": step, "batch": found.batch, "phase": found.place.phase, "sequences": list(_sequences(found))}


def batch_text(batch: dict[str, Any]) -> str:
    lines = [f"Step {batch['step']} takes batch {batch['batch']}, in phase {batch['phase']}."]
    for number, sequence in enumerate(batch["sequences"], start=1):
        places = ", ".join(f"{span['file']} from token {span['start']:,}" for span in sequence["spans"])
        lines += ["", f"--- Sequence {number}, of {sequence['source']}: {places}", sequence["text"]]
    # A terminal would act on these.
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", "\n".join(lines))


def _start_before(run: Path, step: int) -> tuple[RunConfig, TrainState, DataPlace]:
    """The launch or rewind that took this step last, or would take it."""
    start = next((start for start in reversed(starts_of(run)) if start.get("step", step) < step), None)
    if start is None:
        parent = (read_status(run).get("branch") or {}).get("parent")
        raise UserError(f"{run} has no record of step {step}." + (f" Ask its parent, {parent}." if parent else ""))
    config = validate(start["config"], str(run / "starts.jsonl"))
    if "place" in start:
        return config, TrainState(start["step"], start["tokens"]), DataPlace.model_validate(start["place"])
    # Earlier releases had neither phases nor skipped batches, so any checkpoint has the place.
    tokens = {0: 0} | {record.get("step", 0): record["tokens"] for record in read_records(run / METRICS).sound}
    newest = next(iter(store.checkpoints_in(run).values()), None)
    if start["step"] not in tokens or (config.train.branch_from and not newest):
        raise UserError(f"{run} no longer has the metrics and the checkpoint that say where step {step} began.")
    return (
        config,
        TrainState(start["step"], tokens[start["step"]]),
        store.read_metadata(newest).place if newest else DataPlace(),
    )


def _sequences(step: StepData) -> Iterator[dict[str, Any]]:
    config, folder = step.data.config, step.data.tokenizer_folder
    tokenizer, length = Tokenizer.from_file(str(folder / DEFINITION)) if folder else None, config.data.seq_len
    positions = step.position + np.arange(config.train.global_batch_size)
    for corpus, sequence in zip(*(column.tolist() for column in step.loader.order.at(positions)), strict=True):
        spans = list(step.data.corpora[corpus].train.cut(sequence * length, (sequence + 1) * length + 1))
        stored = np.concatenate([check_ids(span, config.model.vocab_size) for span in spans]).astype(np.int64)
        ids = unmarked(stored).tolist()
        yield {
            "source": config.data.shares[corpus].path,
            "spans": [{"file": span.shard.path.name, "start": span.start, "stop": span.stop} for span in spans],
            "text": tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else " ".join(map(str, ids)),
            "ids": ids,
            "learnt": (stored >= 0).tolist(),
        }
