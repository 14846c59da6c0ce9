"""A request to stop. It only sets a flag: the ranks agree on a step later."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# `pretrain stop` counts as a signal above all real ones, since the ranks act on the highest that any of them has had.
STOP_COMMAND = signal.NSIG


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)
            # Libraries' system calls go on, and do not fail with EINTR.
            signal.siginterrupt(number, False)

    def note_stop_command(self) -> None:
        self.signal_number = STOP_COMMAND

    def _note(self, number: int, _: object) -> None:
        self.signal_number = max(number, self.signal_number)
