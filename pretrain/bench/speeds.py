"""What one rank achieves on single kernels, while all of the node's ranks run them too."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.model.kernels import attend, causal_mask
from pretrain.parallel.device import Device, compute_dtype
from pretrain.train.attention_kernel import uses_flash

# Larger than any cache.
BUFFER_VALUES = 2**25
# A GPU lowers its clock under load, and a short burst would not show that.
SECONDS_ON_GPU, SECONDS_ON_CPU = 1.0, 0.1
MOST_TOKENS_ON_CPU = 2048


def measure_speeds(config: RunConfig, layout: Layout, device: Device) -> dict[str, float]:
    """Those of `Speeds` that one node can show, for that config's shapes."""
    length, sequences = config.data.seq_len, layout.micro_batch_size
    if not device.is_cuda:
        length = min(length, MOST_TOKENS_ON_CPU)
        sequences = min(sequences, MOST_TOKENS_ON_CPU // length)
    on_device, on_host = torch.ones(2, BUFFER_VALUES, device=device.torch), torch.ones(2, BUFFER_VALUES)
    gigabytes = on_device[0].nbytes / 1e9
    speeds = {
        "matmul_tflops": _products(config, layout, device, sequences * length) / 1e12,
        "attention_tflops": _attention(config, layout, device, sequences, length) / 1e12,
        "memory_bandwidth": 3 * gigabytes / _seconds(lambda: on_device[0].add_(on_device[1]), device),
        "host_memory_bandwidth": 3 * gigabytes / _seconds(lambda: on_host[0].add_(on_host[1]), device),
    }
    if layout.ranks > 1:
        sent = 2 * (1 - 1 / layout.ranks) * gigabytes
        speeds["link_bandwidth"] = sent / _seconds(lambda: dist.all_reduce(on_device[0], dist.ReduceOp.MAX), device)
    if device.is_cuda:
        pinned = device.host_buffer([BUFFER_VALUES], torch.float32)
        speeds["pcie_bandwidth"] = gigabytes / _seconds(lambda: pinned.copy_(on_device[0], non_blocking=True), device)
    return {name: float(f"{speed:.3g}") for name, speed in speeds.items()}


def _products(config: RunConfig, layout: Layout, device: Device, tokens: int) -> float:
    """FLOP/s of the MLP's first product and its gradients. Several weights take turns, as in a step."""
    arch, dtype = config.model.architecture, compute_dtype(config)
    shape = 4, 2 * arch.intermediate_size // layout.tensor, arch.hidden_size
    weights = torch.randn(shape, dtype=dtype, device=device.torch)
    x = torch.randn(tokens, arch.hidden_size, dtype=dtype, device=device.torch)

    def multiply() -> None:
        for weight in weights:
            y = x @ weight.T
            torch.mm(y, weight), torch.mm(y.T, x)

    return 6 * tokens * weights.numel() / _seconds(multiply, device)


def _attention(config: RunConfig, layout: Layout, device: Device, sequences: int, length: int) -> float:
    """FLOP/s of seven products, over the half that the causal mask leaves."""
    arch = config.model.architecture
    shape = sequences, length, arch.num_heads // layout.tensor, arch.score_size
    q = torch.randn(shape, dtype=compute_dtype(config), device=device.torch, requires_grad=True)
    mask = causal_mask(q[..., 0, 0], flash=uses_flash(config, device.generation))
    return 7 * q.numel() * length / _seconds(lambda: torch.autograd.grad(attend(q, q, q, mask), q, q.detach()), device)


def _seconds(work: Callable[[], object], device: Device) -> float:
    """The slowest rank's time for one call. All make equally many calls, since `work` may be a collective."""

    def timed(calls: int) -> float:
        dist.barrier()
        device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        device.synchronize()
        seconds = torch.tensor((time.perf_counter() - start) / calls, device=device.torch)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    work()
    return timed(1 + int((SECONDS_ON_GPU if device.is_cuda else SECONDS_ON_CPU) / timed(1)))
