"""What a rank leaves behind when its job crashes or hangs."""

import faulthandler
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# The disk or the GPU may be what hangs.
WRITE_SECONDS = 4


class Evidence:
    def __init__(self, rank: int) -> None:
        # None until the run directory is known to be this job's.
        self.folder: Path | None = None
        self.flight_record: Callable[[], bytes] | None = None
        self._rank, self._writer = rank, threading.Thread(target=self._write, daemon=True)
        self._first_call = threading.Lock()

    def leave(self) -> None:
        """Only the first call writes."""
        with self._first_call:
            if self._writer.ident is None:
                self._writer.start()
                self._writer.join(WRITE_SECONDS)

    def _write(self) -> None:
        if self.folder is None:
            return
        with suppress(OSError, RuntimeError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / f"stacks_{self._rank}.txt").open("w") as file:
                faulthandler.dump_traceback(file, all_threads=True)
            if self.flight_record:
                (self.folder / f"flight_{self._rank}").write_bytes(self.flight_record())
