"""Runs MA-Recall's kernel in Triton's interpreter, or compiles it for an H100, and prints the findings as JSON."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch
import triton

from pretrain.hf.model import recall_attention, recall_kernel, recall_trial
from pretrain.hf.model.recall_kernel import Step


def step_of(dtype, group, head_dim, masked, normalised):
    like = torch.empty(1, 2, group, head_dim, dtype=dtype)
    extras = like if masked else None, like if normalised else None
    return recall_trial.trial_like(Step(like, like, like, like, like, like.int(), *extras, 1e-6))


def interpreted(export):
    """Not in bf16, in which the interpreter is wrong."""
    from tests.support.models import generated, load, relative_error

    cases = [
        (torch.float32, 1, 64, False, False),
        (torch.float32, 3, 12, True, True),
        (torch.float16, 8, 128, True, True),
    ]
    found = {"errors": [recall_trial.disagreement(step_of(*case)) / recall_trial.tolerance(case[0]) for case in cases]}
    options = {"max_new_tokens": 3, "min_new_tokens": 3}
    wanted, model = generated(load(export), **options)[1], load(export, recall=True)
    recall_attention.KERNEL_DEVICES, real, calls = ("cpu",), recall_attention.weighted_keys_and_rows, []
    recall_attention.weighted_keys_and_rows = lambda step: calls.append(step) or real(step)
    for cache in ("dynamic", "static"):
        found[cache] = relative_error(generated(model, cache_implementation=cache, **options)[1], wanted)
    found["calls"] = len(calls)

    recall_trial.VERDICTS.clear()
    recall_trial.weighted_keys_and_rows = lambda step: real(step._replace(sin=-step.sin))
    found["after a failed trial"] = relative_error(generated(model, **options)[1], wanted)
    return found | {"later calls": len(calls) - found["calls"]}


def compiled():
    """The launcher's own arguments, with a stand-in for the driver."""
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernel, binaries = recall_kernel.compiled(), []

    class Compiling:
        def __getitem__(self, grid):
            return lambda *arguments, **options: binaries.append(kernel.warmup(*arguments, grid=grid, **options))

    recall_kernel.compiled = Compiling
    found = {}
    widest = [(torch.bfloat16, 1, 64), (torch.bfloat16, 4, 128), (torch.float32, 4, 64)]
    for shape, has_extras in itertools.product(widest, (False, True)):
        recall_kernel.weighted_keys_and_rows(step_of(*shape, has_extras, has_extras))
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binaries[-1].asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        found[str((*shape, has_extras))] = {
            key: int(count) for key, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)
        }
    return found


print(json.dumps(interpreted(sys.argv[1]) if sys.argv[1:] else compiled()))
