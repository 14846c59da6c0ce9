"""Runs the trace in a process of its own, since it replaces parts of torch and of the trainer."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import read_json
from pretrain.config.fp8 import require_torchao
from pretrain.config.schema import RunConfig
from pretrain.runtime.launcher import die_with_parent, package_environment

# One thread, as a GPU's rank has for its loader and for Python.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "LOCAL_RANK": "0"}


def trace_step(config: RunConfig, ranks: int, ranks_per_node: int, generation: int | None) -> dict[str, Any]:
    """Rank 0's figures for one step, on devices of that `Device.generation`."""
    if config.model.architecture.has_tables and config.parallel.table_exchange == "whole":
        raise UserError(
            "parallel.table_exchange 'whole' cannot be traced, because DeepSpeed's own exchange reads the values of "
            "tensors. Set it to rows, or leave out --trace."
        )
    require_torchao(config)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_json(folder / "config.json", config.model_dump())
        done = subprocess.run(
            [
                sys.executable,
                "-P",
                "-m",
                "pretrain.trace.rank",
                scratch,
                *map(str, (ranks, ranks_per_node, generation or 0)),
            ],
            env=dict(os.environ) | package_environment() | ENVIRONMENT | {"RANK": "0", "WORLD_SIZE": str(ranks)},
            preexec_fn=die_with_parent(),
            capture_output=True,
            text=True,
        )
        if done.returncode and re.search("DynamicOutputShape|DataDependent", done.stderr):
            raise UserError(
                "This config's step cannot be traced, because a part reads the values of tensors, as top-k routing "
                "does. Leave out --trace."
            )
        if done.returncode:
            raise UserError("\n".join(["This config's step could not be traced.", *done.stderr.splitlines()[-20:]]))
        return dict(read_json(folder / "traced.json"))
