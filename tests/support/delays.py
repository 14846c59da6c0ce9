"""Each holds one CUDA stream back, so that a missing wait for it gives a wrong result."""

from contextlib import contextmanager

import torch

from pretrain.parallel.streams import SideStream
from pretrain.parallel.timer import PhaseTimer

DELAY_CYCLES = 20_000_000


def slow_side_stream(patch):
    working_on = SideStream.working_on

    @contextmanager
    def delayed(self, tensor):
        with working_on(self, tensor):
            torch.cuda._sleep(DELAY_CYCLES)
            yield

    patch.setattr(SideStream, "working_on", delayed)


def slow_main_stream(patch):
    phase = PhaseTimer.phase

    def delayed(self, name):
        torch.cuda._sleep(DELAY_CYCLES)
        return phase(self, name)

    patch.setattr(PhaseTimer, "phase", delayed)
