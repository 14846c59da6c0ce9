"""GPUs by name: their makers' dense bf16 peaks, their memory, and the speeds that `plan` assumes for them."""

from pathlib import Path
from typing import NamedTuple

from pretrain.common.errors import UserError
from pretrain.common.yaml_files import read_settings
from pretrain.config.fields import Positive, Section
from pretrain.config.load import validate_section
from pretrain.config.schema import RunConfig


class GPU(NamedTuple):
    tflops: float
    memory_gib: float
    # In GB/s. The link is to the node's other GPUs, in one direction: NVLink, or PCIe for a card.
    memory_bandwidth: float
    link_bandwidth: float
    pcie_bandwidth: float = 64
    # The major compute capability.
    generation: int = 9


class Speeds(Section):
    """What one rank achieves, and not peaks. Bandwidths are in GB/s."""

    matmul_tflops: Positive
    """Assumed: 57% of the peak."""
    attention_tflops: Positive
    """Causal, forward and backward. Assumed: 23% of the peak."""
    memory_bandwidth: Positive
    """The GPU's. Assumed: 80% of the peak."""
    link_bandwidth: Positive
    """To the node's other GPUs, one way. Assumed: 80% of the peak."""
    node_network_bandwidth: Positive
    """Assumed: 80% of eight 400 Gb/s adapters."""
    host_memory_bandwidth: Positive
    """One rank's share. Assumed: an eighth of 250."""
    pcie_bandwidth: Positive
    """Assumed: 80% of the peak."""
    launch_microseconds: Positive = 25
    """Python's time for a kernel: our CPU's 20, and 5 for the driver."""
    loader_nanoseconds: Positive = 100
    """For one read of a hashed table, as on our CPU."""
    link_microseconds: Positive = 3.4
    """One hop within a node, as NCCL assumes of NVLink."""
    network_microseconds: Positive = 15
    """One hop between nodes."""


# What one node of CPUs cannot measure. It takes the network to be 10 Gb/s, and has no PCIe to cross.
CPU_LINKS = dict.fromkeys(("link_bandwidth", "node_network_bandwidth", "pcie_bandwidth"), 1.25)

GPUS = {
    "H800": GPU(989, 79, 3350, 200),
    "H800-PCIe": GPU(756, 79, 2000, 64),
    "H100": GPU(989, 79, 3350, 450),
    "H100-PCIe": GPU(756, 79, 2000, 64),
    "H100-NVL": GPU(835, 93, 3900, 64),
    "H200": GPU(989, 139, 4800, 450),
    "H200-NVL": GPU(835, 139, 4800, 64),
    "A800": GPU(312, 79, 2039, 200, 32, 8),
    "A100": GPU(312, 79, 2039, 300, 32, 8),
    "A100-40GB": GPU(312, 39, 1555, 300, 32, 8),
}


def speeds_of(kind: str, file: Path | None) -> Speeds | None:
    """Our assumptions for a GPU, overridden by the user's file. None for a CPU that no file describes."""
    assumed = CPU_LINKS
    if gpu := GPUS.get(kind):
        assumed = {
            # These two are fitted to published runs, which tests/plan/test_published_runs.py lists.
            "matmul_tflops": round(0.57 * gpu.tflops),
            "attention_tflops": round(0.23 * gpu.tflops),
            "memory_bandwidth": round(0.8 * gpu.memory_bandwidth),
            "link_bandwidth": round(0.8 * gpu.link_bandwidth),
            # Eight adapters of 400 Gb/s, and a node's 250 GB/s of host memory shared between eight ranks.
            "node_network_bandwidth": 0.8 * 400,
            "host_memory_bandwidth": 31,
            "pcie_bandwidth": round(0.8 * gpu.pcie_bandwidth),
        }
    if file is None:
        return Speeds(**assumed) if gpu else None
    given = read_settings(file)
    required = [name for name, field in Speeds.model_fields.items() if field.is_required()]
    if missing := [name for name in required if name not in assumed | given]:
        raise UserError(
            f"{file} lacks {', '.join(missing)}, which a CPU needs. `pretrain doctor --config` measures them."
        )
    return validate_section(Speeds, assumed | given, str(file))


def peak_flops(config: RunConfig, device_name: str) -> float | None:
    """One device's peak. None where it is unknown: an MFU against a guess would mislead."""
    if config.monitor.peak_tflops:
        return config.monitor.peak_tflops * 1e12
    name = gpu_named(device_name)
    return GPUS[name].tflops * 1e12 if name and config.train.dtype == "bf16" else None


def gpu_named(device_name: str) -> str | None:
    """The entry of GPUS for a name that the driver reports."""
    words = set(device_name.replace("-", " ").split())
    return max((name for name in GPUS if set(name.split("-")) <= words), key=len, default=None)
