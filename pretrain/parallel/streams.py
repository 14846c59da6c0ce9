"""A second CUDA stream, for work that overlaps with the main one's. On a CPU, all of it does nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class SideStream:
    """torch reuses a freed tensor's memory at once on the stream that allocated it, unless told of other users."""

    def __init__(self, device: torch.device) -> None:
        # With a high priority, its short kernels do not queue behind the backbone's long ones.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @contextmanager
    def working_on(self, tensor: Tensor) -> Iterator[None]:
        """Queues the block's work on the side stream. `tensor` is its input, from the main stream or the host."""
        if self._stream is None:
            yield
            return
        if tensor.is_cuda:
            tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            yield

    def wait_for_main(self) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def share_with_main(self, tensor: Tensor) -> None:
        """For a result that the main stream uses only after a later `hand_to_main`."""
        if self._stream:
            tensor.record_stream(torch.cuda.current_stream())

    def hand_to_main(self, *tensors: Tensor) -> None:
        """Makes the main stream wait for all work so far, of which it will use these results."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        for tensor in tensors:
            self.share_with_main(tensor)
