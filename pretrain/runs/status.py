"""A run's status.json, for anyone who needs to know how far the run has come."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pretrain.checkpoint import store
from pretrain.checkpoint.store import Rewind
from pretrain.common.errors import UserError
from pretrain.common.json_files import NewerFormat, Stored, read_stored
from pretrain.common.provenance import SOURCE_SUFFIX
from pretrain.config.load import read_config
from pretrain.config.plugin_digest import stored_plugin_origin
from pretrain.config.plugin_files import PLUGINS_FOLDER
from pretrain.config.schema import RUN_FORMAT_VERSION, RunConfig
from pretrain.runs.divergence import diverged_at, has_overflowed
from pretrain.runs.lock import is_locked
from pretrain.runs.records import METRICS, last_record, read_records
from pretrain.runs.retention import checkpoint_before, guarded_spikes
from pretrain.runs.rewinds import without_rewinds
from pretrain.runs.spikes import Spike

log = logging.getLogger(__name__)

STATUS = "status.json"


class _Branch(Stored):
    parent: str
    step: int
    state: str


class _Milestone(Stored):
    step: int
    digest: str | None


class _Spike(Stored):
    step: int
    before: float
    peak: float
    recovered_at: int | None


class _Size(Stored, extra="forbid"):
    parameters: int
    table_parameters: int
    flops_per_token: float


class _SlowRank(Stored):
    rank: int
    node: str
    share: float


class _Status(Stored):
    state: Literal["running", "finished", "stopped", "interrupted", "failed", "diverged"]
    id: str = ""
    path: str = ""
    step: int = 0
    last_step: int | None = None
    slurm_job: str | None = None
    diverged_at: int | None = None
    checkpoint_step: int = 0
    checkpoint_digest: str | None = None
    data_fingerprint: str = ""
    tokenizer_fingerprint: str | None = None
    made_from: dict[str, Any] = {}
    changes: list[str] = []
    milestones: list[_Milestone] = []
    branch: _Branch | None = None
    spikes: list[_Spike] = []
    size: _Size | None = None
    rewinds: list[Rewind] = []
    # Set from the decision to go back until the later steps have been set aside.
    is_rewinding: bool = False
    slow_ranks: list[_SlowRank] = []


def read_status(run: Path) -> dict[str, Any]:
    """Empty if the run has not started, or the file is lost. A run whose job was killed has the state `dead`."""
    status = _stored(run)
    # Read again, since the job may have ended in between.
    if status.get("state") == "running" and not is_locked(run) and (status := _stored(run)).get("state") == "running":
        return status | {"state": "dead"}
    status = _upgraded(run, status) if status and "made_from" not in status else status
    # Earlier releases recorded only what a plugin's parts compute.
    lacks_sources = status and not any(key.endswith(SOURCE_SUFFIX) for key in status["made_from"])
    if lacks_sources and (run / PLUGINS_FOLDER).is_dir() and (config := stored_config(run)):
        status["made_from"] |= stored_plugin_origin(run, config)
    return status


def spikes_of(status: dict[str, Any]) -> list[Spike]:
    return [Spike(own["step"], own["before"], own["peak"], own["recovered_at"]) for own in status.get("spikes", ())]


def rewinds_of(status: dict[str, Any]) -> list[Rewind]:
    return [Rewind(**rewind) for rewind in status.get("rewinds", ())]


def rewind_phrase(rewind: Rewind) -> str:
    first, last = rewind.batches
    return (
        f"went back to step {rewind.to_step:,} after a spike at step {rewind.spike_step:,}, and passes over batches "
        f"{first:,} to {last:,}"
    )


def slow_phrase(rank: int, node: str, share: float) -> str:
    return f"Rank {rank} on {node} is slow: the others wait for it {share:.0%} of the time."


def spike_notes(run: Path, status: dict[str, Any]) -> list[str]:
    """A sentence about each rewind, the worst spike and the latest ones, with the checkpoint that is kept for each."""
    spikes, notes = spikes_of(status), []
    for spike in guarded_spikes(spikes):
        step = checkpoint_before(spike.last_sound_step, store.checkpoints_in(run))
        notes.append(f"{run.name} has {spike}." + (f" The checkpoint before it is of step {step}." if step else ""))
    if len(spikes) > len(notes):
        notes.append(f"{run.name} has {len(spikes)} spikes in all, which its {STATUS} lists.")
    return notes + [f"{run.name} {rewind_phrase(rewind)}." for rewind in rewinds_of(status)]


def stored_config(run: Path) -> RunConfig | None:
    """The config of the run's last start, or None if it cannot be read."""
    with suppress(UserError, FileNotFoundError):
        return read_config(run / "config.json")
    return None


def requested_config(run: Path) -> RunConfig | None:
    """The stored one, without the batches that the run's rewinds have added to it."""
    config = stored_config(run)
    return config and without_rewinds(config, rewinds_of(read_status(run)))


def state_phrase(status: dict[str, Any]) -> str:
    """To follow the run's name."""
    if status.get("state") == "diverged":
        return f"diverged at step {status['diverged_at']}" if status.get("diverged_at") else "diverged"
    phrases = {
        "running": "is still running",
        "dead": "is dead: its job was killed",
        "failed": "failed",
        "finished": "has finished",
        "": "has no status",
    }
    return phrases.get(state := status.get("state", ""), f"was {state}")


def final_checkpoint_digest(run: Path, status: dict[str, Any]) -> str | None:
    """Also once the checkpoint has been deleted, unless an older release saved it."""
    return store.digest_of(store.step_folder(run, status.get("checkpoint_step", 0))) or status.get("checkpoint_digest")


def _stored(run: Path) -> dict[str, Any]:
    try:
        return read_stored(run / STATUS, RUN_FORMAT_VERSION, _Status)
    except NewerFormat:
        raise
    except (UserError, FileNotFoundError):
        return {}


def _upgraded(run: Path, status: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases recorded fewer digests, and called a run finished although it had diverged."""
    config, names = stored_config(run), {"data_fingerprint": "data fingerprint", "tokenizer_fingerprint": "tokenizer"}
    origin = {name: status[key] for key, name in names.items() if key in status}
    if config and config.train.init_from is None:
        origin["initial weights"] = None
    status = status | {"made_from": origin}
    if status["state"] == "finished" and status.get("checkpoint_step"):
        status.setdefault("step", status["checkpoint_step"])
    step, has_ended = None, status["state"] in ("finished", "failed")
    if (
        config
        and has_ended
        and (has_overflowed(last := last_record(run)) or diverged_at([last], config.model.vocab_size) is not None)
    ):
        step = diverged_at(read_records(run / METRICS).sound, config.model.vocab_size)
    return status | {"state": "diverged", "diverged_at": step} if step is not None or status.get("diverged") else status
