"""What is still to do for one run of a sweep, as `pretrain` command lines."""

from pathlib import Path
from typing import Any, NamedTuple

from pretrain.analysis.results import PAPER_SUITE, data_sizes
from pretrain.config.load import load_config
from pretrain.config.schema import RunConfig
from pretrain.errors import UserError
from pretrain.json_files import read_json
from pretrain.runs.status import read_status
from pretrain.study.spec import Spec

# Settings that leave a finished run's result as it is.
RESULT_NEUTRAL: dict[str, Any] = dict.fromkeys(("run_dir", "parallel", "checkpoint", "wandb", "monitor"), True) | {
    "train": {
        *("micro_batch_size", "compile", "activation_checkpointing", "attention_kernel", "loss_chunk_tokens"),
        *("deterministic", "max_skipped_steps", "stall_minutes", "check_memory"),
    }
}


class EvaluationFiles(NamedTuple):
    data: Path | None = None
    haystack: Path | None = None


def is_trained(config: RunConfig) -> bool:
    """A run with different settings counts as untrained. `train` then says whether it can resume."""
    return read_status(config.run_path).get("state") == "finished" and _was_run_with(config)


def has_diverged(config: RunConfig) -> bool:
    return bool(read_status(config.run_path).get("diverged")) and _was_run_with(config)


def require_same_held_out_text(config: RunConfig) -> None:
    """A finished run is not scored again, so its losses would pass for those on the new text."""
    if read_status(config.run_path).get("state") != "finished":
        return
    before = load_config(config.run_path / "config.json").validation
    if (before.tokens, before.test_split) != (config.validation.tokens, config.validation.test_split):
        raise UserError(
            f"{config.run_path} was validated on other text: validation.tokens or validation.test_split has changed. "
            "Adding a sweep's first grid turns the second on. Undo the change, or choose another --out."
        )


def _was_run_with(config: RunConfig) -> bool:
    return load_config(config.run_path / "config.json").model_dump(exclude=RESULT_NEUTRAL) == config.model_dump(
        exclude=RESULT_NEUTRAL
    )


def after_training(config: RunConfig, spec: Spec, files: EvaluationFiles) -> list[list[str]]:
    run, export = config.run_path, str(config.run_path / "export")
    step = read_status(run).get("checkpoint_step") if is_trained(config) else None

    def is_current(path: Path, **settings: Any) -> bool:
        result = read_json(path) if step and path.exists() else {}
        same_weights = step is not None and (result.get("training_state") or {}).get("step") == step
        return same_weights and all(result["settings"].get(key) == value for key, value in settings.items())

    commands = (
        [] if is_current(run / "export" / "config.json") else [["export", str(run), "--out", export, "--overwrite"]]
    )
    if spec.eval:
        tasks, limit = spec.eval.tasks or PAPER_SUITE, spec.eval.limit
        if not is_current(run / "eval" / "eval.json", tasks=tasks, limit=limit, data=data_sizes(files.data, tasks)):
            commands.append(["eval", export, *_flags(out=run / "eval", tasks=tasks, limit=limit, data=files.data)])
    if spec.niah:
        settings = spec.niah.model_dump() | {"lengths": sorted(set(spec.niah.lengths))}
        if not is_current(run / "niah" / "niah.json", **settings, haystack=files.haystack and files.haystack.name):
            commands.append(["niah", export, *_flags(out=run / "niah", **settings, **files._asdict())])
    return commands


def _flags(**values: Any) -> list[str]:
    spelt = {key: ",".join(map(str, value)) if isinstance(value, list) else value for key, value in values.items()}
    return [f"--{key}={value}" for key, value in spelt.items() if value is not None]
