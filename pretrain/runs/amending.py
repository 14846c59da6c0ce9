"""`pretrain amend`: the part of a config that can change while its job runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.checkpoint.store import CheckpointMetadata, Rewind
from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import read_json
from pretrain.common.provenance import require_same
from pretrain.config.load import with_changes
from pretrain.config.schema import RunConfig
from pretrain.data.phases import PhasedData, up_to_phase
from pretrain.runs.resume import require_same_past
from pretrain.runs.rewinds import with_rewinds
from pretrain.runs.schedule import Schedule


def amendment_of(config: RunConfig) -> dict[str, Any]:
    return {f"data.{key}": value for key, value in config.data.model_dump(include={"phases", "skip_batches"}).items()}


def amended(config: RunConfig, amendment: dict[str, Any], rewinds: Sequence[Rewind]) -> RunConfig:
    return with_rewinds(with_changes(config, amendment), rewinds)


def write_into_job(job: Path, amendment: dict[str, Any]) -> None:
    """Every start of a Slurm job reads the config in its folder."""
    settings = read_json(job / "config.json")
    settings["data"] |= {key.removeprefix("data."): value for key, value in amendment.items()}
    write_json(job / "config.json", settings)


def check_amendment(saved: CheckpointMetadata, config: RunConfig) -> None:
    """`config` is the amended one. Whatever passes here passes when the run goes on from `saved`."""
    if not config.checkpoint.keep:
        raise UserError("A run saves before it takes up an amendment, and this one's checkpoint.keep is 0.")
    require_same_past(saved, config)
    (data := PhasedData(config)).verify()
    begun = {key: value for key, value in up_to_phase(data.origin, saved.place.phase).items() if key != "tokenizer"}
    require_same(saved.origin, begun, "This changes the data of a phase that has begun", "Change only later phases.")
    if Schedule(config, saved.train_state).stop_step <= saved.train_state.step:
        raise UserError(f"{config.run_path} has no step left to take.")
