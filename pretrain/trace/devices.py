"""Devices that stand in for a GPU. Their tensors are a CPU's, since autograd needs a driver even for fake CUDA ones."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pretrain.parallel.device import Device
from pretrain.trace.recorder import Recorder


class IdleDevice(Device):
    """Its collectives move nothing, so its results mean nothing."""

    def __init__(self, generation: int | None) -> None:
        super().__init__(0)
        self.backend, self._generation = "fake", generation

    @property
    def generation(self) -> int | None:
        return self._generation

    def take(self, tensor: Tensor) -> np.ndarray:
        """A gradient norm that is finite and gets clipped, so that the whole step runs."""
        return np.full(tensor.shape, 1e6)

    def prepare_for(self, dtype: torch.dtype) -> None:
        """oneDNN takes longer to set up a tiny product than cuBLAS takes to launch one."""
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]


class FakeDevice(IdleDevice):
    """For use under a `FakeTensorMode`. Its buffers on the host are meta tensors."""

    def __init__(self, generation: int | None, recorder: Recorder) -> None:
        super().__init__(generation)
        self._recorder = recorder

    def take(self, tensor: Tensor) -> np.ndarray:
        self._recorder.note_wait()
        return super().take(tensor)

    def put(self, array: np.ndarray) -> Tensor:
        return self.start_putting(self.host_buffer(array.shape, getattr(torch, array.dtype.name)))

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def start_putting(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        self._recorder.note_copy(tensor.nbytes)
        return torch.empty(tensor.shape, dtype=tensor.dtype)

    def start_taking(self, tensor: Tensor) -> Tensor:
        self._recorder.note_copy(tensor.nbytes)
        return self.host_buffer(tensor.shape, tensor.dtype)
