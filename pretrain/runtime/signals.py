"""A request to stop. It only sets a flag: the ranks agree on a step later."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)
            # Libraries' system calls go on, and do not fail with EINTR.
            signal.siginterrupt(number, False)

    def _note(self, number: int, _: object) -> None:
        self.signal_number = number
