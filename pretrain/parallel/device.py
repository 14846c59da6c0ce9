"""All that differs between CPU and CUDA in training."""

import os
import resource
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.parallel.bf16_emulation import emulate_bf16_matmuls, lacks_bf16
from pretrain.runtime import numa


def compute_dtype(config: RunConfig) -> torch.dtype:
    return torch.bfloat16 if config.train.dtype == "bf16" else torch.float32


class Device:
    def __init__(self, local_rank: int) -> None:
        self.is_cuda = torch.cuda.is_available()
        if self.is_cuda and local_rank >= torch.cuda.device_count():
            raise UserError(
                f"Local rank {local_rank} has no GPU, because it sees only {torch.cuda.device_count()} GPUs. Start one "
                "rank "
                "per GPU, and let every rank see all GPUs of its node. With Slurm, use --gpus-per-node instead of "
                "--gpus-per-task."
            )
        self.torch = torch.device("cuda", local_rank) if self.is_cuda else torch.device("cpu")
        self.backend = "nccl" if self.is_cuda else "gloo"
        os.environ["DS_ACCELERATOR"] = self.torch.type
        self.enter_thread()

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch) if self.is_cuda else "CPU"

    @property
    def generation(self) -> int | None:
        """A GPU's major compute capability."""
        return torch.cuda.get_device_capability(self.torch)[0] if self.is_cuda else None

    @property
    def memory_bytes(self) -> int | None:
        """None where the device's memory is the host's."""
        return torch.cuda.get_device_properties(self.torch).total_memory if self.is_cuda else None

    def put(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if not self.is_cuda:
            return tensor
        pinned = self.host_buffer(tensor.shape, tensor.dtype)
        # torch's own copy would wait for a team of threads, whose cores the table update may have.
        np.copyto(pinned.numpy(), array)
        return self.start_putting(pinned)

    def start_putting(self, tensor: Tensor) -> Tensor:
        """A `host_buffer` on the device, for the current stream. A tensor that is there already stays as it is."""
        return tensor.to(self.torch, non_blocking=True)

    def take(self, tensor: Tensor) -> np.ndarray:
        """It waits for the device."""
        return tensor.cpu().numpy()

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned where there is a GPU, because only then can a copy overlap with computation."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.is_cuda)

    def start_taking(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which is complete once the current stream has got this far."""
        return self.host_buffer(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True) if self.is_cuda else tensor

    @property
    def background_threads(self) -> int:
        """For work behind the step. A GPU needs one core to feed it, and on a CPU the step itself has the cores."""
        return max(torch.get_num_threads() - 1, 1) if self.is_cuda else 1

    def enter_thread(self) -> None:
        """A new thread starts on GPU 0."""
        if self.is_cuda:
            torch.cuda.set_device(self.torch)

    def bind_to_numa_node(self, ranks_on_host: int) -> None:
        if self.is_cuda:
            count = min(ranks_on_host, torch.cuda.device_count())
            gpus: list[Any] = [torch.cuda.get_device_properties(number) for number in range(count)]
            addresses = [f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0" for gpu in gpus]
            allowed, threads = os.sched_getaffinity(0), torch.get_num_threads()
            if self.torch.index < len(addresses):
                numa.bind_process(numa.cpus_for(self.torch.index, addresses, allowed, threads))

    def prepare_for(self, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and not self.is_cuda and lacks_bf16():
            emulate_bf16_matmuls()

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.torch)

    def peak_bytes(self) -> tuple[int, int]:
        """The most that this process has held on the device and on the host."""
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return (torch.cuda.max_memory_reserved(self.torch) if self.is_cuda else 0), host

    def make_deterministic(self) -> None:
        """The CPU path is deterministic as it stands."""
        if self.is_cuda:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
            # NCCL would otherwise choose its order of summation by the message and the topology.
            os.environ.setdefault("NCCL_ALGO", "Ring")
            torch.use_deterministic_algorithms(True)
            # Nothing reads a buffer before writing it, and filling the pinned ones would stall the backward pass.
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
