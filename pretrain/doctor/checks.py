"""The checks, from the quickest to the slowest."""

import importlib.metadata
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from pretrain.bench.worker_group import started
from pretrain.common.errors import UserError
from pretrain.common.files import json_bytes
from pretrain.common.ownership import Outputs
from pretrain.config.load import load_config
from pretrain.config.schema import RunConfig
from pretrain.runtime import toolchain
from pretrain.runtime.resources import host_memory_bytes, local_gpus
from pretrain.runtime.versions import versions

DISTRIBUTION = "memory-attention-pretrain"
TRAINING_LIBRARIES = ("torch", "deepspeed", "megatron-core", "numpy", "pydantic")


class Finding(NamedTuple):
    name: str
    passed: bool
    detail: str


def examine(config: RunConfig | None, ranks: int | None, out: Path) -> Iterator[Finding]:
    """Without a config it tries a tiny model in the paper presets' layout and precision, and measures no speeds."""
    ranks = ranks or local_gpus() or max(config.parallel.fewest_ranks if config else 1, 2)
    tried = config or load_config("ma_tiny", ["train.precision=bf16", f"parallel.tensor={1 if ranks % 2 else 2}"])
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "compiler": lambda: _compiler(tried),
        "devices": lambda: _devices(tried),
        "steps": lambda: _steps(tried, ranks),
    }
    if config:
        checks["speeds"] = lambda: _speeds(tried, ranks, out / f"{socket.gethostname()}.json")
    for name, check in checks.items():
        try:
            yield Finding(name, True, check())
        except UserError as error:
            yield Finding(name, False, str(error))


def _versions() -> str:
    try:
        requirements = importlib.metadata.requires(DISTRIBUTION) or []
    except importlib.metadata.PackageNotFoundError:
        raise UserError("This project is not installed. In its checkout, run: pip install .") from None
    for requirement in map(Requirement, requirements):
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


def _compiler(config: RunConfig) -> str:
    toolchain.require_compiler(config)
    if not shutil.which(toolchain.compilers()[0]):
        return "none, and this config needs none"
    return subprocess.run([toolchain.compilers()[0], "--version"], capture_output=True, text=True).stdout.split("\n")[0]


def _devices(config: RunConfig) -> str:
    import torch

    from pretrain.train.attention_kernel import why_no_flash_attn
    from pretrain.train.start.preflight import require_usable_gpus

    require_usable_gpus()
    host = f"{torch.get_num_threads()} cores and {host_memory_bytes() / 2**30:.0f} GiB of host memory"
    if not torch.cuda.is_available():
        return f"no GPU; {host}"
    reason = why_no_flash_attn(config, torch.cuda.get_device_capability()[0])
    kernel = f"flash-attn cannot be used, because {reason}" if reason else "flash-attn is available"
    return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}; {host}; {kernel}"


def _steps(config: RunConfig, ranks: int) -> str:
    from pretrain.doctor.parity import compare_with_plain_path

    return compare_with_plain_path(config, ranks)


def _speeds(config: RunConfig, ranks: int, file: Path) -> str:
    outputs = Outputs(file.parent, file.stem, [file.name])
    with started(config, ranks, line="peak") as group:
        speeds = group.ask("speeds")["speeds"]
    outputs.publish({file.name: json_bytes(speeds)})
    listed = ", ".join(f"{name} {value:g}" for name, value in speeds.items())
    return f"{listed}; to plan with them, add --hardware {file} to `pretrain plan`"
