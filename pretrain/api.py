"""The interface for notebooks and scripts. docs/reference/python.md describes it. Importing it does not load torch."""

import os
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pretrain.common.errors import UserError
from pretrain.common.files import user_path, write_json
from pretrain.config.load import as_overrides, read_config
from pretrain.config.plugins import TRUST_VARIABLE
from pretrain.config.schema import RunConfig as Config
from pretrain.data.phases import PhasedData
from pretrain.runs.records import METRICS, read_records
from pretrain.runs.resume import ResumeOptions
from pretrain.runtime.launcher import die_with_parent, package_environment

if TYPE_CHECKING:
    import pandas

__all__ = ["Config", "UserError", "compare", "export", "load_config", "read_metrics", "train"]

_KEPT_LINES = 100


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """A config file, a preset or a run's config. `overrides` has dotted keys, as `--set` does."""
    return read_config(name, as_overrides(overrides or {}))


def train(
    config: Config,
    *,
    ranks: int | None = None,
    allow_changes: bool = False,
    from_step: int | None = None,
    trust_plugins: bool = False,
) -> Path:
    """Trains or resumes in processes of its own, and returns the run directory. An interrupt saves first."""
    PhasedData(config)  # so that a message about missing data does not name the temporary file
    options = ResumeOptions(allow_changes, from_step).arguments()
    options += ([f"--ranks={ranks}"] if ranks is not None else []) + (["--trust-plugins"] if trust_plugins else [])
    with tempfile.TemporaryDirectory() as scratch:
        write_json(file := Path(scratch, "settings.json"), config.model_dump())
        code, output = _call(["train", "--config", str(file), *options])
    if code == 2:
        raise UserError(("\n" + output).rpartition("\nError: ")[2].strip())
    if code:
        raise RuntimeError(f"Training failed:\n{output}")
    return config.run_path


def read_metrics(run: str | Path) -> "pandas.DataFrame":
    """A row for each step, indexed by the step. Nested keys are joined by dots, as in `seconds.backbone`."""
    import pandas

    records, problems = read_records(user_path(run) / METRICS)
    if problems or not records:
        raise UserError(problems[0] if problems else f"{run} has no {METRICS} with a step in it.")
    return pandas.json_normalize([{"step": 0} | record for record in records]).set_index("step")


def export(
    source: str | Path,
    out: str | Path,
    *,
    dtype: Literal["fp32", "bf16"] | None = None,
    unfolded: bool = False,
    table_bits: Literal[8, 4] | None = None,
    tables: Literal["device", "host", "mapped"] | None = None,
    cache: Literal["kv", "recall"] | None = None,
    overwrite: bool = False,
    trust_plugins: bool = False,
) -> Path:
    """Writes a run, a checkpoint or a model in Hugging Face format, and returns `out`."""
    from pretrain.hf.export import writer

    _require_one_of("dtype", dtype, "fp32", "bf16")
    _require_one_of("table_bits", table_bits, 8, 4)
    _require_one_of("tables", tables, "device", "host", "mapped")
    _require_one_of("cache", cache, "kv", "recall")
    with _trusting(trust_plugins):
        writer.export(
            str(source),
            user_path(out),
            dtype=dtype,
            fold=not unfolded,
            table_bits=table_bits,
            overwrite=overwrite,
            tables=tables,
            cache=cache,
        )
    return user_path(out)


def compare(
    baseline: str | Path | Iterable[str | Path],
    candidate: str | Path | Iterable[str | Path],
    *,
    out: str | Path | None = None,
    loss: float | None = None,
    metric: Literal["test", "validation", "training"] | None = None,
) -> dict[str, Any]:
    """Token efficiency, with the keys of efficiency.json. With `out`, that file and its plot are kept there."""
    from pretrain.report.efficiency import analyse

    _require_one_of("metric", metric, "test", "validation", "training")
    first, second = (
        [user_path(run) for run in ([side] if isinstance(side, str | Path) else side)] for side in (baseline, candidate)
    )
    if not (first and second):
        raise UserError("The baseline and the candidate each need at least one run.")
    with tempfile.TemporaryDirectory() as scratch:
        return analyse(first, second, user_path(out or scratch), loss, metric)


def _call(words: list[str]) -> tuple[int, str]:
    """Passes the command's messages on through `sys.stderr`, which a notebook shows. Returns the last of them too."""
    lines = deque[str](maxlen=_KEPT_LINES)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "pretrain", *words],
        stderr=subprocess.PIPE,
        errors="replace",
        env=os.environ | package_environment(),
        preexec_fn=die_with_parent(signal.SIGTERM),
    ) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                lines.append(line)
                sys.stderr.write(line)
        except BaseException:
            process.terminate()
            sys.stderr.write(process.stderr.read())
            raise
    return process.returncode, "".join(lines)


def _require_one_of(name: str, value: object, *choices: object) -> None:
    if value not in (None, *choices):
        raise UserError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


@contextmanager
def _trusting(asked: bool) -> Iterator[None]:
    before = os.environ.get(TRUST_VARIABLE, "0")
    os.environ[TRUST_VARIABLE] = "1" if asked else before
    try:
        yield
    finally:
        os.environ[TRUST_VARIABLE] = before
