"""Checks that a node is ready, by doing on a small scale everything that a long job does."""

import importlib.metadata
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from packaging.requirements import Requirement

from pretrain.config.load import config_arguments, load_config
from pretrain.data.indexed import ShardWriter
from pretrain.errors import UserError
from pretrain.runtime import toolchain
from pretrain.runtime.versions import versions

DISTRIBUTION = "memory-attention-pretrain"
TRAINING_LIBRARIES = ("torch", "deepspeed", "megatron-core", "numpy", "pydantic")
# Layouts round differently in bf16.
LOSS_TOLERANCE = 2e-3


class Finding(NamedTuple):
    name: str
    passed: bool
    detail: str


def examine(ranks: int | None) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as scratch:
        trial = _Trial(Path(scratch), ranks)
        checks: dict[str, Callable[[], str]] = {
            "versions": _versions,
            "compiler": _compiler,
            "devices": _devices,
            "steps": trial.alone,
            "collectives": trial.together,
        }
        for name, check in checks.items():
            try:
                yield Finding(name, True, check())
            except UserError as error:
                yield Finding(name, False, str(error))


def _versions() -> str:
    for requirement in map(Requirement, importlib.metadata.requires(DISTRIBUTION) or []):
        if requirement.name in TRAINING_LIBRARIES:
            try:
                found = importlib.metadata.version(requirement.name)
            except importlib.metadata.PackageNotFoundError:
                raise UserError(f"{requirement.name} is not installed. Run: pip install '{requirement}'") from None
            if not requirement.specifier.contains(found, prereleases=True):
                raise UserError(
                    f"{requirement.name} has version {found}, which is outside the tested range. Run: pip install "
                    f"'{requirement}'"
                )
    return ", ".join(f"{name} {version}" for name, version in versions().items())


def _compiler() -> str:
    toolchain.require_compiler(load_config("ma_tiny"))
    return subprocess.run([toolchain.compilers()[0], "--version"], capture_output=True, text=True).stdout.split("\n")[0]


def _devices() -> str:
    import torch

    from pretrain.runtime.resources import host_memory_bytes
    from pretrain.train.attention_kernel import why_no_flash_attn
    from pretrain.train.preflight import require_usable_gpus

    require_usable_gpus()
    host = f"{torch.get_num_threads()} cores and {host_memory_bytes() / 2**30:.0f} GiB of host memory"
    if not torch.cuda.is_available():
        return f"no GPU; {host}"
    reason = why_no_flash_attn(load_config("ma_2048_20B"), torch.cuda.get_device_capability()[0])
    kernel = f"flash-attn cannot be used, because {reason}" if reason else "flash-attn is available"
    return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}; {host}; {kernel}"


class _Trial:
    def __init__(self, folder: Path, ranks: int | None) -> None:
        self._folder, self._ranks = folder, ranks
        tokens = np.random.default_rng(0).zipf(1.5, 50_000).clip(max=4095).astype(np.uint16)
        writer = ShardWriter(folder / "data", folder, tokens.dtype)
        writer.add(tokens, np.array([len(tokens)]))
        writer.publish()
        self._losses: list[float] = []

    def alone(self) -> str:
        self._losses = self._train(1, 1, compiled=True)
        if not self._losses[-1] < self._losses[0]:
            raise UserError(f"The loss did not fall: {self._losses}")
        return (
            "trained with torch.compile and CPUAdam, and saved a checkpoint; the loss fell from "
            f"{self._losses[0]:.3f} to {self._losses[-1]:.3f}"
        )

    def together(self) -> str:
        from pretrain.runtime.resources import local_gpus

        ranks = self._ranks or local_gpus() or 2
        if ranks == 1:
            return "skipped, because there is only one rank"
        tensor = 2 if ranks % 2 == 0 else 1
        losses = self._train(ranks, tensor, compiled=False)
        if not all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in zip(losses, self._losses, strict=True)):
            raise UserError(f"{ranks} ranks give the losses {losses}, but one rank gives {self._losses}.")
        return f"TP{tensor} × DP{ranks // tensor} gives the same losses as one rank"

    def _train(self, ranks: int, tensor: int, compiled: bool) -> list[float]:
        run = self._folder / f"run-{ranks}"
        overrides = [f"run_dir={run}", f"data.path={self._folder / 'data'}", f"parallel.tensor={tensor}"]
        overrides += ["train.steps=3", "train.precision=bf16", f"train.compile={compiled}", "train.stall_minutes=3"]
        overrides += ["optimizer.warmup_steps=0", "validation.every_steps=0", "wandb.mode=disabled"]
        command = [sys.executable, "-P", "-m", "pretrain", "train", *config_arguments("ma_tiny", overrides)]
        done = subprocess.run([*command, "--ranks", str(ranks)], capture_output=True, text=True)
        if done.returncode:
            raise UserError("\n".join(done.stderr.splitlines()[-25:]))
        return [json.loads(line)["loss"] or math.nan for line in (run / "metrics.jsonl").read_text().splitlines()]
