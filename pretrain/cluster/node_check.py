"""The quick check that each node passes before a requeued job trains on it."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from pretrain.cluster.queue import ask
from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.config.load import read_config
from pretrain.runtime.rank_info import node_name
from pretrain.runtime.resources import has_gpu_driver

log = logging.getLogger(__name__)

CHECK_VARIABLE = "PRETRAIN_NODE_CHECK"
CHECK_SECONDS = 600
PRODUCT_SIZE = 4096


def job_nodes() -> set[str]:
    return set(ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split())


def failing_nodes(job: Path) -> set[str]:
    """Of this job's. One that has fewer GPUs than another has lost some."""
    nodes = job_nodes()
    step = ["srun", f"--ntasks={len(nodes)}", "--ntasks-per-node=1", "--kill-on-bad-exit=0", "--cpu-bind=none"]
    check = [sys.executable, "-P", "-m", "pretrain.cli.requeue", "check", str(job)]
    with subprocess.Popen([*step, *check], stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=CHECK_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.terminate()
            output = process.communicate()[0]
    gpus = {node: int(count) for node, count in re.findall(r"^(\S+) passes with (\d+) GPUs$", output, re.MULTILINE)}
    return {node for node in nodes if gpus.get(node) != max(gpus.values(), default=0)}


def check_this_node(job: Path) -> int:
    try:
        config = read_config(job / "config.json")
        for share in (share for phase in config.by_phase.values() for share in phase.data.shares):
            next(user_path(share.path).parent.iterdir())
        with tempfile.TemporaryFile(dir=job):
            pass
        if (line := os.environ.get(CHECK_VARIABLE)) and subprocess.run(
            ["bash", "-c", line], stdout=sys.stderr
        ).returncode:
            raise UserError("the site's node_check failed")
        print(f"{node_name()} passes with {_working_gpus()} GPUs", flush=True)
    except (UserError, OSError, RuntimeError, StopIteration) as error:
        log.error("%s fails its check: %s", node_name(), error)
        return 1
    return 0


def _working_gpus() -> int:
    if not has_gpu_driver():
        return 0
    import torch

    # Sums of these are exact in any order, so every GPU must give what the host does.
    left, right = torch.randint(-1, 2, (2, PRODUCT_SIZE, PRODUCT_SIZE)).float()
    row_sums = left.double() @ right.double().sum(1)
    for gpu in range(torch.cuda.device_count()):
        product = left.cuda(gpu).half() @ right.cuda(gpu).half()
        if not torch.equal(product.double().sum(1).cpu(), row_sums):
            raise UserError(f"GPU {gpu} computes a wrong product")
    return torch.cuda.device_count()
