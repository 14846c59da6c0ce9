"""lm-eval's own tasks, reading local files where a directory of them is given."""

import difflib
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from pretrain.common.errors import UserError
from pretrain.data import hub

SPLIT_KEYS = ("training_split", "validation_split", "test_split", "fewshot_split")


@functools.cache
def task_manager() -> TaskManager:
    """It reads thousands of files."""
    return TaskManager()


def stock_settings(manager: TaskManager, task: str) -> dict[str, Any]:
    return dict(load_yaml(manager.task_index[task].yaml_path, resolve_func=False, recursive=True))


def scored_split(settings: dict[str, Any]) -> str:
    return str(settings.get("test_split") or settings["validation_split"])


def example_split(settings: dict[str, Any]) -> str | None:
    """Where lm-eval takes a prompt's examples from. None if the task lists its own."""
    chosen = settings.get("fewshot_config") or {}
    named = chosen.get("split") or settings.get("fewshot_split")
    usual = settings.get("training_split") or settings.get("validation_split") or settings.get("test_split")
    return named or (None if chosen.get("samples") else usual)


def load_tasks(
    manager: TaskManager,
    names: Sequence[str],
    data: Path | None,
    shots: int | None = None,
    data_option: str = "--data ",
) -> list[Any]:
    for name in names:
        if name not in manager.task_index:
            nearest = difflib.get_close_matches(name, manager.all_tasks, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "`lm_eval ls tasks` lists them."
            raise UserError(f"lm-eval has no task {name}. {hint}")
    if data is None:
        hub.require_network(
            f"The data of {names[0]}",
            f"pretrain fetch --config CONFIG (then add {data_option}data/eval to this command)",
        )
        try:
            loaded = manager.load(list(names))
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"The tasks' data could not be downloaded ({str(error)[:200]}). Use {data_option}DIR."
            ) from None
        return [
            loaded["groups"][name] if name in loaded["groups"] else loaded["tasks"].get(name, name) for name in names
        ]
    return [_local_task(manager, name, data, shots) for name in names]


def _local_task(manager: TaskManager, name: str, data: Path, shots: int | None) -> Any:
    if name not in manager.all_subtasks:
        raise UserError(f"{name} is a group of tasks. With --data, name each of its tasks.")
    settings = stock_settings(manager, name)
    files = {file.stem: file for file in sorted((data / name).glob("*.jsonl"))}
    if (split := scored_split(settings)) not in files:
        raise UserError(
            f"There is no {data / name / split}.jsonl. Download the evaluation data with `pretrain fetch --config "
            "ma_tiny`."
        )
    # lm-eval would quietly take them from the scored split.
    if shots and settings.get("num_fewshot") != 0 and (examples := example_split(settings)) not in (None, *files):
        raise UserError(
            f"There is no {data / name / str(examples)}.jsonl to take examples from. Download it with `pretrain fetch "
            "--config ma_tiny --few-shot`."
        )
    absent = {key: None for key in SPLIT_KEYS if settings.get(key) not in files}
    rows = {split: _rows(file) for split, file in files.items() if split in map(settings.get, SPLIT_KEYS)}
    try:
        splits = datasets.DatasetDict({split: datasets.Dataset.from_list(found) for split, found in rows.items()})
        local = load_yaml(manager.task_index[name].yaml_path) | absent | {"custom_dataset": lambda **_: splits}
        return manager.load([local])["tasks"][name]
    except Exception as error:  # the task's own templates and functions raise what they like
        raise UserError(f"{files[split]} does not have the fields that {name} needs: {error!r}") from None


def _rows(file: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines(), start=1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError, RecursionError):
            raise UserError(f"{file}, line {number} is not a JSON object in UTF-8.") from None
    if not rows:
        raise UserError(f"{file} is empty.")
    return rows
