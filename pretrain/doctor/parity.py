"""Trains a sample of a config twice, on its own path and on the plain one, and compares the two checkpoints.

A loss hides most mistakes, so it also compares each weight's first moment, which is a sum of its gradients.
"""

import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from pretrain.bench.batches import on_random_corpus
from pretrain.checkpoint.reader import StateReader
from pretrain.checkpoint.store import checkpoints_in
from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.config.layout import layout_for
from pretrain.config.load import with_changes
from pretrain.config.schema import ParallelConfig, RunConfig
from pretrain.doctor.sample import STEPS, sample_of
from pretrain.model.spec.plugin_parts import PluginPart
from pretrain.model.spec.table_parts import EngramSpec
from pretrain.runs.alerts import COMMAND_VARIABLE
from pretrain.runs.records import METRICS, read_records
from pretrain.runtime.launcher import die_with_parent, package_environment
from pretrain.runtime.resources import local_gpus

PLAIN_PATH = {
    "parallel": ParallelConfig(offload_tables=False).model_dump(),
    "train.precision": "fp32",
    "train.compile": False,
    "train.attention_kernel": "sdpa",
    "train.activation_checkpointing": False,
    "train.micro_batch_size": 1,
}
# By precision, the largest relative error of a loss and of a moment. bf16's rounding alone gives the presets' moments
# up to 8% and FP8's up to 20%, and a gradient that lacks another rank's term is off by half or more.
TOLERANCES = {"bf16": (2e-3, 0.2), "fp32": (1e-4, 2e-3), "fp8": (1e-2, 0.35)}


class Trained(NamedTuple):
    losses: list[float]
    state: StateReader
    log: str


def compare_with_plain_path(config: RunConfig, ranks: int) -> str:
    """Says what agreed, or raises what did not."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sample = on_random_corpus(sample_of(config, ranks, on_gpu=local_gpus() > 0), folder / "data", STEPS)
        found = _train(sample, ranks, folder / "own")
        plain = _train(with_changes(sample, PLAIN_PATH), 1, folder / "plain")
        errors = _moment_errors(found.state, plain.state)
    remarks = re.findall("(?:Linear a|A)ttention uses .*", found.log)
    if config.train.dtype == "bf16" and (magnifying := _parts_that_magnify_rounding(sample)):
        errors = {name: error for name, error in errors.items() if not name.startswith(magnifying)}
        remarks.append("The own weights of Engram and of plugins' layers are compared only in fp32.")
    layout, (loss_tolerance, tolerance) = layout_for(sample, ranks), TOLERANCES[config.train.precision]
    path = f"{layout.split}, {config.train.precision}, "
    path += "compiled" if config.train.compile else "not compiled"
    if not all(math.isclose(*pair, rel_tol=loss_tolerance) for pair in zip(found.losses, plain.losses, strict=True)):
        raise UserError(f"The losses are {found.losses} ({path}), but {plain.losses} on the plain path.")
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        listed = ", ".join(f"{name} by {errors[name]:.1%}" for name in wrong[:5])
        raise UserError(f"The gradients of {len(wrong)} weights ({path}) differ from the plain path's: {listed}.")
    agreed = (
        f"{sample.model.num_layers} layers ({path}) give the plain path's gradients, to {max(errors.values()):.2%}."
    )
    return " ".join([agreed, *remarks])


def _parts_that_magnify_rounding(config: RunConfig) -> tuple[str, ...]:
    """Engram's gate does, and so may a plugin's layer: a router sends a token elsewhere for the last bit."""
    return tuple(
        f"model.layers.{layer}.{name}"
        for layer, block in enumerate(config.model.architecture.blocks)
        for name, part in block.parts.items()
        if isinstance(part, EngramSpec | PluginPart)
    )


def _train(config: RunConfig, ranks: int, run: Path) -> Trained:
    write_json(file := run.with_suffix(".json"), with_changes(config, {"run_dir": run}).model_dump())
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pretrain", "train", "--config", str(file), "--ranks", str(ranks)],
        env=dict(os.environ) | package_environment() | {COMMAND_VARIABLE: ""},
        preexec_fn=die_with_parent(),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise UserError("\n".join(done.stderr.splitlines()[-25:]))
    losses = [record["loss"] or math.nan for record in read_records(run / METRICS).sound]
    return Trained(losses, StateReader(checkpoints_in(run)[STEPS]), done.stderr)


def _moment_errors(found: StateReader, plain: StateReader) -> dict[str, float]:
    errors = {}
    for key in plain.state_keys():
        kind, _, name = key.partition("/")
        if kind == "exp_avg":
            wanted = plain.whole(key).double()
            errors[name] = ((found.whole(key) - wanted).norm() / wanted.norm().clamp(min=1e-30)).item()
    return errors
