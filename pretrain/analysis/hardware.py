"""GPUs by name: their makers' dense bf16 peaks and their memory."""

from typing import NamedTuple

from pretrain.config.schema import RunConfig


class GPU(NamedTuple):
    tflops: float
    memory_gib: float


GPUS = {
    "H800": GPU(989, 79),
    "H800-PCIe": GPU(756, 79),
    "H100": GPU(989, 79),
    "H100-PCIe": GPU(756, 79),
    "H100-NVL": GPU(835, 93),
    "H200": GPU(989, 139),
    "H200-NVL": GPU(835, 139),
    "A800": GPU(312, 79),
    "A100": GPU(312, 79),
    "A100-40GB": GPU(312, 39),
}


def peak_flops(config: RunConfig, device_name: str) -> float | None:
    """One device's peak. None where it is unknown: an MFU against a guess would mislead."""
    if config.monitor.peak_tflops:
        return config.monitor.peak_tflops * 1e12
    words = set(device_name.replace("-", " ").split())
    matches = [name for name in GPUS if set(name.split("-")) <= words]
    return GPUS[max(matches, key=len)].tflops * 1e12 if matches and config.train.precision == "bf16" else None
